"""Installs toolkits, builds libraries, assembles them into a wheel and audits it."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from build_scripts import libraries, toolkits, wheel
from build_scripts.common import MATRIX, PLATFORMS, ROOT, BuildError, Platform

_STEPS = {
    "matrix": "print the matrix as GitHub Actions outputs",
    "install": "fetch the toolkits",
    "build": "build the libraries",
    "assemble": "put the libraries that were built into a wheel",
    "audit": "check that wheel",
    "all": "build, assemble and audit",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m build_scripts", description=__doc__)
    add = parser.add_argument
    add("step", choices=_STEPS, help="; ".join(f"{k}: {v}" for k, v in _STEPS.items()))
    add("variants", nargs="*", help="such as cpu or cuda12.8; by default those of the full wheel")
    add("--platform", choices=PLATFORMS, help="by default each one that has the variants")
    add("--architectures", default="", help="such as 80,90,gfx942; by default all")
    add("--jobs", type=int, default=os.cpu_count() or 1)
    add("--output", type=Path, default=ROOT / "dist", help="the folder for wheels")
    return parser


def _print_matrix() -> None:
    builds = [
        {"platform": platform.name, "variant": name, "packages": platform.variant(name).packages}
        for platform in PLATFORMS.values()
        for name in platform.wheel + platform.others
    ]
    runners = [{"name": p.name, "runner": p.runner} for p in PLATFORMS.values()]
    for key, value in {
        "builds": builds,
        "platforms": runners,
        "pythons": MATRIX["pythons"],
    }.items():
        print(f"{key}={json.dumps(value)}")


def _run(platform: Platform, options: argparse.Namespace) -> None:
    names = options.variants or platform.wheel
    if options.step not in ("install", "build"):
        names = ["cpu", *names]
    variants = [platform.variant(name) for name in dict.fromkeys(names)]
    for variant in variants:
        if options.step == "install":
            toolkits.compiler(platform, for_cpu=variant.family == "cpu")
            print(toolkits.toolkit(variant))
        elif options.step in ("build", "all"):
            architectures = options.architectures.replace(",", " ").split()
            print(libraries.build(platform, variant, architectures, options.jobs))
    if options.step in ("assemble", "all"):
        print(wheel.assemble(platform, variants, options.output))
    if options.step in ("audit", "all"):
        from build_scripts import audit  # the only step that imports a package from PyPI

        print(audit.audit(platform, variants, options.output))


def main() -> None:
    options = _parser().parse_intermixed_args()
    if options.step == "matrix":
        _print_matrix()
        return
    able = [p for p in PLATFORMS.values() if set(options.variants) <= {*p.wheel, *p.others}]
    platforms = [PLATFORMS[options.platform]] if options.platform else able
    try:
        # With no platform that has them, the first one says which variants there are.
        for platform in platforms or PLATFORMS.values():
            _run(platform, options)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
