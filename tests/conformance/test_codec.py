"""quantize, dequantize and embedding give the model's bytes on every backend."""

import hashlib

import fewbits as fb
import ml_dtypes
import numpy as np
import pytest
import reference
from fewbits import _loader
from reference import DTYPES, FORMATS, assert_same_bits

BLOCKSIZES = [32, 64, 128, 256, 512, 1024, 2048, 4096]
SHAPES = [(), (1,), (1, 2), (3, 5, 7), (128,), (33, 65), (64, 128), (7, 4099), (300, 257)]

four_bit = pytest.mark.parametrize("format", ["nf4", "fp4"])
any_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
any_layout = pytest.mark.parametrize(
    ("format", "nested"), [(f, n) for f in FORMATS for n in (False, True) if f != "int8" or not n]
)


def _check_4bit(place, w, format, blocksize):
    q = fb.quantize(place.put(w), format, blocksize=blocksize)
    assert (q.format, q.shape, q.dtype, q.blocksize) == (format, w.shape, w.dtype, blocksize)
    stored = place.stored(q)
    codes, scales = reference.encode_4bit(w, format, blocksize)
    assert_same_bits(stored["w.absmax"], scales)
    assert_same_bits(stored["w"], codes.reshape(-1, 1))
    assert_same_bits(place.get(fb.dequantize(q)), reference.decode(stored).astype(w.dtype))


@four_bit
@any_dtype
def test_4bit_bytes(backend, format, dtype):
    for shape in SHAPES:
        for blocksize in BLOCKSIZES:
            _check_4bit(backend, reference.varied(shape, dtype), format, blocksize)


@pytest.mark.sanitizer
@four_bit
def test_4bit_ties_and_their_neighbours(backend, format):
    levels = np.sort(reference.TABLES[format])
    ties = (levels[1:] + levels[:-1]) / 2
    block = np.concatenate([ties, np.nextafter(ties, 2), np.nextafter(ties, -2), levels, [0, -0.0]])
    block = np.resize(np.float32(block), 64)
    w = np.concatenate([block * np.float32(gain) for gain in (1, 3, 0.1, 7e-20, 5e20)])
    _check_4bit(backend, np.append(w, block[:-3] * np.float32(3)), format, 64)


@four_bit
@any_dtype
def test_4bit_extreme_blocks(backend, format, dtype):
    limits = ml_dtypes.finfo(dtype)
    unit = np.random.default_rng(0).uniform(-1, 1, 64)
    gains = [0, limits.smallest_subnormal, limits.smallest_normal / 4, limits.smallest_normal]
    blocks = [unit * float(gain) for gain in (*gains, limits.max / 3, limits.max, 1)]
    for last in ([], np.zeros(5), unit[:9] * float(gains[2])):
        _check_4bit(backend, np.concatenate([*blocks, last]).astype(dtype), format, 64)


@pytest.mark.sanitizer
@four_bit
@pytest.mark.parametrize("shape", [(5,), (40, 64), (513, 257)], ids=str)
def test_nested_scales(backend, format, shape):
    w = reference.varied(shape)
    stored = backend.stored(fb.quantize(backend.put(w), format, nested=True))
    codes, scales = reference.encode_4bit(w, format, 64)
    assert_same_bits(stored["w"].reshape(-1), codes)

    table = stored["w.nested_quant_map"]
    assert hashlib.sha256(table.tobytes()).hexdigest().startswith("e732639a65f497b4ad684bb1")
    offset = np.float32(reference.state_of(stored)["nested_offset"])
    assert offset == np.float32(scales.astype(np.float64).mean())
    outer = reference.block_maxima(scales - offset, 256)
    assert_same_bits(stored["w.nested_absmax"], outer)
    unit = (scales - offset) / np.repeat(np.maximum(outer, 1e-38), 256)[: scales.size]
    distances = np.abs(unit.astype(np.float64)[:, None] - table)
    chosen = distances[np.arange(scales.size), stored["w.absmax"]]
    assert (chosen <= distances.min(axis=1) + 3e-7 * np.abs(unit)).all()


@any_layout
@any_dtype
def test_every_backend_writes_the_same_bytes(backend, format, nested, dtype):
    for shape in SHAPES:
        w = reference.varied(shape, dtype)
        with _loader.override("cpu-scalar"):
            expected = fb.quantize(w, format, nested=nested).to_dict("w")
        stored = backend.stored(fb.quantize(backend.put(w), format, nested=nested))
        assert list(stored) == list(expected)
        for key, array in stored.items():
            assert_same_bits(array, expected[key])


