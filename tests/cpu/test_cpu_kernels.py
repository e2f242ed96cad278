"""What the narrow kernels must not get wrong, and what the number of threads must not change."""

import fewbits as fb
import format_cases
import numpy as np
import pytest
import reference
from fewbits import _tensor
from fewbits._calls.products import Plan, Request, Sibling
from fewbits._calls.weights import Weight
from fewbits._ops.products import UnsupportedError, force_kernel, kernel_names

WIDE_DTYPES = [np.dtype(np.float32), reference.BFLOAT16]


def by_each_kernel(backend, function, x, q):
    results = {}
    for name in kernel_names(backend):
        try:
            with force_kernel(name):
                results[name] = function(x, q)
        except UnsupportedError:
            continue
    assert {"stream", "panel"} <= set(results)
    return results


def check_products(backend, x, q):
    """The weight is square, so that x serves both."""
    w = reference.decode(q.to_dict("w"))
    for function, backward in [(fb.linear, False), (fb.matmul, True)]:
        expected = reference.product(x, w, backward=backward)
        bound = reference.TOLERANCE[x.dtype.name] * reference.product_bound(x, w, backward=backward)
        for name, y in by_each_kernel(backend, function, x, q).items():
            assert (abs(np.float64(y) - expected) <= bound).all(), (name, backward)


@pytest.mark.parametrize("dtype", WIDE_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("x_size", "w_size"),
    [
        (1e-39, 1e20),
        (1e-28, 1),
        (1e-14, 1e-14),
        (1, 1e-36),
        (1e30, 1e-39),
        (5e37, 1e-4),
        (1e-6, 1e37),
    ],
)
@pytest.mark.parametrize("size", [256, 640])
def test_extreme_magnitudes_keep_the_bound(cpu, dtype, x_size, w_size, size):
    q = fb.quantize(reference.varied((size, size)) * np.float32(w_size))
    check_products(cpu, (reference.gaussian((9, size)) * np.float32(x_size)).astype(dtype), q)


@pytest.mark.parametrize("x_size", [1e-39, 1e-28, 1e32, 5e35])
def test_extreme_inputs_keep_it_with_narrow_codes(cpu, x_size):
    q = fb.quantize(reference.varied((256, 256)) * np.float32(1e20 if x_size < 1 else 1), "int3")
    check_products(cpu, reference.gaussian((3, 256)) * np.float32(x_size), q)


@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_every_level_keeps_the_bound_when_errors_line_up(cpu, format):
    """Equal values of x are also the worst case for overflow in fixed point."""
    w = np.tile(reference.TABLES[format][:, None], (32, 512))
    w[:, 0] = 1
    check_products(cpu, np.ones((2, 512), np.float32), fb.quantize(w, format, blocksize=512))


IN_FIXED_POINT = [
    "gptq",
    "mxfp4",
    "nvfp4",
    "q4_0",
    "iq4_nl",
    "q4_k",
    "wide_q5_k",
    "wide_q6_k",
    "q8_0",
    "w8a8",
]
NARROW = ["q1_0", "tq2_0", "q2_k", "q3_k", "q5_1", "q5_k", "q6_k", "int7", "iq1_s", "iq3_xxs"]


@pytest.mark.parametrize("format", IN_FIXED_POINT + NARROW)
def test_one_row_takes_the_fixed_point_kernels(cpu, format):
    if cpu.name == "cpu-scalar":
        pytest.skip("they need vector instructions")
    q, x = format_cases.random_weight(format, (512, 512)), reference.gaussian((1, 512))
    has_planes = format in NARROW or (format == "q4_k" and cpu.name != "cpu-neon")
    by_rows = {"planes" if has_planes else "fixed"}
    if cpu.name == "cpu-neon" and format.startswith("iq"):
        by_rows.add("fixed")  # the cheaper one for a grid, on processors without dotprod
    for function, kernels in (fb.linear, by_rows), (fb.matmul, {"slabs"}):
        with force_kernel(None) as forcing:
            function(x, q)
        assert forcing.plans[0].kernel in kernels


@pytest.mark.parametrize("format", ["nf4", "gptq", "nvfp4", "q4_0", "q4_k"])
def test_avx512_keeps_32_rows_of_nibbles_in_registers(cpu, format):
    if cpu.name != "cpu-avx512":
        pytest.skip("other sets take panels or tiles sooner")
    with force_kernel(None) as forcing:
        fb.linear(reference.gaussian((32, 4096)), format_cases.random_weight(format, (512, 4096)))
    assert forcing.plans[0].kernel == "fixed"


