"""pyproject.toml declares every package that is imported, and the code knows the same floors."""

import ast
import pathlib
import re
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
# It has a distribution for each toolkit, and is imported only for arrays that it made.
UNDECLARABLE = {"cupy"}


@pytest.fixture(scope="module")
def floors():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return dict(each.partition(">=")[::2] for group in groups for each in group)


def test_every_import_is_declared(floors):
    imported = set()
    for path in (ROOT / "python" / "fewbits").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [node.module] if hasattr(node, "module") else [n.name for n in node.names]
                imported |= {name.partition(".")[0] for name in names}
    assert imported - {*sys.stdlib_module_names, "fewbits", *floors} == UNDECLARABLE


def test_the_check_of_transformers_has_its_floor(floors):
    source = (ROOT / "python" / "fewbits" / "hf" / "_version.py").read_text()
    assert re.search(r'OLDEST = "(.*)"', source)[1] == floors["transformers"]
