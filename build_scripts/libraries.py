"""Builds one variant of the native library for one platform."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

from build_scripts import toolkits
from build_scripts.common import ROOT, WORK, BuildError, Platform, Variant, run

Options = dict[str, str | Path]


def _first(folder: Path, *patterns: str) -> Path:
    for pattern in patterns:
        for path in sorted(folder.glob(pattern)):
            return path
    raise BuildError(f"{folder} holds no {' or '.join(patterns)}")


def _gnu_tool(platform: Platform, variant: Variant, name: str) -> Path:
    home = toolkits.compiler(platform, for_cpu=variant.family == "cpu")
    return home / "bin" / f"{platform.processor}-conda-linux-gnu-{name}"


def _platform_options(platform: Platform, variant: Variant) -> Options:
    options: Options = {
        "CMAKE_SYSTEM_NAME": platform.system,
        "CMAKE_SYSTEM_PROCESSOR": platform.processor,
    }
    if not platform.zig:
        return {**options, "CMAKE_C_COMPILER": _gnu_tool(platform, variant, "gcc")}
    wrapper = toolkits.compiler(platform) / "cc"
    command = shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", platform.zig])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o755)
    # Zig would build its C library anew to link each probe.
    options["CMAKE_TRY_COMPILE_TARGET_TYPE"] = "STATIC_LIBRARY"
    if platform.system == "Darwin":
        # CMake insists on this tool, though a library that keeps its name never needs it.
        options |= {
            "CMAKE_INSTALL_NAME_TOOL": "/bin/false",
            "CMAKE_BUILD_WITH_INSTALL_NAME_DIR": "ON",
        }
    stripped = {f"CMAKE_{kind}_LINKER_FLAGS": "-s" for kind in ("MODULE", "SHARED")}
    return {**options, **stripped, "CMAKE_C_COMPILER": wrapper}


def _cuda_options(platform: Platform, variant: Variant, architectures: str) -> Options:
    toolkit = toolkits.toolkit(variant)
    layouts = ("bin", "nvidia/cu*/bin", "usr/lib/nvidia-cuda-toolkit/bin")
    nvcc = _first(toolkit, *(f"{layout}/nvcc" for layout in layouts))
    runtime = _first(toolkits.cuda_runtime(platform, variant), "**/libcudart_static.a").parent
    flags = [f"-L{runtime}"]
    if (toolkit / "targets").is_dir():
        flags.append("-target-dir=x86_64-linux")  # its headers serve every processor
    return {
        "FEWBITS_CUDA": "ON",
        "FEWBITS_CUDA_ARCHITECTURES": architectures,
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_HOST_COMPILER": _gnu_tool(platform, variant, "g++"),
        "CMAKE_CUDA_FLAGS": shlex.join(flags),
    }


def _old_system(gcc: Path) -> list[str]:
    """Flags that make Clang use the C and C++ libraries of a conda GCC, and so an old glibc."""
    return [
        f"--sysroot={_first(gcc, '*/sysroot')}",
        f"--gcc-install-dir={_first(gcc, 'lib/gcc/*/*/crtbeginS.o').parent}",
        "-Wno-unused-command-line-argument",
    ]


def _xpu_options(toolkit: Path) -> Options:
    return {
        "FEWBITS_XPU": "ON",
        "CMAKE_C_COMPILER": _first(toolkit, "bin/*-linux-gnu-gcc"),  # of the same sysroot
        "CMAKE_CXX_COMPILER": toolkit / "bin/icpx",
        "CMAKE_CXX_FLAGS": shlex.join(_old_system(toolkit)),
    }


def _rocm_options(platform: Platform, variant: Variant, architectures: str) -> Options:
    toolkit = toolkits.toolkit(variant)
    return {
        "FEWBITS_ROCM": "ON",
        "FEWBITS_ROCM_ARCHITECTURES": architectures,
        "FEWBITS_ROCM_PATH": toolkit / "usr",
        "FEWBITS_ROCM_DEVICE_LIBS": _first(toolkit, "**/ocml.bc").parent,
        "CMAKE_CXX_COMPILER": f"clang++-{variant.clang}",
        "CMAKE_CXX_FLAGS": shlex.join([*_old_system(toolkits.compiler(platform)), "-fuse-ld=lld"]),
    }


def _installed_options(platform: Platform, variant: Variant, chosen: str) -> Options:
    """For the toolkit that this machine has, as AMD's images and the Windows job do."""
    if variant.family == "cuda":
        return {"FEWBITS_CUDA": "ON", "FEWBITS_CUDA_ARCHITECTURES": chosen}
    if variant.family == "rocm":
        compiler = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin/amdclang++")
        return {
            "FEWBITS_ROCM": "ON",
            "FEWBITS_ROCM_ARCHITECTURES": chosen,
            "CMAKE_CXX_COMPILER": compiler,
        }
    if variant.family == "xpu":
        compiler = "icx" if platform.system == "Windows" else "icpx"
        return {"FEWBITS_XPU": "ON", "CMAKE_C_COMPILER": "icx", "CMAKE_CXX_COMPILER": compiler}
    raise BuildError(f"--installed is for CUDA, ROCm and XPU libraries, not {variant.name}")


def _variant_options(platform: Platform, variant: Variant, chosen: str) -> Options:
    toolkit = toolkits.toolkit(variant)
    if variant.family == "cpu":
        return {"FEWBITS_CPU": "ON"}
    if variant.family == "xpu":
        return _xpu_options(toolkit)
    if variant.family == "rocm":
        return _rocm_options(platform, variant, chosen)
    options = _cuda_options(platform, variant, chosen)
    if variant.family == "hip-nvidia":
        options["FEWBITS_CUDA_THROUGH_HIP"] = toolkit / "usr/include"
    return options


def build(
    platform: Platform, variant: Variant, architectures: list[str], jobs: int, installed: bool
) -> Path:
    """Returns the library. A family that `architectures` does not mention gets all of its own."""
    is_amd = variant.family == "rocm"
    chosen = ";".join(name for name in architectures if name.startswith("gfx") == is_amd)
    options: Options = {"FEWBITS_CPU": "OFF", "FEWBITS_CUDA": "OFF"}
    usual = "" if platform.processor == "aarch64" else variant.architectures
    if variant.family == "cuda":
        options["FEWBITS_CUDA_PTX"] = "OFF" if usual and not chosen else "ON"
    chosen = chosen or usual or "all"
    if installed:
        options |= _installed_options(platform, variant, chosen)
    elif platform.needs_msvc(variant.name):
        raise BuildError(f"{variant.name} for Windows needs MSVC: build it there, with --installed")
    else:
        options |= {"FEWBITS_WERROR": "ON", **_platform_options(platform, variant)}
        options |= _variant_options(platform, variant, chosen)
    tree = WORK / ("installed-trees" if installed else "trees") / platform.name / variant.name
    output = platform.output(variant)
    shutil.rmtree(output, ignore_errors=True)
    run("cmake", "-S", ROOT, "-B", tree, "-GNinja", *(f"-D{k}={v}" for k, v in options.items()))
    run("cmake", "--build", tree, "--parallel", str(jobs), "--", "-k0")
    run("cmake", "--install", tree, "--prefix", tree / "stage")
    library = _first(tree / "stage", "fewbits/_lib/libfewbits_*")
    if platform.system == "Linux":
        strip = "strip" if installed else _gnu_tool(platform, variant, "strip")
        run(strip, "--strip-unneeded", library)
        # conda's compilers write their own folder there.
        run("patchelf", "--remove-rpath", library)
    output.mkdir(parents=True)
    return Path(shutil.move(library, output))