@pytest.mark.parametrize("format", ["nf4", "q4_1", *IN_FIXED_POINT])
def test_every_height_of_tile_over_cuts_and_their_remainders(cpu, format):
    """Each height cuts a row at other places. The last 512 columns are whole, or end in a step."""
    if cpu.name == "cpu-scalar":
        pytest.skip("the fixed-point kernels need vector instructions")
    for cols in (cols for cols in (512, 3072, 3328, 3552, 3520) if format_cases.fits(format, cols)):
        q = format_cases.random_weight(format, (43, cols))
        w, x = reference.decode(q.to_dict("w")), reference.varied((11, cols))
        expected = reference.product(x, w)
        bound = reference.TOLERANCE["float32"] * reference.product_bound(x, w)
        for m in range(1, len(x) + 1):
            with force_kernel("fixed"):
                assert (abs(fb.linear(x[:m], q) - expected[:m]) <= bound[:m]).all(), (cols, m)


@pytest.mark.parametrize(
    "format", [*IN_FIXED_POINT, "tq2_0", "q2_k", "q5_k", "q6_k", "int7", "iq3_xxs"]
)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("size", [256, 768])  # from 512 on, a lane may sum a whole unit
def test_extreme_codes_and_inputs_do_not_overflow(cpu, format, byte, size):
    q = format_cases.random_weight(format, (size, size))
    codes = np.full(q._parts["codes"].shape, byte, np.uint8).view(q._parts["codes"].dtype)
    planes = {p: np.full_like(q._parts[p], byte) for p in [*q._layout.spec.packing][1:]}
    q = _tensor.from_parts(q._layout, q._parts | planes | {"codes": codes})
    check_products(cpu, np.full((3, size), [[1], [-1], [1e3]], np.float32), q)
    for large in -1, 8e31, 1e35:
        check_products(cpu, np.full((1, size), large, np.float32), q)


@pytest.mark.parametrize(
    "format",
    [
        "iq1_s",
        "iq1_m",
        "iq2_xxs",
        "iq2_xs",
        "iq2_s",
        "iq3_xxs",
        "iq3_s",
        "tq2_0",
        "q2_k",
        "q4_k",
        "q5_k",
    ],
)
def test_one_row_at_the_ends_of_its_range(cpu, format):
    q = format_cases.random_weight(format, (768, 768))
    for size in 1e-35, 1e-28, 1, 1e31, 1e33:
        check_products(cpu, reference.varied((1, 768)) * np.float32(size), q)


@pytest.mark.parametrize("format", ["gptq", "nvfp4", "q4_k", "q6_k", "q5_0", "iq2_s"])
def test_long_rows_with_any_number_of_threads(cpu, format):
    """Their scales are loaded in several chunks, which start inside a run."""
    q, x = format_cases.random_weight(format, (37, 8960)), reference.gaussian((9, 8960))
    w = reference.decode(q.to_dict("w"))
    for rows in x[:1], x:
        fb.set_num_threads(1)
        alone = by_each_kernel(cpu, fb.linear, rows, q)
        fb.set_num_threads(3)
        for name, y in by_each_kernel(cpu, fb.linear, rows, q).items():
            reference.assert_same_bits(y, alone[name])
            assert (
                reference.relative_error(y, reference.product(rows, w))
                < reference.TOLERANCE["float32"]
            ), name


@pytest.mark.parametrize("format", sorted(set(format_cases.FORMATS) - {"int8"}))
def test_scales_stay_with_their_columns_along_a_long_row(cpu, format):
    """A row of x picks one column, so a wrong scale cannot hide in a sum."""
    # Beyond every panel kernel's first window of scales. The second ends inside a step, if it may.
    cols = next(cols for cols in (4192, 4352) if format_cases.fits(format, cols))
    q = format_cases.random_weight(format, (5, cols))
    picked = np.r_[7:cols:101, cols - 1]
    expected = reference.decode(q.to_dict("w"))[:, picked].T
    for dtype in WIDE_DTYPES:
        x = (picked[:, None] == np.arange(cols)).astype(dtype)
        for name, y in by_each_kernel(cpu, fb.linear, x, q).items():
            assert reference.relative_error(y, expected) < reference.TOLERANCE[dtype.name], name


