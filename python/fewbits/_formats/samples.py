"""Random weights of any format, for benchmarks and tests: most formats have no encoder."""

from __future__ import annotations

import numpy as np

from fewbits import _dtypes
from fewbits._arrays import HostArray
from fewbits._formats.format import FLOAT_NUMBERS, GRIDS, NUMBERS, Format
from fewbits._formats.layout import Layout

_LARGEST_WEIGHT = 0.25  # roughly
_LARGEST_BYTE = {"int8": 127, "uint8": 63, "uint4": 15, "e4m3": 448, "table": 1}  # as a scale


def random_parts(layout: Layout, seed: int = 0) -> dict[str, HostArray]:
    """Finite, with scales of both signs, and mins that about centre their blocks."""
    rng, spec, specs = np.random.default_rng(seed), layout.spec, layout.parts()

    def gains(part: str, low: float = 0.25, high: float = 1) -> HostArray:
        return rng.uniform(low, high, specs[part][0])

    if spec.is_trellis:
        scales = {
            part: _stored(spec.scales, gains(part) * rng.choice([-size, size], specs[part][0]))
            for part, size in (("scales", _LARGEST_WEIGHT), ("input_scales", 1))
        }
        return {"codes": rng.integers(-(2**31), 2**31, *specs["codes"])} | scales
    parts = {part: _codes(rng, layout, part) for part in spec.packing}
    size = _LARGEST_WEIGHT / _largest_level(spec) / abs(spec.gain)
    stored_size = _LARGEST_BYTE.get(spec.scales, 1) if spec.nested else size
    signs = 1 if spec.scales.startswith("uint") else rng.choice([-1, 1], specs["scales"][0])
    scales = gains("scales") * signs * stored_size
    parts["scales"] = _stored(spec.scales, scales)
    if spec.mins:
        ratio = 1 if spec.nested else -spec.center or 1
        parts["mins"] = _stored(spec.scales, scales * gains("mins", 0.8, 1.2) * ratio)
    if spec.nested:
        power, factors = (-1 if spec.nested_divides else 1), gains("nested_scales", 0.5)
        for part, ratio in ("nested_scales", 1), ("nested_mins", -spec.center or 1):
            parts[part] = _stored(spec.nested, (factors * ratio * size / stored_size) ** power)
    if spec.zero_points:
        parts["zero_points"] = rng.integers(-2, 2, specs["zero_points"][0]) + spec.center
    if spec.permuted:
        parts["positions"] = gains("positions").argsort()
    parts["table"] = rng.uniform(-1, 1, 256)
    parts["nested_table"] = np.linspace(-1, 1, 256)
    parts["nested_offset"] = np.array([size / 8])
    return {name: np.asarray(parts[name]).astype(dtype) for name, (_, dtype) in specs.items()}


def _largest_level(spec: Format) -> float:
    if spec.is_narrow:
        return 31 * max(spec.levels) if spec.codes in GRIDS else 2.0 ** (spec.bits - 1)
    levels = spec.levels or [{"int8": 128, "e4m3": 448, "table": 1}.get(spec.codes, 0)]
    return max(abs(level - spec.center) for level in levels) or 255


def _codes(rng: np.random.Generator, layout: Layout, part: str) -> HostArray:
    spec, (shape, dtype) = layout.spec, layout.parts()[part]
    end = 2 * spec.center if spec.codes == "uint8" and spec.center else 256
    codes = np.asarray(rng.integers(0, end, shape, np.uint8))
    if spec.codes == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    return codes.view(dtype)


def _stored(number: str, values: HostArray) -> HostArray:
    if number in (*FLOAT_NUMBERS, "e4m3"):
        dtype = _dtypes.named("float8_e4m3fn" if number == "e4m3" else number)
        return np.asarray(np.clip(values, -448, 448) if number == "e4m3" else values, dtype).view(
            NUMBERS[number]
        )
    if number == "uint4":
        nibbles = np.minimum(np.ceil(values), 15)
        return np.asarray(nibbles + 16 * nibbles[..., ::-1])
    if number.startswith("e8m0"):
        return np.asarray(np.rint(np.log2(np.abs(values))) + 127)
    return np.asarray(np.rint(values * 127 + 128) if number == "table" else np.ceil(values))
