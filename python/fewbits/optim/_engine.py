"""Steps a list of parameters in one native call, for fb.optim and for the PyTorch optimizers.

A model has hundreds of tensors, so the usual list is looked at in bulk, and the addresses of its
states are worked out once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fewbits import _arrays, _dtypes
from fewbits._arrays import Array, HostArray
from fewbits._calls.optimizers import BLOCKSIZE, PARAMETER, Call
from fewbits._context import CallContext
from fewbits._dtypes import FLOAT16, FLOAT32, FLOATS, INT64, UINT8, DType, Shape
from fewbits.optim._rules import Settings

FLOAT64: DType = np.dtype(np.float64)
_ITEMSIZES = np.array([4, 2, 2], np.uintp)  # by fb_dtype


class Moment(NamedTuple):
    """One state of one parameter: float32 values, or 8-bit codes and a scale for each block."""

    values: Array
    scales: Array | None = None


class Member(NamedTuple):
    """All that is kept for one parameter. The arrays are contiguous, and of the right sizes."""

    shape: Shape
    moments: dict[int, Moment]  # by slot
    counters: Array | None = None  # int64 counts of steps, if they are kept beside the states
    counter: int = 0  # which of them is this parameter's


def block_count(shape: Shape) -> int:
    return -(-math.prod(shape) // BLOCKSIZE)


def _address(array: Array) -> int:
    adapter, plain = _arrays.accept("optimizer state", array)
    return adapter.address(plain)


def _make_table(members: Sequence[Member], address: Callable[[Array], int]) -> HostArray:
    table = np.zeros(len(members), PARAMETER)
    table["count"] = [math.prod(member.shape) for member in members]
    states, scales, counters = table["states"], table["scales"], table["counter"]
    for row, member in enumerate(members):
        for slot, moment in member.moments.items():
            states[row, slot] = address(moment.values)
            scales[row, slot] = 0 if moment.scales is None else address(moment.scales)
        if member.counters is not None:
            counters[row] = address(member.counters) + member.counter * INT64.itemsize
    return table


def _stage(context: CallContext) -> Callable[[Array], int]:
    """Copies each state to the GPU once, and back when the context closes."""
    addresses: dict[int, int] = {}

    def address(array: Array) -> int:
        if id(array) not in addresses:
            addresses[id(array)] = context.update("state", array, (FLOAT32, UINT8, INT64)).address
        return addresses[id(array)]

    return address


class Column(NamedTuple):
    """A list of arrays, as native code is to see it."""

    addresses: list[int]
    dtypes: list[int]
    in_bulk: bool


class Team:
    """Parameters on one device that step together."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._shapes = [member.shape for member in members]
        self._table = _make_table(members, _address)
        # Of the last step, unless they needed copies.
        self.last_params: Column | None = None
        self.last_grads: Column | None = None
        self._disjoint: object = None  # the last arrays that were found to be so

    def release(self) -> None:
        """Keeps only the states' addresses. The caller then answers for them, and may not stage."""
        self._members = ()

    def workspace_bytes(self, context: CallContext, settings: Settings) -> int:
        return Call(context.backend, settings.fields, self._table).workspace_bytes()

    def step(
        self,
        context: CallContext,
        settings: Settings,
        params: Sequence[Array],
        grads: Sequence[Array],
        *,
        rows: Sequence[int] | None = None,
        steps: Sequence[int] | None = None,
        workspace: int = 0,
        share_norms: Callable[[Array], None] | None = None,
        same_params: bool = False,
        gradients: Column | None = None,
    ) -> None:
        """`params` and `grads` belong to the members in `rows`, by default all.

        `steps` numbers this step for members with no counter. `share_norms` may change, in place,
        the float64 sums of squares (two for each parameter) behind the trust ratios. With
        `same_params`, the caller has seen that they lie as they last did; with `gradients`, it has
        checked `grads` and found them there.
        """
        values = (same_params and self.last_params) or self._column(context, "params", params, rows)
        gradients = gradients or self._column(context, "grads", grads, rows)
        is_repeat = values is self.last_params and gradients is self.last_grads
        self.last_params = self.last_grads = None
        if settings.fields["stochastic_rounding"] and _dtypes.CODES[FLOAT16] in values.dtypes:
            raise ValueError(
                f"{context.operation}: stochastic_rounding is for bfloat16, not float16"
            )
        table = _make_table(self._members, _stage(context)) if context.staged else self._table
        table = table if rows is None else table[rows]
        if steps is not None:
            table["step"] = steps
        if not is_repeat:
            table["values"], table["dtype"] = values.addresses, values.dtypes
            table["gradient"], table["gradient_dtype"] = gradients.addresses, gradients.dtypes
            if not values.in_bulk:
                _require_distinct(context, params, rows or range(len(table)))
            if self._disjoint != (values, gradients, rows):
                _require_disjoint(context, table, rows or range(len(table)))
                self._disjoint = values, gradients, rows
        if values.in_bulk:
            self.last_params, self.last_grads = values, gradients if gradients.in_bulk else None

        fields = settings.fields
        if settings.device_lr is not None:
            fields = {**fields, "lr_address": _lr_address(context, settings.device_lr)}
        call = Call(context.backend, fields, table)
        workspace = workspace or context.workspace(call.workspace_bytes())
        norms = 0
        if share_norms and settings.measures:
            measured = context.empty((len(table), 2), FLOAT64)
            call.measure(measured.address, workspace, context.stream)
            shared = context.result(measured)
            share_norms(shared)
            norms = context.input("norms", shared, (FLOAT64,)).address
        call.step(norms, workspace, context.stream)
        if values.in_bulk:
            context.adapter.mark_all_written(params)

    def _column(
        self, context: CallContext, name: str, arrays: Sequence[Array], rows: Sequence[int] | None
    ) -> Column:
        written = name == "params"
        shapes = self._shapes if rows is None else [self._shapes[row] for row in rows]
        found = (
            None
            if context.staged
            else context.adapter.describe_all(arrays, context.device, written)
        )
        if found and found[1] == shapes:
            context.use(context.adapter, arrays)
            return Column(found[0], found[2], in_bulk=True)
        # Something needs a copy, or an error of its own.
        take = context.update if written else context.input
        buffers = [
            take(f"{name}[{row}]", array, FLOATS, shape=shape)
            for row, array, shape in zip(rows or range(len(arrays)), arrays, shapes, strict=True)
        ]
        dtypes = [_dtypes.CODES[buffer.dtype] for buffer in buffers]
        return Column([buffer.address for buffer in buffers], dtypes, in_bulk=False)


