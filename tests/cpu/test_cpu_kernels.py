"""What the narrow kernels must not get wrong, and what the number of threads must not change."""

import fewbits as fb
import numpy as np
import pytest
import reference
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
def test_extreme_magnitudes_keep_the_bound(cpu, dtype, x_size, w_size):
    q = fb.quantize(reference.varied((256, 256)) * np.float32(w_size))
    check_products(cpu, (reference.gaussian((9, 256)) * np.float32(x_size)).astype(dtype), q)


@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_every_level_keeps_the_bound_when_errors_line_up(cpu, format):
    """Equal values of x are also the worst case for overflow in fixed point."""
    w = np.tile(reference.TABLES[format][:, None], (32, 512))
    w[:, 0] = 1
    check_products(cpu, np.ones((2, 512), np.float32), fb.quantize(w, format, blocksize=512))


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
