"""What `fewbits quantize` does for the formats that it writes as compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fewbits import _selection
from fewbits._arrays import Array, HostArray
from fewbits._containers.published import compressed_tensors_writer as container
from fewbits._convert.weights import Weight
from fewbits._dtypes import FLOAT32
from fewbits._formats import layout as layouts
from fewbits._formats.layout import Layout
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor

FORMATS = container.FORMATS
RAGGED = "with rows that are not whole blocks"

# vLLM runs each of these sets as one weight, which in NVFP4 has one outer scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def has_matrices(weight: Weight) -> bool:
    """Whether it is stored as linear layers, which is all that compressed-tensors has."""
    return bool(weight.members) or (len(weight.shape) == 2 and not weight.is_flipped)


def _layout(weight: Weight, recipe: _selection.Recipe) -> Layout:
    """Of one matrix. The dtype is not the weight's."""
    options = recipe.blocksize, recipe.nested, recipe.symmetric
    return layouts.choose(recipe.format, weight.shape[-2:], FLOAT32, *options)


def fits(weight: Weight, recipe: _selection.Recipe, whole_blocks: bool) -> bool:
    if recipe.format not in FORMATS:
        return True
    if weight.shape[-1] % 2 and recipe.bits == 4:
        return False
    return not whole_blocks or container.holds(_layout(weight, recipe))


def settings(
    weights: Sequence[Weight], floats: Collection[str], recipe: _selection.Recipe
) -> dict[str, Any]:
    """Each layer in floats is named by a short ending, as loaders may rename a name's start."""
    layers = {
        key.removesuffix(".weight"): _layout(weight, recipe)
        for weight in weights
        for key in weight.keys
    }
    taken = {ending for layer in layers for ending in _endings(layer)}
    keeps_experts = not any(".experts." in layer for layer in layers)
    ignore = {"lm_head"} - taken  # which may be tied, and so absent
    for layer in floats:
        if ".experts." in layer and keeps_experts:
            ignore.add(r"re:.*\.experts\..*")
            continue
        ending = next((ending for ending in _endings(layer) if ending not in taken), layer)
        ignore.add(layer if ending == layer else rf"re:(.*\.)?{re.escape(ending)}$")
    return container.settings(layers, sorted(ignore))


def _endings(layer: str) -> list[str]:
    """Shortest first."""
    steps = layer.split(".")
    return [".".join(steps[start:]) for start in reversed(range(len(steps)))]


def nvfp4(
    weight: Weight, values: Array, options: dict[str, Any], chosen: Mapping[str, Weight]
) -> QuantizedTensor:
    parent, _, last = weight.name.removesuffix(".weight").rpartition(".")
    names = next((names for names in _FUSED if last in names), ())
    fused = [chosen[key] for other in names if (key := f"{parent}.{other}.weight") in chosen]
    if len(fused) < 2:
        return codec.quantize(values, "nvfp4", **options)
    # The outer scale follows from the largest value, so one more row brings in the others'.
    longer = values[[*range(len(values)), 0]]
    longer[-1] = max(float(np.nan_to_num(np.abs(each.fetch()).max(), posinf=0)) for each in fused)
    return codec.quantize(longer, "nvfp4", **options)[:-1]


def tensors(weight: Weight, q: QuantizedTensor) -> dict[str, HostArray]:
    matrices = {} if weight.members else {weight.name: q}
    for expert, names in enumerate(weight.members):
        rows = q.shape[1] // len(names)
        matrices |= {name: q[expert][i * rows : (i + 1) * rows] for i, name in enumerate(names)}
    return {
        key: array
        for name, matrix in matrices.items()
        for key, array in container.encode(name, matrix._layout, matrix._parts).items()
    }
