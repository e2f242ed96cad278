"""Choosing a library, with stand-ins compiled for the NVIDIA driver and the CUDA libraries."""

import contextlib
import json
from pathlib import Path

import fewbits as fb
import numpy as np
import pytest
from children import run, run_python
from fewbits import _loader
from fewbits._cli import info
from fewbits._loader import cuda, library
from stand_in import LIBRARY_SOURCE, compile_library

_DRIVER = Path(__file__).with_name("cuda_driver.c").read_text()
_TOOLKITS = {
    "11.8": (["75", "80"], ["80"]),
    "12.8": (["75", "80", "90a", "120"], ["120"]),
    "12.10": (["80"], []),
    "13.0": (["80", "90a", "100"], ["100"]),
}
BEST_CPU = next(backend.name for backend in fb.backends() if backend.available)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder, abi = tmp_path_factory.mktemp("libraries"), library.ffi().dlopen(None).FB_ABI_VERSION
    for toolkit, (machine_code, ptx) in _TOOLKITS.items():
        facts = {"family": "cuda", "toolkit": toolkit, "machine_code": machine_code, "ptx": ptx}
        text = json.dumps(json.dumps(facts))
        compile_library(
            folder / f"libfewbits_cuda{toolkit}.so", LIBRARY_SOURCE, ABI=abi, DESCRIPTION=text
        )
    compile_library(folder / "libfewbits_cuda14.0.so", LIBRARY_SOURCE, ABI=abi + 1, DESCRIPTION=0)
    whole = (folder / "libfewbits_cuda13.0.so").read_bytes()
    (folder / "libfewbits_cuda15.0.so").write_bytes(whole[: len(whole) // 3])
    (folder / "libfewbits_cuda16.0.so").write_bytes(b"not a library")
    (folder / "libfewbits_cpu.so").symlink_to(library.installed("cpu")[0].path)
    return folder


@pytest.fixture
def machine(libraries, tmp_path, monkeypatch):
    def install(version, *gpus, status=0):
        path = str(tmp_path / "missing.so")
        if version:
            macros = {"VERSION": version, "GPUS": ",".join(map(str, gpus)), "STATUS": status}
            path = compile_library(tmp_path / "driver.so", _DRIVER, **macros)
        monkeypatch.setattr(cuda, "_DRIVER_FILE", path)

    def forget():
        cuda._open.cache_clear()
        cuda.driver.cache_clear()

    monkeypatch.setattr(library, "folders", lambda: [str(libraries)])
    forget()
    with _loader.override(""):
        yield install
    forget()


def chosen(setting, device):
    with _loader.override(setting):
        backend = _loader.backend_for(device)
    return backend.name, backend.device


@pytest.mark.parametrize(
    ("driver", "gpu", "expected"),
    [
        (13000, 90, "cuda13.0"),
        (13000, 75, "cuda12.8"),  # the newer ones lack Turing
        (12020, 90, "cuda12.8"),  # machine code runs on an older minor driver
        (12080, 86, "cuda12.10"),  # versions are numbers, and sm_80 serves sm_86
        (11040, 89, "cuda11.8"),
        (13090, 90, "cuda13.0"),
        (14000, 90, "cuda13.0"),
        (11080, 90, "cuda11.8"),
        (13000, 110, "cuda13.0"),  # by PTX
        (12040, 130, "cuda11.8"),  # PTX does not run on an older driver
    ],
)
def test_newest_library_that_driver_and_gpu_can_run(machine, driver, gpu, expected):
    machine(driver, gpu)
    assert chosen("", "cuda:0") == (expected, "cuda:0")
    assert chosen("", "cpu") == (BEST_CPU, "cpu")


@pytest.mark.parametrize(
    ("built", "ptx", "gpu", "fits"),
    [
        ("80 90a 100 120", "120", 87, False),  # Orin
        ("80 87", "", 87, True),
        ("80", "80", 87, True),  # by PTX
        ("87", "", 89, False),
        ("100 120", "120", 101, False),  # Thor, as CUDA 12 numbers it
        ("100 120", "120", 110, False),
        ("100 110 120", "120", 110, True),
        ("100 120", "", 103, True),
        ("100 120", "", 121, True),
        ("60 70", "", 62, False),
        ("60 70", "", 72, False),
    ],
)
def test_a_jetson_needs_machine_code_of_its_own(monkeypatch, built, ptx, gpu, fits):
    monkeypatch.setattr(cuda, "driver", lambda: cuda.Driver((13, 0), [cuda.Gpu("Card", gpu, 0)]))
    description = {"toolkit": "13.0", "machine_code": built.split(), "ptx": ptx.split()}
    refused = pytest.raises(fb.BackendError, match=rf"no machine code for Card \(sm_{gpu}\)")
    with contextlib.nullcontext() if fits else refused:
        cuda.require_fit(description, 0)


def test_a_driver_older_than_every_library(machine):
    machine(10020, 75)
    with pytest.raises(fb.BackendError, match=r"for CUDA 11, but the driver supports CUDA 10\.2"):
        chosen("", "cuda:0")


def test_each_gpu_gets_its_own_library(machine):
    machine(13000, 75, 90)
    assert [chosen("", f"cuda:{i}")[0] for i in (0, 1)] == ["cuda12.8", "cuda13.0"]
    uses = {backend.name: backend.chosen_for for backend in fb.backends() if backend.chosen_for}
    assert uses == {BEST_CPU: ("cpu",), "cuda12.8": ("cuda:0",), "cuda13.0": ("cuda:1",)}
    with pytest.raises(fb.BackendError, match="there is no GPU 2: the driver shows 2"):
        chosen("", "cuda:2")


@pytest.mark.parametrize(
    ("setting", "device", "expected"),
    [
        (" AUTO ", "cpu", (BEST_CPU, "cpu")),
        ("Cpu - Scalar", "cpu", ("cpu-scalar", "cpu")),
        ("cuda,cpu-scalar,", "cpu", ("cpu-scalar", "cpu")),
        ("cuda12", "cuda:0", ("cuda12.8", "cuda:0")),
        ("cpu,cuda11.8", "cuda:0", ("cuda11.8", "cuda:0")),
        ("cuda11,cuda13", "cpu", ("cuda11.8", "cuda:0")),  # host arrays go to the first entry
    ],
)
def test_settings(machine, setting, device, expected):
    machine(13000, 90)
    assert chosen(setting, device) == expected


@pytest.mark.parametrize(
    ("setting", "device", "message"),
    [
        ("cpu,gpu", "cpu", "names 'gpu', which is not a backend"),
        ("cpu", "cuda:0", "allows no cuda backend: add cuda"),
        ("cuda13", "cpu", "needs a driver for CUDA 13, but the driver supports CUDA 12.4"),
        ("cuda12.1", "cuda:0", "this installation does not have it"),
        ("cuda12.10", "cuda:0", r"no machine code for Card 0 \(sm_90\), only for sm_80"),
        ("cuda14", "cuda:0", "has ABI version"),
        ("cuda15", "cuda:0", "the file is cut short"),
        ("cuda16", "cuda:0", "does not load"),
        ("rocm6", "cpu", "no rocm library is installed"),
    ],
)
def test_refusals_say_why_and_what_would_work(machine, setting, device, message):
    machine(12040, 90)
    with pytest.raises(fb.BackendError, match=f"{message}.*can run here: cpu-.*cuda12.8, cuda11.8"):
        chosen(setting, device)


@pytest.mark.parametrize(
    ("version", "message"), [(0, "no NVIDIA driver"), (13000, "cuInit with CUDA_ERROR_NO_DEVICE")]
)
def test_without_a_working_driver(machine, version, message):
    machine(version, 90, status=100)
    assert fb.quantize(np.ones(8, np.float32)).device == "cpu"
    with pytest.raises(fb.BackendError, match=message):
        fb.to_device(np.ones(8), "cuda")
    assert message in info.gather()["drivers"]["cuda"]["reason"]


def test_info_explains_every_library(machine):
    machine(12040, 90)
    facts = info.gather()
    cpu, gpu = facts["devices"]
    assert (cpu["backend"], cpu["self_test"]) == (BEST_CPU, "passed")
    assert (gpu["name"], gpu["backend"]) == ("Card 0", "cuda12.8")
    assert gpu["self_test"] == "failed: cuda12.8: only a stand-in"
    reasons = {backend["name"]: backend["reason"] for backend in facts["backends"]}
    assert reasons["cuda11.8"] == "cuda12.8 is newer"
    assert "needs a driver for CUDA 13" in reasons["cuda13.0"]


def test_a_cpu_target_that_cannot_run_is_never_replaced():
    lacking = next(b for b in fb.backends() if b.name.startswith("cpu-") and not b.available)
    with _loader.override(lacking.name), pytest.raises(fb.BackendError, match=lacking.reason):
        fb.quantize(np.ones(8, np.float32))


def test_the_variables_are_read_once_at_first_use():
    script = """
import os, fewbits as fb
from fewbits._loader import backend_for
os.environ["FEWBITS_BACKEND"] = "cpu-scalar"
first = backend_for("cpu")
os.environ["FEWBITS_BACKEND"] = "nonsense"
print(backend_for("cpu").name, first.lib.fb_get_num_threads())
fb.set_num_threads(5)
print(first.lib.fb_get_num_threads())
"""
    assert run_python(script, FEWBITS_NUM_THREADS=" 3 ").split() == ["cpu-scalar", "3", "5"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("FEWBITS_BACKEND", "caf\xe9,;\udcff"), ("FEWBITS_NUM_THREADS", "-9" * 30)],
    ids=["backend", "threads"],
)
def test_no_value_breaks_info(name, value):
    done = run("-m", "fewbits", "info", PYTHONIOENCODING="ascii", **{name: value})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count(name) >= 2
