"""Small quantized language models, each beside a copy that takes transformers' own path."""

import copy
import functools
import os
import tempfile
import unittest.mock

RECORD, OWN = "from a record", "transformers' own path"
FIXED = f"{RECORD} of its forward on a cache of fixed size"

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,  # large enough that attention is far from uniform
    "max_position_embeddings": 1024,
}
_WINDOW = {"sliding_window": 12}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_ROPE = {"rope_theta": 100.0, "factor": 4.0}
_SHARED = {"shared_expert_intermediate_size": 64}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA4 = _WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 64,
    "final_logit_softcapping": 30.0,
    "initializer_range": 0.03,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
}
_GROUPS = _EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1}
_MAMBA = {"state_size": 16, "chunk_size": 16}
# name: (model type, options, the path that it must take)
MODELS = {
    "llama": ("llama", {}, RECORD),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, RECORD),
    "llama-dynamic-rope": (
        "llama",
        {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", **_ROPE}},
        OWN,
    ),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **_ROPE}}, RECORD),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}, RECORD),
    "mistral": ("mistral", _WINDOW, RECORD),
    "qwen2": ("qwen2", _MIXED | {"use_sliding_window": True, "tie_word_embeddings": True}, RECORD),
    "qwen3": ("qwen3", {"head_dim": 64}, RECORD),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}, RECORD),
    "qwen3-moe-mixed": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0]}, RECORD),
    "gemma2": ("gemma2", _MIXED | {"attn_logit_softcapping": 2.0}, RECORD),
    "gemma3": ("gemma3_text", _MIXED, RECORD),
    "granite": ("granite", {"residual_multiplier": 0.5}, RECORD),
    "gpt-oss": ("gpt_oss", _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}, RECORD),
    "gpt-neox": ("gpt_neox", {}, RECORD),
    "qwen3.5": ("qwen3_5_text", _DELTA, RECORD),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS | _SHARED, RECORD),
    "gemma4": ("gemma4_text", _GEMMA4, RECORD),
    "gemma4-own-kv": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 0}, RECORD),
    "glm-flash": ("glm4_moe_lite", _LATENT | _GROUPS, RECORD),
    "deepseek": ("deepseek_v3", _LATENT | _GROUPS | {"n_group": 4, "topk_group": 2}, RECORD),
    "mamba2": ("mamba2", _MAMBA | {"num_heads": 8, "n_groups": 2}, RECORD),
    "mamba": ("falcon_mamba", {"state_size": 16, "time_step_rank": 32}, RECORD),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}, RECORD),
    "bloom": ("bloom", {}, OWN),
}
# Their indexers pick a few tokens, and their windows and groups are short.
_INDEX = {"index_topk": 6, "index_head_dim": 32, "index_n_heads": 8}
_QWEN4 = _DELTA | {
    "layer_types": ["linear_attention", "indexed_attention"],
    **{"indexer_budget": 8, "indexer_head_dim": 64, "indexer_n_heads": 8, "hc_lowrank": 64},
    **{"ple_layer_ids": [1], "ple_embed_dim": 64, "ngram_vocab_size_base": 100},
    "eos_token_id": 5,
}
_COMPRESSED = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}
_DEEPSEEK4 = _WINDOW | {
    **{"layer_types": [*_COMPRESSED], "compress_rates": _COMPRESSED, "o_groups": 2},
    **{"mlp_layer_types": ["hash_moe", "moe"], "n_routed_experts": 8, "moe_intermediate_size": 64},
    **{"num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 64, "o_lora_rank": 64},
}
_CHUNKS = {"attention_chunk_size": 12, "no_rope_layers": [1, 0], "floor_scale": 4}
ON_A_FIXED_CACHE = {
    "qwen4": ("qwen4_moe_text", _QWEN4 | _EXPERTS | _SHARED, FIXED),
    "deepseek-3.2": (
        "deepseek_v32",
        _LATENT | _GROUPS | _INDEX | {"n_group": 2, "topk_group": 1},
        FIXED,
    ),
    "deepseek-4": ("deepseek_v4", _DEEPSEEK4 | _INDEX | {"index_topk": 3}, FIXED),
    "llama4": (
        "llama4_text",
        _CHUNKS | {"num_local_experts": 4, "intermediate_size_mlp": 128},
        FIXED,
    ),
    "diffllama": ("diffllama", {}, FIXED),
}


@functools.cache
def folder_of(name):
    import torch
    import transformers

    kind, options, _ = (MODELS | ON_A_FIXED_CACHE)[name]
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SIZES | tokens | options))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms, which start as zeros and ones
            parameter.data += 0.3 * torch.randn_like(parameter)
    folder = tempfile.TemporaryDirectory()
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder.name)
    return folder


def load(name, device="cpu", dtype="float32", optimized=True, **quantization):
    import fewbits.hf
    import transformers

    with unittest.mock.patch.dict(os.environ, FEWBITS_OPTIMIZE=str(int(optimized))):
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder_of(name).name,
            quantization_config=fewbits.hf.FewbitsConfig(**quantization),
            dtype=dtype,
            device_map=device,
            attn_implementation="eager" if name == "gemma2" else None,
        )


def pair(name, *arguments, **options):
    """An optimized model, and the same one left alone."""
    return [load(name, *arguments, optimized=each, **options) for each in (True, False)]


def prompt(device, batch=2, length=7, padding=0):
    import torch

    draws = torch.Generator().manual_seed(batch + length)
    ids = torch.randint(2, 256, (batch, length), generator=draws)
    ids[0, :padding] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def assert_ran(model, path, call="generate"):
    """`path` may go on with the start of its reason."""
    import fewbits.hf

    text = fewbits.hf.explain(model)
    last = text.splitlines()[-1]
    verb = "ran" if path.startswith(RECORD) else "took"
    assert last.startswith(f"The last call of {call} {verb} {path}"), text


def launches_of(model):
    """The names of those of its latest step."""
    from fewbits.hf._generation import records

    return [each.name for each in records.of(model).steps.records[-1].schedule.launches]


def run(model, inputs, steps=12, **options):
    import torch

    torch.manual_seed(1)
    wanted = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": steps}
    return model.generate(**inputs, **(wanted | options))


def assert_same(found, expected, tolerance=2e-3):
    import torch

    assert found.sequences.tolist() == expected.sequences.tolist()
    ours, theirs = torch.stack(found.logits), torch.stack(expected.logits)
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < tolerance


def compare(fast, plain, inputs, path=RECORD, steps=12, **options):
    """In float32, where even the tokens agree."""
    found, expected = (run(model, inputs, steps, **options) for model in (fast, plain))
    assert_ran(fast, path)
    assert_same(found, expected)
    return found, expected


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]
