"""Products that run the norm or gate before them: those of one row, and those that round x."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fewbits._calls.products import Plan
from fewbits._calls.weights import ALIGNED_ADDRESS
from fewbits._formats.layout import Layout
from fewbits._record import thin
from fewbits._record.batches import Bound, Field, Part
from fewbits._record.graph import Buffer, Kind, Node, View
from fewbits._record.launches import (
    Call,
    Launch,
    Products,
    Program,
    Programs,
    multiplies_of,
    operands_of,
)

if TYPE_CHECKING:
    from fewbits._record.relocatable import Sized
    from fewbits._record.replay import Binding


class WithSource(Launch):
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
        return self.products.bind(binding, self.source, self.keeps_x)

    def parts(self, sized: Sized, widenings: Sequence[Node] = ()) -> list[Part] | None:
        """For tensors that are new in each call. None if a product needs PyTorch.

        With `widenings`, one for each product, the kernel adds those too, if it can, and the
        source is left out.
        """
        nodes, parts = self.products.nodes, []
        if not all(view.is_aligned for node in nodes for view in node.arguments[1]):
            return None
        plans = self.products.plans(_Aligned(sized))  # type: ignore[arg-type]
        if any(plan.use_dense for plan in plans):
            return None
        calls = multiplies_of(plans, sized, self.source, self.keeps_x)
        for index, (call, plan) in enumerate(zip(calls, plans, strict=True)):
            own = slice(index, index + 1 + len(plan.siblings))
            given = sized.backend.ffi.new("uintptr_t[5]")
            fields = _fields_of(sized, plan, nodes[own], given)
            moves: list[tuple[Buffer, Buffer]] = []
            if widenings:
                request, arrays = thin.request_of_adapters(sized, widenings[own])
                if not sized.backend.lib.fb_takes_adapters(plan.struct, request):
                    return None
                multiply = sized.backend.lib.fb_multiply_adapted
                call = functools.partial(multiply, plan.struct, request)
                fields += arrays
                moves += filter(None, map(thin.move_of, widenings[own]))
            elif self.source and not index:
                code = (each for program in self.source.programs for each in program.code)
                pairs = zip(call.args[1].instructions, code, strict=False)
                fields += [sized.field(a.array, "address", b.view) for a, b in pairs if b.view]
            parts.append(Part.of(Bound(functools.partial(_run, call, given, plan), fields, moves)))
        return parts


class _Aligned:
    """What planning asks of a binding, for any memory that is aligned."""

    def __init__(self, sized: Sized) -> None:
        self.backend, self.device, self.scaled = sized.backend, sized.device, sized.scaled

    def address(self, view: View | None) -> int:
        return ALIGNED_ADDRESS if view else 0


def _fields_of(sized: Sized, plan: Plan, nodes: Sequence[Node], given: Any) -> list[Field]:
    """`given` takes the addresses that follow the plan in fb_multiply."""
    fields = [sized.field(given, i, view) for i, view in enumerate(operands_of(nodes[0])) if view]
    if plan.workspace_bytes:
        fields.append((given + 4, sized.scratch((plan.workspace_bytes,), (1,), torch.uint8), 0))
    weights = plan.weight, *(each.weight for each in plan.siblings)
    for weight, node in zip(weights, nodes, strict=True):
        _, parts, text = node.arguments[:3]
        fields += sized.fields_of(weight, Layout.from_text(text), parts)
    for sibling, node in zip(plan.struct.siblings, nodes[1:], strict=False):
        views = {"y": node.results[0], "bias": node.arguments[3]}
        fields += [sized.field(sibling, name, view) for name, view in views.items() if view]
    return fields


def _run(call: Callable[..., int], given: Any, _held: Plan, stream: int) -> int:
    return call(*given, stream)


def widenings_of(launch: WithSource, later: Iterable[Launch]) -> list[Node]:
    """A later launch's, which add to each of its results, if only thin products lie between."""
    results = [(y.buffer, y.dtype, y.shape[-1]) for y in launch.products.writes]
    for each in itertools.takewhile(lambda each: type(each) is thin.Thin, later):
        nodes = (n for n in each.nodes if thin.move_of(n) and not any(n.arguments[3:5]))  # type: ignore[attr-defined]
        found = {((y := n.arguments[5]).buffer, y.dtype, y.shape[-1]): n for n in nodes}
        if found.keys() >= {*results}:
            return [found[key] for key in results]
    return []


def fold_sources(launches: list[Launch], outputs: Sequence[View], is_step: bool) -> list[Launch]:
    """Gives each such product the programs that make its x. Only a step has one row."""
    if not (is_step or any(map(_rounds, launches))):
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
            launch = WithSource(launch, source, readers[x] > 1)  # type: ignore[arg-type]
        elif is_step and folded and _makes_row(folded[-1], launch):
            x = launch.reads[0].buffer
            keeps_x = x.kind is not Kind.TEMPORARY or readers[x] > 1
            launch = WithSource(launch, folded.pop(), keeps_x)  # type: ignore[arg-type]
        folded.append(launch)
    return folded


def _rounds(launch: Launch) -> bool:
    if type(launch) is not Products:
        return False
    _, _, _, _, offsets, _, _, _, *rounding = launch.nodes[0].arguments
    return offsets is None and any(rounding[:1])


def _makes_row(source: Launch, launch: Launch) -> bool:
    if type(source) is not Programs or type(launch) is not Products:
        return False
    x, _, _, _, offsets = launch.nodes[0].arguments[:5]
    if offsets or x.numel != x.shape[-1] or x.buffer not in _buffers(source.writes):
        return False
    return len({Layout.from_text(node.arguments[2]).spec for node in launch.nodes}) == 1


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
