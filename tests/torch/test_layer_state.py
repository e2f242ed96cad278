"""Moving, copying, saving and loading layers."""

import copy
import io
import pickle

import fewbits as fb
import pytest


@pytest.fixture
def x(torch, torch_device):
    return torch.randn(4, 64, device=torch_device)


@pytest.fixture
def source(build, torch_device):
    return build().to(torch_device)


@pytest.mark.parametrize("target", ["fresh", "quantized", "used", "meta", "emptied", "assigned"])
def test_one_layer_loads_anothers_state(torch, torch_device, build, source, x, target):
    layer = build(device="meta" if target in ("meta", "emptied") else torch_device)
    if target in ("quantized", "used"):
        layer.to(torch_device)
    if target == "used":
        layer(x), layer(x)
    if target == "emptied":
        layer.to_empty(device=torch_device)
    assign = target in ("meta", "assigned")
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(x), source(x))
    assert type(layer.weight) is type(source.weight)
    assert (layer.weight.data_ptr() == source.weight.data_ptr()) == assign


def test_loading_keeps_the_addresses_that_a_graph_captured(build, source, torch_device):
    layer = build().to(torch_device)

    def addresses():
        return [part.data_ptr() for part in layer._parts().parts]

    before = addresses()
    layer.load_state_dict(source.state_dict())
    assert addresses() == before


@pytest.mark.parametrize("quantized", [False, True])
def test_floats_load_too(torch, torch_device, build, decoded, error, quantized):
    dense, layer = torch.nn.Linear(64, 128), build()
    (layer.to(torch_device) if quantized else layer).load_state_dict(dense.state_dict())
    assert error(decoded(layer.to(torch_device)), dense.weight) < 0.15


def test_the_checkpoint_decides_the_4_bit_format(torch, ft):
    source, layer = ft.LinearNF4(64, 128).to("cpu"), ft.LinearFP4(64, 128, True, None, False)
    layer.to("cpu").load_state_dict(source.state_dict())
    x = torch.randn(4, 64)
    assert torch.equal(layer(x), source(x))
    assert (layer.weight.quant_type, layer.weight.compress_statistics) == ("nf4", True)


@pytest.mark.parametrize("strict", [False, True])
def test_missing_or_mismatched_scales_are_errors(torch, torch_device, build, source, x, strict):
    layer = build(bias=False).to(torch_device)
    before, saved = layer(x), source.state_dict()
    del saved["bias"]
    scales = [key for key in saved if key not in ("weight", "weight_format")]
    broken = [{"weight": saved["weight"]}, saved | {"weight": saved["weight"][:-1]}]
    broken += [{k: v for k, v in saved.items() if k != key} for key in scales]
    broken += [saved | {key: saved[key][:-1]} for key in scales]
    broken += [build(128, 64, bias=False).to("cpu").state_dict()]
    for entries in broken:
        with pytest.raises(RuntimeError, match="weight: "):
            layer.load_state_dict(entries, strict=strict)
        assert torch.equal(layer(x), before)


def test_missing_and_unexpected_keys(build, source):
    saved = source.state_dict()
    assert build().load_state_dict({}, strict=False).missing_keys == ["bias", "weight"]
    extra = saved | {"weight.other": saved["bias"]}
    assert build().load_state_dict(extra, strict=False).unexpected_keys == ["weight.other"]


def test_codes_without_scales_cannot_run(torch, build, source, x):
    layer = build()
    layer.weight = torch.nn.Parameter(source.weight.data, requires_grad=False)
    with pytest.raises(fb.FormatError, match="no scales"):
        layer(x)


def test_safetensors_and_weights_only(torch, build, source, x, torch_device):
    from safetensors.torch import load, save

    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    for saved in (torch.load(file, weights_only=True), load(save(source.state_dict()))):
        layer = build(device=torch_device)
        layer.load_state_dict(saved)
        assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("quantized", [False, True])
def test_copies(torch, torch_device, build, x, clone, quantized):
    layer = build(device=torch_device)
    if quantized:
        layer(x)
    twin = clone(layer)
    assert type(twin.weight) is type(layer.weight)
    expected = layer(x)
    layer.load_state_dict(build().to("cpu").state_dict())
    assert torch.equal(twin(x), expected)


def test_moves_in_both_directions(torch, torch_device, source, x, decoded):
    weight, expected = source.weight, source(x)
    assert {value.device.type for value in source.cpu().state_dict().values()} == {"cpu"}
    assert source(x.cpu()).device.type == "cpu"
    assert torch.equal(source.to(torch_device)(x), expected)
    assert source.weight is weight
    assert source.to("meta")(x.to("meta")).shape == (4, 128)


def test_casts_leave_the_codes_alone(torch, torch_device, source, decoded):
    before = decoded(source)
    source.half().to(torch_device, torch.bfloat16).double().type(torch.float32).share_memory()
    assert torch.equal(decoded(source), before)
    assert source.weight.to(torch.float16).dtype == source.weight.dtype


def test_a_cast_does_not_quantize(torch, build):
    layer = build().to(torch.bfloat16)
    assert (layer.weight.shape, layer.weight.dtype) == ((128, 64), torch.bfloat16)


def test_a_parameter_can_be_rebuilt_from_its_attributes(torch, source, x, decoded, error):
    """As transformers, PEFT and accelerate do."""
    old, expected, values = source.weight, source(x), decoded(source)
    parked = type(old)(old.to("meta"), requires_grad=False, **vars(old)).to("meta")
    source.weight = type(old)(old.data.cpu(), requires_grad=False, **vars(parked)).to(x.device)
    assert torch.equal(source(x), expected)
    source.weight = type(old)(-values, requires_grad=False, **vars(old)).to(x.device)
    assert error(decoded(source), -values) < 0.1


def test_a_plain_parameter_in_its_place(torch, source, x):
    """As FSDP does."""
    expected, saved = source(x), source.state_dict()
    source.weight = torch.nn.Parameter(source.weight.data.clone(), requires_grad=False)
    assert torch.equal(source.half().float()(x), source(x))
    source.bias.data = saved["bias"].clone()
    assert source.state_dict().keys() == saved.keys()
    assert torch.allclose(source(x), expected, atol=1e-3)


def test_cast_codes_are_refused(torch, ft):
    layer = ft.LinearNF4(64, 128, quant_storage=torch.float16).to("cpu")
    layer.weight = torch.nn.Parameter(layer.weight.data.bfloat16(), requires_grad=False)
    with pytest.raises(TypeError, match="quant_storage"):
        layer(torch.randn(4, 64))


def test_trainable_int8_keeps_its_parameter_and_gradient(torch, ft, torch_device):
    layer = ft.Linear8bitLt(64, 32)
    weight = layer.weight
    layer(torch.randn(4, 64)).sum().backward()
    layer.to(torch_device, torch.bfloat16)
    assert layer.weight is weight
    assert weight.requires_grad
    assert (weight.dtype, weight.grad.dtype) == (torch.bfloat16, torch.bfloat16)
