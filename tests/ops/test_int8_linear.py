"""Products with int8 weights: every kernel that is theirs alone, against the model."""

import contextlib
import json

import fewbits as fb
import int8_model as model
import numpy as np
import pytest
import reference
from fewbits import _cli, _loader
from fewbits._ops.products import UnsupportedError, force_kernel, kernel_names
from numpy.testing import assert_array_equal

# The model quantizes as the kernels do, so only the rounding of sums and of y is left.
ROUNDING = {"float32": 2e-5, "float16": 4e-4, "bfloat16": 3e-3}


def weight(place, n, k):
    """Any codes, -128 included, under uneven scales; and their values."""
    codes = model.codes((n, k))
    scales = np.random.default_rng(1).uniform(0.05, 1, n).astype(np.float32)
    tensors = {"w": place.put(codes), "w.SCB": place.put(scales)}
    return fb.QuantizedTensor.from_dict(tensors, "w"), model.decode(codes, scales)


def int8_kernels(place):
    return [name for name in kernel_names(_loader.backend_for(place.device)) if "int8" in name]


def by_each_kernel(place, x, q, bias=None, threshold=6.0):
    """Yields the name and result of each int8 kernel that takes this product: at least one."""
    x, bias = place.put(x), None if bias is None else place.put(bias)
    ran = False
    for name in int8_kernels(place):
        out = place.poisoned((x.shape[0], q.shape[0]), place.adapter.dtype(x))
        try:
            with force_kernel(name):
                fb.linear(x, q, bias, out=out, threshold=threshold)
        except UnsupportedError:
            continue
        ran = True
        yield name, place.get(out)
    assert ran


def check_kernels(place, x, n, threshold, bias_dtype=None):
    q, w = weight(place, n, x.shape[1])
    bias = reference.gaussian(n, bias_dtype) if bias_dtype else None
    plain = reference.product(x, w, bias)
    quantized = reference.product(model.as_multiplied(x, threshold), w, bias)
    for name, y in by_each_kernel(place, x, q, bias, threshold):
        error = reference.relative_error(y, quantized if "many" in name else plain)
        assert error < ROUNDING[x.dtype.name], name


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 301, 48), (7, 100, 1040), (16, 33, 2320), (17, 68, 16), (135, 268, 912)]
)
def test_each_kernel_matches_the_model(backend, dtype, m, n, k):
    x = model.activations((m, k), dtype)
    check_kernels(backend, x, n, 6.0, dtype)
    check_kernels(backend, x, n, 0.0, np.float32)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize("outliers", [0, 1, 32, 65, 208])
def test_any_number_of_outlier_columns(backend, dtype, outliers):
    check_kernels(backend, model.activations((20, 208), dtype, outliers), 40, 6.0)


def test_outliers_in_a_long_row_and_a_long_batch(backend):
    check_kernels(backend, model.activations((18, 8208), np.float16, 100), 16, 6.0)
    check_kernels(backend, model.activations((1100, 64), np.float32, 5), 12, 6.0)


@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), [(130, 8452, 400), (1100, 4100, 1040)])
def test_many_tiles_on_a_gpu(backend, dtype, m, n, k):
    if not backend.on_gpu:
        pytest.skip("the small shapes reach all of the CPU's code")
    check_kernels(backend, model.activations((m, k), dtype, 70), n, 6.0, dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_more_outliers_than_a_gpu_gathers_ahead(backend, dtype):
    if not backend.on_gpu:
        pytest.skip("the CPU gathers them all")
    # So many outputs that the workspace has room for three steps of outliers.
    check_kernels(backend, model.activations((17, 272), dtype, 261), 33000, 6.0)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 300, 61), (40, 37, 61), (40, 37, 64), (40, 36, 1)])
def test_odd_shapes_find_a_kernel(backend, m, n, k):
    x = model.activations((m, k), np.float32)
    q, w = weight(backend, n, k)
    y = backend.get(fb.linear(backend.put(x), q, threshold=6))
    errors = [
        reference.relative_error(y, reference.product(each, w))
        for each in ([x, model.as_multiplied(x, 6)] if m > 16 else [x])
    ]
    assert min(errors) < ROUNDING["float32"]


def test_sums_too_long_for_int32_stay_in_floating_point(backend):
    k = 140_000
    q = fb.quantize(backend.put(np.ones((4, k), np.float32)), "int8")
    y = backend.get(fb.linear(backend.put(np.ones((17, k), np.float32)), q))
    np.testing.assert_allclose(y, k, rtol=2e-3)


def test_a_threshold_keeps_large_features_from_drowning_the_rest(backend):
    x = model.activations((64, 512), np.float32, 0)
    x[:, [3, 200]] = 500, -500
    q, w = weight(backend, 256, 512)
    exact = reference.product(x, w)
    size = np.linalg.norm(reference.product(np.where(abs(x) < 6, x, 0), w))
    for name, y in by_each_kernel(backend, x, q):
        assert np.linalg.norm(y - exact) < reference.INT8_TOLERANCE * size, name
    for name, y in by_each_kernel(backend, x, q, threshold=0):
        assert (np.linalg.norm(y - exact) > size / 2) == ("many" in name)


