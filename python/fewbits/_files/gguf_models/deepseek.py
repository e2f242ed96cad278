"""The settings of DeepSeek's attention and routing, which GLM shares."""

from __future__ import annotations

from typing import NamedTuple

from fewbits._files.gguf_models.metadata import Config, Options, Pairs
from fewbits._files.gguf_models.settings import KV_HEADS, layers_of

_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func


class LatentAttention:
    """Newer files describe the latent head that llama.cpp caches, and the real ones as `_mla`."""

    def read(self, options: Options, config: Config) -> Config:
        rank, rotated = options.size("attention.kv_lora_rank"), options.size("rope.dimension_count")
        heads, end = config["num_attention_heads"], ""
        if options.size("attention.key_length_mla", 0, 0):
            options.require("attention.key_length", rank + rotated)
            options.require("attention.value_length", rank)
            end = "_mla"
        options.require(KV_HEADS, 1 if end else heads)
        return {
            "num_key_value_heads": heads,
            "kv_lora_rank": rank,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": options.size(f"attention.key_length{end}", least=rotated + 1)
            - rotated,
            "v_head_dim": options.size(f"attention.value_length{end}"),
        }

    def write(self, config: Config) -> Pairs:
        rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
        return {
            KV_HEADS: 1,
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + rotated,
            "attention.value_length": rank,
            "attention.key_length_mla": config["qk_nope_head_dim"] + rotated,
            "attention.value_length_mla": config["v_head_dim"],
        }


def routes_by_sigmoid(options: Options) -> bool:
    """Files of DeepSeek-V2 and GLM-Flash may not say. Only a sigmoid's router has a bias."""
    has_bias = any(key.endswith(".exp_probs_b.bias") for key in options.tensors.entries)
    stated = options.size("expert_gating_func", 0, 0)
    return stated == _SIGMOID or (not stated and has_bias)


class Routing(NamedTuple):
    is_sigmoid: bool

    def read(self, options: Options, config: Config) -> Config:
        if options.size("expert_gating_func", 0, 0):
            options.require("expert_gating_func", _SIGMOID if self.is_sigmoid else _SOFTMAX)
        groups = options.size("expert_group_count", 1, 0) or 1
        dense = options.size("leading_dense_block_count", 0, 0)
        found: Config = {
            "n_group": groups,
            "topk_group": options.size("expert_group_used_count", 1, 0, groups) or 1,
            "routed_scaling_factor": options.real("expert_weights_scale", 1, 0) or 1.0,
            "first_k_dense_replace": dense,
            "num_nextn_predict_layers": 0,
        }
        if config["model_type"] == "glm4_moe_lite":
            found["mlp_layer_types"] = [
                "dense" if n < dense else "sparse" for n in layers_of(config)
            ]
        if self.is_sigmoid:
            return found | {"norm_topk_prob": options.flag("expert_weights_norm", False)}
        return found | {"topk_method": "group_limited_greedy" if groups > 1 else "greedy"}

    def write(self, config: Config) -> Pairs:
        kinds = config.get("mlp_layer_types")
        is_grouped = config.get("topk_method") != "greedy" or self.is_sigmoid
        groups, used = (config[name] or 1 for name in ("n_group", "topk_group"))
        pairs = {
            "expert_gating_func": _SIGMOID if self.is_sigmoid else _SOFTMAX,
            "expert_weights_scale": float(config["routed_scaling_factor"]),
            "expert_weights_norm": self.is_sigmoid and bool(config["norm_topk_prob"]),
            "leading_dense_block_count": (
                kinds.count("dense") if kinds else config["first_k_dense_replace"]
            ),
        }
        if is_grouped and used < groups:
            pairs |= {"expert_group_count": groups, "expert_group_used_count": used}
        return pairs
