"""The wheel scripts, as far as they go without fetching a toolkit."""

import importlib
import json
import sys
import zipfile
from pathlib import Path

import pytest
from children import run
from fewbits._loader import library
from stand_in import compile_library

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="the scripts need tomllib")


@pytest.fixture
def scripts(tmp_path):
    def call(*arguments):
        return run("-m", "build_scripts", *arguments, folder=ROOT, FEWBITS_BUILD_DIR=str(tmp_path))

    return call


def test_the_matrix_and_the_support_table_list_the_same_libraries(scripts):
    outputs = dict(line.split("=", 1) for line in scripts("matrix").stdout.splitlines())
    builds = {(build["platform"], build["variant"]) for build in json.loads(outputs["builds"])}
    rows = [
        line.split("|") for line in (ROOT / "docs/platforms.md").read_text("utf-8").splitlines()
    ]
    listed = {
        (row[1].strip(" `"), name)
        for row in rows
        if len(row) > 3
        for name in row[2].split("`")[1::2]
    }
    assert ("linux-x86_64", "cpu") in builds
    assert listed == builds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "cuda9"], "has no variant 'cuda9', only cpu, cuda11.8"),
        (["build", "rocm6.4", "--platform", "macos-arm64"], "macos-arm64 has no variant"),
        (["assemble", "cuda13.0"], "cpu is not built for linux-x86_64"),
    ],
)
def test_refusals(scripts, tmp_path, arguments, message):
    done = scripts(*arguments)
    assert done.returncode == 1
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_audit_names_every_fault(need, monkeypatch, tmp_path):
    need("lief")
    monkeypatch.syspath_prepend(ROOT)
    audit, common = (importlib.import_module(f"build_scripts.{m}") for m in ("audit", "common"))
    flags = ("-Wl,-rpath,/somewhere,--no-as-needed", library.installed("cpu")[0].path)
    faulty = compile_library(tmp_path / "faulty.so", "int stray(void) { return 0; }", *flags)
    platform = common.PLATFORMS["linux-x86_64"]
    with zipfile.ZipFile(tmp_path / f"fewbits-0-py3-none-{platform.tag}.whl", "w") as archive:
        archive.write(faulty, "fewbits/_lib/libfewbits_cpu.so")
    faults = (
        "holds cpu in place.*lacks fewbits.h.*not export fb_abi_version.*stray.*needs.*somewhere"
    )
    with pytest.raises(common.BuildError, match=f"(?s){faults}"):
        audit.audit(platform, [platform.variant(name) for name in platform.wheel], tmp_path)
