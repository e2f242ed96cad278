"""Decoding a whole model, from a source to a destination."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fewbits import _files, _selection
from fewbits._arrays import HostArray
from fewbits._containers import bitsandbytes, keys
from fewbits._convert import destination
from fewbits._convert.progress import progress_bar
from fewbits._convert.source import Source
from fewbits._convert.weights import SETTINGS
from fewbits._dtypes import FLOAT32, FLOATS, named
from fewbits._files.models import INPUT_SCALE, SETTINGS_KEYS, input_scale_of
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor


def dequantize(
    source: Source,
    target: str,
    dtype: str | None,
    replace: bool,
    add_files: Callable[[Path], None] = lambda folder: None,
) -> tuple[int, int]:
    """Returns how many tensors were decoded, and the bytes written."""
    model = source.published()
    count = sum(map(model.is_packed, model)) if model else len(keys.quantized_names(source.tensors))
    if not count and not model:
        raise ValueError("the source has no tensors in a quantized format that fewbits knows")
    architecture = _selection.Architecture(source.config)
    config = source.config and _without_settings(source.config)
    # Packed, gpt-oss's experts have their outputs first. transformers' floats have them last.
    flips_experts = (config or {}).get("model_type") == "gpt_oss"
    settings = (source.config or {}).get(SETTINGS)
    is_mixed = isinstance(settings, dict) and settings.get("version") == _selection.MIXED_VERSION
    names, read = (
        (model.members, model.read) if model else (source.tensors, source.tensors.__getitem__)
    )
    stored = ((n, model.read(n)) for n in model) if model else _files.read_tensors(source.tensors)
    if config and dtype:
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    with (
        destination.writing(target, source, config, replace) as writer,
        progress_bar(source.nbytes) as progress,
    ):
        add_files(writer.folder)
        for name, tensor in stored:
            if name.endswith(f".{INPUT_SCALE}"):
                continue
            values = _as_floats(name, tensor, dtype)
            if isinstance(tensor, QuantizedTensor) and values.ndim > 1:
                if (scale := input_scale_of(name)) in names:
                    exact = codec.dequantize(tensor, dtype=FLOAT32) * np.asarray(
                        read(scale), FLOAT32
                    )
                    values = _as_floats(name, exact, values.dtype.name)
                is_stack = values.ndim == 3 and (is_mixed or not bitsandbytes.holds(tensor._layout))
                if architecture.is_transposed(name) or (flips_experts and is_stack):
                    values = np.ascontiguousarray(values.swapaxes(-1, -2))
            writer.add(name, values)
            progress.update(min(tensor.nbytes, source.nbytes - progress.n))
        progress.update(source.nbytes - progress.n)  # the keys that only describe a tensor
    return count, writer.nbytes


def _without_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_settings(item) if key == "text_config" and isinstance(item, dict) else item
        for key, item in config.items()
        if key not in SETTINGS_KEYS
    }


def _as_floats(name: str, tensor: QuantizedTensor | HostArray, dtype: str | None) -> HostArray:
    """Refuses to turn a finite value into infinity."""
    values: HostArray
    if isinstance(tensor, QuantizedTensor):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # an error follows
            values = codec.dequantize(tensor, dtype=dtype)
    elif dtype and tensor.dtype in FLOATS:
        with np.errstate(over="ignore"):
            values = tensor.astype(named(dtype), copy=False)
    else:
        return tensor
    lost = np.isinf(values)
    if lost.any() and not isinstance(tensor, QuantizedTensor):
        lost &= np.isfinite(tensor)  # infinity is at home in a mask
    if lost.any():
        wider = "bfloat16 or float32" if values.dtype.name == "float16" else "float32"
        advice = "its scales are damaged" if values.dtype == FLOAT32 else f"pass --dtype {wider}"
        raise ValueError(
            f"{name!r} has {lost.sum()} values that would be infinite in {values.dtype}: {advice}"
        )
    return values
