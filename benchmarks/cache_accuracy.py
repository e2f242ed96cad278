"""What the 8-bit KV cache adds to a model's KL from its unquantized self.

    python benchmarks/cache_accuracy.py TEXTFILE [MODEL]

Each window is decoded one token at a time, so every key and value is read from the cache.
"""

import argparse
from pathlib import Path

import fewbits.hf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

INT8 = {"cache_implementation": "quantized", "cache_config": {"backend": "fewbits", "nbits": 8}}


def log_odds(model, windows, **options):
    def force(ids, scores):
        return torch.zeros_like(scores).scatter(1, windows[:, ids.shape[1], None], 1.0)

    options |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    first = windows[:, :1]
    options |= {"attention_mask": torch.ones_like(first), "logits_processor": [force]}
    output = model.generate(first, max_length=windows.shape[1], **options)
    return torch.stack(output.logits, 1).log_softmax(-1)


def kl(exact, other):
    return float((exact.exp() * (exact - other)).sum(-1).mean())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text()).input_ids
    windows = torch.tensor(tokens[: options.windows * options.length]).view(-1, options.length)
    load = {"pretrained_model_name_or_path": options.model, "dtype": torch.float32}
    exact = AutoModelForCausalLM.from_pretrained(**load)(windows).logits[:, :-1].log_softmax(-1)
    config = fewbits.hf.FewbitsConfig("nf4")
    model = AutoModelForCausalLM.from_pretrained(**load, quantization_config=config)
    floats, codes = log_odds(model, windows), log_odds(model, windows, **INT8)
    print(fewbits.hf.explain(model).splitlines()[-1])
    print(f"NF4: {kl(exact, floats):.4f}, and with the 8-bit cache {kl(exact, codes):.4f}")
    print(f"from the one cache to the other: {kl(floats, codes):.4f}")


if __name__ == "__main__":
    main()