@pytest.mark.parametrize("format", ["q4_0", "gptq", "q4_1", "q8_0", "q5_1"])
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_the_vector_decoder_applies_a_gain_last(cpu, format, dtype):
    q = format_cases.random_weight(format_cases.FORMATS[format].variant(gain=0.3), (9, 256), dtype)
    reference.assert_same_bits(fb.dequantize(q), reference.decode(q.to_dict("w")).astype(dtype))


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_infinity_and_nan_stay_in_their_rows(cpu, dtype):
    q = fb.quantize(reference.varied((40, 96)))
    x = reference.gaussian((10, 96), dtype)
    x[1, 5], x[4, 95], x[9, 40] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (np.float64(x)[:, None] * reference.decode(q.to_dict("w"))).sum(-1)
    finite = np.isfinite(expected)
    for y in by_each_kernel(cpu, fb.linear, x, q).values():
        np.testing.assert_array_equal(np.float64(y)[~finite], expected[~finite])
        error = reference.relative_error(y[finite], expected[finite])
        assert error <= reference.TOLERANCE[dtype.name]


@pytest.mark.parametrize("m", [1, 5, 19])
def test_results_do_not_depend_on_the_number_of_threads(cpu, m):
    def results(threads):
        fb.set_num_threads(threads)
        q = fb.quantize(reference.varied((613, 1184)), nested=True)
        yield from q.to_dict("w").values()
        yield from by_each_kernel(cpu, fb.linear, reference.gaussian((m, 1184)), q).values()
        yield from by_each_kernel(cpu, fb.matmul, reference.gaussian((m, 613)), q).values()

    alone = list(results(1))
    for threads in (2, 5):
        for found, expected in zip(results(threads), alone, strict=True):
            reference.assert_same_bits(found, expected)


def test_the_callers_flush_to_zero_is_ignored_and_kept(cpu, torch):
    values = reference.varied((512, 512)) * np.float32(1e-39)
    expected = fb.dequantize(fb.quantize(values))
    assert expected.any()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        found = fb.dequantize(fb.quantize(values))
        still_flushing = not (abs(values) * np.float32(1)).view(np.uint32).any()
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    reference.assert_same_bits(found, expected)


@pytest.mark.parametrize("format", ["q2_k", "q3_k", "tq2_0", "iq2_s", "q5_1"])
@pytest.mark.parametrize("rows", [1, 2, 17])
def test_planes_over_several_bands(cpu, format, rows):
    if cpu.name == "cpu-scalar":
        pytest.skip("they need vector instructions")
    for shape in (139, 768), (37, 8448):
        q, x = format_cases.random_weight(format, shape), reference.varied((rows, shape[1]))
        w = reference.decode(q.to_dict("w"))
        with force_kernel("planes"):
            error = abs(fb.linear(x, q) - reference.product(x, w))
        assert (error <= reference.TOLERANCE["float32"] * reference.product_bound(x, w)).all()


@pytest.mark.parametrize("format", ["nf4", "gptq", "iq4_nl"])
@pytest.mark.parametrize(("rows", "size"), [(1, 1), (5, 1), (2, 1e-35)])
def test_siblings_share_a_launch_and_keep_their_bits(cpu, format, rows, size):
    if cpu.name == "cpu-scalar":
        pytest.skip("the fixed-point kernels need vector instructions")
    x = reference.gaussian((rows, 512)) * np.float32(size)
    held = [format_cases.random_weight(format, (n, 512), seed=n) for n in (3, 1030, 1, 77)]
    biases = [(reference.gaussian((len(q),)) * size).astype(reference.BFLOAT16) for q in held]
    results = [np.full((rows, len(q)), np.nan, np.float32) for q in held]
    siblings = []
    for q, bias, y in zip(held, biases, results, strict=True):
        addresses = {name: part.ctypes.data for name, part in q._parts.items()}
        weight = Weight(cpu, q._layout, addresses, q)
        siblings.append(Sibling(weight, bias.ctypes.data, y.ctypes.data))
    request = Request(False, rows, 0, x.dtype, reference.BFLOAT16, False, 0.0, False, None)
    plan = Plan(siblings[0].weight, request, siblings[1:])
    plan.run(x.ctypes.data, siblings[0].bias, 0, siblings[0].y, 0, 0)
    for q, bias, y in zip(held, biases, results, strict=True):
        with force_kernel("fixed"):
            np.testing.assert_array_equal(y, fb.linear(x, q, bias.astype(np.float32)))
