"""Chooses a format for each weight, so that they fit a size and the model changes least."""

from __future__ import annotations

import dataclasses
import heapq
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fewbits import _selection
from fewbits._convert import compressed, searches
from fewbits._convert.weights import Weight
from fewbits._dtypes import FLOAT32
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.format import RATES
from fewbits._ops import codec, trellis
from fewbits._selection import Recipe
from fewbits._tensor import QuantizedTensor, assemble

if TYPE_CHECKING:
    from fewbits._calibration.sensitivity import Sensitivity

# From 4.03 bits a weight to 8.5. int8's largest block is a whole row in all but the widest layers.
_CHOICES = (
    *(Recipe("nf4", nested=True, blocksize=size) for size in (256, 128, 64, 32)),
    Recipe("int4", blocksize=32, symmetric=False),
    Recipe("int4", blocksize=16),
    Recipe("int4", blocksize=16, symmetric=False),
    *(Recipe("int8", blocksize=size) for size in (1024, 128, 32)),
)
TRELLISES = tuple(Recipe(TRELLIS.name, rate=rate) for rate in RATES if rate >= 2)
_SAMPLED_VALUES = 2**17  # of each weight
_LONGEST_NUMBER = -1.1754943508222875e-38  # as text, which a nested weight's offset is stored as

# Without calibration: what the same relative error costs in a matrix, by its name. Others count 1.
# These are rounded from SmolLM2-135M's measured sensitivities.
_ROLES = {
    **dict.fromkeys(("q_proj", "query", "q"), 0.6),
    **dict.fromkeys(("k_proj", "key", "k", "up_proj", "down_proj"), 1.5),
    **dict.fromkeys(("v_proj", "value", "v"), 2.0),
}
_HEAD, _TABLE = 0.5, 0.07  # where all the layers together count about 1


def blank(weight: Weight, recipe: Recipe) -> QuantizedTensor:
    """As large as the result, or a few bytes more. Its zeros take no memory until they are used."""
    layout = recipe.layout(weight.shape, weight.dtype)
    parts = {name: np.zeros(*spec) for name, spec in layout.parts().items()}
    if "nested_offset" in parts:
        parts["nested_offset"][0] = _LONGEST_NUMBER
    return assemble(layout, parts)


def nbytes(q: QuantizedTensor) -> int:
    return sum(array.nbytes for array in q.to_dict("weight").values())


def require_room(size: int, least: int) -> None:
    if size < least:
        step = 10 ** max(len(str(least)) - 4, 0)
        unit, factor = next(
            u for u in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if least >= u[1]
        )
        raise ValueError(
            f"--size is {size:,} bytes, but the least that this model can take is "
            f"{-(-least // step) * step / factor:g}{unit}"
        )


def choices(weight: Weight, usual: Recipe) -> dict[Recipe, int]:
    """The recipes that can hold a weight, but for trellis codes, and its size in each."""
    recipes = (dataclasses.replace(recipe, method=usual.method).in_a_mix() for recipe in _CHOICES)
    return {r: nbytes(blank(weight, r)) for r in recipes if compressed.fits(weight, r, False)}


def plan(
    weights: Sequence[Weight],
    room: int,
    choices_of: Callable[[Weight], Mapping[Recipe, int]],
    measured: Mapping[str, Sequence[Sensitivity]],
    advance: Callable[[float], object],
) -> dict[str, Recipe]:
    """`room` is at least the sum of the weights' smallest sizes."""
    guesses = _guesses(weights)
    sizes = {weight.name: choices_of(weight) for weight in weights}
    costs, ratios = {}, []
    for weight in weights:
        name = weight.name
        relative, found = _errors(weight, list(sizes[name]), measured.get(name, ()))
        costs[name] = found or {recipe: guesses[name] * e for recipe, e in relative.items()}
        if found and (guess := guesses[name] * max(relative.values())):
            ratios.append(max(found.values()) / guess)
        advance(1 / len(weights))
    for name in costs.keys() - measured.keys():  # which the text never reached
        costs[name] = {
            r: cost * statistics.median(ratios or [1]) for r, cost in costs[name].items()
        }
    return _fill(sizes, costs, room)


