"""A weight's entries in a state_dict. The containers know the keys, and only plain tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewbits._containers import bitsandbytes, keys, native
from fewbits._dtypes import FLOAT16
from fewbits._errors import FormatError
from fewbits._formats.layout import Layout
from fewbits.torch._parts import WeightParts


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def write(name: str, weight: WeightParts) -> dict[str, Tensor]:
    """Every entry but the codes, which are `name` itself. They share the weight's memory."""
    layout, (_, *others) = Layout.from_text(weight.layout), weight.parts
    given = [torch.zeros(1, device="cpu") if part.is_meta else part.detach() for part in others]
    parts = dict(zip(layout.parts(), [given[0].new_empty(0), *given], strict=True))
    if "nested_table" in parts:  # safetensors refuses one table that all the layers share
        parts["nested_table"] = parts["nested_table"].clone()
    entries = keys.encode(name, layout, parts)
    del entries[name]
    for part, stand_in in zip(others, list(parts.values())[1:], strict=True):
        if part.is_meta:
            entries |= {key: part for key, value in entries.items() if value is stand_in}
    return entries


def read(
    entries: Mapping[str, Any], name: str, like: WeightParts | None
) -> tuple[WeightParts | None, list[str]]:
    """The weight under `name`, or None if it has no scales, and the keys that belong to it.

    Raises:
        FormatError: Its entries are incomplete or do not fit each other.
    """
    described = [*bitsandbytes.keys_of(name, "nf4")[1:], *keys.int8_keys(name)]
    if not any(key in entries for key in (*described, name + native.LAYOUT_SUFFIX)):
        return None, [name]
    codes = entries[name]
    own = {k: v for k, v in entries.items() if k in described or k.startswith(f"{name}.")}
    own = {key: _with_memory(value) for key, value in own.items()}
    # The keys of int8 do not hold the original's dtype.
    dtype = FLOAT16 if like is None else Layout.from_text(like.layout).dtype
    layout, parts = keys.decode({name: _with_memory(codes), **own}, name, dtype)
    others = list(parts.values())[1:]
    if any(getattr(entries[key], "is_meta", False) for key in own):
        others = [part.to("meta") for part in others]
    return WeightParts([codes, *others], layout.to_text()), keys.keys_of(name, layout)


def _with_memory(value: Any) -> Any:
    """Only the size of a meta or sharded tensor is checked, so untouched pages stand in for it."""
    if isinstance(value, Tensor) and (value.is_meta or is_sharded(value)):
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return value


def require_shape(weight: WeightParts, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise FormatError(f"it has shape {weight.shape} but the module needs {shape}")


def overwrite(old: WeightParts | None, new: WeightParts) -> bool:
    """In place if the layout is the same, so that a captured CUDA graph stays valid."""
    if old is None or old.layout != new.layout:
        return False
    pairs = list(zip(old.parts, new.parts, strict=True))
    if (pairs[0][0].shape, pairs[0][0].dtype) != (pairs[0][1].shape, pairs[0][1].dtype):
        return False
    for target, source in pairs:
        fits = (target.numel(), target.dtype) == (source.numel(), source.dtype)
        # Autograd could not tell that an inference tensor has changed.
        if not fits or target.is_meta or source.is_meta or target.is_inference():
            return False
    for target, source in pairs:
        target.copy_(source.reshape(target.shape))
    return True
