"""Lends a step the contents of transformers' cache, and gives the new ones back.

The attention kernel finds each layer's buffers through a table on the device. So a captured step
serves any cache of any length, and each call's buffers are its own: none outlives the call.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from fewbits._record.graph import Unsupported
from fewbits.hf._generation import int8_cache

NAMES = ("cache", "cache_params", "past_key_values")  # of the argument, which transformers renamed
_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_PLAIN_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer"),
    "DummyLayer",
)
# These keep more than keys and values, so only a step of fixed size serves them.
COMPRESSED = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
_STATES = ("conv_states", "recurrent_states")
COUNTER = "cumulative_length_linear"
_LEAST_ROOM = 256  # positions. Growing costs a copy, so there is also an eighth of what is held
# By their ids, for keys and values that were left in a buffer with room: that buffer, where they
# end in it, and a reference that drops the entry with them. A WeakIdKeyDictionary is far slower.
_roomy: dict[int, tuple[Tensor, int, Any]] = {}


def check(cache: Any) -> None:
    if type(cache) not in _CACHES or cache.offloading:
        what = "offloaded" if type(cache) in _CACHES else f"a {type(cache).__name__}"
        raise Unsupported(f"the cache is {what}")
    for kind in set(map(type, cache.layers)).difference(int8_cache.LAYERS.values()):
        name = kind.__name__
        is_known = name in _PLAIN_LAYERS + COMPRESSED or name.startswith("LinearAttention")
        if not is_known or kind.__module__ != cache_utils.__name__:
            raise Unsupported(f"the cache has a {name}")
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        raise Unsupported("the cache keeps its past for a rollback")


def is_compressed(cache: Any) -> bool:
    return any(type(layer).__name__ in COMPRESSED for layer in cache.layers)


def kv_layers(cache: Any) -> dict[int, Any]:
    """Those that hold keys and values."""
    return {i: layer for i, layer in enumerate(cache.layers) if vars(layer).get("keys") is not None}


def match_dtypes(cache: Any) -> None:
    """For autocast, under which float32 norms make only the keys wide. No value changes."""
    for layer in kv_layers(cache).values():
        is_plain = type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer")
        if is_plain and layer.keys.dtype != layer.values.dtype:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()


def states_of(cache: Any) -> dict[Any, Tensor]:
    """Those of recurrent layers, which a step changes in place."""
    return {
        (name, index, which): state
        for index, layer in enumerate(cache.layers)
        for name in _STATES
        for which, state in vars(layer).get(name, {}).items()
        if state is not None
    }


def window_of(layer: Any) -> int:
    """How many positions it lets a token attend to, or 0 for all."""
    if isinstance(layer, cache_utils.StaticSlidingWindowLayer):
        return int(layer.max_cache_len)
    return int(getattr(layer, "sliding_window", 0))


def length_of(cache: Any) -> int | None:
    """None for a cache that does not count its tokens."""
    for layer in cache.layers:
        if vars(layer).get("keys") is not None:
            return int(layer.get_seq_length())
    counters = (vars(layer).get(COUNTER) for layer in cache.layers)
    return next((int(counter) for counter in counters if counter is not None), None)


def signature(cache: Any) -> Hashable:
    layers = [
        (index, window_of(layer), _outline(layer.keys), _outline(layer.values))
        for index, layer in kv_layers(cache).items()
    ]
    states = [(name, x.shape, x.dtype, x.stride()) for name, x in states_of(cache).items()]
    return type(cache), *map(type, cache.layers), *layers, *states


def _outline(stored: Tensor) -> Hashable:
    shape = [*stored.shape]
    del shape[2:3]
    return stored.dtype, *shape


def contents(cache: Any) -> list[Any]:
    """By identity, all that a callback could replace."""
    tables = [vars(cache), *map(vars, cache.layers)]
    return [value for table in tables for value in table.values()] + [*states_of(cache).values()]


def stand_in(cache: Any, rows: int, length: int) -> Any:
    """One like a dynamic cache of one sequence, but with `rows` sequences of `length` tokens."""
    if type(cache) is not cache_utils.DynamicCache:
        raise Unsupported("its cache is static")
    twin = copy.copy(cache)
    twin.layers = [*map(copy.copy, cache.layers)]
    for own in map(vars, twin.layers):
        own.update({name: dict(value) for name, value in own.items() if type(value) is dict})
        if own.get("keys") is not None:
            for name in ("keys", "values"):
                own[name] = own[name][:, :, -length:].repeat_interleave(rows, 0)
        if "cumulative_length" in own:
            own["cumulative_length"] = length
        if COUNTER in own:
            own[COUNTER] = torch.full_like(own[COUNTER], length)
    for (name, index, which), state in states_of(cache).items():
        vars(twin.layers[index])[name][which] = state.repeat_interleave(rows, 0)
    return twin


class Loan:
    """`mask` is (batch, positions). `expected` steps at most only size the buffers."""

    def __init__(
        self,
        cache: Any,
        length: int,
        states: dict[Hashable, Tensor],
        mask: Tensor | None,
        expected: int,
    ) -> None:
        self._cache, self._mask, self._expected = cache, mask, expected
        self._layers = list(kv_layers(cache).values())
        own = states_of(cache)
        self._states = [*own.values()], [states[name] for name in own]
        if states:
            torch._foreach_copy_(*self._states[::-1])
        self.length = length  # with the confirmed steps
        self._given = self._shown = length  # what the cache itself has, of keys and of states
        self._buffers: list[tuple[Tensor, Tensor, int]] = []  # and their first position
        self._end = length  # of the room
        self.is_halfway = False  # through giving keys to the cache
        # For beams: the buffers that are alike as one tensor, with their first position.
        self._slabs: list[tuple[Tensor, int]] | None = None

    def reserve(self, steps: int) -> list[Sequence[int]] | None:
        """Makes room for so many more. Gives each layer's fb_kv_cache, if they change."""
        if self.length + steps <= self._end:
            return None
        self._give_keys()
        length = self.length
        room = max(steps, min(self._expected, max(_LEAST_ROOM, length // 8)))
        limits = [x.max_cache_len for x in self._layers if type(x) is cache_utils.StaticLayer]
        if (room := min([room, *(limit - length for limit in limits)])) < steps:
            raise Unsupported("the static cache is full")
        found: list[Any] = [
            [_roomy.pop(id(each.keys), None), _roomy.pop(id(each.values), None)]
            for each in self._layers
        ]
        left = [n * (n >= steps) for n in itertools.starmap(_room_left, found)]
        room = min([room, *filter(None, left)])
        if self._mask is not None:
            known = self._mask[:, :length].bool()
            self._mask = torch.cat([known, known.new_ones(len(known), room)], 1)
            self._masks = {at: self._mask.to(at) for at in {x.keys.device for x in self._layers}}
        rows: list[Sequence[int]] = []
        self._buffers.clear()
        slots = self._slots(room)
        for layer, pair, has_room in zip(self._layers, found, left, strict=True):
            if has_room:
                (keys, held, _), (values, _, _) = pair
            else:
                held = min(length, layer.keys.shape[2])
                keys = _with_room(layer.keys, held, room, slots)
                values = _with_room(layer.values, held, room, slots)
                if isinstance(layer, cache_utils.DynamicLayer):  # frees the original
                    layer.keys, layer.values = keys[:, :, :held], values[:, :, :held]
            self._buffers.append((keys, values, length - held))
            pair.clear()
            mask = (0, 0)
            if self._mask is not None:
                mask = (self._masks[keys.device].data_ptr() + length - held, length + room)
            rows.append((keys.data_ptr(), values.data_ptr(), keys.shape[2], held, *mask))
        self._end = length + room
        return rows

    def join(self) -> None:
        """From the next reservation on, a dynamic cache can be reordered."""
        if self._slabs is None:
            self._slabs, self._end = [], self.length

    def _slots(self, room: int) -> dict[Hashable, list[Tensor]]:
        """Buffers in new slabs, by the shape, dtype and device of what they are for."""
        slots: dict[Hashable, list[Tensor]] = {}
        if self._slabs is not None:
            self._slabs.clear()
            stored = [x for layer in self._layers for x in (layer.keys, layer.values)]
            kinds = collections.Counter((x.shape, x.dtype, x.device) for x in stored)
            for kind, count in kinds.items():
                (*outer, held, size), dtype, device = kind
                slab = torch.empty(count, *outer, held + room, size, dtype=dtype, device=device)
                self._slabs.append((slab, self.length - held))
                slots[kind] = [*slab]
        return slots

    def reorder(self, order: Tensor, recent: int) -> None:
        """Of the sequences that trade places, only the last `recent` positions differ."""
        for slab, first in self._slabs or ():
            part = slab[:, :, :, max(self.length - first - recent, 0) : self.length - first]
            part.copy_(part.index_select(1, order.to(part.device)))

    def count(self, steps: int) -> None:
        """It may go back, but only over steps of one reservation that have not been shown."""
        self.length, self._expected = self.length + steps, self._expected - steps

    def _give_keys(self) -> None:
        steps, self.is_halfway = self.length - self._given, True
        for layer, (keys, values, first) in zip(
            self._layers if steps else (), self._buffers, strict=False
        ):
            end, window = self.length - first, window_of(layer)
            if not isinstance(layer, cache_utils.DynamicLayer):
                layer.update(*(x[:, :, end - steps : end].clone() for x in (keys, values)))
                continue
            start = max(0, end - window + 1) if window else 0
            layer.keys, layer.values = (x.narrow(2, start, end - start) for x in (keys, values))
            if window:
                layer.cumulative_length = self.length
        for layer in self._cache.layers if steps else ():
            if COUNTER in vars(layer) and layer.conv_states[0] is not None:
                vars(layer)[COUNTER].add_(steps)
        self._given, self.is_halfway = self.length, False

    def show(self) -> None:
        """Brings the cache up to date. If it has states, every step must be confirmed."""
        if self._states[0] and self._shown < self.length:
            torch._foreach_copy_(*self._states)
        self._shown = self.length
        self._give_keys()

    def leave(self) -> None:
        """Gives the cache back with the room still behind it, for the first loan that comes."""
        self.show()
        for layer, (keys, values, first) in zip(self._layers, self._buffers, strict=True):
            if isinstance(layer, cache_utils.DynamicLayer):
                for shown, buffer in ((layer.keys, keys), (layer.values, values)):
                    watch = weakref.ref(shown, functools.partial(_roomy.pop, id(shown)))
                    _roomy[id(shown)] = buffer, self.length - first, watch

    def give_back(self) -> None:
        self.show()
        self._buffers.clear()
        for layer in self._layers:  # one at a time, so that the cache is never held twice
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()


def _room_left(keys: Any, values: Any) -> int:
    are_alike = keys and values and (keys[0].shape[:3], keys[1]) == (values[0].shape[:3], values[1])
    is_writable = are_alike and (torch.is_inference_mode_enabled() or not keys[0].is_inference())
    return int(keys[0].shape[2] - keys[1]) if is_writable else 0


def _with_room(stored: Tensor, held: int, room: int, slots: dict[Hashable, list[Tensor]]) -> Tensor:
    if stored.is_contiguous() and stored.shape[2] >= held + room:  # a static cache
        return stored
    if slots:
        roomy = slots[stored.shape, stored.dtype, stored.device].pop()
    else:
        roomy = stored.new_empty(*stored.shape[:2], held + room, stored.shape[3])
    roomy[:, :, :held] = stored[:, :, :held]
    return roomy
