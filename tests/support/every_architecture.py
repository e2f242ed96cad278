"""A tiny random model of any type of the installed transformers, from its default config."""

import copy
import os
import unittest.mock

import generation

MOST_PARAMETERS = 12_000_000
WINDOW = 8

_SIZES = {
    64: """hidden_size d_model n_embd n_embed dim emb_dim embedding_size embed_dim
        attention_hidden_size moe_intermediate_size shared_expert_intermediate_size lru_width
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        kv_lora_rank q_lora_rank moe_latent_size embedding_dim word_embed_proj_dim""",
    128: """intermediate_size d_ff ffn_dim hidden_dim n_inner dff encoder_ffn_dim decoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm d_inner
        max_position_embeddings n_positions""",
    4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads zero_expert_num linear_num_heads swa_num_attention_heads""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts
        linear_num_key_heads num_experts_per_token swa_num_key_value_heads index_num_heads""",
    16: """head_dim d_kv kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim state_size
        linear_key_head_dim linear_value_head_dim mamba_d_state mamba_d_head mamba_head_dim
        ssm_state_size hidden_size_per_layer_input laurel_rank global_head_dim index_head_dim
        linear_head_dim swa_head_dim""",
    WINDOW: """sliding_window attention_window_size attention_chunk_size window_size rotary_dim
        mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id
        decoder_start_token_id num_expert_group""",
    0: "pad_token_id num_kv_shared_layers",
    96: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth")
_DEPTHS += ("encoder_layers", "num_decoder_layers")
_UNSET = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "rotary_dim",
)
_DERIVED = (
    "model_type",
    "transformers_version",
    "per_layer_config",
    "qk_head_dim",
    "time_step_rank",
)
# What the rule below cannot know.
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_MORE = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "whisper": {"max_source_positions": 24},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"attention_head_dim": 32, "attention_hidden_size": 128, "kv_channels": 16},
}


def _shrunk(settings):
    """It keeps one layer of each kind, and at least two."""
    small = {n: _SIZE_OF[n] for n in _UNSET if n in settings and settings[n] is None}
    depth = next((settings[n] for n in _DEPTHS if type(settings.get(n)) is int), 0)
    by_layer = [
        n for n, value in settings.items() if type(value) is list and len(value) == depth > 2
    ]
    kinds = [repr([settings[name][layer] for name in by_layer]) for layer in range(depth)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:4]
    for name, value in settings.items():
        if name in _DEPTHS and type(value) is int:
            small[name] = min(value, len(kept))
        elif name in by_layer:
            small[name] = [_SIZE_OF.get(name, value[layer]) for layer in kept]
        elif name in _SIZE_OF and (type(value) is int or name == "pad_token_id"):
            small[name] = _SIZE_OF[name] if value != 0 else 0
        elif name.endswith("_config") and type(value) is dict and name not in _DERIVED:
            small[name] = {k: v for k, v in value.items() if k not in _DERIVED[1:]} | _shrunk(value)
            small[name] |= _MORE.get(value.get("model_type"), {})
        elif name == "eos_token_id":
            small[name] = 2
        elif name == "is_decoder":
            small[name] = True
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def kinds():
    from transformers.models.auto import modeling_auto

    return list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def settings_of(kind):
    import transformers

    return _shrunk(transformers.AutoConfig.for_model(kind).to_dict()) | _MORE.get(kind, {})


def make(kind, task="CausalLM"):
    """It raises if the type's sizes do not shrink in this way."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings_of(kind))
    auto = getattr(transformers, f"AutoModelFor{task}")
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    return shaken(auto.from_config(config, dtype=torch.float32))


def shaken(model):
    """So that every weight matters, and no token stops it."""
    import torch

    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) / (8 if parameter.ndim == 1 else 16)
    for module in model.modules():
        # Gemma 4 leaves the scale of its scores to this weight. At 1, that magnifies all rounding.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            for weight in module.q_norm.parameters():
                weight *= len(weight) ** -0.5
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    model.generation_config.pad_token_id = 0
    return model


def quantized(model, device):
    """It is not optimized yet."""
    import fewbits.hf

    with unittest.mock.patch.dict(os.environ, FEWBITS_OPTIMIZE="0"):
        return type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=model.state_dict(),
            generation_config=model.generation_config,
            quantization_config=fewbits.hf.FewbitsConfig(),
            device_map=device,
        )


def prompt(device, batch, length, padding):
    inputs = generation.prompt(device, batch, length, padding)
    inputs["input_ids"] = (inputs["input_ids"] % 87 + 3) * inputs["attention_mask"]
    return inputs
