"""GGUF's blocks, each of which holds its own scales. They are split into parts for wide loads.

A tensor's dtype is the name of its type. Where a parameter is not just blocks of one type, the
reader makes its parts on the host, and its bytes are those, end to end. Its dtype then lists the
types that it is made of, as "Q4_K+Q6_K", and ends in "/128" if its blocks were cut to that width.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers.published.gguf_expansion import EXPANSIONS, Expansion
from fewbits._containers.published.recipe import Field, Gather, Layer, Part, Recipe, Settings
from fewbits._dtypes import FLOAT32, Shape
from fewbits._formats.catalog import CATALOG
from fewbits._formats.format import GRID_BLOCK, GRIDS, PLANES, Format
from fewbits._formats.layout import Layout
from fewbits._formats.widening import wide_format


class BlockType(NamedTuple):
    id: int
    weights: int
    nbytes: int
    format: Format
    parts: dict[str, Gather]  # of one block


def _plane(byte: int, bits: int, run: int, shift: int = 0) -> tuple[int, int, int, int]:
    """From `byte` on, `run` bytes give their lowest fields, then their next ones, and so on."""
    return byte, bits, run, shift


def _planes(count: int, bits: int, *planes: tuple[int, int, int, int], addend: int = 0) -> Gather:
    """An axis starts wherever a plane moves on to its next field or its next run of bytes."""

    def offset(index: int, width: int, run: int) -> int:
        runs, within = divmod(index, 8 * run // width)
        return 8 * (run * runs + within % run) + width * (within // run)

    turns = {n for _, width, run, _ in planes if run > 1 for n in (run, 8 * run // width)}
    steps = sorted({1} | {n for n in turns if n < count}, reverse=True)
    shape = tuple(outer // inner for outer, inner in zip([count, *steps], steps, strict=False))
    fields = tuple(
        Field(width, tuple(offset(step, width, run) for step in steps), 8 * byte, shift)
        for byte, width, run, shift in planes
    )
    return Gather(shape, bits, fields, addend)


def _half(byte: int, negated: bool = False) -> Gather:
    return Gather((), 16, (Field(16, (), 8 * byte),), negated << 15)


def _bytes(byte: int, count: int) -> Gather:
    return Gather((count,), 8, (Field(8, (8,), 8 * byte),))


def _six_bits(byte: int, low_step: int) -> Gather:
    """Q4_K's scales or mins. The first four fill the low bits of four bytes. The other four have
    their high bits above those, and their low bits in a nibble `low_step` bits further on."""
    low, high = Field(4, (low_step, 8), 8 * byte), Field(2, (2, 8), 8 * byte + 4, 4)
    return Gather((2, 4), 8, (low, high))


def _nibbles(byte: int) -> Gather:
    return _planes(32, 4, _plane(byte, 4, 16))


def _codes(count: int, *planes: tuple[int, int, int, int]) -> dict[str, Gather]:
    """Each of the file's planes becomes one of the weight's."""
    return {PLANES[i]: _planes(count, plane[1], plane) for i, plane in enumerate(planes)}


def _five_bits(byte: int) -> dict[str, Gather]:
    return _codes(32, _plane(byte + 4, 4, 16), _plane(byte, 1, 1))


_K_SCALES = {
    "scales": _six_bits(4, 64),
    "mins": _six_bits(8, 36),
    "nested_scales": _half(0),
    "nested_mins": _half(2, negated=True),
}
_Q2_K = {
    **_codes(256, _plane(16, 2, 32)),
    "scales": Gather((16,), 4, (Field(4, (8,)),)),
    "mins": Gather((16,), 4, (Field(4, (8,), 4),)),
    "nested_scales": _half(80),
    "nested_mins": _half(82, negated=True),
}
_Q3_K = {
    **_codes(256, _plane(32, 2, 32), _plane(0, 1, 32)),
    "scales": _planes(16, 8, _plane(96, 4, 8), _plane(104, 2, 4, 4), addend=-32),
    "nested_scales": _half(108),
}
_Q4_K = _codes(256, _plane(16, 4, 32)) | _K_SCALES
_Q5_K = _codes(256, _plane(48, 4, 32), _plane(16, 1, 32)) | _K_SCALES
_Q6_K = {
    **_codes(256, _plane(0, 4, 64), _plane(128, 2, 32)),
    "scales": _bytes(192, 16),
    "nested_scales": _half(208),
}
_IQ4_XS = {
    "codes": _planes(256, 4, _plane(8, 4, 16)),
    "scales": _planes(8, 8, _plane(4, 4, 1), _plane(2, 2, 1, 4), addend=-32),
    "nested_scales": _half(0),
}


def _simple(codes: Gather, **more: Gather) -> dict[str, Gather]:
    return {"codes": codes, "scales": _half(0), **more}


def _grid(id: int, name: str) -> BlockType:
    """IQ1_M opens with no float16: the top nibbles of its last four words make one."""
    nbytes = GRIDS[name].nbytes
    if name == "iq1_m":
        parts = _simple(_bytes(0, nbytes), scales=Gather((4,), 4, (Field(4, (16,), 8 * 48 + 12),)))
        return BlockType(id, GRID_BLOCK, nbytes, CATALOG[name], parts)
    return BlockType(id, GRID_BLOCK, nbytes + 2, CATALOG[name], _simple(_bytes(2, nbytes)))


BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, 18, CATALOG["q4_0"], _simple(_nibbles(2))),
    "Q4_1": BlockType(3, 32, 20, CATALOG["q4_1"], _simple(_nibbles(4), mins=_half(2))),
    "Q5_0": BlockType(6, 32, 22, CATALOG["q5_0"], _simple(**_five_bits(2))),
    "Q5_1": BlockType(7, 32, 24, CATALOG["q5_1"], _simple(**_five_bits(4), mins=_half(2))),
    "Q8_0": BlockType(8, 32, 34, CATALOG["q8_0"], _simple(_bytes(2, 32))),
    "Q2_K": BlockType(10, 256, 84, CATALOG["q2_k"], _Q2_K),
    "Q3_K": BlockType(11, 256, 110, CATALOG["q3_k"], _Q3_K),
    "Q4_K": BlockType(12, 256, 144, CATALOG["q4_k"], _Q4_K),
    "Q5_K": BlockType(13, 256, 176, CATALOG["q5_k"], _Q5_K),
    "Q6_K": BlockType(14, 256, 210, CATALOG["q6_k"], _Q6_K),
    "IQ4_NL": BlockType(20, 32, 18, CATALOG["iq4_nl"], _simple(_nibbles(2))),
    "IQ4_XS": BlockType(23, 256, 136, CATALOG["iq4_xs"], _IQ4_XS),
    "MXFP4": BlockType(
        39, 32, 17, CATALOG["gguf_mxfp4"], _simple(_nibbles(1), scales=_bytes(0, 1))
    ),
    "TQ2_0": BlockType(
        35, 256, 66, CATALOG["tq2_0"], _simple(**_codes(256, _plane(0, 2, 32)), scales=_half(64))
    ),
    "Q1_0": BlockType(41, 128, 18, CATALOG["q1_0"], _simple(_bytes(2, 16))),
    "Q2_0": BlockType(42, 64, 18, CATALOG["q2_0"], _simple(_bytes(2, 16))),
    "IQ2_XXS": _grid(16, "iq2_xxs"),
    "IQ2_XS": _grid(17, "iq2_xs"),
    "IQ3_XXS": _grid(18, "iq3_xxs"),
    "IQ1_S": _grid(19, "iq1_s"),
    "IQ3_S": _grid(21, "iq3_s"),
    "IQ2_S": _grid(22, "iq2_s"),
    "IQ1_M": _grid(29, "iq1_m"),
}
TYPES: dict[str, BlockType | Expansion] = {**BLOCK_TYPES, **EXPANSIONS}


def format_of(dtype: str) -> Format:
    """Several types have bytes for codes, which hold the levels of any. Narrow codes are widened
    too if a cut would fall inside a grid's block, or a byte of any part."""
    names, _, width = dtype.partition("/")
    formats = [TYPES[name].format for name in names.split("+")]
    if len(formats) > 1 or int(width or 0) % (32 if formats[0].width else GRID_BLOCK):
        formats = [*map(wide_format, formats)]
    format, *others = formats
    block = math.gcd(int(width or 0), *(each.blocksize for each in formats))
    run = math.gcd(int(width or 0), *(each.span for each in formats))
    if others:
        mins = any(each.mins for each in formats)
        format = Format("int8", "int8", "int8", block, nested="float32", mins=mins)
    if others or width:
        return format.variant(blocksize=block, nested_blocksize=run // block * bool(format.nested))
    return format


def check(settings: Settings) -> None:
    """Each tensor names its own type, which is checked as the file's header is read."""


def weights(entries: Mapping[str, Any]) -> dict[str, str]:
    return {key: key for key, entry in entries.items() if _is_packed(entry.dtype)}


def _is_packed(dtype: str) -> bool:
    return dtype.replace("/", "+").partition("+")[0] in TYPES


def parts_of(kind: BlockType, shape: Shape, key: str) -> dict[str, Part]:
    def of_all_blocks(one: Gather) -> Part:
        fields = tuple(f._replace(strides=(8 * kind.nbytes, *f.strides)) for f in one.fields)
        blocks = math.prod(shape) // kind.weights
        return Part(key, (one._replace(shape=(blocks, *one.shape), fields=fields),))

    return {part: of_all_blocks(one) for part, one in kind.parts.items()}


def recipe(layer: Layer, settings: Settings) -> Recipe:
    dtype, shape = layer.dtype(""), layer.shape("")
    format, start, parts = format_of(dtype), 0, {}
    if dtype in BLOCK_TYPES:
        return layer.recipe(format, shape, parts_of(BLOCK_TYPES[dtype], shape, layer.key("")))
    for part, (part_shape, number) in Layout(format, shape, FLOAT32).parts().items():
        nbytes = math.prod(part_shape) * number.itemsize
        parts[part], start = layer.part("", _bytes(start, nbytes)), start + nbytes
    return layer.recipe(format, shape, parts)


def packed(kind: BlockType, parts: Mapping[str, HostArray]) -> HostArray:
    """The blocks that have these parts, a row of bytes for each: the gathers, run backwards."""
    count = parts["codes"].size * 8 // kind.parts["codes"].bits // kind.weights
    blocks = np.zeros((kind.nbytes, count), np.uint8)  # so that each step is a long run of bytes
    for part, gather in kind.parts.items():
        data = np.ascontiguousarray(parts[part]).reshape(count, -1)
        if gather.bits == 16:
            halves = data.view("<u2") - np.uint16(gather.addend)
            byte = gather.fields[0].start // 8
            blocks[byte : byte + 2] = halves.view(np.uint8).T
            continue
        values = np.ascontiguousarray(data.view(np.uint8).T)
        shifts = np.arange(0, 8, gather.bits, dtype=np.uint8)  # each field masks its own bits
        values = (values[:, None] >> shifts[:, None]).reshape(-1, count)
        values = values - np.uint8(gather.addend % 256)
        for field in gather.fields:
            starts = field.start + np.tensordot(field.strides, np.indices(gather.shape), 1)
            for start, value in zip(starts.reshape(-1).tolist(), values, strict=True):
                blocks[start // 8] |= (value >> field.shift & 2**field.bits - 1) << start % 8
    return np.ascontiguousarray(blocks.T)
