"""The families that train with fused layers, alone or as the language model of a multimodal one."""

from __future__ import annotations

from typing import Any, NamedTuple


class Family(NamedTuple):
    head_norms: bool = False  # q and k pass through an RMSNorm of each head
    window: bool = False  # the attention function is told the sliding window


# By model type. One whose modules have Llama's names needs only a row here: a fused layer is
# checked against the model's own before it is used.
FAMILIES = {
    "llama": Family(),
    "ministral": Family(window=True),
    "mistral": Family(window=True),
    "mixtral": Family(window=True),
    "qwen2": Family(window=True),
    "qwen2_moe": Family(),
    "qwen3": Family(head_norms=True, window=True),
    "qwen3_moe": Family(head_norms=True, window=True),
    "qwen3_vl_moe_text": Family(head_norms=True),
    "qwen3_vl_text": Family(head_norms=True),
}


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")
