"""The primitives of fewbits.int8."""

import fewbits as fb
import int8_model as model
import numpy as np
import pytest
from numpy.testing import assert_array_equal

QUANTIZERS = [
    pytest.param(fb.int8.quantize_rows, False, id="rows"),
    pytest.param(fb.int8.quantize_columns, True, id="columns"),
]


@pytest.mark.sanitizer
@pytest.mark.parametrize(("quantize", "by_column"), QUANTIZERS)
@pytest.mark.parametrize("dtype", model.FLOATS)
def test_quantizing_matches_the_model(backend, quantize, by_column, dtype):
    for shape in [(1, 1), (3, 7), (70, 264), (33, 601), (2, 9000)]:
        x = model.activations(shape, dtype)
        for threshold in (0.0, 6.0):
            found = quantize(backend.put(x), threshold=threshold)
            for part, wanted in zip(found, model.quantize(x, threshold, by_column), strict=True):
                assert_array_equal(backend.get(part), wanted, strict=True)


def test_ties_go_to_even_and_the_threshold_itself_is_an_outlier(backend):
    x = np.tile(np.float32([[127, 0.5, 1.5, -2.5, 128, 7], [-127, 3.5, 0, 0, 100, -500]]), 8)
    codes, scales, outliers = map(backend.get, fb.int8.quantize_rows(backend.put(x), threshold=128))
    assert_array_equal(codes, np.tile([[127, 0, 2, -2, 0, 0], [-127, 4, 0, 0, 0, 0]], 8))
    assert_array_equal(scales, [127, 127])
    assert_array_equal(outliers, np.tile([False] * 4 + [True] * 2, 8))


@pytest.mark.parametrize(("quantize", "by_column"), QUANTIZERS)
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_unusual_values_spoil_only_their_own_row(backend, quantize, by_column, threshold):
    x = np.ones((5, 40), np.float32)
    x[0], x[1, 3], x[2, 39], x[3] = 0, np.nan, -np.inf, 1e-44
    found = quantize(backend.put(x.T if by_column else x), threshold=threshold)
    codes, scales, _ = map(backend.get, found)
    assert_array_equal(scales, np.float32([0, np.nan, 1 if threshold else np.inf, 1e-44, 1]))
    wanted = np.int8([0, 0, 127 if threshold else 0, 0, 127])[:, None]
    assert_array_equal((codes.T if by_column else codes)[:, :39], wanted.repeat(39, 1))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 1), (5, 7, 3), (33, 70, 131), (1, 4, 16), (150, 300, 528), (600, 12, 80)],
)
def test_matmul_is_exact(backend, m, n, k):
    a, b = model.codes((m, k), 1), model.codes((n, k), 2)
    out = backend.poisoned((m, n), np.int32)
    assert fb.int8.matmul(backend.put(a), backend.put(b), out=out) is out
    assert_array_equal(backend.get(out), a.astype(np.float64) @ b.T)


@pytest.mark.parametrize("k", [131056, 131071])
def test_the_longest_sums_of_the_largest_codes_are_exact(backend, k):
    a = np.int8([-128, 127, -127, 1])[:, None].repeat(k, 1)
    found = backend.get(fb.int8.matmul(backend.put(a), backend.put(a)))
    assert_array_equal(found, np.outer(a[:, 0].astype(np.int64), a[:, 0]) * k)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize("bias_dtype", [None, np.float32, np.float16])
def test_rescaling_gives_the_same_bytes_everywhere(backend, dtype, bias_dtype):
    rng = np.random.default_rng(0)
    sums = rng.integers(-(2**27), 2**27, (37, 301), np.int32)
    rows, cols = rng.random(37, np.float32), rng.random(301, np.float32)
    bias = rng.standard_normal(301).astype(bias_dtype) if bias_dtype else None
    wanted = sums.astype(np.float32) * np.outer(rows, cols) * (np.float32(1) / np.float32(127**2))
    operands = [backend.put(each) for each in (sums, rows, cols, bias) if each is not None]
    out = fb.int8.rescale(*operands, out=backend.poisoned(sums.shape, dtype))
    assert_array_equal(backend.get(out), (wanted + bias if bias_dtype else wanted).astype(dtype))


