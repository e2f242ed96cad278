"""--format trellis, and the sizes that need it."""

import re

import fewbits as fb
import pytest
import small_models
from fewbits._convert.source import Source
from small_models import TEXT, distance, logits, model_class


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT[:1200])
    return tmp_path / "text"


def rates(folder):
    stored = fb.load(folder).items()
    return {name: q._layout.spec.rate for name, q in stored if isinstance(q, fb.QuantizedTensor)}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_model_loads_with_its_values(run, hf, text, tmp_path, kind):
    model = small_models.save(kind, tmp_path / "in")
    flags = "--format", "trellis", "--bits", 6, "--embeddings", "--experts", "--calibrate", text
    out = run("quantize", tmp_path / "in", tmp_path / "q", *flags)
    assert "without calibration" not in out
    assert set(rates(tmp_path / "q").values()) == {6}
    run("inspect", tmp_path / "q")
    run("dequantize", tmp_path / "q", tmp_path / "floats")
    decoded = model_class(kind).from_pretrained(tmp_path / "floats")
    for name, original in model.state_dict().items():
        assert (decoded.state_dict()[name] - original).norm() <= 0.04 * original.norm(), name
    assert distance(logits(hf.from_pretrained(tmp_path / "q")), logits(decoded)) < 1e-4


def test_calibration_lowers_the_error(run, hf, text, tmp_path):
    model, errors = small_models.save("llama", tmp_path / "in"), []
    for flags in (), ("--calibrate", text):
        arguments = tmp_path / "in", tmp_path / "q", "--format", "trellis", "--force", *flags
        run("quantize", *arguments)
        errors.append(distance(logits(hf.from_pretrained(tmp_path / "q")), logits(model)))
    assert errors[1] < 0.9 * errors[0]


def test_every_row_of_a_head_is_measured(run, hf, need, text, tmp_path, monkeypatch):
    """Fewer tokens are drawn than it has rows, and a random model finds all about as likely."""
    sensitivity, found = need("fewbits._calibration.sensitivity"), {}
    measure = sensitivity.measure
    monkeypatch.setattr(sensitivity, "measure", lambda *a: found.update(measure(*a)) or found)
    small_models.save("llama", tmp_path / "in", {"tie_word_embeddings": False})
    text.write_text(TEXT[:40])
    flags = "--size", "50kB", "--calibrate", text, "--dry-run"
    assert "trellis" in run("quantize", tmp_path / "in", tmp_path / "q", *flags)
    (use,) = found["lm_head.weight"]
    assert use.rows.max() < 4 * use.rows.min()


@pytest.mark.parametrize(("size", "flags"), [(42_000, ()), (70_000, ("--format", "trellis"))])
def test_a_size(run, hf, tmp_path, size, flags):
    small_models.save("llama", tmp_path / "in")
    arguments = "quantize", tmp_path / "in", tmp_path / "q", "--size", f"{size}B", *flags
    assert re.search(r"takes about \d+:\d\d.*trellis of \d", run(*arguments, "--dry-run"), re.S)
    assert not (tmp_path / "q").exists()
    run(*arguments)
    assert 0.98 * size < Source(str(tmp_path / "q")).nbytes <= size
    assert min(rates(tmp_path / "q").values()) >= 2
    model = hf.from_pretrained(tmp_path / "q")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bits 3", "--bits is for --format trellis"),
        ("--format trellis --bits 3 --size 1MB", "without --size"),
        ("--format trellis --bits 2.2", "steps of a half"),
        ("--format trellis --bits 0", "from 1 to 8"),
        ("--format trellis --nested", "leave --nested out"),
        ("--format trellis --method absmax", "leave --method out"),
    ],
)
def test_wrong_options(run, tmp_path, flags, message):
    run("quantize", tmp_path, tmp_path / "q", *flags.split(), fails=message)
