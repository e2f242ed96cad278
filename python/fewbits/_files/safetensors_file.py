"""One safetensors file: the length of a JSON header in 8 bytes, the header, then the tensors.

The safetensors package is not used. It maps the whole file and opens it by name, so it fails under
a limit on address space and cannot pin one version of the file. It also writes only some dtypes.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import UINT8, Shape, named
from fewbits._errors import FormatError
from fewbits._files.pinned import PinnedFile

MAX_HEADER_BYTES = 100 * 10**6
METADATA = "__metadata__"

# The NumPy or ml_dtypes name of each, and its bits in a file.
_DTYPES = {
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {code: name for code, (name, _) in _DTYPES.items()}
_CODES = {name: code for code, name in DTYPE_NAMES.items()}
_BITS = {code: bits for code, (_, bits) in _DTYPES.items()}
_LFS_POINTER = b"version "


class Entry(NamedTuple):
    """Where a tensor lies."""

    file: str
    dtype: str  # as safetensors names it
    shape: Shape
    start: int  # in the file
    nbytes: int


class Stored(NamedTuple):
    """A tensor as a file holds it, which can be passed on without being understood."""

    dtype: str  # as safetensors names it
    shape: Shape  # in elements, even where several share a byte
    data: HostArray  # flat uint8

    @property
    def nbytes(self) -> int:
        return self.data.size

    @classmethod
    def of(cls, label: str, array: HostArray) -> Stored:
        """`array` is contiguous, and in native byte order."""
        if array.dtype.name not in _CODES:
            raise TypeError(f"{label} is {array.dtype}, which safetensors lacks")
        code = _CODES[array.dtype.name]
        data, bits = _little_endian(array).reshape(-1).view(UINT8), _BITS[code]
        if array.size * bits % 8:
            raise ValueError(f"{label} has {array.size} values of {bits} bits: not whole bytes")
        return cls(code, array.shape, _regroup(data, bits, 8) if bits < 8 else data)

    def array(self, label: str) -> HostArray:
        """Values of fewer than 8 bits get a byte each, as ml_dtypes holds them."""
        name, bits = _DTYPES[self.dtype]
        try:
            dtype = named(name)
        except TypeError:
            raise FormatError(f"{label} is {name}, which needs ml_dtypes 0.5 or later") from None
        data = _regroup(self.data, 8, bits) if bits < 8 else self.data
        try:
            return _little_endian(data.view(dtype).reshape(self.shape))
        except ValueError:
            raise FormatError(f"{label} has a shape beyond NumPy's limits") from None


def _little_endian(array: HostArray) -> HostArray:
    return array if sys.byteorder == "little" else array.byteswap()


def _regroup(fields: HostArray, bits: int, new_bits: int) -> HostArray:
    """Cuts a stream of bits, lowest first as in PyTorch and DLPack, into other fields."""
    group = math.lcm(bits, new_bits)
    word = np.min_scalar_type(2**group - 1)
    shifted = fields.reshape(-1, group // bits) << np.arange(0, group, bits, dtype=word)
    words = np.bitwise_or.reduce(shifted, axis=1, keepdims=True)
    cut = (words >> np.arange(0, group, new_bits, dtype=word)) & (2**new_bits - 1)
    return np.asarray(cut, UINT8).reshape(-1)


def read_header(file: PinnedFile) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries and the metadata. Every size and offset is checked against the file."""
    try:
        return _parse_header(file)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.path} is not a whole safetensors file: {error}") from None


def _parse_header(file: PinnedFile) -> tuple[dict[str, Entry], dict[str, str]]:
    opening = file.read(0, min(file.size, 8)).tobytes()
    if opening == _LFS_POINTER:
        raise ValueError("it is a Git LFS pointer. Fetch the weights with `git lfs pull`")
    base = 8 + int.from_bytes(opening, "little")
    if base > min(file.size, MAX_HEADER_BYTES):
        raise ValueError(f"its {file.size} bytes hold no header of at most {MAX_HEADER_BYTES}")
    header = json.loads(file.read(8, base - 8).tobytes().decode())
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata does not map names to text")
    entries = {key: _entry(file.path, base, key, item) for key, item in header.items()}
    end = base
    for key, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if entry.start != end:
            raise ValueError(f"{key!r} does not start where the tensor before it ends")
        end += entry.nbytes
    if end != file.size:
        raise ValueError(f"it has {file.size} bytes, but its header describes {end}")
    return entries, metadata


def _entry(path: str, base: int, key: str, item: Any) -> Entry:
    match item:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            if dtype not in _DTYPES:
                raise ValueError(f"{key!r} has the unknown dtype {dtype[:40]!r}")
            if len(shape) > 64 or math.prod(shape) * _BITS[dtype] != 8 * (end - begin):
                raise ValueError(f"the shape of {key!r} does not fit its {end - begin} bytes")
            return Entry(path, dtype, tuple(shape), base + begin, end - begin)
    raise ValueError(f"{key!r} lacks a valid dtype, shape or data_offsets")


def write(file: BinaryIO, tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """The widest dtypes come first, so that every tensor is aligned for readers that map it."""
    order = sorted(tensors, key=lambda key: (-_BITS[tensors[key].dtype], key))
    header: dict[str, object] = {METADATA: metadata}
    end = 0
    for key in order:
        dtype, shape, data = tensors[key]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + data.size]}
        end += data.size
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if 8 + len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the names need more than a header's {MAX_HEADER_BYTES} bytes")
    file.write(len(text).to_bytes(8, "little") + text)
    for key in order:
        file.write(tensors[key].data.data)
