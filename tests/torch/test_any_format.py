"""QuantizedLinear, QuantizedEmbedding and quantized experts, over formats of every kind."""

import copy
import io
import pickle

import fewbits as fb
import numpy as np
import pytest
from format_cases import FORMATS, random_weight
from reference import INT8_TOLERANCE, TOLERANCE


@pytest.fixture(params=["fp4", "int8", "gptq_act_order", "mlx_bfloat16", "nvfp4", "q4_k"])
def draw(request):
    """Makes weights of one format, as NumPy arrays."""
    return lambda shape=(32, 256), seed=0: random_weight(request.param, shape, seed=seed)


@pytest.fixture
def weights(ft, need):
    return need("fewbits.torch._weights")


@pytest.fixture
def x(torch, torch_device):
    return torch.randn(4, 256, device=torch_device)


@pytest.fixture
def layer(torch, ft, draw, torch_device):
    return ft.QuantizedLinear(draw(), torch.randn(32)).to(torch_device)


def addresses(q):
    return [part.data_ptr() for part in q._parts.values()]


def test_output_and_gradients(torch, draw, layer, x, error):
    q = draw()
    weight = torch.from_numpy(fb.dequantize(q)).to(x.device)
    assert isinstance(layer, torch.nn.Linear)
    assert f"format={q.format!r}" in repr(layer)
    tolerance = INT8_TOLERANCE if q._layout.is_llm_int8 else TOLERANCE["float32"]
    for _ in range(2):
        y, gradient = layer(x.requires_grad_()), torch.randn(4, 32, device=x.device)
        for_x, for_bias = torch.autograd.grad(y, [x, layer.bias], gradient)
        assert error(y, x @ weight.T + layer.bias) < tolerance
        assert error(for_x, gradient @ weight) < TOLERANCE["float32"]
        assert error(for_bias, gradient.sum(0)) < 1e-6
    with torch.autocast(x.device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


def test_embedding(torch, ft, draw, torch_device):
    table, indices = ft.QuantizedEmbedding(draw()).to(torch_device), [[3, 1], [31, 3]]
    expected = torch.from_numpy(fb.dequantize(draw()))[indices, :]
    picks = torch.tensor(indices, device=torch_device)
    assert isinstance(table, torch.nn.Embedding)
    assert torch.equal(table(picks).cpu(), expected)
    assert torch.equal(table.bfloat16()(picks).cpu(), expected.bfloat16())
    compiled = torch.compile(table, fullgraph=True, backend="eager")
    assert torch.equal(compiled(picks), table(picks))


def test_no_copy_is_made_and_no_cast_reaches_the_parts(torch, ft, weights, layer, x):
    q = weights.weight_of(layer)
    twin = ft.QuantizedLinear(q)
    expected = twin(x)
    twin.half().to(x.device, torch.bfloat16).double().type(torch.float32).to(x.device)
    assert addresses(weights.weight_of(twin)) == addresses(q)
    assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("target", ["same", "other", "meta", "emptied", "assigned"])
def test_loading(torch, ft, weights, draw, layer, x, target):
    q = fb.quantize(torch.randn(32, 256), "nf4") if target == "other" else draw(seed=1)
    twin = ft.QuantizedLinear(q, torch.zeros(32)).to(x.device)
    before = weights.weight_of(twin)
    if target in ("meta", "emptied"):
        assert twin.to("meta").state_dict().keys() == layer.state_dict().keys()
        assert twin(x.to("meta")).shape == (4, 32)
    if target == "emptied":
        twin.to_empty(device=x.device)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    twin.load_state_dict(torch.load(file, weights_only=True), assign=target in ("meta", "assigned"))
    assert torch.equal(twin(x), layer(x))
    assert (addresses(weights.weight_of(twin)) == addresses(before)) == (target == "same")


def test_the_state_is_a_checkpoint_and_damage_is_refused(torch, draw, layer, x, need):
    files, expected = need("safetensors.torch"), layer(x)
    saved = files.load(files.save(layer.state_dict()))
    assert saved.keys() == {"bias", *draw().to_dict("weight")}
    stored = fb.dequantize(fb.QuantizedTensor.from_dict(saved, "weight"), dtype="float32")
    assert np.array_equal(stored, fb.dequantize(draw()))
    for key in saved.keys() - {"bias", "weight_format"}:
        with pytest.raises(RuntimeError, match="weight: "):
            layer.load_state_dict(saved | {key: saved[key][:-1]}, strict=False)
    with pytest.raises(RuntimeError, match="no scales"):
        layer.load_state_dict({"weight": saved["weight"]}, strict=False)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(torch, ft, draw, layer, x, clone):
    expected, twin = layer(x), clone(layer)
    layer.load_state_dict(ft.QuantizedLinear(draw(seed=1), torch.zeros(32)).state_dict())
    assert torch.equal(twin(x), expected)
    assert torch.equal(twin.cpu().to(x.device)(x), expected)


def test_a_tied_head_takes_the_scales_with_the_codes(torch, ft, draw):
    head, table = ft.QuantizedLinear(draw(seed=1)), ft.QuantizedEmbedding(draw())
    head.weight, x = table.weight, torch.randn(2, 256)
    assert torch.equal(head(x), ft.QuantizedLinear(draw())(x))


def test_compile_and_export(torch, layer, x):
    torch.compiler.reset()
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, layer)))
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert torch.equal(torch.export.load(file).module()(2 * x), layer(2 * x))


