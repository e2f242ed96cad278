"""What layers of raw codes stored still opens. tests/stored/any_format/make.py wrote it."""

import copy
import pathlib

import pytest

STORED = pathlib.Path(__file__).parents[1] / "stored" / "any_format"
ROUNDING = 1e-3  # kernels differ between machines


def test_pickled_layers(torch, ft, unpickle, expected, error):
    layers, saved = unpickle("layers.pt"), torch.load(STORED / "layers_state.pt")
    assert layers.head.weight is layers.embedding.weight
    reloaded = copy.deepcopy(layers).to_empty(device="cpu")
    reloaded.load_state_dict(saved)
    for model in (layers, reloaded):
        for name, layer in model.items():
            found = layer(expected["tokens" if name == "embedding" else "x"])
            assert isinstance(layer.weight, ft.QuantizedWeight)
            assert found.dtype == expected[f"layers.{name}"].dtype
            assert error(found, expected[f"layers.{name}"]) < ROUNDING, name
        torch.testing.assert_close(dict(model.state_dict()), dict(saved), rtol=0, atol=0)
    assert error(expected["x"] @ layers.scaled.weight.T, expected["layers.scaled"]) < ROUNDING


@pytest.mark.parametrize("name", ["experts_as_in_memory", "experts_outputs_first", "gemma"])
def test_folders(check_folder, name):
    assert check_folder(name) < ROUNDING


def test_pickled_transformers_models(torch, hf, transformers, unpickle, expected, error):
    if not transformers.__version__.startswith("5.27"):
        pytest.skip("transformers' own pickles hold for one version")
    model, tokens = unpickle("gemma.pt"), expected["tokens"]
    assert error(model(tokens).logits, expected["gemma"]) < ROUNDING
    assert model.model.embed_tokens.embed_scale == pytest.approx(32**0.5)
    assert error(model.dequantize()(tokens).logits, expected["gemma"]) < ROUNDING
    model = unpickle("decoded_experts.pt")
    model.load_state_dict(model.state_dict())
    assert error(model(tokens).logits, expected["experts_outputs_first"]) < ROUNDING
    chains = unpickle("parametrizations.pt")
    assert torch.equal(chains.half()["down_proj"](), expected["down_proj"].half())


def test_an_exported_program(torch, expected, error):
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch does not load the programs of a later version")
    program = torch.export.load(STORED / "program.pt2")
    assert error(program.module()(expected["tokens"]), expected["program"]) < ROUNDING


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_holds_codes(hf, peft, expected, error):
    for base in (
        hf.from_pretrained(STORED / "gemma"),
        hf.from_pretrained(STORED / "gemma").dequantize(),
    ):
        model = peft.PeftModel.from_pretrained(base, STORED / "adapter")
        assert error(model(expected["tokens"]).logits, expected["adapter"]) < ROUNDING
    model = hf.from_pretrained(STORED / "gemma")
    model.load_adapter(str(STORED / "adapter"))
    assert error(model(expected["tokens"]).logits, expected["adapter"]) < ROUNDING
