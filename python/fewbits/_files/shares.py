"""Reads one rank's experts, rows and columns of a published weight, and little else of the file."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fewbits._arrays import Adapter, HostArray
from fewbits._files.models import Model
from fewbits._formats import cuts
from fewbits._tensor import QuantizedTensor

Experts = Sequence[Sequence[str]]  # as `Model.read_packed` takes them


def require(model: Model, experts: Experts, rank: int, picks: cuts.Picks) -> None:
    """A ValueError if a weight of so many dimensions cannot be cut so. It reads nothing."""
    for layout in {model.recipes[member].layout for expert in experts for member in expert}:
        extra = rank - len(layout.shape)
        cuts.require(layout, {axis - extra: entries for axis, entries in picks.items()})


def read(
    model: Model,
    name: str,
    experts: Experts,
    rank: int,
    picks: cuts.Picks,
    device: str,
    adapter: Adapter,
) -> tuple[QuantizedTensor, cuts.Picks]:
    """The weight, cut by as many of the picks as could be made in the file, and the others."""
    extra = rank - len(model.shape(experts[0][0]))
    if extra and len(picks.get(0, ())):  # stored one by one
        experts = [experts[number] for number in picks[0]]
        picks = {axis: entries for axis, entries in picks.items() if axis}
    pieces = _pieces(model, experts, rank, {axis - extra: each for axis, each in picks.items()})
    if pieces is None:
        return model.read_packed(name, experts, device, adapter, rank == 3), picks
    experts = [[expert[half] for half, _ in pieces] for expert in experts]
    ranges = [each for _, each in pieces]
    return model.read_packed(name, experts, device, adapter, rank == 3, ranges), {}


def _pieces(
    model: Model, experts: Experts, rank: int, picks: cuts.Picks
) -> list[tuple[int, cuts.Picks]] | None:
    """In order: which of an expert's stored matrices, and the range of each axis to take of it."""
    recipes = [model.recipes[member] for expert in experts for member in expert]
    shape, halves = recipes[0].layout.shape, len(experts[0])
    axis = len(shape) - 2
    if not picks or not all(recipe.parts for recipe in recipes):
        return None
    if not all(len(each) and (at == axis or _is_range(each)) for at, each in picks.items()):
        return None
    rows = picks.get(axis, np.arange(halves * shape[axis]))
    if rank == 3 and model.alternates:
        if not _is_range(rows) or rows[0] % halves or len(rows) % halves:
            return None
        found = [(half, rows[::halves] // halves) for half in range(halves)]
    else:
        starts = np.flatnonzero((np.diff(rows) != 1) | (rows[1:] % shape[axis] == 0)) + 1
        found = [(int(run[0]) // shape[axis], run % shape[axis]) for run in np.split(rows, starts)]
    if len(found) > 2 or len({len(run) for _, run in found}) > 1:
        return None
    pieces: list[tuple[int, cuts.Picks]] = [(half, {**picks, axis: run}) for half, run in found]
    layouts = {recipe.layout for recipe in recipes}
    is_split = any(cuts.splits_bands(layout, each) for layout in layouts for _, each in pieces)
    return None if is_split else pieces


def _is_range(entries: HostArray) -> bool:
    return bool((np.diff(entries) == 1).all())
