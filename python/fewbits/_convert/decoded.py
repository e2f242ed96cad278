"""A quantized model as the checkpoint of floats that it stands for, decoded a tensor at a time."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fewbits import _selection
from fewbits._arrays import HostArray
from fewbits._containers import bitsandbytes, keys
from fewbits._containers.published import OWN_METHODS, exl3
from fewbits._convert import frameworks
from fewbits._convert.source import Source
from fewbits._dtypes import FLOAT32, FLOATS, named
from fewbits._files import models
from fewbits._files.models import INPUT_SCALE, SETTINGS_KEYS, Model, input_scale_of
from fewbits._files.reader import DTYPE_NAMES, Checkpoint, Entry
from fewbits._files.safetensors_file import Stored
from fewbits._ops import codec
from fewbits._selection import saved
from fewbits._tensor import QuantizedTensor

_FILE_DTYPES = {name: stored for stored, name in DTYPE_NAMES.items()}


def as_floats(source: Source, dtype: str | None = None) -> Source | None:
    """None if it is neither quantized nor a GGUF file. `dtype` is for every float tensor."""
    model = source.published()
    if model is None:
        if not keys.quantized_names(source.tensors):
            return None
        settings = models.settings_of(source.config, None) or {"quant_method": "fewbits"}
        model = Model(source.tensors, source.config, settings)
    config = None if model.config is None else _without_settings(model.config)
    # Only transformers knows whether it can find its parameters under such names.
    if config and (model.method in ("mlx", exl3.METHOD) or model.unstacked()):
        config = _checked(model, config)
    if config and dtype:
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    result = copy.copy(source)
    result.tensors, result.config = Decoded(model, dtype), config
    result.original = source
    return result


def _without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_settings(item) if key == "text_config" and isinstance(item, dict) else item
        for key, item in config.items()
        if key not in SETTINGS_KEYS
    }


def _checked(model: Model, config: dict[str, Any]) -> dict[str, Any]:
    skeleton = frameworks.skeleton_of(config, is_causal=model.method in ("mlx", exl3.METHOD))
    if skeleton is None and model.method == exl3.METHOD:
        warnings.warn(
            "fewbits: EXL3 pads its layers to multiples of 128. Only transformers can tell their "
            "true sizes, and it is absent or does not know this model, so any padding stays",
            stacklevel=1,
        )
    if skeleton is None:
        return config
    from fewbits._convert import matching

    found = matching.Matching(skeleton, model, None)
    if model.method not in OWN_METHODS:  # whose names were transformers' own
        found.require_understood()
    is_text_alone = model.method == "mlx" and not config.get("architectures")
    return config | {"architectures": [type(skeleton).__name__]} if is_text_alone else config


class Decoded(Checkpoint):
    """Its names and axes are those that transformers loads."""

    def __init__(self, model: Model, dtype: str | None) -> None:
        stored = model.checkpoint
        self.path, self.files, self.metadata = stored.path, stored.files, {}
        self._model, self._dtype = model, dtype
        self._architecture = _selection.Architecture(model.config)
        self.count = sum(map(model.is_packed, model))  # of the weights that are decoded
        names = (name for name in model if not name.endswith(f".{INPUT_SCALE}"))
        self.entries = {name: self._entry(name) for name in names}

    def _entry(self, name: str) -> Entry:
        model, first = self._model, self._model.members[name][0]
        shape = model.shape_of(name)
        if self._is_flipped(name):
            shape = (*shape[:-2], shape[-1], shape[-2])
        if first in model.recipes:
            dtype = model.recipes[first].layout.dtype.name
        elif (entry := model.checkpoint.entries[first]).dtype in ("F32", "F16", "BF16"):
            dtype = "float32" if model.is_recomputed(name) else DTYPE_NAMES[entry.dtype]
        else:
            return entry._replace(shape=shape)
        dtype = self._dtype or dtype
        return Entry(
            self.path, _FILE_DTYPES[dtype], shape, 0, math.prod(shape) * named(dtype).itemsize
        )

    def _is_flipped(self, name: str) -> bool:
        """Codes have their outputs first, but in a stack that FewbitsConfig quantized as it lay."""
        model = self._model
        if not model.is_packed(name) or len(shape := model.shape_of(name)) < 2:
            return False
        if len(shape) == 2 or not model.has_inputs_first:
            return self._architecture.is_transposed(name)
        if model.is_regrouped(name) or model.method not in OWN_METHODS:
            return True
        settings = models.settings_of(model.config, None) or {}
        if "llama4" in str((model.config or {}).get("model_type")):
            return "transposed" in settings
        is_mixed = settings.get("version") == saved.MIXED_VERSION
        return (
            is_mixed or "source" in settings or not bitsandbytes.holds(model.recipes[name].layout)
        )

    def __getitem__(self, key: str) -> HostArray:
        model, dtype = self._model, DTYPE_NAMES.get(self.entries[key].dtype)
        tensor = model.read(key)
        if isinstance(tensor, QuantizedTensor) and (scale := input_scale_of(key)) in model.members:
            tensor = codec.dequantize(tensor, dtype=FLOAT32) * np.asarray(
                model.read(scale), FLOAT32
            )
        values = _cast(key, tensor, dtype)
        return np.ascontiguousarray(values.swapaxes(-1, -2)) if self._is_flipped(key) else values

    def stored(self, key: str) -> Stored:
        return Stored.of(repr(key), self[key])


def _cast(name: str, tensor: QuantizedTensor | HostArray, dtype: str | None) -> HostArray:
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
