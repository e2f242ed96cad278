"""Rewrites a forward and its backward together, so that they make and save fewer large tensors.

Nothing here touches a buffer that is changed in place, so the order of nodes never matters to it.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._record.graph import FLOATS, Buffer, Kind, Node, View, mapped, needed
from fewbits._record.joint import Stage, is_random
from fewbits._record.lengths import FreeSize
from fewbits._record.lowering import lower
from fewbits._record.pointwise import ROW_OPERATIONS, Pointwise

aten = torch.ops.aten


def lists_of(stages: Sequence[Stage]) -> list[list[Node]]:
    """In the order in which they run."""
    return [stage.forward for stage in stages] + [stage.backward for stage in stages[::-1]]


def _nodes_of(stages: Sequence[Stage]) -> Iterator[Node]:
    return (node for nodes in lists_of(stages) for node in nodes)


def _ends_of(stages: Sequence[Stage]) -> list[View]:
    return [view for stage in stages for view in stage.outputs + stage.grad_inputs if view]


def _renamed(node: Node, names: dict[Buffer, Buffer]) -> Node:
    parts = node.arguments, node.named, node.results, node.changes
    moved = mapped(
        lambda view: view._replace(buffer=names.get(view.buffer, view.buffer)), View, parts
    )
    return Node(node.function, *moved)


def rewrite(stages: list[Stage], free: FreeSize) -> None:
    """In place. It adds a last stage, for what the backward pass does not depend on."""
    changed = {view.buffer for node in _nodes_of(stages) for view in node.changes}
    ends = _ends_of(stages)
    names: dict[Buffer, Buffer] = {}
    for nodes in lists_of(stages):
        nodes[:] = _without_repeats(nodes, changed, names)
    _drop_dead(stages, ends)
    reads = [view for node in _nodes_of(stages) for view in node.reads]
    readers = collections.Counter(view.buffer for view in reads + ends)
    for nodes in lists_of(stages):
        nodes[:] = _with_epilogues(nodes, changed, readers)
    _drop_dead(stages, ends)
    _recompute(stages, changed, free)
    _split_last(stages)


def _drop_dead(stages: Sequence[Stage], ends: Sequence[View]) -> None:
    live = set(needed([*_nodes_of(stages)], ends))
    for nodes in lists_of(stages):
        nodes[:] = [node for node in nodes if node in live]


def _is_pure(node: Node, changed: set[Buffer]) -> bool:
    touched = (view.buffer for view in node.reads + node.writes)
    return len(node.writes) == 1 and changed.isdisjoint(touched) and not is_random(node.function)


def _lies_as(view: View, result: View) -> bool:
    """Whether an elementwise result has each element where its operand's buffer has it."""
    return view.covers and view.shape == result.shape and view.same_layout(result.strides)


def _without_repeats(
    nodes: list[Node], changed: set[Buffer], names: dict[Buffer, Buffer]
) -> Iterator[Node]:
    """Of casts: PEFT widens x for each adapter, and autocast narrows each copy again."""
    casts: dict[tuple[Buffer, torch.dtype], Buffer] = {}  # the same elements, in another dtype
    for node in nodes:
        yield (node := _renamed(node, names))
        if node.function is not aten._to_copy.default or not _is_pure(node, changed):
            continue
        (x,), (y,) = node.reads, node.results
        is_own = x.buffer.kind in (Kind.TEMPORARY, Kind.INPUT) and x.dtype == x.buffer.whole.dtype
        if not (is_own and _lies_as(x, y) and x.dtype in FLOATS):
            continue
        if (found := casts.setdefault((x.buffer, y.dtype), y.buffer)) is not y.buffer:
            names[y.buffer] = found
        elif y.dtype == torch.float32:
            casts[y.buffer, x.dtype] = x.buffer


def product(x: Tensor, w: Tensor, scale: float, addend: Tensor | None) -> Tensor:
    """scale * x @ w, added in place to any addend."""
    if addend is None:
        return torch.mm(x, w) if scale == 1 else torch.mm(x, w).mul_(scale)
    return addend.addmm_(x, w, alpha=scale)


