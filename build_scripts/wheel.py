"""Assembles a wheel as cibuildwheel does, but with no container and for any platform."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from platform import machine

import tomllib

from build_scripts.common import ROOT, BuildError, Platform, Variant, run


def folder_for(platform: Platform, variants: list[Variant], output: Path) -> Path:
    """A slim wheel has the same file name as the full one, so each kind has its own folder."""
    names = sorted(variant.name for variant in variants)
    return output if names == sorted(platform.wheel) else output / "+".join(names)


def library_of(platform: Platform, variant: Variant) -> Path:
    for path in platform.output(variant).glob("libfewbits_*"):
        return path
    raise BuildError(f"{variant.name} is not built for {platform.name}: run the build step first")


def _retag(wheel: Path, tag: str) -> Path:
    run(
        sys.executable,
        "-m",
        "wheel",
        "tags",
        "--remove",
        f"--platform-tag={tag}",
        wheel,
        capture=True,
    )
    return wheel.with_name(f"{wheel.name.rpartition('-')[0]}-{tag}.whl")


def _glibc(name: str) -> int:
    """The minor version in a manylinux tag."""
    return int(name.partition("manylinux_2_")[2].partition("_")[0])


def _repair(platform: Platform, wheel: Path) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    command = project["tool"]["cibuildwheel"]["linux"]["repair-wheel-command"]
    folder = wheel.parent / "repaired"
    words = [word.format(dest_dir=folder, wheel=wheel) for word in shlex.split(command)]
    # auditwheel takes only this processor's tags. For another's it finds the oldest that fits.
    is_native = platform.processor == machine()
    run(
        sys.executable, "-m", *words, env={"AUDITWHEEL_PLAT": platform.tag if is_native else "auto"}
    )
    [repaired] = folder.iterdir()
    if _glibc(repaired.name) > _glibc(platform.tag):
        raise BuildError(f"{repaired.name} needs a newer glibc than {platform.tag} allows")
    return repaired if is_native else _retag(repaired, platform.tag)


def assemble(platform: Platform, variants: list[Variant], output: Path) -> Path:
    libraries = [library_of(platform, variant) for variant in variants]
    if len({library.name for library in libraries}) < len(libraries):
        raise BuildError("two of these variants give libraries of the same name")
    folder = folder_for(platform, variants, output)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for library in libraries:
            shutil.copy(library, scratch)
        building = ("--wheel", "--no-isolation", f"-Ccmake.define.FEWBITS_PREBUILT={scratch}")
        run(sys.executable, "-m", "build", *building, "--outdir", scratch, ROOT, capture=True)
        [wheel] = scratch.glob("*.whl")
        if platform.system == "Linux":  # only auditwheel may call a wheel manylinux
            wheel = _repair(platform, _retag(wheel, f"linux_{platform.processor}"))
        else:
            wheel = _retag(wheel, platform.tag)
        for stale in folder.glob(f"fewbits-*-{platform.tag}.whl"):
            stale.unlink()
        shutil.move(wheel, folder)
    return find(platform, variants, output)


def find(platform: Platform, variants: list[Variant], output: Path) -> Path:
    folder = folder_for(platform, variants, output)
    for path in folder.glob(f"fewbits-*-{platform.tag}.whl"):
        return path
    raise BuildError(f"{folder} holds no wheel for {platform.name}: run the assemble step first")