@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize("m", [5, 40])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_nan_and_infinity_stay_in_their_rows(backend, dtype, m, threshold):
    x = model.activations((m, 144), dtype, 0)
    x[0, 9], x[1, 9], x[2, 143], x[3, 70], x[4] = 30, np.nan, np.nan, -np.inf, 0
    q, w = weight(backend, 64, 144)
    with np.errstate(invalid="ignore"):
        dense = reference.product(x, w)
    for name, y in by_each_kernel(backend, x, q, threshold=threshold):
        y = y.astype(np.float32)
        assert_array_equal(np.isfinite(y), np.isfinite(dense), name)
        assert np.isnan(y[1:3]).all(), name
        assert not y[4].any(), name
        if threshold or "many" not in name:
            assert_array_equal(y[3], dense[3], name)


@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize(("n", "k"), [(12, 32), (130, 2320)])
def test_with_few_rows_a_result_does_not_depend_on_the_batch(backend, dtype, n, k):
    x = model.activations((16, k), dtype, 8)
    q, _ = weight(backend, n, k)
    whole = backend.get(fb.linear(backend.put(x), q, threshold=6))
    for rows in (slice(0, 1), slice(15, 16), slice(3, 5), slice(1, 8), slice(2, 11)):
        part = backend.get(fb.linear(backend.put(x[rows]), q, threshold=6))
        reference.assert_same_bits(part, whole[rows])


@pytest.mark.parametrize("m", [3, 70])
def test_the_thread_count_does_not_change_a_result(m):
    x = model.activations((m, 1024), np.float32, 9)
    q = fb.quantize(reference.gaussian((500, 1024)), "int8")
    results = []
    try:
        for threads in (1, 5):
            fb.set_num_threads(threads)
            results.append(fb.linear(x, q, threshold=6))
    finally:
        fb.set_num_threads(0)
    reference.assert_same_bits(*results)


@pytest.mark.parametrize(
    "torch_device", [pytest.param("cuda:0", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("kernel", ["few_mma", "many_mma", "many_wgmma"])
def test_a_captured_call_finds_the_outliers_of_each_replay(torch, torch_device, kernel):
    q = fb.quantize(torch.from_numpy(reference.gaussian((512, 2048))).to(torch_device), "int8")
    x = torch.zeros((200, 2048), dtype=torch.float16, device=torch_device)
    graph = torch.cuda.CUDAGraph()
    if f"int8_{kernel}" not in kernel_names(_loader.backend_for(torch_device)):
        pytest.skip("this library lacks the kernel")
    with force_kernel(f"int8_{kernel}"):
        try:
            fb.linear(x, q, threshold=6)
        except UnsupportedError:
            pytest.skip("this GPU cannot run the kernel")
        with torch.cuda.graph(graph):
            y = fb.linear(x, q, threshold=6)
        for outliers in (90, 0, 3):
            x.copy_(torch.from_numpy(model.activations(x.shape, np.float16, outliers, outliers)))
            graph.replay()
            assert torch.equal(y, fb.linear(x, q, threshold=6))
            assert y.any()


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", model.FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), [(3, 40, 112), (20, 1160, 144), (150, 264, 400)])
def test_the_backward_pass(backend, dtype, m, n, k):
    x, (q, w) = reference.gaussian((m, n), dtype), weight(backend, n, k)
    wanted = reference.product(x, w, backward=True)
    for name in (None, *int8_kernels(backend)):
        with contextlib.suppress(*[UnsupportedError] if name else []), force_kernel(name):
            y = fb.matmul(backend.put(x), q, out=backend.poisoned((m, k), dtype))
            assert (
                reference.relative_error(backend.get(y), wanted) < reference.TOLERANCE[x.dtype.name]
            )


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_a_layer_agrees_with_bitsandbytes(torch, bnb, torch_device, threshold):
    w = torch.from_numpy(reference.gaussian((256, 512), np.float16))
    theirs = bnb.nn.Linear8bitLt(512, 256, False, has_fp16_weights=False, threshold=threshold)
    theirs.weight = bnb.nn.Int8Params(w, requires_grad=False, has_fp16_weights=False)
    theirs = theirs.to(torch_device).eval()
    saved = theirs.state_dict()
    q = fb.QuantizedTensor.from_dict(saved, "weight")
    if torch_device == "cpu":  # on a GPU its reciprocal is approximate
        assert torch.equal(fb.quantize(w, "int8").codes, saved["weight"])
    x = torch.from_numpy(model.activations((48, 512), np.float16, 6)).to(torch_device)
    kernel = "int8_many" if torch_device == "cpu" else "int8_many_mma"
    if kernel not in kernel_names(_loader.backend_for(torch_device)):
        pytest.skip("this library never quantizes the activations")
    with torch.no_grad(), force_kernel(kernel):
        ours, wanted = fb.linear(x, q, threshold=threshold).float(), theirs(x).float()
    assert (ours - wanted).norm() < 1.5e-3 * wanted.norm()


def test_the_benchmark_runs(capsys):
    options = ["--shapes", "256x128", "--rows", "1,40", "--quick", "--json"]
    assert not _cli.main(["bench", "int8", *options])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["case"]["rows"] for result in results] == [1, 40]
    assert all(result["microseconds"]["fewbits"] > 0 for result in results)
