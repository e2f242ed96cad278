"""The dynamic maps, for saved state. The kernels have their own copies."""

from __future__ import annotations

import numpy as np

from fewbits._arrays import HostArray

_DECADES = 7


def dynamic_map(signed: bool) -> HostArray:
    """256 ascending levels. The order of the roundings is part of the format."""
    low = np.float32(0.1)
    levels = [np.array([0, 1], np.float32)]
    for decade in range(_DECADES):
        cells = 2 ** (decade + (not signed))
        width, at = float((np.float32(1) - low) / np.float32(cells)), np.arange(cells + 1)
        edges = np.where(at < (cells + 1) // 2, float(low) + width * at, 1 - width * (cells - at))
        edges = edges.astype(np.float32)
        centres = (edges[:-1] + edges[1:]) / 2 * np.float32(10.0 ** (decade + 1 - _DECADES))
        levels += [centres, -centres] if signed else [centres]
    return np.sort(np.concatenate(levels))
