"""Products that round x to 8 bits first."""

import itertools

import fewbits as fb
import format_cases
import numpy as np
import pytest
import reference
from fewbits import _loader
from places import CPU_PLACES

KINDS = ["int8", "fp8"]
either = pytest.mark.parametrize("kind", KINDS)


def decoded(q):
    return reference.decode(q.to_dict("w"))


@either
@pytest.mark.parametrize("format", [*format_cases.FORMATS, *format_cases.TRELLISES])
def test_every_format_on_all_four_products(kind, format):
    """The middle expert has few rows, which stay as they are."""
    dense, experts = (format_cases.random_weight(format, (*e, 64, 256)) for e in ((), (3,)))
    offsets, limit = [1, 65, 69, 140], reference.ROUNDED_TOLERANCE[kind]
    for backward in (False, True):
        x = reference.gaussian((141, 64 if backward else 256))
        y = (fb.matmul if backward else fb.linear)(x, dense, activations=kind)
        expected = reference.product(x, decoded(dense), backward=backward)
        assert limit / 10 < reference.relative_error(y, expected) < limit
        product = fb.grouped_matmul if backward else fb.grouped_linear
        y = product(x, experts, offsets, activations=kind)
        expected = reference.product(x, decoded(experts), backward=backward, offsets=offsets)
        errors = [
            reference.relative_error(y[a:b], expected[a:b]) for a, b in itertools.pairwise(offsets)
        ]
        assert errors[1] < reference.TOLERANCE["float32"] < min(errors[::2]) < max(errors) < limit
        assert not y[[0, 140]].any()


@pytest.mark.parametrize(
    ("format", "scheme"),
    [
        ("nf4", ()),
        ("int8", ()),
        ("fp8", ()),
        ("block_fp8", (128,)),
        ("block_fp8_ue8m0", (128, True)),
        ("mxfp8", (32, True)),
    ],
)
def test_fp8_is_the_product_of_the_rounded_x(format, scheme):
    q, x = format_cases.random_weight(format, (24, 256)), reference.varied((520, 256))
    x[:, 3] *= 1e5  # so that the rest are subnormal
    x[:, 3] *= np.arange(520) % 2
    found = fb.linear(x, q, activations="fp8")
    expected = reference.product(reference.in_fp8(x, *scheme), decoded(q))
    assert max(map(reference.relative_error, found, expected)) < 2 * reference.TOLERANCE["float32"]


def test_w8a8_multiplies_its_own_codes_by_those_of_each_token():
    q, x = format_cases.random_weight("w8a8", (2, 24, 2100)), reference.varied((40, 2100))
    rows, offsets = fb.int8.quantize_rows(x), [0, 20, 40]
    rounded = rows.codes * np.float64(rows.scales)[:, None] / 127
    expected = reference.product(rounded, decoded(q), offsets=offsets)
    found = fb.grouped_linear(x, q, offsets, activations="int8")
    assert reference.relative_error(found, expected) < 1e-6


def test_llm_int8_is_int8_with_outliers():
    q, x = fb.quantize(reference.varied((24, 96)), "int8"), reference.gaussian((40, 96))
    for threshold in (0, 3):
        found = fb.linear(x, q, threshold=threshold, activations="int8")
        reference.assert_same_bits(found, fb.linear(x, q, threshold=threshold))


def test_int8_withstands_outlier_columns():
    """With one scale for a row, and no rotation, all other columns would round to zero."""
    w, x = reference.gaussian((64, 4096)), reference.gaussian((64, 4096), seed=1)
    w[:, 7], x[:, 7] = 0, 1000
    q = fb.quantize(w)
    assert reference.relative_error(fb.linear(x, q, activations="int8"), fb.linear(x, q)) < 0.3


@pytest.mark.parametrize("product", [fb.linear, fb.matmul])
def test_int8_depends_on_neither_the_threads_nor_the_other_rows(product):
    q = fb.quantize(reference.varied((1100, 1100)))
    x = reference.gaussian((114, 1100))
    try:
        fb.set_num_threads(1)
        expected = product(x, q, activations="int8")
        fb.set_num_threads(3)
        reference.assert_same_bits(product(x, q, activations="int8"), expected)
    finally:
        fb.set_num_threads(0)
    reference.assert_same_bits(product(x[50:], q, activations="int8"), expected[50:])
    for place in CPU_PLACES:  # whose codes and integer sums are the same
        with _loader.override(place.backend):
            found = product(x[50:], q, activations="int8")
        assert reference.relative_error(found, expected[50:]) < 1e-6


@either
@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_a_row_may_have_any_size(kind, size):
    q, x = fb.quantize(reference.varied((300, 96))), reference.gaussian((64, 96))
    x[3] *= size
    x[5, 2] = np.inf
    y, expected = fb.linear(x, q, activations=kind), reference.product(x[3], decoded(q))
    assert reference.relative_error(y[3], expected) < reference.ROUNDED_TOLERANCE[kind]
    assert np.isfinite(y).any(axis=1).tolist() == [row != 5 for row in range(64)]


@pytest.mark.parametrize("product", [fb.linear, fb.matmul])
def test_a_repeated_call_keeps_to_its_own_type_and_few_rows_to_theirs(product):
    q, x = fb.quantize(reference.varied((64, 64))), reference.gaussian((64, 64))
    for rows, count in (x, 3), (x[:63], 2), (x[:17], 2), (x[:16], 1):
        found = [product(rows, q, activations=kind).tobytes() for kind in [None, *KINDS] * 2]
        assert found[:3] == found[3:]
        assert len(set(found)) == count


def test_bad_options():
    q, x = fb.quantize(reference.varied((8, 64)), "int8"), reference.gaussian((2, 64))
    with pytest.raises(ValueError, match="activations is 'int4' but must be one of 'int8', 'fp8'"):
        fb.linear(x, q, activations="int4")
    for wrong in (True, ["fp8"]):
        with pytest.raises(TypeError, match="activations is"):
            fb.linear(x, q, activations=wrong)
    with pytest.raises(ValueError, match="rules out exact"):
        fb.linear(x, q, activations="int8", exact=True)
    with pytest.raises(ValueError, match="rules out a threshold"):
        fb.linear(x, q, activations="fp8", threshold=6)


@either
def test_jax_rounds_both_ways(kind, jax):
    q, x = fb.quantize(reference.varied((64, 64))), reference.gaussian((64, 64))
    with jax.default_device(jax.devices("cpu")[0]):
        held = fb.quantize(jax.numpy.asarray(reference.varied((64, 64))))
        y, backward = jax.vjp(jax.jit(lambda x: fb.linear(x, held, activations=kind)), x)
        reference.assert_same_bits(y, fb.linear(x, q, activations=kind))
        reference.assert_same_bits(backward(y)[0], fb.matmul(np.asarray(y), q, activations=kind))
