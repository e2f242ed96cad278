"""The recipe for a range of a weight's experts, rows and columns, and the bytes that it needs."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import Field, Gather, Part, Recipe
from fewbits._dtypes import Shape
from fewbits._formats import cuts
from fewbits._formats.layout import Layout

Runs = HostArray  # of bytes, in order: a row of a start and a stop for each

_MAX_AXES = 6  # FB_REPACK_AXES
_GAP = 256  # so few bytes are cheaper to read than to skip

_Axis = tuple[int, tuple[int, ...]]  # a size, and each field's stride


def cut(recipe: Recipe, picks: cuts.Picks) -> tuple[Recipe, dict[str, Runs | None]]:
    """The picks of each axis are one range. Also gives each key's runs, or None for all of it."""
    whole, parts = recipe.layout, dict(recipe.parts)
    needs: dict[str, list[Any]] = collections.defaultdict(list)
    kept = cuts.of_parts(whole, picks)
    for name, (source, steps) in recipe.parts.items():
        runs = None
        if name in kept and kept[name][1]:
            bits = 8 * whole.parts()[name][1].itemsize
            steps, runs = _narrowed(steps, *kept[name], bits)
            parts[name] = Part(source, steps)
        if isinstance(source, str):
            needs[source].append(runs)
    layout = Layout(whole.spec, cuts.shape_after(whole.shape, picks), whole.dtype)
    return Recipe(layout, parts, recipe.keys), {
        key: None if any(runs is None for runs in each) else _merged(np.concatenate(each))
        for key, each in needs.items()
    }


def _narrowed(
    steps: tuple[Gather, ...], sizes: Shape, kept: cuts.Picks, bits: int
) -> tuple[tuple[Gather, ...], Runs | None]:
    """Steps that make only these entries of a part, and what the first of them has to read."""
    ranges = {axis: (int(entries[0]), int(entries[-1]) + 1) for axis, entries in kept.items()}
    if steps and (last := _within(steps[-1], sizes, ranges, bits)):
        runs = _reach(last)
        for step in reversed(steps[:-1]):
            runs = _reach(_around(step, runs))
        return (*steps[:-1], last), runs
    total = math.prod(sizes) * bits
    copies = (Gather((total // n,), n, (Field(n, (n,)),)) for n in (32, 8) if total % n == 0)
    last = next(filter(None, (_within(copy, sizes, ranges, bits) for copy in copies)))
    return (*steps, last), None if steps else _reach(last)


def _within(
    step: Gather, sizes: Shape, ranges: Mapping[int, tuple[int, int]], bits: int
) -> Gather | None:
    """Its output is taken as elements of `bits` in `sizes`. None if its axes do not allow it."""
    strides = zip(*(field.strides for field in step.fields), strict=True)
    pending, starts = list(zip(step.shape, strides, strict=True)), [f.start for f in step.fields]
    done: list[_Axis] = []
    for axis, size in reversed(list(enumerate(sizes))):
        bounds = [size, *ranges.get(axis, (0, size))]
        if axis == len(sizes) - 1:
            if any(n * bits % step.bits for n in bounds):
                return None
            bounds = [n * bits // step.bits for n in bounds]
        (size, first, stop), inner = bounds, 1
        while inner < size:
            count, each = pending.pop()
            if inner * count > size:  # it reaches into the next axis
                own = size // inner
                if count % own:
                    return None
                pending.append((count // own, tuple(own * stride for stride in each)))
                count = own
            if size % (inner * count):
                return None
            if inner * count == size:
                if first % inner or stop % inner:
                    return None
                starts = [s + first // inner * by for s, by in zip(starts, each, strict=True)]
                done.append(((stop - first) // inner, each))
            else:
                done.append((count, each))
            inner *= count
    if not done or (step.order is not None and done[0][0] != step.shape[-1]):
        return None
    axes = done[:1] + _joined(done[1:])
    if len(axes) > _MAX_AXES:
        return None
    shape, by_axis = zip(*reversed(axes), strict=True)
    moved = zip(step.fields, zip(*by_axis, strict=True), starts, strict=True)
    fields = tuple(field._replace(strides=each, start=start) for field, each, start in moved)
    return step._replace(shape=shape, fields=fields)


def _joined(axes: list[_Axis]) -> list[_Axis]:
    """From the innermost out. An axis that only continues the one inside it becomes part of it."""
    found: list[_Axis] = []
    for size, strides in axes:
        if found and strides == tuple(found[-1][0] * stride for stride in found[-1][1]):
            found[-1] = found[-1][0] * size, found[-1][1]
        elif size > 1:
            found.append((size, strides))
    return found


def _around(step: Gather, runs: Runs) -> Gather:
    """Of a step that makes a matrix: the least rows and columns that hold these bytes of it."""
    if len(step.shape) != 2:
        return step
    rows, cols = np.divmod((8 * runs - [0, 1]) // step.bits, step.shape[1])
    ranges = {0: (int(rows.min()), int(rows.max()) + 1)}
    if (rows[:, 0] == rows[:, 1]).all():
        ranges[1] = int(cols.min()), int(cols.max()) + 1
    return _within(step, step.shape, ranges, step.bits) or step


def _reach(step: Gather) -> Runs:
    """The bytes of its source that a step reads."""
    found = []
    for field in step.fields:
        starts, extent = np.array([field.start]), field.bits
        for stride, size in sorted(zip(field.strides, step.shape, strict=True)):
            if stride <= extent + 8 * _GAP:
                extent += stride * (size - 1)
            else:
                starts = np.add.outer(stride * np.arange(size), starts).reshape(-1)
        found.append(np.stack([starts // 8, -(-(starts + extent) // 8)], 1))
    return _merged(np.concatenate(found))


def _merged(runs: Runs) -> Runs:
    runs = runs[np.argsort(runs[:, 0])]
    stops = np.maximum.accumulate(runs[:, 1])
    is_first = np.append(True, runs[1:, 0] > stops[:-1] + _GAP)
    return np.stack([runs[is_first, 0], stops[np.roll(is_first, -1)]], 1)
