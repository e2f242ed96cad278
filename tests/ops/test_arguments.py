"""Awkward arguments either work as NumPy users expect, or are refused by name."""

import copy
import pickle

import fewbits as fb
import numpy as np
import pytest
import reference
from reference import assert_same_bits

W, X, BIAS = reference.varied((48, 64)), reference.gaussian((5, 64)), reference.gaussian(48)
Q, EXPERTS, INT8 = fb.quantize(W), fb.quantize(W.reshape(3, 16, 64)), fb.quantize(W, "int8")
Y = fb.linear(X, Q, BIAS)
ONES = np.ones(64)

REFUSED = {
    "w is float64 but must be float32, float16 or bfloat16": lambda: fb.quantize(np.float64(W)),
    "w is int32": lambda: fb.quantize(np.int32(W)),
    "w is complex64": lambda: fb.quantize(np.complex64(W)),
    "w must be an array, not str": lambda: fb.quantize("weights"),
    "w must be an array, not NoneType": lambda: fb.quantize(None),
    "w is a masked array": lambda: fb.quantize(np.ma.masked_less(W, 0)),
    "w is not a regular array": lambda: fb.quantize([[1], [2, 3]]),
    "a QuantizedTensor is not an array": lambda: fb.quantize(Q),
    "format is 'int5' but must be one of": lambda: fb.quantize(W, "int5"),
    "int3 needs rows of a multiple of 8": lambda: fb.quantize(W[:, :12], "int3"),
    "blocksize is 48 but nf4 needs a power of two": lambda: fb.quantize(W, blocksize=48),
    "blocksize is 8192": lambda: fb.quantize(W, blocksize=8192),
    "blocksize is 0": lambda: fb.quantize(W, "dynamic8", blocksize=0),
    "blocksize must be an integer": lambda: fb.quantize(W, blocksize=64.0),
    "nested must be True or False": lambda: fb.quantize(W, nested="no"),
    "int8 has no nested": lambda: fb.quantize(W, "int8", nested=True),
    "method is 'best'": lambda: fb.quantize(W, method="best"),
    "'search' is for 4-bit formats": lambda: fb.quantize(W, "int8", method="search"),
    "importance is only used by": lambda: fb.quantize(W, importance=ONES),
    "importance has shape": lambda: fb.quantize(W, method="search", importance=ONES[:9]),
    "importance must not be negative": lambda: fb.quantize(W, method="search", importance=-ONES),
    "importance must be finite": lambda: fb.quantize(W, method="search", importance=ONES * 1e60),
    "table is only for dynamic8": lambda: fb.quantize(W, table=np.zeros(256)),
    "table has shape": lambda: fb.quantize(W, "dynamic8", table=ONES),
    "table must be finite": lambda: fb.quantize(W, "dynamic8", table=np.full(256, np.nan)),
    "dequantize: q must be a QuantizedTensor": lambda: fb.dequantize(W),
    "dtype is float64": lambda: fb.dequantize(Q, dtype=float),
    "dtype is 'half-ish'": lambda: fb.dequantize(Q, dtype="half-ish"),
    "out is float32 but must be float16": lambda: fb.dequantize(Q, dtype="f2", out=W.copy()),
    "dequantize: out has shape": lambda: fb.dequantize(Q, out=W[:-1].copy()),
    "linear: q must be a QuantizedTensor": lambda: fb.linear(X, W),
    r"x has 60 columns but the weight \(48, 64\) needs 64": lambda: fb.linear(X[:, :60], Q),
    r"matmul: x has 64 columns but the weight \(48, 64\) needs 48": lambda: fb.matmul(X, Q),
    "x has no dimensions": lambda: fb.linear(X[0, 0], Q),
    "x is float64": lambda: fb.linear(np.float64(X), Q),
    r"must have \(N, K\)": lambda: fb.linear(X, EXPERTS),
    "bias has shape": lambda: fb.linear(X, Q, BIAS[:-1]),
    "bias is float64": lambda: fb.linear(X, Q, np.float64(BIAS)),
    "linear: out has shape": lambda: fb.linear(X, Q, out=Y[:-1].copy()),
    "out is read-only": lambda: fb.linear(X, Q, out=np.broadcast_to(Y, Y.shape)),
    "out has elements that share memory": lambda: fb.linear(
        X, Q, out=np.lib.stride_tricks.as_strided(Y.copy(), strides=(4, 4))
    ),
    "out must be an array, not list": lambda: fb.linear(X, Q, out=list(Y)),
    "threshold is for int8 weights": lambda: fb.linear(X, Q, threshold=6.0),
    "threshold is -1": lambda: fb.linear(X, INT8, threshold=-1),
    "threshold is nan": lambda: fb.linear(X, INT8, threshold=np.nan),
    "threshold must be a number": lambda: fb.linear(X, INT8, threshold=[6]),
    "exact must be True or False": lambda: fb.linear(X, Q, exact=None),
    "stream must be an integer": lambda: fb.linear(X, Q, stream="side"),
    "stream is 7, which is not": lambda: fb.linear(X, Q, stream=7),
    "a stream was given, but x is on the cpu": lambda: fb.linear(X, Q, stream=2**40),
    "indices is float32": lambda: fb.embedding(X, Q),
    "indices is bool": lambda: fb.embedding([True], Q),
    "indices holds 18446744073709551615": lambda: fb.embedding(np.uint64([2**64 - 1]), Q),
    "must be a matrix": lambda: fb.embedding([0], EXPERTS),
    r"must have \(E, N, K\)": lambda: fb.grouped_linear(X, Q, [0, 5]),
    r"must be \(M, 64\)": lambda: fb.grouped_linear(X[None], EXPERTS, [0, 1, 1, 1]),
    r"3 experts need \(4,\)": lambda: fb.grouped_linear(X, EXPERTS, [0, 5]),
    "offsets must never decrease": lambda: fb.grouped_linear(X, EXPERTS, np.uint8([0, 3, 2, 5])),
    "offsets runs from -1 to 5": lambda: fb.grouped_linear(X, EXPERTS, [-1, 0, 0, 5]),
    "to 4294967301 but x has 5 rows": lambda: fb.grouped_linear(X, EXPERTS, [0, 0, 0, 2**32 + 5]),
    "offsets must be an array": lambda: fb.grouped_linear(X, EXPERTS, None),
    "device is 'gpu'": lambda: Q.to("gpu"),
    "device must be a name": lambda: fb.to_device(W, 0),
    "array holds Python objects": lambda: fb.to_device([None], "cpu"),
    "n is -1": lambda: fb.set_num_threads(-1),
    "n must be an integer": lambda: fb.set_num_threads(True),
    "make a QuantizedTensor with": fb.QuantizedTensor,
    "make a DeviceArray with": fb.DeviceArray,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    fb.linear(X, Q), fb.linear(X, Q, BIAS)  # a remembered call must not let a wrong one through
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def _unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


DISGUISES = {
    "fortran": np.asfortranarray,
    "negative strides": lambda a: a[..., ::-1].copy()[..., ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": _unaligned,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "subclass": lambda a: a.view(type("Subclass", (np.ndarray,), {})),
    "memoryview": memoryview,
    "__array__": lambda a: type("Holder", (), {"__array__": lambda *_, **__: a})(),
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_layout_makes_no_difference(backend, disguise):
    q = fb.quantize(disguise(W))
    assert (q.dtype, q.codes.tobytes()) == (np.float32, Q.codes.tobytes())
    expected = fb.linear(X, q, BIAS)
    for _ in range(2):
        assert_same_bits(fb.linear(disguise(X), q, BIAS), expected)
        assert_same_bits(fb.linear(X, q, disguise(BIAS)), expected)


def test_zero_strides():
    rows = np.broadcast_to(X[0], X.shape)
    assert_same_bits(fb.linear(rows, Q), fb.linear(rows.copy(), Q))


def test_awkward_outputs():
    for out in (np.zeros(Y.shape, ">f4"), np.zeros_like(Y)[::-1], np.zeros_like(Y, order="F")):
        assert fb.linear(X, Q, BIAS, out=out) is out
        np.testing.assert_array_equal(out, Y)
    out = np.tile(BIAS, (5, 1))
    assert_same_bits(fb.linear(X, Q, out[0], out=out), Y)


def test_out_may_overlap_the_weight():
    out = np.zeros_like(W)
    codes = out.reshape(-1).view(np.uint8)[: Q.codes.size]
    codes[:] = Q.codes[:, 0]
    q = fb.QuantizedTensor.from_dict(Q.to_dict("w") | {"w": codes}, "w")
    assert_same_bits(fb.dequantize(q, out=out), fb.dequantize(Q))


def test_a_quantized_tensor_is_immutable():
    with pytest.raises(AttributeError):
        Q.shape = (64, 48)
    for array in (Q.codes, Q.to_dict("w")["w.absmax"]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_attributes_and_copies():
    assert (Q.format, Q.shape, Q.blocksize, Q.device) == ("nf4", (48, 64), 64, "cpu")
    assert Q.nbytes == W.size // 2 + 48 * 4
    assert (INT8.blocksize, fb.quantize(W, "dynamic8").blocksize) == (64, 256)
    assert Q.to("cpu") is Q
    for twin in (copy.copy(Q), copy.deepcopy(Q), pickle.loads(pickle.dumps(Q))):
        assert repr(twin) == repr(Q)
        assert_same_bits(fb.linear(X, twin, BIAS), fb.linear(X, Q, BIAS))


def test_values_near_the_float32_limit(backend):
    w = np.float32(np.random.default_rng(0).uniform(-1, 1, (16, 64)) * 3.4e38)
    q = fb.quantize(backend.put(w))
    decoded = backend.get(fb.dequantize(q))
    for rows in (1, 70):
        x = reference.gaussian((rows, 64)) * np.float32(1e-30)
        y = backend.get(fb.linear(backend.put(x), q))
        assert reference.relative_error(y, reference.product(x, decoded)) < 2e-4


@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_of_float16_is_not_silent(sign, recwarn):
    w = np.ones((2, 64), np.float32)
    w[1, 0] = sign * 1e5
    q = fb.quantize(w)
    for decode in (
        lambda: fb.dequantize(q, dtype="float16")[1],
        lambda: fb.dequantize(q, out=np.empty((2, 64), np.float16))[1],
        lambda: fb.embedding([1], q, dtype="float16")[0],
    ):
        with pytest.warns(RuntimeWarning, match="exceed float16 .* ask for bfloat16"):
            assert decode()[0] == sign * np.inf
    w[1, 0] = sign * np.inf
    fb.dequantize(fb.quantize(w, check_finite=False), dtype="float16")
    fb.embedding([0], q, dtype="float16")
    assert not recwarn
