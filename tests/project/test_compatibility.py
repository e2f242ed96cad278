"""What has been released stays: the stored files still read, and the public API only grows.

After adding to the API, record it:

    PYTHONPATH=tests/support python tests/project/test_compatibility.py
"""

import importlib
import inspect
import pathlib

import fewbits as fb
import numpy as np
import pytest
from reference import assert_same_bits

STORED = pathlib.Path(__file__).parents[1] / "stored"
# Each public module, and the optional package that it needs.
MODULES = {
    "fewbits": None,
    "fewbits.int8": None,
    "fewbits.optim": None,
    "fewbits.jax": "jax",
    "fewbits.hf": "transformers",
    "fewbits.compat": None,
    "fewbits.torch": "torch",
    "fewbits.torch.optim": "torch",
}
# How each tensor of weights.safetensors was made from its "original".
RECIPES = {
    "nf4.weight": {"format": "nf4"},
    "nested.weight": {"format": "nf4", "blocksize": 32, "nested": True},
    "fp4.weight": {"format": "fp4"},
    "dynamic8.weight": {"format": "dynamic8", "blocksize": 50, "nested": True},
    "int8.weight": {"format": "int8"},
}


@pytest.mark.parametrize("name", RECIPES)
def test_stored_weights_are_read_and_written_as_before(backend, name):
    stored, expected = (fb.load(STORED / f"{n}.safetensors") for n in ("weights", "decoded"))
    old = stored[name].to(backend.device)
    assert_same_bits(np.asarray(fb.dequantize(old)), expected[name])
    new = backend.stored(fb.quantize(backend.put(stored["original"]), **RECIPES[name]), name)
    assert list(new) == list(old.to_dict(name))
    for key, array in backend.stored(old, name).items():
        assert_same_bits(new[key], array)


def test_a_layer_saved_by_bitsandbytes():
    stored = fb.load(STORED / "bitsandbytes.safetensors")
    np.testing.assert_array_equal(fb.dequantize(stored["weight"]), stored["decoded"])


def test_stored_optimizer_state_resumes():
    stored = fb.load(STORED / "adamw.safetensors")
    state = fb.optim.State.from_dict(stored)
    for key, array in state.to_dict().items():
        assert_same_bits(array, stored[key])
    fb.optim.step(state, [stored["param"]], [stored["gradient"]], lr=0.1)
    np.testing.assert_allclose(stored["param"], stored["next_param"], atol=1e-6)


def _signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _members(kind):
    """The public attributes that fewbits' own classes in its ancestry define."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fewbits")]
    names = {name for base in ours for name in vars(base)}
    return sorted(name for name in names if name == "__init__" or not name.startswith("_"))


def public_api(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module_name}.{name}"
        yield path + (_signature(value) if inspect.isfunction(value) else "")
        for member in _members(value) if inspect.isclass(value) else ():
            inner = getattr(value, member)
            yield f"{path}.{member}" + (_signature(inner) if inspect.isroutine(inner) else "")


@pytest.mark.parametrize("module", MODULES)
def test_public_api(module, need):
    if MODULES[module]:
        need(MODULES[module])
    recorded = (STORED / "api" / f"{module}.txt").read_text().splitlines()
    assert list(public_api(module)) == recorded


if __name__ == "__main__":
    for module in MODULES:
        (STORED / "api" / f"{module}.txt").write_text("\n".join(public_api(module)) + "\n")