def _guesses(weights: Sequence[Weight]) -> dict[str, float]:
    """A matrix's harm grows only as the root of its size, so small ones are cheaper to spare."""
    roots = {w.name: math.sqrt(math.prod(w.shape)) for w in weights if not w.is_vocabulary}
    guesses, total = {}, sum(roots.values())
    for name, root in roots.items():
        last = name.removesuffix(".weight").rpartition(".")[2]
        guesses[name] = _ROLES.get(last, 1.0) * root / total
    ends = [weight.name for weight in weights if weight.is_vocabulary]
    heads = [name for name in ends if _selection.is_head(name.removesuffix(".weight"))] or ends
    return guesses | {name: _HEAD if name in heads else _TABLE for name in ends}


def _errors(
    weight: Weight, recipes: Sequence[Recipe], uses: Sequence[Sensitivity]
) -> tuple[dict[Recipe, float], dict[Recipe, float]]:
    """In each recipe, the relative squared error and, if there are `uses`, the KL."""
    if recipes[0].rate:
        return _errors_of_trellises(weight, recipes, uses)
    values = weight.read().reshape(-1, weight.shape[-1])
    count = min(len(values), math.ceil(_SAMPLED_VALUES / weight.shape[-1]))
    factors = [np.resize(use.rows, len(values)).astype(np.float64) for use in uses]
    # Rows are drawn by how much they matter, and then each stands for an equal share of that.
    shares = sum((f / f.sum() for f in factors), np.full(len(values), 1 / len(values)))
    marks = (np.arange(count) + 0.5) * shares.sum() / count
    rows = np.searchsorted(shares.cumsum(), marks)
    stands_for, sample = shares.sum() / count / shares[rows], values[rows]
    exact = sample.astype(np.float64)
    weight.require_finite(sample)
    relative = {}
    costs: dict[Recipe, float] = {}
    for recipe in recipes:
        options, is_fitted = recipe.options(weight.shape[-1]), recipe.is_fitted
        if uses and is_fitted:
            options["importance"] = max(uses, key=lambda use: use.rows.sum()).fitted
        q = codec.quantize(sample, recipe.format, **options)
        squares = np.square(codec.dequantize(q, dtype=FLOAT32) - exact)
        relative[recipe] = float(squares.sum() / (np.square(exact).sum() or 1))
        for use, factor in zip(uses, factors, strict=True):
            cost = (factor[rows] * stands_for) @ squares @ (use.fitted if is_fitted else use.cols)
            costs[recipe] = costs.get(recipe, 0.0) + float(cost)
    return relative, costs


def _errors_of_trellises(
    weight: Weight, recipes: Sequence[Recipe], uses: Sequence[Sensitivity]
) -> tuple[dict[Recipe, float], dict[Recipe, float]]:
    """They need no search, as the error of a rotated weight is that of any Gaussian."""
    values, cost = weight.read(), 0.0
    weight.require_finite(values)
    if uses:
        spec = recipes[0].layout(weight.shape, weight.dtype).spec
        of_rows = searches.harm_of(uses).rows
        of_cols = np.sum([use.fitted * use.rows.sum() for use in uses], 0)
        for matrix in values.reshape(-1, *weight.shape[-2:]):
            rows, cols = trellis.sizes_of(spec, matrix, of_rows, of_cols)
            cost += sum(float((use.rows @ rows) * (use.fitted @ cols)) for use in uses)
    is_empty = not values.any()
    relative = {
        recipe: 0.0 if is_empty else trellis.expected_error(recipe.rate) for recipe in recipes
    }
    return relative, {recipe: cost * error for recipe, error in relative.items() if uses}


def _fill(
    sizes: Mapping[str, Mapping[Recipe, int]],
    costs: Mapping[str, Mapping[Recipe, float]],
    room: int,
) -> dict[str, Recipe]:
    """From the smallest of each, always the step that gains most for its bytes and still fits."""
    chosen = {name: min(each, key=each.__getitem__) for name, each in sizes.items()}
    room -= sum(sizes[name][recipe] for name, recipe in chosen.items())
    steps: list[tuple[float, str, int, int]] = []

    def offer(name: str) -> None:
        now, found = chosen[name], []
        for index, (recipe, size) in enumerate(sizes[name].items()):
            more, gain = size - sizes[name][now], costs[name][now] - costs[name][recipe]
            if gain > 0 and more <= room:
                found.append((-gain / max(more, 1), name, index, more))
        if found:
            heapq.heappush(steps, min(found))

    for name in sizes:
        offer(name)
    while steps:
        _, name, index, more = heapq.heappop(steps)
        if more <= room:
            chosen[name], room = list(sizes[name])[index], room - more
        offer(name)
    return chosen
