"""What a GPU's kernels for 8-bit activations compute, and when they are chosen."""

import itertools

import fewbits as fb
import format_cases
import int8_model
import numpy as np
import pytest
import reference
from fewbits import _loader
from fewbits._ops.products import UnsupportedError, force_kernel, kernel_names
from places import BACKEND_PLACES

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", [p for p in BACKEND_PLACES if p.on_gpu], indirect=True),
]
either = pytest.mark.parametrize("kind", ["int8", "fp8"])
# Hopper's tensor cores keep about 14 bits of a sum of FP8 products.
FP8_SUM_TOLERANCE = 2e-3


def results(place, kind, product, x, q, *arguments, **options):
    """Of each kernel that takes the product."""
    if not place.rounds_to(kind):
        pytest.skip(f"this GPU lacks {kind}")
    found, held = {}, place.hold(q.to_dict("w"))
    for name in kernel_names(_loader.backend_for(place.device)):
        if name.startswith((f"{kind}_many", f"{kind}_nibbles")):
            try:
                with force_kernel(name):
                    y = product(place.put(x), held, *arguments, activations=kind, **options)
            except UnsupportedError:
                continue
            found[name] = place.get(y)
    assert found
    return found


def decoded(q):
    return reference.decode(q.to_dict("w"))


def rotated_in_int8(rows):
    rotation = reference.hadamard(64) / 8
    turned = (np.float64(rows).reshape(-1, 64) @ rotation).reshape(rows.shape)
    steps = abs(turned).max(axis=1, keepdims=True) / 127
    return np.rint(turned / steps) * steps


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "format", ["nf4", "q4_k", "nvfp4", "int4_in_20s", "block_fp8", "q2_k", "q3_k", "q6_k", "iq2_xs"]
)
@either
def test_both_operands_are_rounded_by_row(backend, kind, format, backward):
    q = format_cases.random_weight(format, (320, 1280))
    w = decoded(q).T if backward else decoded(q)
    x = reference.varied((300, w.shape[1]))
    if kind == "int8":
        expected = rotated_in_int8(x) @ rotated_in_int8(w).T
    elif format == "block_fp8" and not backward:
        expected = reference.product(reference.in_fp8(x, 128), w)
    else:
        expected = reference.product(reference.in_fp8(x), reference.in_fp8(w, None, True))
    product = fb.matmul if backward else fb.linear
    for name, y in results(backend, kind, product, x, q).items():
        limit = FP8_SUM_TOLERANCE if kind == "fp8" else 5e-4  # a few ties go the other way
        assert reference.relative_error(y, expected) < limit, name


@pytest.mark.parametrize("format", [*format_cases.FORMATS, *format_cases.TRELLISES])
@either
def test_every_format_on_all_four_products(backend, kind, format):
    limit, offsets = reference.ROUNDED_TOLERANCE[kind], np.int32([1, 65, 69, 140])
    products = {(): (fb.linear, fb.matmul), (3,): (fb.grouped_linear, fb.grouped_matmul)}
    for experts, backward in itertools.product(products, (False, True)):
        q = format_cases.random_weight(format, (*experts, 64, 256))
        x = reference.gaussian((141, 64 if backward else 256), np.float16)
        given, more = ([backend.put(offsets)], {"offsets": offsets}) if experts else ([], {})
        expected = reference.product(x, decoded(q), backward=backward, **more)
        for name, y in results(backend, kind, products[experts][backward], x, q, *given).items():
            assert limit / 10 < reference.relative_error(y, expected) < limit, name


@pytest.mark.parametrize(
    ("format", "scheme"),
    [
        ("mxfp4", ()),
        ("fp8", ()),
        ("block_fp8", (128,)),
        ("block_fp8_ue8m0", (128, True)),
        ("mxfp8", (32, True)),
    ],
)
def test_a_weight_that_fits_fp8_is_not_rounded(backend, format, scheme):
    q = format_cases.random_weight(format, (264, 1152))
    x = reference.gaussian((300, 1152), np.float16)
    expected = reference.product(reference.in_fp8(x, *scheme), decoded(q))
    for name, y in results(backend, "fp8", fb.linear, x, q).items():
        assert reference.relative_error(y, expected) < 2 * FP8_SUM_TOLERANCE, name


