"""Small quantized language models, each beside a copy that takes transformers' own path."""

import copy
import functools
import os
import tempfile
import unittest.mock

FUSED, REPLAYED, OWN = "fused layers", "the model's own forward", "transformers' own path"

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
# name: (model type, options, the path that it must take)
MODELS = {
    "llama": ("llama", {}, FUSED),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, FUSED),
    "llama-dynamic-rope": (
        "llama",
        {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", **_ROPE}},
        FUSED,
    ),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **_ROPE}}, FUSED),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}, REPLAYED),
    "mistral": ("mistral", _WINDOW, FUSED),
    "qwen2": ("qwen2", _MIXED | {"use_sliding_window": True, "tie_word_embeddings": True}, FUSED),
    "qwen3": ("qwen3", {"head_dim": 64}, FUSED),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}, FUSED),
    "qwen3-moe-mixed": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0]}, FUSED),
    "gemma2": ("gemma2", _MIXED | {"attn_logit_softcapping": 2.0}, REPLAYED),
    "gemma3": ("gemma3_text", _MIXED, REPLAYED),
    "granite": ("granite", {"residual_multiplier": 0.5}, REPLAYED),
    "gpt-oss": ("gpt_oss", _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}, REPLAYED),
    "gpt-neox": ("gpt_neox", {}, REPLAYED),
    "granite-dynamic-rope": (
        "granite",
        {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", **_ROPE}},
        OWN,
    ),
    "bloom": ("bloom", {}, OWN),
}


@functools.cache
def folder_of(name):
    import torch
    import transformers

    kind, options, _ = MODELS[name]
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SIZES | options | tokens))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms, which start as zeros and ones
            parameter.data += 0.3 * torch.randn_like(parameter)
    folder = tempfile.TemporaryDirectory()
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


def assert_ran(model, path):
    import fewbits.hf

    text = fewbits.hf.explain(model)
    last = text.splitlines()[-1]
    assert last.startswith(f"The last greedy or sampling call ran {path}"), text
    if not path.startswith(OWN):
        assert ("CUDA graph" in last) == (model.device.type == "cuda"), text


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


def compare(fast, plain, inputs, path=FUSED, steps=12, **options):
    """In float32, where even the tokens agree."""
    found, expected = (run(model, inputs, steps, **options) for model in (fast, plain))
    assert_ran(fast, path)
    assert_same(found, expected)
    return found, expected


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]
