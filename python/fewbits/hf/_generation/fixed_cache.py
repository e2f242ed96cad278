"""A static cache that stands in for a dynamic one, so that no shape of a step grows."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from fewbits._record.graph import Unsupported
from fewbits.hf._generation import kv_cache

_STREAMS = ("compressed_states", "compression_tails")
_NOT_THE_TOKENS = "its cache holds something other than the tokens so far"
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")


class _Promoting:
    """It takes keys and values of a narrower dtype, as a dynamic layer does."""

    def update(self: Any, k: Tensor, v: Tensor, *more: Any, **named: Any) -> Any:
        k, v = k.to(self.keys.dtype), v.to(self.values.dtype)
        return super().update(k, v, *more, **named)  # type: ignore[misc]


class _Window(_Promoting):
    """Unlike transformers' static window, it gives a forward its length as a tensor."""

    is_sliding = True
    max_cache_len: int
    cumulative_length: Tensor
    keys: Tensor
    values: Tensor
    is_full: bool
    length: int

    def update(self: Any, k: Tensor, v: Tensor, *more: Any, **named: Any) -> Any:
        if not self.is_full:
            return super().update(k, v, *more, **named)
        self.cumulative_length.add_(1)
        for held, new in ((self.keys, k), (self.values, v)):
            held.copy_(torch.cat([held[:, :, 1:], new], 2))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.length + query_length - self.max_cache_len
        return self.max_cache_len, first if self.is_full else 0


@functools.cache
def _static_class(dynamic: str) -> Any:
    if dynamic not in ("DynamicLayer", "DynamicSlidingWindowLayer", *kv_cache.COMPRESSED):
        raise Unsupported(f"the cache has a {dynamic}")
    is_compressed = dynamic in kv_cache.COMPRESSED
    static = getattr(cache_utils, "StaticCompressedLayer" if is_compressed else "StaticLayer")
    return type("TwinLayer", (_Window if "Window" in dynamic else _Promoting, static), {})


def full_windows(cache: Any, length: int) -> tuple[bool, ...]:
    """For each layer, whether it drops a position whenever it gains one."""
    return tuple(0 < kv_cache.window_of(layer) <= length + 1 for layer in cache.layers)


class Twin:
    """Empty, with room for `capacity` positions.

    `groups` has the tokens in each compressed state, by its name in `tensors`. One that is left
    out is made by the first forward.
    """

    def __init__(self, like: Any, length: int, capacity: int, groups: dict[Hashable, int]) -> None:
        if type(like) is not cache_utils.DynamicCache:
            raise Unsupported("its cache is static")
        self.capacity, self.groups = capacity, groups
        self.end = capacity  # or sooner, where a window fills
        self.cache: Any = object.__new__(cache_utils.StaticCache)
        cache_utils.Cache.__init__(self.cache, layers=[])
        for own, is_full in zip(like.layers, full_windows(like, length), strict=True):
            if type(own).__name__ in _WITHOUT_KEYS:
                self.cache.layers.append(_with_own_states(own))
            else:
                self.cache.layers.append(self._static(own, length, is_full))

    def _static(self, own: Any, length: int, is_full: bool) -> Any:
        window, index, capacity = kv_cache.window_of(own), len(self.cache.layers), self.capacity
        layer = _static_class(type(own).__name__)(max_cache_len=min(window or capacity, capacity))
        if window:
            layer.is_full, layer.length, layer.max_compression_len = is_full, length, capacity
            self.end = self.end if is_full else min(self.end, window)
        if own.keys is None:
            return layer
        if own.keys.ndim != 4 or own.keys.shape[2] != min(length, (window or length + 1) - 1):
            raise Unsupported(_NOT_THE_TOKENS)
        layer.lazy_initialization(own.keys, own.values)
        for name, x in vars(own).get("compression_tails", {}).items():
            layer.compression_tails[name] = x.new_zeros(x.shape)
        for name, x in vars(own).get("compressed_states", {}).items():
            if group := self.groups.get(("compressed_states", index, name)):
                layer.compressed_states[name] = x.new_zeros(
                    len(x), -(-capacity // group), *x.shape[2:]
                )
        return layer

    def tensors(self) -> dict[Any, Tensor]:
        return _tensors_of(self.cache)

    def stand_at(self, length: int) -> None:
        """For the masks of the next step. Its tensors count by themselves."""
        for layer in self.cache.layers:
            if isinstance(layer, _Window):
                layer.length = length

    def span(self, name: Any, length: int) -> tuple[slice, ...]:
        """The part of a tensor that a dynamic cache would have."""
        kind, layer = name[0], self.cache.layers[name[1]]
        if kind == "compressed_states":
            return slice(None), slice(-(-length // self.groups[name]))
        if kind not in ("keys", "values"):
            return ()
        if getattr(layer, "is_full", False):
            return slice(None), slice(None), slice(1, None)
        return slice(None), slice(None), slice(length)

    def load(self, cache: Any, length: int) -> None:
        given = _tensors_of(cache)
        for name, own in self.tensors().items():
            if name not in given:
                own.fill_(length)
                continue
            span = self.span(name, length)
            if own[span].shape != given[name].shape:
                raise Unsupported(_NOT_THE_TOKENS)
            (own.zero_()[span] if span else own).copy_(given[name])  # masked, it must be finite

    def store(self, cache: Any, length: int) -> None:
        """Gives the dynamic cache copies of all that it has."""
        given = _tensors_of(cache)
        for name, own in self.tensors().items():
            kind, index, *which = name
            layer, part = cache.layers[index], own[self.span(name, length)]
            if kind in ("keys", "values"):
                window = kv_cache.window_of(layer)
                setattr(layer, kind, part[:, :, 1 - window if window else 0 :].clone())
            elif kind in _STREAMS:
                vars(layer)[kind][which[0]] = part.clone()
            elif name in given:
                given[name].copy_(part)
            elif kind in vars(layer):
                setattr(layer, kind, length)


def _with_own_states(layer: Any) -> Any:
    def fresh(value: Any) -> Any:
        if type(value) is dict:
            return {name: fresh(each) for name, each in value.items()}
        return torch.zeros_like(value) if isinstance(value, Tensor) else value

    twin = copy.copy(layer)
    vars(twin).update(fresh(vars(layer)))
    return twin


def _tensors_of(cache: Any) -> dict[Any, Tensor]:
    """By the attribute's name, the layer's index, and any key in that attribute."""
    found: dict[Any, Tensor] = dict(kv_cache.states_of(cache))
    for index, own in enumerate(map(vars, cache.layers)):
        for name in ("keys", "values", "cumulative_length", kv_cache.COUNTER):
            if isinstance(own.get(name), Tensor):
                found[name, index] = own[name]
        for name in _STREAMS:
            found |= {(name, index, which): x for which, x in own.get(name, {}).items()}
    return found
