"""The matrix, the folders that the scripts write to, and running a command."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
WORK = Path(os.environ.get("FEWBITS_BUILD_DIR") or ROOT / "build" / "wheels").resolve()


class BuildError(Exception):
    """A failure that is reported in one message, with no traceback."""


@dataclass(frozen=True)
class Variant:
    name: str
    conda: list[str] = field(default_factory=list)
    pypi: list[str] = field(default_factory=list)
    debian: list[str] = field(default_factory=list)
    suite: str = ""
    clang: int = 0
    loads_as: str = ""
    cross_runtime: str = ""
    architectures: str = ""
    image: str = ""
    windows: dict[str, str | list[str]] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return self.name.rstrip("0123456789.")

    @property
    def packages(self) -> str:
        """What it needs of the system, beyond what prepare-debian always installs."""
        tools = ("clang", "clang-tools", "lld") if self.clang else ()
        return " ".join(f"{tool}-{self.clang}" for tool in tools)


@dataclass(frozen=True)
class Platform:
    name: str
    tag: str
    runner: str
    system: str
    processor: str
    wheel: list[str]
    small: list[str]
    others: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    cpu_conda: list[str] = field(default_factory=list)
    zig: str = ""

    def variant(self, name: str) -> Variant:
        known = self.wheel + self.others
        if name not in known:
            raise BuildError(f"{self.name} has no variant {name!r}, only {', '.join(known)}")
        return Variant(name, **MATRIX["variants"][name])

    def needs_msvc(self, name: str) -> bool:
        """nvcc and Intel's compiler build for Windows only there, beside Microsoft's."""
        return self.system == "Windows" and name != "cpu"

    def output(self, variant: Variant) -> Path:
        """The folder that holds a variant's library once it is built."""
        return WORK / "libraries" / self.name / variant.name


MATRIX = tomllib.loads((ROOT / "wheels" / "matrix.toml").read_text(encoding="utf-8"))
PLATFORMS = {name: Platform(name, **facts) for name, facts in MATRIX["platforms"].items()}


def run(
    *command: str | Path,
    cwd: Path | None = None,
    env: dict[str, str] | None = None,
    capture: bool = False,
) -> str:
    """Runs a command, with `env` added to the environment. Returns its output if captured."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE if capture else sys.stderr,
            text=True,
        )
    except FileNotFoundError:
        raise BuildError(f"{words[0]} is not installed: see docs/wheels.md") from None
    if done.returncode:
        raise BuildError(f"{done.stdout or ''}{shlex.join(words)} exited with {done.returncode}")
    return done.stdout or ""
