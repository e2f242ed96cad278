"""Turns a decode step for a batch into one for consecutive tokens of a single sequence.

The rows of a batch meet nowhere, and only attention and recurrent layers know of the past.
Attention's kernel takes them all. Recurrent layers run for a row at a time, each on what the row
before left. All else stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch

from fewbits._record.calls import launch_of
from fewbits._record.graph import Kind, Node, Unsupported, View
from fewbits._record.inputs import SIZE
from fewbits._record.launches import Launch, Native
from fewbits._record.schedule import Schedule


def in_turn(schedule: Schedule, rows: int, states: Collection[Hashable]) -> Schedule:
    """Only a state's first row is read, and each row is left as it is after that row's token."""

    def inputs(launch: Launch) -> set[Hashable]:
        buffers = (view.buffer for view in launch.reads + launch.writes)
        return {buffer.held for buffer in buffers if buffer.kind is Kind.INPUT}

    launches: list[Launch] = []
    for launch in schedule.launches:
        names = inputs(launch)
        if SIZE in names:
            raise Unsupported("the model takes its positions from its cache's length")
        if launch.name == "attend" and type(launch) is Native:
            node = launch.node
            named = node.named | {"consecutive": True}
            launches.append(launch_of(Node(node.function, (), named, node.results)))
        elif names.isdisjoint(states):
            launches.append(launch)
        elif type(launch) is Native and launch.name in _BY_ROW:
            for row in range(rows):
                launches += _BY_ROW[launch.name](launch.node, row)
        else:
            raise Unsupported("the model has a recurrent layer for which fewbits has no kernel")
    return Schedule(launches, schedule.outputs, schedule.free)


def _row(view: Any, row: int) -> Any:
    return view.narrow(0, row, 1) if view and view.shape[0] > 1 else view


def _for_row(node: Node, row: int, names: str, **named: Any) -> Launch:
    named = node.named | {name: _row(node.named[name], row) for name in names.split()} | named
    written = ([_row(view, row) for view in views] for views in (node.results, node.changes))
    return launch_of(Node(node.function, (), named, *written))


def _convolve(node: Node, row: int) -> Iterator[Launch]:
    state = _require_own(node.named["state"], node.changes)
    if row:
        own, before = _row(state, row), _row(state, row - 1)
        yield launch_of(Node(torch.ops.aten.copy_.default, [own, before], {}, [], [own]))
    yield _for_row(node, row, "x state")


def _recur(node: Node, row: int) -> Iterator[Launch]:
    state = _require_own(node.named["first_state"], node.writes[1:])
    yield _for_row(node, row, "q k v step beta", first_state=_row(state, max(row - 1, 0)))


def _require_own(state: View | None, written: list[View]) -> View:
    if not (state and state.buffer.kind is Kind.INPUT and written[0].same(state)):
        raise Unsupported("the model does not keep a recurrent state in place")
    return state


_BY_ROW: dict[str, Callable[[Node, int], Iterator[Launch]]] = {
    "convolve": _convolve,
    "recur": _recur,
}
