"""Products that round x to 8 bits: siblings share the rounding, and the norm or gate before does it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fewbits._calls.products import Plan
from fewbits._calls.weights import PARTS
from fewbits._formats.layout import Layout
from fewbits._ops.forcing import Forcing
from fewbits._record.graph import Buffer, Kind, Node, View
from fewbits._record.launches import Call, Launch, Products, Program, Programs

if TYPE_CHECKING:
    from fewbits._record.relocatable import Memory, Sized, Step
    from fewbits._record.replay import Binding


class Rounded(Launch):
    """Products, after the programs that make their x, if those can wait for them."""

    def __init__(self, products: Products, source: Programs | None, keeps_x: bool) -> None:
        self.products, self.source, self.keeps_x = products, source, keeps_x
        self.name, self.x = products.name, products.nodes[0].arguments[0]
        own = source.writes if source else []
        made = {view.buffer for view in own}
        self.reads = [view for view in products.reads if view.buffer not in made]
        self.reads += source.reads if source else []
        self.writes = own + products.writes

    def bind(self, binding: Binding) -> list[Call]:
        plans = self.products.plans(binding)
        if self.source is None or not all(plan.rounds for plan in plans):
            return [
                *(self.source.bind(binding) if self.source else ()),
                *self.products.bind(binding),
            ]
        binding.plans += plans
        calls = self._calls(plans, binding)
        return [
            functools.partial(
                call,
                *map(binding.address, _operands(node)),
                binding.workspace(plan.workspace_bytes),
            )
            for call, plan, node in zip(calls, plans, self.products.nodes, strict=False)
        ]

    def _calls(self, plans: Sequence[Plan], binding: Binding) -> list[functools.partial[int]]:
        """Each takes the arguments of fb_multiply that follow the plan."""
        if Forcing.current:
            Forcing.current.plans += plans
        calls = [functools.partial(plan.by_address(), plan.struct) for plan in plans]
        if self.source:
            interpret: Any = self.source.bind(binding)[0]
            keeps_x = self.keeps_x or len(plans) > 1
            multiply = binding.backend.lib.fb_multiply_result
            calls[0] = functools.partial(multiply, plans[0].struct, interpret.args[0], keeps_x)
        return calls

    def step(self, sized: Sized, apart: Sequence[Step]) -> Step:
        """For tensors that are new in each call. `apart` does the same, if x has too few rows."""
        steps: list[Step] = []

        def step(memory: Memory, stream: int) -> None:
            if not steps:  # a plan depends on how its weight is aligned
                steps.extend([*self._steps(sized, memory)] or apart)
            for each in steps:
                each(memory, stream)

        return step

    def _steps(self, sized: Sized, memory: Memory) -> Iterator[Step]:
        nodes, placed = self.products.nodes, _Placed(sized, memory)
        plans = self.products.plans(placed)  # type: ignore[arg-type]
        if not all(plan.rounds for plan in plans):
            return
        for call, plan, node in zip(self._calls(plans, sized), plans, nodes, strict=False):
            fields: list[tuple[Any, Any, View]] = []  # each is set by item or by name
            joined = nodes[1:] if plan.siblings else []
            for weight, each in zip([plan, *plan.siblings], [node, *joined], strict=True):
                names = Layout.from_text(each.arguments[2]).parts()
                parts = zip(names, each.arguments[1], strict=True)
                fields += [(weight.weight.struct.parts, PARTS.index(n), v) for n, v in parts]
            for sibling, each in zip(plan.struct.siblings, joined, strict=False):
                fields += [(sibling, "y", each.results[0]), (sibling, "bias", each.arguments[3])]
            if self.source and node is nodes[0]:
                code = (each for program in self.source.programs for each in program.code)
                pairs = zip(call.args[1].instructions, code, strict=False)
                fields += [(own.array, "address", each.view) for own, each in pairs]
            yield _relocating(sized, call, plan, node, [each for each in fields if each[2]])


class _Placed:
    """What planning asks of a binding, with the addresses of one call."""

    def __init__(self, sized: Sized, memory: Memory) -> None:
        self.backend, self.device, self.scaled = sized.backend, sized.device, sized.scaled
        self._sized, self._memory = sized, memory

    def address(self, view: View | None) -> int:
        return self._memory[view.buffer].data_ptr() + self._sized.address(view) if view else 0


def _operands(node: Node) -> tuple[View | None, ...]:
    x, _, _, bias, offsets = node.arguments[:5]
    return x, bias, offsets, node.results[0]


def _relocating(
    sized: Sized, call: Callable[..., int], plan: Plan, node: Node, fields: Sequence[Any]
) -> Step:
    setters = [
        (
            functools.partial(setattr, own, key)
            if type(key) is str
            else functools.partial(own.__setitem__, key),
            view.buffer,
            sized.address(view),
        )
        for own, key, view in fields
    ]
    operands = [view and (view.buffer, sized.address(view)) for view in _operands(node)]

    def step(memory: Memory, stream: int) -> None:
        for assign, buffer, offset in setters:
            assign(memory[buffer].data_ptr() + offset)
        addresses = [memory[each[0]].data_ptr() + each[1] if each else 0 for each in operands]
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=sized.device)
        if status := call(*addresses, workspace.data_ptr(), stream):
            plan.backend.check(status)

    return step


def fold_sources(launches: list[Launch], outputs: Sequence[View]) -> list[Launch]:
    """Gives each such product the programs that make its x."""
    if not any(map(_rounds, launches)):
        return launches
    readers = collections.Counter(b for each in launches for b in _buffers(each.reads))
    writers = collections.Counter(b for each in launches for b in _buffers(each.writes))
    readers.update(_buffers(outputs))
    folded: list[Launch] = []
    for launch in launches:
        if _rounds(launch):
            x = launch.nodes[0].arguments[0].buffer  # type: ignore[attr-defined]
            is_simple = x.kind is Kind.TEMPORARY and writers[x] == 1
            source = _take_source(folded, x) if is_simple else None
            launch = Rounded(launch, source, readers[x] > 1)  # type: ignore[arg-type]
        folded.append(launch)
    return folded


def _rounds(launch: Launch) -> bool:
    if type(launch) is not Products:
        return False
    _, _, _, _, offsets, _, _, _, *rounding = launch.nodes[0].arguments
    return offsets is None and any(rounding[:1])


def _buffers(views: Sequence[View]) -> set[Buffer]:
    return {view.buffer for view in views}


def _joined(programs: Sequence[Program]) -> Programs:
    (launch,) = Programs.packed(programs)
    return launch  # type: ignore[return-value]


def _take_source(launches: list[Launch], x: Buffer) -> Programs | None:
    """Out of the launches so far, if nothing after it minds that it moves to their end."""
    found = (i for i in reversed(range(len(launches))) if x in _buffers(launches[i].writes))
    index = next(found, None)
    if index is None or type(writer := launches[index]) is not Programs:
        return None
    own = [each for each in writer.programs if x in _buffers(Programs(each).writes)]
    source = _joined(own)
    reads, writes = _buffers(source.reads), _buffers(source.writes)
    for later in launches[index + 1 :]:
        if writes & _buffers(later.reads) or (reads | writes) & _buffers(later.writes):
            return None
    launches[index : index + 1] = Programs.packed([p for p in writer.programs if p not in own])
    return source
