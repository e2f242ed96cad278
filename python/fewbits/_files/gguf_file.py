"""One GGUF file: typed pairs of metadata, a record for each tensor, then their data."""

from __future__ import annotations

import math
import os
import re
import struct
from typing import Any

import numpy as np

from fewbits._containers.published.gguf import TYPES
from fewbits._containers.published.recipe import unserved
from fewbits._errors import FormatError
from fewbits._files.pinned import PinnedFile
from fewbits._files.safetensors_file import MAX_HEADER_BYTES, Entry

MAGIC = b"GGUF"
ALIGNMENT = 32  # of tensors, unless the file says otherwise
MAX_TENSORS = MAX_PAIRS = 2**16  # in a file
MAX_ITEMS = 2**22  # in all of a file's arrays of strings or of arrays
MAX_NESTING = 4
MAX_RANK = 4
MAX_SHARDS = 1024

STRING, ARRAY = 8, 9
NUMBERS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "
}
_U32, _U64 = NUMBERS[4], NUMBERS[10]
_READ_BYTES = 2**20

# By id: the name, and the weights and bytes of a block.
_FLOAT_IDS = {"F32": 0, "F16": 1, "BF16": 30}
TENSOR_TYPES = {number: (name, 1, int(name[-2:]) // 8) for name, number in _FLOAT_IDS.items()} | {
    kind.id: (name, kind.weights, kind.nbytes) for name, kind in TYPES.items()
}
_UNSERVED_TYPES = {  # of activations, of other data than weights, or withdrawn
    **{9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
}
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.DOTALL | re.IGNORECASE)


class UnknownKindError(FormatError):
    """An architecture, type or tokenizer that fewbits lacks, and that another reader may have."""


def unknown(what: str, advice: str) -> UnknownKindError:
    return UnknownKindError(*unserved(what, advice).args)


class _Header:
    """Reads on through a file. Each count is checked against the bytes that are left."""

    def __init__(self, file: PinnedFile) -> None:
        self.file, self.at = file, 0
        self._end, self._items = min(file.size, MAX_HEADER_BYTES), 0
        self._held, self._held_from = b"", 0

    def take(self, nbytes: int) -> bytes:
        start = self.at - self._held_from
        if start + nbytes > len(self._held):
            if self.at + nbytes > self._end:
                raise ValueError(f"its header runs past its end, or past {MAX_HEADER_BYTES} bytes")
            count = min(max(nbytes, _READ_BYTES), self._end - self.at)
            self._held, self._held_from = self.file.read(self.at, count).tobytes(), self.at
            start = 0
        self.at += nbytes
        return self._held[start : start + nbytes]

    def count(self, kind: struct.Struct, what: str = "", limit: int = 2**64) -> int:
        number: int = kind.unpack(self.take(kind.size))[0]
        if number > limit:
            raise ValueError(f"it claims {number} {what}, but the limit is {limit}")
        return number

    def string(self) -> str:
        return self.take(self.count(_U64)).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        """An array of numbers is a NumPy array, and any other a list."""
        if kind == STRING:
            return self.string()
        if kind in NUMBERS:
            return NUMBERS[kind].unpack(self.take(NUMBERS[kind].size))[0]
        if kind != ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        if depth == MAX_NESTING:
            raise ValueError(f"its arrays are nested deeper than the limit of {MAX_NESTING}")
        kind, count = self.count(_U32), self.count(_U64)
        if kind in NUMBERS:
            return np.frombuffer(self.take(count * NUMBERS[kind].size), NUMBERS[kind].format)
        self._items += count
        if self._items > MAX_ITEMS:
            raise ValueError(f"its arrays claim {self._items} items, but the limit is {MAX_ITEMS}")
        return [self.value(kind, depth + 1) for _ in range(count)]


def is_gguf(path: str) -> bool:
    """By its name, or else by its first bytes: ollama's and the Hub's caches name files by hash."""
    if path.lower().endswith(".gguf") or not os.path.isfile(path):
        return path.lower().endswith(".gguf") and not os.path.isdir(path)
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def shard_names(name: str) -> list[str]:
    """Of all the files that a file's name says it belongs with, first to last."""
    match = _SHARD.fullmatch(name)
    if not match or not 0 < int(match[3]) <= MAX_SHARDS:
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[3]}{match[4]}" for n in range(int(match[3]))]


def read_header(
    file: PinnedFile, with_tensors: bool = True, max_rank: int = MAX_RANK
) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The entries, with rows last, and the metadata. Sizes and offsets are checked."""
    try:
        return _parse(_Header(file), with_tensors, max_rank)
    except ValueError as error:
        raise FormatError(f"{file.path} is not a whole GGUF file: {error}") from None


def _parse(
    header: _Header, with_tensors: bool, max_rank: int
) -> tuple[dict[str, Entry], dict[str, Any]]:
    if (magic := header.take(4)) == b"vers":
        raise ValueError("it is a Git LFS pointer. Fetch the weights with `git lfs pull`")
    if magic != MAGIC:
        raise ValueError(f"it starts with {magic!r}, not {MAGIC!r}")
    if (version := header.count(_U32)) not in (2, 3):
        what = "big-endian GGUF" if version >> 24 in (2, 3) else f"GGUF of version {version}"
        raise unserved(f"{what}, as {header.file.path} is", "Use a little-endian file of version 3")
    tensors = header.count(_U64, "tensors", MAX_TENSORS)
    metadata: dict[str, Any] = {}
    for _ in range(header.count(_U64, "pairs of metadata", MAX_PAIRS)):
        if (key := header.string()) in metadata:
            raise ValueError(f"it has the key {key!r:.80} twice")
        metadata[key] = header.value(header.count(_U32))
    records: dict[str, Entry] = {}
    for _ in range(tensors if with_tensors else 0):
        if (name := header.string()) in records:
            raise ValueError(f"it has the tensor {name!r:.80} twice")
        records[name] = _record(header, f"{name!r:.80}", max_rank)

    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"its alignment is {alignment!r:.40}, which is no power of two")
    base, end = header.at + -header.at % alignment, 0
    for name, record in sorted(records.items(), key=lambda item: item[1].start):
        if record.start < end or record.start % alignment:
            raise ValueError(f"{name!r:.80} is misaligned, or overlaps the tensor before it")
        end = record.start + record.nbytes
        if base + end > header.file.size:
            raise ValueError(
                f"it has {header.file.size} bytes, but {name!r:.80} needs {base + end}"
            )
    return {name: r._replace(start=base + r.start) for name, r in records.items()}, metadata


def _record(header: _Header, label: str, max_rank: int) -> Entry:
    rank = header.count(_U32, f"dimensions for {label}", max_rank)
    shape = tuple(reversed([header.count(_U64) for _ in range(rank)]))
    kind, start = header.count(_U32), header.count(_U64)
    if kind not in TENSOR_TYPES:
        raise unknown(
            f"GGUF's type {_UNSERVED_TYPES.get(kind, 'of that id')} ({kind}), which {label} has",
            f"Use a file of {', '.join(TYPES)} or floats, such as the model's Q4_K_M",
        )
    name, weights, nbytes = TENSOR_TYPES[kind]
    if not shape or 0 in shape or shape[-1] % weights:
        raise ValueError(f"{label} has shape {shape}, but its rows must be whole blocks of {name}")
    return Entry(header.file.path, name, shape, start, math.prod(shape) // weights * nbytes)
