"""EXL3, of exllamav3: trellis codes in tiles of 16 x 16, with both sides padded to 128."""

from __future__ import annotations

from collections.abc import Collection

from fewbits._containers.published.recipe import (
    Field,
    Gather,
    Layer,
    Part,
    Recipe,
    Settings,
    layers_with,
    unserved,
)
from fewbits._containers.published.settings import require_known
from fewbits._dtypes import Shape
from fewbits._errors import FormatError
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.format import CODEBOOKS, TILE
from fewbits._formats.layout import Layout

METHOD = "exl3"
BLOCK = 128
MULTIPLIERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}  # each is stored under its codebook's name

# Each layer's own keys say all that decoding needs.
_KEYS = """
    version bits head_bits codebook out_scales calibration mtp_bits vision_bits tensor_storage
    original_quantization_config
"""
_FLOAT16_ONE = 0x3C00


def check(settings: Settings) -> None:
    require_known("EXL3", settings, _KEYS.split())
    if (codebook := settings.get("codebook")) and codebook not in CODEBOOKS:
        raise unserved(f"EXL3's codebook {codebook!r}")


def weights(keys: Collection[str]) -> dict[str, str]:
    return layers_with(keys, "trellis")


def recipe(layer: Layer, settings: Settings) -> Recipe:
    key = layer.key("trellis")
    if layer.has("signs") or len(layer.shape("trellis")) == 2:
        raise unserved(f"EXL3's quantized tables of embeddings, such as {key!r}")
    across, down, halfwords = layer.shape("trellis", "I16", ranks=(3,))
    rows, cols = TILE * down, TILE * across
    if rows % BLOCK or cols % BLOCK:
        raise FormatError(f"{key!r} has {rows} x {cols} weights, but both must be multiples of 128")
    format = TRELLIS.variant(codes=_codebook(layer), rate=halfwords / TILE)
    words, tile = format.tile_words, 32 * format.tile_words
    outputs_first = Gather((down, across, words), 32, (Field(32, (tile, down * tile, 32)),))
    parts = {
        "codes": layer.part("trellis", outputs_first),
        "scales": _scales(layer, "sv", rows),
        "input_scales": _scales(layer, "su", cols),
    }
    return layer.recipe(format, (rows, cols), parts)


def _codebook(layer: Layer) -> str:
    named = [name for name in MULTIPLIERS if layer.has(name)]
    if len(named) > 1:
        raise FormatError(f"{layer.key('mcg')!r} and {layer.key('mul1')!r} name two codebooks")
    for name in named:
        if layer.shape(name, "I32", "U32") not in ((), (1,)):
            raise FormatError(f"{layer.key(name)!r} must be one integer")
        if (found := layer.read(name).item() % 2**32) != MULTIPLIERS[name]:
            raise unserved(f"EXL3's {name} with the multiplier {found:#x}, in {layer.key(name)!r}")
    return named[0] if named else "3inst"


def _scales(layer: Layer, side: str, count: int) -> Part:
    """Old files have only a sign for each."""
    if layer.has(f"{side}h") or not layer.has(side):
        layer.require(f"{side}h", (count,), "F16")
        return layer.part(f"{side}h")
    layer.require(side, (count // 16,), "I16")
    return layer.part(side, Gather((count,), 16, (Field(1, (1,), shift=15),), _FLOAT16_ONE))


def is_padding_of(stored: Shape, shape: Shape) -> bool:
    return len(stored) == len(shape) and all(
        size in (own, own + -own % BLOCK) for size, own in zip(stored, shape, strict=True)
    )


def unpadded(padded: Recipe, shape: Shape) -> Recipe:
    """A checkpoint does not say where its padding starts. Only the scales lose theirs."""
    parts = dict(padded.parts)
    for name, count in zip(("scales", "input_scales"), shape, strict=True):
        source, steps = parts[name]
        parts[name] = Part(source, (*steps, Gather((count,), 16, (Field(16, (16,)),))))
    return Recipe(Layout(padded.layout.spec, shape, padded.layout.dtype), parts, padded.keys)
