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
    absent = [part.is_meta or is_sharded(part) for part in others]
    given = [
        torch.zeros(1, device="cpu") if a else p.detach()
        for p, a in zip(others, absent, strict=True)
    ]
    parts = dict(zip(layout.parts(), [given[0].new_empty(0), *given], strict=True))
    if "nested_table" in parts:  # safetensors refuses one table that all the layers share
        parts["nested_table"] = parts["nested_table"].clone()
    entries = keys.encode(name, layout, parts)
    del entries[name]
    for part, is_absent, stand_in in zip(others, absent, list(parts.values())[1:], strict=True):
        if is_absent:
            entries |= {key: part for key, value in entries.items() if value is stand_in}
    return entries


def read(
    entries: Mapping[str, Any], name: str, layout_before: str | None = None
) -> tuple[WeightParts | None, list[str]]:
    """The weight under `name`, or None if it has no scales, and the keys that belong to it.

    Raises:
        FormatError: Its entries are incomplete or do not fit each other.
    """
    described = [*bitsandbytes.keys_of(name, "nf4")[1:], *keys.int8_keys(name)]
    if not any(key in entries for key in (*described, name + native.LAYOUT_SUFFIX)):
        return None, [name]
    codes = entries[name]
    own = {key: _with_memory(entries[key]) for key in keys_beside(name, entries)}
    # The keys of int8 do not hold the original's dtype.
    dtype = FLOAT16 if layout_before is None else Layout.from_text(layout_before).dtype
    layout, parts = keys.decode({name: _with_memory(codes), **own}, name, dtype)
    if tuple(codes.shape) == (*layout.shape, 1):  # as `keys.guarded` stores them
        codes = codes[..., 0]
    others = list(parts.values())[1:]
    if any(getattr(entries[key], "is_meta", False) for key in own):
        others = [part.to("meta") for part in others]
    return WeightParts([codes, *others], layout.to_text()), keys.keys_of(name, layout)


def keys_beside(name: str, entries: Mapping[str, Any]) -> list[str]:
    """Those that may hold the scales of the weight under `name`."""
    of_int8 = keys.int8_keys(name)
    return [key for key in entries if key in of_int8 or key.startswith(f"{name}.")]


def _with_memory(value: Any) -> Any:
    """Only the size of a meta or sharded tensor is checked, so untouched pages stand in for it."""
    if isinstance(value, Tensor) and (value.is_meta or is_sharded(value)):
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return value


def require_shape(weight: WeightParts | Tensor, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise FormatError(f"it has shape {tuple(weight.shape)} but the module needs {shape}")


def require_floats(values: Tensor, shape: tuple[int, ...]) -> None:
    if not values.is_floating_point() or values.shape != shape:
        raise FormatError(
            f"it is {values.dtype} of shape {tuple(values.shape)} and has no scales beside it; "
            f"the module needs codes with their scales, or floats of shape {shape}"
        )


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
