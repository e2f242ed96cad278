"""quantize(method="search"): lower error than absmax, in the same bytes."""

import fewbits as fb
import numpy as np
import pytest
import reference
from reference import BFLOAT16, gaussian, varied

both_formats = pytest.mark.parametrize("format", ["nf4", "fp4"])
flat_and_nested = pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])


def stored(place, w, format="nf4", importance=None, **options):
    importance = None if importance is None else place.put(importance)
    return place.stored(fb.quantize(place.put(w), format, importance=importance, **options))


def block_errors(tensors, w, importance=None):
    squares = (reference.decode(tensors).astype(np.float64) - w.astype(np.float64)) ** 2
    squares = (squares if importance is None else squares * importance).reshape(-1)
    starts = np.arange(0, squares.size, reference.state_of(tensors)["blocksize"])
    return np.add.reduceat(squares, starts)


def compare(place, w, format="nf4", importance=None, **options):
    """The error of the search as a share of absmax's, having checked that it is never worse."""
    found = stored(place, w, format, importance, method="search", **options)
    after = block_errors(found, w, importance)
    before = block_errors(stored(place, w, format, **options), w, importance)
    if options.get("nested"):
        after, before = after.sum(), before.sum()
    assert np.all(after <= before * (1 + 1e-6))
    return after.sum() / max(before.sum(), 1e-300)


def uneven_importance(cols):
    return np.exp(2 * gaussian(cols, seed=5))


@flat_and_nested
@pytest.mark.parametrize(("format", "plain", "weighted"), [("nf4", 0.87, 0.6), ("fp4", 0.87, 0.6)])
def test_the_error_falls(backend, format, nested, plain, weighted):
    w = gaussian((96, 512))
    assert compare(backend, w, format, nested=nested) < plain
    assert compare(backend, w, format, uneven_importance(512), nested=nested) < weighted


@pytest.mark.sanitizer
@flat_and_nested
@pytest.mark.parametrize("blocksize", [32, 64, 256, 4096])
@pytest.mark.parametrize("shape", [(1,), (3, 7), (700, 1), (33, 40), (131, 257), (2, 5, 4104)])
def test_any_shape(backend, shape, blocksize, nested):
    dtype = reference.DTYPES[(shape[-1] + blocksize // 32) % 3]
    for format, importance in [("nf4", uneven_importance(shape[-1])), ("fp4", None)]:
        w = varied(shape, dtype)
        share = compare(backend, w, format, importance, blocksize=blocksize, nested=nested)
        assert share < 0.98 or w.size < 1000


@both_formats
@flat_and_nested
def test_codes_are_nearest_under_the_stored_scales(backend, format, nested):
    w = varied((301, 65))
    found = stored(backend, w, format, uneven_importance(65), method="search", nested=nested)
    scales = np.repeat(reference.scales_of(found), 64)[: w.size, None]
    nearest = np.abs(w.reshape(-1, 1) - scales * reference.TABLES[format]).min(axis=1)
    np.testing.assert_allclose(np.abs(reference.decode(found) - w).ravel(), nearest, atol=1e-5)
    assert found["w"][-1, 0] & 15 == (7 if format == "nf4" else 0)
    reference.assert_same_bits(
        backend.get(fb.dequantize(backend.hold(found))), reference.decode(found)
    )


def hard_weights():
    w = gaussian((300, 64))
    yield "zeros", np.zeros_like(w)
    yield "constant", np.full_like(w, -0.3)
    yield "sparse", w * (np.abs(w) > 2.5)
    yield "one sign", np.abs(w)
    yield "tiny", w * np.float32(1e-28)
    yield "subnormal", w * np.float32(1e-41)
    yield "huge", w * np.float32(5e37)
    yield "uneven blocks", w * np.float32(1000.0) ** np.sign(gaussian((300, 1), seed=1))
    yield "heavy tails", (w / gaussian(w.shape, seed=2)).astype(BFLOAT16)


@both_formats
@flat_and_nested
@pytest.mark.parametrize("w", [pytest.param(w, id=name) for name, w in hard_weights()])
def test_never_worse_on_hard_weights(backend, w, format, nested):
    for importance in (None, uneven_importance(64)):
        assert compare(backend, w, format, importance, nested=nested) <= 1 + 1e-6


@both_formats
@flat_and_nested
def test_weights_that_were_quantized_before(backend, format, nested):
    w = reference.decode(stored(backend, varied((300, 64)), format, nested=nested))
    assert compare(backend, w, format, nested=nested) <= 1 + 1e-6


@flat_and_nested
def test_extreme_importance(backend, nested):
    w, importance = gaussian((64, 128)), uneven_importance(128)
    usual = compare(backend, w, "nf4", importance, nested=nested)
    for gain in np.float32([1e-25, 1e25]):
        share = compare(backend, w, "nf4", importance * gain, nested=nested)
        assert share == pytest.approx(usual, rel=0.01)
    assert compare(backend, w, "nf4", np.zeros_like(importance), nested=nested) == 0
    importance[::64] = 1e7
    assert compare(backend, w, "nf4", importance, nested=nested) < 0.5


@both_formats
def test_float16_stays_finite(backend, format):
    w = np.clip(gaussian((64, 64)) * 4e4, -65504, 65504).astype(np.float16)
    q = fb.quantize(backend.put(w), format, method="search")
    assert np.isfinite(backend.get(fb.dequantize(q))).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(backend, bad):
    w = gaussian((40, 64))
    clean = reference.decode(stored(backend, w, method="search"))
    w[17, 3] = bad
    for nested in (False, True):
        with pytest.raises(ValueError, match="NaN or infinity"):
            stored(backend, w, method="search", nested=nested)
    with np.errstate(invalid="ignore"):
        found = reference.decode(stored(backend, w, method="search", check_finite=False))
    assert not np.isfinite(found[17]).any()
    reference.assert_same_bits(np.delete(found, 17, 0), np.delete(clean, 17, 0))


@flat_and_nested
def test_repeats_and_takes_an_empty_weight(place, nested):
    w, importance = varied((520, 200)), uneven_importance(200)
    first, second = (
        stored(place, w, "nf4", importance, method="search", nested=nested) for _ in "12"
    )
    for key, array in first.items():
        reference.assert_same_bits(second[key], array)
    empty = fb.quantize(place.put(np.float32(w[:0])), method="search", nested=nested)
    assert empty.shape == (0, 200)


@both_formats
@flat_and_nested
def test_products_take_negative_scales(backend, format, nested):
    found = stored(backend, varied((256, 512)), format, method="search", nested=nested)
    assert (reference.scales_of(found) < 0).any() == (format == "nf4")
    for rows in (1, 16, 200):
        x = gaussian((rows, 512), BFLOAT16)
        y = backend.get(fb.linear(backend.put(x), backend.hold(found)))
        expected = reference.product(x, reference.decode(found))
        assert reference.relative_error(y, expected) < reference.TOLERANCE["bfloat16"]


@both_formats
@flat_and_nested
def test_bitsandbytes_reads_it(bnb, torch, format, nested):
    w = torch.from_numpy(varied((96, 256)))
    q = fb.quantize(w, format, method="search", nested=nested)
    tensors = q.to_dict("w")
    codes = tensors.pop("w")
    state = bnb.functional.QuantState.from_dict(tensors, device="cpu")
    torch.testing.assert_close(bnb.functional.dequantize_4bit(codes, state), fb.dequantize(q))
