"""Reads safetensors checkpoints, whole or in shards, one array at a time."""

from __future__ import annotations

import json
import os
import struct
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import UINT8, Shape, named
from fewbits._errors import FormatError

MAX_INDEX_BYTES = 100 * 2**20

# safetensors' own NumPy reader knows fewer of these.
DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Entry(NamedTuple):
    file: str
    dtype: str  # as safetensors names it
    shape: Shape
    start: int  # in the file
    nbytes: int


class Checkpoint(Mapping[str, HostArray]):
    """A file, a shard index, or a folder with either. Looking a key up reads its array."""

    def __init__(self, path: str) -> None:
        self.path = _find(path) if os.path.isdir(path) else path
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by file
        listed = _read_index(self.path) if self.path.endswith(".json") else {}
        for file in dict.fromkeys(listed.values()) or [self.path]:
            entries, self.metadata[file] = _read_header(file)
            for key, entry in entries.items():
                if listed.get(key, file) == file and self.entries.setdefault(key, entry) != entry:
                    raise FormatError(f"{file}: {key!r} is also in {self.entries[key].file}")
        for key, file in listed.items():
            if key not in self.entries:
                raise FormatError(f"{file}: {key!r} is missing, although the index puts it here")

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> HostArray:
        entry = self.entries[key]
        if entry.dtype not in DTYPE_NAMES:
            raise FormatError(f"{entry.file}: {key!r} has the unsupported dtype {entry.dtype}")
        try:
            array: HostArray = np.empty(entry.shape, named(DTYPE_NAMES[entry.dtype]))
        except ValueError:
            raise FormatError(f"{entry.file}: {key!r} has a shape beyond NumPy's limits") from None
        with open(entry.file, "rb") as file:
            file.seek(entry.start)
            if file.readinto(array.reshape(-1).view(UINT8).data) != array.nbytes:
                raise FormatError(f"{entry.file}: the file ends inside {key!r}")
        return array if sys.byteorder == "little" else array.byteswap()


def _find(folder: str) -> str:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for ending in (".safetensors.index.json", ".safetensors"):
        found = [name for name in names if name.endswith(ending)]
        if len(found) == 1 or f"model{ending}" in found:
            return os.path.join(folder, found[0] if len(found) == 1 else f"model{ending}")
        if found:
            raise FormatError(f"{folder} has {len(found)} *{ending} files: name the one to read")
    raise FormatError(f"{folder} has no .safetensors file. Pickled checkpoints are never read")


def _require_file(path: str) -> None:
    os.stat(path)  # the usual errors, with the name in them
    if not os.path.isfile(path):
        raise FormatError(f"{path} is not a regular file")


def _read_index(path: str) -> dict[str, str]:
    """The file of each key. Shards may be symlinks to anywhere, as in a Hugging Face cache."""
    _require_file(path)
    if os.path.getsize(path) > MAX_INDEX_BYTES:
        raise FormatError(f"{path} is larger than the {MAX_INDEX_BYTES} bytes allowed an index")
    with open(path, "rb") as file:
        try:
            index = json.loads(file.read())  # from bytes, json copes with a BOM and UTF-16
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not valid JSON: {error}") from None
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not names:
        raise FormatError(f"{path} is not a shard index: it has no 'weight_map'")
    files = {}
    for key, name in names.items():
        if not isinstance(name, str) or not _stays_inside(name):
            raise FormatError(f"{path}: {key!r} points to {name!r}, outside the index's folder")
        files[key] = os.path.join(os.path.dirname(path), os.path.normpath(name))
        if not os.path.isfile(files[key]):
            raise FormatError(f"{path}: {key!r} is in {name!r}, which is missing")
    return files


def _stays_inside(name: str) -> bool:
    steps = name.replace("\\", "/").split("/")
    return bool(steps[0]) and ".." not in steps and not os.path.splitdrive(name)[0]


def _read_header(path: str) -> tuple[dict[str, Entry], dict[str, str]]:
    import safetensors

    _require_file(path)
    with open(path, "rb") as file:
        try:
            # The library checks every size and offset against the file.
            with safetensors.safe_open(path, "numpy") as checked:
                metadata = checked.metadata() or {}
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            entries = {key: _entry(path, 8 + length, **item) for key, item in header.items()}
        except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"{path} is not a whole safetensors file: {error}") from None
    return entries, metadata


def _entry(
    path: str, base: int, /, dtype: str, shape: list[int], data_offsets: list[int], **_: object
) -> Entry:
    begin, end = data_offsets
    if not isinstance(dtype, str):
        raise TypeError(f"{dtype!r} is not a dtype")
    return Entry(path, dtype, tuple(shape), base + begin, end - begin)
