"""GGUF's blocks, each of which holds its own scales. They are split into parts for wide loads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fewbits._containers.published.recipe import Field, Gather, Layer, Part, Recipe, Settings
from fewbits._formats.catalog import CATALOG


class BlockType(NamedTuple):
    id: int
    weights: int
    nbytes: int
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


def _bytes(byte: int, count: int, bits: int = 8, skipped: int = 0) -> Gather:
    return Gather((count,), 8, (Field(bits, (8,), 8 * byte + skipped),))


def _six_bits(byte: int, low_step: int) -> Gather:
    """Q4_K's scales or mins. The first four fill the low bits of four bytes. The other four have
    their high bits above those, and their low bits in a nibble `low_step` bits further on."""
    low, high = Field(4, (low_step, 8), 8 * byte), Field(2, (2, 8), 8 * byte + 4, 4)
    return Gather((2, 4), 8, (low, high))


def _nibbles(byte: int) -> Gather:
    return _planes(32, 4, _plane(byte, 4, 16))


def _five_bits(byte: int, addend: int = 0) -> Gather:
    return _planes(32, 8, _plane(byte + 4, 4, 16), _plane(byte, 1, 1, 4), addend=addend)


_K_SCALES = {
    "scales": _six_bits(4, 64),
    "mins": _six_bits(8, 36),
    "nested_scales": _half(0),
    "nested_mins": _half(2, negated=True),
}
_Q2_K = {
    "codes": _planes(256, 4, _plane(16, 2, 32)),
    "scales": _bytes(0, 16, 4),
    "mins": _bytes(0, 16, 4, skipped=4),
    "nested_scales": _half(80),
    "nested_mins": _half(82, negated=True),
}
_Q3_K = {
    "codes": _planes(256, 4, _plane(32, 2, 32), _plane(0, 1, 32, 2)),
    "scales": _planes(16, 8, _plane(96, 4, 8), _plane(104, 2, 4, 4), addend=-32),
    "nested_scales": _half(108),
}
_Q4_K = {"codes": _planes(256, 4, _plane(16, 4, 32)), **_K_SCALES}
_Q5_K = {"codes": _planes(256, 8, _plane(48, 4, 32), _plane(16, 1, 32, 4)), **_K_SCALES}
_Q6_K = {
    "codes": _planes(256, 8, _plane(0, 4, 64), _plane(128, 2, 32, 4), addend=-32),
    "scales": _bytes(192, 16),
    "nested_scales": _half(208),
}
_IQ4_XS = {
    "codes": _planes(256, 4, _plane(8, 4, 16)),
    "scales": _planes(8, 8, _plane(4, 4, 1), _plane(2, 2, 1, 4), addend=-32),
    "nested_scales": _half(0),
}

TYPES = {
    "Q4_0": BlockType(2, 32, 18, {"codes": _nibbles(2), "scales": _half(0)}),
    "Q4_1": BlockType(3, 32, 20, {"codes": _nibbles(4), "scales": _half(0), "mins": _half(2)}),
    "Q5_0": BlockType(6, 32, 22, {"codes": _five_bits(2, -16), "scales": _half(0)}),
    "Q5_1": BlockType(7, 32, 24, {"codes": _five_bits(4), "scales": _half(0), "mins": _half(2)}),
    "Q8_0": BlockType(8, 32, 34, {"codes": _bytes(2, 32), "scales": _half(0)}),
    "Q2_K": BlockType(10, 256, 84, _Q2_K),
    "Q3_K": BlockType(11, 256, 110, _Q3_K),
    "Q4_K": BlockType(12, 256, 144, _Q4_K),
    "Q5_K": BlockType(13, 256, 176, _Q5_K),
    "Q6_K": BlockType(14, 256, 210, _Q6_K),
    "IQ4_NL": BlockType(20, 32, 18, {"codes": _nibbles(2), "scales": _half(0)}),
    "IQ4_XS": BlockType(23, 256, 136, _IQ4_XS),
    "MXFP4": BlockType(39, 32, 17, {"codes": _nibbles(1), "scales": _bytes(0, 1)}),
}


def check(settings: Settings) -> None:
    """Each tensor names its own type, which is checked as the file's header is read."""


def weights(entries: Mapping[str, Any]) -> dict[str, str]:
    return {key: key for key, entry in entries.items() if entry.dtype in TYPES}


def recipe(layer: Layer, settings: Settings) -> Recipe:
    name, shape = layer.dtype(""), layer.shape("")
    kind = TYPES[name]

    def of_all_blocks(one: Gather) -> Part:
        fields = tuple(f._replace(strides=(8 * kind.nbytes, *f.strides)) for f in one.fields)
        blocks = math.prod(shape) // kind.weights
        return layer.part("", one._replace(shape=(blocks, *one.shape), fields=fields))

    parts = {part: of_all_blocks(one) for part, one in kind.parts.items()}
    return layer.recipe(CATALOG["gguf_mxfp4" if name == "MXFP4" else name.lower()], shape, parts)
