"""DeviceArray, and arrays that arrive or leave by DLPack or the CUDA array interface."""

import gc
import pickle
import weakref

import fewbits as fb
import numpy as np
import pytest
import reference
import stand_in
from places import GPU_PLACES, Place
from reference import DTYPES, assert_same_bits

W, X = reference.varied((48, 64)), reference.gaussian((5, 64))
STREAM, OTHER_STREAM = 0x7000, 0x9000


class Dlpack:
    """Shows nothing of an array but DLPack, and notes what was asked of it."""

    def __init__(self, array):
        self.array, self.requests = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.requests.append(options)
        return self.array.__dlpack__(**options)


class OldDlpack(Dlpack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class CudaInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.fixture
def library(monkeypatch):
    with stand_in.gpu(monkeypatch) as library:
        yield library


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("library")
    elif not GPU_PLACES:
        pytest.skip("needs a GPU")
    return "cuda:0"


@pytest.mark.parametrize("wrap", [Dlpack, OldDlpack])
def test_host_dlpack(wrap):
    q = fb.quantize(wrap(W.copy()))
    assert_same_bits(q.codes, fb.quantize(W).codes)
    for x in (X.copy(), X.copy()[::-1], np.asfortranarray(X), X.copy()[:0]):
        assert_same_bits(fb.linear(wrap(x), q), fb.linear(x, q))
    out = wrap(np.zeros((5, 48), np.float32))
    assert fb.linear(X, q, out=out) is out
    assert_same_bits(out.array, fb.linear(X, q))


def test_bfloat16_by_dlpack(torch):
    x, q = X.astype("bfloat16"), fb.quantize(W)
    assert_same_bits(fb.linear(Dlpack(Place("cpu", "torch", "cpu").put(x)), q), fb.linear(x, q))


def test_borrowed_memory_is_kept_and_then_returned():
    stored = {key: array.copy() for key, array in fb.quantize(W).to_dict("w").items()}
    codes = weakref.ref(stored["w"])
    q = fb.QuantizedTensor.from_dict({key: Dlpack(a) for key, a in stored.items()}, "w")
    del stored
    assert np.shares_memory(q.codes, codes())
    del q
    assert codes() is None


def test_bad_producers():
    q, frozen = fb.quantize(W), np.zeros((5, 48), np.float32)
    frozen.flags.writeable = False
    with pytest.raises((TypeError, ValueError), match=r"out (is read-only|could not be read)"):
        fb.linear(X, q, out=Dlpack(frozen))
    broken = Dlpack(X)
    broken.__dlpack__ = lambda **options: 5
    with pytest.raises(TypeError, match="x has a __dlpack__ that does not return"):
        fb.linear(broken, q)
    broken.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(ValueError, match="x is on DLPack device type 8"):
        fb.linear(broken, q)


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype("int64"), np.dtype("bool")], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)], ids=str)
def test_device_array_round_trips(gpu, shape, dtype):
    host = reference.gaussian(shape, dtype)
    array = fb.to_device(host, gpu)
    assert (array.shape, array.dtype, array.device) == (shape, dtype, gpu)
    assert (array.ndim, array.size, array.nbytes) == (host.ndim, host.size, host.nbytes)
    assert fb.to_device(array, gpu) is array
    for copy in (array.numpy(), np.asarray(array), fb.to_device(array, "cpu")):
        assert_same_bits(copy, host)
    assert_same_bits(pickle.loads(pickle.dumps(array)).numpy(), host)
    assert_same_bits(fb.to_device(Dlpack(array), "cpu"), host)


@pytest.mark.parametrize("wrap", [Dlpack, OldDlpack, CudaInterface])
def test_device_protocols(gpu, wrap):
    x, q = fb.to_device(X, gpu), fb.quantize(wrap(fb.to_device(W, gpu)))
    expected = fb.linear(x, q).numpy()
    assert reference.relative_error(expected, X @ fb.dequantize(fb.quantize(W)).T) < 2e-4
    assert_same_bits(fb.linear(wrap(x), q).numpy(), expected)
    out = fb.to_device(np.zeros_like(expected), gpu)
    fb.linear(x, q, out=wrap(out))
    assert_same_bits(out.numpy(), expected)
    transposed = CudaInterface(fb.to_device(X.T, gpu), shape=X.shape, strides=(4, 20))
    assert_same_bits(fb.linear(transposed, q).numpy(), expected)


def test_mixed_devices(gpu):
    q = fb.quantize(W)
    with pytest.raises(ValueError, match="the weight is on cpu but x is on cuda:0"):
        fb.linear(fb.to_device(X, gpu), q)
    with pytest.raises(ValueError, match="bias is on cuda:0 but x is on cpu"):
        fb.linear(X, q, fb.to_device(W[:, 0], gpu))
    assert_same_bits(q.to(gpu).to("cpu").codes, q.codes)


