"""Brings a stack of experts from pinned host memory to its GPU, for each grouped product.

With few rows, only the active experts come, by kernels that a CUDA graph can hold. A cache on the
GPU spares the most used ones the bus. With many rows, whole layers come, one ahead of their use.
Between such passes their room holds the last layers, which so need no cache.
Products find a stack by its addresses, so autograd and records need not know of any of this.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits import _devices, _tensor
from fewbits._arrays.torch_adapter import ADAPTER, torch_dtype
from fewbits._calls import memory
from fewbits._formats.layout import Layout
from fewbits._loader import backend_for
from fewbits._tensor import QuantizedTensor
from fewbits.torch._parts import WeightParts

LAYERS_AHEAD = 2  # on the GPU at once: the one in use, and the next
_ROWS_TO_STREAM = 16  # of each expert, on average. Then nearly all are active

Parts = dict[str, Tensor]

_stacks: dict[tuple[tuple[int, ...], str], Stack] = {}


def stack_at(addresses: tuple[int, ...], layout: str) -> Stack | None:
    return _stacks.get((addresses, layout))


def has_stacks(layout: str) -> bool:
    return any(key[1] == layout for key in [*_stacks])


def stack_of(weight: WeightParts) -> Stack | None:
    return stack_at(tuple(part.data_ptr() for part in weight.parts), weight.layout)


def refresh(weight: WeightParts) -> None:
    """After its parts were overwritten."""
    if _stacks and type(weight.parts[0]) is Tensor and (stack := stack_of(weight)):
        stack.fill_cache(weight)


def register(layers: Sequence[Sequence[WeightParts]], spare: int) -> None:
    """The stacks of one GPU, by layer, in order. They may use `spare` bytes of its memory."""
    sizes = [sum(part.nbytes for weight in layer for part in weight.parts) for layer in layers]
    room = min(spare, LAYERS_AHEAD * max(sizes))
    cached = sizes[:-LAYERS_AHEAD]
    share = min((spare - room) / max(sum(cached), 1), 1.0)
    pipeline = Pipeline(layers[0][0].parts[0].device, room) if room >= max(sizes) else None
    for index, layer in enumerate(layers):
        stacks = [Stack(w, index, share * (index < len(cached)), room, pipeline) for w in layer]
        if pipeline:
            pipeline.layers.append(weakref.WeakSet(stacks))


@functools.cache
def _with_experts(layout: Layout, count: int) -> Layout:
    return Layout(layout.spec, (count, *layout.shape[1:]), layout.dtype)


def _is_separable(layout: Layout) -> bool:
    """Whether each expert has bytes of its own. Flat blocks may run on into the next one."""
    step = (
        math.lcm(2, layout.blocksize * max(layout.nested_blocksize, 1)) if layout.spec.flat else 1
    )
    return math.prod(layout.shape[1:]) % step == 0 and layout.shape[0] <= memory.MOST_FETCHED


class Stack:
    """It lives for as long as the weight's parts do, and does not keep them alive."""

    def __init__(
        self, weight: WeightParts, layer: int, share: float, room: int, pipeline: Pipeline | None
    ) -> None:
        """The cache gets that `share` of the experts, and a product `room` bytes."""
        self.layout = layout = Layout.from_text(weight.layout)
        self.layer, self.pipeline, self._room = layer, pipeline, room
        self.device, parts = weight.parts[0].device, self._named(weight)
        self._is_separable = _is_separable(layout)
        self._count = layout.shape[0] if self._is_separable else 1  # else it all comes as one
        one, two = (_with_experts(layout, count).parts() for count in (1, 2))
        # Of each part that is not shared: its address, and an expert's bytes.
        self._places = {
            name: (part.data_ptr(), part.nbytes // self._count)
            for name, part in parts.items()
            if one[name] != two[name] or not self._is_separable
        }
        self._expert_bytes = sum(nbytes for _, nbytes in self._places.values())
        self.slots = int(share * self._count)
        self._cache = {
            name: self._empty((self.slots * nbytes,), torch.uint8)
            for name, (_, nbytes) in self._places.items()
        }
        with torch.inference_mode(False):  # as they are written outside it too
            self._state = self._empty((1 + 2 * self._count,), torch.int32)
            self.loan = torch.zeros((), dtype=torch.int64, device=self.device)
        self._tags = itertools.cycle(range(memory.LOAN_TAGS))
        self.fill_cache(weight)

        key = tuple(part.data_ptr() for part in weight.parts), weight.layout
        self._storages = [weakref.ref(part.untyped_storage()) for part in weight.parts]
        _stacks[key] = self
        for part in weight.parts:
            weakref.finalize(part.untyped_storage(), _forget, key, weakref.ref(self)).atexit = False

    @property
    def cached_bytes(self) -> int:
        is_lent = self.pipeline and self in self.pipeline.resting()
        return (self._count if is_lent else self.slots) * self._expert_bytes

    def _named(self, weight: WeightParts) -> Parts:
        return dict(zip(self.layout.parts(), weight.parts, strict=True))

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def fill_cache(self, weight: WeightParts) -> None:
        """With the first experts, whose places are then free for the taking."""
        module = torch.get_device_module(self.device)
        module.synchronize(self.device)
        if self.pipeline:
            self.pipeline.clear()
        for name, part in self._named(weight).items():
            if (cache := self._cache.get(name)) is not None:
                cache.copy_(part.view(-1).view(torch.uint8)[: len(cache)])
        slots = [*range(self.slots), *[-1] * (self._count - self.slots)]
        self._state.copy_(torch.tensor([0, *slots, *[0] * self._count], device="cpu"))
        module.synchronize(self.device)

    def fetched(self, q: QuantizedTensor, x: Any, offsets: Any) -> tuple[QuantizedTensor, Any]:
        """The weight and the offsets to multiply by. With no room, `q` is read where it lies."""
        experts = self.layout.shape[0]
        if not all(type(each) is Tensor and each.device == self.device for each in (x, offsets)):
            return q, offsets
        if x.ndim != 2 or not len(x) or offsets.shape != (experts + 1,):
            return q, offsets
        if self.pipeline and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            if len(x) >= _ROWS_TO_STREAM * experts:
                return _tensor.assemble(self.layout, q._parts | self.pipeline.take(self)), offsets
            self.pipeline.rest()
        count = min(len(x), experts)
        is_usual = offsets.dtype is torch.int32 and offsets.is_contiguous() and self._is_separable
        if not is_usual or count * self._expert_bytes > self._room:
            return q, offsets
        layout, fewer = _with_experts(self.layout, count), self._empty((count + 1,), torch.int32)
        parts, addresses = self._allocate(layout), (offsets.data_ptr(), fewer.data_ptr())
        if layout.spec.is_trellis:  # the zeros of a row with no expert meet some expert's scales
            torch._foreach_zero_([parts["scales"], parts["input_scales"]])
        self._copy_to(parts, count, *addresses)
        return _tensor.assemble(layout, q._parts | parts), fewer

    def _allocate(self, layout: Layout) -> Parts:
        forms = layout.parts().items()
        return {n: self._empty(s, torch_dtype(d)) for n, (s, d) in forms if n in self._places}

    def allocate_whole(self) -> Parts:
        """In one piece, as a loan must be."""
        sizes = {name: self._count * nbytes for name, (_, nbytes) in self._places.items()}
        padded = [size + -size % memory.LOAN_TAGS for size in sizes.values()]
        pieces = torch.split(self._empty((sum(padded),), torch.uint8), padded)
        forms = self.layout.parts()
        return {
            name: piece[:size].view(torch_dtype(forms[name][1])).view(forms[name][0])
            for (name, size), piece in zip(sizes.items(), pieces, strict=True)
        }

    def copy_whole(self, parts: Parts) -> None:
        """Products of few rows then read them too, until `loan` is cleared."""
        self._copy_to(parts)
        self.loan.fill_(next(iter(parts.values())).data_ptr() + next(self._tags))

    def _copy_to(self, parts: Parts, count: int = 0, offsets: int = 0, fewer: int = 0) -> None:
        """On the current stream. Without `offsets`, every expert."""
        held = [storage() for storage in self._storages]
        if any(storage is None for storage in held):  # another thread has just freed it
            return
        place, count = _devices.resolve("device", self.device), count or self._count
        workspace = self._empty((6 + 3 * count,), torch.int32)
        memory.fetch(
            backend_for(place),
            [
                (address, self._cache[name].data_ptr(), parts[name].data_ptr(), nbytes)
                for name, (address, nbytes) in self._places.items()
            ],
            0 if place == _devices.CPU else ADAPTER.stream(place),
            experts=self._count,
            slots=self.slots,
            room=count,
            offsets=offsets,
            out_offsets=fewer,
            state=self._state.data_ptr(),
            loan=self.loan.data_ptr(),
            workspace=workspace.data_ptr(),
        )


def _forget(key: Any, stack: weakref.ref[Stack], stacks: dict[Any, Stack] = _stacks) -> None:
    if stacks.get(key) is stack():
        stacks.pop(key, None)


class _Copy(NamedTuple):
    parts: Parts
    event: Any
    loan: Tensor


class Pipeline:
    """Copies the next layer on a stream of its own, while this one is computed.

    The copies' memory belongs to the stream that computes, which always waits for a copy before it
    frees it. So the host may run any way ahead, and only two layers are ever held. If `room`
    is less than that, some of the next layer's stacks wait until its turn.

    Whatever it holds is lent to products of few rows. The loan is a word on the GPU, so graphs that
    were captured earlier, and other streams, see it come and go.
    """

    def __init__(self, device: torch.device, room: int) -> None:
        self._room = room
        self.layers: list[weakref.WeakSet[Stack]] = []
        self._device, self._module = device, torch.get_device_module(device)
        self._copier = self._module.Stream(device)
        self._lock = threading.Lock()
        self._user: Any = None  # the stream that computes
        self._layer, self._step, self._is_resting = -1, 1, False
        self._copies: dict[tuple[int, int], _Copy] = {}

    def take(self, stack: Stack) -> Parts:
        """For work that is queued next on the current stream."""
        with self._lock:
            user, layer = self._claim(), stack.layer
            if layer != self._layer:  # a backward pass goes down
                self._layer, self._step = layer, -1 if layer == self._layer - 1 else 1
            ahead = layer + self._step
            has_next = 0 <= ahead < len(self.layers)
            # At either end, training turns round, so the layer before stays.
            held = self._held(layer, ahead if has_next else layer - self._step)
            self._keep_only(held)
            for each in (stack, *(each for each in held if has_next or each.layer == layer)):
                self._start(each)
            copy = self._copies[_key_of(stack)]
            user.wait_event(copy.event)
            self._is_resting = False
            return copy.parts

    def resting(self) -> list[Stack]:
        """What it holds when a forward pass ends."""
        return self._held(len(self.layers) - 1, len(self.layers) - 2)

    def rest(self) -> None:
        with self._lock:
            if not self._is_resting:
                self._claim()
                self._keep_only(held := self.resting())
                for each in held:
                    self._start(each)
                self._is_resting = True

    def clear(self) -> None:
        with self._lock:
            self._keep_only(())
            self._is_resting = False

    def _claim(self) -> Any:
        user = self._module.current_stream(self._device)
        if self._user is None or user != self._user:  # no stream is unequal to None
            self._keep_only(())
            self._user = user
        return user

    def _held(self, layer: int, other: int) -> list[Stack]:
        held = self._stacks_of(layer)
        for each in self._stacks_of(other):
            held += [each] * (sum(s.layout.nbytes for s in (*held, each)) <= self._room)
        return held

    def _stacks_of(self, layer: int) -> list[Stack]:
        stacks = self.layers[layer] if 0 <= layer < len(self.layers) else ()
        return sorted(stacks, key=lambda stack: -stack.layout.nbytes)

    def _start(self, stack: Stack) -> None:
        if _key_of(stack) not in self._copies:
            parts = stack.allocate_whole()
            self._copier.wait_stream(self._user)  # for whatever had this memory before
            with self._module.stream(self._copier):
                stack.copy_whole(parts)
            self._copies[_key_of(stack)] = _Copy(parts, self._copier.record_event(), stack.loan)

    def _keep_only(self, stacks: Sequence[Stack]) -> None:
        for key in self._copies.keys() - map(_key_of, stacks):
            self._user.wait_event(self._copies[key].event)
            with self._module.stream(self._user):
                self._copies[key].loan.zero_()
            del self._copies[key]

    def __del__(self) -> None:
        for copy in self._copies.values():
            self._user.wait_event(copy.event)


def _key_of(stack: Stack) -> tuple[int, int]:
    return stack.layer, id(stack)
