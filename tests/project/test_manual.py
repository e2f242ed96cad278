"""The manual's examples run, and its links lead somewhere.

A page's Python blocks run in order, in one namespace, but for those marked <!-- not run: why -->.
Where they name a model on the Hub, they get a tiny one, unless --hub is given.
"""

import pathlib
import re

import fewbits as fb
import numpy as np
import pytest
from children import run

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = ("torch", "jax", "optax", "transformers", "peft", "trl", "datasets")


def _examples(page):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"(<!-- not run: .*? -->\n+)?```python\n((?s:.*?))```", text)
    return "".join(code for marker, code in blocks if not marker)


@pytest.mark.parametrize("page", [p for p in PAGES if _examples(p)], ids=lambda page: page.name)
def test_examples(page, need, tmp_path, request):
    script = _examples(page)
    for name in OPTIONAL:
        if re.search(rf"^(import|from) (fewbits\.)?{name}\b", script, re.MULTILINE):
            need(name)
    if "HuggingFaceTB/" in script and not request.config.getoption("--hub"):
        request.getfixturevalue("stand_in_model")
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    done = run("example.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")


def test_quickstart(tmp_path):
    w = np.random.default_rng(0).standard_normal((96, 64)).astype("bfloat16")
    fb.save(tmp_path / "model.safetensors", {"a.weight": w, "a.bias": w[0], "embed.weight": w})
    for arguments, count in (([], 8), ([tmp_path], 1)):
        done = run(ROOT / "examples" / "quickstart.py", *arguments)
        assert done.returncode == 0, done.stderr
        assert f"size     {count} weights" in done.stdout
        assert "error    0.09" in done.stdout
