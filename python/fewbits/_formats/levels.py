"""The levels of codes, by code."""

from __future__ import annotations

import numpy as np

from fewbits._arrays import HostArray


def _mirrored(*positive: float) -> tuple[float, ...]:
    """The top bit is a sign, so code 8 is -0."""
    return (*positive, *(-float(level) for level in positive))


NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
FP4 = _mirrored(0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)  # bitsandbytes' own
E2M1 = _mirrored(0, 0.5, 1, 1.5, 2, 3, 4, 6)
DOUBLED_E2M1 = tuple(float(int(2 * level)) for level in E2M1)  # ggml's, with no -0
IQ4 = (-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Of the ranks in a grid's rows, over what its type divides a scale by. IQ1's are shifted both ways.
IQ1 = tuple(level + shift for shift in (1 / 8, -1 / 8) for level in (-1, 0, 1, *[-shift] * 5))
IQ2 = (1, 25 / 8, 43 / 8, *[0] * 5, -1, -25 / 8, -43 / 8, *[0] * 5)
IQ3_XXS = _mirrored(1, 3, 5, 7, 9, 11, 13, 15.5)
IQ3_S = _mirrored(*range(1, 16, 2))


def four_bit_table(format: str) -> HostArray:
    """As bitsandbytes' checkpoints store it, with no -0."""
    return np.array({"nf4": NF4, "fp4": FP4}[format], np.float32) + np.float32(0)


def dynamic_map(signed: bool, decades: int = 7, bits: int = 8) -> HostArray:
    """2**bits ascending levels. The order of the roundings is part of the format.

    Kernels are compiled with the two default maps, in common/levels.h.
    """
    low, fewest = np.float32(0.1), 2 ** (bits - 1 - decades)
    levels = [np.array([0, 1], np.float32)]
    # Each decade has twice the levels of the one below, and the top one also any that are spare.
    for decade, count in [*((e, fewest << e) for e in range(decades)), (decades - 1, fewest - 1)]:
        cells = count if signed else 2 * count
        width = float((np.float32(1) - low) / np.float32(cells or 1))
        at = np.arange(cells + 1)
        edges = np.where(at < (cells + 1) // 2, float(low) + width * at, 1 - width * (cells - at))
        edges = edges.astype(np.float32)
        centres = (edges[:-1] + edges[1:]) / 2 * np.float32(10.0 ** (decade + 1 - decades))
        levels += [centres, -centres] if signed else [centres]
    return np.sort(np.concatenate(levels))
