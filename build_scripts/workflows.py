"""What the GitHub workflows ask of the matrix: which jobs to run, and whether to publish."""

from __future__ import annotations

import json
from pathlib import Path

from build_scripts.common import MATRIX, PLATFORMS, BuildError, Platform


def _job(platform: Platform, name: str, architectures: str) -> dict[str, object]:
    variant = platform.variant(name)
    job = {"platform": platform.name, "variant": name, "architectures": architectures}
    if platform.needs_msvc(name):
        return {**job, "host": "windows", **variant.windows}
    if variant.image:
        return {**job, "host": "image", "image": variant.image}
    return {**job, "host": "debian", "packages": variant.packages}


def outputs(small: bool) -> str:
    """One line of JSON for each kind of job."""
    architectures = MATRIX["small_architectures"] if small else ""
    builds, wheels = [], []
    for platform in PLATFORMS.values():
        shipped = platform.small if small else platform.wheel
        for name in shipped if small else shipped + platform.others:
            builds.append({**_job(platform, name, architectures), "shipped": name in shipped})
        wheels.append(
            {"platform": platform.name, "runner": platform.runner, "variants": " ".join(shipped)}
        )
    return f"builds={json.dumps(builds)}\nwheels={json.dumps(wheels)}"


def require_tests(records: Path) -> None:
    """A GPU job that passes leaves a file named for its platform and library."""
    shipped = [f"{p.name}-{name}" for p in PLATFORMS.values() for name in p.wheel if name != "cpu"]
    if untested := [name for name in shipped if not (records / name).is_file()]:
        raise BuildError(
            f"no GPU tested {', '.join(untested)}. Add runners to GPU_RUNNERS, or run the workflow "
            "on this tag with publish_untested"
        )
