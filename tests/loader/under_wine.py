"""Tests the loader as Windows runs it. .ci/wheels calls `build` on Linux, and `check` in Wine."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = """
int fb_abi_version(void) { return ABI; }
const char* fb_describe(void) { return DESCRIPTION; }
"""
XPU = """
__declspec(dllimport) int sycl_devices(void);
int fb_xpu_device_count(int* count) { *count = sycl_devices(); return 0; }
int fb_xpu_describe_device(int target, char* description) { return 0; }
"""
# The stand-in driver is of CUDA 12.8, with a Turing and an Ada card.
CUDA = {"11.8": ["75", "80"], "12.8": ["80"], "13.0": ["75", "80"]}


def build(folder):
    def dll(path, source, *inputs, **macros):
        path = folder / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".c").write_text(source)
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared"]
        defines = [f"-D{name}={value}" for name, value in macros.items()]
        subprocess.run(
            [*zig, "-O2", *defines, "-o", path, path.with_suffix(".c"), *inputs], check=True
        )
        return path

    def library(name, source, *inputs, **facts):
        header = (HERE.parents[1] / "native/include/fewbits.h").read_text()
        abi, text = re.search(r"FB_ABI_VERSION (\d+)", header)[1], json.dumps(json.dumps(facts))
        dll(f"libfewbits_{name}.dll", source, *inputs, ABI=abi, DESCRIPTION=text)

    driver = (HERE / "cuda_driver.c").read_text()
    dll("driver/nvcuda.dll", driver, GPUS="75,89", STATUS=0, VERSION=12080)
    for toolkit, built in CUDA.items():
        library(f"cuda{toolkit}", LIBRARY, toolkit=toolkit, machine_code=built, ptx=[])
    for major in 7, 8, 9:
        runtime = dll(f"{major}/bin/sycl{major}.dll", "int sycl_devices(void) { return 1; }")
        if major > 7:
            library(f"xpu{major}.0", LIBRARY + XPU, runtime.with_suffix(".lib"), family="xpu")


def discover(folder, preloaded):
    import fewbits as fb
    from fewbits._loader import library

    if preloaded:
        ctypes.CDLL(preloaded)
    library.folders = lambda real=library.folders: [str(folder), *real()]
    print(json.dumps({b.name: b.reason or list(b.chosen_for) for b in fb.backends()}))


def check(folder):
    def found(preloaded="", **variables):
        command = [sys.executable, __file__, "discover", folder, preloaded]
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        output = subprocess.check_output(command, env=variables, stdin=subprocess.DEVNULL)
        return json.loads(output)

    bare = found()
    assert "nvcuda.dll does not load" in bare["cuda12.8"], bare
    assert "there is no SYCL runtime sycl9.dll or sycl8.dll" in bare["xpu9.0"], bare

    both = found(PATH=f"{folder / 'driver'};{os.environ['PATH']}", CMPLR_ROOT=folder / "8")
    assert (both["cuda11.8"], both["cuda12.8"]) == (["cuda:0"], ["cuda:1"]), both
    assert "needs a driver for CUDA 13" in both["cuda13.0"], both
    assert both["xpu8.0"] == ["xpu:0"], both
    assert "already uses another SYCL runtime (sycl8.dll)" in both["xpu9.0"], both

    assert found(folder / "9/bin/sycl9.dll", CMPLR_ROOT=folder / "8")["xpu9.0"] == ["xpu:0"]
    old = found(folder / "7/bin/sycl7.dll", CMPLR_ROOT=folder / "8")
    assert "already uses another SYCL runtime (sycl7.dll)" in old["xpu8.0"], old
    print("The loader chose as expected")


if __name__ == "__main__":
    step, where, *rest = sys.argv[1:]
    {"build": build, "check": check, "discover": discover}[step](Path(where), *rest)
