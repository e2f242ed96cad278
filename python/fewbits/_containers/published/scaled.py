"""Weights whose codes lie as fewbits holds them, with a row-major array of scales beside them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fewbits._containers.published.recipe import (
    FLOAT_TYPES,
    Field,
    Gather,
    Layer,
    Part,
    Recipe,
    unserved,
)
from fewbits._dtypes import Shape
from fewbits._errors import FormatError
from fewbits._formats.catalog import CATALOG
from fewbits._formats.format import NUMBERS, ROW, Format

Block = tuple[int, int]  # the rows and columns that share a scale; 0 for all

TENSOR, CHANNEL = (0, 0), (1, 0)
E8M0 = ("U8", "F8_E8M0")
_ELEMENTS = {"U8": 2, "I8": 2, "U32": 8}  # of 4 bits, in one of a packed tensor's


def block(value: object) -> Block:
    """As a config states it."""
    match value:
        case [int(rows), int(cols)] if 0 < rows <= 2**20 and 0 < cols <= 2**31:
            return rows, cols
    raise FormatError(f"the config's block must be two positive integers, not {value!r:.40}")


def scales(
    layer: Layer, ending: str, format: Format, shape: Shape, blocks: Sequence[Block]
) -> tuple[Format, Part]:
    """By the first of the blocks that fits them. Those at the edges may be short, if need be."""
    found = layer.shape(ending)
    for height, width in sorted(blocks, key=lambda block: shape[-1] % (block[1] or 1) > 0):
        bands = -(-shape[-2] // height) if height else 1
        needed = (*shape[:-2], bands, -(-shape[-1] // width) if width else 1)
        if [n for n in needed if n > 1] != [n for n in found if n > 1]:
            continue
        format = format.variant(block_rows=height or 1, blocksize=width or ROW)
        if height:
            return format, layer.part(ending)
        return format, for_each_row(layer, ending, shape, 8 * NUMBERS[format.scales].itemsize)
    said = {TENSOR: "one scale", CHANNEL: "a scale for each row"}
    raise layer.disagreement(
        ending,
        f"shape {found} for a weight of {shape}",
        (said.get(block, f"blocks of {block[0]} x {block[1]}") for block in blocks),
    )


def for_each_row(layer: Layer, ending: str, shape: Shape, bits: int) -> Part:
    """A matrix's one number, repeated so that rows of different matrices can be joined."""
    count, matrices = math.prod(layer.shape(ending)), math.prod(shape[:-2])
    if count != matrices:
        raise FormatError(f"{layer.key(ending)!r} has {count} values but must have {matrices}")
    return layer.part(ending, Gather((matrices, shape[-2]), bits, (Field(bits, (bits, 0)),)))


def fp8(layer: Layer, codes: str, ending: str, blocks: Sequence[Block]) -> Recipe:
    if (dtype := layer.dtype(codes)).startswith("F8") and dtype != "F8_E4M3":
        raise unserved(f"weights of {dtype}, as {layer.key(codes)!r} is, only of F8_E4M3")
    shape = layer.shape(codes, "F8_E4M3", ranks=(2, 3))
    number = FLOAT_TYPES.get(layer.dtype(ending, *FLOAT_TYPES, *E8M0), "e8m0")
    format, part = scales(layer, ending, CATALOG["fp8"].variant(scales=number), shape, blocks)
    if format.variant(name="mxfp8") == CATALOG["mxfp8"]:
        format = CATALOG["mxfp8"]
    return layer.recipe(format, shape, {"codes": layer.part(codes), "scales": part})


def _nibbles(layer: Layer, codes: str) -> Shape:
    *rows, width = layer.shape(codes, *_ELEMENTS, ranks=(2, 3))
    return *rows, width * _ELEMENTS[layer.dtype(codes)]


def mxfp4(layer: Layer, codes: str, ending: str) -> Recipe:
    shape = _nibbles(layer, codes)
    layer.dtype(ending, *E8M0)
    format, part = scales(layer, ending, CATALOG["mxfp4"], shape, [(1, 32)])
    return layer.recipe(format, shape, {"codes": layer.part(codes), "scales": part})


def nvfp4(
    layer: Layer,
    codes: str,
    ending: str,
    outer: str = "",
    divides: bool = False,
    sizes: Sequence[int] = (16,),
) -> Recipe:
    """`outer` is the key of the tensor's own scale, if it has one."""
    shape = _nibbles(layer, codes)
    layer.dtype(ending, "F8_E4M3", "U8")
    base = CATALOG["nvfp4"].variant(nested="float32" if outer else None, nested_divides=divides)
    format, part = scales(layer, ending, base, shape, [(1, size) for size in sizes])
    parts = {"codes": layer.part(codes), "scales": part}
    if outer:
        layer.dtype(outer, "F32")
        parts["nested_scales"] = for_each_row(layer, outer, shape, 32)
    return layer.recipe(format, shape, parts)
