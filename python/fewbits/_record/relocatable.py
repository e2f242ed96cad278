"""Runs a schedule on tensors that are new in each call, for training and for diffusion.

A Replay has fixed memory. Here each buffer is a tensor from PyTorch's allocator, which autograd may
keep, and which is dropped after its last use. Launches are bound once for each size, with offsets
in place of addresses, so all the layers that share a schedule share that work too.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._arrays.torch_runner import allocator_of
from fewbits._calls.products import Plan, UnsupportedError
from fewbits._calls.weights import PARTS, Weight
from fewbits._formats.layout import Layout
from fewbits._record import low_rank, thin
from fewbits._record.batches import Bound, Field, Part, steps_of
from fewbits._record.graph import Buffer, Ints, Kind, Node, View, leaves, mapped
from fewbits._record.launches import Launch, Products, Program, Programs, request_of
from fewbits._record.lengths import Affine, FreeSize
from fewbits._record.replay import Binding, stream_of
from fewbits._record.schedule import Schedule
from fewbits._record.snapshot import Snapshot
from fewbits._record.sources import WithSource, widenings_of
from fewbits.torch import _fetching, _operators


class Memory(dict[Buffer, Tensor]):
    """One call's tensors. A temporary that is first touched in place gets its memory then."""

    __slots__ = ("decoded", "sized")
    sized: Sized
    decoded: dict[Any, Tensor] | None  # weights, for a backward pass that follows at once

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
        self._allocate = allocator_of(device) if device.type == "cuda" else None
        self._layouts: dict[Buffer, tuple[torch.dtype, Ints, Ints]] = {}
        self._steps: dict[Any, list[tuple[Step, list[Buffer]]]] = {}
        self._getters: dict[View, Getter] = {}

    def memory(self, tensors: Any, decoded: dict[Any, Tensor] | None = None) -> Memory:
        memory = Memory(tensors)
        memory.sized, memory.decoded = self, decoded
        return memory

    def _layout(self, buffer: Buffer) -> tuple[torch.dtype, Ints, Ints]:
        if (found := self._layouts.get(buffer)) is None:
            _, dtype, shape, strides, _ = buffer.whole
            found = self._layouts[buffer] = dtype, self.scaled(shape), self.scaled(strides)
        return found

    def empty(self, buffer: Buffer) -> Tensor:
        dtype, shape, strides = self._layouts.get(buffer) or self._layout(buffer)
        if self._allocate and torch._C._cuda_getDevice() == self.device.index:
            return self._allocate(shape, strides, dtype)  # type: ignore[no-any-return]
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

    def run(
        self,
        schedule: Schedule,
        kept: tuple[frozenset[Buffer], ...],
        memory: Memory,
        known: frozenset[Buffer] = frozenset(),
    ) -> None:
        """Of all that it touches, only what is in one of `kept` stays in the memory. That already
        has the results of narrowings that are `known`."""
        if (steps := self._steps.get(key := (schedule, kept, known))) is None:
            parts, lasting = self._parts(schedule.launches, known), frozenset().union(*kept)
            steps = self._steps[key] = [*steps_of(self, parts, memory, lasting)]
        stream = stream_of(self.backend)
        for step, dead in steps:
            step(memory, stream)
            for buffer in dead:
                memory.pop(buffer, None)

    def putter(self, buffer: Buffer) -> Callable[[Memory, Tensor], None]:
        """For a tensor that has the buffer's elements in their order, in any shape."""
        _, shape, strides = self._layout(buffer)

        def put(memory: Memory, tensor: Tensor) -> None:
            is_alike = tensor.shape == shape and tensor.stride() == strides
            memory[buffer] = tensor if is_alike else tensor.as_strided(shape, strides)

        return put

    def mover(self, old: Buffer, new: Buffer) -> Callable[..., None]:
        put = self.putter(new)
        return lambda memory, *_: put(memory, memory[old])

    def scratch(self, shape: Ints, strides: Ints, dtype: torch.dtype, buffer: Any = None) -> Buffer:
        """A temporary of just this size. With a `buffer`, that one is given it."""
        found: Buffer = buffer or Buffer(Kind.TEMPORARY, dtype, shape, strides)
        self._layouts[found] = dtype, shape, strides
        return found

    def bytes_of(self, buffer: Buffer) -> int:
        dtype, shape, _ = self._layout(buffer)
        return math.prod(shape) * dtype.itemsize

    def pointer(self, struct: Any, name: Any) -> Any:
        return self.backend.ffi.addressof(struct, name)

    def field(self, struct: Any, name: Any, view: View) -> Field:
        return self.pointer(struct, name), view.buffer, self.address(view)

    def fields_of(self, weight: Weight, layout: Layout, parts: Sequence[View]) -> list[Field]:
        pairs = zip(map(PARTS.index, layout.parts()), parts, strict=True)
        return [self.field(weight.struct.parts, index, view) for index, view in pairs]

    def _parts(self, launches: Sequence[Any], known: frozenset[Buffer]) -> list[Part]:
        nodes = (node for each in launches if type(each) is thin.Thin for node in each.nodes)
        widenings = (node for node in nodes if node.function is low_rank.widen)
        adapters = {n.arguments[5].buffer: n for n in widenings if thin.move_of(n)}
        parts, packing = list[Part](), thin.Packing(self)
        waiting: dict[Node, list[Part]] = {}  # what runs in place of an adapter
        for index, launch in enumerate(launches):
            if type(launch) is Programs:
                parts.append(self._programs(_overlaid(launch)))
                continue
            if type(launch) is WithSource:
                parts += self._with_source(launch, launches[index + 1 :], waiting)
                continue
            native, is_product = [], type(launch) is Products
            for node in _nodes_of(launch):
                if node.function is low_rank.narrow and node.results[0].buffer in known:
                    continue
                adapter = is_product and adapters.get(node.results[0].buffer)
                if adapter and (both := thin.merged(self, node, adapter, packing)):
                    parts.append(both)
                    waiting[adapter] = [Part.of(Bound(None, (), thin.moves_of([adapter])))]
                elif adapter and (direct := self._product(node, adapter)):
                    waiting[adapter] = [direct]
                elif node in waiting:
                    parts += waiting[node]
                elif type(launch) is thin.Thin and thin.serves(self, node):
                    native.append(node)
                elif is_product and (direct := self._product(node)):
                    parts.append(direct)
                else:
                    parts.append(self._by_pytorch(node))
            if native:
                parts.append(thin.part_of(self, native, packing))
        return packing.parts() + parts

    def _programs(self, launch: Programs) -> Part:
        call: Any = launch.bind(self)[0]
        views = [each.view for program in launch.programs for each in program.code]
        pairs = zip(call.args[0].instructions, views, strict=False)
        return Part.of(
            Bound(call, [self.field(each.array, "address", v) for each, v in pairs if v])
        )

    def _with_source(self, launch: WithSource, later: Sequence[Any], waiting: Any) -> list[Part]:
        source = [self._programs(launch.source)] if launch.source else []
        widenings = widenings_of(launch, later)
        are_served = widenings and all(thin.serves(self, each) for each in widenings)
        if are_served and (adapted := launch.parts(self, widenings)):
            waiting |= {each: adapted * (each is widenings[-1]) for each in widenings}
            return source
        return launch.parts(self) or [*source, *map(self._by_pytorch, launch.products.nodes)]

    def _by_pytorch(self, node: Node) -> Part:
        return Part(self._node(node), [view.buffer for view in node.reads + node.writes])

    def _product(self, node: Node, widening: Node | None = None) -> Part | None:
        """On a GPU, one plan serves the weights of all layers. None where it needs PyTorch, or
        cannot add a `widening` to its result."""
        x, parts, text, bias, offsets, threshold, *_ = node.arguments
        request, layout = request_of(self, node), Layout.from_text(text)
        is_usual = not (threshold or request.activations) and all(v.is_aligned for v in parts)
        if self.device.type == "cpu" or not is_usual or (offsets and _fetching.has_stacks(text)):
            return None
        try:
            plan = Plan(Weight.stand_in(self.backend, layout), request)
        except UnsupportedError:
            return None
        if plan.use_dense:
            return None
        given, multiply = self.backend.ffi.new("uintptr_t[5]"), plan.by_address()
        views = enumerate((x, bias, offsets, node.results[0]))
        fields = [self.field(given, index, view) for index, view in views if view]
        fields += self.fields_of(plan.weight, layout, parts)
        if plan.workspace_bytes:
            fields.append((given + 4, self.scratch((plan.workspace_bytes,), (1,), torch.uint8), 0))
        if widening is None:
            return Part.of(Bound(lambda stream: multiply(plan.struct, *given, stream), fields))
        if any(widening.arguments[3:5]) or not thin.serves(self, widening):
            return None
        lib, (adapter, more) = self.backend.lib, thin.request_of_adapters(self, [widening])
        if not lib.fb_takes_adapters(plan.struct, adapter):
            return None
        multiply, moves = lib.fb_multiply_adapted, thin.moves_of([widening])
        return Part.of(
            Bound(
                lambda stream: multiply(plan.struct, adapter, *given, stream), fields + more, moves
            )
        )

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
        function, device = DIRECT.get(node.function, node.function), self.device
        results = [
            (self.putter(v.buffer), v.dtype, self.scaled(v.shape), self.scaled(v.strides))
            for v in node.results
        ]

        def step(memory: Memory, _: int) -> None:
            given = fixed[:]
            for i, get in late:
                given[i] = get(memory)
            found = function(*given, **(late_named(memory) if late_named else named))
            values = (found,) if type(found) is Tensor else leaves(Tensor, found)
            for (put, dtype, shape, strides), value in zip(results, values, strict=False):
                if value.shape != shape or value.dtype is not dtype:
                    raise RuntimeError(
                        f"{node.name} differs from its record: set FEWBITS_OPTIMIZE=0"
                    )
                if value.stride() != strides or value.storage_offset():
                    value = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(
                        value
                    )
                put(memory, value)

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


def _overlaid(launch: Programs) -> Programs:
    """Programs of one shape that read the same memory become one, which reads it from the cache."""
    found = copy.copy(launch)
    found.programs = []
    for program in launch.programs:
        for index, earlier in enumerate(found.programs):
            if earlier.shape == program.shape and _loads(earlier) & _loads(program):
                found.programs[index] = Program(program.shape, earlier.code + program.code)
                break
        else:
            found.programs.append(program)
    return found


def _loads(program: Program) -> set[View]:
    views = (each.view for each in program.code if each.operation != "store")
    return {view for view in views if view and view.numel <= view.buffer.whole.numel}


def _nodes_of(launch: Launch) -> list[Node]:
    own: Any = launch
    return own.nodes if hasattr(own, "nodes") else [own.node]


# The dispatcher would cost as much as the rest of the call.
DIRECT: dict[Any, Any] = {torch.ops.fewbits.matmul_kernel.default: _operators._matmul_kernel}
