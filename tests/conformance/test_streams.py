"""Work follows the framework's stream, or the one given, and can be captured in a graph."""

import contextlib

import fewbits as fb
import numpy as np
import pytest
import reference
from reference import assert_same_bits

_SPIN_CLOCKS = 40_000_000  # about 20 ms


class TorchStreams:
    def __init__(self, torch):
        self.cuda = torch.cuda
        self.side = torch.cuda.Stream()
        self.handle = self.side.cuda_stream
        self.synchronize = torch.cuda.synchronize

    def on_side(self):
        return self.cuda.stream(self.side)

    def delay(self):
        self.cuda._sleep(_SPIN_CLOCKS)

    def capture(self, work):
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            results = work()
        return graph.replay, results


class CupyStreams:
    def __init__(self, cupy):
        self.cupy = cupy
        self.side = cupy.cuda.Stream(non_blocking=True)
        self.handle = self.side.ptr
        self.synchronize = cupy.cuda.runtime.deviceSynchronize
        body = f"for (long long t = clock64(); clock64() - t < {_SPIN_CLOCKS};);"
        self.spin = cupy.RawKernel(f'extern "C" __global__ void spin() {{ {body} }}', "spin")

    def on_side(self):
        return self.side

    def delay(self):
        self.spin((1,), (1,), ())

    def capture(self, work):
        with self.side:
            work()  # CuPy's pool must already hold the memory
            self.side.begin_capture()
            try:
                results = work()
            finally:
                graph = self.side.end_capture()
        return lambda: graph.launch(self.side), results


@pytest.fixture(autouse=True)
def _poison_new_memory():
    """Left out here, since filling memory would order the streams by itself."""


@pytest.fixture
def streams(gpu_place, need):
    if gpu_place.library == "fewbits":
        pytest.skip("a DeviceArray has no current stream")
    kind = TorchStreams if gpu_place.library == "torch" else CupyStreams
    return kind(need(gpu_place.library))


@pytest.fixture(params=["nf4", "int8"])
def work(request, gpu_place):
    """Every operation, as a function of one array."""
    format, put = request.param, gpu_place.put
    indices, offsets = put(np.int32([5, 0, 63])), put(np.int32([0, 100, 512]))
    experts = fb.quantize(put(reference.gaussian((2, 64, 512))), format)

    def run(w, **stream):
        q = fb.quantize(w, format, nested=format == "nf4", check_finite=False, **stream)
        return [
            fb.dequantize(q, **stream),
            fb.embedding(indices, q, **stream),
            fb.grouped_linear(w, experts, offsets, **stream),
            fb.linear(w.T, q, **stream),
            *(fb.linear(w[:rows], q, w[0], **stream) for rows in (1, 1, 40, 40, 512, 512)),
            *(fb.matmul(w[:rows], q, **stream) for rows in (3, 3, 512)),
        ]

    return run


def _inputs(place):
    return (place.put(reference.gaussian((512, 512), "float16", seed)) for seed in (1, 2))


def _assert_same(place, results, expected):
    for result, values in zip(results, expected, strict=True):
        assert_same_bits(place.get(result), values)


@pytest.mark.parametrize("how", ["current", "handle", "object"])
def test_side_stream(gpu_place, streams, work, how):
    w, late = _inputs(gpu_place)
    expected = [gpu_place.get(result) for result in work(late)]
    options = {"handle": {"stream": streams.handle}, "object": {"stream": streams.side}}.get(
        how, {}
    )
    with streams.on_side():
        work(w)  # a first allocation on a stream may wait for the device
        streams.synchronize()
        streams.delay()
        w[...] = late  # anything on another stream would read w before this
    with contextlib.nullcontext() if options else streams.on_side():
        results = work(w, **options)
    streams.synchronize()
    _assert_same(gpu_place, results, expected)


def test_graph(gpu_place, streams, work):
    w, late = _inputs(gpu_place)
    expected = [gpu_place.get(result) for result in work(late)]
    replay, results = streams.capture(lambda: work(w))
    w[...] = late
    for _ in range(2):
        streams.synchronize()
        replay()
        streams.synchronize()
        _assert_same(gpu_place, results, expected)
