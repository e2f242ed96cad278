"""What `stream=` keeps alive, who waits for whom, and which contexts a call leaves behind."""

import gc
import weakref

import fewbits as fb
import numpy as np
import pytest
import reference
import stand_in
from children import run_python
from places import GPU_PLACES
from reference import assert_same_bits

W, X = reference.gaussian((64, 512)), reference.gaussian((4, 512), seed=1)
GPU = "cuda:0"
_SPIN_CLOCKS = 600_000_000  # about 0.3 s


class Stream:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


class Foreign:
    """An array of a library that fewbits does not know."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": None}


def _saved(y, q, folder):
    fb.save(folder / "y", {"y": y})
    return fb.load(folder / "y")["y"]


READERS = {
    "asarray": lambda y, q, folder: np.asarray(y),
    "to_device": lambda y, q, folder: fb.to_device(y, "cpu"),
    "save": _saved,
    "a product": lambda y, q, folder: np.asarray(fb.linear(y, q)),
    "quantize": lambda y, q, folder: np.asarray(fb.dequantize(fb.quantize(y))),
}


@pytest.fixture
def library(monkeypatch):
    with stand_in.gpu(monkeypatch) as library:
        yield library


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_asks_for_the_writers_stream(library, tmp_path, reader):
    q, stream = fb.quantize(fb.to_device(W, GPU)), Stream(0x7000)
    y, alive = fb.dequantize(q, stream=stream), weakref.ref(stream)
    del stream
    library.waits.clear()
    library.synchronized.clear()
    READERS[reader](y, q, tmp_path)
    assert (0x7000, 0) in library.waits or 0x7000 in library.synchronized
    assert alive()
    del y
    assert not alive()


def test_weights_and_optimizers_wait_too(library):
    first, second = Stream(0x7000), Stream(0x9000)
    q = fb.quantize(fb.to_device(W, GPU), check_finite=False, stream=first)
    grad = fb.dequantize(q, stream=second)
    assert set(library.waits) == {(0x7000, 0x9000)}
    params = [fb.to_device(W, GPU)]
    state = fb.optim.init("adam", params)
    fb.optim.step(state, params, [grad], stream=first)
    assert (0x9000, 0x7000) in library.waits
    library.synchronized.clear()
    state.to_dict()
    assert set(library.synchronized) == {0x7000}


def test_a_foreign_argument_is_held_while_its_stream_is_busy(library):
    q, x = fb.quantize(fb.to_device(W, GPU)), Foreign(fb.to_device(X, GPU))
    alive = weakref.ref(x)
    library.busy.add(0x7000)
    fb.linear(x, q, stream=0x7000)
    del x
    fb.dequantize(q)
    assert alive()
    library.busy.clear()
    fb.dequantize(q)
    assert not alive()


@pytest.fixture
def cuda():
    if not GPU_PLACES or GPU_PLACES[0].device != GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def cupy(cuda, need):
    return need("cupy")


@pytest.fixture
def delay(cupy):
    """Keeps a stream busy. Freeing a DeviceArray would wait for that, so garbage goes first."""
    body = f"for (long long t = clock64(); clock64() - t < {_SPIN_CLOCKS};);"
    spin = cupy.RawKernel(f'extern "C" __global__ void spin() {{ {body} }}', "spin")

    def delay(stream):
        gc.collect()
        cupy.cuda.runtime.deviceSynchronize()
        with stream:
            spin((1,), (1,), ())

    return delay


@pytest.mark.gpu
@pytest.mark.parametrize("reader", READERS)
def test_no_reader_sees_stale_bytes(cupy, delay, tmp_path, reader):
    q, side = fb.quantize(fb.to_device(W, GPU)), cupy.cuda.Stream(non_blocking=True)
    expected = READERS[reader](fb.dequantize(q), q, tmp_path)
    y = fb.to_device(np.zeros_like(W), GPU)
    delay(side)
    fb.dequantize(q, out=y, stream=side)
    assert not side.done
    assert_same_bits(READERS[reader](y, q, tmp_path), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["given", "current"])
def test_an_array_outlives_the_name_of_its_stream(cupy, how):
    q, side = fb.quantize(fb.to_device(W, GPU)), cupy.cuda.Stream(non_blocking=True)
    y, alive = fb.to_device(np.zeros((4, 64), np.float32), GPU), weakref.ref(side)
    if how == "given":
        fb.linear(fb.to_device(X, GPU), q, out=y, stream=side)
    else:
        with side:
            fb.linear(cupy.asarray(X), q, out=y)
    del side
    gc.collect()
    assert alive()
    assert_same_bits(np.asarray(y), np.asarray(fb.linear(fb.to_device(X, GPU), q)))


@pytest.mark.gpu
@pytest.mark.parametrize("dropped", ["x", "weight"])
@pytest.mark.parametrize("kind", ["torch", "torch on CuPy's stream", "integer", "cupy", "foreign"])
def test_a_dropped_argument_is_not_reused_early(cupy, torch, delay, kind, dropped):
    own = torch.cuda.Stream()
    side = cupy.cuda.Stream(non_blocking=True)
    put, get, stream = cupy.asarray, cupy.asnumpy, side.ptr if kind == "integer" else side
    if kind not in ("cupy", "foreign"):
        put, get = lambda a: torch.from_numpy(a).cuda(), lambda a: a.cpu().numpy()
    if kind == "torch":
        stream, side = own, cupy.cuda.ExternalStream(own.cuda_stream)
    wrap = Foreign if kind == "foreign" else lambda array: array
    given = {"x": put(X), "weight": fb.quantize(put(W))}
    y = put(np.zeros((4, 64), np.float32))
    expected = get(fb.linear(*given.values()))
    fb.linear(*given.values(), out=y, stream=stream)  # a first allocation on a stream may wait
    size = X.nbytes if dropped == "x" else W.size // 2
    junk = put(np.full(size, 0x3F, np.uint8))
    copy = junk.copy if kind in ("cupy", "foreign") else junk.clone
    copy()  # so may loading its kernel
    side.synchronize()
    y[...] = 0
    delay(side)
    fb.linear(wrap(given["x"]), given["weight"], out=y, stream=stream)
    del given[dropped]
    copies = [copy() for _ in range(200)]
    side.synchronize()
    assert_same_bits(get(y), expected)
    del copies


CONTEXTS = """
import ctypes, threading
import numpy as np
import fewbits as fb

driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count))
last = count.value - 1

def work():
    w = fb.to_device(np.ones((256, 256), np.float16), f"cuda:{last}")
    assert np.asarray(fb.linear(w, fb.quantize(w)))[0, 0] == 256
    del w
    context = ctypes.c_void_p()
    assert not driver.cuCtxGetCurrent(ctypes.byref(context))
    print(context.value, end=" ")

work()
thread = threading.Thread(target=work)
thread.start()
thread.join()
for ordinal in range(count.value):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert not driver.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active))
    assert active.value == (ordinal == last), ordinal
"""


@pytest.mark.gpu
def test_a_call_leaves_no_context_behind(cuda):
    """With one GPU this shows only that a thread without a context is left without."""
    assert run_python(CONTEXTS) == "None None "
