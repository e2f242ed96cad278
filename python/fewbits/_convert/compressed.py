"""What `fewbits quantize` does for the formats that it writes as compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fewbits import _selection
from fewbits._arrays import HostArray
from fewbits._containers.published import compressed_tensors_writer as container
from fewbits._dtypes import FLOAT32
from fewbits._files.reader import Checkpoint, Entry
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


def layout_of(entry: Entry, recipe: _selection.Recipe) -> Layout | None:
    """None unless compressed-tensors can hold the weight. The dtype is not the weight's."""
    if entry.shape[-1] % 2 and recipe.format != "fp8":
        return None
    options = recipe.blocksize, recipe.nested, recipe.symmetric
    layout = layouts.choose(recipe.format, entry.shape, FLOAT32, *options)
    return layout if container.holds(layout) else None


def settings(
    entries: Mapping[str, Entry], chosen: Collection[str], recipe: _selection.Recipe
) -> dict[str, Any]:
    """Each layer in floats is named by a short ending, as loaders may rename a name's start."""
    layers = {name.removesuffix(".weight"): layout_of(entries[name], recipe) for name in chosen}
    taken = {ending for layer in layers for ending in _endings(layer)}
    matrices = (
        n for n, entry in entries.items() if n.endswith(".weight") and len(entry.shape) == 2
    )
    keeps_experts = not any(".experts." in layer for layer in layers)
    ignore = {"lm_head"} - taken  # which may be tied, and so absent
    for layer in {name.removesuffix(".weight") for name in matrices} - set(layers):
        if ".experts." in layer and keeps_experts:
            ignore.add(r"re:.*\.experts\..*")
            continue
        ending = next((ending for ending in _endings(layer) if ending not in taken), layer)
        ignore.add(layer if ending == layer else rf"re:(.*\.)?{re.escape(ending)}$")
    return container.settings({k: v for k, v in layers.items() if v}, sorted(ignore))


def _endings(layer: str) -> list[str]:
    """Shortest first."""
    steps = layer.split(".")
    return [".".join(steps[start:]) for start in reversed(range(len(steps)))]


def quantize(
    name: str,
    values: HostArray,
    recipe: _selection.Recipe,
    source: Checkpoint,
    chosen: Collection[str],
) -> QuantizedTensor:
    options = recipe.options(values.shape[-1])
    parent, _, last = name.removesuffix(".weight").rpartition(".")
    fused = next((names for names in _FUSED if last in names), ())
    others = [
        key for other in fused if (key := f"{parent}.{other}.weight") != name and key in chosen
    ]
    if recipe.format != "nvfp4" or not others:
        return codec.quantize(values, recipe.format, **options)
    # The outer scale follows from the largest value, so one more row brings in the others'.
    largest = max(float(np.nan_to_num(np.abs(source[key]).max(), posinf=0)) for key in others)
    row = np.full((1, values.shape[1]), largest, values.dtype)
    return codec.quantize(np.concatenate([values, row]), recipe.format, **options)[:-1]


def tensors(name: str, q: QuantizedTensor) -> dict[str, HostArray]:
    return container.encode(name, q._layout, q._parts)
