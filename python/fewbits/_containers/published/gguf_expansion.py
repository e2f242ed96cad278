"""GGUF's types whose codes are not fields of bits. The host spells them out, and no value changes.

Each function takes blocks, a row of bytes for each, and gives the parts of a format.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers.published.gguf_grids import grid
from fewbits._formats.catalog import CATALOG
from fewbits._formats.format import Format

Parts = dict[str, HostArray]


class Expansion(NamedTuple):
    id: int
    weights: int
    nbytes: int
    format: Format
    expand: Callable[[HostArray], Parts]


def _words(blocks: HostArray, start: int, stop: int, dtype: str) -> HostArray:
    return np.ascontiguousarray(blocks[:, start:stop]).view(dtype)


def _fields(words: HostArray, bits: int, count: int) -> HostArray:
    """The lowest `count` fields of each word."""
    shifts = np.arange(0, bits * count, bits, dtype=words.dtype)
    fields: HostArray = (words[..., None] >> shifts & 2**bits - 1).reshape(len(words), -1)
    return fields


# A nibble's high bit is its sign. Where seven signs are stored, the eighth makes them even.
_SIGNS = np.array(
    [sum((byte >> n & 1) << 4 * n + 3 for n in range(8)) for byte in range(256)], "<u4"
)
_SEVEN_SIGNS = _SIGNS[[n | (n.bit_count() & 1) << 7 for n in range(128)]]


def _indices(low: HostArray, high: HostArray) -> HostArray:
    indices: HostArray = low | high.astype(np.uint16) << 8
    return indices


def _parts(rows: HostArray, signs: HostArray, scales: HostArray, halves: HostArray) -> Parts:
    """A stored scale n stands for 2n + 1. What that is divided by is in the format's levels."""
    return {
        "codes": (np.ascontiguousarray(rows).view("<u4") | signs).view(np.uint8),
        "scales": (2 * scales + 1).astype(np.int8),
        "nested_scales": halves.view("<f2"),
    }


def _iq2_xxs(blocks: HostArray) -> Parts:
    rows, rest = blocks[:, 2:].reshape(-1, 8, 8)[..., :4], _words(blocks, 2, 66, "<u4")[:, 1::2]
    codes, signs = grid("IQ2_XXS")[rows.reshape(-1, 32)], _SEVEN_SIGNS[_fields(rest, 7, 4)]
    return _parts(codes, signs, rest >> 28, _words(blocks, 0, 2, "<u2"))


def _iq2_xs(blocks: HostArray) -> Parts:
    words, scales = _words(blocks, 2, 66, "<u2"), _fields(blocks[:, 66:], 4, 2)
    codes = grid("IQ2_XS")[words & 511]
    return _parts(codes, _SEVEN_SIGNS[words >> 9], scales, _words(blocks, 0, 2, "<u2"))


def _iq2_s(blocks: HostArray) -> Parts:
    codes = grid("IQ2_S")[_indices(blocks[:, 2:34], _fields(blocks[:, 66:74], 2, 4))]
    scales = _fields(blocks[:, 74:], 4, 2)
    return _parts(codes, _SIGNS[blocks[:, 34:66]], scales, _words(blocks, 0, 2, "<u2"))


def _iq3_xxs(blocks: HostArray) -> Parts:
    codes, rest = grid("IQ3_XXS")[blocks[:, 2:66]], _words(blocks, 66, 98, "<u4")
    return _parts(codes, _SEVEN_SIGNS[_fields(rest, 7, 4)], rest >> 28, _words(blocks, 0, 2, "<u2"))


def _iq3_s(blocks: HostArray) -> Parts:
    codes = grid("IQ3_S")[_indices(blocks[:, 2:66], _fields(blocks[:, 66:74], 1, 8))]
    scales = _fields(blocks[:, 106:], 4, 2)
    return _parts(codes, _SIGNS[blocks[:, 74:106]], scales, _words(blocks, 0, 2, "<u2"))


