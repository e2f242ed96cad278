"""What the benchmarks of whole models share: random models, and a process for each contender."""

import argparse
import subprocess
import sys

_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16384}
SHAPES = {
    "llama": _HEADS | {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    "qwen3_moe": _HEADS | {"num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 6},
    "gemma2": {},  # the defaults of these two are the shapes of Qwen3-30B-A3B and Gemma 2 2B
}
TINY = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "num_hidden_layers": 2}


def load(kind, contender, options, **format):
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
    if contender == "fewbits" and (kind == "qwen3_moe" or format):
        import fewbits.hf

        quantization = fewbits.hf.FewbitsConfig(**format, nested=options.nested)
    return type(model).from_pretrained(
        None,
        config=config,
        state_dict=model.state_dict(),
        quantization_config=quantization,
        dtype=torch.bfloat16,
        device_map=options.device,
    )


def main(description, contenders, cases, contend):
    """`contend(contender, options)` yields each case's name and figures."""
    parser = argparse.ArgumentParser(description=description)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nested", action="store_true", help="quantize the scales too")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    parser.add_argument("--be", choices=contenders, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be:
        for case, results in contend(options.be, options):
            figures = ", ".join(f"{name} {value:.4g}" for name, value in results.items())
            print(f"{options.be:<13}{case:<24}{figures}", flush=True)
        return
    for contender in options.contenders:
        starter = ["-m", "fewbits", "run"] if contender == "fewbits" else []
        subprocess.run([sys.executable, *starter, *sys.argv, "--be", contender], check=True)
