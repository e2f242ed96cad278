"""Finding the HIP runtime and choosing a ROCm library, with stand-ins compiled for both.

A runtime cannot be unloaded, so each case has a process of its own.
"""

import json
import shutil

import pytest
from children import run_python
from fewbits._loader import elf, library, rocm, runtimes
from stand_in import LIBRARY_SOURCE, compile_library

_RUNTIME = """
#include <string.h>
static const char* const gpus[] = {"gfx942:sramecc+:xnack-", "gfx1201"};
const char* hipGetErrorName(int status) { return "hipErrorNoDevice"; }
int hipRuntimeGetVersion(int* version) { *version = (MAJOR * 100 + MINOR) * 100000; return 0; }
int hipGetDeviceCount(int* count) { *count = 2; return STATUS; }
int hipDeviceTotalMem(size_t* bytes, int device) { *bytes = 8ull << 30; return 0; }
int hipGetDevicePropertiesR0600(char* properties, int device) {
  strcpy(properties, "Card");
  strcpy(properties + 1160, gpus[device]);
  return 0;
}
"""
_SCRIPT = """
import ctypes, json, sys
import fewbits as fb
from fewbits._loader import library, rocm, runtimes
libraries, sites, preloaded, driver = {arguments!r}
sys.path += sites
if preloaded:
    ctypes.CDLL(preloaded)
library.folders = lambda real=library.folders: [libraries, *real()]
rocm._KERNEL_DRIVERS = (driver,)
rocm.RUNTIME = rocm.RUNTIME._replace(wheels=("stand_in/lib",), system=())
runtimes._SYSTEM_FOLDERS, runtimes._LINKER_SETTINGS = (), ""
found = {{b.name: b.reason or list(b.chosen_for) for b in fb.backends() if b.name[:4] == "rocm"}}
print(json.dumps([runtimes.loaded(rocm.RUNTIME), found]))
"""
_BUILT = {"6.4": ["gfx942"], "7.2": ["gfx942", "gfx1201"]}


def make_runtime(path, major, status=0, minor=2):
    path.parent.mkdir(parents=True)
    soname = f"-Wl,-soname,libamdhip64.so.{major}"
    return compile_library(path, _RUNTIME, soname, MAJOR=major, MINOR=minor, STATUS=status)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, abi = tmp_path_factory.mktemp("rocm"), library.ffi().dlopen(None).FB_ABI_VERSION
    make_runtime(root / "site/stand_in/lib/libamdhip64.so", 6)  # named as in PyTorch's wheels
    for toolkit, machine_code in _BUILT.items():
        major = toolkit[0]
        runtime = make_runtime(root / major / f"lib/libamdhip64.so.{major}", major)
        facts = {"family": "rocm", "toolkit": toolkit, "machine_code": machine_code, "ptx": []}
        path, text = root / f"libfewbits_rocm{toolkit}.so", json.dumps(json.dumps(facts))
        linking = ("-Wl,--no-as-needed", runtime)
        compile_library(path, LIBRARY_SOURCE, *linking, ABI=abi, DESCRIPTION=text)
    return root


def discover(files, *, sites=(), preloaded="", driver=".", folder=None, **variables):
    script = _SCRIPT.format(arguments=(str(files), list(map(str, sites)), preloaded, driver))
    unset = dict.fromkeys((*rocm.RUNTIME.variables, "CONDA_PREFIX"), "")
    variables = unset | {name: str(value) for name, value in variables.items()}
    return json.loads(run_python(script, folder=folder, **variables))


def test_a_runtime_that_is_loaded_is_the_only_one_used(files):
    present = str(files / "7/lib/libamdhip64.so.7")
    loaded, found = discover(files, preloaded=present, sites=[files / "site"])
    assert loaded == [present]
    assert found["rocm7.2"] == ["rocm:0", "rocm:1"]
    assert f"already uses another HIP runtime ({present})" in found["rocm6.4"]


def test_a_wheel_wins_over_a_newer_runtime_elsewhere(files):
    loaded, found = discover(files, sites=[files / "site"], ROCM_PATH=files / "7")
    assert loaded == [str(files / "site/stand_in/lib/libamdhip64.so")]
    assert found["rocm6.4"] == ["rocm:0"]  # it has no code for the second GPU


def test_a_runtime_that_is_cut_short_is_passed_over(files, tmp_path):
    shutil.copytree(files / "7", tmp_path / "7")
    with open(tmp_path / "7/lib/libamdhip64.so.7", "r+b") as file:
        file.truncate(5000)
    loaded, _ = discover(files, CONDA_PREFIX=tmp_path / "7", ROCM_PATH=files / "6")
    assert loaded == [str(files / "6/lib/libamdhip64.so.6")]


def test_the_working_directory_is_never_searched(files):
    here = files / "site"
    loaded, found = discover(files, folder=here, sites=[here], ROCM_PATH="stand_in")
    assert loaded == []
    assert "there is no HIP runtime libamdhip64.so.7 or libamdhip64.so.6" in found["rocm7.2"]


def test_no_runtime_is_loaded_without_the_kernel_driver(files):
    loaded, found = discover(files, driver=str(files / "kfd"), ROCM_PATH=files / "7")
    assert loaded == []
    assert "there is no AMD GPU driver" in found["rocm7.2"]


def test_no_visible_device(files, tmp_path):
    make_runtime(tmp_path / "lib/libamdhip64.so.7", 7, status=100)
    assert (
        "hipGetDeviceCount with hipErrorNoDevice"
        in discover(files, HIP_PATH=tmp_path)[1]["rocm7.2"]
    )


def test_a_runtime_that_cannot_decompress_the_code_is_refused(files, tmp_path):
    make_runtime(tmp_path / "lib/libamdhip64.so.6", 6, minor=1)
    assert (
        "needs HIP 6.2, but the runtime is 6.1" in discover(files, HIP_PATH=tmp_path)[1]["rocm6.4"]
    )


def test_the_search_order(monkeypatch):
    monkeypatch.setattr("sys.path", ["", "relative", "/site"])
    monkeypatch.setattr("sys.prefix", "/venv")
    for name, value in {
        "CONDA_PREFIX": "/conda",
        "HOME_OF": "/a",
        "LD_LIBRARY_PATH": ":.:/b",
    }.items():
        monkeypatch.setenv(name, value)
    runtime = runtimes.Runtime("X", "x", ("x/lib",), ("HOME_OF",), ("/opt/x",))
    expected = ["/site/x/lib", "/venv/lib", "/conda/lib", "/a/lib", "/b", "/opt/x"]
    assert runtimes.folders(runtime)[:6] == expected


def test_a_library_cut_anywhere_is_noticed(files, tmp_path):
    whole = files / "7/lib/libamdhip64.so.7"
    assert (elf.is_cut_short(whole), elf.soname(whole)) == (False, "libamdhip64.so.7")
    for size in (10, 100, 1000, 5000):
        (tmp_path / "cut.so").write_bytes(whole.read_bytes()[:size])
        assert (elf.is_cut_short(tmp_path / "cut.so"), elf.soname(tmp_path / "cut.so")) == (
            True,
            None,
        )
