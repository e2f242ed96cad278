"""The search for trellis codes."""

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits import _loader
from fewbits._formats.catalog import TRELLIS
from fewbits._ops import trellis
from reference import BFLOAT16, gaussian


def squared_error(q, w):
    return reference.relative_error(reference.decode(q.to_dict("w")), np.float64(w)) ** 2


@pytest.mark.parametrize("rate", [1, 1.5, 2, 3, 3.5, 4, 6, 8])
def test_the_error_is_near_the_least_that_any_code_has(rate):
    w = gaussian((64, 128))
    q = fb.quantize(w, "trellis", bits=rate)
    assert q.nbytes == w.size * rate / 8 + 2 * (64 + 128)
    assert 1 < squared_error(q, w) / 4.0**-rate < (1.17 if rate <= 4 else 1.4)


@pytest.mark.parametrize(("codebook", "rate"), [("mul1", 2.5), ("mcg", 4), ("3inst", 7.5)])
def test_the_search_finds_levels_that_it_is_given(backend, codebook, rate):
    spec = TRELLIS.variant(codes=codebook, rate=rate)
    words = np.random.default_rng(0).integers(2**32, size=(2, spec.tile_words), dtype=np.uint32)
    levels = np.float32(reference.tile_levels(words, codebook))
    tiles = levels.copy()
    found = trellis.Search(spec, backend.device, len(tiles))(tiles)
    np.testing.assert_array_equal(tiles, levels)
    np.testing.assert_array_equal(reference.tile_levels(found.view(np.uint32), codebook), levels)


@pytest.mark.parametrize("rate", [1, 1.5, 2, 2.5, 3, 4, 5, 6.5, 8])
def test_every_backend_finds_the_same_codes(backend, rate):
    spec, given = TRELLIS.variant(rate=rate), gaussian((5, 16, 16))
    given[1] *= 8  # whose costs saturate
    given[2] = 0
    found, expected = given.copy(), given.copy()
    words = trellis.Search(spec, backend.device, 2)(found)
    with _loader.override("cpu"):
        np.testing.assert_array_equal(words, trellis.Search(spec, "cpu", 5)(expected))
    np.testing.assert_array_equal(found, expected)


def test_it_comes_back_to_the_weights_place(place):
    w = gaussian((2, 20, 50), np.float16)
    q = fb.quantize(place.put(w), "trellis", bits=5)
    assert (q.shape, q.dtype, q.device) == (w.shape, w.dtype, place.device)
    assert reference.relative_error(place.get(fb.dequantize(q)), np.float64(w)) < 0.04


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_uneven_weights(size):
    w = gaussian((48, 96)) * np.geomspace(0.01, 1, 48)[:, None] * np.geomspace(0.1, 10, 96) * size
    w[3], w[:, 5] = 0, 0
    q = fb.quantize(w.astype(BFLOAT16), "trellis")
    decoded = fb.dequantize(q, dtype="float32")
    assert not decoded[3].any()
    assert not decoded[:, 5].any()
    assert squared_error(q, w) < 1.4 * 4.0**-4


def test_zeros():
    assert not fb.dequantize(fb.quantize(np.zeros((16, 16), np.float32), "trellis")).any()


@pytest.mark.parametrize("cols", [200, 256])
def test_error_feedback(cols):
    w = gaussian((32, cols))
    x = gaussian((1000, 24), seed=1) @ gaussian((24, cols), seed=2) + gaussian((1000, cols), seed=3)
    plain, fitted = trellis.encode(3, w), trellis.encode(3, w, lambda _: (x.T @ x, len(x)))
    errors = [np.linalg.norm((fb.dequantize(q) - w) @ x.T) for q in (plain, fitted)]
    assert errors[1] < 0.5 * errors[0]


def test_error_feedback_runs_where_the_hessian_is(torch, torch_device):
    w = gaussian((150, 200), BFLOAT16)
    x = gaussian((1000, 24), seed=1) @ gaussian((24, 200), seed=2) + gaussian((1000, 200), seed=3)
    errors = []
    for hessian in x.T @ x, torch.from_numpy(x.T @ x).to(torch_device):
        q = trellis.encode(3, w, lambda _, h=hessian: (h, len(x)), device=torch_device)
        errors.append(np.linalg.norm((fb.dequantize(q, dtype="float32") - np.float32(w)) @ x.T))
    assert errors[1] == pytest.approx(errors[0], rel=0.03)


def test_rows_and_columns_that_matter_get_less_error():
    w, costs = gaussian((128, 128)), np.where(np.arange(128) % 8, 1.0, 1000.0)
    plain = np.square(fb.dequantize(trellis.encode(4, w)) - w)
    by_rows = trellis.encode(4, w, harm=trellis.Harm(rows=costs))
    by_cols = trellis.encode(4, w, lambda _: (np.diag(np.float32(costs)), 10**6))
    for q, axis in (by_rows, 1), (by_cols, 0):
        # Scales alone would leave 0.25 of the cost.
        assert np.square(fb.dequantize(q) - w).sum(axis) @ costs < 0.35 * plain.sum(axis) @ costs


@pytest.mark.parametrize("rate", [4, 6, 8])
def test_values_beyond_the_codebook_get_its_ends(rate):
    tiles = gaussian((4, 16, 16)) * np.float32(0.8)
    tiles[:, 3, 5], tiles[:, 9, 2] = 5, -1e9
    trellis.Search(TRELLIS.variant(rate=rate), "cpu", len(tiles))(tiles)
    assert (tiles[:, 3, 5] > 2.5).all()
    assert (tiles[:, 9, 2] < -2.5).all()


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (np.ones(64), {}, "need a matrix"),
        (np.ones((0, 64)), {}, "not empty"),
        (np.full((16, 16), np.nan), {"check_finite": False}, "NaN"),
        (np.ones((16, 16)), {"bits": 9}, "from 1 to 8"),
        (np.ones((16, 16)), {"blocksize": 64}, "no blocksize"),
        (np.ones((16, 16)), {"nested": True}, "no nested"),
        (np.ones((16, 16)), {"format": "nf4", "bits": 4}, "bits is for trellis"),
    ],
)
def test_refusals(w, options, message):
    with pytest.raises(ValueError, match=message):
        fb.quantize(np.float32(w), **{"format": "trellis"} | options)
