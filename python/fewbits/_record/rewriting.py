"""Rewrites a forward and its backward together, so that they make and save fewer large tensors.

Nothing here touches a buffer that is changed in place, so the order of nodes never matters to it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from fewbits._record import low_rank
from fewbits._record.graph import (
    FLOATS,
    Buffer,
    Kind,
    Node,
    View,
    is_pure,
    is_random,
    lies_as,
    mapped,
    needed,
)
from fewbits._record.joint import Stage
from fewbits._record.lengths import FreeSize
from fewbits._record.lowering import lower
from fewbits._record.pointwise import ROW_OPERATIONS, Pointwise

aten = torch.ops.aten

_COPIES = aten._to_copy.default, aten.clone.default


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


def rewrite(stages: list[Stage], free: FreeSize, is_recomputed: bool) -> None:
    """In place. It adds a last stage, for what the backward pass does not depend on."""
    changed = {view.buffer for node in _nodes_of(stages) for view in node.changes}
    ends, lists = _ends_of(stages), lists_of(stages)

    def tidy() -> list[View]:
        names: dict[Buffer, Buffer] = {}
        for nodes in lists:
            nodes[:] = _without_repeats(nodes, changed, names)
        _drop_dead(stages, ends)
        return [view for node in _nodes_of(stages) for view in node.reads] + ends

    for stage in stages:
        stage.backward[:] = [*_with_joined_halves(stage.backward, changed)]
    tidy()
    low_rank.Products(changed, free, [*_nodes_of(stages)]).run(lists)
    low_rank.Pairs(changed, tidy()).run(lists)
    low_rank.Epilogues(changed, tidy()).run(lists)
    tidy()
    _recompute(stages, changed, free, is_recomputed)
    _split_last(stages)


def _drop_dead(stages: Sequence[Stage], ends: Sequence[View]) -> None:
    live = set(needed([*_nodes_of(stages)], ends))
    for nodes in lists_of(stages):
        nodes[:] = [node for node in nodes if node in live]


def _without_repeats(
    nodes: list[Node], changed: set[Buffer], names: dict[Buffer, Buffer]
) -> Iterator[Node]:
    """Of casts: PEFT widens x for each adapter, and autocast narrows each copy again. And of
    clones, which it makes of each result of bitsandbytes' layers."""
    casts: dict[tuple[Buffer, torch.dtype], Buffer] = {}  # the same elements, in another dtype
    for node in nodes:
        yield (node := _renamed(node, names))
        if node.function not in _COPIES or not is_pure(node, changed):
            continue
        (x,), (y,) = node.reads, node.results
        is_own = x.buffer.kind in (Kind.TEMPORARY, Kind.INPUT) and x.dtype == x.buffer.whole.dtype
        if not (is_own and lies_as(x, y) and x.dtype in FLOATS):
            continue
        if node.name == "clone":
            if x.buffer.kind is Kind.TEMPORARY:
                names[y.buffer] = x.buffer
        elif (found := casts.setdefault((x.buffer, y.dtype), y.buffer)) is not y.buffer:
            names[y.buffer] = found
        elif y.dtype == torch.float32:
            casts[y.buffer, x.dtype] = x.buffer


def _with_joined_halves(nodes: list[Node], changed: set[Buffer]) -> Iterator[Node]:
    """The gradients of slices are each padded with zeros, and summed. That is a concatenation."""
    made = {n.results[0]: n for n in nodes if n.name == "cat" and is_pure(n, changed)}
    for node in nodes:
        cats = [made.get(view) for view in node.reads]
        if node.function is aten.add.Tensor and len(cats) == 2 and all(cats) and not node.named:
            (ours, *axis), (theirs, *other) = (each.arguments for each in cats)  # type: ignore[union-attr]
            is_alike = axis == other and [v[1:3] for v in ours] == [v[1:3] for v in theirs]
            pairs = [*zip(ours, theirs, strict=False)]
            if is_alike and is_pure(node, changed) and all(any(map(_is_zero, p)) for p in pairs):
                pieces = [b if _is_zero(a) else a for a, b in pairs]
                node = Node(aten.cat.default, [pieces, *axis], {}, node.results)
        yield node


def _is_zero(view: View) -> bool:
    return view.buffer.kind is Kind.CONSTANT and not view.buffer.held.any()


def _recompute(
    stages: Sequence[Stage], changed: set[Buffer], free: FreeSize, is_brief: bool
) -> None:
    """The backward pass makes again whatever follows elementwise from what is kept anyway.

    If keeping `is_brief`, as under checkpointing, what both passes need in memory is kept too.
    """
    forward = [node for stage in stages for node in stage.forward]
    order = {view.buffer: i for i, node in enumerate(forward) for view in node.writes}
    cheap = {n.results[0].buffer: n for n in forward if is_pure(n, changed) and _is_cheap(n, free)}
    wanted = {view.buffer for stage in stages for node in stage.backward for view in node.reads}
    saved = {buffer for buffer in wanted if buffer.kind is Kind.INPUT}
    saved.update(view.buffer for view in stages[0].inputs if view)  # for second derivatives
    if is_brief:
        backward = [node for stage in stages for node in stage.backward]
        operands = (
            {
                view.buffer
                for node in nodes
                if node.function in low_rank.KINDS
                for view in node.reads
            }
            for nodes in (forward, backward)
        )
        saved |= set.intersection(*operands)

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
