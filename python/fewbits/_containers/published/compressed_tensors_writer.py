"""Writes what `quantize` makes in int4, FP8, MXFP4 and NVFP4 as compressed-tensors, for vLLM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import FLOAT32, INT64, UINT8, named
from fewbits._formats.catalog import CATALOG
from fewbits._formats.layout import Layout

_PACKINGS = {
    "int4": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
FORMATS = tuple(_PACKINGS)

Kind = tuple[str, int, bool]  # a format, its blocksize and whether it has zero points


def holds(layout: Layout) -> bool:
    spec = layout.spec
    if spec.name not in FORMATS or len(layout.shape) != 2 or layout.cols % layout.blocksize:
        return False
    free = {"int4": ("blocksize", "scales", "zero_points"), "fp8": ("blocksize",)}.get(
        spec.name, ()
    )
    return spec == CATALOG[spec.name].variant(**{field: getattr(spec, field) for field in free})


def encode(name: str, layout: Layout, parts: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """`name` ends in "weight". Only NVFP4's values change, by up to two roundings of float32:
    compressed-tensors divides by the tensor's scale, where fewbits multiplies."""
    if not holds(layout):
        raise ValueError(f"compressed-tensors cannot hold {name!r}: {layout.to_text()}")
    codes, scales = parts["codes"], parts["scales"]
    if layout.format == "fp8":
        return {name: codes.view(named("float8_e4m3fn")), f"{name}_scale": scales}
    tensors = {"packed": codes, "scale": scales}
    if layout.format == "nvfp4":
        outer = np.unique(parts["nested_scales"])
        if len(outer) != 1:
            raise ValueError(f"compressed-tensors has one scale for all of {name!r}, not for rows")
        tensors["scale"] = scales.view(named("float8_e4m3fn"))
        tensors["global_scale"] = 1 / np.maximum(outer, np.finfo(FLOAT32).tiny)
    elif layout.format == "int4":
        tensors = {"packed": _words(codes), "scale": scales.view(named(layout.spec.scales))}
        tensors["shape"] = np.array(layout.shape, INT64)
    if layout.spec.zero_points:
        fields = np.pad((parts["zero_points"].T + 8).astype(UINT8), ((0, 0), (0, layout.rows % 2)))
        tensors["zero_point"] = _words(fields[:, ::2] | fields[:, 1::2] << 4).T
    return {f"{name}_{ending}": array for ending, array in tensors.items()}


def _words(rows: HostArray) -> HostArray:
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))
    return np.ascontiguousarray(padded).view("<i4")


def kind_of(layout: Layout) -> Kind:
    return layout.format, layout.spec.blocksize, layout.spec.zero_points


def settings(targets: Mapping[Kind, Sequence[str]], ignore: Sequence[str]) -> dict[str, Any]:
    """The quantization_config with those layers in each scheme, and those kept as floats."""
    groups: dict[str, Any] = {}
    for kind, layers in targets.items():
        groups[f"group_{len(groups)}"] = {
            "targets": list(layers),
            "format": _PACKINGS[kind[0]],
            "weights": _scheme(*kind),
            "input_activations": None,
            "output_activations": None,
        }
    packings = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": list(ignore),
    }


def _scheme(format: str, blocksize: int, has_zero_points: bool) -> dict[str, Any]:
    scheme = {
        "num_bits": CATALOG[format].bits,
        "type": "int" if format == "int4" else "float",
        "symmetric": not has_zero_points,
        "strategy": "tensor_group" if format == "nvfp4" else "group" if blocksize else "channel",
        "group_size": blocksize or None,
        "dynamic": False,
    }
    scales = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}
    return scheme | ({"scale_dtype": scales[format]} if format in scales else {})
