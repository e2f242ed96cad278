"""Collectives of torch.distributed, as nodes that wait for their own results.

A replay makes just those that the forward would, in its order. So a rank that replays stays in step
with one that records, or that runs the forward itself.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from fewbits._record.graph import Buffer, Kind, Node, Unsupported

if TYPE_CHECKING:
    from fewbits._record.recorder import Recorder

NAME = "communicate"

_FUNCTIONAL = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
_WAITS = ("wait_tensor", "_wrap_tensor_autograd")  # their results are their arguments


def is_collective(function: Any) -> bool:
    return bool(function.namespace.startswith(("c10d", "_c10d")))


def record(recorder: Recorder, function: Any, arguments: Any, named: Any, result: Any) -> None:
    name = function.overloadpacket.__name__
    if not recorder.may_communicate or name not in ("allreduce_", *_FUNCTIONAL, *_WAITS):
        raise Unsupported("communicates with other processes")
    if name in _WAITS:
        return
    is_functional = name in _FUNCTIONAL
    results, changes = ([result], []) if is_functional else ([], arguments[0])
    recorder.add(_waiting(function, is_functional), arguments, named, results, changes)
    # The other ranks count as a weight that it changes. So it is never dropped, run ahead of time,
    # or repeated for a check.
    node: Node = recorder.nodes[-1]
    others = Buffer(Kind.WEIGHT, torch.uint8, (0,), (1,), 0).whole
    node.reads.append(others)
    node.changes.append(others)


@functools.cache
def _waiting(function: Any, is_functional: bool) -> Any:
    def communicate(*arguments: Any, **named: Any) -> Any:
        result = function(*arguments, **named)
        if is_functional:
            return torch.ops._c10d_functional.wait_tensor(result)
        work = torch.distributed.Work.unbox(result[1])
        return work and work.wait()  # NCCL gives none if it has used the current stream

    return communicate
