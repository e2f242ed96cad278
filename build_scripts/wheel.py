"""Assembles a wheel from the Python package and libraries that were built earlier."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path

from build_scripts.common import ROOT, BuildError, Platform, Variant, run


def folder_for(platform: Platform, variants: list[Variant], output: Path) -> Path:
    """A slim wheel has the same file name as the full one, so each kind has its own folder."""
    names = sorted(variant.name for variant in variants)
    return output if names == sorted(platform.wheel) else output / "+".join(names)


def library_of(platform: Platform, variant: Variant) -> Path:
    for path in platform.output(variant).glob("libfewbits_*"):
        return path
    raise BuildError(f"{variant.name} is not built for {platform.name}: run the build step first")


def assemble(platform: Platform, variants: list[Variant], output: Path) -> Path:
    libraries = [library_of(platform, variant) for variant in variants]
    if len({library.name for library in libraries}) < len(libraries):
        raise BuildError("two of these variants give libraries of the same name")
    python = (sys.executable, "-m")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The project's own build backend writes the metadata, with no CMake run.
        bare = ("--wheel", "--no-isolation", "-Cwheel.cmake=false", "-Cwheel.platlib=true")
        run(*python, "build", *bare, "--outdir", scratch, ROOT, capture=True)
        run(
            *python, "wheel", "unpack", "-d", scratch / "tree", *scratch.glob("*.whl"), capture=True
        )
        [tree] = (scratch / "tree").iterdir()
        target = tree / "fewbits" / "_lib"
        shutil.rmtree(target, ignore_errors=True)  # a developer's own build
        target.mkdir()
        for path in (ROOT / "native/include/fewbits.h", *libraries):
            shutil.copy(path, target)
        [facts] = tree.glob("*.dist-info/WHEEL")
        kept = [line for line in facts.read_text().splitlines() if line and line[:4] != "Tag:"]
        facts.write_text("\n".join([*kept, f"Tag: py3-none-{platform.tag}", ""]))
        folder = folder_for(platform, variants, output)
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob(f"fewbits-*-{platform.tag}.whl"):
            stale.unlink()
        run(*python, "wheel", "pack", "-d", folder, tree, capture=True)
    return find(platform, variants, output)


def find(platform: Platform, variants: list[Variant], output: Path) -> Path:
    folder = folder_for(platform, variants, output)
    for path in folder.glob(f"fewbits-*-{platform.tag}.whl"):
        return path
    raise BuildError(f"{folder} holds no wheel for {platform.name}: run the assemble step first")
