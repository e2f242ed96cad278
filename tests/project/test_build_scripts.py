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


def jobs(scripts, *options):
    lines = (line.split("=", 1) for line in scripts("matrix", *options).stdout.splitlines())
    outputs = {name: json.loads(text) for name, text in lines}
    return {(job["platform"], job["variant"]): job for job in outputs["builds"]}, outputs["wheels"]


@pytest.mark.parametrize("options", [[], ["--small"]])
def test_each_wheel_gets_the_libraries_that_its_audit_expects(scripts, options):
    builds, wheels = jobs(scripts, *options)
    expected = {(wheel["platform"], name) for wheel in wheels for name in wheel["variants"].split()}
    assert {key for key, job in builds.items() if job["shipped"]} == expected
    assert (len(builds) < 8) == bool(options)
    for (platform, name), job in builds.items():
        if job["shipped"] and name.startswith("rocm"):
            assert job["image"].startswith(f"rocm/dev-almalinux-8:{name[4:]}.")
        if platform.startswith("windows") and name != "cpu":
            assert job["host"] == "windows"
            assert job["cuda"].startswith(name[4:]) if "cuda" in name else job["conda"]


def test_the_gate_names_each_library_that_no_gpu_tested(scripts, tmp_path):
    shipped = [key for key, job in jobs(scripts)[0].items() if job["shipped"] and key[1] != "cpu"]
    assert scripts("gate", "--tested", str(tmp_path / "missing")).returncode == 1
    for key in shipped[1:]:
        (tmp_path / "-".join(key)).touch()
    done = scripts("gate", "--tested", str(tmp_path))
    assert (done.returncode, "no GPU tested linux-x86_64-cuda11.8. Add" in done.stderr) == (1, True)
    (tmp_path / "-".join(shipped[0])).touch()
    assert scripts("gate", "--tested", str(tmp_path)).returncode == 0


def test_the_matrix_and_the_support_table_list_the_same_libraries(scripts):
    builds = set(jobs(scripts)[0])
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
        (["build", "cuda13.0", "--platform", "windows-x86_64"], "needs MSVC"),
        (["build", "rocm7.2", "--installed"], "--installed needs --platform"),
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
    wheel = tmp_path / "fewbits-0-py3-none-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(faulty, "fewbits/_lib/libfewbits_cpu.so")
    faults = (
        "holds cpu in place.*lacks fewbits.h.*not export fb_abi_version.*stray.*needs.*somewhere"
    )
    with pytest.raises(common.BuildError, match=f"(?s)its tag is not.*{faults}"):
        audit.audit(platform, [platform.variant(name) for name in platform.wheel], wheel)
