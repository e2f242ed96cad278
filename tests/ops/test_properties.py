"""Seeded random shapes, values and damage, on every backend."""

import contextlib

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits import _loader
from places import ALSO_ON_GPU, BACKEND_PLACES
from reference import DTYPES, FORMATS, assert_same_bits

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
arrays = pytest.importorskip("hypothesis.extra.numpy").arrays

pytestmark = ALSO_ON_GPU

seeded = hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=100)
blocksizes = st.sampled_from([32, 64, 128, 4096])
seeds = st.integers(0, 2**16)


def everywhere():
    for place in BACKEND_PLACES:
        if place.adapter.serves(place.device):
            with _loader.override(place.setting):
                yield place


@seeded
@hypothesis.given(
    arrays(
        np.float32,
        st.lists(st.integers(1, 12), max_size=3).map(tuple),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    st.sampled_from(["nf4", "fp4"]),
    blocksizes,
)
def test_any_finite_values_encode_as_in_the_model(w, format, blocksize):
    codes, scales = reference.encode_4bit(w, format, blocksize)
    for place in everywhere():
        q = fb.quantize(place.put(w), format, blocksize=blocksize)
        stored = place.stored(q)
        assert_same_bits(stored["w"][:, 0], codes)
        assert_same_bits(stored["w.absmax"], scales)
        assert_same_bits(place.get(fb.dequantize(q)), reference.decode(stored))


sizes = st.integers(1, 200) | st.integers(1, 8).map(lambda n: 64 * n)


@seeded
@hypothesis.given(
    st.tuples(st.integers(1, 8) | st.integers(1, 80), sizes, sizes),
    st.sampled_from(FORMATS),
    st.sampled_from(DTYPES),
    blocksizes,
    st.booleans(),
    st.booleans(),
    seeds,
)
def test_any_product_is_within_its_bound(shape, format, dtype, blocksize, nested, backward, seed):
    m, n, k = shape
    options = {} if format == "int8" else {"blocksize": blocksize, "nested": nested}
    stored = fb.quantize(reference.varied((n, k), seed=seed), format, **options).to_dict("w")
    w = reference.decode(stored)
    x = reference.gaussian((m, n if backward else k), seed=seed + 2)
    x = (x * np.exp(reference.gaussian((m, 1), seed=seed))).astype(dtype)
    expected = reference.product(x, w, backward=backward)
    bound = reference.product_bound(x, w, backward=backward)
    factor = reference.TOLERANCE[dtype.name]
    if format == "int8" and not backward:
        # One scale serves a whole row of x.
        factor, bound = reference.INT8_TOLERANCE, reference.product_bound(x, w, blocksize=k)
    underflow = 2.0**-24 if dtype == np.float16 else 0
    for place in everywhere():
        y = place.get((fb.matmul if backward else fb.linear)(place.put(x), place.hold(stored)))
        assert (np.abs(np.float64(y) - expected) <= factor * bound + underflow).all(), place


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path, w = tmp_path_factory.mktemp("damage") / "a", reference.varied((2, 33))
    fb.save(path, {format: fb.quantize(w, format, nested=format == "nf4") for format in FORMATS})
    return path, path.read_bytes()


@seeded
@hypothesis.given(
    changes=st.lists(st.tuples(seeds, st.sampled_from(b'019-e"[\0')), min_size=1, max_size=3)
)
def test_a_damaged_file_loads_consistently_or_is_a_format_error(checkpoint, changes):
    path, data = checkpoint[0], bytearray(checkpoint[1])
    for position, value in changes:
        data[position % len(data)] = value
    path.write_bytes(data)
    with contextlib.suppress(fb.FormatError):
        for q in fb.load(path).values():
            assert not isinstance(q, fb.QuantizedTensor) or fb.dequantize(q).shape == q.shape
