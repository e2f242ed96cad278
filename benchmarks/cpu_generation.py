"""`model.generate` on the CPU: unquantized, and in bitsandbytes' and fewbits' NF4.

    python benchmarks/cpu_generation.py [MODEL]
    python benchmarks/cpu_generation.py --hybrid [qwen4_text]

`--hybrid` takes a random Qwen3.5 or Qwen4 of 0.8B's shape instead, with its head quantized too, and
compares fewbits with and without `optimize`.

They take turns in one process, with PyTorch's threads alive. A rate is of decoding alone, after a
prompt of 128 tokens: 64 / (the time for 72 tokens - the time for 8), each the least of a few calls.
"""

import argparse
import collections
import copy
import time

import fewbits.hf
import fewbits.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

PROMPT, LONG, SHORT = 128, 72, 8
HYBRID = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}


def hybrids(options):
    config = AutoConfig.for_model(options.hybrid, **HYBRID)
    plain = AutoModelForCausalLM.from_config(config, dtype=options.dtype).eval()
    fewbits.torch.quantize_model(plain, skip=[])
    return {"unoptimized": plain, "fewbits": fewbits.hf.optimize(copy.deepcopy(plain))}


def downloaded(options):
    configs = {"unquantized": None, "fewbits": fewbits.hf.FewbitsConfig("nf4")}
    if not options.no_peer:
        configs["bitsandbytes"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return {
        name: AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype, device_map="cpu", quantization_config=config
        )
        for name, config in configs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave out bitsandbytes")
    parser.add_argument("--hybrid", nargs="?", const="qwen3_5_text", metavar="TYPE")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()

    models = hybrids(options) if options.hybrid else downloaded(options)
    prompt, seconds = torch.arange(100, 100 + PROMPT)[None], collections.defaultdict(list)
    for _ in range(options.rounds):
        for name, model in models.items():
            for tokens in (SHORT, LONG):
                start = time.perf_counter()
                lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
                model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths)
                seconds[name, tokens].append(time.perf_counter() - start)
    print(f"{torch.get_num_threads()} threads")
    for name in models:
        long, short = min(seconds[name, LONG]), min(seconds[name, SHORT])
        rate = (LONG - SHORT) / (long - short)
        print(f"{name:<14}{rate:7.1f} tokens/s; {LONG} tokens in {long:.2f} s")


if __name__ == "__main__":
    main()
