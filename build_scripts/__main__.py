"""Installs toolkits, builds libraries, assembles them into a wheel and audits it."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from build_scripts import libraries, toolkits, wheel, workflows
from build_scripts.common import PLATFORMS, ROOT, BuildError, Platform

_STEPS = {
    "matrix": "print the matrix as GitHub Actions outputs",
    "install": "fetch the toolkits",
    "build": "build the libraries",
    "assemble": "put the libraries that were built into a wheel",
    "audit": "check that wheel",
    "all": "build, assemble and audit",
    "gate": "fail unless every GPU library of a release was tested",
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
    add("--wheel", type=Path, help="the one to audit; by default that of the assemble step")
    add("--installed", action="store_true", help="build with this machine's own GPU toolkit")
    add("--small", action="store_true", help="print the matrix of a pull request")
    add("--tested", type=Path, default=ROOT / "tested", help="the GPU jobs' records, for the gate")
    return parser


def _run(platform: Platform, options: argparse.Namespace) -> None:
    names = options.variants or [name for name in platform.wheel if not platform.needs_msvc(name)]
    if options.step not in ("install", "build"):
        names = ["cpu", *names]
    variants = [platform.variant(name) for name in dict.fromkeys(names)]
    for variant in variants:
        if options.step == "install":
            toolkits.compiler(platform, for_cpu=variant.family == "cpu")
            print(toolkits.toolkit(variant))
        elif options.step in ("build", "all"):
            architectures = options.architectures.replace(",", " ").split()
            print(
                libraries.build(platform, variant, architectures, options.jobs, options.installed)
            )
    if options.step in ("assemble", "all"):
        print(wheel.assemble(platform, variants, options.output))
    if options.step in ("audit", "all"):
        from build_scripts import audit  # the only step that imports a package from PyPI

        path = options.wheel or wheel.find(platform, variants, options.output)
        print(audit.audit(platform, variants, path))


def main() -> None:
    options = _parser().parse_intermixed_args()
    if options.step == "matrix":
        print(workflows.outputs(options.small))
        return
    able = [
        platform
        for platform in PLATFORMS.values()
        if set(options.variants) <= {*platform.wheel, *platform.others}
        and not any(map(platform.needs_msvc, options.variants))
    ]
    platforms = [PLATFORMS[options.platform]] if options.platform else able
    try:
        if options.installed and not options.platform:
            raise BuildError("--installed needs --platform, the one that this machine is")
        if options.step == "gate":
            workflows.require_tests(options.tested)
            return
        # With no platform that has them, the first one says which variants there are.
        for platform in platforms or PLATFORMS.values():
            _run(platform, options)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
