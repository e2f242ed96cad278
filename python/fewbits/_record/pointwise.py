"""Elementwise operations and row reductions, in a form that a view can be pushed through.

`source(view)` answers what a view of a result is made of, in views of the same shape. Patterns and
fusion both ask only that, so neither depends on how a model slices or transposes on the way.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fewbits._record.graph import FLOATS, Ints, View

ROW_OPERATIONS = ("sum", "amax", "center", "norm", "turn")  # over the last axis

Operand = View | float


class Pointwise:
    """out = operation(*operands), rounded to its dtype. All views have one shape.

    The result of `sum` or `amax` has a stride of 0 along the row. `gather` takes indices and the
    table's first row. Only `cat` has operands of other shapes: its pieces, along axis `constant`.
    """

    __slots__ = ("constant", "operands", "operation", "out")

    def __init__(
        self, operation: str, operands: Sequence[Operand], out: View, constant: Any = 0.0
    ) -> None:
        self.operation, self.operands, self.out, self.constant = operation, operands, out, constant

    @property
    def reads(self) -> list[View]:
        return [each for each in self.operands if type(each) is View]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Straddles(Exception):
    """The view would have a source if `axis` were cut `at` an index, or else folded into rows."""

    def __init__(self, axis: int, at: int, folds: bool) -> None:
        self.axis, self.at, self.folds = axis, at, folds


def source(view: View) -> Pointwise | None:
    """The operation that makes just this view, if its buffer's producer can be restated so."""
    made: Pointwise | None = view.buffer.producer
    if made is None or view.dtype != made.out.dtype:
        return None
    if made.operation == "cat":
        return _piece(made, view)
    if view == made.out:
        return made
    views, by_rows = made.reads, made.operation in ROW_OPERATIONS
    found = _restate(view[2:], made.out[2:4], tuple(each.strides for each in views), by_rows)
    if type(found) is not list:
        if found:
            raise Straddles(*found)
        return None
    moved = (each.laid(view.shape, *place) for each, place in zip(views, found, strict=True))
    operands = [next(moved) if type(each) is View else each for each in made.operands]
    return Pointwise(made.operation, operands, view, made.constant)


def look(view: Any, *operations: str) -> Pointwise | None:
    """The source of a view, if it is one of these operations."""
    try:
        found = source(view) if type(view) is View else None
    except Straddles:
        return None
    return found if found and found.operation in operations else None


def uncast(view: Any, coarse: torch.dtype = torch.float32) -> Any:
    """What a view is a copy of. That may leave out a rounding to `coarse`, and no other."""
    while (copy := look(view, "copy")) and type(before := copy.operands[0]) is View:
        if before.dtype not in FLOATS or view.dtype not in (before.dtype, torch.float32, coarse):
            break
        view = before
    return view


def _piece(cat: Pointwise, view: View) -> Pointwise | None:
    axes = sorted(range(len(cat.out.shape)), key=lambda axis: -cat.out.strides[axis])
    axes = [axis for axis in axes if cat.out.shape[axis] > 1]
    found = _locate(*view[2:], tuple((cat.out.shape[a], cat.out.strides[a]) for a in axes))
    if found is None or len(found) == 3:
        return None
    (starts, moves), own = found, axes.index(cat.constant)
    along = [(axis, move[1]) for axis, move in enumerate(moves) if move and move[0] == own]
    first = starts[own]
    last = first + sum((view.shape[axis] - 1) * step for axis, step in along)
    for piece in cat.reads:
        size = piece.shape[cat.constant]
        if last < size:
            strides = [piece.strides[axis] for axis in axes]
            place = _place([*starts[:own], first, *starts[own + 1 :]], moves, strides)
            return Pointwise("copy", [piece.laid(view.shape, *place)], view)
        if first < size:
            if len(along) == 1 and along[0][1] == 1:
                raise Straddles(along[0][0], size - first, False)
            return None
        first, last = first - size, last - size
    return None


def _place(starts: Sequence[int], moves: Sequence[Any], strides: Sequence[int]) -> tuple[Any, int]:
    skip = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return [move[1] * strides[move[0]] if move else 0 for move in moves], skip


@functools.lru_cache(1 << 14)
def _restate(view: tuple[Any, ...], out: tuple[Ints, Ints], operands: Any, by_rows: bool) -> Any:
    """Each operand's strides and offset for the view, or the arguments of Straddles, or None."""
    (shape, strides, offset), row = view, len(out[0]) - 1
    if by_rows:
        if not shape or (shape[-1], strides[-1]) != (out[0][-1], out[1][-1]):
            return None
        shape, strides = shape[:-1], strides[:-1]
    outer = [axis for axis, size in enumerate(out[0]) if size > 1 and not (by_rows and axis == row)]
    outer.sort(key=lambda axis: -out[1][axis])
    sizes, (own, *others) = merge_axes(out[0], [out[1], *operands], outer)
    found = _locate(shape, strides, offset, tuple(zip(sizes, own, strict=True)))
    if found is None or len(found) == 3:
        return found
    places = [_place(found[0], found[1], each) for each in others]
    if by_rows:
        return [([*s, given[-1]], skip) for (s, skip), given in zip(places, operands, strict=True)]
    return places


def merge_axes(
    shape: Ints, strides: Sequence[Ints], axes: Sequence[int]
) -> tuple[list[int], list[list[int]]]:
    """These axes in this order, with neighbours joined wherever every array allows it."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis in axes:
        pairs = list(zip(merged, strides, strict=True))
        if sizes and all(new[-1] == old[axis] * shape[axis] for new, old in pairs):
            sizes[-1] *= shape[axis]
            for new, old in pairs:
                new[-1] = old[axis]
        else:
            sizes.append(shape[axis])
            for new, old in pairs:
                new.append(old[axis])
    return sizes, merged


@functools.lru_cache(1 << 14)
def _locate(shape: Ints, strides: Ints, offset: int, axes: Sequence[tuple[int, int]]) -> Any:
    """Where a view starts along each of these axes, and the axis and step of each of its own."""
    starts = []
    for _, stride in axes:
        start, offset = divmod(offset, stride)
        starts.append(start)
    ends = starts[:]
    moves: list[Any] = []
    for own, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size == 1 or not stride:
            moves.append(None)
            continue
        axis = next((i for i, (_, step) in enumerate(axes) if step <= stride), None)
        if axis is None or stride % axes[axis][1]:
            return None
        step, limit = stride // axes[axis][1], axes[axis][0]
        if ends[axis] + step * (size - 1) >= limit:
            return (own, limit, True) if (step, ends[axis], size % limit) == (1, 0, 0) else None
        ends[axis] += step * (size - 1)
        moves.append((axis, step))
    return None if offset else (starts, moves)