def test_experts(torch, ft, weights, draw, torch_device):
    from fewbits.torch._surgery import install

    def experts(q):
        module = torch.nn.Module()
        module.w = torch.nn.Parameter(torch.empty(3, 8, 256, device="meta"))
        assert weights.weight_of(module, "w") is None
        install(module, "w", ft.QuantizedWeight(q))
        return module.to(torch_device)

    q = draw((3, 8, 256))
    module, expected = experts(q), torch.from_numpy(fb.dequantize(q)).to(torch_device)
    assert torch.equal(module.half().type(torch.float32).w, expected)
    assert torch.equal(fb.dequantize(weights.weight_of(module, "w")), expected)
    assert module.state_dict().keys() == q.to_dict("w").keys()
    for other in (experts(draw((3, 8, 256), 1)), experts(fb.quantize(expected, "nf4"))):
        other.load_state_dict(module.state_dict())
        assert torch.equal(copy.deepcopy(other).w, expected)
    with pytest.raises(RuntimeError, match="shape"):
        module.load_state_dict(experts(draw()).state_dict())
    assert torch.equal(ft.dequantize_model(module).w, expected)


def test_the_weight_of_a_facade_is_live_and_owned(torch, ft, weights, build, decoded):
    layer = build()
    q, expected = weights.weight_of(layer), decoded(layer)
    assert isinstance(layer, ft.QuantizedLinear)
    assert addresses(q)[0] == layer.weight.data_ptr()
    layer.weight.data = torch.zeros_like(layer.weight.data)
    assert addresses(weights.weight_of(layer))[0] == layer.weight.data_ptr()
    del layer
    assert torch.equal(fb.dequantize(q, dtype="float32"), expected)


def test_bad_arguments(torch, ft):
    q = fb.quantize(torch.randn(8, 64))
    with pytest.raises(TypeError, match="QuantizedTensor"):
        ft.QuantizedLinear(torch.randn(8, 64))
    with pytest.raises(ValueError, match="matrix"):
        ft.QuantizedEmbedding(fb.quantize(torch.randn(2, 8, 64)))
    with pytest.raises(ValueError, match=r"bias has shape \(7,\)"):
        ft.QuantizedLinear(q, torch.zeros(7))
    with pytest.raises(TypeError, match="floats"):
        ft.QuantizedLinear(q, np.arange(8))
    with pytest.raises(RuntimeError, match="QuantizedLinear"):
        ft.LinearNF4(64, 8, False).load_state_dict(
            fb.quantize(torch.randn(8, 64), "dynamic8").to_dict("weight")
        )


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(torch, ft, x, format):
    q = random_weight(format, (32, 256))
    layer = ft.QuantizedLinear(random_weight(format, (32, 256), seed=1)).to(x.device).half()
    layer.load_state_dict(ft.QuantizedLinear(q).state_dict())
    assert torch.equal(layer(x), fb.linear(x, q.to(str(x.device))))