def test_the_steps_make_a_linear_layer_in_every_library(place):
    x, w = (
        model.activations((2, 9, 96), np.float16, 0),
        model.activations((20, 96), np.float32, 0, 1),
    )
    xq, wq = fb.int8.quantize_rows(place.put(x)), fb.int8.quantize_rows(place.put(w))
    assert tuple(xq.scales.shape) == (2, 9)
    assert not place.get(xq.outliers).any()
    y = place.get(fb.int8.rescale(fb.int8.matmul(xq.codes, wq.codes), xq.scales, wq.scales))
    wanted = x @ w.T
    assert (y.shape, y.dtype) == (wanted.shape, np.float32)
    assert np.linalg.norm(y - wanted) < 2e-2 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 16), (4, 0, 16), (3, 4, 0)])
def test_empty_arrays(backend, m, n, k):
    x = backend.put(np.ones((m, k), np.float32))
    xq = fb.int8.quantize_rows(x, threshold=6)
    wq = fb.int8.quantize_rows(backend.put(np.ones((n, k), np.float32)))
    assert_array_equal(backend.get(xq.scales), np.full(m, min(k, 1)))
    assert_array_equal(backend.get(fb.int8.quantize_columns(x).scales), np.full(k, min(m, 1)))
    sums = fb.int8.matmul(xq.codes, wq.codes, out=backend.poisoned((m, n), np.int32))
    y = fb.int8.rescale(sums, xq.scales, wq.scales, dtype="float16")
    assert_array_equal(backend.get(sums), np.zeros((m, n)))
    assert_array_equal(backend.get(y), np.zeros((m, n), np.float16), strict=True)


def test_bad_arguments_are_named():
    codes, sums, ones = np.ones((2, 8), np.int8), np.ones((2, 3), np.int32), np.ones(3, np.float32)
    for threshold in (-1, float("nan")):
        with pytest.raises(ValueError, match="threshold"):
            fb.int8.quantize_rows(ones, threshold=threshold)
    with pytest.raises(TypeError, match="x is int8"):
        fb.int8.quantize_columns(codes)
    with pytest.raises(ValueError, match="x is a scalar"):
        fb.int8.quantize_rows(np.float32(1))
    with pytest.raises(TypeError, match="b is uint8"):
        fb.int8.matmul(codes, codes.view(np.uint8))
    with pytest.raises(ValueError, match=r"needs \(N, 8\)"):
        fb.int8.matmul(codes, codes.T)
    with pytest.raises(ValueError, match="overflow"):
        fb.int8.matmul(np.ones(131072, np.int8), np.ones((1, 131072), np.int8))
    with pytest.raises(ValueError, match="row_scales has shape"):
        fb.int8.rescale(sums, ones, ones)
    with pytest.raises(ValueError, match="bias has shape"):
        fb.int8.rescale(sums, ones[:2], ones, ones[:2])
    with pytest.raises(TypeError, match="out is int32"):
        fb.int8.rescale(sums, ones[:2], ones, out=sums)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_the_steps_agree_with_bitsandbytes(torch, bnb, threshold):
    x = torch.from_numpy(model.activations((40, 256), np.float16))
    w = torch.from_numpy(model.codes((24, 256)))
    ours = fb.int8.quantize_rows(x, threshold=threshold)
    codes, scales, columns = bnb.functional.int8_vectorwise_quant(x.clone(), threshold)
    assert torch.equal(ours.codes, codes)
    assert torch.equal(ours.scales, scales)
    assert ours.outliers.nonzero().ravel().tolist() == (columns.tolist() if threshold else [])
    sums = fb.int8.matmul(codes, w)
    assert torch.equal(sums, bnb.functional.int8_linear_matmul(codes, w))
    theirs = bnb.functional.int8_mm_dequant(sums, scales, scales[:24])
    found = fb.int8.rescale(sums, scales, scales[:24], dtype=theirs.dtype)
    torch.testing.assert_close(found, theirs)
