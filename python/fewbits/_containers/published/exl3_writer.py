"""Writes the trellis codes that `quantize` makes as EXL3, for exllamav3."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers.published.exl3 import BLOCK, METHOD, MULTIPLIERS
from fewbits._dtypes import FLOAT16, INT32, named
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.format import TILE
from fewbits._formats.layout import Layout

_VERSION = "1.7.4"  # of exllamav3, whose layout this is
_FLOAT_BITS = 16
_LEAST_INPUT_SCALE = 2.0**-10  # of a typical one, well clear of float16's subnormals
_MOST_ROUNDING = 2.0**-10  # of the scales, relative to their norm


def has_rate(rate: float) -> bool:
    return rate < 4 or rate == int(rate)


def has_shape(rows: int, cols: int) -> bool:
    """Without padding, which would cost bytes, and which only the model could tell from weights."""
    return rows % BLOCK == cols % BLOCK == 0


def nbytes(rows: int, cols: int, rate: float) -> int:
    return int(rows * cols * rate) // 8 + (rows + cols) * FLOAT16.itemsize + INT32.itemsize


def encode(name: str, layout: Layout, parts: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """`name` ends in "weight". Only scales that are far smaller than the rest can change."""
    stem, rows, cols = name.removesuffix("weight"), parts["scales"], parts["input_scales"].ravel()
    tiles = parts["codes"].reshape(len(rows) // TILE, len(cols) // TILE, -1).swapaxes(0, 1)
    tensors = {"trellis": np.ascontiguousarray(tiles).view(np.int16)}
    # exllamav3 keeps the outputs in float16 until it scales them, so those scales are about one.
    svh, suh = (each.view(named(layout.spec.scales)).astype(np.float64) for each in (rows, cols))
    factor = 2.0 ** round(math.log2(max(_rms(svh), _LEAST_INPUT_SCALE / _rms(suh))))
    for key, scales in ("svh", svh / factor), ("suh", suh * factor):
        with np.errstate(over="ignore"):
            tensors[key] = scales.astype(FLOAT16)
        if np.linalg.norm(tensors[key] - scales) > _MOST_ROUNDING * np.linalg.norm(scales):
            raise ValueError(f"{name!r} is outside the range of EXL3's float16 scales: --skip it")
    tensors[layout.spec.codes] = np.array(MULTIPLIERS[layout.spec.codes], np.uint32).view(INT32)
    return {stem + key: array for key, array in tensors.items()}


def _rms(scales: HostArray) -> float:
    return math.sqrt(np.square(scales).mean()) or 1.0


def settings(bits: float, head_bits: float | None) -> dict[str, Any]:
    """`bits` is the average of the other layers."""
    head = head_bits or _FLOAT_BITS
    return {
        "quant_method": METHOD,
        "version": _VERSION,
        "bits": round(bits, 2),
        "head_bits": int(head) if head == int(head) else head,
        "codebook": TRELLIS.codes,
        "out_scales": "always",
    }
