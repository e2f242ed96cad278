"""A format as data: how an element is decoded from a weight's parts, in float32.

    scale = scales[block] * nested_scales[run]         the second factor only if nested
    min   = mins[block] * nested_mins[run]
    W[n, k] = ((level(code) - zero_points[block]) * scale + min) * gain

Each step rounds once, and is skipped if the format lacks its part. The code and block are those
of column `positions[k]` if the format is permuted, else of column k.

Codes of 1, 2, 3, 5, 6 or 7 bits lie in planes, and those of GGUF's IQ types name rows of a grid.
Both kinds are narrow: `widening` turns them into nibbles or bytes.

Trellis codes are another kind. With H a Hadamard transform of each block, and Q their levels:

    W = diag(scales) H Q H diag(input_scales)
"""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import numpy as np

from fewbits import _checks
from fewbits._dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType

ROW = 0  # as a block size: a whole row
MAX_ELEMENTS = 2**48

CODEBOOKS = ("3inst", "mcg", "mul1")  # of trellis codes
TILE = 16  # the rows, and the columns, whose levels share a ring of bits
ROTATIONS = (16, 32, 64, 128)
RATES = tuple(halves / 2 for halves in range(2, 17))

PLANES = ("codes", "high_codes", "top_codes")  # the parts, from a code's lowest bits up
PLANE_STEP = 8  # divides a row of planes
GRID_BLOCK = 256


class Grid(NamedTuple):
    """As native/common/grids.h has it."""

    nbytes: int  # of a block
    shares_scale: int  # elements, within the block


GRIDS = {
    **{"iq2_xxs": Grid(64, 32), "iq2_xs": Grid(72, 16), "iq2_s": Grid(80, 16)},
    **{"iq3_xxs": Grid(96, 32), "iq3_s": Grid(108, 32)},
    **{"iq1_s": Grid(48, 32), "iq1_m": Grid(56, 16)},
}

# How a number is stored, in the order of fb_number, and the dtype of a part that holds such.
# Types that some array libraries lack are held as their bits.
NUMBERS: dict[str, DType] = {
    "float32": FLOAT32,
    "float16": FLOAT16,
    "bfloat16": np.dtype(np.int16),
    "int8": INT8,
    "uint8": UINT8,
    "e4m3": UINT8,
    "e8m0": UINT8,
    "e8m0_half": UINT8,  # ggml's: half of E8M0, and 255 is a number
    "table": UINT8,  # an index into 256 float32 that are a part too
    "low_nibble_first": UINT8,  # an index into the format's 16 levels
    "high_nibble_first": UINT8,
    "uint4": UINT8,  # two to a byte, the low one first
    "planes": UINT8,  # of 4, 2 and 1 bits, each a stream with its lowest field first
    **dict.fromkeys(GRIDS, UINT8),
    **dict.fromkeys(CODEBOOKS, INT32),
}
FLOAT_NUMBERS = ("float32", "float16", "bfloat16")
NIBBLES = ("low_nibble_first", "high_nibble_first")
_CODES = (*NIBBLES, "int8", "uint8", "e4m3", "table", "planes", *GRIDS, *CODEBOOKS)
_SCALES = (*FLOAT_NUMBERS, "int8", "uint8", "uint4", "e4m3", "e8m0", "e8m0_half", "table")


