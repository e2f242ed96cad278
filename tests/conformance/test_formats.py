"""Every format, with random codes and scales, on every backend."""

import itertools

import fewbits as fb
import format_cases
import numpy as np
import pytest
import reference
from fewbits import _loader, _tensor
from fewbits._calls import weights
from fewbits._calls.products import Plan, Request, Sibling
from fewbits._formats.catalog import CATALOG, TRELLIS
from fewbits._formats.format import Format
from fewbits._formats.layout import Layout
from fewbits._loader import cuda
from fewbits._ops.products import force_kernel
from format_cases import FORMATS, random_weight
from reference import DTYPES, assert_same_bits

NO_GEOMETRY = {"dynamic8", "int8", "int4_in_20s", "int2_in_24s", "nf4_in_16s"}
every_format = pytest.mark.parametrize("format", FORMATS)
MIXED_SIBLINGS = [
    ("q4_k", "int3", "q6_k"),
    ("iq2_xs", "iq3_xxs", "iq1_m"),
    (TRELLIS.variant(rate=3), TRELLIS.variant(rate=5, sections=2), TRELLIS.variant(rate=2)),
]
SHAPES = [
    (5, 512),
    (131, 256),
    (2, 130, 256),
    (3, 7, 200),
    (9, 46),
    (3, 33),
    (256,),
    (0, 256),
    (4, 0),
]


def _need_fast_kernels(place):
    if not place.backend.startswith("cuda") or cuda.driver().gpus[0].capability < 80:
        pytest.skip("needs CUDA on sm_80 or later")


def _shapes(format):
    return [shape for shape in SHAPES if format_cases.fits(format, shape[-1])]


@pytest.mark.sanitizer
@every_format
def test_dequantize_and_embedding(backend, format):
    for turn, shape in enumerate(_shapes(format)):
        stored = random_weight(format, shape).to_dict("w")
        q, values = backend.hold(stored), reference.decode(stored)
        assert_same_bits(backend.get(fb.dequantize(q, dtype="float32")), values)
        dtype = DTYPES[1 + turn % 2]
        out, check_fence = backend.fenced(np.full(shape, np.nan, dtype))
        assert_same_bits(backend.get(fb.dequantize(q, out=out)), values.astype(dtype))
        check_fence()
        if len(shape) == 2 and shape[0]:
            indices = np.int32([shape[0] - 1, 0, 2])
            rows = fb.embedding(backend.put(indices), q, dtype=dtype.name)
            assert_same_bits(backend.get(rows), values[indices].astype(dtype))


@every_format
def test_parts_at_any_alignment(backend, format):
    stored = random_weight(format, (48, 256)).to_dict("w")
    shifted = {key: backend.fenced(a, margin=16 + a.itemsize)[0] for key, a in stored.items()}
    q, values = fb.QuantizedTensor.from_dict(shifted, "w"), reference.decode(stored)
    assert_same_bits(backend.get(fb.dequantize(q, dtype="float32")), values)
    for rows in (1, 8 if format == "int8" else 40):
        x = reference.gaussian((rows, 256), "float16")
        y = backend.get(fb.linear(backend.put(x), q))
        error = reference.relative_error(y, reference.product(x, values))
        assert error < reference.TOLERANCE["float16"]


@pytest.mark.parametrize(
    "number", ["int8", "uint8", "e4m3", "e8m0", "e8m0_half", "float16", "bfloat16"]
)
@pytest.mark.parametrize("size", [8, 32])  # a scalar decoder's, and a vector one's
def test_every_stored_scale(backend, number, size):
    count = 2**16 if number.endswith("16") else 256
    layout = Layout(Format("scales", "int8", number, size), (1, size * count), np.dtype(np.float32))
    dtype = layout.parts()["scales"][1]
    scales = np.arange(count, dtype=f"u{dtype.itemsize}").view(dtype)
    parts = {"codes": np.ones(layout.shape, np.int8), "scales": scales}
    stored = _tensor.from_parts(layout, parts).to_dict("w")
    found = backend.get(fb.dequantize(backend.hold(stored)))
    np.testing.assert_array_equal(found, reference.decode(stored))


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - NO_GEOMETRY))
def test_cuda_chooses_a_fast_kernel(backend, format):
    _need_fast_kernels(backend)
    q = backend.hold(random_weight(format, (2048, 2048)).to_dict("w"))
    with force_kernel(None) as chosen:
        for rows, product in (1, fb.linear), (32, fb.linear), (32, fb.matmul):
            product(backend.put(reference.gaussian((rows, 2048), "bfloat16")), q)
    kernels = [plan.kernel for plan in chosen.plans]
    fast = "mma_rows", "mma_ring", "mma_narrow", "wgmma", "widened"
    assert [kernel.startswith(fast) for kernel in kernels] == [True] * 3, kernels


