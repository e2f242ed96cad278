"""Which entries of its parts go with some entries of any axis of a weight."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import Shape
from fewbits._formats.layout import Layout

Picks = Mapping[int, HostArray]  # by axis, from zero. The other axes stay whole

_PER_BLOCK = ("scales", "zero_points", "mins")
_PER_RUN = ("nested_scales", "nested_mins")


def require(layout: Layout, picks: Picks) -> None:
    """A ValueError unless `slicing.unnested` and `slicing.in_rows` can ready it for this cut."""
    spec, cols = layout.spec, picks.get(len(layout.shape) - 1)
    if spec.is_trellis and any(axis >= len(layout.shape) - 2 for axis in picks):
        raise ValueError("trellis codes are rotated, so only their experts can be shared out")
    if spec.scales == "table":
        spec = spec.variant(scales="float32", nested=None, nested_blocksize=0)
    if picks and spec.flat and (layout.cols % layout.blocksize or spec.nested):
        raise ValueError(f"{layout.format}'s blocks of {layout.blocksize} run across its rows")
    if cols is not None and spec.permuted:
        raise ValueError(f"{layout.format} with reordered columns cannot be cut along them")
    if cols is not None:
        of_parts(Layout(spec, layout.shape, layout.dtype), {len(layout.shape) - 1: cols})


def splits_bands(layout: Layout, picks: Picks) -> bool:
    """Whether it parts rows that share their scales."""
    rows = picks.get(len(layout.shape) - 2)
    return rows is not None and _entries(rows, layout.spec.block_rows, layout.matrix_rows) is None


def shape_after(shape: Shape, picks: Picks) -> Shape:
    return tuple(len(picks[axis]) if axis in picks else size for axis, size in enumerate(shape))


def of_parts(layout: Layout, picks: Picks) -> dict[str, tuple[Shape, Picks]]:
    """For each part that has the weight's axes: its sizes along them, and the entries to keep."""
    found: dict[str, tuple[Shape, Picks]] = {}
    if layout.spec.is_trellis:
        require(layout, picks)
        return {part: (shape, picks) for part, (shape, _) in layout.parts().items()}
    for part in reversed(layout.parts()):  # so that an error names the coarsest unit
        if (units := _units(layout, part)) is None:
            continue
        kept = {}
        for axis in (axis for axis in picks if units[axis]):
            if (entries := _entries(picks[axis], units[axis], layout.shape[axis])) is None:
                unit = units[axis]
                raise ValueError(f"{layout.format} can be cut there only at multiples of {unit}")
            kept[axis] = entries
        pairs = zip(layout.shape, units, strict=True)
        sizes = [-(-size // unit) if unit else 1 for size, unit in pairs]
        nbytes, last = layout.spec.packing.get(part, (1, 1))[1], len(sizes) - 1
        sizes[last] *= nbytes  # of a grid's block
        if last in kept:
            kept[last] = (kept[last][:, None] * nbytes + np.arange(nbytes)).reshape(-1)
        found[part] = tuple(sizes), kept
    return found


def _units(layout: Layout, part: str) -> list[int] | None:
    """Along each axis, how many of the weight's entries share one of the part's. 0 is all."""
    spec, stack = layout.spec, [1] * (len(layout.shape) - 2)
    if part in spec.packing:
        return [*stack, 1, spec.packing[part][0]]
    if part in _PER_BLOCK:
        is_paired = spec.scales == "uint4" and part != "zero_points"
        return [*stack, spec.block_rows, spec.blocksize << is_paired]
    if part in _PER_RUN:
        return [*stack, spec.block_rows, spec.blocksize * spec.nested_blocksize]
    return [*stack, 0, 1] if part == "positions" else None


def _entries(picks: HostArray, unit: int, size: int) -> HostArray | None:
    """None unless the picks are whole units."""
    entries: HostArray = picks[::unit] // unit
    whole = (entries[:, None] * unit + np.arange(unit)).reshape(-1)
    return entries if np.array_equal(whole[whole < size], picks) else None