def _with_epilogues(
    nodes: list[Node], changed: set[Buffer], readers: collections.Counter[Buffer]
) -> list[Node]:
    """A product takes in a factor before or after it, and a sum that follows, as LoRA has them."""
    made: dict[Buffer, Node] = {}

    def factor_of(node: Node | None) -> float | None:
        is_scaling = node and node.name == "mul" and type(node.arguments[1]) in (int, float)
        if not (node and is_scaling and node.reads[0].dtype == node.results[0].dtype):
            return None
        return node.arguments[1] if _lies_as(node.reads[0], node.results[0]) else None

    def is_spare(view: Any, result: View) -> bool:
        if type(view) is not View or view.buffer not in made or readers[view.buffer] != 1:
            return False
        is_own = made[view.buffer].name != "clone"  # which may come to be its original
        return is_own and view.dtype == result.dtype and _lies_as(view, result)

    def open_product(view: Any, result: View) -> Node | None:
        found = made[view.buffer] if is_spare(view, result) else None
        return found if found and found.function is product and not found.arguments[3] else None

    def restated(node: Node) -> Node:
        (out,) = node.results
        if node.function is aten.mm.default and out.dtype.is_floating_point:
            scale, operands = 1.0, []
            for view in node.arguments:
                source = made.get(view.buffer)
                # Not in float16, where the unscaled product might overflow.
                if (factor := factor_of(source)) and source and out.dtype != torch.float16:
                    scale, view = scale * factor, view._replace(buffer=source.reads[0].buffer)
                    readers[view.buffer] += 1
                operands.append(view)
            return Node(product, (*operands, scale, None), {}, [out])
        if (factor := factor_of(node)) and (first := open_product(node.reads[0], out)):
            x, w, scale, _ = first.arguments
            return Node(product, (x, w, scale * factor, None), {}, [_as(first, out)])
        if node.function is aten.add.Tensor and len(node.arguments) == 2 and not node.named:
            for addend, rest in (node.arguments, node.arguments[::-1]):
                if is_spare(addend, out) and (first := open_product(rest, out)):
                    given = *first.arguments[:3], _as(first, addend)
                    return Node(product, given, {}, [_as(first, out)])
        return node

    found = []
    for node in nodes:
        if _is_pure(node, changed):
            made[node.results[0].buffer] = node = restated(node)
        found.append(node)
    return found


def _as(first: Node, view: View) -> View:
    """Another buffer, as the matrix that a product makes."""
    return first.results[0]._replace(buffer=view.buffer)


def _recompute(stages: Sequence[Stage], changed: set[Buffer], free: FreeSize) -> None:
    """The backward pass makes again whatever follows elementwise from what is kept anyway."""
    forward = [node for stage in stages for node in stage.forward]
    order = {view.buffer: i for i, node in enumerate(forward) for view in node.writes}
    cheap = {n.results[0].buffer: n for n in forward if _is_pure(n, changed) and _is_cheap(n, free)}
    wanted = {view.buffer for stage in stages for node in stage.backward for view in node.reads}
    saved = {buffer for buffer in wanted if buffer.kind is Kind.INPUT}
    saved.update(view.buffer for view in stages[0].inputs if view)  # for second derivatives

    def is_at_hand(buffer: Buffer) -> bool:
        if buffer in saved or buffer.kind in (Kind.WEIGHT, Kind.CONSTANT):
            return True
        return buffer in cheap and all(is_at_hand(view.buffer) for view in cheap[buffer].reads)

    for buffer in sorted(wanted & order.keys(), key=order.__getitem__):
        while not is_at_hand(buffer):
            reads = cheap[buffer].reads if buffer in cheap else []
            lacking = {view.buffer for view in reads if not is_at_hand(view.buffer)}
            if len(lacking) == 1 and _bytes(min(lacking, key=id)) < _bytes(buffer):
                (buffer,) = lacking
            else:
                saved.add(buffer)

    for stage in stages:
        again: dict[Buffer, Buffer] = {}
        pending = [view.buffer for node in stage.backward for view in node.reads]
        while pending:
            if (buffer := pending.pop()) in cheap and buffer not in saved and buffer not in again:
                again[buffer] = Buffer(Kind.TEMPORARY, *buffer.whole[1:4])
                pending += [view.buffer for view in cheap[buffer].reads]
        first = [cheap[buffer] for buffer in sorted(again, key=order.__getitem__)]
        stage.backward = [*map(functools.partial(_renamed, names=again), first + stage.backward)]


def _bytes(buffer: Buffer) -> int:
    return buffer.whole.numel * buffer.whole.dtype.itemsize


def _is_cheap(node: Node, free: FreeSize) -> bool:
    steps = lower(node, free)
    return all(type(step) is Pointwise and step.operation not in ROW_OPERATIONS for step in steps)


def _split_last(stages: list[Stage]) -> None:
    """Checkpointing stops recomputing at the last tensor that is saved, and so skips this stage."""
    last, tail = stages[-1], Stage([])
    reads = [view for node in last.backward for view in node.reads]
    head = needed(last.forward, reads + [view for view in last.grad_inputs if view])
    rest = [*itertools.filterfalse(set(head).__contains__, last.forward)]
    changed = {view.buffer for node in head for view in node.changes}
    touched = (view.buffer for node in rest for view in node.reads + node.writes)
    if changed.isdisjoint(touched) and not any(is_random(node.function) for node in rest):
        last.forward, tail.forward = head, rest
    tail.outputs, tail.grad_outputs = last.outputs, last.grad_outputs
    last.outputs, last.grad_outputs = [], []
    stages.append(tail)
