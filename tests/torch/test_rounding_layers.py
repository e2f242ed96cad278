"""Layers that round their inputs to 8 bits."""

import copy
import pickle

import fewbits as fb
import pytest
from places import GPU_PLACES


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_forward_and_backward_are_the_functional_products(torch, ft, build, activations):
    facade = build().to("cpu")
    q = fb.QuantizedTensor.from_dict(facade.state_dict(), "weight")
    x, gradient = torch.randn(2, 32, 64, requires_grad=True), torch.randn(2, 32, 128)
    facade(x)
    own = ft.QuantizedLinear(q, facade.bias, activations=activations)
    functional = lambda x: fb.linear(x, q, facade.bias, activations=activations)  # noqa: E731
    for call in ft.set_activations(facade, activations), own, functional:
        y = call(x)
        assert y.equal(fb.linear(x.detach(), q, facade.bias.detach(), activations=activations))
        (found,) = torch.autograd.grad(y, x, gradient)
        assert found.equal(fb.matmul(gradient, q, activations=activations))
        assert not found.equal(fb.matmul(gradient, q))


@pytest.fixture
def model(torch, ft):
    return ft.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64)))


def test_it_is_copied_traced_and_undone(torch, ft, model):
    x = torch.randn(64, 64)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    plain, keys = compiled(x), model.state_dict().keys()
    rounded = ft.set_activations(model, "int8")(x)
    assert not rounded.equal(plain)
    assert model.state_dict().keys() == keys
    assert "activations='int8'" in repr(model)
    exported = torch.export.export(model, (x,)).module()
    for other in compiled, exported, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other(x).equal(rounded)
    assert ft.set_activations(model, None)(x).equal(plain)


def test_fp8_takes_the_place_of_llm_int8s_outliers(torch, ft):
    model = ft.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64, False)), "int8")
    x, q = 3 * torch.randn(64, 64), fb.QuantizedTensor.from_dict(model[0].state_dict(), "weight")
    assert ft.set_activations(model, "int8")(x).equal(fb.linear(x, q, threshold=6))
    assert ft.set_activations(model, "fp8")(x).equal(fb.linear(x, q, activations="fp8"))


def test_a_refusal_changes_nothing(torch, ft, model, torch_device):
    ft.set_activations(model, "fp8")
    with pytest.raises(ValueError, match="activations is 'bf16'"):
        ft.set_activations(model, "bf16")
    with pytest.raises(ValueError, match="activations is 'bf16'"):
        model[0].activations = "bf16"
    with pytest.raises(ValueError, match="has no quantized layer"):
        ft.set_activations(torch.nn.Linear(4, 4), "int8")
    if torch_device != "cpu" and not GPU_PLACES[0].rounds_to("fp8"):
        ft.set_activations(model, None)
        with pytest.raises(fb.BackendError, match="has no kernel for that type"):
            ft.set_activations(model.to(torch_device), "fp8")
        assert model[0].activations is None
        return
    assert model[0].activations == "fp8"
