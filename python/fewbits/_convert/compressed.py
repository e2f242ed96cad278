"""What `fewbits quantize` does for the formats that it writes as compressed-tensors."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Mapping, Sequence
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
TOWERS = "towers for images and sound, which readers of compressed-tensors expect as floats"

# vLLM runs each of these sets as one weight, which in NVFP4 has one outer scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def holds(recipe: _selection.Recipe) -> bool:
    """FP8 in groups along a row has a name there, but no runtime."""
    return recipe.format in FORMATS and not (recipe.format == "fp8" and recipe.blocksize)


def has_matrices(weight: Weight) -> bool:
    """Whether it is stored as linear layers, which is all that compressed-tensors has."""
    return bool(weight.members) or (len(weight.shape) == 2 and not weight.is_flipped)


def layout(weight: Weight, recipe: _selection.Recipe) -> Layout:
    """Of one matrix. The dtype is not the weight's."""
    options = recipe.blocksize, recipe.nested, recipe.symmetric
    return layouts.choose(recipe.format, weight.shape[-2:], FLOAT32, *options)


def fits(weight: Weight, recipe: _selection.Recipe, whole_blocks: bool) -> bool:
    if recipe.format not in FORMATS:
        return True
    if weight.shape[-1] % 2 and recipe.bits == 4:
        return False
    return not whole_blocks or container.holds(layout(weight, recipe))


def settings(
    weights: Sequence[Weight],
    floats: Collection[str],
    recipe: _selection.Recipe,
    aliases: Callable[[str], Collection[str]],
) -> dict[str, Any]:
    """Layers are named by short endings, as loaders may rename a name's start.

    `aliases` gives a stored weight's layer under each of its names.
    """
    members: dict[container.Kind, list[str]] = collections.defaultdict(list)
    for weight in weights:
        for key in weight.keys:
            members[container.kind_of(layout(weight, recipe))] += aliases(key)
    endings = {
        kind: {e for name in names for e in _endings(name)} for kind, names in members.items()
    }
    taken = set().union(*endings.values())
    ignore = {"lm_head"} - taken  # which may be tied, and so absent
    if not any(".experts." in name for names in members.values() for name in names):
        experts = [layer for layer in floats if ".experts." in layer]
        ignore |= {r"re:.*\.experts\..*"} if experts else set()
        floats = set(floats) - set(experts)
    ignore |= {_pattern(layer, taken) for layer in floats}
    targets: dict[container.Kind, list[str]] = {}
    for kind in sorted(members, key=lambda kind: -len(members[kind])):
        others = {e for name in floats for e in _endings(name)}
        others = others.union(*(each for other, each in endings.items() if other != kind))
        # The commonest scheme is for every linear layer, and each other one names its own.
        targets[kind] = (
            sorted({_pattern(n, others) for n in members[kind]}) if targets else ["Linear"]
        )
    return container.settings(targets, sorted(ignore))


def _pattern(layer: str, taken: Collection[str]) -> str:
    ending = next((ending for ending in _endings(layer) if ending not in taken), layer)
    return layer if ending == layer else rf"re:(.*\.)?{re.escape(ending)}$"


def _endings(layer: str) -> list[str]:
    """Shortest first."""
    steps = layer.split(".")
    return [".".join(steps[start:]) for start in reversed(range(len(steps)))]


def fused_with(name: str) -> list[str]:
    """The names of the weights that vLLM would join this one with, and its own."""
    parent, _, last = name.removesuffix(".weight").rpartition(".")
    return [f"{parent}.{other}.weight" for names in _FUSED if last in names for other in names]


def nvfp4(
    weight: Weight, values: Array, options: dict[str, Any], chosen: Mapping[str, Weight]
) -> QuantizedTensor:
    fused = [chosen[name] for name in fused_with(weight.name) if name in chosen]
    if len(fused) < 2:
        return codec.quantize(values, "nvfp4", **options)
    # The outer scale follows from the largest value, so one more row brings in the others'.
    longer = values[[*range(len(values)), 0]]
    longer[-1] = max(float(np.nan_to_num(np.abs(each.fetch()).max(), posinf=0)) for each in fused)
    return codec.quantize(longer, "nvfp4", **options)[:-1]


def matrices(weight: Weight, q: QuantizedTensor) -> dict[str, QuantizedTensor]:
    """Under the names of the linear layers that the source stores it as."""
    found = {} if weight.members else {weight.name: q}
    for expert, names in enumerate(weight.members):
        rows = q.shape[1] // len(names)
        found |= {name: q[expert][i * rows : (i + 1) * rows] for i, name in enumerate(names)}
    return found


def tensors(weight: Weight, q: QuantizedTensor) -> dict[str, HostArray]:
    return {
        key: array
        for name, matrix in matrices(weight, q).items()
        for key, array in container.encode(name, matrix._layout, matrix._parts).items()
    }
