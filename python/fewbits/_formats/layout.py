"""The parts that a quantized tensor has, given its format and shape."""

from __future__ import annotations

import math
from typing import NamedTuple

from fewbits import _checks
from fewbits._dtypes import FLOAT32, INT8, UINT8, DType, Shape

FORMATS = ("nf4", "fp4", "dynamic8", "int8")  # in the order of fb_format
FOUR_BIT = ("nf4", "fp4")
FOUR_BIT_BLOCKSIZES = tuple(2**power for power in range(5, 13))
NESTED_BLOCKSIZE = 256
TABLE_SIZE = 256
MAX_DIMENSIONS = 32
MAX_ELEMENTS = 2**48

_DEFAULT_BLOCKSIZES = {"nf4": 64, "fp4": 64, "dynamic8": 256}


class Layout(NamedTuple):
    format: str
    shape: Shape
    dtype: DType  # of the original
    blocksize: int
    nested_blocksize: int = 0  # 0 unless nested

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1

    def parts(self) -> dict[str, tuple[Shape, DType]]:
        """The shape and dtype of each part, under its name in fb_weight."""
        if self.format == "int8":
            return {"codes": (self.shape, INT8), "scales": ((self.rows,), FLOAT32)}
        size = math.prod(self.shape)
        blocks = -(-size // self.blocksize)
        parts: dict[str, tuple[Shape, DType]] = {
            "codes": (((size + 1) // 2, 1) if self.format in FOUR_BIT else self.shape, UINT8),
            "scales": ((blocks,), UINT8 if self.nested_blocksize else FLOAT32),
        }
        if self.format == "dynamic8":
            parts["table"] = (TABLE_SIZE,), FLOAT32
        if self.nested_blocksize:
            parts["nested_scales"] = (-(-blocks // self.nested_blocksize),), FLOAT32
            parts["nested_table"] = (TABLE_SIZE,), FLOAT32
            parts["nested_offset"] = (1,), FLOAT32
        return parts


def check_blocksize(label: str, format: str, blocksize: object) -> int:
    size = _checks.integer(label, blocksize, 1, MAX_ELEMENTS)
    if format in FOUR_BIT and size not in FOUR_BIT_BLOCKSIZES:
        raise ValueError(f"{label} is {size} but {format} needs a power of two from 32 to 4096")
    return size


def choose(format: object, shape: Shape, dtype: DType, blocksize: object, nested: object) -> Layout:
    """The layout that these arguments of quantize() ask for."""
    name = _checks.choice("quantize: format", format, FORMATS)
    nested = _checks.flag("quantize: nested", nested)
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"quantize: w has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    if name == "int8":
        cols = shape[-1] if shape else 1
        if nested or blocksize not in (None, cols):
            raise ValueError("quantize: int8 has one scale per row, so no blocksize and no nested")
        return Layout(name, shape, dtype, cols)
    if blocksize is None:
        blocksize = _DEFAULT_BLOCKSIZES[name]
    size = check_blocksize("quantize: blocksize", name, blocksize)
    second_level = NESTED_BLOCKSIZE if name in FOUR_BIT else size
    return Layout(name, shape, dtype, size, second_level if nested else 0)