def _lr_address(context: CallContext, lr: Array) -> int:
    buffer = context.input("lr", lr, (*FLOATS, FLOAT64), convert=FLOAT32)
    if buffer.size != 1:
        raise ValueError(f"{context.operation}: lr has shape {buffer.shape} but must be one number")
    return buffer.address


def _ends(table: HostArray, array: str, dtype: str) -> HostArray:
    ends: HostArray = table[array] + table["count"].astype(np.uintp) * _ITEMSIZES[table[dtype]]
    return ends


def _require_disjoint(context: CallContext, table: HostArray, rows: Sequence[int]) -> None:
    """Threads would race on memory that a parameter shares, unless as its own gradient."""
    order = np.flatnonzero(table["count"])
    order = order[np.argsort(table["values"][order], kind="stable")]
    if not len(order):
        return
    table = table[order]
    starts, ends = table["values"], _ends(table, "values", "dtype")
    for at in np.flatnonzero(ends[:-1] > starts[1:]):
        raise _sharing(context, rows[order[at]], "params", rows[order[at + 1]])
    low, high = table["gradient"], _ends(table, "gradient", "gradient_dtype")
    nearest = np.searchsorted(ends, low, "right").clip(max=len(order) - 1)
    clashes = (starts[nearest] < high) & (low < ends[nearest]) & ((low != starts) | (high != ends))
    for at in np.flatnonzero(clashes):
        raise _sharing(context, rows[order[nearest[at]]], "grads", rows[order[at]])


def _require_distinct(context: CallContext, params: Sequence[Array], rows: Sequence[int]) -> None:
    """For parameters that are stepped as copies, of which only the last would be kept."""
    seen: dict[int, int] = {}
    for row, param in zip(rows, params, strict=True):
        adapter, plain = _arrays.accept("params", param)
        if 0 not in plain.shape and (first := seen.setdefault(adapter.address(plain), row)) != row:
            raise _sharing(context, first, "params", row)


def _sharing(context: CallContext, param: int, name: str, other: int) -> ValueError:
    advice = "list a tied parameter once" if name == "params" else "copy the gradient"
    return ValueError(
        f"{context.operation}: params[{param}] and {name}[{other}] share memory; {advice}"
    )
