"""A diffusion model in one file, as ComfyUI has them: GGUF, or safetensors with FP8 weights."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fewbits import _tensor
from fewbits._arrays import HostArray
from fewbits._containers import keys
from fewbits._containers.published import gguf
from fewbits._containers.published.recipe import FLOAT_TYPES, unserved
from fewbits._containers.published.settings import require_known
from fewbits._dtypes import FLOAT32, Shape
from fewbits._errors import FormatError
from fewbits._files import gguf_file, gguf_parameters, safetensors_file
from fewbits._files.pinned import PinnedFile
from fewbits._files.safetensors_file import Entry, Stored
from fewbits._formats.layout import Layout
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor

_DENOISER = "model.diffusion_model."  # where a file may hold the other components too
_MAX_RANK = 5  # of a video model's convolutions, which llama.cpp itself would refuse
_SHAPE = "comfy.gguf.orig_shape."
SCALES = ("scale_weight", "weight_scale")
_OF_ACTIVATIONS = ("scale_input", "input_scale")  # which stay floats
_SETTINGS, _ALL_SETTINGS, _MARKER = "comfy_quant", "_quantization_metadata", "scaled_fp8"
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


def denoiser_keys(stored: Collection[str]) -> list[str]:
    return [key for key in stored if key.startswith(_DENOISER)] or list(stored)


class SingleFile:
    """The denoiser's tensors, under the file's own names."""

    def __init__(self, path: str) -> None:
        self._file, self.is_gguf = PinnedFile(path), gguf_file.is_gguf(path)
        self._pairs: Mapping[str, Any]
        if self.is_gguf:
            entries, self._pairs = gguf_file.read_header(self._file, max_rank=_MAX_RANK)
        else:
            entries, self._pairs = safetensors_file.read_header(self._file)
        self._entries = {key: entries[key] for key in denoiser_keys(entries)}
        self._prefix = _DENOISER * any(key.startswith(_DENOISER) for key in entries)

    def close(self) -> None:
        self._file.close()

    @property
    def is_quantized(self) -> bool:
        """Or else it is ordinary safetensors."""
        types = (entry.dtype for entry in self._entries.values())
        return self.is_gguf or any(kind.startswith("F8") or kind in ("U8", "I8") for kind in types)

    def tensors(self) -> Iterator[tuple[str, QuantizedTensor | HostArray]]:
        """Matrices stay packed."""
        try:
            for key, value in self._of_gguf() if self.is_gguf else self._of_fp8():
                yield key.removeprefix(self._prefix), value
        except FormatError as error:
            raise type(error)(f"{self._file.path}: {error}") from None

    def _bytes(self, entry: Entry) -> HostArray:
        return self._file.read(entry.start, entry.nbytes)

    def _array(self, key: str, dtype: str | None = None) -> HostArray:
        entry = self._entries[key]
        return Stored(dtype or entry.dtype, entry.shape, self._bytes(entry)).array(repr(key))

    def _of_gguf(self) -> Iterator[tuple[str, QuantizedTensor | HostArray]]:
        entries = dict(self._entries)
        factors = {key: gguf_parameters.factor_of(key, entries) for key in entries}
        taken = set(factors.values())
        for key, entry in ((key, entry) for key, entry in entries.items() if entry not in taken):
            shape = self._original_shape(key, entry)
            if entry.dtype in FLOAT_TYPES:
                yield key, self._array(key).reshape(shape)
                continue
            is_matrix = len(shape) == 2 and shape[1] % gguf.TYPES[entry.dtype].weights == 0
            is_matrix = is_matrix and (factors[key] is None or shape == entry.shape)
            slab = gguf_parameters.Slab(entry._replace(shape=shape) if is_matrix else entry)
            parts = gguf_parameters.parts_of(slab._replace(factor=factors[key]), self._bytes)
            q = _tensor.from_parts(*parts)
            yield key, q if is_matrix else codec.dequantize(q).reshape(shape)

    def _original_shape(self, key: str, entry: Entry) -> Shape:
        """The converter may have changed it, so that its rows are whole blocks."""
        stated = self._pairs.get(_SHAPE + key, self._pairs.get(_SHAPE + key[len(self._prefix) :]))
        if stated is None:
            return entry.shape
        is_sizes = isinstance(stated, np.ndarray) and stated.dtype.kind in "iu"
        shape = tuple(stated.tolist()) if is_sizes and len(stated) <= _MAX_RANK else ()
        if not shape or min(shape) < 1 or math.prod(shape) != math.prod(entry.shape):
            raise FormatError(f"{_SHAPE}{key} does not fit the tensor, of shape {entry.shape}")
        return shape

    def _of_fp8(self) -> Iterator[tuple[str, QuantizedTensor | HostArray]]:
        entries, types = self._entries, self._stated_types()
        if packed := keys.quantized_names(entries):
            raise unserved(f"a single file with bitsandbytes' keys, as {packed[0]!r} has")
        decoded = []
        for key, entry in entries.items():
            layer, _, ending = key.rpartition(".")
            if ending in (*SCALES, *_OF_ACTIVATIONS, _SETTINGS, _MARKER):
                continue
            dtype = entry.dtype
            if ending == "weight" and dtype == "U8":
                dtype = types.get(layer.removeprefix(self._prefix), dtype)
            if ending.startswith(("weight_", "pre_quant")) or dtype in ("U8", "I8"):
                raise unserved(f"a single file with {key!r}, of {dtype}, only GGUF and FP8")
            values = self._array(key, dtype)
            scales = self._scales(layer, entry.shape) if ending == "weight" else None
            if dtype == "F8_E4M3" and ending == "weight" and values.ndim == 2 and values.size:
                scales = np.ones((1, 1), FLOAT32) if scales is None else scales
                parts = {
                    "codes": values.view(np.uint8),
                    "scales": np.resize(scales, (len(values), 1)),
                }
                yield key, _tensor.from_parts(Layout("fp8", values.shape, FLOAT32), parts)
            elif scales is not None:
                yield key, values.astype(FLOAT32) * scales
            else:
                yield key, values
            decoded += [key] * (dtype.startswith("F8") and dtype != "F8_E4M3" and values.ndim == 2)
        if decoded:
            warnings.warn(
                f"fewbits keeps only F8_E4M3 packed, so {decoded[0]!r} is decoded to floats "
                f"({len(decoded)} such weights)",
                stacklevel=1,
            )

    def _scales(self, layer: str, shape: Shape) -> HostArray | None:
        """One for the weight or for each row, ready to multiply it."""
        for key in (f"{layer}.{ending}" for ending in SCALES):
            if (entry := self._entries.get(key)) is not None:
                by_row = shape[:1] + (1,) * (len(shape) - 1)
                fits = math.prod(entry.shape) == 1 or entry.shape in (shape[:1], by_row)
                if not fits or entry.dtype not in FLOAT_TYPES:
                    raise unserved(
                        f"{key!r}, of {entry.dtype} and shape {entry.shape}, only a float for the "
                        "weight or for each row"
                    )
                return self._array(key).astype(FLOAT32).reshape(-1, *by_row[1:])
        return None

    def _stated_types(self) -> dict[str, str]:
        """Of the layers that have settings, in the header or in a tensor beside the weight."""
        try:
            layers = dict(json.loads(self._pairs.get(_ALL_SETTINGS, "{}")).get("layers", {}))
            for key in (key for key in self._entries if key.endswith(f".{_SETTINGS}")):
                layers[key.rpartition(".")[0]] = json.loads(self._array(key).tobytes())
            layers = {
                k: {"format": v} if isinstance(v, str) else dict(v) for k, v in layers.items()
            }
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"its {_ALL_SETTINGS} or a {_SETTINGS} is damaged: {error}") from None
        types = {}
        for layer, settings in layers.items():
            name, format = layer.removeprefix(self._prefix), str(settings.get("format"))
            if f"{self._prefix}{name}.weight" not in self._entries:  # of another component
                continue
            if format not in _FORMATS:
                raise unserved(f"ComfyUI's format {format!r}, which {layer!r} has, only FP8")
            require_known("ComfyUI's FP8", settings, ("format", "full_precision_matrix_mult"))
            types[name] = _FORMATS[format]
        return types
