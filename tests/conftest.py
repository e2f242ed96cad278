"""Fixtures that spread a test over every backend and array library present."""

import functools
import importlib
import importlib.util
import os

# NumPy's threads spin after each of the references' small products, and starve the rest.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from fewbits import _loader
from places import BACKEND_PLACES, GPU_PLACES, PLACES

# JAX would otherwise take three quarters of the GPU in every worker.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--hub", action="store_true", help="run the manual's examples on real models")
    parser.addoption(
        "--checkpoints",
        metavar="FOLDER",
        help="also load each published model in FOLDER, and compare it with its logits.npy",
    )
    parser.addoption(
        "--require",
        default="",
        metavar="MODULES",
        help="comma-separated packages whose absence fails a test instead of skipping it",
    )


def pytest_configure(config):
    for name in filter(None, config.getoption("--require").split(",")):
        if not importlib.util.find_spec(name):
            raise pytest.UsageError(f"--require: {name} is not installed")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.fixture(scope="session")
def need(pytestconfig):
    """need("torch") imports an optional package, or skips the test without it."""
    required = pytestconfig.getoption("--require").split(",")

    def load(name):
        if name.partition(".")[0] in required:
            return importlib.import_module(name)
        return pytest.importorskip(name)

    return load


@pytest.fixture(scope="session")
def torch(need):
    return need("torch")


@pytest.fixture(scope="session")
def bnb(need):
    return need("bitsandbytes")


@pytest.fixture(scope="session")
def transformers(need, torch):
    return need("transformers")


@pytest.fixture(scope="session")
def hf(need, transformers):
    need("accelerate")
    return need("fewbits.hf")


@pytest.fixture(scope="session")
def peft(need, transformers):
    return need("peft")


@pytest.fixture(scope="session")
def jax(need):
    return need("jax")


def _over(places):
    marked = [
        pytest.param(place, id=place.id, marks=[pytest.mark.gpu] if place.on_gpu else [])
        for place in places
    ]
    return pytest.fixture(params=marked)


def _enter(request, need):
    place = request.param
    place.require(need)
    with _loader.override(place.setting):
        yield place


@_over(PLACES)
def place(request, need):
    """Every backend, and every array library on each device."""
    yield from _enter(request, need)


@_over(BACKEND_PLACES)
def backend(request, need):
    """Every backend once, through its fastest array library. For testing kernels."""
    yield from _enter(request, need)


@_over(GPU_PLACES)
def gpu_place(request, need):
    """Every array library that lives on a GPU."""
    yield from _enter(request, need)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def torch_device(request, torch):
    """Every device that both PyTorch and fewbits can use."""
    if request.param != "cpu" and not (GPU_PLACES and torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def ft(torch, need):
    return need("fewbits.torch")


@pytest.fixture(scope="session")
def error():
    def relative(found, expected):
        found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
        assert found.shape == expected.shape
        return float((found - expected).norm() / expected.norm())

    return relative


@pytest.fixture
def tuned(hf, peft, torch_device):
    """Makes an optimized model and a plain one, with the same adapters."""
    return functools.partial(importlib.import_module("training").pair, torch_device)


@pytest.fixture
def compare(hf, error):
    """Takes a step on both of `tuned`'s models, and says by which path the first must go."""
    training, layers = map(importlib.import_module, ("training", "fewbits.hf._training.layers"))

    def check(models, path="fused layers", **options):
        training.assert_alike(error, *(training.step(model, **options) for model in models))
        count = models[0].config.num_hidden_layers
        assert f"{count} of {count} layers ran {path}" in layers.last_step(models[0]).text

    return check


@pytest.fixture
def on_gpu(torch_device):
    if torch_device == "cpu":
        pytest.skip("needs a GPU")
