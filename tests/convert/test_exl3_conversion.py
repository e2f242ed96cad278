"""Trellis codes are written as EXL3 where that can hold them as they are."""

import json
import threading

import fewbits as fb
import numpy as np
import pytest
import reference
import small_models
from fewbits._containers.published import exl3_writer
from fewbits._convert.source import Source
from small_models import distance, logits, model_class

WIDE = {"hidden_size": 128, "num_hidden_layers": 1}
UNTIED = WIDE | {"tie_word_embeddings": False}
HEAD = "--embeddings", "--skip", "embed_tokens"


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "head_bits"),
    [
        ("llama", WIDE | {"attention_bias": True}, (), 16),
        ("llama", UNTIED, HEAD, 5),
        ("mixtral", WIDE | {"num_local_experts": 2}, ("--experts",), 16),
        ("bert", WIDE, (), 16),
    ],
)
def test_it_loads_with_its_values(run, hf, tmp_path, monkeypatch, kind, changes, flags, head_bits):
    monkeypatch.setattr(hf._takeover, "_installed", threading.Event())
    model, made = small_models.save(kind, tmp_path / "in", changes), tmp_path / "q"
    assert "EXL3" in run("quantize", tmp_path / "in", made, "--format=trellis", "--bits=5", *flags)
    expected = {"quant_method": "exl3", "bits": 5, "head_bits": head_bits, "codebook": "mul1"}
    assert settings_of(made).items() >= expected.items()
    run("inspect", made)
    run("dequantize", made, tmp_path / "floats")
    decoded = model_class(kind).from_pretrained(tmp_path / "floats")
    for name, original in model.state_dict().items():
        assert (decoded.state_dict()[name] - original).norm() <= 0.04 * original.norm(), name
    assert distance(logits(hf.from_pretrained(made)), logits(decoded)) < 1e-4
    with pytest.raises(fb.FormatError, match=r"fewbits\.hf\.from_pretrained"):
        model_class(kind).from_pretrained(made)  # which would make up the weights
    monkeypatch.delitem(hf._exl3._known, "exl3")  # as in a program that does not import fewbits
    with pytest.raises(ValueError, match=r"EXL3, so load it with fewbits\.hf"):
        model_class(kind).from_pretrained(made)


@pytest.mark.parametrize("size", [1e-6, 0.02, 1e4])
def test_the_tensors_follow_exl3s_formula(size):
    w = reference.gaussian((256, 128)) * np.float32(size)
    q = fb.quantize(w, "trellis", bits=3.5)
    stored = exl3_writer.encode("w.weight", q._layout, q._parts)
    assert {key: (each.dtype.name, each.shape) for key, each in stored.items()} == {
        "w.trellis": ("int16", (8, 16, 56)),
        "w.suh": ("float16", (128,)),
        "w.svh": ("float16", (256,)),
        "w.mul1": ("int32", ()),
    }
    assert stored["w.mul1"].view(np.uint32) == 0x83DCD12D
    assert sum(each.nbytes for each in stored.values()) == exl3_writer.nbytes(256, 128, 3.5)
    tiles = reference.tile_levels(stored["w.trellis"].view(np.uint32), "mul1")
    after, before = (np.kron(np.eye(n), reference.hadamard(128) / 128**0.5) for n in (2, 1))
    found = before @ tiles.transpose(0, 3, 1, 2).reshape(128, 256) @ after
    found *= np.float64(stored["w.suh"])[:, None] * stored["w.svh"]
    assert reference.relative_error(found.T, np.float64(fb.dequantize(q))) < 1e-5


@pytest.mark.parametrize("size", [1e-20, 1e10])
def test_scales_beyond_float16_are_refused(size):
    q = fb.quantize(reference.gaussian((128, 128)) * np.float32(size), "trellis")
    with pytest.raises(ValueError, match=r"'w\.weight' is outside the range"):
        exl3_writer.encode("w.weight", q._layout, q._parts)


@pytest.mark.parametrize(
    ("kind", "changes", "flags"),
    [
        ("llama", WIDE | {"intermediate_size": 192}, ()),
        ("llama", WIDE, ("--bits", 4.5)),
        ("llama", WIDE, ("--embeddings",)),
        ("llama", UNTIED, ("--embeddings",)),
        ("gpt2", {"n_embd": 128}, ()),
        ("mixtral", WIDE | {"intermediate_size": 64}, ("--experts",)),
    ],
)
def test_what_it_cannot_hold(run, hf, tmp_path, kind, changes, flags):
    small_models.save(kind, tmp_path / "in", changes)
    arguments = tmp_path / "in", tmp_path / "q", "--format", "trellis", "--dry-run", *flags
    assert "only fewbits.hf can load" in run("quantize", *arguments)


def test_a_size_takes_only_its_rates(run, hf, tmp_path):
    small_models.save("llama", tmp_path / "in", UNTIED)
    flags = "--format", "trellis", "--size", "155kB", "--skip", "embed_tokens"
    assert "EXL3" in run("quantize", tmp_path / "in", tmp_path / "q", *flags)
    stored = Source(str(tmp_path / "q"))
    assert 152_000 < stored.nbytes <= 155_000
    entries = stored.tensors.entries
    rates = {entries[key].shape[-1] / 16 for key in entries if key.endswith("trellis")}
    assert len(rates) > 1
    assert rates <= {4, 5, 6, 7, 8}
