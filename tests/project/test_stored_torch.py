"""What the first release stored from PyTorch still opens. tests/stored/torch/make.py wrote it."""

import copy
import pathlib
import pickle

import fewbits as fb
import pytest

STORED = pathlib.Path(__file__).parents[1] / "stored" / "torch"
ROUNDING = 1e-3  # kernels differ between machines


@pytest.mark.parametrize("name", ["experts", "converted"])
def test_folders(check_folder, name):
    assert check_folder(name) < ROUNDING


def test_a_pickled_transformers_model(hf, transformers, unpickle, expected, error):
    if not transformers.__version__.startswith("5.27"):
        pytest.skip("transformers' own pickles hold for one version")
    model = unpickle("llama.pt")
    assert error(model(expected["tokens"]).logits, expected["converted"]) < ROUNDING
    assert error(model.dequantize()(expected["tokens"]).logits, expected["converted"]) < ROUNDING
    model = unpickle("decoded_experts.pt")
    model.load_state_dict(model.state_dict())
    assert error(model(expected["tokens"]).logits, expected["experts"]) < ROUNDING


def test_pickled_parametrizations(torch, hf, unpickle, expected):
    chains = unpickle("parametrizations.pt")
    assert torch.equal(chains["down_proj"](), expected["down_proj"])
    assert torch.equal(chains.half()["down_proj"](), expected["down_proj"].half())


def test_pickled_layers(torch, torch_device, unpickle, expected, error):
    layers, saved = unpickle("layers.pt"), torch.load(STORED / "layers_state.pt")
    reloaded = copy.deepcopy(layers)
    reloaded.load_state_dict(saved)
    for model in (layers, reloaded):
        for name, layer in model.items():
            given = expected["tokens" if "embedding" in name else "x"]
            found = layer.to(torch_device)(given.to(torch_device))
            assert found.dtype == expected[f"layers.{name}"].dtype
            tolerance = 2e-2 if name in ("nested", "int8", "trainable_int8") else ROUNDING
            assert error(found, expected[f"layers.{name}"]) < tolerance, name
        assert model.state_dict().keys() == saved.keys()


def test_pickled_tensors(torch, expected):
    for name, q in pickle.loads((STORED / "tensors.pickle").read_bytes()).items():
        assert q.format == name
        assert torch.equal(torch.from_numpy(fb.dequantize(q)), expected[f"tensors.{name}"])


def test_a_pickled_config(hf):
    config = pickle.loads((STORED / "config.pickle").read_bytes())
    assert config == hf.FewbitsConfig(blocksize=32, nested=True, skip="o_proj")
    assert config.to_dict()["skip"] == ["o_proj"]


@pytest.mark.parametrize(("name", "kind"), [("adamw", "AdamW8bit"), ("lion", "PagedLion32bit")])
def test_optimizer_state(torch, ft, expected, name, kind):
    saved = torch.load(STORED / f"{name}.pt")
    values = [torch.nn.Parameter(value) for value in saved["values"]]
    optimizer = getattr(ft.optim, kind)(values)
    optimizer.load_state_dict(saved["state"])
    for value in values:
        value.grad = torch.cos(torch.arange(len(value)) * 3.0)
    optimizer.step()
    torch.testing.assert_close(torch.cat(values), expected[name])


@pytest.mark.parametrize(("name", "product"), [("program", "multiply"), ("decomposed", "product")])
def test_exported_programs(torch, expected, error, name, product):
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch does not load the programs of a later version")
    program = torch.export.load(STORED / f"{name}.pt2")
    used = {str(node.target) for node in program.graph.nodes}
    for operator in (product, "dequantize", "embedding", "trainable_int8"):
        assert f"fewbits.{operator}.default" in used
    assert error(program.module()(expected["tokens"]), expected["program"]) < 2e-2
