"""Turns a decode step for a batch into one for consecutive tokens of a single sequence.

The rows of a batch meet nowhere, and only attention and recurrent layers know of the past. Their
kernels can start each row from what the row before left. All else stays as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from fewbits._record.calls import launch_of
from fewbits._record.graph import Kind, Node, Unsupported
from fewbits._record.inputs import SIZE
from fewbits._record.launches import Launch, Native
from fewbits._record.schedule import Schedule

_STATES = {"convolve": "state", "recur": "first_state"}


def in_turn(schedule: Schedule, states: Collection[Hashable]) -> Schedule:
    """Only a state's first row is read, and each row is left as it is after that row's token."""
    launches = [_in_turn(launch, states) for launch in schedule.launches]
    return Schedule(launches, schedule.outputs, schedule.free)


def _in_turn(launch: Launch, states: Collection[Hashable]) -> Launch:
    buffers = (view.buffer for view in launch.reads + launch.writes)
    names = {buffer.held for buffer in buffers if buffer.kind is Kind.INPUT}
    if SIZE in names:
        raise Unsupported("the model takes its positions from its cache's length")
    if launch.name != "attend" and names.isdisjoint(states):
        return launch
    if not isinstance(launch, Native) or launch.name not in ("attend", *_STATES):
        raise Unsupported("the model has a recurrent layer for which fewbits has no kernel")
    node = launch.node
    if launch.name in _STATES:
        state = node.named[_STATES[launch.name]]
        if not (state and state.buffer.kind is Kind.INPUT and node.writes[1].same(state)):
            raise Unsupported("the model does not keep a recurrent state in place")
    named = node.named | {"consecutive": True}
    return launch_of(Node(node.function, (), named, node.results, node.changes))
