"""What the layers compute, and their gradients."""

import logging
import warnings

import fewbits as fb
import pytest
from reference import INT8_TOLERANCE, TOLERANCE


def tolerance(kind, dtype="float32"):
    return INT8_TOLERANCE if kind == "int8" else TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize("shape", [(), (3, 5), (700,)])
def test_output_and_gradients(torch, torch_device, kind, build, decoded, error, dtype, shape):
    layer = build(320, 256)
    original = layer.weight.detach().clone()
    weight = decoded(layer.to(torch_device))
    assert error(weight, original) < 0.15
    x = torch.randn(*shape, 320).to(torch_device, getattr(torch, dtype)).requires_grad_()
    for _ in range(2):  # the second call takes the short way
        x.grad = layer.bias.grad = None
        y = layer(x)
        gradient = torch.randn_like(y)
        y.backward(gradient)
        assert y.dtype == x.dtype
        assert error(y, x.float() @ weight.T + layer.bias) < tolerance(kind, dtype)
        assert error(x.grad, gradient.float() @ weight) < TOLERANCE[dtype]
        assert error(layer.bias.grad, gradient.float().reshape(-1, 256).sum(0)) < 1e-5
    with torch.inference_mode():
        assert torch.equal(layer(x), y)
    assert layer.weight.grad is None


def test_backward_keeps_no_floats(torch, torch_device, build):
    layer, kept = build().to(torch_device), []
    x = torch.randn(4, 64, device=torch_device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        y = layer(x)
    assert not kept
    assert y.grad_fn.kept[0].parts[0].data_ptr() == layer.weight.data_ptr()
    y.relu_().sum().backward()


def test_second_derivative(torch, build, decoded, error):
    layer = build().to("cpu")
    x, v = torch.randn(4, 64, requires_grad=True), torch.randn(4, 128, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x), x, v, create_graph=True)
    (second,) = torch.autograd.grad(first, v, x.detach())
    assert error(second, x @ decoded(layer).T) < INT8_TOLERANCE


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(torch, torch_device, build, reentrant):
    from torch.utils.checkpoint import checkpoint

    model = torch.nn.Sequential(build(), torch.nn.GELU(), build(128, 64)).to(torch_device)
    x = torch.randn(4, 64, device=torch_device, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)


def test_autocast(torch, torch_device, kind, build):
    layer = build().to(torch_device)
    x = torch.randn(4, 64, device=torch_device, requires_grad=True)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == (torch.bfloat16 if kind == "int8" else torch.float32)
    assert torch.equal(y.bfloat16(), layer(x.bfloat16()))
    y.sum().backward()
    assert x.grad.dtype == torch.float32


def test_compute_dtype(torch, ft):
    layer, x = ft.LinearNF4(64, 32, compute_dtype=torch.bfloat16), torch.randn(4, 64)
    assert torch.equal(layer(x), layer(x.bfloat16()).float())


def test_float32_into_int8_says_nothing(torch, ft, torch_device, caplog, capfd):
    layer = ft.Linear8bitLt(64, 32, has_fp16_weights=False, threshold=6.0).to(torch_device)
    with caplog.at_level(logging.DEBUG), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert layer(torch.randn(4, 64, device=torch_device)).dtype == torch.float32
    assert not caplog.records
    assert capfd.readouterr() == ("", "")


def test_threshold_spares_outliers(torch, ft, decoded, error):
    layer = ft.Linear8bitLt(64, 256, False, False, threshold=6.0).to("cpu")
    x = torch.randn(512, 64)
    x[:, 3] = 500
    # Scaled by 500, the other columns would round to nothing, which is an error of 1.5%.
    assert error(layer(x), x @ decoded(layer).T) < 1e-3


def test_int8_with_trainable_weights(torch, ft, torch_device, error):
    layer, dense = ft.Linear8bitLt(64, 256), torch.nn.Linear(64, 256, device=torch_device)
    dense.load_state_dict(layer.to(torch_device).state_dict())
    x = torch.randn(2, 4, 64, device=torch_device, requires_grad=True)
    gradient = torch.randn(2, 4, 256, device=torch_device)
    assert 0 < error(layer(x), dense(x)) < INT8_TOLERANCE
    found = torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)
    expected = torch.autograd.grad(dense(x), [x, *dense.parameters()], gradient)
    assert all(error(a, b) < 1e-5 for a, b in zip(found, expected, strict=True))


def test_first_call_quantizes_even_in_inference_mode(torch, build):
    layer, x = build(), torch.randn(4, 64, requires_grad=True)
    with torch.inference_mode():
        expected = layer(x)
    assert not layer.weight.is_inference()
    assert torch.equal(layer(x), expected)


def test_strided_and_empty_input(torch, torch_device, build):
    layer = build().to(torch_device)
    x = torch.randn(64, 5, device=torch_device).T
    assert torch.equal(layer(x), layer(x.contiguous()))
    assert layer(x[:0]).shape == (0, 128)


def test_bad_input(torch, ft, build):
    layer = build().to("cpu")
    with pytest.raises(ValueError, match="60 columns"):
        layer(torch.randn(4, 60))
    with pytest.raises(TypeError, match="float64"):
        layer(torch.randn(4, 64).double())
    with pytest.raises(ValueError, match="quant_type"):
        ft.Linear4bit(4, 4, quant_type="int4")
    with pytest.raises(TypeError, match="compute_dtype"):
        ft.Linear4bit(4, 4, compute_dtype="bfloat16")
    with pytest.raises(ValueError, match="quant_storage"):
        ft.Linear4bit(3, 3, quant_storage=torch.float32).to("cpu")


