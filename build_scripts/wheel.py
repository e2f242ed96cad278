"""Assembles a wheel as cibuildwheel does, but with no container and for any platform."""

from __future__ import annotations

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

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


def _repair(platform: Platform, wheel: Path, folder: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    command = project["tool"]["cibuildwheel"]["linux"]["repair-wheel-command"]
    words = [word.format(dest_dir=folder, wheel=wheel) for word in shlex.split(command)]
    policy = platform.tag.removesuffix(f"_{platform.processor}")
    run(sys.executable, "-m", *words, env={"AUDITWHEEL_PLAT": policy})


def assemble(platform: Platform, variants: list[Variant], output: Path) -> Path:
    libraries = [library_of(platform, variant) for variant in variants]
    if len({library.name for library in libraries}) < len(libraries):
        raise BuildError("two of these variants give libraries of the same name")
    folder = folder_for(platform, variants, output)
    folder.mkdir(parents=True, exist_ok=True)
    is_linux = platform.system == "Linux"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for library in libraries:
            shutil.copy(library, scratch)
        building = ("--wheel", "--no-isolation", f"-Ccmake.define.FEWBITS_PREBUILT={scratch}")
        run(sys.executable, "-m", "build", *building, "--outdir", scratch, ROOT, capture=True)
        # Only auditwheel may call a wheel manylinux.
        tag = f"linux_{platform.processor}" if is_linux else platform.tag
        tagging = ("wheel", "tags", "--remove", f"--platform-tag={tag}", *scratch.glob("*.whl"))
        run(sys.executable, "-m", *tagging, capture=True)
        [wheel] = scratch.glob("*.whl")
        for stale in folder.glob(f"fewbits-*-{platform.tag}.whl"):
            stale.unlink()
        if is_linux:
            _repair(platform, wheel, folder)
        else:
            shutil.move(wheel, folder)
    return find(platform, variants, output)


def find(platform: Platform, variants: list[Variant], output: Path) -> Path:
    folder = folder_for(platform, variants, output)
    for path in folder.glob(f"fewbits-*-{platform.tag}.whl"):
        return path
    raise BuildError(f"{folder} holds no wheel for {platform.name}: run the assemble step first")
