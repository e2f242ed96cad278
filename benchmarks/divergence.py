"""Measures how far quantized language models stray from the original, as bitsandbytes runs them.

    python benchmarks/divergence.py MODEL TEXTFILE [CONVERTED_FOLDER ...]

Prints the KL divergence from float32 and the perplexity on the first 4 x 512 tokens of the text:
for bitsandbytes' own NF4, then for each folder that `fewbits quantize` wrote. Use other text than
that of any calibration. Needs transformers, accelerate and bitsandbytes.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

WINDOWS, LENGTH = 4, 512


@torch.no_grad()
def log_probabilities(name, windows, **options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    for module in model.modules():
        if hasattr(module, "compute_dtype"):  # so that only the weights differ
            module.compute_dtype = torch.float32
    return [model(ids[None].to(model.device)).logits[0].log_softmax(-1).cpu() for ids in windows]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("folders", nargs="*")
    options = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8")).input_ids
    if len(ids) < WINDOWS * LENGTH:
        parser.error(f"{options.text} has {len(ids)} tokens but needs {WINDOWS * LENGTH}")
    windows = torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    exact = log_probabilities(options.model, windows)

    def report(label, found):
        divergence = loss = 0
        for p, q, ids in zip(exact, found, windows, strict=True):
            divergence += (p.exp() * (p - q)).sum(-1).mean() / WINDOWS
            loss -= q[:-1].gather(1, ids[1:, None]).mean() / WINDOWS
        print(f"KL {divergence:.4f}  perplexity {loss.exp():.2f}  {label}", flush=True)

    report("float32", exact)
    for label, nested in (("bitsandbytes", False), ("bitsandbytes, nested", True)):
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
        )
        report(label, log_probabilities(options.model, windows, quantization_config=config))
    for folder in options.folders:
        report(folder, log_probabilities(folder, windows))


if __name__ == "__main__":
    main()
