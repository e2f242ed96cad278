"""gpt-oss's MXFP4. Only experts are quantized, and they are stored (experts, outputs, inputs)."""

from __future__ import annotations

import re
from collections.abc import Collection

from fewbits._containers.published import scaled
from fewbits._containers.published.recipe import Layer, Recipe, Settings
from fewbits._containers.published.settings import require_known
from fewbits._formats.catalog import CATALOG

_KEY = re.compile(r"(.*_proj)_(?:blocks|scales)")


def check(settings: Settings) -> None:
    require_known("MXFP4", settings, ())


def weights(keys: Collection[str]) -> dict[str, str]:
    return {match[1]: match[1] for match in map(_KEY.fullmatch, keys) if match}


def recipe(layer: Layer, settings: Settings) -> Recipe:
    *rows, blocks = layer.shape("_scales", *scaled.E8M0, ranks=(3,))
    layer.require("_blocks", (*rows, blocks, 16), "U8")
    parts = {"codes": layer.part("_blocks"), "scales": layer.part("_scales")}
    return layer.recipe(CATALOG["mxfp4"], (*rows, 32 * blocks), parts)