def _iq1_s(blocks: HostArray) -> Parts:
    """In place of signs, a flag for eight values says which way they are shifted."""
    rest = _words(blocks, 34, 50, "<u2")
    codes = grid("IQ1_S")[_indices(blocks[:, 2:34], _fields(rest, 3, 4))]
    flags = _SIGNS[255 * (rest >> 15)].repeat(4, 1)
    return _parts(codes, flags, rest >> 12 & 7, _words(blocks, 0, 2, "<u2"))


def _iq1_m(blocks: HostArray) -> Parts:
    nibbles, rest = _fields(blocks[:, 32:48], 4, 2), _words(blocks, 48, 56, "<u2")
    codes = grid("IQ1_S")[_indices(blocks[:, :32], nibbles & 7)]
    halves = (rest >> 12 << np.arange(0, 16, 4)).sum(1, keepdims=True).astype("<u2")
    return _parts(codes, _SIGNS[255 * (nibbles >> 3)], _fields(rest, 3, 4), halves)


def _paired(nibbles: HostArray) -> HostArray:
    pairs: HostArray = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return pairs


def _tq1_0(blocks: HostArray) -> Parts:
    """A byte is a fraction, whose digits in base 3 are the codes."""
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    moved = np.concatenate([run * np.uint8(3**n) for run, count in runs for n in range(count)], 1)
    digits = (moved.astype(np.uint16) * 3 >> 8).astype(np.uint8)
    return {"codes": _paired(digits), "scales": _words(blocks, 52, 54, "<f2")}


def _nvfp4(blocks: HostArray) -> Parts:
    """Its scales have no sign, and E4M3's NaN stands for zero."""
    codes, scales = blocks[:, 4:].reshape(-1, 8), blocks[:, :4]
    nibbles = np.concatenate([codes & 15, codes >> 4], 1)
    return {"codes": _paired(nibbles), "scales": np.where(scales == 0x7F, 0, scales & 0x7F)}


def _gridded(
    name: str, block: int, levels: list[float], flagged: list[float] | None = None
) -> Format:
    halves = levels, flagged or [-level for level in levels]
    table = tuple(level for half in halves for level in (half + [0] * 8)[:8])
    return CATALOG["iq4_xs"].variant(
        name=name, levels=table, blocksize=block, nested_blocksize=256 // block
    )


_IQ2 = [value / 8 for value in (8, 25, 43)]
_IQ3_XXS = [value / 4 for value in (4, 12, 20, 28, 36, 44, 52, 62)]
_IQ1 = [[value + shift for value in (-1, 0, 1)] for shift in (1 / 8, -1 / 8)]
TERNARY = CATALOG["q4_0"].variant(name="tq1_0", levels=(-1, 0, 1, 2) * 4, blocksize=256)

EXPANSIONS = {
    "IQ2_XXS": Expansion(16, 256, 66, _gridded("iq2_xxs", 32, _IQ2), _iq2_xxs),
    "IQ2_XS": Expansion(17, 256, 74, _gridded("iq2_xs", 16, _IQ2), _iq2_xs),
    "IQ2_S": Expansion(22, 256, 82, _gridded("iq2_s", 16, _IQ2), _iq2_s),
    "IQ3_XXS": Expansion(18, 256, 98, _gridded("iq3_xxs", 32, _IQ3_XXS), _iq3_xxs),
    "IQ3_S": Expansion(21, 256, 110, _gridded("iq3_s", 32, [*range(1, 16, 2)]), _iq3_s),
    "IQ1_S": Expansion(19, 256, 50, _gridded("iq1_s", 32, *_IQ1), _iq1_s),
    "IQ1_M": Expansion(29, 256, 56, _gridded("iq1_m", 16, *_IQ1), _iq1_m),
    "TQ1_0": Expansion(34, 256, 54, TERNARY, _tq1_0),
    "NVFP4": Expansion(40, 64, 36, CATALOG["nvfp4"], _nvfp4),
    "F8_E4M3": Expansion(43, 1, 1, CATALOG["fp8"], lambda blocks: {"codes": blocks}),
}
# The part that takes the factor which a tensor named `.scale` may hold, one for each row.
FACTOR_PARTS = {"NVFP4": "nested_scales", "F8_E4M3": "scales"}
