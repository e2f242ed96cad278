"""Checks that a wheel holds what it should, and needs nothing that a user may lack."""

from __future__ import annotations

import re
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import lief

from build_scripts.common import MATRIX, ROOT, BuildError, Platform, Variant

_SYSTEM_LIBRARIES = {
    "Linux": r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux-[-\w]+\.so\.\d",
    "Windows": r"(kernel32|advapi32|user32|ntdll|api-ms-win-[-\w]+)\.dll",
    "Darwin": r"/usr/lib/libsystem\.b\.dylib",
}
# The loader brings the vendor's runtime in first, and SYCL's brings those of C++ and of Intel.
_RUNTIMES = {
    "rocm": ("libamdhip64.so.",),
    "xpu": (
        *("libsycl.so.", "libstdc++.so.", "libgcc_s.so."),
        *("sycl", "msvcp140", "vcruntime140", "libmmd.", "svml_dispmd."),
    ),
}
_HEADERS = sorted(ROOT.glob("native/include/*.h"))
_FAMILY_EXPORTS = {"xpu": {"fb_xpu_device_count", "fb_xpu_describe_device"}}
# Apple's linker, and Zig's, add these to every library.
_LINKER_SYMBOLS = {"_mh_dylib_header", "_mh_bundle_header", "__dso_handle"}
# Start-up code that Zig exports from every DLL. Windows looks names up per DLL, so none can clash.
_MINGW_SYMBOLS = {"_CRT_INIT", "__mingw_module_is_dll", "atexit"}


class Linkage(NamedTuple):
    processor: str
    exports: set[str]
    needs: list[str]
    search_paths: list[str]


def _linkage(path: Path) -> Linkage:
    binary = lief.parse(str(path))
    if isinstance(binary, lief.ELF.Binary):
        entries = binary.dynamic_entries
        return Linkage(
            binary.header.machine_type.name,
            {str(symbol.name) for symbol in binary.dynamic_symbols if symbol.exported},
            [str(name) for name in binary.libraries],
            [str(entry) for entry in entries if entry.tag.name in ("RPATH", "RUNPATH")],
        )
    if isinstance(binary, lief.PE.Binary):
        exports = {str(function.name) for function in binary.exported_functions} - _MINGW_SYMBOLS
        return Linkage(binary.header.machine.name, exports, list(map(str, binary.libraries)), [])
    if isinstance(binary, lief.MachO.Binary):
        return Linkage(
            binary.header.cpu_type.name,
            {str(symbol.name)[1:] for symbol in binary.exported_symbols} - _LINKER_SYMBOLS,
            [entry.name for entry in binary.libraries if entry.command.name != "ID_DYLIB"],
            [entry.path for entry in binary.rpaths],
        )
    raise BuildError(f"{path.name} is not a library")


def _problems(platform: Platform, path: Path) -> list[str]:
    header = "".join(each.read_text(encoding="utf-8") for each in _HEADERS)
    declared = set(re.findall(r"^\w[\w *]* (fb_\w+)\(", header, re.MULTILINE))
    found = _linkage(path)
    family = path.stem.removeprefix("libfewbits_").rstrip("0123456789.")
    declared |= _FAMILY_EXPORTS.get(family, set())
    runtimes = _RUNTIMES.get(family, ())
    foreign = [
        name
        for name in map(str.lower, found.needs)
        if not re.fullmatch(_SYSTEM_LIBRARIES[platform.system], name)
        and not name.startswith(runtimes)
    ]
    faults = {
        "is built for": [found.processor] * (found.processor != platform.processor.upper()),
        "does not export": declared - found.exports,
        "also exports": found.exports - declared,
        "needs": foreign,
        "searches": found.search_paths,
    }
    return [f"{path.name} {what} {', '.join(sorted(of))}" for what, of in faults.items() if of]


def audit(platform: Platform, variants: list[Variant], path: Path) -> str:
    megabytes, most = path.stat().st_size / 1e6, MATRIX["most_megabytes"]
    problems = [f"it takes {megabytes:.1f} MB, over the limit of {most}"] * (megabytes > most)
    if not path.name.endswith(f"-py3-none-{platform.tag}.whl"):
        problems.append(f"its tag is not py3-none-{platform.tag}")
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(path) as archive:
        scratch = Path(name)
        archive.extractall(scratch)
        libraries = sorted(scratch.glob("fewbits/_lib/libfewbits_*"))
        held = [library.stem.removeprefix("libfewbits_") for library in libraries]
        wanted = sorted(variant.loads_as or variant.name for variant in variants)
        if held != wanted:
            problems.append(f"it holds {', '.join(held)} in place of {', '.join(wanted)}")
        names = [header.name for header in _HEADERS]
        problems += [f"it lacks {n}" for n in names if not (scratch / "fewbits/_lib" / n).is_file()]
        problems += [problem for library in libraries for problem in _problems(platform, library)]
        if problems:
            raise BuildError("\n  ".join([f"{path.name} fails its audit:", *problems]))
    return f"{path.name}: {', '.join(held)}; {megabytes:.1f} MB; passed"
