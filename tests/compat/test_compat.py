"""The bitsandbytes names, beside the real ones. Here nothing is installed in their place."""

import copy
import importlib
import inspect
import itertools

import pytest


@pytest.fixture(scope="module")
def F(torch, need):
    return need("fewbits.compat._functional")


@pytest.mark.parametrize("shape", [(128,), (1, 2), (3, 5, 7), (1, 64)])
@pytest.mark.parametrize("nested", [False, True])
def test_shapes_come_back(torch, torch_device, F, error, shape, nested):
    values = torch.randn(shape, device=torch_device)
    assert (
        error(F.dequantize_4bit(*F.quantize_nf4(values, compress_statistics=nested)), values) < 0.2
    )
    assert (
        error(F.dequantize_blockwise(*F.quantize_blockwise(values, nested=nested)), values) < 0.03
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("_matmul", "autograd._functions"),
        ("_functional", "functional"),
        ("_nn", "nn.modules"),
        ("_parametrize", "nn.parametrize"),
        ("_utils", "utils"),
    ],
)
def test_every_public_name_and_argument(bnb, ours, theirs):
    ours = importlib.import_module(f"fewbits.compat.{ours}")
    theirs = importlib.import_module(f"bitsandbytes.{theirs}")
    internal = {"GlobalOutlierPooler", "MatMul4Bit", "MatMul8bitFp", "MatMul8bitLt"}
    internal |= {"maybe_rearrange_weight", "T", "CUBLAS_Context"}

    def arguments(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]

    for name, real in vars(theirs).items():
        is_own = getattr(real, "__module__", None) == theirs.__name__
        if is_own and callable(real) and name[0] != "_" and name not in internal:
            assert name in ours.__all__
            expected = arguments(real)
            assert arguments(getattr(ours, name))[: len(expected)] == expected, name


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
def test_4_bit_states_are_the_same(torch, bnb, F, format, storage):
    # Where 16 divides a row and the blocksize does not, bitsandbytes' AVX-512 decoder is wrong.
    values = torch.randn(32, 72, dtype=torch.float16)
    options = {"quant_type": format, "quant_storage": getattr(torch, storage), "blocksize": 128}
    codes, state = F.quantize_4bit(values, **options)
    real_codes, real = bnb.functional.quantize_4bit(values, **options)
    assert codes.dtype == real_codes.dtype
    assert torch.equal(codes.view(torch.uint8), real_codes.view(torch.uint8))
    torch.testing.assert_close(state.as_dict(True), real.as_dict(True), rtol=0, atol=0)
    assert F.QuantState.from_dict(real.as_dict(), "cpu") == state
    assert list(state)[1:] == [real[index] for index in range(1, 6)]
    expected = bnb.functional.dequantize_4bit(real_codes.t(), real)
    assert torch.equal(F.dequantize_4bit(codes.t(), state), expected)
    out = torch.empty_like(values)
    assert F.dequantize_4bit(codes, None, state.absmax, out, 128, format) is out
    assert torch.equal(out, expected.t())


def test_products(torch, bnb, F, error):
    from fewbits.compat import _matmul

    w, bias = torch.randn(256, 64), torch.randn(256)
    ours, real = F.quantize_nf4(w), bnb.functional.quantize_nf4(w)
    for x, added in ((torch.randn(4, 64), bias), (torch.randn(4, 256), None)):
        found = _matmul.matmul_4bit(x, ours[0].t(), ours[1], bias=added)
        assert error(found, bnb.matmul_4bit(x, real[0].t(), real[1], bias=added)) < 2e-4
    x = torch.randn(1, 64)
    found = F.gemv_4bit(x, ours[0].t(), state=ours[1])
    assert error(found, x @ F.dequantize_nf4(*ours).T) < 2e-4
    codes, scales, _ = F.int8_vectorwise_quant(w)
    for weight in (w, codes):
        found = _matmul.matmul(x, weight, state=_matmul.MatmulLtState(SCB=scales), threshold=6.0)
        assert error(found, x @ w.T) < 2e-2


@pytest.mark.parametrize("nested", [False, True])
def test_blockwise_data_is_read_both_ways(torch, bnb, F, nested):
    values, table = torch.randn(40, 100), F.create_linear_map()
    for writer in (F, bnb.functional):
        codes, state = writer.quantize_blockwise(values, table, blocksize=64, nested=nested)
        found = F.dequantize_blockwise(codes, state)
        assert torch.equal(found, bnb.functional.dequantize_blockwise(codes, state))
        assert (found - values).abs().max() < 0.05


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_int8_steps(torch, bnb, F, threshold):
    x, w = torch.randn(2, 8, 64).half()
    x[1, 3] = 9

    def steps(library):
        codes, scales, outliers = library.int8_vectorwise_quant(x.clone(), threshold)
        weight, weight_scales, _ = library.int8_vectorwise_quant(w)
        sums = library.int8_linear_matmul(codes, weight)
        rescaled = library.int8_mm_dequant(sums, scales, weight_scales, bias=w[0, :8])
        return (
            codes,
            scales,
            outliers,
            sums,
            rescaled,
            library.int8_vectorwise_dequant(codes, scales),
        )

    torch.testing.assert_close(steps(F), steps(bnb.functional))
    by_row, by_column, _, column_scales, _ = F.int8_double_quant(w)
    assert torch.equal(by_row, F.int8_vectorwise_quant(w)[0])
    assert (by_column * column_scales / 127 - w).abs().max() < 0.02