@pytest.mark.parametrize("k", [2100, 2112])
def test_w8a8_multiplies_its_own_codes_by_those_of_each_token(backend, k):
    q, x = format_cases.random_weight("w8a8", (2, 24, k)), reference.varied((40, k))
    offsets = np.int32([0, 20, 40])
    expected = reference.product(int8_model.as_multiplied(x, 0), decoded(q), offsets=offsets)
    for name, y in results(backend, "int8", fb.grouped_linear, x, q, backend.put(offsets)).items():
        assert reference.relative_error(y, expected) < 1e-6, name


def test_llm_int8_scales_its_exact_sums_in_a_fixed_order(backend):
    q, x = fb.quantize(reference.varied((264, 400)), "int8"), reference.varied((300, 400))
    codes, scales, _ = int8_model.quantize(x)
    step = np.float32(1) / np.float32(127)
    sums = np.float32(np.int64(codes) @ np.int64(q.codes).T)
    expected = sums * (scales * step)[:, None] * (q._parts["scales"] * step)
    for y in results(backend, "int8", fb.linear, x, q).values():
        np.testing.assert_array_equal(y, expected)


def test_a_sum_too_long_for_full_codes_does_not_overflow(backend):
    """Under the rotation, every code of both operands is the largest."""
    x = np.tile(np.eye(1, 64, dtype=np.float32), (64, 2200))
    for name, y in results(backend, "int8", fb.linear, x, fb.quantize(x[:8])).items():
        assert reference.relative_error(y, np.full((64, 8), 2200)) < reference.INT8_TOLERANCE, name


@either
@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_a_row_may_have_any_size(backend, kind, size):
    q, x = fb.quantize(reference.varied((300, 128))), reference.gaussian((64, 128), "bfloat16")
    x[3] *= size
    x[5, 2] = np.inf
    expected = reference.product(x[3], decoded(q))
    for name, y in results(backend, kind, fb.linear, x, q).items():
        assert reference.relative_error(y[3], expected) < reference.ROUNDED_TOLERANCE[kind], name
        assert np.isfinite(np.float32(y)).any(axis=1).tolist() == [row != 5 for row in range(64)]


@either
def test_many_rows_are_rounded_and_few_are_not_or_else_the_card_refuses(backend, kind):
    q = backend.hold(fb.quantize(reference.varied((256, 256))).to_dict("w"))
    for rows in (1, 16, 512):
        x = backend.put(reference.gaussian((rows, 256), np.float16))
        for product in (fb.linear, fb.matmul):
            if not backend.rounds_to(kind):
                with pytest.raises(fb.BackendError, match="has no kernel for that type"):
                    product(x, q, activations=kind)
                continue
            with force_kernel(None) as forcing:
                product(x, q, activations=kind)
            assert forcing.plans[0].kernel.startswith(kind) == (rows == 512)


def test_hopper_rounds_nibbles_in_its_registers(backend):
    if "fp8_nibbles_wgmma" not in kernel_names(_loader.backend_for(backend.device)):
        pytest.skip("this library lacks the kernel")
    x = reference.gaussian((512, 512), np.float16)
    for format in ("nf4", "gptq", "mxfp4", "q4_k"):
        q = format_cases.random_weight(format, (256, 512))
        if "fp8_many_wgmma" not in results(backend, "fp8", fb.linear, x, q):
            pytest.skip("this GPU is not Hopper")
        with force_kernel(None) as forcing:
            fb.linear(backend.put(x), backend.hold(q.to_dict("w")), activations="fp8")
        assert forcing.plans[0].kernel == "fp8_nibbles_wgmma"
