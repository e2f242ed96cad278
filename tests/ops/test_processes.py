"""Threads, child processes, exhaustion and leaks."""

import concurrent.futures
import os
import sys
import tracemalloc

import fewbits as fb
import numpy as np
import pytest
import reference
from children import run_python
from places import GPU_PLACES
from reference import assert_same_bits

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and rlimits")

_SETUP = """
import numpy as np, fewbits as fb
rng = np.random.default_rng(0)
w, x = rng.standard_normal((1024, 1024), "f4"), rng.standard_normal((3, 1024), "f4")
"""


def test_importing_loads_nothing_heavy():
    loaded = run_python("import sys, fewbits; print(*sys.modules)").split()
    assert not {"torch", "jax", "cupy", "cffi", "safetensors", "ml_dtypes"} & set(loaded)


def test_ml_dtypes_is_loaded_when_needed_and_no_sooner(tmp_path):
    script = """
import sys
fb.save("a", {"w": fb.quantize(w, "int8"), "v": fb.quantize(w)})
fb.linear(x, fb.load("a")["w"])
print("ml_dtypes" in sys.modules, fb.dequantize(fb.quantize(w), dtype="bfloat16").dtype)
"""
    assert run_python(_SETUP + script, folder=tmp_path) == "False bfloat16\n"


def test_many_threads_share_a_weight(place):
    q = fb.quantize(place.put(reference.varied((256, 256))), nested=True)
    # More row counts than a weight remembers.
    inputs = [place.put(reference.gaussian((rows, 256), seed=rows)) for rows in range(1, 41)]
    expected = [place.get(fb.linear(x, q)) for x in inputs]
    codes = [place.get(fb.quantize(x).codes) for x in inputs]

    def work(thread):
        for index in np.random.default_rng(thread).permutation(len(inputs)):
            assert_same_bits(place.get(fb.linear(inputs[index], q)), expected[index])
            assert_same_bits(place.get(fb.quantize(inputs[index]).codes), codes[index])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(q._plans) <= 32
    assert q._plans or place.on_gpu  # where DeviceArrays and staged arrays have no runner


def test_many_threads_make_the_first_call():
    script = """
import concurrent.futures
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    results = pool.map(lambda _: fb.linear(x, fb.quantize(w)).tobytes(), range(8))
print(len(set(results)))
"""
    assert run_python(_SETUP + script) == "1\n"


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes(method):
    script = f"""
import multiprocessing
q = fb.quantize(w)
y = fb.linear(x, q)
with multiprocessing.get_context("{method}").Pool(2) as pool:
    print(all((result == y).all() for result in pool.starmap(fb.linear, [(x, q)] * 4)))
"""
    assert run_python(_SETUP + script) == "True\n"


@linux_only
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan reserves terabytes")
def test_out_of_host_memory():
    script = """
import resource
q = fb.quantize(w)
y = fb.linear(x, q)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**26, resource.RLIM_INFINITY))
huge = np.broadcast_to(x[0], (2**18, 1024))
for call in (lambda: fb.quantize(huge), lambda: fb.linear(huge, q)):
    try:
        call()
    except MemoryError:
        print("refused")
print((fb.linear(x, q) == y).all())
"""
    assert run_python(_SETUP + script).split() == ["refused", "refused", "True"]


@linux_only
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan reserves terabytes")
def test_workers_without_memory_leave_the_work_to_others():
    script = """
import contextlib, resource, time
fb.set_num_threads(1)
q, out = fb.quantize(np.tile(w, (16, 1))), np.empty((3, 16 * 1024), "f4")
y = fb.linear(x, q)
fb.set_num_threads(16)
fb.dequantize(q)  # starts the workers, but needs no scratch
time.sleep(0.1)
resource.setrlimit(resource.RLIMIT_AS, (0, resource.RLIM_INFINITY))
for _ in range(20):
    with contextlib.suppress(MemoryError):
        fb.linear(x, q, out=out)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print((out == y).all())
"""
    assert run_python(_SETUP + script) == "True\n"


@linux_only
def test_no_leak_over_100_000_calls():
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    w, x = reference.gaussian((64, 64)), reference.gaussian((2, 64))

    def work(rounds):
        for _ in range(rounds):
            q = fb.quantize(w, nested=True)
            fb.dequantize(q)
            fb.matmul(x[::-1], q)
            for _ in range(97):
                fb.linear(x, q)

    work(20)
    before = resident_bytes()
    work(1000)
    if "asan" not in os.environ.get("LD_PRELOAD", ""):  # which holds freed memory back
        assert resident_bytes() - before < 2**20
    tracemalloc.start()
    try:
        work(100)
        assert tracemalloc.get_traced_memory()[0] < 2**15
    finally:
        tracemalloc.stop()


@pytest.mark.gpu
@pytest.mark.skipif(not GPU_PLACES, reason="needs a GPU")
def test_a_gpu_without_a_framework_then_fork_and_exit():
    script = """
import os, sys
y = fb.linear(x, fb.quantize(w))
q = fb.quantize(fb.to_device(w, "cuda:0"))
kept = fb.linear(fb.to_device(x, "cuda:0"), q)
capsule = kept.__dlpack__()
if not os.fork():
    del q
    os._exit(0)
print(os.wait()[1], type(y).__name__, (kept.numpy() == y).all(), "torch" in sys.modules)
"""
    assert run_python(_SETUP + script, FEWBITS_BACKEND="cuda") == "0 ndarray True False\n"