def test_out_of_device_memory(gpu):
    q = fb.quantize(np.ones((2**20, 1), np.float32)).to(gpu)
    with pytest.raises(MemoryError) as caught:
        fb.linear(fb.to_device(np.ones((2**20, 1), np.float32), gpu), q)
    assert isinstance(caught.value, fb.BackendError)
    assert (fb.linear(fb.to_device(np.ones(1, np.float32), gpu), q).numpy() == 1).all()


def test_stream_rules(library):
    class Stream:
        def __cuda_stream__(self):
            return 0, STREAM

    x, q = fb.to_device(X, "cuda:0"), fb.quantize(W).to("cuda:0")
    producer = Dlpack(x)
    library.synchronized.clear()
    y = fb.linear(producer, q, stream=Stream())
    assert {request["stream"] for request in producer.requests} == {STREAM}
    assert not library.synchronized
    assert y.__cuda_array_interface__["stream"] == STREAM
    assert x.__cuda_array_interface__["stream"] == 1

    library.waits.clear()
    y.__dlpack__(stream=-1)
    y.__dlpack__(stream=OTHER_STREAM)
    assert library.waits == [(STREAM, OTHER_STREAM)]
    fb.linear(CudaInterface(x, stream=OTHER_STREAM), q, stream=STREAM)
    assert library.waits[-1] == (OTHER_STREAM, STREAM)
    fb.linear(producer, q)
    assert producer.requests[-1]["stream"] == 1
    assert library.synchronized == [0]


@pytest.mark.parametrize(
    "changes",
    [{"mask": X}, {"typestr": ">f4"}, {"shape": (-5, 64)}, {"strides": (4,)}],
    ids=lambda c: next(iter(c)),
)
def test_bad_cuda_interfaces(library, changes):
    with pytest.raises(TypeError, match="w has an unusable __cuda_array_interface__"):
        fb.quantize(CudaInterface(fb.to_device(X, "cuda:0"), **changes))


def test_device_memory_is_freed_without_the_collector(library):
    gc.disable()
    try:
        q = fb.quantize(fb.to_device(W, "cuda:0"), nested=True)
        capsule = fb.linear(fb.to_device(X, "cuda:0"), q).__dlpack__()
        del q
        assert len(library.blocks) == 1
        del capsule
        assert not library.blocks
    finally:
        gc.enable()


def test_host_arrays_sent_to_a_gpu(monkeypatch):
    q = fb.quantize(W, nested=True)
    expected = fb.linear(X, q)
    with stand_in.gpu(monkeypatch, staged=True) as library:
        assert_same_bits(fb.quantize(W, nested=True).codes, q.codes)
        assert_same_bits(fb.linear(X[::-1], q), expected[::-1])
        out = np.zeros((48, 5), np.float32).T
        assert_same_bits(fb.linear(X, q, out=out), expected)
        assert library.synchronized
        assert not library.blocks


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_libraries_share_memory_with_device_arrays(gpu_place, need, dtype):
    if gpu_place.library == "fewbits":
        pytest.skip("needs another library")
    module, host = need(gpu_place.library), X.astype(dtype)
    array = fb.to_device(host, "cuda:0")
    views = [module.from_dlpack(array)]
    if dtype != reference.BFLOAT16:  # which the CUDA array interface cannot name
        views.append(module.asarray(CudaInterface(array)))
    for view in views:
        assert gpu_place.adapter.address(view) == array.__cuda_array_interface__["data"][0]
    del array
    q = fb.quantize(gpu_place.put(W))
    for view in views:
        assert_same_bits(gpu_place.get(view), host)
        expected = gpu_place.get(fb.linear(view, q))
        assert_same_bits(fb.linear(Dlpack(view), q).numpy(), expected)
        if len(views) > 1:
            assert_same_bits(fb.linear(CudaInterface(view), q).numpy(), expected)


@pytest.mark.gpu
def test_jax_shares_memory_with_device_arrays(jax):
    if not GPU_PLACES or jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a GPU")
    array, q = fb.to_device(X, "cuda:0"), fb.quantize(W).to("cuda:0")
    view = jax.dlpack.from_dlpack(array)
    assert view.unsafe_buffer_pointer() == array.__cuda_array_interface__["data"][0]
    assert_same_bits(fb.linear(view, q), fb.linear(array, q).numpy())
    assert_same_bits(fb.linear(Dlpack(view), q).numpy(), fb.linear(array, q).numpy())


@pytest.mark.gpu
def test_a_stream_of_cuda_core(need):
    if not GPU_PLACES:
        pytest.skip("needs a GPU")
    device = need("cuda.core").Device(0)
    device.set_current()
    x, q, stream = fb.to_device(X, "cuda:0"), fb.quantize(W).to("cuda:0"), device.create_stream()
    assert_same_bits(fb.linear(x, q, stream=stream).numpy(), fb.linear(x, q).numpy())