def test_a_weight_with_nan_is_refused_and_kept(torch, build):
    layer = build()
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        layer.to("cpu")
    assert layer.weight.shape == (128, 64)
    assert layer.weight.dtype == torch.float32


@pytest.mark.parametrize("nested", [False, True])
def test_a_repeated_call_sees_every_change(torch, ft, torch_device, decoded, error, nested):
    layer = ft.LinearNF4(64, 256, compress_statistics=nested).to(torch_device).requires_grad_(False)
    x, state = torch.randn(4, 64, device=torch_device), layer.quant_state
    scaled = state.state2 if nested else state
    for change in (
        lambda: None,
        lambda: setattr(scaled, "absmax", scaled.absmax * 2),
        lambda: setattr(scaled.absmax, "data", scaled.absmax * 2),
        lambda: setattr(layer.weight, "data", layer.weight.flip(0)),
        lambda: setattr(layer.bias, "data", layer.bias + 1),
        lambda: layer.share_memory(),
    ):
        change()
        for _ in range(3):
            assert error(layer(x), x @ decoded(layer).T + layer.bias) < TOLERANCE["float32"]
    assert layer.bias.requires_grad_() is layer.bias
    assert layer(x).requires_grad
    layer.quant_state.absmax = layer.quant_state.absmax[:-1]
    with pytest.raises(ValueError, match="scales"), torch.no_grad():
        layer(x)


def test_swapped_memory_is_followed_and_not_kept(torch, torch_device, build):
    from torch.multiprocessing.reductions import StorageWeakRef

    layer, x = build().to(torch_device), torch.randn(4, 64, device=torch_device)
    layer(x), layer(x)
    old = StorageWeakRef(layer.weight.untyped_storage())
    layer.weight.data = torch.zeros_like(layer.weight.data)
    assert old.expired()
    twin = build().to(torch_device)
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), twin(x))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="freed"):
        layer(x)


@pytest.mark.parametrize("name", ["EmbeddingNF4", "EmbeddingFP4", "Embedding8bit"])
@pytest.mark.parametrize("width", [64, 25])
def test_embedding(torch, ft, torch_device, decoded, name, width):
    table = getattr(ft, name)(50, width).to(torch_device)
    indices = torch.randint(50, (3, 4), device=torch_device)
    assert torch.equal(table(indices), decoded(table)[indices])
    assert torch.equal(table.half()(indices), decoded(table)[indices].half())
    twin = getattr(ft, name)(50, width, dtype=torch.float16).to(torch_device)
    twin.load_state_dict(table.state_dict())
    assert torch.equal(twin(indices), table(indices))
    with pytest.raises(IndexError):
        table.cpu()(torch.tensor([50]))


def test_stable_embedding(torch, ft):
    table = ft.StableEmbedding(100, 64, padding_idx=0, dtype=torch.bfloat16)
    assert not table.weight[0].any()
    rows = table(torch.tensor([1, 2]))
    assert rows.dtype == torch.bfloat16
    assert rows.float().std(unbiased=False).item() == pytest.approx(1, abs=0.01)
    optimizer = ft.optim.Adam8bit(table.parameters())
    rows[:, 0].sum().backward()
    optimizer.step()
    assert optimizer.state[table.weight]["state1"].dtype == torch.float32


def experts(torch):
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.randn(3, 8, 64))

        def forward(self, x):
            return sum(x @ self.w[e].T for e in range(3))

    return Experts()


@pytest.mark.parametrize("nested", [False, True])
def test_quantize_parameter(torch, ft, torch_device, nested):
    module, other = experts(torch), experts(torch)
    q = fb.quantize(module.w.data, nested=nested)
    ft.quantize_parameter(module, "w", nested=nested)
    assert torch.equal(module.w, fb.dequantize(q))
    assert module.state_dict().keys() == q.to_dict("w").keys()

    x = torch.randn(2, 64, device=torch_device)
    y = module.to(torch_device)(x)
    assert isinstance(module.w, ft.QuantizedWeight)
    ft.quantize_parameter(other.to(torch_device), "w", "fp4")
    other.load_state_dict(module.state_dict())
    assert torch.equal(other(x), y)
    with pytest.raises(RuntimeError, match="absmax"):
        other.load_state_dict({k: v for k, v in module.state_dict().items() if k != "w.absmax"})
    assert torch.equal(other(x), y)
    assert torch.equal(other.bfloat16().w, module.w.bfloat16())
    with pytest.raises(ValueError, match="already"):
        ft.quantize_parameter(module, "w")
    assert torch.equal(ft.dequantize_model(module)(x), y)
    assert list(module.state_dict()) == ["w"]


def test_compute_dtype_float32_leaves_16_bits_alone(torch, ft):
    from fewbits._ops.products import force_kernel

    layer = ft.LinearNF4(64, 32, compute_dtype=torch.float32).to("cpu")
    x = torch.randn(4, 64).bfloat16()
    with force_kernel(None) as forcing:
        assert layer(x).dtype == torch.bfloat16
    (plan,) = forcing.plans
    assert plan.struct.dtype == plan.backend.lib.FB_BFLOAT16
