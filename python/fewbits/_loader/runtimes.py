"""Finds the vendor runtimes that the ROCm and XPU libraries link to, on Linux.

Once a runtime is in the process, the dynamic linker gives it to every library that asks for its
soname. Two copies would each have their own streams and memory, so a second is never loaded.
"""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from fewbits._errors import BackendError
from fewbits._loader import elf

_MAPS = "/proc/self/maps"
_LINKER_SETTINGS = "/etc/ld.so.conf.d/*.conf"
_SYSTEM_FOLDERS = ("/usr/local/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib")

_lock = threading.Lock()


class Runtime(NamedTuple):
    title: str  # "HIP"
    stem: str  # "amdhip64", for libamdhip64.so.6
    wheels: tuple[str, ...] = ()  # where pip puts it, relative to site-packages
    variables: tuple[str, ...] = ()  # each names a folder that has it in lib/
    system: tuple[str, ...] = ()  # where its own installer puts it


def loaded(runtime: Runtime) -> list[str]:
    """The copies that are in this process already."""
    pattern = re.compile(rf" (/.*/lib{re.escape(runtime.stem)}(?:-[0-9a-f]+)?\.so[-.0-9a-z]*)")
    return list(dict.fromkeys(m[1] for line in _lines(_MAPS) if (m := pattern.search(line))))


def major_of(runtime: Runtime, path: str) -> int | None:
    match = re.fullmatch(rf"lib{re.escape(runtime.stem)}\.so\.([0-9]+)", elf.soname(path) or "")
    return int(match[1]) if match else None


def folders(runtime: Runtime) -> list[str]:
    """Where to look, in order: pip's wheels, conda, the variables, the system."""
    here = os.path.realpath(os.curdir) if os.path.exists(os.curdir) else None
    # `python -m` puts the working directory on sys.path.
    sites = [path for path in map(str, sys.path) if os.path.realpath(path) != here]
    roots = [
        sys.prefix,
        *(os.environ.get(name, "") for name in ("CONDA_PREFIX", *runtime.variables)),
    ]
    found = [
        *(os.path.join(site, wheel) for site in sites for wheel in runtime.wheels),
        *(os.path.join(root, "lib") for root in roots if root != "/usr"),
        *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep),
        *runtime.system,
        *(line.strip() for path in sorted(glob.glob(_LINKER_SETTINGS)) for line in _lines(path)),
        *_SYSTEM_FOLDERS,
    ]
    return list(dict.fromkeys(filter(os.path.isabs, found)))


def load(runtime: Runtime, *majors: int) -> str:
    """Makes sure that one of these major versions is in the process, and returns its path."""
    wanted = " or ".join(f"lib{runtime.stem}.so.{major}" for major in majors)
    with _lock:
        if present := loaded(runtime):
            for path in present:
                if major_of(runtime, path) in majors:
                    return path
            raise BackendError(
                f"it needs {wanted}, but this process already uses another {runtime.title} "
                f"runtime ({present[0]})"
            )
        problems = []
        for path in _files(runtime):
            if elf.is_cut_short(path):
                problems.append(f"{path} is cut short")
            elif major_of(runtime, path) not in majors:
                problems.append(f"{path} is another version")
            else:
                try:
                    ctypes.CDLL(path)  # which, unlike cffi, never unloads it
                    return path
                except OSError as error:
                    problems.append(f"{path} does not load: {error}")
    places = ", ".join(("pip's wheels", "conda", *runtime.variables, "the system's folders"))
    why = "; ".join(problems) or f"looked in {places}"
    raise BackendError(f"there is no {runtime.title} runtime {wanted} ({why})")


def _files(runtime: Runtime) -> Iterator[str]:
    seen = set()
    for folder in folders(runtime):
        pattern = os.path.join(glob.escape(folder), f"lib{runtime.stem}.so*")
        for path in sorted(glob.glob(pattern), reverse=True):
            real = os.path.realpath(path)
            if re.search(r"\.so[.0-9]*$", path) and real not in seen:
                seen.add(real)
                yield path


def _lines(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).splitlines()
    except OSError:
        return []
