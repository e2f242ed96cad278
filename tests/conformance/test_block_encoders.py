"""Integers of 2 to 4 bits, block-wise int8, MXFP4, NVFP4 and FP8, against docs/formats.md."""

import fewbits as fb
import ml_dtypes
import numpy as np
import pytest
import reference
from fewbits import _arrays, _loader
from reference import DTYPES, assert_same_bits

RECIPES = {
    "int4": ("int4", {}),
    "int4_zero_points": ("int4", {"symmetric": False, "blocksize": 32}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
    "int8": ("int8", {"blocksize": 48}),
    "fp8": ("fp8", {}),
    "fp8_blocks": ("fp8", {"blocksize": 128}),
}
every_recipe = pytest.mark.parametrize(("format", "options"), RECIPES.values(), ids=RECIPES)
four_bit = pytest.mark.parametrize(("format", "options"), list(RECIPES.values())[:4])
F = np.float32


def _rounded(values, largest, dtype):
    return F(np.clip(values, -largest, largest).astype(dtype))


def _rounded_up(scales, dtype):
    stored = scales.astype(np.float16 if dtype == np.float16 else reference.BFLOAT16)
    return F((stored.view(np.uint16) + (F(stored) < scales)).view(stored.dtype))


def _model(w, format, size, symmetric):
    cols = w.shape[-1]
    x = np.pad(F(w), [(0, 0)] * (w.ndim - 1) + [(0, -cols % size)]).reshape(*w.shape[:-1], -1, size)
    below, above = ((sign * x).max(-1, keepdims=True, initial=0) for sign in (-1, 1))
    largest, half = np.maximum(below, above), F(2 ** (int(format[-1]) - 1))
    if format == "fp8":
        scale = largest / F(448)
        levels = _rounded(x / scale, 448, ml_dtypes.float8_e4m3fn)
    elif format in ("mxfp4", "nvfp4"):
        scale = np.ldexp(F(1), np.frexp(largest)[1] - 3)
        if format == "nvfp4":
            outer = largest.max((-3, -2), keepdims=True) / F(2688)
            stored = _rounded(largest / (outer * F(6)), 448, ml_dtypes.float8_e4m3fn)
            scale = np.maximum(stored, F(2**-9)) * outer
        levels = _rounded(x / scale, 6, ml_dtypes.float4_e2m1fn)
    elif format == "int8":
        scale = _rounded_up(largest / F(127), w.dtype)
        levels = np.rint(x / scale)
    elif symmetric:
        scale = _rounded_up(largest / half, w.dtype) * np.where(above > below, F(-1), F(1))
        levels = np.clip(np.rint(x / scale), -half, half - 1)
    else:
        step = (above + below) / (2 * half - 1)
        scale, zero = _rounded_up(step, w.dtype), np.rint(below / step - half)
        levels = np.clip(np.rint(x / scale) + zero, -half, half - 1) - zero
    return (levels * scale).reshape(*w.shape[:-1], -1)[..., :cols]


def _quantize(backend, w, format, **options):
    q = fb.quantize(backend.put(w), format, **options)
    return q, backend.get(fb.dequantize(q, dtype="float32"))


@pytest.mark.sanitizer
@every_recipe
def test_values_follow_the_rule(backend, format, options):
    for shape, dtype in zip([(3, 20, 256), (33, 576), (5, 202)], DTYPES, strict=True):
        w = reference.varied(shape, dtype)
        q, found = _quantize(backend, w, format, **options)
        assert (q.format, q.shape, q.dtype) == (format, shape, w.dtype)
        expected = _model(w, format, q.blocksize, options.get("symmetric", True))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_integers_follow_it_too(backend, bits, symmetric):
    format = f"int{bits}"
    for shape, dtype in zip([(3, 20, 256), (33, 576), (5, 200)], DTYPES, strict=True):
        w = reference.varied(shape, dtype)
        q, found = _quantize(backend, w, format, symmetric=symmetric)
        np.testing.assert_array_equal(found, _model(w, format, q.blocksize, symmetric))
        searched = _quantize(backend, w, format, symmetric=symmetric, method="search")[1]
        assert np.linalg.norm(searched - F(w)) < 0.95 * np.linalg.norm(found - F(w))
        assert backend.device != "cpu" or 8 * q.nbytes / w.size <= bits + 24 / 64


@four_bit
@pytest.mark.parametrize("weighted", [False, True])
def test_the_search_only_gains_and_agrees_everywhere(backend, format, options, weighted):
    w = reference.varied((24, 384), "bfloat16")
    importance = F(reference.gaussian(384) ** 2) if weighted else None
    search = options | {"method": "search", "importance": importance}
    q, found = _quantize(backend, w, format, **search)
    before, after = (
        ((np.float64(v) - np.float64(w)) ** 2 * (importance if weighted else 1))
        .reshape(-1, q.blocksize)
        .sum(1)
        for v in (_quantize(backend, w, format, **options)[1], found)
    )
    assert (after <= before).all()
    assert (after / before).mean() < 0.97
    with _loader.override("cpu-scalar"):
        expected = fb.quantize(w, format, **search).to_dict("w")
    for key, part in q.to_dict("w").items():
        assert_same_bits(_arrays.to_numpy(part), expected[key])


@every_recipe
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zeros_and_extreme_magnitudes(backend, format, options, dtype):
    limits, shape = ml_dtypes.finfo(dtype), np.linspace(-1, 1, 192).reshape(2, 96)
    shape[1, ::2] = -1
    methods = ["absmax"] if "8" in format else ["absmax", "search"]
    for size in 0, float(limits.tiny) * 16, float(limits.max):
        w = (shape * size).astype(dtype)
        for method in methods:
            q = fb.quantize(backend.put(w), format, method=method, **options)
            error = np.float64(backend.get(fb.dequantize(q))) - np.float64(w)
            assert (abs(error) <= 0.26 * size).all(), (size, method)
    for empty in (0, 64), (3, 0):
        assert _quantize(backend, np.zeros(empty, dtype), format, **options)[1].shape == empty


@every_recipe
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_nan_is_refused_or_spoils_its_own_block(backend, format, options, bad):
    w = reference.gaussian((3, 256))
    w[1, 3] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        fb.quantize(backend.put(w), format, **options)
    q, found = _quantize(backend, w, format, check_finite=False, **options)
    assert np.isnan(found[1, : q.blocksize]).all()
    assert np.isfinite(found).sum() == w.size - q.blocksize


@pytest.mark.parametrize(("cols", "size"), [(512, 128), (576, 64), (2880, 64), (48, 16), (50, 128)])
def test_the_default_block_of_int4_divides_a_row(cols, size):
    assert fb.quantize(np.ones((2, cols), F), "int4").blocksize == size


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int4", {"blocksize": 20}, "blocksize is 20 but int4 needs a multiple of 16"),
        ("mxfp4", {"blocksize": 64}, "has blocks of 32"),
        ("nvfp4", {"nested": True}, "nested is for"),
        ("nf4", {"symmetric": False}, "is for int4"),
        ("fp8", {"method": "search"}, "for 4-bit formats"),
    ],
)
def test_options_that_a_format_lacks_are_refused(format, options, message):
    with pytest.raises(ValueError, match=message):
        fb.quantize(np.ones((2, 64), F), format, **options)
