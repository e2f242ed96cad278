"""How much of an adapter is left once the merged weights are rounded, and more bits to keep it.

Floats lie anywhere between two levels, so rounding them keeps a small change on average. Weights
that were quantized before lie on the levels, and a change of less than half a step rounds back.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._convert.adapter import AnyConversion
from fewbits._convert.adapter.merged import Merged, MergedSource
from fewbits._convert.conversion import Conversion, Request
from fewbits._convert.progress import share_bar
from fewbits._convert.source import Source
from fewbits._convert.weights import Weight
from fewbits._dtypes import FLOAT32
from fewbits._errors import FewbitsError
from fewbits._ops import codec
from fewbits._selection import Recipe

_LEAST_SHARE = 0.5
_UNMERGED = "load the adapter on the quantized model with PEFT, unmerged"


class _Sums(NamedTuple):
    change: float = 0.0  # the adapter's, squared
    kept: float = 0.0  # its product with the change that it makes in the rounded weights
    error: float = 0.0  # of the rounded weights, squared
    usual: float = 0.0  # the same without the adapter

    def plus(self, other: _Sums) -> _Sums:
        return _Sums(*(a + b for a, b in zip(self, other, strict=True)))

    def share(self, is_rounding_asked: bool) -> float:
        """What is left, less the error beyond twice that of a rounding which was asked for."""
        if not self.change:
            return 1.0
        excess = max(self.error - 2 * self.usual * is_rounding_asked, 0.0)
        return max(min(self.kept / self.change, 1 - math.sqrt(excess / self.change)), 0.0)


def _dot(a: HostArray, b: HostArray) -> float:
    return float(np.einsum("i,i", a.reshape(-1), b.reshape(-1), dtype=np.float64))


def _measure(
    tensors: Merged, read: Callable[[], HostArray], *roundings: Callable[[HostArray], HostArray]
) -> list[_Sums]:
    with tensors.viewed_as("base"):
        base = read()
    with tensors.viewed_as("change"):
        change = read()
    merged, found = (base.astype(FLOAT32) + change).astype(base.dtype), []
    for rounded in roundings:
        usual = rounded(base) - base.astype(FLOAT32)
        error = rounded(merged) - base.astype(FLOAT32) - change if change.any() else usual
        size = _dot(change, change)
        kept = size + _dot(error, change) - _dot(usual, change)
        found.append(_Sums(size, kept, _dot(error, error), _dot(usual, usual)))
    return found


def _rounding(conversion: Conversion, weight: Weight, recipe: Recipe) -> Callable[..., HostArray]:
    def rounded(values: HostArray) -> HostArray:
        q = conversion._encode(weight, recipe, values, None)
        return np.asarray(codec.dequantize(q, dtype=FLOAT32))

    return rounded


def planned(
    build: Callable[[Source, Request], AnyConversion],
    source: MergedSource,
    request: Request,
    wider: Recipe | None,
) -> tuple[AnyConversion, str]:
    """A conversion that keeps most of the adapter, and a line that says how much."""
    conversion, tensors = build(source, request), source.tensors
    # Whoever merges into a quantized model, and names no format, expects no new rounding.
    is_asked = wider is None or not tensors.was_quantized
    in_floats = _Sums()
    for key in tensors.changed.keys() & conversion.kept.keys():
        read = functools.partial(tensors.__getitem__, key)
        (sums,) = _measure(tensors, read, lambda values: values.astype(FLOAT32))
        in_floats = in_floats.plus(sums)
    if (share := in_floats.share(True)) < _LEAST_SHARE:
        raise _refusal("the dtype of the layers that stay floats", in_floats, _UNMERGED)

    if conversion.is_in_trellis and not tensors.was_quantized:  # weighing takes two more searches
        return conversion, "Trellis codes that are made from floats keep the adapter, on average."
    narrow, mixed, widened = _Sums(), _Sums(), []
    weights = [w for w in conversion.weights if not is_asked or tensors.changed.keys() & w.keys]
    recipes = conversion.recipes
    with share_bar("Weighing the adapter") as bar:
        for weight in weights:
            choices = [recipes[weight.name], *([wider] if wider else [])]
            roundings = (_rounding(conversion, weight, recipe) for recipe in choices)
            first, *others = _measure(tensors, weight.read, *roundings)
            is_erased = first.kept < _LEAST_SHARE * first.change
            is_widened = bool(others) and (is_erased or others[0].error < first.error / 2)
            widened += [weight.name] * is_widened
            narrow, mixed = narrow.plus(first), mixed.plus(others[0] if is_widened else first)
            bar.update(1 / len(weights))
    if not narrow.change:
        return conversion, f"The adapter changes only floats, which keep {share:.0%} of it."
    if (share := narrow.share(is_asked)) >= _LEAST_SHARE:
        return conversion, f"The rounded weights keep {share:.0%} of the adapter."
    if wider is None:
        advice = f"leave --format and --size out, to let it have more bits, or {_UNMERGED}"
        raise _refusal("that format", narrow, advice)
    if (more := mixed.share(is_asked)) < _LEAST_SHARE:
        flags = f"--format {wider.format}" + f" --blocksize {wider.blocksize}" * bool(
            wider.blocksize
        )
        advice = f"give the model of floats as SRC, accept that error with {flags}, or {_UNMERGED}"
        raise _refusal(f"even {wider.format}", mixed, advice if not is_asked else _UNMERGED)
    conversion = build(source, dataclasses.replace(request, is_mixed=True))
    conversion.recipes.update(dict.fromkeys(conversion.recipes.keys() & widened, wider))
    return conversion, (
        f"{request.recipe.format} would keep {share:.0%} of the adapter, so {len(widened)} weights "
        f"are {wider.format}, which keeps {more:.0%}."
    )


def _refusal(what: str, sums: _Sums, advice: str) -> FewbitsError:
    kept, error = max(sums.kept / sums.change, 0.0), math.sqrt(sums.error / sums.change)
    return FewbitsError(
        f"the adapter is too light: {what} would keep {kept:.0%} of its change, under a rounding "
        f"error {error:.1f} times its size. Instead, {advice}"
    )
