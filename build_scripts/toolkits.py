"""Unpacks compilers and toolkits under the build folder. Nothing is installed system-wide."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from build_scripts.common import WORK, BuildError, Platform, Variant, run

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _once(name: str, recipe: object, fill: Callable[[Path], None]) -> Path:
    """Fills a folder, unless an earlier run finished the same recipe there."""
    folder = WORK / "toolkits" / name
    stamp = folder / "recipe.txt"
    if not stamp.is_file() or stamp.read_text() != repr(recipe):
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        fill(folder)
        folder.mkdir(exist_ok=True)
        stamp.write_text(repr(recipe))
    return folder


def _conda(folder: Path, packages: list[str], *options: str) -> None:
    channel = ("--override-channels", "-c", "conda-forge")
    run("micromamba", "create", "-q", "-y", "-p", folder, *channel, *options, *packages)


def _debian_mirror() -> str:
    """DEBIAN_MIRROR, or the one that this machine's apt uses."""
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror
    query = ("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    if found := run(*query, capture=True).split():
        return found[0]
    raise BuildError("apt knows no Debian mirror: run apt-get update, or set DEBIAN_MIRROR")


def _debian(folder: Path, suite: str, packages: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        scratch.chmod(0o755)  # apt downloads as another user
        (scratch / "lists" / "partial").mkdir(parents=True)
        source = f"deb [arch=amd64 signed-by={_KEYRING}] {_debian_mirror()} {suite} main non-free\n"
        (scratch / "sources.list").write_text(source)
        (scratch / "status").touch()
        settings = {
            "Dir::Etc::SourceList": scratch / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": scratch / "lists",
            "Dir::State::Status": scratch / "status",
            "Dir::Cache": scratch,
            "Acquire::Languages": "none",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        run(*apt, "update", "--error-on=any")
        run(*apt, "download", *packages, cwd=scratch)
        for package in scratch.glob("*.deb"):
            run("dpkg-deb", "-x", package, folder)


def _relocate_debian_cuda(folder: Path) -> None:
    """Debian's nvcc expects to be in /usr, and brings wrappers that choose its own GCC."""
    home = folder / "usr/lib/nvidia-cuda-toolkit"
    for wrapper in ("gcc", "g++"):
        (home / "bin" / wrapper).unlink()
    # CMake recognises a toolkit by this folder.
    (folder / "usr/nvvm").symlink_to(home)
    profile = home / "bin" / "nvcc.profile"
    profile.unlink(missing_ok=True)
    libraries = folder / "usr/lib/x86_64-linux-gnu"
    profile.write_text(
        f"TOP = {folder}/usr\n"
        f"NVVMIR_LIBRARY_DIR = {folder}/usr/nvvm/libdevice\n"
        f"PATH += {home}/bin:{folder}/usr/bin:\n"
        f"LD_LIBRARY_PATH += {libraries}:\n"
        f'INCLUDES += "-I{folder}/usr/include"\n'
        f'LIBRARIES =+ $(_SPACE_) "-L{libraries}/stubs" "-L{libraries}"\n'
    )


def compiler(platform: Platform, *, for_cpu: bool = False) -> Path:
    """The folder of the platform's own C and C++ compilers; empty if Zig serves it."""
    name, packages = platform.name, platform.conda
    if for_cpu and platform.cpu_conda:
        name, packages = f"{name}-cpu", platform.cpu_conda

    def fill(folder: Path) -> None:
        if packages:
            _conda(folder, packages)

    return _once(name, packages, fill)


def toolkit(variant: Variant) -> Path:
    def fill(folder: Path) -> None:
        if variant.conda:
            # ROCm's device libraries would bring a whole LLVM with them.
            _conda(folder, variant.conda, *(["--no-deps"] if variant.family == "rocm" else []))
        if variant.pypi:
            run(sys.executable, "-m", "pip", "install", "-q", "--target", folder, *variant.pypi)
        if variant.debian:
            _debian(folder, variant.suite, variant.debian)
        if variant.debian and variant.family == "cuda":
            _relocate_debian_cuda(folder)

    return _once(variant.name, (variant.conda, variant.pypi, variant.suite, variant.debian), fill)


def cuda_runtime(platform: Platform, variant: Variant) -> Path:
    """A folder that has the static CUDA runtime for the platform's processor."""
    if platform.processor == "x86_64":
        return toolkit(variant)

    def fill(folder: Path) -> None:
        foreign = ("--only-binary=:all:", f"--platform=manylinux2014_{platform.processor}")
        pip = (sys.executable, "-m", "pip", "install", "-q", "--no-deps")
        run(*pip, *foreign, "--target", folder, variant.cross_runtime)

    return _once(f"{variant.name}-{platform.processor}", variant.cross_runtime, fill)
