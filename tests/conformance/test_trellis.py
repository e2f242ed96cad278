"""Trellis codes on every backend. test_kernels.py forces each kernel on them too."""

import itertools

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits import _loader, _tensor
from fewbits._calls import weights
from fewbits._calls.products import Plan, Request, Sibling, UnsupportedError
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.format import CODEBOOKS, RATES
from fewbits._formats.layout import Layout
from fewbits._ops.products import force_kernel, kernel_names
from format_cases import TRELLISES, random_weight
from reference import DTYPES, assert_same_bits

FLOAT32 = np.dtype(np.float32)
TUNED = ("fixed", "slabs", "int8", "mma_rows", "mma_ring", "mma_columns", "fma_columns", "wgmma")
every_trellis = pytest.mark.parametrize("format", TRELLISES)


@pytest.mark.parametrize(
    ("name", "samples", "deviation"),
    [
        ("3inst", [0x3A25, 0xBB5B, 0xC066, 0xB110], 1.243711),
        ("mcg", [0x3F60, 0x304E, 0x3E0F, 0x3ACD], 1.244112),
        ("mul1", [0xC2E8, 0x3921, 0xB89E, 0xB936], 1.000310),
    ],
)
def test_the_references_codebooks(name, samples, deviation):
    levels = reference.codebook(name)
    assert levels[[0, 1, 0x1234, 0xFFFF]].view(np.uint16).tolist() == samples
    assert np.float64(levels).std() == pytest.approx(deviation, abs=2e-5)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_every_state(backend, name):
    """At 8 bits, each half of a word is a state."""
    spec = TRELLIS.variant(codes=name, rate=8, block_rows=16, blocksize=16)
    q = random_weight(spec, (512, 256))
    codes = np.arange(2**16, dtype=np.uint16).view(np.int32)
    stored = _tensor.from_parts(q._layout, q._parts | {"codes": codes}).to_dict("w")
    assert_same_bits(backend.get(fb.dequantize(backend.hold(stored))), reference.decode(stored))


@pytest.mark.parametrize("rate", RATES)
def test_every_rate_at_its_true_size(backend, rate):
    stored = random_weight(TRELLIS.variant(rate=rate), (128, 256)).to_dict("w")
    q, w, x = backend.hold(stored), reference.decode(stored), reference.gaussian((2, 256))
    assert q.nbytes == 128 * 256 * rate / 8 + 2 * (128 + 256)
    assert_same_bits(backend.get(fb.dequantize(q)), w)
    y = backend.get(fb.linear(backend.put(x), q, exact=True))
    assert reference.relative_error(y, reference.product(x, w)) < reference.EXACT_TOLERANCE


@pytest.mark.parametrize("rate", RATES)
def test_the_cpus_few_rows_at_every_rate(backend, rate):
    """Wide enough for several cuts of x, and high enough for more than a band."""
    if backend.on_gpu:
        pytest.skip("only the CPU has this kernel")
    spec = TRELLIS.variant(rate=rate, block_rows=16, blocksize=16)
    stored = random_weight(spec, (144, 1072) if rate in (4, 5) else (32, 48)).to_dict("w")
    q, w = backend.hold(stored), reference.decode(stored)
    for rows, dtype, backward in itertools.product((1, 2, 7), ("float32", "float16"), (0, 1)):
        x = reference.gaussian((rows, w.shape[1 - backward]), dtype)
        with force_kernel("trellis"):
            y = backend.get((fb.matmul if backward else fb.linear)(backend.put(x), q))
        error = reference.relative_error(y, reference.product(x, w.T if backward else w))
        assert error < (1e-5 if dtype == "float32" else reference.TOLERANCE[dtype])


@pytest.mark.parametrize("word", [0, -1])
def test_equal_levels_do_not_overflow(backend, word):
    q = random_weight(TRELLIS, (128, 128))
    q._parts["codes"][:] = word
    stored = q.to_dict("w")
    assert_same_bits(backend.get(fb.dequantize(backend.hold(stored))), reference.decode(stored))


@pytest.mark.sanitizer
@every_trellis
def test_dequantize_and_embedding(backend, format):
    for turn, shape in enumerate([(256, 384), (130, 200), (3, 70, 129), (2, 1)]):
        stored = random_weight(format, shape).to_dict("w")
        q, values = backend.hold(stored), reference.decode(stored)
        assert_same_bits(backend.get(fb.dequantize(q)), values)
        dtype = DTYPES[1 + turn % 2]
        out, check_fence = backend.fenced(np.full(shape, np.nan, dtype))
        assert_same_bits(backend.get(fb.dequantize(q, out=out)), values.astype(dtype))
        check_fence()
        if len(shape) == 2:
            indices = np.int32([shape[0] - 1, 0, shape[0] // 2, shape[0] // 3])
            assert_same_bits(backend.get(fb.embedding(backend.put(indices), q)), values[indices])


@every_trellis
def test_parts_at_any_alignment(backend, format):
    stored = random_weight(format, (48, 256)).to_dict("w")
    shifted = {key: backend.fenced(a, margin=16 + a.itemsize)[0] for key, a in stored.items()}
    q, values = fb.QuantizedTensor.from_dict(shifted, "w"), reference.decode(stored)
    assert_same_bits(backend.get(fb.dequantize(q)), values)
    x = reference.gaussian((3, 256))
    y = backend.get(fb.linear(backend.put(x), q))
    assert reference.relative_error(y, reference.product(x, values)) < 1e-5


def test_tuned_kernels_refuse_it(backend):
    names = kernel_names(_loader.backend_for(backend.device))
    q = backend.hold(random_weight(TRELLIS.variant(rate=8), (256, 256)).to_dict("w"))
    tuned = [name for name in names if name.startswith(TUNED) and "narrow" not in name]
    assert tuned
    for name in tuned:
        for rows, product in (1, fb.linear), (1, fb.matmul), (32, fb.linear), (32, fb.matmul):
            with force_kernel(name), pytest.raises(UnsupportedError):
                product(backend.put(reference.gaussian((rows, 256), "bfloat16")), q)


def _described(backend, layout):
    library = _loader.backend_for(backend.device)
    return weights.Weight(library, layout, dict.fromkeys(layout.parts(), 256), None)


def test_it_has_no_siblings_of_another_kind(backend):
    pair = [_described(backend, Layout(spec, (128, 128), FLOAT32)) for spec in (TRELLIS, "nf4")]
    request = Request(False, 1, 0, DTYPES[2], DTYPES[2], False, 0.0, False, None)
    for first, second in pair, pair[::-1]:
        with pytest.raises(UnsupportedError, match="no kernel"):
            Plan(first, request, [Sibling(second, 0, 256)])


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tile_words", 4, "4 words"),
        ("tile_words", 68, "68 words"),
        ("block_rows", 256, "cannot be rotated"),
        ("sections", 0, "0 sections"),
        ("sections", 3, "3 sections"),
        ("zero_points", 1, "nothing else"),
    ],
)
def test_an_impossible_description_is_refused(backend, field, value, message):
    weight = _described(backend, Layout(TRELLIS, (128, 128), FLOAT32))
    setattr(weight.struct.format, field, value)
    with pytest.raises((fb.FewbitsError, ValueError), match=message):
        weights.dequantize(weight, 0, FLOAT32, 0)
