"""Turns a decode step for a batch into one for consecutive tokens of a single sequence.

The rows of a batch meet nowhere, and only attention and recurrent layers know of the past. So those
run for a row at a time, each on what the row before left, unless their kernel takes them all. All
else stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch

from fewbits._record.calls import launch_of
from fewbits._record.graph import Kind, Node, Unsupported, View
from fewbits._record.inputs import SIZE
from fewbits._record.launches import Call, Launch, Native
from fewbits._record.replay import Binding, attention_serves
from fewbits._record.schedule import Schedule


def in_turn(
    schedule: Schedule, rows: int, states: Collection[Hashable], device: torch.device
) -> Schedule:
    """A row's fb_kv_cache is then the input (name, row). Only a state's first row is read, and
    each row is left as it is after that row's token."""

    def inputs(launch: Launch) -> set[Hashable]:
        buffers = (view.buffer for view in launch.reads + launch.writes)
        return {buffer.held for buffer in buffers if buffer.kind is Kind.INPUT}

    launches: list[Launch] = []
    is_native = attention_serves(device, consecutive=True)
    for launch in schedule.launches:
        names = inputs(launch)
        if SIZE in names:
            raise Unsupported("the model takes its positions from its cache's length")
        if launch.name == "attend" and type(launch) is Native and is_native:
            node = launch.node
            named = node.named | {"consecutive": True, "cache": (node.named["cache"], 0)}
            launches.append(launch_of(Node(node.function, (), named, node.results)))
        elif launch.name != "attend" and names.isdisjoint(states):
            launches.append(launch)
        elif type(launch) is Native and launch.name in _BY_ROW:
            for row in range(rows):
                launches += _BY_ROW[launch.name](launch.node, row)
        else:
            raise Unsupported("the model has a recurrent layer for which fewbits has no kernel")
    return Schedule(launches, schedule.outputs, schedule.free)


class _Fence(Launch):
    """fb_attend on a GPU reads old positions early, unless other work came since their write."""

    name, reads, writes = "fence", [], []

    def bind(self, binding: Binding) -> list[Call]:
        spare = torch.zeros(1, device=binding.device)

        def call(stream: int) -> None:
            spare.neg_()

        return [call]


def _row(view: Any, row: int) -> Any:
    return view.narrow(0, row, 1) if view and view.shape[0] > 1 else view


def _for_row(node: Node, row: int, names: str, **named: Any) -> Launch:
    named = node.named | {name: _row(node.named[name], row) for name in names.split()} | named
    written = ([_row(view, row) for view in views] for views in (node.results, node.changes))
    return launch_of(Node(node.function, (), named, *written))


def _attend(node: Node, row: int) -> Iterator[Launch]:
    heads = [each._replace(x=_row(each.x, row)) for each in node.named["heads"]]
    rotation = node.named["rotation"]
    rotation = rotation._replace(cos=_row(rotation.cos, row), sin=_row(rotation.sin, row))
    if row:
        yield _Fence()
    yield _for_row(node, row, "", heads=heads, rotation=rotation, cache=(node.named["cache"], row))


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
    "attend": _attend,
    "convolve": _convolve,
    "recur": _recur,
}
