"""The pool as a process sees it. Each test has a new process, whose threads it can count."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import os, signal, time
import numpy as np
import fewbits as fb

def threads():
    return set(os.listdir("/proc/self/task"))

def work(size=1024):
    w = np.sin(np.arange(size * size, dtype=np.float32)).reshape(size, size)
    return fb.linear(w[:4], fb.quantize(w)).tobytes()

def holds_in_a_fork(check):
    child = os.fork()
    if not child:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0
"""


def run(script, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("FEWBITS_", "OMP_"))}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=environment | {"OPENBLAS_NUM_THREADS": "1"} | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


def test_workers_start_only_for_large_work_and_then_sleep():
    run("""
        fb.set_num_threads(3)
        before = threads()
        work(64)
        assert threads() == before
        work()
        workers = threads() - before
        assert len(workers) == 2
        work()
        assert threads() - before == workers

        def state(thread):
            return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0]

        while any(state(worker) != "S" for worker in workers):
            time.sleep(0.01)
    """)


def test_affinity_limits_the_default():
    run("""
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        before = threads()
        work()
        assert threads() == before
    """)


def test_a_forked_child_starts_its_own_workers_while_the_parent_is_busy():
    run("""
        import threading
        fb.set_num_threads(3)
        expected = work()
        q, stop = fb.quantize(np.ones((1024, 1024), np.float32)), threading.Event()

        def keep_busy():
            while not stop.is_set():
                fb.dequantize(q)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            assert holds_in_a_fork(lambda: work() == expected and len(threads()) == 3)
        stop.set()
        assert work() == expected
    """)


def test_concurrent_callers_get_their_own_results():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        fb.set_num_threads(3)
        sizes = [256, 384, 512, 640]
        expected = [work(size) for size in sizes]
        with ThreadPoolExecutor(4) as callers:
            assert list(callers.map(work, sizes * 10)) == expected * 10
    """)


@pytest.fixture
def _openmp(torch):
    if "OpenMP" not in torch.__config__.parallel_info() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs OpenMP and two processors")


@pytest.mark.usefixtures("_openmp")
def test_a_bound_team_is_used_although_it_pins_the_main_thread():
    script = """
        import torch
        from fewbits import _loader
        assert len(os.sched_getaffinity(0)) == 1
        assert _loader.backend_for("cpu").lib.fb_get_num_threads() == 2
    """
    run(script, OMP_PROC_BIND="true", OMP_NUM_THREADS="2")


@pytest.mark.usefixtures("_openmp")
def test_a_team_is_released_until_it_is_needed():
    run("""
        import time, torch
        from fewbits import _loader
        release = _loader.backend_for("cpu").lib.fb_release_team
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        expected, before = work(), len(threads())
        assert holds_in_a_fork(lambda: release() is None)
        release()
        while len(threads()) == before:  # a thread is listed for a moment after it is joined
            time.sleep(0.01)
        assert (work(), len(threads()), torch.get_num_threads()) == (expected, before, 2)
    """)


@pytest.mark.usefixtures("_openmp")
def test_pytorchs_threads_are_borrowed_but_never_after_a_fork():
    run("""
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        assert holds_in_a_fork(work)  # the library is first loaded in the child
        before = threads()
        expected = work()
        assert threads() == before
        assert holds_in_a_fork(lambda: work() == expected)
    """)
