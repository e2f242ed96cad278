"""Blockwise 8-bit codes are the true nearest level of any table, on every backend."""

from concurrent.futures import ThreadPoolExecutor

import fewbits as fb
import ml_dtypes
import numpy as np
import pytest

_rng = np.random.default_rng(0)
TABLES = {
    "linear": np.linspace(-1, 1, 256),
    "positive": np.linspace(0, 1, 256) ** 4,
    "shuffled": _rng.permutation(np.linspace(-1, 1, 256) ** 3),
    "duplicates": _rng.choice([-1, -0.3, -0.0, 0.0, 1e-3, 0.7, 0.7001], 256),
    "crowded": 0.5 + _rng.permutation(256) * 2.0**-24,
    "tiny": np.concatenate([2.0 ** -np.arange(128), -(2.0 ** -np.arange(128))]),
    "wide": _rng.standard_normal(256) * 30,
    "constant": np.full(256, 0.25),
}
TABLES = {name: table.astype(np.float32) for name, table in TABLES.items()}


def nearest(table, u):
    """Ties go to the lower level, and equal levels to the lowest code."""
    levels, codes = np.unique(table.astype(np.float64), return_index=True)
    return codes[np.searchsorted((levels[:-1] + levels[1:]) / 2, u)].astype(np.uint8)


def check(place, x, table, blocksize):
    q = fb.quantize(place.put(x), "dynamic8", blocksize=blocksize, table=table)
    stored = place.stored(q)
    table, wide = stored["w.quant_map"], x.astype(np.float32)
    scales = np.maximum.reduceat(np.abs(wide), np.arange(0, x.size, blocksize))
    np.testing.assert_array_equal(stored["w.absmax"], scales)
    scales = scales[np.arange(x.size) // blocksize]
    codes = nearest(table, wide * (1 / np.maximum(scales, np.float32(1e-38))))
    np.testing.assert_array_equal(place.get(q.codes).ravel(), codes)
    assert (
        place.get(fb.dequantize(q)).tobytes() == (table[codes] * scales).astype(x.dtype).tobytes()
    )
    return table


@pytest.mark.parametrize("name", [None, *TABLES])
def test_values_on_and_beside_every_boundary(backend, name):
    table = check(backend, np.zeros(8, np.float32), TABLES.get(name), 4)
    levels = np.unique(table).astype(np.float64)
    middles = ((levels[:-1] + levels[1:]) / 2).astype(np.float32)
    buckets = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    points = np.concatenate([middles, table, buckets[np.isfinite(buckets)]])
    points = points[np.abs(points) < 1]
    x = np.concatenate([points, np.nextafter(points, 1), np.nextafter(points, -1)])
    # A 1 in every block makes the scale exact.
    check(backend, np.insert(x, np.arange(0, x.size, 255), 1), table, 256)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "blocksize", [1, 3, 4, 20, 64, 128, 256, 512, 2048, 4096, 5000, 8192, 10**6]
)
@pytest.mark.sanitizer
def test_any_blocksize(backend, blocksize, dtype):
    rng = np.random.default_rng(blocksize)
    for count in (1, 255, 4096, 13001):
        x = rng.standard_normal(count) * 10 ** rng.uniform(-5, 1, count)
        check(backend, x.astype(dtype), None, blocksize)


@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 3.4e38])
def test_extreme_scales(backend, size):
    check(backend, (np.linspace(-1, 1, 600) * size).astype(np.float32), None, 256)


def test_zero_stays_zero(backend):
    x = np.random.default_rng(0).standard_normal(1024).astype(np.float32)
    x[::2] = x[256:512] = 0
    decoded = backend.get(fb.dequantize(fb.quantize(backend.put(x), "dynamic8")))
    np.testing.assert_array_equal(decoded == 0, x == 0)


@pytest.mark.parametrize("blocksize", [256, 100])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_non_finite_value_is_refused_or_spoils_only_its_block(backend, value, blocksize):
    x = np.ones(1000, np.float32)
    x[blocksize + 7] = value
    with pytest.raises(ValueError, match="NaN"):
        fb.quantize(backend.put(x), "dynamic8", blocksize=blocksize)
    q = fb.quantize(backend.put(x), "dynamic8", blocksize=blocksize, check_finite=False)
    spoiled = ~np.isfinite(backend.get(fb.dequantize(q)))
    np.testing.assert_array_equal(spoiled, np.arange(1000) // blocksize == 1)


def test_eight_threads_with_eight_tables(backend):
    x = np.random.default_rng(0).standard_normal(50000).astype(np.float32)
    with ThreadPoolExecutor(8) as pool:
        tables = list(pool.map(lambda table: check(backend, x, table, 256), [*TABLES.values()] * 4))
    np.testing.assert_array_equal(tables[:8], list(TABLES.values()))
