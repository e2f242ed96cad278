"""Some entries of any axis of a weight, with their scales, as tensor parallelism needs."""

from __future__ import annotations

import torch
from torch import Tensor

from fewbits._formats import slicing
from fewbits._formats.layout import Layout
from fewbits.torch._parts import WeightParts
from fewbits.torch._subclass import QuantizedWeight, wrap

_PER_BLOCK = ("scales", "zero_points", "mins")
_PER_RUN = ("nested_scales", "nested_mins")


def take(weight: QuantizedWeight, axis: int, picks: Tensor) -> QuantizedWeight:
    """`weight.index_select(axis, picks)`, still packed. No value changes.

    Raises:
        ValueError: The picks are not whole blocks of the format.
    """
    axis, last = axis % weight.ndim, weight.ndim - 1
    if weight._is_transposed and axis >= last - 1:
        axis = 2 * last - 1 - axis
    layout = Layout.from_text(weight._layout)
    layout, parts = slicing.unnested(
        slicing.Stored(layout, {n: getattr(weight, n) for n in weight._stored})
    )
    spec, picks = layout.spec, picks.to(weight.device)
    if spec.permuted and axis == last:
        raise ValueError(f"{layout.format} with reordered columns cannot be cut along them")
    if spec.flat and (layout.cols % layout.blocksize or spec.nested):
        raise ValueError(f"{layout.format}'s blocks of {layout.blocksize} run across its rows")
    shape = (*layout.shape[:axis], len(picks), *layout.shape[axis + 1 :])
    cut = Layout(spec, shape, layout.dtype)
    for name, part in parts.items():
        if (units := _units(layout, name)) is not None and units[axis]:
            sizes = [
                -(-size // unit) if unit else 1
                for size, unit in zip(layout.shape, units, strict=True)
            ]
            entries = _whole_units(picks, units[axis], layout.shape[axis], layout.format)
            parts[name] = part.view(sizes).index_select(axis, entries).view(cut.parts()[name][0])
    factors = weight.pre_quant_scale
    factors = factors[picks] if factors is not None and axis == last else factors
    stored = WeightParts(list(parts.values()), cut.to_text())
    return wrap(stored, weight.dtype, weight._is_transposed, factors)


def _units(layout: Layout, part: str) -> list[int] | None:
    """Along each axis, how many of the weight's entries share one of the part's. 0 is all."""
    spec, stack = layout.spec, [1] * (len(layout.shape) - 2)
    if part == "codes":
        return [*stack, 1, 8 // spec.bits]
    if part in _PER_BLOCK:
        return [*stack, spec.block_rows, spec.blocksize]
    if part in _PER_RUN:
        return [*stack, spec.block_rows, spec.blocksize * spec.nested_blocksize]
    return [*stack, 0, 1] if part == "positions" else None


def _whole_units(picks: Tensor, unit: int, size: int, format: str) -> Tensor:
    entries = picks[::unit] // unit
    whole = (entries[:, None] * unit + torch.arange(unit, device=picks.device)).flatten()
    if not torch.equal(whole[whole < size], picks):
        raise ValueError(f"{format} can be cut there only at multiples of {unit}")
    return entries
