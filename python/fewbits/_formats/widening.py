"""Narrow codes as nibbles or bytes, with the same values.

The encoders write those, and they serve cuts and joins that narrow codes do not allow.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fewbits import _arrays, _loader
from fewbits._arrays import Array, HostArray
from fewbits._calls import weights
from fewbits._formats.format import GRID_BLOCK, GRIDS, Format
from fewbits._formats.layout import Layout


def wide_format(spec: Format) -> Format:
    if spec.codes in GRIDS:
        block = GRIDS[spec.codes].shares_scale
        return spec.variant(
            codes="low_nibble_first", scales="int8", blocksize=block, nested=spec.scales,
            nested_blocksize=GRID_BLOCK // block,
        )  # fmt: skip
    if spec.codes != "planes":
        return spec
    scales = "uint8" if spec.scales == "uint4" else spec.scales
    if spec.bits < 4:
        return spec.variant(codes="low_nibble_first", scales=scales, width=0, levels=spec.nibbles)
    codes = "int8" if spec.levels[0] else "uint8"
    return spec.variant(codes=codes, scales=scales, width=0, levels=())


def wide_layout(layout: Layout) -> Layout:
    if not layout.spec.is_narrow:
        return layout
    return Layout(wide_format(layout.spec), layout.shape, layout.dtype)


def widened(layout: Layout, parts: Mapping[str, Array]) -> tuple[Layout, dict[str, Array]]:
    """On the device and in the library of the parts, which fit the layout. The host does it."""
    if not layout.spec.is_narrow:
        return layout, dict(parts)
    adapter, codes = _arrays.accept("the weight", parts["codes"])
    wide, new = _on_host(layout, parts)
    return wide, {name: _arrays.move(new[name], adapter.device(codes), adapter) for name in new}


def _on_host(layout: Layout, parts: Mapping[str, Array]) -> tuple[Layout, dict[str, HostArray]]:
    wide, old = wide_layout(layout), {name: _arrays.to_numpy(parts[name]) for name in parts}
    specs = wide.parts()
    new = {"codes": np.empty(*specs["codes"])}
    if is_grid := layout.spec.codes in GRIDS:
        new |= {"scales": np.empty(*specs["scales"]), "nested_scales": old["scales"]}
    elif layout.spec.scales == "uint4":
        for name in old.keys() & {"scales", "mins"}:
            new[name] = np.stack([old[name] & 15, old[name] >> 4], -1).reshape(specs[name][0])
    addresses = {name: part.ctypes.data for name, part in old.items()}
    weight = weights.Weight(_loader.cpu_backend("widening a weight"), layout, addresses, old)
    weights.widen(weight, new["codes"].ctypes.data, new["scales"].ctypes.data if is_grid else 0)
    return wide, {name: new[name] if name in new else old[name] for name in specs}