@pytest.mark.parametrize(
    ("formats", "rows"),
    [
        *(([format] * 3, 3) for format in ("gptq", "nvfp4", "q4_k", "q6_k", "block_fp8")),
        *itertools.product(MIXED_SIBLINGS, (1, 3, 20, 100)),
    ],
)
def test_siblings_share_a_launch(backend, formats, rows):
    _need_fast_kernels(backend)
    library, address = _loader.backend_for(backend.device), backend.adapter.address
    x = reference.gaussian((rows, 512), "bfloat16")
    sizes = zip(formats, (520, 130, 264), strict=True)
    stored = [random_weight(format, (n, 512), seed=n).to_dict("w") for format, n in sizes]
    siblings, results = [], []
    for q in map(backend.hold, stored):
        addresses = {name: address(part) for name, part in q._parts.items()}
        results.append(backend.poisoned((len(x), len(q)), x.dtype))
        weight = weights.Weight(library, q._layout, addresses, q)
        siblings.append(Sibling(weight, 0, address(results[-1])))
    request = Request(False, len(x), 0, x.dtype, x.dtype, False, 0.0, False, None)
    placed = backend.put(x)
    plan = Plan(siblings[0].weight, request, siblings[1:])
    workspace = backend.poisoned((plan.workspace_bytes // 4 + 1,), np.dtype(np.float32))
    plan.run(address(placed), 0, 0, siblings[0].y, address(workspace), 0)
    for y, keys in zip(results, stored, strict=True):
        error = reference.relative_error(
            backend.get(y), reference.product(x, reference.decode(keys))
        )
        assert error < reference.TOLERANCE["bfloat16"]


def test_a_made_up_format_needs_only_a_row_of_the_catalog(backend, monkeypatch):
    row = Format(
        "squares",
        codes="high_nibble_first",
        scales="e4m3",
        blocksize=24,
        levels=tuple(n * abs(n) for n in range(-9, 7)),
        nested="bfloat16",
        nested_blocksize=2,
        zero_points=True,
        gain=0.3,
    )
    monkeypatch.setitem(CATALOG, row.name, row)
    stored = random_weight(row.name, (70, 192)).to_dict("w")
    q, w = backend.hold(stored), reference.decode(stored)
    assert (q.format, q.nbytes) == ("squares", 70 * (96 + 8 + 8 + 8))
    assert_same_bits(backend.get(fb.dequantize(q)), w)
    for rows, dtype in (1, "float32"), (50, "bfloat16"):
        for backward, product in enumerate([fb.linear, fb.matmul]):
            x = reference.gaussian((rows, w.shape[1 - backward]), dtype)
            y, expected = product(backend.put(x), q), reference.product(x, w, backward=backward)
            assert reference.relative_error(backend.get(y), expected) < reference.TOLERANCE[dtype]


@pytest.mark.sanitizer
def test_damaged_positions_stay_in_bounds(backend):
    q = random_weight("gptq_act_order", (8, 64))
    positions = np.resize(np.int32([-1, 64, 2**31 - 1, -(2**31)]), 64)
    parts = {name: backend.put(a) for name, a in (q._parts | {"positions": positions}).items()}
    damaged = _tensor.from_parts(q._layout, parts)
    assert np.isfinite(backend.get(fb.dequantize(damaged))).all()
    out, check_fence = backend.fenced(np.zeros((3, 8), np.float32))
    fb.linear(backend.put(reference.gaussian((3, 64))), damaged, out=out)
    check_fence()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("codes", 99, "unknown kind of codes"),
        ("codes", 1, "unknown kind of codes"),
        ("scales", 10, "unknown kind of scales"),
        ("nested", 4, "unknown kind of nested"),
        ("nested", 1, "nested blocksize 0"),
        ("block_rows", 0, "blocks of 0 rows"),
        ("mins", 1, "lacks its part"),
    ],
)
def test_an_unknown_description_is_refused(backend, field, value, message):
    layout = Layout("int4", (2, 128), np.dtype(np.float32))
    library = _loader.backend_for(backend.device)
    weight = weights.Weight(library, layout, dict.fromkeys(layout.parts(), 256), None)
    setattr(weight.struct.format, field, value)
    with pytest.raises((fb.FewbitsError, ValueError), match=message):
        weights.dequantize(weight, 0, layout.dtype, 0)
