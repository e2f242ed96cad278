"""What the benchmarks of whole models share: random models, and a process for each contender."""

import argparse
import subprocess
import sys

_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 65536}
_WHISPER = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
# Changes to the default config of each type. Mixtures have few layers, so that their floats fit.
SHAPES = {
    "llama": _HEADS | {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    "qwen3_5": {},  # 9B
    "qwen3_vl": {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8},
    "gemma4_text": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42}
    | {"num_key_value_heads": 2, "num_kv_shared_layers": 18},  # E4B
    "qwen3_5_moe_text": {"num_hidden_layers": 12},  # of 35B-A3B
    "qwen4_moe_text": {"num_hidden_layers": 12, "num_experts": 256, "num_experts_per_tok": 8},
    "gpt_oss": {"num_hidden_layers": 12, "num_local_experts": 32},  # of 20b
    "glm4_moe_lite": {"num_hidden_layers": 12},  # of GLM-4.7-Flash
    "qwen3_moe": _HEADS | {"num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 6},
    "gemma2": {},  # 2B
    "starcoder2": {},  # 3B
    "granitemoehybrid": _HEADS  # Granite 4 H Micro
    | {"hidden_size": 2048, "shared_intermediate_size": 8192, "vocab_size": 100352}
    | {"num_hidden_layers": 40, "num_local_experts": 0, "mamba_n_heads": 64, "mamba_d_state": 128}
    | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4},
    "qwen2": {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}  # 3B
    | {"num_attention_heads": 16, "num_key_value_heads": 2},
    "falcon_h1": {"hidden_size": 2560, "intermediate_size": 6144, "vocab_size": 65536}  # 3B
    | {"num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 128}
    | {"mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_d_head": 128, "mamba_d_state": 256},
    "jamba": {"hidden_size": 2560, "intermediate_size": 8192, "num_hidden_layers": 28}  # 3B
    | {"num_attention_heads": 20, "num_key_value_heads": 1}
    | {"num_experts": 1, "num_experts_per_tok": 1, "attn_layer_period": 7, "attn_layer_offset": 3},
    "falcon_mamba": {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 64}  # 7B
    | {"vocab_size": 65024, "time_step_rank": 256},
    "gemma3n_text": {},  # E4B
    "whisper": {"d_model": 1280}  # large
    | {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _WHISPER.items()
    },
    "t5": {"d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16},  # large
}
MULTIMODAL = ("qwen3_5", "qwen3_vl")  # whose shapes are those of their text_config
WITH_ENCODER = {"whisper": "SpeechSeq2Seq", "t5": "Seq2SeqLM"}  # their defaults are tiny
ACTIVATIONS = {"choices": ("fp8", "int8"), "help": "what fewbits rounds x to"}
TINY = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "num_hidden_layers": 4}


def load(kind, contender, options, placing=None, **format):
    import torch
    import transformers

    shape = SHAPES.get(kind, {}) | (TINY if options.tiny else {}) | {"pad_token_id": 0}
    if options.tiny and kind in ("gemma4_text", "gemma3n_text"):
        shape |= {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 1024}
    if options.tiny and "layer_types" in shape:
        shape |= {"layer_types": shape["layer_types"][2:6]}
    if kind in WITH_ENCODER:
        shape = ({} if options.tiny else SHAPES[kind]) | {"decoder_start_token_id": 0}
    maker = getattr(transformers, f"AutoModelFor{WITH_ENCODER.get(kind, 'CausalLM')}")
    if kind in MULTIMODAL:
        maker, shape = transformers.AutoModelForImageTextToText, {"text_config": shape}
    config = transformers.AutoConfig.for_model(kind, **shape)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = maker.from_config(config, dtype=torch.bfloat16).eval()
    if contender == "bfloat16":
        return model
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_use_double_quant=options.nested,
    )
    if contender == "fewbits" and (kind not in ("llama", "gemma2") or format):
        import fewbits.hf

        quantization = fewbits.hf.FewbitsConfig(**format, nested=options.nested)
    return type(model).from_pretrained(
        None,
        config=config,
        state_dict=model.state_dict(),
        quantization_config=quantization,
        dtype=torch.bfloat16,
        **(placing or {"device_map": options.device}),
    )


def round_activations(model, contender, options):
    if options.activations and contender == "fewbits":
        import fewbits.hf

        fewbits.hf.optimize(model, activations=options.activations)


def main(description, contenders, cases, contend, **more):
    """`contend(contender, options)` yields each case's name and figures. `more` are options."""
    parser = argparse.ArgumentParser(description=description)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--nested", action="store_true", help="quantize the scales too")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    parser.add_argument("--be", choices=contenders, help=argparse.SUPPRESS)
    for name, settings in more.items():
        parser.add_argument(f"--{name}", **settings)
    options = parser.parse_args()
    if options.be:
        for case, results in contend(options.be, options):
            figures = ", ".join(f"{name} {value:.4g}" for name, value in results.items())
            print(f"{options.be:<13}{case:<24}{figures}", flush=True)
        return
    for contender in options.contenders:
        starter = ["-m", "fewbits", "run"] if contender == "fewbits" else []
        subprocess.run([sys.executable, *starter, *sys.argv, "--be", contender], check=True)
