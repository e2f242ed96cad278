"""Saving and loading safetensors files that mix quantized and plain tensors."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from fewbits import _arrays, _checks, _devices, _tensor
from fewbits._arrays import Array, HostArray
from fewbits._containers import keys
from fewbits._dtypes import FLOAT16, FLOAT_NAMES, DType, named
from fewbits._errors import FormatError
from fewbits._files import safetensors_file
from fewbits._files.pinned import replacing
from fewbits._files.reader import Checkpoint
from fewbits._files.safetensors_file import Stored
from fewbits._tensor import QuantizedTensor

_METADATA_KEY = "fewbits"
_TORCH_F4 = "float4_e2m1fn_x2"  # two values to an element, along the last axis


def checked_path(label: str, path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"{label} must be a path, not {type(path).__name__}")
    return os.fsdecode(path)


def save(path: str | os.PathLike[str], tensors: Mapping[str, QuantizedTensor | Array]) -> None:
    """Writes quantized tensors and arrays, of any library and device, as one safetensors file.

    A file that is already there is replaced only once the new one is complete.

    Args:
        path: The file, in a folder that exists.
        tensors: By name. A quantized tensor takes several keys, which docs/formats.md lists.

    Raises:
        TypeError: A value is not an array, or has a dtype that safetensors lacks.
        ValueError: Two tensors need the same key.
        OSError: The file could not be written.

    Examples:
        >>> fb.save("layer.safetensors", {"w": fb.quantize(np.ones((8, 64), np.float32))})
    """
    path = checked_path("save: path", path)
    arrays, metadata = _flatten(tensors)
    with replacing(path) as file:
        safetensors_file.write(file, arrays, metadata)


def _flatten(tensors: Mapping[str, Any]) -> tuple[dict[str, Stored], dict[str, str]]:
    """The arrays and the metadata of a file."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: tensors must map names to tensors, not {type(tensors).__name__}")
    arrays: dict[str, Stored] = {}
    int8_dtypes = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == safetensors_file.METADATA:
            raise TypeError(f"save: {name!r} cannot name a tensor")
        is_quantized = isinstance(value, QuantizedTensor)
        if is_quantized and value._layout.is_llm_int8:
            int8_dtypes[name] = value.dtype.name
        for key, array in (value.to_dict(name) if is_quantized else {name: value}).items():
            if key in arrays:
                raise ValueError(f"save: two tensors need the key {key!r}")
            arrays[key] = _stored(f"save: {key!r}", array)
    metadata = {"format": "pt"}  # transformers looks for this
    if int8_dtypes:
        metadata[_METADATA_KEY] = json.dumps({"int8_dtypes": int8_dtypes})
    return arrays, metadata


def _stored(label: str, array: Array) -> Stored:
    if isinstance(array, Stored):
        return array
    if str(getattr(array, "dtype", None)) == f"torch.{_TORCH_F4}" and array.ndim:
        data = _arrays.to_numpy(array.view(sys.modules["torch"].uint8), label)
        return Stored("F4", (*data.shape[:-1], 2 * data.shape[-1]), data.reshape(-1))
    return Stored.of(label, _arrays.to_numpy(array, label))


def placed(label: str, array: HostArray, device: str, adapter: _arrays.Adapter) -> Array:
    """An array that was read from a file, on the device and in the library wanted."""
    pair = getattr(sys.modules["torch"], _TORCH_F4, None) if adapter.name == "torch" else None
    if pair and array.dtype.name == "float4_e2m1fn" and not array.shape[-1] % 2:
        data = Stored.of(label, array).data.reshape(*array.shape[:-1], array.shape[-1] // 2)
        return _arrays.move(data, device, adapter).view(pair)
    try:
        return _arrays.move(array, device, adapter)
    except TypeError as error:
        raise TypeError(f"{label}: {error}") from None


def load(
    path: str | os.PathLike[str], *, device: str = "cpu", like: Array | None = None
) -> dict[str, Any]:
    """Reads a safetensors file, a shard index, or a folder that holds either.

    The keys of each quantized tensor, whether fewbits or bitsandbytes wrote them, come back as
    one QuantizedTensor.

    Args:
        path: In a folder, the weights that transformers would read, or else the only ones.
        device: Where the tensors go.
        like: An array of the library that is to hold them. Without it they are NumPy arrays on
            the host and DeviceArrays on a GPU.

    Returns:
        The tensors by name, all from one version of the checkpoint.

    Raises:
        FormatError: The checkpoint is damaged or incomplete, or was written to during the call.
        OSError: A file could not be read.

    Examples:
        >>> fb.save("layer.safetensors", {"w": fb.quantize(np.ones((8, 64), np.float32))})
        >>> fb.load("layer.safetensors")["w"].format
        'nf4'
    """
    path = checked_path("load: path", path)
    device, adapter = destination("load", device, like)
    with Checkpoint(path) as checkpoint:
        return read_all("load", checkpoint, device, adapter)


def destination(caller: str, device: object, like: Array | None) -> tuple[str, _arrays.Adapter]:
    """The device and library that these arguments of `load` ask for."""
    name = _devices.resolve(f"{caller}: device", device)
    if like is None:
        return name, _arrays.default_adapter(name)
    adapter = _arrays.accept(f"{caller}: like", like)[0]
    if not adapter.serves(name):
        raise ValueError(f"{caller}: like is a {adapter.name} array, which cannot be on {name}")
    return name, adapter


def read_all(
    caller: str, checkpoint: Checkpoint, device: str, adapter: _arrays.Adapter
) -> dict[str, Any]:
    return {
        name: _tensor.moved(value, device, adapter)
        if isinstance(value, QuantizedTensor)
        else placed(f"{caller}: {name!r}", value, device, adapter)
        for name, value in read_tensors(checkpoint)
    }


def read_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, QuantizedTensor | HostArray]]:
    """One tensor at a time, on the host: first the quantized ones, then the rest."""
    int8_dtypes = recorded_dtypes(checkpoint)
    used: set[str] = set()
    recorded = {key for name in int8_dtypes for key in keys.int8_keys(name)}
    others = keys.quantized_names({key: None for key in checkpoint if key not in recorded})
    for name in dict.fromkeys([*int8_dtypes, *others]):
        try:
            layout, parts = keys.decode(checkpoint, name, int8_dtypes.get(name, FLOAT16))
        except FormatError as error:
            file = checkpoint.entries[name].file if name in checkpoint else checkpoint.path
            raise FormatError(f"{file}: {str(error).removeprefix(f'{file}: ')}") from None
        used.update(keys.keys_of(name, layout))
        yield name, _tensor.assemble(layout, parts)
    for key in checkpoint:
        if key not in used:
            yield key, checkpoint[key]


def recorded_dtypes(checkpoint: Checkpoint) -> dict[str, DType]:
    """What each int8 weight was quantized from, which bitsandbytes' keys do not say."""
    found = {}
    for file, metadata in checkpoint.metadata.items():
        try:
            recorded = json.loads(metadata.get(_METADATA_KEY, "{}")).get("int8_dtypes", {})
            for name, dtype in recorded.items():
                found[name] = named(_checks.choice("dtype", dtype, FLOAT_NAMES))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise FormatError(f"{file}: the metadata {_METADATA_KEY!r} is damaged") from None
    # Another tool may have dropped tensors and kept the metadata.
    return {n: d for n, d in found.items() if keys.int8_keys(n)[0] in checkpoint}
