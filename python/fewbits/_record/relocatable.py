"""Runs a schedule on tensors that are new in each call, for training and for diffusion.

A Replay has fixed memory. Here each buffer is a tensor from PyTorch's allocator, which autograd may
keep, and which is dropped after its last use. Launches are bound once for each size, with offsets
in place of addresses, so all the layers that share a schedule share that work too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._record.graph import Buffer, Ints, Kind, Node, View, leaves, mapped
from fewbits._record.launches import Launch, Programs
from fewbits._record.lengths import Affine, FreeSize
from fewbits._record.replay import Binding, stream_of
from fewbits._record.rounding import Rounded
from fewbits._record.schedule import Schedule
from fewbits._record.snapshot import Snapshot
from fewbits.torch import _operators


class Memory(dict[Buffer, Tensor]):
    """One call's tensors. A temporary that is first touched in place gets its memory then."""

    __slots__ = ("sized",)
    sized: Sized

    def __missing__(self, buffer: Buffer) -> Tensor:
        if buffer.kind is Kind.CONSTANT:
            return buffer.held  # type: ignore[no-any-return]
        if buffer.kind is not Kind.TEMPORARY:
            raise KeyError(buffer)
        self[buffer] = tensor = self.sized.empty(buffer)
        return tensor


class RelocatableSnapshot(Snapshot):
    """It holds though weights move, as FSDP's do in each step, while they lie as they did."""

    _places: Any = None
    _pattern: Any = None

    def _read_facts(self) -> list[Any]:
        (addresses, *others), tensors = super()._read_facts(), self.tensors()
        with torch._C.DisableTorchFunction():
            offsets = [*map(Tensor.storage_offset, tensors)]
            if (addresses, offsets) != self._places:
                firsts: dict[int, int] = {}  # tensors that share a storage are one buffer
                self._places, self._pattern = (
                    (addresses, offsets),
                    [
                        (
                            firsts.setdefault(s.data_ptr(), i),
                            s.nbytes(),
                            s.device,
                            s.data_ptr() % 16,
                        )
                        for i, s in enumerate(map(Tensor.untyped_storage, tensors))
                    ],
                )
        return [self._pattern, offsets, *others]


Getter = Callable[[Memory], Any]
Step = Callable[[Memory, int], None]  # takes a stream too


