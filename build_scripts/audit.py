"""Checks that a wheel holds what it should, and needs nothing that a user may lack."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import lief

from build_scripts import wheel
from build_scripts.common import MATRIX, ROOT, BuildError, Platform, Variant, run

_SYSTEM_LIBRARIES = {
    "Linux": r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux-[-\w]+\.so\.\d",
    "Windows": r"(?i:kernel32\.dll|api-ms-win-crt-[-\w]+\.dll)",
    "Darwin": r"/usr/lib/libSystem\.B\.dylib",
}
# The loader brings the vendor's runtime in first, and SYCL's brings C++'s with it.
_RUNTIMES = {"rocm": ("libamdhip64.so.",), "xpu": ("libsycl.so.", "libstdc++.so.", "libgcc_s.so.")}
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
    header = (ROOT / "native/include/fewbits.h").read_text(encoding="utf-8")
    declared = set(re.findall(r"^\w[\w *]* (fb_\w+)\(", header, re.MULTILINE))
    found = _linkage(path)
    family = path.stem.removeprefix("libfewbits_").rstrip("0123456789.")
    declared |= _FAMILY_EXPORTS.get(family, set())
    runtimes = _RUNTIMES.get(family, ())
    foreign = [
        name
        for name in found.needs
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


def _require_old_glibc(platform: Platform, path: Path, scratch: Path) -> None:
    """Has auditwheel tag an untagged copy. Only its `repair` can leave the runtimes out."""
    untagged = scratch / path.name.replace(platform.tag, f"linux_{platform.processor}")
    shutil.copy(path, untagged)
    excluded = [f"--exclude={names[0]}*" for names in _RUNTIMES.values()]
    run(sys.executable, "-m", "auditwheel", "repair", "-w", scratch / "tagged", *excluded, untagged)
    [tagged] = (scratch / "tagged").iterdir()
    earned, claimed = (
        min(map(int, re.findall(r"manylinux_2_(\d+)", name))) for name in (tagged.name, path.name)
    )
    if earned > claimed:
        raise BuildError(f"{path.name} fails its audit: it needs manylinux_2_{earned}")


def _require_self_contained(path: Path, scratch: Path) -> None:
    """Has delocate check a macOS wheel's processor, system version and dependencies."""
    tools = scratch / "tools"
    tools.mkdir()
    # LLVM's tools stand in for Apple's. Its otool lacks -m, which only concerns archives.
    drop_m = 'for word; do shift; [ "$word" = -m ] || set -- "$@" "$word"; done'
    for name in ("otool", "lipo", "install_name_tool"):
        real = f"llvm-{name.replace('_', '-')}-{MATRIX['llvm']}"
        if not shutil.which(real):
            raise BuildError(f"{real} is not installed: see docs/wheels.md")
        (tools / name).write_text(f'#!/bin/sh\n{drop_m}\nexec {real} "$@"\n')
        (tools / name).chmod(0o755)
    command = (sys.executable, "-m", "delocate.cmd.delocate_wheel", "--require-archs", "arm64")
    search = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    run(*command, "-w", scratch / "tagged", path, env=search)
    [tagged] = (scratch / "tagged").iterdir()
    with zipfile.ZipFile(tagged) as archive:
        if tagged.name != path.name or any(".dylibs/" in name for name in archive.namelist()):
            raise BuildError(f"{path.name} fails its audit: delocate changes it")


def audit(platform: Platform, variants: list[Variant], output: Path) -> str:
    path = wheel.find(platform, variants, output)
    megabytes, most = path.stat().st_size / 1e6, MATRIX["most_megabytes"]
    problems = [f"it takes {megabytes:.1f} MB, over the limit of {most}"] * (megabytes > most)
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(path) as archive:
        scratch = Path(name)
        archive.extractall(scratch)
        libraries = sorted(scratch.glob("fewbits/_lib/libfewbits_*"))
        held = [library.stem.removeprefix("libfewbits_") for library in libraries]
        wanted = sorted(variant.loads_as or variant.name for variant in variants)
        if held != wanted:
            problems.append(f"it holds {', '.join(held)} in place of {', '.join(wanted)}")
        if not (scratch / "fewbits/_lib/fewbits.h").is_file():
            problems.append("it lacks fewbits.h")
        problems += [problem for library in libraries for problem in _problems(platform, library)]
        if problems:
            raise BuildError("\n  ".join([f"{path.name} fails its audit:", *problems]))
        if platform.system == "Linux":
            _require_old_glibc(platform, path, scratch)
        elif platform.system == "Darwin":
            _require_self_contained(path, scratch)
    return f"{path.name}: {', '.join(held)}; {megabytes:.1f} MB; passed"
