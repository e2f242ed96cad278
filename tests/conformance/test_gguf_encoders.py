"""GGUF's types, judged by the gguf package's decoder and by the errors that their steps allow."""

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits import _loader
from fewbits._containers.published.gguf import BLOCK_TYPES, packed
from fewbits._formats.catalog import GGUF_BITS
from reference import DTYPES, assert_same_bits

every_format = pytest.mark.parametrize("format", GGUF_BITS)
every_method = pytest.mark.parametrize("method", ["absmax", "search"])


def weights(shape=(64, 512)):
    return np.float32(np.random.default_rng(0).standard_t(8, shape) * 0.02)


@every_format
@every_method
def test_the_blocks_of_a_file_hold_what_was_encoded(format, method, need):
    gguf, kind = need("gguf"), BLOCK_TYPES[format.upper()]
    q = fb.quantize(weights((3, 5, 256)), format, method=method)
    decoded = gguf.dequantize(packed(kind, q._parts), gguf.GGMLQuantizationType(kind.id))
    np.testing.assert_array_equal(decoded.reshape(q.shape), fb.dequantize(q))
    assert (q.format, q.dtype) == (format, np.float32)
    assert format != "q8_0" or q.codes.min() > -128


# Of these weights, relative to their norm, as llama.cpp's ggml_quantize_chunk leaves it.
ERRORS = {"q2_k": 0.3171, "q3_k": 0.165, "q4_k": 0.07766, "q5_k": 0.03957, "q6_k": 0.01974}
ERRORS |= {"q4_0": 0.09717, "q4_1": 0.08418, "q5_0": 0.04817, "q5_1": 0.04098, "q8_0": 0.006063}
ERRORS |= {"iq4_nl": 0.08251, "iq4_xs": 0.08318}


@every_format
def test_the_search_beats_llama_cpp_and_heeds_importance(format):
    w, importance = weights(), np.where(np.arange(512) % 4, 1, 100)
    plain, searched = (fb.quantize(w, format, method=method) for method in ("absmax", "search"))
    errors = [np.linalg.norm(fb.dequantize(q) - w) / np.linalg.norm(w) for q in (searched, plain)]
    assert errors[0] < 0.98 * ERRORS[format]
    assert errors[0] < errors[1] < 1.15 * ERRORS[format]
    weighted = fb.quantize(w, format, method="search", importance=importance * 1e30)
    costs = [(np.square(fb.dequantize(q) - w) * importance).sum() for q in (weighted, searched)]
    assert costs[0] < 0.9 * costs[1]


@every_format
def test_every_backend_and_library_gives_the_same_bytes(format, place):
    w = weights((7, 768 if GGUF_BITS[format][1] else 96)).astype(np.float16)
    options = {"method": "search", "importance": np.linspace(0, 1, w.shape[1])}
    if place.on_gpu and place.device == "cpu":  # FEWBITS_BACKEND has left the CPU out
        with pytest.raises(fb.BackendError, match="only the CPU library writes"):
            fb.quantize(w, format, **options)
        return
    found = place.stored(fb.quantize(place.put(w), format, **options))
    with _loader.override("cpu-scalar"):
        expected = fb.quantize(w, format, **options)
    for key, part in expected.to_dict("w").items():
        assert_same_bits(found[key], part)


@every_format
@every_method
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_of_any_size_or_sign(format, method, dtype):
    normal, bits = weights((1, 256)) / 0.02, GGUF_BITS[format][0]
    rows = [normal * size for size in (0, 1e-3, 1, 3e3)] + [np.abs(normal) + 9, 0 * normal - 3]
    w = np.concatenate(rows).astype(dtype)
    decoded = fb.dequantize(fb.quantize(w, format, method=method), dtype="float32")
    errors = np.linalg.norm(decoded - np.float32(w), axis=1)
    assert (errors <= 2.5 * 2.0**-bits * np.linalg.norm(np.float32(w), axis=1)).all()
    assert fb.quantize(w[:0], format).shape == (0, 256)


@pytest.mark.parametrize("format", ["q4_0", "q5_1", "q4_k", "q6_k"])
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "NaN"), (3e38, "too large")]
)
def test_a_value_that_no_block_holds(format, value, message):
    w = weights((2, 512))
    w[1, 300] = value
    with pytest.raises(ValueError, match=message):
        fb.quantize(w, format, method="search")
    decoded = fb.dequantize(fb.quantize(w, format, method="search", check_finite=False))
    assert np.isnan(decoded[1, 288:320]).all()
    assert np.isfinite(decoded.reshape(-1)[:768]).all()


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("q4_k", {}, r"multiple of 256 elements, but w has shape \(2, 96\)"),
        ("q4_0", {"blocksize": 64}, "has blocks of 32"),
        ("q4_0", {"nested": True}, "has no nested"),
        ("q8_0", {"symmetric": False}, "has no zero points"),
    ],
)
def test_refusals(format, options, message):
    with pytest.raises(ValueError, match=message):
        fb.quantize(weights((2, 96)), format, **options)


def test_jax_arrays_go_through_the_host(jax):
    w = weights((2, 256))
    q = fb.quantize(jax.numpy.asarray(w), "q4_k")
    decoded = jax.jit(fb.dequantize)(q)
    reference.assert_same_bits(np.asarray(decoded), fb.dequantize(fb.quantize(w, "q4_k")))
    with pytest.raises(ValueError, match="not under jit"):
        jax.jit(lambda x: fb.quantize(x, "q4_k", check_finite=False))(w)