class Sized(Binding):
    """Launches at one size, for one thread, since each call writes its addresses into them."""

    def __init__(
        self, free: FreeSize, device: torch.device, size: int, weights: dict[Buffer, View]
    ) -> None:
        """`weights` says how the tensor that stands for each lies in its storage."""
        super().__init__(Schedule.plain([], [], free), device, {}, size)
        self._weights = weights
        self._layouts: dict[Buffer, tuple[torch.dtype, Ints, Ints]] = {}
        self._steps: dict[Schedule, list[tuple[Step, list[Buffer]]]] = {}
        self._getters: dict[View, Getter] = {}

    def memory(self, tensors: Any) -> Memory:
        memory = Memory(tensors)
        memory.sized = self
        return memory

    def _layout(self, buffer: Buffer) -> tuple[torch.dtype, Ints, Ints]:
        if (found := self._layouts.get(buffer)) is None:
            _, dtype, shape, strides, _ = buffer.whole
            found = self._layouts[buffer] = dtype, self.scaled(shape), self.scaled(strides)
        return found

    def empty(self, buffer: Buffer) -> Tensor:
        dtype, shape, strides = self._layout(buffer)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def fitted(self, buffer: Buffer, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it that lies as the buffer does."""
        dtype, shape, strides = self._layout(buffer)
        if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != self.device:
            raise RuntimeError(
                f"a fused layer got {tensor.dtype} {tuple(tensor.shape)} on {tensor.device} where "
                f"its record has {dtype} {shape} on {self.device}: set FEWBITS_OPTIMIZE=0"
            )
        if type(tensor) is Tensor and not tensor.storage_offset():
            own = tensor.stride()
            if own == strides:
                return tensor
            if all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True)):
                return tensor.as_strided(shape, strides)
        return self.empty(buffer).copy_(tensor)

    def address(self, view: View | None) -> int:
        """From that of its buffer's tensor."""
        assert view is not None
        if held := self._weights.get(view.buffer):
            return view.offset * view.dtype.itemsize - held.offset * held.dtype.itemsize
        return self._offset(view) * view.dtype.itemsize

    def getter(self, view: View) -> Getter:
        if (found := self._getters.get(view)) is None:
            found = self._getters[view] = self._getter(view)
        return found

    def _getter(self, view: View) -> Getter:
        buffer, dtype = view.buffer, view.dtype
        held = self._weights.get(buffer, buffer.whole)
        if view == held:
            return lambda memory: memory[buffer]
        offset = view.offset if buffer in self._weights else self._offset(view)
        shape, strides = self.scaled(view.shape), self.scaled(view.strides)
        if dtype == held.dtype:
            return lambda memory: memory[buffer].as_strided(shape, strides, offset)
        empty: Any = functools.partial(torch.empty, 0, dtype=dtype, device=self.device)
        return lambda memory: empty().set_(memory[buffer].untyped_storage(), offset, shape, strides)

    def run(self, schedule: Schedule, kept: Sequence[set[Buffer]], memory: Memory) -> None:
        """Of all that it touches, only what is in one of `kept` stays in the memory."""
        if (steps := self._steps.get(schedule)) is None:
            steps = self._steps[schedule] = self._bind(schedule.launches, set().union(*kept))
        stream = stream_of(self.backend)
        for step, dead in steps:
            step(memory, stream)
            for buffer in dead:
                memory.pop(buffer, None)

    def _bind(self, launches: Sequence[Any], kept: Collection[Buffer]) -> list[Any]:
        parts: list[Any] = [
            part
            for each in launches
            for part in ([each] if type(each) in (Programs, Rounded) else _nodes_of(each))
        ]
        last = {view.buffer: part for part in parts for view in part.reads + part.writes}
        dead: dict[Any, list[Buffer]] = {part: [] for part in parts}
        for buffer, part in last.items():
            if buffer not in kept and buffer.kind in (Kind.TEMPORARY, Kind.INPUT):
                dead[part].append(buffer)
        makers: Any = {Programs: self._programs, Rounded: self._rounded, Node: self._node}
        return [(makers[type(part)](part), dead[part]) for part in parts]

    def _rounded(self, launch: Rounded) -> Step:
        apart = [self._programs(launch.source)] if launch.source else []
        return launch.step(self, [*apart, *map(self._node, launch.products.nodes)])

    def _programs(self, launch: Programs) -> Step:
        call: Any = launch.bind(self)[0]
        code, check = call.args[0].instructions, self.backend.check
        views = [each.view for program in launch.programs for each in program.code]
        arrays = [(code[i].array, v.buffer, self.address(v)) for i, v in enumerate(views) if v]

        def step(memory: Memory, stream: int) -> None:
            for array, buffer, offset in arrays:
                array.address = memory[buffer].data_ptr() + offset
            if status := call(stream):
                check(status)

        return step

    def _argument(self, value: Any) -> Getter:
        if type(value) is View:
            return self.getter(value)
        if type(value) in (list, tuple) and all(type(each) is View for each in value):
            getters = [*map(self.getter, value)]
            return lambda memory: [get(memory) for get in getters]
        return lambda memory: mapped(lambda view: self.getter(view)(memory), View, value)

    def _node(self, node: Node) -> Step:
        fixed, named = mapped(lambda n: n.at(self.size), Affine, ([*node.arguments], node.named))
        late = [
            (i, self._argument(each)) for i, each in enumerate(fixed) if any(leaves(View, each))
        ]
        late_named = self._argument(named) if any(leaves(View, named)) else None
        function, device = _DIRECT.get(node.function, node.function), self.device
        results = [
            (v.buffer, v.dtype, self.scaled(v.shape), self.scaled(v.strides)) for v in node.results
        ]

        def step(memory: Memory, _: int) -> None:
            given = fixed[:]
            for i, get in late:
                given[i] = get(memory)
            found = function(*given, **(late_named(memory) if late_named else named))
            values = (found,) if type(found) is Tensor else leaves(Tensor, found)
            for (buffer, dtype, shape, strides), value in zip(results, values, strict=False):
                if value.shape != shape or value.dtype is not dtype:
                    raise RuntimeError(
                        f"{node.name} differs from its record: set FEWBITS_OPTIMIZE=0"
                    )
                if value.stride() != strides or value.storage_offset():
                    value = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(
                        value
                    )
                whole, steps = self._layout(buffer)[1:]
                memory[buffer] = value if whole == shape else value.as_strided(whole, steps)

        return step


def for_pytorch(node: Node) -> Node:
    """Hides it from kernels that are meant for decoding.

    The one for small products knows no free K. A router's might break a tie in another way than the
    choice that the backward pass reads. And the interpreter is slow to sum across rows.
    """
    axes = node.argument(1, "dim") if node.name in ("sum", "mean") else None
    is_across = axes and node.reads[0].shape and node.reads[0].strides[axes[0]] != 1
    if node.changes or not (is_across or node.name in ("mm", "addmm", "topk")):
        return node
    return Node(functools.partial(node.function), node.arguments, node.named, node.results)


def _nodes_of(launch: Launch) -> list[Node]:
    own: Any = launch
    return own.nodes if hasattr(own, "nodes") else [own.node]


# The dispatcher would cost as much as the rest of the call.
_DIRECT: dict[Any, Any] = {torch.ops.fewbits.matmul_kernel.default: _operators._matmul_kernel}
