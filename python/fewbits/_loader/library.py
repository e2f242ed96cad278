"""Finds the native libraries, which sit in the package's _lib folder and nowhere else."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import threading
from typing import Any, NamedTuple

from fewbits._errors import BackendError, OutOfMemoryError
from fewbits._loader import elf

_HEADERS = ("fewbits.h", "fewbits_layers.h", "fewbits_training.h", "fewbits_fetch.h")
_FILE_NAME = re.compile(r"libfewbits_([a-z]+)(?:([0-9]+)\.([0-9]+))?\.(?:so|dylib|dll)")
_CONDITIONAL = re.compile(r"^#ifdef .*?^#endif", re.MULTILINE | re.DOTALL)
_OTHER_DIRECTIVE = re.compile(r"^#(?!define \w+ +-?\d).*$", re.MULTILINE)


class LibraryFile(NamedTuple):
    family: str
    version: tuple[int, ...]  # of the toolkit; empty for the CPU
    path: str

    @property
    def name(self) -> str:
        return self.family + ".".join(map(str, self.version))


class Backend:
    """One library on one target: all that a native call needs besides its arguments."""

    __slots__ = ("device", "ffi", "lib", "name", "target")

    def __init__(self, name: str, lib: Any, target: int, device: str) -> None:
        self.name = name  # such as "cpu-avx2" or "cuda13.0"
        self.lib = lib
        self.ffi = ffi()
        self.target = target
        self.device = device  # where the addresses given to it must be

    def last_error(self) -> str:
        return str(self.ffi.string(self.lib.fb_last_error()).decode(errors="replace"))

    def check(self, status: int) -> None:
        """Raises the exception that a call's status stands for."""
        if not status:
            return
        text = self.last_error()
        if status == self.lib.FB_BAD_ARGUMENT:
            raise ValueError(text)
        error = OutOfMemoryError if status == self.lib.FB_OUT_OF_MEMORY else BackendError
        raise error(f"{self.name}: {text}")


def folders() -> list[str]:
    # An editable install has two package folders: the sources, and the build's output.
    candidates = (os.path.join(path, "_lib") for path in sys.modules["fewbits"].__path__)
    return [folder for folder in candidates if os.path.isdir(folder)]


def installed(family: str) -> list[LibraryFile]:
    """The libraries of one family, newest toolkit first."""
    found = {}
    for folder in reversed(folders()):
        for name in os.listdir(folder):
            match = _FILE_NAME.fullmatch(name)
            if match and match[1] == family:
                version = (int(match[2]), int(match[3])) if match[2] else ()
                found[version] = LibraryFile(family, version, os.path.join(folder, name))
    return sorted(found.values(), reverse=True)


@functools.cache
def _parse_header() -> Any:
    import cffi

    for folder in folders():
        paths = [os.path.join(folder, name) for name in _HEADERS]
        if all(map(os.path.isfile, paths)):
            parsed = cffi.FFI()
            for path in paths:
                with open(path, encoding="utf-8") as header:
                    parsed.cdef(_OTHER_DIRECTIVE.sub("", _CONDITIONAL.sub("", header.read())))
            return parsed
    raise BackendError("the native libraries are not built: install fewbits with pip")


_header_lock = threading.Lock()


def ffi() -> Any:
    """The one FFI that all libraries share, so that a struct built for one serves another."""
    with _header_lock:
        return _parse_header()


@functools.cache
def open_library(path: str) -> tuple[Any, dict[str, Any]]:
    """A library and its description of itself. Opening one touches no driver."""
    if elf.is_cut_short(path):
        raise BackendError("it does not load (the file is cut short): reinstall fewbits")
    try:
        lib = ffi().dlopen(path)
        version = lib.fb_abi_version()
    except (OSError, AttributeError) as error:
        raise BackendError(f"it does not load ({error})") from None
    if version != lib.FB_ABI_VERSION:
        raise BackendError(
            f"it has ABI version {version} but the package needs {lib.FB_ABI_VERSION}: "
            "reinstall fewbits"
        )
    return lib, json.loads(ffi().string(lib.fb_describe()))