@dataclasses.dataclass(frozen=True)
class Format:
    """Everything about a quantized tensor but its shape. An impossible one cannot be made."""

    name: str  # only a label: kernels go by the rest
    codes: str  # one of NUMBERS, as are `scales` and `nested`
    scales: str
    blocksize: int  # elements that share a scale, or ROW. A row's last block may be short
    levels: tuple[float, ...] = ()  # of the 16 nibbles; or the first two of planes, which go on
    flat: bool = False  # blocks run on across rows
    block_rows: int = 1  # rows of one matrix that share a scale; the last ones may be fewer
    nested: str | None = None  # a second factor. With "table" scales, a constant is added too
    nested_blocksize: int = ROW  # blocks in a run, which shares that factor
    nested_divides: bool = False
    zero_points: bool = False  # an int8 for each block
    mins: bool = False  # stored, and nested, as the scales are
    permuted: bool = False  # columns are stored in another order
    gain: float = 1.0
    center: int = 0  # the middle of the levels in use. 16-bit kernels subtract it, to round less
    rate: float = 0  # of trellis codes: bits for each weight
    sections: int = 1  # of trellis codes: equal runs of a matrix's rows, each coded by itself
    width: int = 0  # of codes in planes: their bits

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w{1,32}", self.name, re.ASCII):
            raise ValueError(f"a format's name must be a short word, not {self.name!r}")
        _checks.choice("codes", self.codes, _CODES)
        _checks.choice("scales", self.scales, _SCALES)
        if self.nested is not None:
            _checks.choice("nested", self.nested, FLOAT_NUMBERS)
        checked = {
            "levels": tuple(_float32("a level", level) for level in self.levels),
            "gain": _float32("gain", self.gain),
            "rate": _checks.real("rate", self.rate, 0),
            "sections": _checks.integer("sections", self.sections, 1, 2**30),
            "width": _checks.integer("width", self.width, 0, 7),
            "center": _checks.integer("center", self.center, 0, 128),
            "block_rows": _checks.integer("block_rows", self.block_rows, 1, 2**20),
        }
        for field in ("blocksize", "nested_blocksize"):
            checked[field] = _checks.integer(field, getattr(self, field), 0, MAX_ELEMENTS)
        for field in ("flat", "nested_divides", "zero_points", "mins", "permuted"):
            checked[field] = _checks.flag(field, getattr(self, field))
        for field, value in checked.items():
            object.__setattr__(self, field, value)
        for rule, is_broken in self._rules().items():
            if is_broken:
                raise ValueError(f"the format {self.name} is impossible: {rule}")

    def _rules(self) -> dict[str, object]:
        if self.is_trellis:
            extras = (
                self.width,
                self.flat,
                self.nested,
                self.zero_points,
                self.mins,
                self.permuted,
                self.levels,
            )
            return {
                f"its rate is 1 to 8 bits in steps of a half, not {self.rate:g}": (
                    self.rate not in RATES
                ),
                "the sides of a rotated block are 16, 32, 64 or 128": (
                    self.block_rows not in ROTATIONS or self.blocksize not in ROTATIONS
                ),
                "trellis codes have float scales, and nothing else": (
                    self.scales not in FLOAT_NUMBERS or any(extras) or self.gain != 1
                ),
            }
        is_planes, is_grid = self.codes == "planes", self.codes in GRIDS
        has_rows = not self.blocksize or (self.nested and not self.nested_blocksize)
        return {
            "only trellis codes have a rate and sections": self.rate or self.sections > 1,
            "planes have a width of 1, 2, 3, 5, 6 or 7 bits, and other codes none": (
                is_planes != bool(self.width) or self.width == 4
            ),
            "nibbles and grids have 16 levels, planes two, and bytes none": (
                len(self.levels) != (2 if is_planes else 16 * (is_grid or self.codes in NIBBLES))
            ),
            "planes count from zero or around it, or from 1 to 3 bits in any whole steps": (
                is_planes and not self._has_even_levels()
            ),
            "narrow codes lie in rows": self.is_narrow and self.flat,
            "a grid has a float16 scale for each block of 256, and nothing else": is_grid
            and (
                (self.scales, self.blocksize, self.block_rows) != ("float16", GRID_BLOCK, 1)
                or any((self.nested, self.zero_points, self.mins))
            ),
            "scales of 4 bits belong to planes, and lie in even runs": self.scales == "uint4"
            and (not is_planes or not self.nested_blocksize or self.nested_blocksize % 2),
            "flat blocks know nothing of rows": (
                self.flat and (has_rows or self.block_rows > 1 or self.permuted)
            ),
            "blocks of several rows are not nested": self.block_rows > 1 and self.nested,
            "it has zero points or mins, not both": self.zero_points and self.mins,
            "only nested scales have runs": (
                not self.nested and (self.nested_blocksize or self.nested_divides)
            ),
            "scales from a table are multiplied by a float32, and have no mins": (
                self.scales == "table"
                and (self.nested != "float32" or self.nested_divides or self.mins)
            ),
        }

    def _has_even_levels(self) -> bool:
        if self.width > 4:
            return self.levels in ((0, 1), (-(2 ** (self.width - 1)), 1 - 2 ** (self.width - 1)))
        return all(level % 1 == 0 and abs(level) <= 8 for level in self.levels)

    @property
    def is_narrow(self) -> bool:
        return self.codes == "planes" or self.codes in GRIDS

    @property
    def is_trellis(self) -> bool:
        return self.codes in CODEBOOKS

    @property
    def bits(self) -> int:
        """Of a code in memory. A trellis's are its states, which overlap: see `rate`.
        A grid's are those of an element, to the nearest."""
        if self.codes in GRIDS:
            return round(8 * GRIDS[self.codes].nbytes / GRID_BLOCK)
        return self.width or (4 if self.codes in NIBBLES else 16 if self.is_trellis else 8)

    @property
    def planes(self) -> dict[str, tuple[int, int]]:
        """For each part that holds a field of every code: its bits, and where they go in a code."""
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return {PLANES[i]: (width, sum(widths[:i])) for i, width in enumerate(widths)}

    @property
    def packing(self) -> dict[str, tuple[int, int]]:
        """For each part that holds codes: the fewest elements in whole bytes, and those bytes."""
        if self.codes in GRIDS:
            return {"codes": (GRID_BLOCK, GRIDS[self.codes].nbytes)}
        return {part: (8 // width, 1) for part, (width, _) in self.planes.items()}

    @property
    def row_step(self) -> int:
        """The codes of a row are a multiple of it."""
        return PLANE_STEP if self.width else self.packing["codes"][0]

    @property
    def nibbles(self) -> tuple[float, ...]:
        """The level of each, of which planes use the low bits."""
        if not self.width:
            return self.levels
        first, second = self.levels
        return tuple(first + code % 2**self.width * (second - first) for code in range(16))

    @property
    def tile_words(self) -> int:
        return int(self.rate * TILE * TILE) // 32

    @property
    def span(self) -> int:
        """Elements that share a scale or a nested one, unless those are a row's."""
        return self.blocksize * (self.nested_blocksize or 1)

    def variant(self, **changes: Any) -> Format:
        """The format with some fields changed."""
        return _variant(self, **changes) if changes else self

    @functools.cached_property
    def native_fields(self) -> dict[str, Any]:
        """Those of fb_format."""
        kinds, numbers = ("codes", "scales", "nested"), (None, *NUMBERS)
        same = ("nested_divides", "zero_points", "mins", "permuted", "flat", "block_rows", "center")
        return {
            **{field: numbers.index(getattr(self, field)) for field in kinds},
            **{field: getattr(self, field) for field in (*same, "gain", "tile_words", "sections")},
            "levels": self.nibbles,
            "bits": self.width,
        }

    def to_json(self) -> dict[str, Any]:
        """The fields that differ from their defaults, so those must never change."""
        fields = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }
        if self.levels:
            fields["levels"] = [float(str(np.float32(level))) for level in self.levels]
        return fields


_variant = functools.lru_cache(1024, typed=True)(dataclasses.replace)


def _float32(label: str, value: object) -> float:
    largest = float(np.finfo(FLOAT32).max)
    return float(np.float32(_checks.real(label, value, -largest, largest)))
