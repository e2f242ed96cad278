"""`fewbits eval`."""

import json
from xml.etree import ElementTree

import pytest
import small_models
from fewbits._cli import main


@pytest.fixture(scope="module")
def folder(transformers, need, tmp_path_factory):
    need("accelerate")
    folder = tmp_path_factory.mktemp("eval")
    small_models.save("llama", folder / "floats")
    (folder / "text").write_text(small_models.TEXT, "utf-16")
    for format, name in (("nf4", "a<b>&c"), ("fp8", "fp8")):
        assert (
            main(["quantize", str(folder / "floats"), str(folder / name), "--format", format]) == 0
        )
    return folder


@pytest.fixture
def evaluate(folder, monkeypatch):
    monkeypatch.chdir(folder)
    usual = ["--reference", "floats", "--text", "text", "--windows", "2", "--length", "16"]
    return lambda *arguments: main(["eval", *usual, *arguments])


def test_figures_and_chart(evaluate, torch, need, capsys, torch_device):
    capsys.readouterr()
    assert evaluate("a<b>&c", "fp8", "--json", "--chart", "kl.svg", "--device", torch_device) == 0
    report = json.loads(capsys.readouterr().out)
    nf4, fp8 = report["models"]
    assert nf4["nbytes"] < fp8["nbytes"] < report["reference"]["nbytes"]
    assert nf4["kl"] > fp8["kl"] > report["reference"]["kl"] == 0

    ids = torch.tensor(list(small_models.TEXT[:32].encode())).view(2, 16)
    with torch.no_grad():
        p, q = (
            need("fewbits.hf").from_pretrained(n)(ids, labels=ids) for n in ("floats", "a<b>&c")
        )
    each = (torch.distributions.Categorical(logits=x.logits.double()) for x in (p, q))
    assert nf4["kl"] == pytest.approx(
        torch.distributions.kl_divergence(*each).mean().item(), rel=0.01
    )
    assert nf4["perplexity"] == pytest.approx(q.loss.exp().item(), rel=1e-4)
    assert nf4["agreement"] == (p.logits.argmax(-1) == q.logits.argmax(-1)).float().mean()
    drawn = list(ElementTree.parse("kl.svg").iter())
    assert sum(element.tag.endswith("circle") for element in drawn) == 2
    assert "a<b>&c" in [element.text for element in drawn]


def test_table(evaluate, capsys):
    capsys.readouterr()
    assert evaluate("floats", "--chart", "one.svg") == 0
    heading, reference, same = capsys.readouterr().out.splitlines()
    assert heading.split() == ["size", "KL", "perplexity", "top-1", "model"]
    assert same == reference
    assert same.split()[2::2] == ["0.0000", "100.0%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fp8", "--windows", "999"], "tokens but needs 15984"),
        (["fp8", "--windows", "1", "--length", "2049"], "takes 2048 tokens at most"),
        (["fp8", "--chart", "text"], "must be an .svg"),
        (["./absent.gguf"], "no file or folder"),
    ],
)
def test_mistakes(arguments, message, evaluate, capsys):
    assert evaluate(*arguments) == 1
    assert message in capsys.readouterr().err


def test_activations_are_rounded_in_the_models_only(evaluate, capsys):
    reports = []
    for more in ([], ["--activations", "fp8"]):
        capsys.readouterr()
        assert evaluate("fp8", "--json", "--length", "32", *more) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0]["reference"] == reports[1]["reference"]
    assert reports[0]["models"][0]["kl"] < reports[1]["models"][0]["kl"]
