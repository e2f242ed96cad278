"""The API reference is made from docstrings, so each public function's is whole, and true."""

import inspect
import pathlib
import re

import fewbits as fb
import numpy as np
import pytest
from children import run

# The modules whose examples share a process, in order, with the packages that those need.
GROUPS = {
    "core": (["fewbits", "fewbits.int8", "fewbits.optim"], []),
    "jax": (["fewbits.jax"], ["jax", "optax"]),
    "torch": (["fewbits.compat", "fewbits.torch", "fewbits.hf"], ["torch", "transformers", "peft"]),
}
CLASSES = ("QuantizedTensor", "State")  # whose methods count too
REFERENCE = pathlib.Path(__file__).parents[2] / "docs" / "reference"

RUNNER = """
import doctest, operator, sys
import fewbits as fb, numpy as np
runner = doctest.DocTestRunner()
for name in sys.argv[1:]:
    text = operator.attrgetter(name.partition(".")[2])(fb).__doc__
    runner.run(doctest.DocTestParser().get_doctest(text, {"fb": fb, "np": np}, name, name, 0))
sys.exit(runner.failures)
"""


@pytest.fixture(params=GROUPS)
def functions(request, need):
    modules, packages = GROUPS[request.param]
    for package in packages:
        need(package)
    found = {}
    for module in map(need, modules):
        for name in module.__all__:
            member = found[f"{module.__name__}.{name}"] = getattr(module, name)
            for method in vars(member) if name in CLASSES else ():
                if not method.startswith("_"):
                    found[f"{module.__name__}.{name}.{method}"] = getattr(member, method)
    return {name: member for name, member in found.items() if inspect.isroutine(member)}


def test_every_section_is_there(functions):
    pages = "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    for name, function in functions.items():
        text, signature = inspect.getdoc(function), inspect.signature(function)
        sections = dict(re.findall(r"^(\w+):\n((?:    .*\n?)+)", text, re.MULTILINE))
        arguments = [each for each in signature.parameters if each != "self"]
        described = re.findall(r"^    \**(\w+):", sections.get("Args", ""), re.MULTILINE)
        assert described == arguments, name
        assert ("Returns" in sections) == (signature.return_annotation != "None"), name
        assert "Raises" in sections or not arguments, name
        assert f"{function.__name__}(" in sections["Examples"], name
        assert f"::: {function.__module__.partition('._')[0]}\n" in pages, name


def test_the_examples_run(functions, tmp_path, request):
    if "fewbits.hf.install" in functions:
        model = request.getfixturevalue("stand_in_model")
        made = run("-m", "fewbits", "quantize", model, tmp_path / "smol-int4", "--format", "int4")
        assert made.returncode == 0, made.stderr
    else:
        (tmp_path / "smol-int4").mkdir()
        weights = {"model.layers.0.mlp.up_proj.weight": fb.quantize(np.eye(128, dtype="f"), "int4")}
        fb.save(tmp_path / "smol-int4" / "model.safetensors", weights)
    done = run("-c", RUNNER, *functions, folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
