"""`model.generate` on the CPU, in float32: unquantized, and in bitsandbytes' and fewbits' NF4.

    python benchmarks/cpu_generation.py [MODEL]

They take turns in one process, with PyTorch's threads alive. A rate is of decoding alone, after a
prompt of 128 tokens: 64 / (the time for 72 tokens - the time for 8), each the least of a few calls.
"""

import argparse
import collections
import time

import fewbits.hf
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

PROMPT, LONG, SHORT = 128, 72, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave out bitsandbytes")
    options = parser.parse_args()

    configs = {"float32": None, "fewbits": fewbits.hf.FewbitsConfig("nf4")}
    if not options.no_peer:
        configs["bitsandbytes"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    models = {
        name: AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, device_map="cpu", quantization_config=config
        )
        for name, config in configs.items()
    }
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