@pytest.mark.sanitizer
@any_layout
@any_dtype
def test_dequantize_and_embedding(backend, format, nested, dtype):
    for shape in [(37, 33), (50, 384)]:
        q = fb.quantize(backend.put(reference.varied(shape, dtype)), format, nested=nested)
        expected = reference.decode(backend.stored(q)).astype(dtype)
        out, check_fence = backend.fenced(np.full(shape, np.nan, dtype))
        assert fb.dequantize(q, out=out) is out
        check_fence()
        assert_same_bits(backend.get(out), expected)
        for index_type in (np.int32, np.int64):
            indices = np.array([[0, shape[0] - 1, 7], [7, 20, 1]], index_type)
            assert_same_bits(backend.get(fb.embedding(backend.put(indices), q)), expected[indices])


@any_layout
@any_dtype
def test_decoding_to_another_dtype_rounds_once(backend, format, nested, dtype):
    q = fb.quantize(backend.put(reference.varied((129, 640))), format, nested=nested)
    expected = reference.decode(backend.stored(q)).astype(dtype)
    assert_same_bits(backend.get(fb.dequantize(q, dtype=dtype.name)), expected)


@any_layout
def test_parts_at_any_alignment(backend, format, nested):
    w = reference.varied((48, 256))
    stored = backend.stored(fb.quantize(backend.put(w), format, nested=nested))
    shifted = {key: backend.fenced(a, margin=16 + a.itemsize)[0] for key, a in stored.items()}
    q, expected = fb.QuantizedTensor.from_dict(shifted, "w"), reference.decode(stored)
    assert_same_bits(backend.get(fb.dequantize(q, dtype="float32")), expected)
    for rows in (1, 40):
        x = reference.gaussian((rows, 256), "float16")
        y = backend.get(fb.linear(backend.put(x), q))
        limit = reference.INT8_TOLERANCE if format == "int8" else reference.TOLERANCE["float16"]
        assert reference.relative_error(y, reference.product(x, expected)) < limit


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite(backend, format, bad):
    for position in [(0, 0), (2, 131), (4, 255)]:
        w = reference.gaussian((5, 256))
        blocksize = None if format == "int8" else 256
        clean = backend.get(fb.dequantize(fb.quantize(backend.put(w), format, blocksize=blocksize)))
        w[position] = bad
        with pytest.raises(ValueError, match="w holds NaN or infinity"):
            fb.quantize(backend.put(w), format)
        q = fb.quantize(backend.put(w), format, blocksize=blocksize, check_finite=False)
        spoiled, others = backend.get(fb.dequantize(q)), np.arange(5) != position[0]
        assert not np.isfinite(spoiled[position])
        assert_same_bits(spoiled[others], clean[others])


@any_layout
@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (0, 0)], ids=str)
def test_empty_weights(backend, format, nested, shape):
    q = fb.quantize(backend.put(np.zeros(shape, np.float32)), format, nested=nested)
    assert backend.get(fb.dequantize(backend.hold(backend.stored(q)))).shape == shape
    n, k = shape
    bias = reference.gaussian(n)
    for rows in (0, 3, 70):
        y = fb.linear(backend.put(np.ones((rows, k), np.float32)), q, backend.put(bias))
        assert_same_bits(backend.get(y), np.tile(bias, (rows, 1)))
        y = fb.matmul(backend.put(np.ones((rows, n), np.float16)), q)
        assert_same_bits(backend.get(y), np.zeros((rows, k), np.float16))


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", FORMATS)
def test_index_out_of_range(backend, format):
    q = fb.quantize(backend.put(reference.gaussian((10, 64))), format)
    for index in (-1, 10, 2**32, -(2**63)):
        indices = backend.put(np.int64([3, index]))
        if backend.device == "cpu":
            with pytest.raises(IndexError, match=f"indices holds {index} but"):
                fb.embedding(indices, q)
        else:
            rows = backend.get(fb.embedding(indices, q))
            assert np.isfinite(rows[0]).all()
            assert np.isnan(rows[1]).all()


@pytest.mark.parametrize("method", ["absmax", "search"])
@pytest.mark.parametrize(("dtype", "largest"), [("float16", 65504), ("bfloat16", 3.389e38)])
def test_nested_scales_never_round_up_to_infinity(backend, method, dtype, largest):
    w = np.random.default_rng(0).uniform(-1, 1, (64, 256)) * largest
    w[:8] *= 0.01
    q = fb.quantize(backend.put(w.astype(dtype)), nested=True, method=method)
    decoded = backend.get(fb.dequantize(q)).astype(np.float64)
    assert reference.relative_error(decoded, w) < 0.1
