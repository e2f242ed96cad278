"""GGUF's types whose codes are not fields of bits. The host spells them out, and no value changes.

Each function takes blocks, a row of bytes for each, and gives the parts of a format.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._formats.catalog import CATALOG
from fewbits._formats.format import Format

Parts = dict[str, HostArray]


class Expansion(NamedTuple):
    id: int
    weights: int
    nbytes: int
    format: Format
    expand: Callable[[HostArray], Parts]


def _tq1_0(blocks: HostArray) -> Parts:
    """A byte is a fraction, whose digits in base 3 are the codes."""
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    moved = np.concatenate([run * np.uint8(3**n) for run, count in runs for n in range(count)], 1)
    digits = (moved.astype(np.uint16) * 3 >> 8).astype(np.uint8)
    codes = digits[:, ::4] | digits[:, 1::4] << 2 | digits[:, 2::4] << 4 | digits[:, 3::4] << 6
    return {"codes": codes, "scales": np.ascontiguousarray(blocks[:, 52:]).view("<f2")}


def _nvfp4(blocks: HostArray) -> Parts:
    """Its scales have no sign, and E4M3's NaN stands for zero."""
    codes, scales = blocks[:, 4:].reshape(-1, 8), blocks[:, :4]
    nibbles = np.concatenate([codes & 15, codes >> 4], 1)
    paired = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return {"codes": paired, "scales": np.where(scales == 0x7F, 0, scales & 0x7F)}


EXPANSIONS = {
    "TQ1_0": Expansion(34, 256, 54, CATALOG["tq2_0"].variant(name="tq1_0"), _tq1_0),
    "NVFP4": Expansion(40, 64, 36, CATALOG["nvfp4"], _nvfp4),
    "F8_E4M3": Expansion(43, 1, 1, CATALOG["fp8"], lambda blocks: {"codes": blocks}),
}
# The part that takes the factor which a tensor named `.scale` may hold, one for each row.
FACTOR_PARTS = {"NVFP4": "nested_scales", "F8_E4M3": "scales"}
