"""Some entries of any axis of a weight, with their scales, as tensor parallelism needs."""

from __future__ import annotations

import torch
from torch import Tensor

from fewbits._formats import cuts, slicing
from fewbits._formats.layout import Layout
from fewbits.torch._parts import WeightParts
from fewbits.torch._subclass import QuantizedWeight, wrap


def turned(picks: cuts.Picks, rank: int, is_transposed: bool) -> cuts.Picks:
    """From the axes of a parameter to those of its codes, or back."""
    swap = {rank - 1: rank - 2, rank - 2: rank - 1} if is_transposed else {}
    return {swap.get(axis, axis): entries for axis, entries in picks.items()}


def take(weight: Tensor, picks: cuts.Picks) -> Tensor:
    """`index_select` along each of these axes. A quantized weight stays packed, with its values.

    Raises:
        ValueError: The picks are not whole blocks of the format.
    """
    if not isinstance(weight, QuantizedWeight) or not picks:
        return _selected(weight, picks)
    picks, layout = turned(picks, weight.ndim, weight._is_transposed), weight._layout
    stored = slicing.Stored(
        Layout.from_text(layout), {n: getattr(weight, n) for n in weight._stored}
    )
    cuts.require(stored.layout, picks)
    stored = slicing.unnested(stored)
    whole, parts = slicing.in_rows(stored) if cuts.splits_bands(stored.layout, picks) else stored
    cut = Layout(whole.spec, cuts.shape_after(whole.shape, picks), whole.dtype)
    for name, (sizes, kept) in cuts.of_parts(whole, picks).items():
        parts[name] = _selected(parts[name].view(sizes), kept).view(cut.parts()[name][0])
    factors, cols = weight.pre_quant_scale, picks.get(weight.ndim - 1)
    factors = factors if factors is None or cols is None else _selected(factors, {0: cols})
    share = WeightParts(list(parts.values()), cut.to_text())
    return wrap(share, weight.dtype, weight._is_transposed, factors)


def _selected(tensor: Tensor, picks: cuts.Picks) -> Tensor:
    for axis, entries in sorted(picks.items()):
        tensor = tensor.index_select(axis, torch.as_tensor(entries, device=tensor.device))
    return tensor