def test_igemm(torch, F):
    a, b = torch.randint(-127, 127, (2, 3, 8, 16), dtype=torch.int8)
    assert torch.equal(F.batched_igemm(a, b, transposed_B=True), a.int() @ b.int().mT)
    assert torch.equal(F.igemm(a[0], b[0], transposed_A=True), a[0].int().T @ b[0].int())
    with pytest.raises(ValueError, match="cannot be multiplied"):
        F.igemm(a[0], b[0])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("get_4bit_type", (name, "cpu")) for name in ("nf4", "fp4", "af4")),
        *(
            ("create_linear_map", a)
            for a in [(), (False,), (True, 3), (False, 3), (True, 8, False)]
        ),
        *(("create_fp8_map", a) for a in [(), (True, 4, 3), (True, 2, 1, 4), (False, 2, 2, 4)]),
        ("create_fp8_map", (True, 3, 0, 4)),
        ("create_normal_map", ()),
        ("create_normal_map", (0.99, False)),
    ],
)
def test_tables(torch, bnb, F, need, name, arguments):
    if name == "create_normal_map":
        need("scipy")
    found, expected = (getattr(library, name)(*arguments) for library in (F, bnb.functional))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_every_dynamic_map_that_bitsandbytes_makes(torch, bnb, F):
    compared = 0
    for arguments in itertools.product((True, False), range(12), range(1, 11)):
        try:
            expected = bnb.functional.create_dynamic_map(*arguments)
        except (AssertionError, UnboundLocalError):
            continue
        torch.testing.assert_close(F.create_dynamic_map(*arguments), expected, rtol=1e-6, atol=0)
        compared += 1
    assert compared > 100


def test_a_copied_parameter_has_the_attributes_of_the_original(ft):
    layer = ft.LinearNF4(64, 8).to("cpu")
    twin = copy.deepcopy(layer.weight)
    assert vars(twin) == vars(layer.weight)
    assert twin.module is layer
    assert twin.quant_state.absmax is not layer.weight.quant_state.absmax
    other = copy.deepcopy(layer)
    assert other.weight.module is other


def test_layers_load_each_others_state(torch, bnb, ft, error):
    x = torch.randn(4, 64)
    ours, real = ft.LinearNF4(64, 256).to("cpu"), bnb.nn.LinearNF4(64, 256).to("cpu")
    saved = ours.state_dict()
    stats = {key: value for key, value in saved.items() if key.startswith("weight.")}
    before = real.state_dict(), real(x)
    real.weight = bnb.nn.Params4bit.from_prequantized(saved["weight"], stats, device="cpu")
    real.bias = ours.bias
    assert error(real(x), ours(x)) < 2e-4
    ours.load_state_dict(before[0])
    assert error(ours(x), before[1]) < 2e-4

    ours, real = (m.Linear8bitLt(64, 256, has_fp16_weights=False).to("cpu") for m in (ft, bnb.nn))
    real.load_state_dict(ours.state_dict())
    assert error(real(x), ours(x)) < 2e-2


def test_parametrization_from_saved_codes(torch, F):
    from fewbits.compat import _parametrize

    source, module = torch.nn.Linear(64, 8), torch.nn.Linear(64, 8)
    _parametrize.replace_parameter_4bit(source, "weight", compress_statistics=True)
    saved = source.state_dict()
    module.weight = torch.nn.Parameter(saved.pop("weight"), requires_grad=False)
    _parametrize.replace_parameter_4bit_prequantized(module, "weight", saved, torch.device("cpu"))
    assert torch.equal(module.weight, source.weight)


def test_utilities(torch, ft, F):
    from fewbits.compat import _nn, _utils

    model = torch.nn.Sequential(torch.nn.Linear(64, 8))
    weight = model[0].weight
    assert _utils.replace_linear(model, ft.LinearNF4, copy_weights=True)[0].weight is weight
    assert model(torch.randn(2, 64)).shape == (2, 8)
    assert isinstance(model[0].weight, ft.Params4bit)

    x = torch.randn(8, 100)
    x[:, 7] *= 50
    assert _utils.find_outlier_dims(x).tolist() == [7]

    class Zeroing(_nn.OutlierAwareLinear):
        def quantize_weight(self, w, outlier_idx):
            return w.round()

        def forward_with_outliers(self, x, outlier_idx):
            return outlier_idx

    layer = Zeroing(100, 4)
    _utils.OutlierTracer.get_instance().initialize(layer)
    assert layer(x).tolist() == [7]
    assert not layer.weight.any()

    paged = F.get_paged(4)
    F.fill(paged, 3)
    F.elementwise_func("_mul", paged, paged, 0)
    assert paged.tolist() == [9] * 4
