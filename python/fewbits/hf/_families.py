"""The families that have fused layers, for decoding and for training."""

from __future__ import annotations

from typing import Any, NamedTuple


class Family(NamedTuple):
    head_norms: bool = False  # q and k pass through an RMSNorm of each head
    experts: bool = False  # a layer's MLP may be a router and its experts


# By model type. One whose modules have Llama's names needs only a row here: a fused layer is
# checked against the model's own before it is used.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "qwen3_moe": Family(head_norms=True, experts=True),
}


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")
