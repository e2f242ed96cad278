"""What a long conversion has finished, kept beside its destination until that is whole.

    .fewbits-resume-*/          of one destination
        <digest>/               of the source's tensors and config, the text, and the settings
            <digest>            of a name: a safetensors file, which appears only once it is whole

So work that was made from anything else is never found, and a run by mistake destroys none.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fewbits import _files
from fewbits._errors import FormatError, printable

PREFIX = ".fewbits-resume-"


def _digest(pieces: Iterable[Any]) -> str:
    whole = hashlib.sha256()
    for piece in pieces:
        whole.update(hashlib.sha256(piece).digest())
    return whole.hexdigest()[:32]


class Journal:
    def __init__(self, destination: str, inputs: Iterable[Any]) -> None:
        """`inputs` are all that the work depends on, as buffers. They are read when needed."""
        target = Path(os.path.realpath(destination))
        self._home = target.parent / (PREFIX + _digest([os.fsencode(target.name)])[:12])
        self._inputs = inputs

    @functools.cached_property
    def _folder(self) -> Path:
        return self._home / _digest(self._inputs)

    def _path(self, name: str) -> Path:
        return self._folder / _digest([ascii(name).encode()])

    def has(self, name: str) -> bool:
        return os.path.isfile(self._path(name))

    def read(self, name: str) -> dict[str, Any] | None:
        """None unless it was written, and is whole."""
        try:
            return _files.load(self._path(name)) if self.has(name) else None
        except FormatError:
            return None

    def write(self, name: str, tensors: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        _files.save(self._path(name), tensors)

    @contextlib.contextmanager
    def until_done(self) -> Iterator[None]:
        """Success removes all that was kept for the destination."""
        try:
            yield
        except BaseException:
            if "_folder" in vars(self) and self._folder.is_dir():
                print(
                    "fewbits quantize: the same command will resume from "
                    f"{printable(str(self._home))}, which may also be deleted",
                    file=sys.stderr,
                )
            raise
        shutil.rmtree(self._home, ignore_errors=True)
