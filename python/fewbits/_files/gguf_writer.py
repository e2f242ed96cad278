"""Writes one GGUF file. Its header comes first, and then its tensors in any order."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import Shape
from fewbits._files.gguf_file import ALIGNMENT, ARRAY, MAGIC, NUMBERS, STRING, TENSOR_TYPES

_TYPES = {name: (number, *sizes) for number, (name, *sizes) in TENSOR_TYPES.items()}
_KINDS = {np.dtype(number.format): kind for kind, number in NUMBERS.items()}


def nbytes_of(dtype: str, shape: Shape) -> int:
    _, weights, nbytes = _TYPES[dtype]
    return math.prod(shape) // weights * nbytes


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def typed(value: Any) -> Any:
    """A list of numbers as the array that llama.cpp expects, and that a reader would give."""
    if not isinstance(value, list) or not value or isinstance(value[0], str):
        return value
    return np.array(value, {bool: "?", int: "<i4", float: "<f4"}[type(value[0])])


def _value(value: Any) -> bytes:
    """With its type. A lone number has 32 bits, and an integer no sign, if that holds it."""
    if isinstance(value := typed(value), str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _KINDS[value.dtype], len(value)) + value.tobytes()
    if not isinstance(value, np.generic):
        integer = np.uint32 if 0 <= value < 2**32 else np.int64
        value = {bool: np.bool_, int: integer, float: np.float32}[type(value)](value)
    data: bytes = value.tobytes()
    return struct.pack("<I", _KINDS[value.dtype]) + data


class GgufWriter:
    """`tensors` has the type and shape of each, with rows last."""

    def __init__(
        self, file: BinaryIO, metadata: Mapping[str, Any], tensors: Mapping[str, tuple[str, Shape]]
    ) -> None:
        self._file, self.nbytes = file, 0
        self._left: dict[str, tuple[int, int]] = {}  # of each tensor, the range yet to be written
        header = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
        header += (_string(key) + _value(value) for key, value in metadata.items())
        start = 0
        for name, (dtype, shape) in tensors.items():
            record = len(shape), *reversed(shape), _TYPES[dtype][0], start
            header.append(_string(name) + struct.pack(f"<I{len(shape)}QIQ", *record))
            nbytes = nbytes_of(dtype, shape)
            self._left[name], self.nbytes = (start, start + nbytes), self.nbytes + nbytes
            start += nbytes + -nbytes % ALIGNMENT
        size = file.write(b"".join(header))
        self._base = size + -size % ALIGNMENT
        self._size = self._base + start

    def add(self, name: str, data: HostArray) -> None:
        """The tensor's next bytes."""
        start, stop = self._left[name]
        if start + data.nbytes > stop:
            raise ValueError(f"{name!r} has more than the bytes that its shape gives it")
        self._file.seek(self._base + start)
        self._file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
        self._left[name] = start + data.nbytes, stop

    def finish(self) -> None:
        if short := [name for name, (start, stop) in self._left.items() if start != stop]:
            raise ValueError(f"{short[0]!r} has fewer than the bytes that its shape gives it")
        self._file.truncate(self._size)
