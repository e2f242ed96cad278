"""Tokens a second of `model.generate`, on random models of real shapes, through public calls only.

    python benchmarks/generation.py
    python benchmarks/generation.py --tiny --device cpu

Each contender has a process of its own. The two in NF4 run the same code, which asks transformers
for bitsandbytes; fewbits' is started by `fewbits run`. Only the mixture of experts differs, since
bitsandbytes leaves experts as floats. The head stays in bfloat16, as it does in transformers.

A rate is of decoding alone: 64 x batch / (the time for 72 tokens - the time for 8), each the least
of a few calls. It needs transformers, peft, bitsandbytes and about 45 GB on the GPU.
"""

import argparse
import json
import subprocess
import sys
import time

CONTENDERS = ("fewbits", "bitsandbytes", "bfloat16")
LONG, SHORT = 72, 8
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16384}
SHAPES = {
    "llama": _HEADS | {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    "qwen3_moe": _HEADS | {"num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 6},
    "gemma2": {},  # the defaults of these two are the shapes of Qwen3-30B-A3B and Gemma 2 2B
}
TINY = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "num_hidden_layers": 2}
# name: (model, batch, tokens of prompt, options of generate). Adapters come last, and stay.
CASES = {
    "batch 1": ("llama", 1, 128, {}),
    "static cache": ("llama", 1, 128, {"cache_implementation": "static", "disable_compile": True}),
    "batch 16": ("llama", 16, 128, {}),
    "8192 of context": ("llama", 1, 8192, {}),
    "top-p": ("llama", 1, 128, {"do_sample": True, "temperature": 0.8, "top_p": 0.9}),
    "adapters": ("llama", 1, 128, {}),
    "Qwen3-MoE": ("qwen3_moe", 1, 128, {}),
    "Gemma 2": ("gemma2", 1, 128, {}),
}


def load(kind, contender, options):
    import torch
    import transformers

    shape = SHAPES[kind] | (TINY if options.tiny else {})
    config = transformers.AutoConfig.for_model(kind, **shape, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if contender == "bfloat16":
        return model
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_use_double_quant=options.nested,
    )
    if (kind, contender) == ("qwen3_moe", "fewbits"):
        import fewbits.hf

        quantization = fewbits.hf.FewbitsConfig(nested=options.nested)
    return type(model).from_pretrained(
        None,
        config=config,
        state_dict=model.state_dict(),
        quantization_config=quantization,
        dtype=torch.bfloat16,
        device_map=options.device,
    )


def measure(model, case, options):
    import torch

    _, batch, length, more = CASES[case]
    on_gpu = model.device.type == "cuda"
    prompt = torch.randint(3, 1000, (batch, length // 8 if options.tiny else length))
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    inputs = {name: value.to(model.device) for name, value in inputs.items()}

    def seconds(tokens):
        start = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(**inputs, **lengths, **({"do_sample": False} | more)).cpu()
        return time.perf_counter() - start

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    first = seconds(SHORT)
    long, short = (min(seconds(n) for _ in range(options.repeats)) for n in (LONG, SHORT))
    return {
        "tokens/s": (LONG - SHORT) * batch / (long - short),
        "first call, s": first,
        "8 tokens, s": short,
        "peak GB": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0,
    }


def contend(contender, options):
    model = loaded = None
    for case in options.cases:
        if CASES[case][0] != loaded:
            loaded, model = CASES[case][0], None
            model = load(loaded, contender, options)
        if case == "adapters":
            import peft

            config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config).eval()
        print(json.dumps({"case": case} | measure(model, case, options)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nested", action="store_true", help="quantize the scales too")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    parser.add_argument("--be", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be:
        return contend(options.be, options)
    for contender in options.contenders:
        starter = ["-m", "fewbits", "run"] if contender == "fewbits" else []
        command = [sys.executable, *starter, *sys.argv, "--be", contender]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        for result in map(json.loads, lines.splitlines()):
            case = result.pop("case")
            figures = ", ".join(f"{name} {value:.4g}" for name, value in result.items())
            print(f"{contender:<13}{case:<17}{figures}", flush=True)


if __name__ == "__main__":
    main()
