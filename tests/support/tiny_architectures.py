"""Tiny models of today's architectures, and their checkpoints as quantizers lay them out."""

import json
import re

import fewbits as fb
import numpy as np
import published_models as pm

_TEXT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1}
_DELTA |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 16}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_MLA = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
_GEMMA4 = {"global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
_GEMMA4 |= {"moe_intermediate_size": 96, "hidden_size_per_layer_input": 0}
_GEMMA3N = {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
_GEMMA3N |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32}
_GEMMA3N |= {"laurel_rank": 32, "activation_sparsity_pattern": [0.0, 0.0]}
_QWEN4 = {
    key: value
    for key, value in (_TEXT | _MOE | _DELTA).items()
    if key not in ("intermediate_size", "layer_types")
}
_QWEN4 |= {"num_hidden_layers": 4, "shared_expert_intermediate_size": 32, "hc_lowrank": 32}
_QWEN4 |= {"indexer_n_heads": 2, "indexer_head_dim": 32, "indexer_budget": 16, "ple_layer_ids": [2]}
_QWEN4 |= {"ple_embed_dim": 512, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
_QWEN4["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
}


def _qwen_vl(text, *sections, **rope):
    rope |= {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"text_config": _TEXT | text | {"rope_parameters": rope}, "vision_config": _QWEN_TOWER}


CONFIGS = {
    "llama": _TEXT,
    "qwen3_moe": _TEXT | _MOE,
    "mixtral": _TEXT | _LOCAL,
    "gpt_oss": _TEXT | _LOCAL,
    "llama4_text": _TEXT | _LOCAL | {"intermediate_size_mlp": 96},
    "gemma4_text": _TEXT | _GEMMA4,
    "lfm2": _TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_next": _TEXT | _MOE | _DELTA | {"shared_expert_intermediate_size": 32},
    "deepseek_v3": _TEXT | _MLA | {"v_head_dim": 32},
    "falcon_h1": _TEXT | {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_state": 16},
    "gpt_bigcode": {
        "vocab_size": 96,
        "n_embd": 64,
        "n_layer": 1,
        "n_head": 2,
        "eos_token_id": 2,
        "bos_token_id": 1,
    },
    "gemma3n_text": _TEXT | _GEMMA3N,
    "qwen4_moe_text": _QWEN4,
    "gemma3": {"text_config": _TEXT, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "qwen3_5": _qwen_vl(_DELTA, 3, 3, 2, partial_rotary_factor=0.5),
    "qwen3_vl": _qwen_vl({}, 6, 5, 5),
    "qwen3_vl_moe": _qwen_vl(_MOE, 6, 5, 5),
}


def make(kind):
    """No parameter is left at a constant, which could hide its loss."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIGS[kind])))
    auto = "ImageTextToText" if "vision_config" in CONFIGS[kind] else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) / (8 if parameter.ndim == 1 else 32)
    return model


def logits(model):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.arange(5, 17, device=model.device)[None]).logits.cpu()


def packing(write):
    """Gives a layer's keys, and overwrites its weight, a view of the model's, with their values."""
    import torch

    rng = np.random.default_rng(0)

    def pack(layer, weight):
        tensors, values = write(rng, tuple(weight.shape))
        weight.copy_(torch.from_numpy(np.float32(values)))
        return pm.under(f"{layer}.", tensors)

    return pack


def as_bitsandbytes(format, **options):
    def write(rng, shape):
        q = fb.quantize(np.float32(rng.normal(size=shape) / 20), format, **options)
        return q.to_dict("weight"), fb.dequantize(q)

    return write


def save(folder, model, tensors, settings):
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float32"}
    return pm.save(folder, tensors, settings, **config)


def one_by_one(model, pack):
    """Its tensors, with a packed linear layer for each projection of each expert."""
    kind, tensors = model.config.model_type, {}
    for key, stack in model.state_dict().items():
        path, _, last = key.rpartition(".")
        if not path.endswith(".experts"):
            tensors[key] = stack
            continue
        is_flipped = kind in ("llama4_text", "gpt_oss") and stack.ndim == 3
        for number, expert in enumerate(stack.mT if is_flipped else stack):
            halves = (expert[::2], expert[1::2]) if kind == "gpt_oss" else expert.chunk(2)
            named = (
                zip(("gate", "up"), halves, strict=True) if "gate" in last else [("down", expert)]
            )
            for name, values in named:
                layer = f"{path}.{number}.{name}_proj"
                tensors |= {f"{layer}.bias": values} if "bias" in last else pack(layer, values)
    return tensors


def as_mlx(model, has_towers=False):
    """Its tensors as mlx-lm writes them, or with `has_towers` as mlx-vlm does."""
    kind, tensors = model.config.model_type, {}
    pack = packing(lambda rng, shape: pm.mlx(rng, shape, bits=8))
    for key, value in model.state_dict().items():
        is_text = "vision_config" not in CONFIGS[kind] or bool(re.search("language_m|lm_head", key))
        if (not is_text and not has_towers) or (
            "lm_head" in key and model.config.tie_word_embeddings
        ):
            continue
        if "vision_config" in CONFIGS[kind]:
            key = key.replace("model.language_model.", "language_model.model.")
            key = key.replace("lm_head", "language_model.lm_head").removeprefix("model.")
            key = key.replace("visual.", "vision_tower.")
        layer, _, last = key.rpartition(".")
        if layer.endswith(".experts"):
            layer = f"{layer}.switch_glu" if "gemma" in kind else f"{layer[:-7]}switch_mlp"
            names = ("gate", "up") if "gate" in last else ("down",)
            for name, stack in zip(names, value.chunk(len(names), 1), strict=True):
                tensors |= pack(f"{layer}.{name}_proj", stack)
        elif "kv_b_proj" in key:
            for_keys, for_values = value.unflatten(0, (2, -1)).chunk(2, 1)
            tensors |= pack(layer.replace("kv_b_proj", "embed_q"), for_keys.mT)
            tensors |= pack(layer.replace("kv_b_proj", "unembed_out"), for_values)
        elif value.ndim > 2 and last == "weight":
            tensors[key] = value.movedim(1, -1)
        elif value.ndim == 2 and is_text:
            tensors |= pack(layer, value)
        else:
            is_centred = kind in ("qwen3_next", "qwen3_5") and is_text and "linear_attn" not in key
            tensors[key] = value + (is_centred and key.endswith("norm.weight"))
    return tensors
