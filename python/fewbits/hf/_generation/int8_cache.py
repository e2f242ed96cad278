"""The 8-bit KV cache: transformers' dynamic cache, whose keys and values are codes.

A position of a head is its int8 codes and then the four bytes of its scale, as fb_attention has it.
So whatever crops, reorders or copies a cache works as it is.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

_SCALE_BYTES, _LARGEST = 4, 127


def encode(values: Tensor) -> Tensor:
    wide = values.float()
    scales = wide.abs().amax(-1, keepdim=True).div_(_LARGEST).contiguous()
    codes = (wide / scales).nan_to_num_(0, 0, 0).round_().clamp_(-_LARGEST, _LARGEST)
    return torch.cat([codes.to(torch.int8), scales.view(torch.int8)], -1)


def decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    scales = stored[..., -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return (stored[..., :-_SCALE_BYTES] * scales.view(torch.float32)).to(dtype)


class Int8Layer(cache_utils.DynamicLayer):  # type: ignore[no-untyped-call]
    def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> Any:  # type: ignore[override]
        """A prompt attends to its own exact keys and values."""
        is_first = not self.get_seq_length()
        held = super().update(encode(keys.detach()), encode(values.detach()), *more, **named)
        if is_first:
            return keys, values
        return decode(held[0], keys.dtype), decode(held[1], values.dtype)


class Int8SlidingWindowLayer(Int8Layer, cache_utils.DynamicSlidingWindowLayer):  # type: ignore[misc, no-untyped-call]
    pass


class Int8HybridLayer(Int8Layer, cache_utils.LinearAttentionAndFullAttentionLayer):  # type: ignore[misc, no-untyped-call]
    pass


LAYERS: dict[type, type] = {
    cache_utils.DynamicLayer: Int8Layer,
    cache_utils.DynamicSlidingWindowLayer: Int8SlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer: Int8HybridLayer,
}


def prepare_cache(
    own: Callable[..., Any],
    model: Any,
    config: Any,
    given: dict[str, Any],
    *more: Any,
    **named: Any,
) -> Any:
    """In place of `_prepare_cache_for_generation`, whose quantized backends are a fixed list."""
    options = dict(config.cache_config or {}) if config.cache_implementation == "quantized" else {}
    has_one = any(isinstance(each, cache_utils.Cache) for each in given.values())
    if options.pop("backend", None) != "fewbits" or has_one or config.use_cache is False:
        return own(model, config, given, *more, **named)
    if options not in ({}, {"nbits": 8}):
        raise ValueError(
            f"generate: cache_config has {options}, but the fewbits backend takes only nbits=8"
        )
    config = copy.copy(config)
    config.cache_implementation = None
    result = own(model, config, given, *more, **named)
    caches = [each for each in given.values() if isinstance(each, cache_utils.Cache)]
    if [*map(type, caches)] != [cache_utils.DynamicCache] or not caches[0].layers:
        raise _refusal("a class of its own")
    for layer in caches[0].layers:
        if isinstance(layer, cache_utils.CacheLayerMixin):  # the others have no keys
            if type(layer) not in LAYERS:
                raise _refusal(f"a {type(layer).__name__}")
            layer.__class__ = LAYERS[type(layer)]
    return result


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"generate: fewbits cannot quantize this model's cache, which has {what}. Leave "
        "cache_implementation out"
    )
