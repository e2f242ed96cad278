"""The same results through every array library, whatever the arrays' layout."""

import fewbits as fb
import numpy as np
import product_cases
import pytest
import reference
from product_cases import Case
from reference import DTYPES, FORMATS, assert_same_bits


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_round_trip(place, format, dtype):
    w = reference.varied((3, 5, 70), dtype)
    q = fb.quantize(place.put(w), format, nested=format != "int8")
    stored = place.stored(q)
    assert_same_bits(place.get(q.codes), stored["w"])
    decoded = place.get(fb.dequantize(q))
    assert_same_bits(decoded, reference.decode(stored).astype(dtype))
    assert reference.relative_error(decoded, np.float64(w)) < 0.2
    assert_same_bits(place.get(fb.dequantize(place.hold(stored), dtype=dtype)), decoded)


@pytest.mark.parametrize("dtype", reference.TOLERANCE)
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "float32", "nested": True},
        {"backward": True},
        {"experts": 3},
        {"experts": 3, "backward": True},
        {"format": "int8", "threshold": 3.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_products(place, dtype, options):
    for rows in (2, 70):
        case = Case(rows, 192, 256, dtype, **options)
        given = product_cases.problem(case)
        x, bias, offsets = (
            a if a is None else place.put(a) for a in (given.x, given.bias, given.offsets)
        )
        q = place.hold(given.stored)
        y = place.get(product_cases.run(case, x, q, bias, offsets))
        product_cases.assert_close(case, y, "int8_many" if case.threshold and rows > 8 else "")
        assert_same_bits(place.get(product_cases.run(case, x, q, bias, offsets)), y)
        out = place.poisoned(y.shape, y.dtype)
        assert product_cases.run(case, x, q, bias, offsets, out) is out
        assert_same_bits(place.get(out), y)


@pytest.fixture
def q(place):
    return fb.quantize(place.put(reference.varied((64, 64))))


@pytest.mark.parametrize("shape", [(64,), (1, 64), (2, 3, 64), (2, 0, 64)], ids=str)
def test_leading_dimensions(place, q, shape):
    x = reference.gaussian(shape)
    flat = place.get(fb.linear(place.put(x.reshape(-1, 64)), q))
    for _ in range(2):
        assert_same_bits(place.get(fb.linear(place.put(x), q)), flat.reshape(shape))


def test_misaligned_arrays(place, q):
    x, bias = reference.gaussian((5, 64), "float16"), reference.gaussian(64, "float16")
    expected = place.get(fb.linear(place.put(x), q, place.put(bias)))
    odd_x, odd_bias = (place.fenced(array, margin=18)[0] for array in (x, bias))
    assert_same_bits(place.get(fb.linear(odd_x, q, place.put(bias))), expected)
    assert_same_bits(place.get(fb.linear(place.put(x), q, odd_bias)), expected)
    out, check_fence = place.fenced(np.zeros_like(x), margin=18)
    fb.linear(odd_x, q, odd_bias, out=out)
    check_fence()
    assert_same_bits(place.get(out), expected)
    assert_same_bits(
        place.get(fb.quantize(odd_x).codes), place.get(fb.quantize(place.put(x)).codes)
    )


@pytest.mark.parametrize(("nested", "margin"), [(False, 4), (True, 4), (True, 1)])
@pytest.mark.parametrize("rows", [3, 100])
def test_misaligned_scales(place, nested, margin, rows):
    """A file packs its tensors, so a stored part may start at any multiple of its element."""
    case = Case(rows, 256, 512, "float16", nested=nested)
    given = product_cases.problem(case)
    parts = {key: place.put(array) for key, array in given.stored.items()}
    parts["w.absmax"] = place.fenced(given.stored["w.absmax"], margin)[0]
    y = fb.linear(place.put(given.x), fb.QuantizedTensor.from_dict(parts, "w"))
    product_cases.assert_close(case, place.get(y), "")


VIEWS = {
    "transposed": lambda a: a[:64, :64].T,
    "every other": lambda a: a[::2, ::2],
    "some columns": lambda a: a[:64, 3:67],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_arrays(place, q, view):
    if place.library == "fewbits":
        pytest.skip("a DeviceArray has no strided views")
    base = reference.gaussian((128, 128))
    strided, plain = view(place.put(base)), place.put(view(base))
    assert_same_bits(place.get(fb.quantize(strided).codes), place.get(fb.quantize(plain).codes))
    expected = place.get(fb.linear(plain, q, plain[0]))
    assert_same_bits(place.get(fb.linear(strided, q, plain[0])), expected)
    assert_same_bits(place.get(fb.linear(plain, q, strided[0])), expected)

    whole = place.put(base)
    fb.linear(plain, q, plain[0], out=view(whole))
    view(base)[...] = expected
    assert_same_bits(place.get(whole), base)


def test_out_may_be_the_input(place, q):
    x = place.put(reference.gaussian((70, 64)))
    expected = place.get(fb.linear(x, q))
    fb.linear(x, q, out=x)
    assert_same_bits(place.get(x), expected)


@pytest.mark.parametrize("index_type", ["uint8", "int16", "int32", "int64"])
def test_any_integer_type_indexes(place, q, index_type):
    decoded, indices = place.get(fb.dequantize(q)), np.array([[63, 0], [5, 5]], index_type)
    assert_same_bits(place.get(fb.embedding(place.put(indices), q)), decoded[indices])
    assert_same_bits(place.get(fb.embedding(indices.tolist(), q)), decoded[indices])
    assert_same_bits(place.get(fb.embedding(7, q)), decoded[7])
    assert place.get(fb.embedding([], q)).shape == (0, 64)

    experts = fb.quantize(place.put(reference.gaussian((2, 8, 64))))
    x, offsets = place.put(reference.gaussian((5, 64))), np.array([0, 2, 5], index_type)
    expected = place.get(fb.grouped_linear(x, experts, offsets.tolist()))
    assert_same_bits(place.get(fb.grouped_linear(x, experts, place.put(offsets))), expected)


def test_a_weight_serves_another_library(place):
    w, x = reference.varied((64, 64)), place.put(reference.gaussian((3, 64)))
    expected = place.get(fb.linear(x, fb.quantize(place.put(w))))
    q = fb.quantize(w).to(place.device)
    assert isinstance(q.codes, np.ndarray if place.device == "cpu" else fb.DeviceArray)
    for _ in range(2):
        assert_same_bits(place.get(fb.linear(x, q)), expected)


def test_save_and_load(place, q, tmp_path):
    bias = reference.gaussian(64, "bfloat16")
    fb.save(tmp_path / "a", {"layer.weight": q, "layer.bias": place.put(bias)})
    loaded = fb.load(tmp_path / "a", device=place.device, like=q.codes)
    assert_same_bits(place.get(loaded["layer.bias"]), bias)
    assert_same_bits(place.get(fb.dequantize(loaded["layer.weight"])), place.get(fb.dequantize(q)))
