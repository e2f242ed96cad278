"""A stand-in for a GPU: the CPU library, with its memory calls done on the host.

It exercises DeviceArray, staging and the exchange protocols on machines without a GPU.
"""

import contextlib
import ctypes
import itertools
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from fewbits import _arrays, _loader
from fewbits._loader import Backend, cuda

CAPACITY = 2**32
# For tests of the loader: a library that can only say what it is.
LIBRARY_SOURCE = """
int fb_abi_version(void) { return ABI; }
const char* fb_describe(void) { return DESCRIPTION; }
const char* fb_last_error(void) { return "only a stand-in"; }
int fb_allocate(void) { return 4; }
"""


def compile_library(path, source, *flags, **macros):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    command = ["cc", "-shared", "-fPIC", *defines, *flags, "-o", path, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


class Library:
    def __init__(self, real):
        self._real = real
        self.blocks = {}
        self.waits = []  # (earlier, later) streams
        self.synchronized = []
        self.busy = set()  # streams with work that has yet to run

    def __getattr__(self, name):
        return getattr(self._real, name)

    def fb_allocate(self, address, nbytes, kind, target):
        if nbytes > CAPACITY:
            return self._real.FB_OUT_OF_MEMORY
        block = ctypes.create_string_buffer(nbytes + 256)
        address[0] = -(-ctypes.addressof(block) // 256) * 256
        self.blocks[address[0]] = block
        return 0

    def fb_free(self, address, kind, target):
        del self.blocks[address]
        return 0

    def fb_copy(self, to, source, nbytes, target, stream):
        ctypes.memmove(to, source, nbytes)
        return 0

    def fb_zero(self, address, nbytes, target, stream):
        ctypes.memset(address, 0, nbytes)
        return 0

    def fb_synchronize(self, target, stream):
        self.synchronized.append(int(stream))
        return 0

    def fb_record_event(self, event, target, stream):
        event[0] = stream
        return 0

    def fb_retire_event(self, event, target, stream):
        event[0] *= event[0] in self.busy
        return 0

    def fb_stream_wait(self, earlier, target, stream):
        self.waits.append((int(earlier), int(stream)))
        return 0


@contextlib.contextmanager
def gpu(monkeypatch, *, staged=False):
    """Makes "cuda:0" the stand-in. With `staged`, host arrays are sent to it too."""
    with _loader.override("cpu"):
        cpu = _loader.backend_for("cpu")
        backend = Backend("stand-in", Library(cpu.lib), cpu.target, "cuda:0")
        _loader.state.chosen.update({"cuda:0": backend, "cpu": backend if staged else cpu})
        monkeypatch.setattr(cuda, "ordinal_of", lambda address: 0)
        yield backend.lib


@contextlib.contextmanager
def refusing_pinned_memory(after):
    """Later requests ask the driver for more than any machine has."""
    real, requests = _arrays.pinned_empty, itertools.count()

    def pinned_empty(shape, dtype, device):
        return real(shape if next(requests) < after else (2**50,), dtype, device)

    with mock.patch.object(_arrays, "pinned_empty", pinned_empty):
        yield
