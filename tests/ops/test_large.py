"""More than 2**31 elements. Each test needs about 14 GB on its device, and 9 GB on the host."""

import fewbits as fb
import numpy as np
import pytest
import reference
from reference import assert_same_bits

pytestmark = pytest.mark.slow

N, K = 2**17 + 64, 2**14
ENDS = np.r_[:32, N - 96 : N]  # the first rows, and those on both sides of element 2**31
VALUES = reference.varied((len(ENDS), K), "bfloat16")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    if not any(b.available and b.name.startswith(request.param[:3]) for b in fb.backends()):
        pytest.skip("needs a GPU")
    return request.param


def _large(device):
    """Zero but for ENDS, so that the host never has to touch the rest."""
    array = np.zeros((N, K), VALUES.dtype)
    array[ENDS] = VALUES
    return fb.to_device(array, device)


@pytest.mark.parametrize("format", reference.FORMATS)
def test_weights(device, format):
    q = fb.quantize(_large(device), format)
    small = fb.quantize(VALUES, format)
    assert_same_bits(np.asarray(fb.dequantize(q))[ENDS], fb.dequantize(small))
    assert_same_bits(np.asarray(fb.embedding(ENDS.tolist(), q)), fb.dequantize(small))
    w = fb.dequantize(small, dtype="float32")
    limit = reference.INT8_TOLERANCE if format == "int8" else reference.TOLERANCE["bfloat16"]
    for rows in (1, 40):
        x = reference.gaussian((rows, K), "bfloat16", seed=7)
        y = np.asarray(fb.linear(fb.to_device(x, device), q))
        assert reference.relative_error(y[:, ENDS], reference.product(x, w)) < limit
        assert not np.delete(y, ENDS, axis=1).any()
        expected = reference.product(y[:, ENDS], w, backward=True)
        back = np.asarray(fb.matmul(fb.to_device(y, device), q))
        assert reference.relative_error(back, expected) < limit


def test_activations(device):
    q = fb.quantize(VALUES[:16])
    y = np.asarray(fb.linear(_large(device), q.to(device)))
    expected = reference.product(VALUES, fb.dequantize(q, dtype="float32"))
    assert reference.relative_error(y[ENDS], expected) < reference.TOLERANCE["bfloat16"]


def test_optimizer_step(device):
    param, gradient, small = _large(device), _large(device), VALUES.copy()
    fb.optim.step(fb.optim.init("lion", [param]), [param], [gradient], lr=0.125)
    fb.optim.step(fb.optim.init("lion", [small]), [small], [VALUES], lr=0.125)
    assert (small != VALUES).any()
    assert_same_bits(np.asarray(param)[ENDS], small)
