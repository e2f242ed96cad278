"""Lends a step the contents of transformers' cache, and gives the new keys and values back.

The attention kernel finds each layer's buffers through a table on the device. So a captured step
serves any cache of any length, and each call's buffers are its own: none outlives the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from fewbits.hf._generation.step import Step
from fewbits.hf._inspection import Unserved

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_DYNAMIC = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_STATIC = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
_LEAST_ROOM = 256  # positions. Growing costs a copy, so there is also an eighth of what is held


def windows_of(config: Any) -> list[int]:
    """How many positions each layer attends to, or 0 for all."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or getattr(
        config, "attention_chunk_size", None
    ):
        raise Unserved("it has layers of other kinds than full and sliding attention")
    layers = cache_utils.DynamicCache(config=config).layers
    return [getattr(layer, "sliding_window", 0) for layer in layers]


def check(cache: Any, windows: Sequence[int]) -> None:
    if type(cache) not in _CACHES or cache.offloading:
        raise Unserved(f"the cache is {'offloaded' if type(cache) in _CACHES else type(cache)}")
    for layer, window in zip(cache.layers, windows, strict=False):
        if type(layer) not in (*_DYNAMIC, *_STATIC):
            raise Unserved(f"the cache has a {type(layer).__name__}")
        if getattr(layer, "sliding_window", window) != window:
            raise Unserved("the cache's sliding window is not the model's")


class Loan:
    """For `expected` steps at most, which only sizes the buffers. `mask` is (batch, positions)."""

    def __init__(self, cache: Any, step: Step, mask: Tensor | None, expected: int) -> None:
        self._cache, self._step, self._mask, self._expected = cache, step, mask, expected
        self._length = int(cache.get_seq_length())
        # For each layer: keys, values, and how many positions of them the cache already has.
        self._buffers: list[tuple[Tensor, Tensor, int]] = []
        self._room = self._confirmed = 0

    def reserve(self) -> None:
        """Makes room for one step beyond those that are confirmed."""
        if self._confirmed == self._room:
            self.give_back()
            self._borrow()

    def confirm(self) -> None:
        """The last step counts."""
        self._confirmed += 1

    def give_back(self) -> None:
        """Adds the confirmed steps' keys and values to the cache, and drops the rest."""
        steps, self._room, self._confirmed = self._confirmed, 0, 0
        self._length, self._expected = self._length + steps, self._expected - steps
        while self._buffers:  # a layer at a time, so that the cache is never held twice
            keys, values, held = self._buffers.pop()
            if steps:
                new = (each[:, :, held : held + steps].clone() for each in (keys, values))
                self._cache.layers[len(self._buffers)].update(*new)

    def _borrow(self) -> None:
        length, step = self._length, self._step
        room = min(max(self._expected, 1), max(_LEAST_ROOM, length // 8))
        if self._mask is not None:
            known = self._mask[:, :length].to(step.device, torch.bool)
            self._mask = torch.cat([known, known.new_ones(len(known), room)], 1)
        rows = []
        for layer, (heads, size) in zip(self._cache.layers, step.cache_shapes, strict=False):
            held = min(length, layer.keys.shape[2])
            shape = (len(step.tokens), heads, held + room, size)
            keys, values = (
                _with_room(each, shape, held, step) for each in (layer.keys, layer.values)
            )
            if type(layer) in _DYNAMIC:  # frees the original
                layer.keys, layer.values = keys[:, :, :held], values[:, :, :held]
            self._buffers.append((keys, values, held))
            mask = (0, 0)
            if self._mask is not None:
                mask = (self._mask.data_ptr() + length - held, length + room)
            rows.append((keys.data_ptr(), values.data_ptr(), keys.shape[2], held, *mask))
        step.point_at(rows, length)
        self._room = room


def _with_room(stored: Tensor, shape: tuple[int, ...], held: int, step: Step) -> Tensor:
    if (*stored.shape[:2], stored.shape[3]) != (*shape[:2], shape[3]):
        raise ValueError(f"the cache has shape {tuple(stored.shape)} but the model needs {shape}")
    is_usable = stored.is_contiguous() and (stored.dtype, stored.device) == (
        step.dtype,
        step.device,
    )
    if is_usable and stored.shape[2] >= shape[2]:  # a static cache
        return stored
    roomy = torch.empty(shape, dtype=step.dtype, device=step.device)
    roomy[:, :, :held] = stored[:, :, :held]
    return roomy
