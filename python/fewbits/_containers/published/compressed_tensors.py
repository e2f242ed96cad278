"""compressed-tensors, which llm-compressor writes: packed integers, W8A8, FP8, MXFP4 and NVFP4."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fewbits._containers.published import integers, scaled
from fewbits._containers.published.recipe import (
    FLOAT_TYPES,
    Field,
    Gather,
    Layer,
    Part,
    Recipe,
    Settings,
    layers_with,
    unserved,
)
from fewbits._containers.published.settings import is_set, require_known, word
from fewbits._dtypes import Shape
from fewbits._errors import FormatError

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense", None),
)
_TOOL = "compressed-tensors"
_OF_WEIGHTS = (
    "num_bits",
    "type",
    "symmetric",
    "strategy",
    "group_size",
    "block_structure",
    "actorder",
)
_CODES, _SCALES, _ZEROS = "weight_packed", "weight_scale", "weight_zero_point"


class _Scheme(NamedTuple):
    kind: str  # such as int4 or float8
    bits: int
    block: scaled.Block
    symmetric: bool


def _groups(settings: Settings) -> list[Settings]:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise FormatError("the config's config_groups must map names to schemes")
    return list(groups.values())


def _schemes(settings: Settings) -> list[_Scheme]:
    return [_scheme(group["weights"]) for group in _groups(settings) if group.get("weights")]


def _scheme(weights: object) -> _Scheme:
    if not isinstance(weights, dict) or type(bits := weights.get("num_bits", 8)) is not int:
        raise FormatError(f"the config's weights must have an integer num_bits: {weights!r:.80}")
    require_known(_TOOL, weights, _OF_WEIGHTS)
    kind, size = f"{word(weights.get('type', 'int'))}{bits}", weights.get("group_size")
    if kind not in ("float4", "float8", *(f"int{n}" for n in range(1, 9))):
        raise unserved(f"compressed-tensors' weights of {kind}")
    strategy = word(weights.get("strategy") or ("group" if size else "tensor"))
    if strategy == "block":
        block = scaled.block(weights.get("block_structure"))
    elif strategy in ("group", "tensor_group") and size != -1:
        block = scaled.block([1, size])
    elif strategy in ("tensor", "channel", "group"):
        block = scaled.TENSOR if strategy == "tensor" else scaled.CHANNEL
    else:
        raise unserved(f"compressed-tensors' strategy {strategy!r}")
    return _Scheme(kind, bits, block, bool(weights.get("symmetric", True)))


def check(settings: Settings) -> None:
    # With the format "dense" it only notes how many codes are zero.
    sparsity = settings.get("sparsity_config")
    if is_set(sparsity) and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        raise unserved("compressed-tensors with a sparsity_config whose format is not 'dense'")
    require_known(_TOOL, settings, ("config_groups", "format", "sparsity_config", "version"))
    for group in (settings, *_groups(settings)):
        if group.get("format") not in _FORMATS:
            raise unserved(f"compressed-tensors' format {group['format']!r}")
    for group in _groups(settings):
        require_known(_TOOL, group, ("weights", "format"))
    _schemes(settings)


def weights(keys: Collection[str]) -> dict[str, str]:
    return layers_with(keys, _CODES, _SCALES)


def recipe(layer: Layer, settings: Settings) -> Recipe:
    schemes = _schemes(settings)
    codes = _CODES if layer.has(_CODES) or not layer.has("weight") else "weight"
    dtype = layer.dtype(codes)
    if dtype in FLOAT_TYPES:
        raise unserved(
            f"compressed-tensors that are not compressed, as {layer.key(codes)!r} is not",
            "Save the model again with save_compressed=True",
        )
    kind = {"I32": "int", "I8": "int", "U8": "float4"}.get(dtype, "float8")
    fitting = [scheme for scheme in schemes if scheme.kind.startswith(kind)]
    if not fitting:
        raise layer.disagreement(codes, f"{kind} codes", (scheme.kind for scheme in schemes))
    if kind == "int":
        return (_packed if dtype == "I32" else _bytes)(layer, codes, fitting)
    if layer.has("weight_g_idx"):
        raise unserved(f"float weights with act-order, as in {layer.key('weight_g_idx')!r}")
    if layer.has(_ZEROS) and layer.read(_ZEROS).any():
        raise unserved(f"float weights with zero points, as in {layer.key(_ZEROS)!r}")
    if kind == "float8":
        return scaled.fp8(layer, codes, _SCALES, [scheme.block for scheme in fitting])
    size = 16 if layer.dtype(_SCALES) == "F8_E4M3" else 32
    if all(scheme.block != (1, size) for scheme in fitting):
        said = (f"groups of {scheme.block[1]}" for scheme in fitting)
        raise layer.disagreement(_SCALES, f"the scales of groups of {size}", said)
    if size == 32:
        return scaled.mxfp4(layer, codes, _SCALES)
    return scaled.nvfp4(layer, codes, _SCALES, "weight_global_scale", divides=True)


def _packed(layer: Layer, codes: str, schemes: list[_Scheme]) -> Recipe:
    rows, width = layer.shape(codes, ranks=(2,))
    layer.require("weight_shape", (2,), "I64", "I32")
    shape = tuple(layer.read("weight_shape").tolist())
    if shape[0] != rows or not 0 < shape[1] <= 32 * width:
        raise FormatError(f"{layer.key('weight_shape')!r} is {shape}, which its codes do not fit")
    cols = shape[1]
    fitting = [scheme for scheme in schemes if integers.words(cols, scheme.bits) == width]
    if not fitting:
        if any(-(-cols // (32 // scheme.bits)) == width for scheme in schemes):
            raise unserved(
                f"words padded to whole codes, as in {layer.key(codes)!r}",
                "Save the model again with compressed-tensors 0.20 or later",
            )
        found = f"{32 * width / cols:g} bits for each weight"
        raise layer.disagreement(codes, found, (f"{scheme.bits} bits" for scheme in schemes))
    bits = fitting[0].bits
    base = integers.signed(bits, 0, layer.number(_SCALES), cols)
    format, scales = scaled.scales(layer, _SCALES, base, shape, [s.block for s in fitting])
    order, parts = integers.act_order(layer, "weight_g_idx", cols, format.blocksize)
    parts |= integers.unpacked(layer.part(codes), shape, bits, format, order)
    parts |= {"scales": scales, **_zero_points(layer, shape, bits, fitting)}
    return layer.recipe(format, shape, parts)


def _bytes(layer: Layer, codes: str, schemes: list[_Scheme]) -> Recipe:
    rows, cols = shape = layer.shape(codes, ranks=(2,))
    base = integers.signed(8, 0, layer.number(_SCALES))
    format, scales = scaled.scales(layer, _SCALES, base, shape, [s.block for s in schemes])
    order, parts = integers.act_order(layer, "weight_g_idx", cols, format.blocksize)
    steps = () if order is None else (Gather(shape, 8, (Field(8, (8 * cols, 8)),), 0, order),)
    parts |= {"codes": layer.part(codes, *steps), "scales": scales}
    return layer.recipe(format, shape, parts | _zero_points(layer, (rows, cols), 8, schemes))


def _zero_points(layer: Layer, shape: Shape, bits: int, schemes: list[_Scheme]) -> dict[str, Part]:
    """Signed bytes shaped as the scales are, or streams of unsigned fields down each column."""
    if not layer.has(_ZEROS) and any(scheme.symmetric for scheme in schemes):
        return {}
    if layer.dtype(_ZEROS, "I8", "I32") == "I8":
        layer.require(_ZEROS, layer.shape(_SCALES))
        if not np.any(layer.read(_ZEROS)):
            return {}
        is_one = math.prod(layer.shape(_ZEROS)) == 1 and any(not s.block[0] for s in schemes)
        part = scaled.for_each_row(layer, _ZEROS, shape, 8) if is_one else layer.part(_ZEROS)
        return {"zero_points": part}
    rows, groups = layer.shape(_SCALES, ranks=(2,))
    height = integers.words(rows, bits)
    layer.require(_ZEROS, (height, groups))
    columns = Gather((groups, height), 32, (Field(32, (32, 32 * groups)),))
    fields = Gather((rows, groups), 8, (Field(bits, (bits, 32 * height)),), -(2 ** (bits - 1)))
    return {"zero_points": layer.part(_ZEROS, columns, fields)}
