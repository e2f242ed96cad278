"""What must be known of a Linux shared library before it is loaded."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO, NamedTuple

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit and little-endian
_HEADER = struct.Struct("<32xQ16xH6x")  # where the segment table is, and its length
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
_TAG = struct.Struct("<qQ")
_LOAD, _DYNAMIC = 1, 2
_STRING_TABLE, _SONAME = 5, 14
_LONGEST_NAME = 255


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int


def _segments(file: BinaryIO) -> list[_Segment]:
    header = file.read(_HEADER.size)
    if not header.startswith(_MAGIC):
        return []
    start, count = _HEADER.unpack(header)
    file.seek(start)
    return [_Segment(*_SEGMENT.unpack(file.read(_SEGMENT.size))) for _ in range(count)]


def is_cut_short(path: str) -> bool:
    """The dynamic linker maps such a file without complaint, and the process dies of SIGBUS."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return any(s.kind == _LOAD and s.offset + s.size > size for s in _segments(file))
    except struct.error:
        return True
    except (OSError, ValueError):
        return False  # loading it will say what is wrong


def soname(path: str) -> str | None:
    """The name by which other libraries ask for this one, which need not be its file's."""
    try:
        with open(path, "rb") as file:
            segments = _segments(file)
            dynamic = next(s for s in segments if s.kind == _DYNAMIC)
            file.seek(dynamic.offset)
            tags = dict(_TAG.unpack(file.read(_TAG.size)) for _ in range(dynamic.size // _TAG.size))
            address = tags[_STRING_TABLE] + tags[_SONAME]
            home = next(
                s for s in segments if s.kind == _LOAD and 0 <= address - s.address < s.size
            )
            file.seek(home.offset + address - home.address)
            return os.fsdecode(file.read(_LONGEST_NAME).partition(b"\0")[0])
    except (OSError, ValueError, KeyError, StopIteration, struct.error):
        return None
