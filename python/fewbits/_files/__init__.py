"""Saving and loading safetensors files that mix quantized and plain tensors."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from fewbits import _arrays, _checks, _devices, _tensor
from fewbits._arrays import Array, HostArray
from fewbits._containers import keys
from fewbits._dtypes import FLOAT16, FLOAT_NAMES, DType, named
from fewbits._errors import FormatError
from fewbits._files.reader import DTYPE_NAMES, Checkpoint
from fewbits._tensor import QuantizedTensor

_METADATA_KEY = "fewbits"


def _path(label: str, path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"{label} must be a path, not {type(path).__name__}")
    return os.fsdecode(path)


def save(path: str | os.PathLike[str], tensors: Mapping[str, QuantizedTensor | Array]) -> None:
    """Writes quantized tensors and arrays, of any library and device, as one safetensors file.

    A file that is already there is replaced only once the new one is complete.
    """
    import safetensors.numpy

    path = _path("save: path", path)
    arrays, metadata = flatten(tensors)
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"save: could not write {path}: {error}") from None


def flatten(tensors: Mapping[str, Any]) -> tuple[dict[str, HostArray], dict[str, str]]:
    """The arrays and the metadata of a file."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: tensors must map names to tensors, not {type(tensors).__name__}")
    arrays: dict[str, HostArray] = {}
    int8_dtypes = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"save: {name!r} cannot name a tensor")
        is_quantized = isinstance(value, QuantizedTensor)
        if is_quantized and value._layout.is_llm_int8:
            int8_dtypes[name] = value.dtype.name
        for key, array in (value.to_dict(name) if is_quantized else {name: value}).items():
            if key in arrays:
                raise ValueError(f"save: two tensors need the key {key!r}")
            arrays[key] = _arrays.to_numpy(array, f"save: {key!r}")
            if arrays[key].dtype.name not in DTYPE_NAMES.values():
                raise TypeError(f"save: {key!r} is {arrays[key].dtype}, which safetensors lacks")
    metadata = {"format": "pt"}  # transformers looks for this
    if int8_dtypes:
        metadata[_METADATA_KEY] = json.dumps({"int8_dtypes": int8_dtypes})
    return arrays, metadata


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """A new file beside `path`, which takes its place if the block succeeds."""
    if os.path.exists(path) and not os.path.isfile(path):
        kind = IsADirectoryError if os.path.isdir(path) else OSError
        raise kind(f"{path} exists and is not a regular file")
    temporary = os.path.join(os.path.dirname(path), f".fewbits-{os.urandom(8).hex()}.tmp")
    try:
        open(temporary, "xb").close()
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None
    try:
        # The writer may swap in a private file of its own.
        mode = os.stat(path if os.path.exists(path) else temporary).st_mode
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


def load(
    path: str | os.PathLike[str], *, device: str = "cpu", like: Array | None = None
) -> dict[str, Any]:
    """Reads a safetensors file, a shard index, or a folder that holds either.

    The keys of each quantized tensor, whether fewbits or bitsandbytes wrote them, come back as
    one QuantizedTensor. Arrays are of the library of `like`; without it they are NumPy arrays on
    the host and DeviceArrays on a GPU.
    """
    path = _path("load: path", path)
    device = _devices.resolve("load: device", device)
    adapter = _arrays.default_adapter(device)
    if like is not None:
        adapter = _arrays.accept("load: like", like)[0]
        if not adapter.serves(device):
            raise ValueError(f"load: like is a {adapter.name} array, which cannot be on {device}")
    loaded: dict[str, Any] = {}
    for name, value in read_tensors(Checkpoint(path)):
        if isinstance(value, QuantizedTensor):
            loaded[name] = _tensor.moved(value, device, adapter)
        else:
            try:
                loaded[name] = _arrays.move(value, device, adapter)
            except TypeError as error:
                raise TypeError(f"load: {name!r}: {error}") from None
    return loaded


def read_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, QuantizedTensor | HostArray]]:
    """One tensor at a time, on the host: first the quantized ones, then the rest."""
    int8_dtypes = _int8_dtypes(checkpoint)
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


def _int8_dtypes(checkpoint: Checkpoint) -> dict[str, DType]:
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
