"""Reads that all see one version of a file, and writes that replace a file whole."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from io import FileIO
from typing import BinaryIO

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import UINT8
from fewbits._errors import FormatError


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class PinnedFile:
    """A file as it was when opened. If it is written to meanwhile, reading fails.

    While open, it outlasts being replaced or removed. Once closed, it can still be read for as long
    as its path names the same version.
    """

    _file: FileIO | None = None

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would hang
            raise FormatError(f"{path} is not a regular file")
        self.path, self._lock = path, threading.Lock()
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        status = os.fstat(self._file.fileno())
        self.size, self._version = status.st_size, _version(status)

    def read(self, start: int, nbytes: int) -> HostArray:
        """A new uint8 array. The caller has checked that the range lies inside `size`."""
        data = np.empty(nbytes, UINT8)
        self.read_into(data, [(start, 0, nbytes)])
        return data

    def read_into(self, data: HostArray, pieces: Iterable[Sequence[int]]) -> None:
        """Each piece is a place in the file, and a start and a stop in `data`."""
        view = data.data
        with self._lock, contextlib.ExitStack() as stack:
            file = self._file or stack.enter_context(open(self.path, "rb", buffering=0))
            short = None
            for place, start, stop in pieces:
                file.seek(place)
                at = start
                while at < stop and (count := file.readinto(view[at:stop])):
                    at += count
                if at < stop:
                    short = place + stop - start
            self._require_same(os.fstat(file.fileno()))
        if short is not None:
            raise FormatError(f"{self.path} ends before byte {short}")

    def require_current(self) -> None:
        """Fails unless the path still names this version."""
        self._require_same(os.stat(self.path))

    def _require_same(self, status: os.stat_result) -> None:
        if _version(status) != self._version:
            raise FormatError(f"{self.path} changed while it was being read: try again")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    __del__ = close


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place if the block succeeds."""
    if os.path.exists(path) and not os.path.isfile(path):
        kind = IsADirectoryError if os.path.isdir(path) else OSError
        raise kind(f"{path} exists and is not a regular file")
    temporary = os.path.join(os.path.dirname(path), f".fewbits-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if os.path.exists(path):
                os.chmod(temporary, os.stat(path).st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, f"could not write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)
