"""Greedy generation on the CPU through transformers: float32, bitsandbytes' NF4 and fewbits' NF4.

    python benchmarks/cpu_generation.py [MODEL]

The three take turns in one process, with PyTorch's threads alive. Activations are float32.
"""

import argparse
import statistics
import time

import fewbits.torch as ft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

PROMPT = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave out bitsandbytes")
    options = parser.parse_args()

    def load(**more):
        return AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, device_map="cpu", **more
        )

    models = {"float32": load(), "fewbits": ft.quantize_model(load())}
    if not options.no_peer:
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        models["bitsandbytes"] = load(quantization_config=config)
    prompt = torch.arange(100, 100 + PROMPT)[None]

    def seconds(model, tokens):
        start = time.perf_counter()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return time.perf_counter() - start

    for model in models.values():
        seconds(model, 2)
    speeds = {name: [] for name in models}
    for _ in range(options.rounds):
        for name, model in models.items():
            speeds[name].append(options.tokens / seconds(model, options.tokens))
    print(f"{torch.get_num_threads()} threads")
    for name, values in speeds.items():
        spread = f"({min(values):.1f} to {max(values):.1f})"
        print(f"{name:<14}{statistics.median(values):7.1f} tokens/s {spread}")


if __name__ == "__main__":
    main()
