"""transformers skips a quant_method that it does not know. It must not take codes for floats."""

import json

import fewbits as fb
import pytest
import small_models
from fewbits._cli import main
from small_models import distance, logits, model_class

pytestmark = pytest.mark.filterwarnings("ignore:fewbits")


def check(hf, kind, folder, expected):
    """A method that nothing registers is what "fewbits" is to a program that does not import it."""
    assert distance(logits(hf.from_pretrained(folder)), expected) < 0.1
    assert main(["inspect", str(folder)]) == 0
    assert main(["dequantize", str(folder), f"{folder}-floats"]) == 0
    packed = {n: q for n, q in fb.load(folder).items() if isinstance(q, fb.QuantizedTensor)}
    assert packed
    with fb._files.reader.Checkpoint(str(folder)) as stored:
        assert all(stored.entries[name].shape == (*q.shape, 1) for name, q in packed.items())
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["quant_method"] = "unknown"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        model_class(kind).from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"format": "int8"}),
        ("llama", {"format": "dynamic8"}),
        ("llama", {"format": "fp8", "embeddings": True}),
        ("gpt2", {"format": "int8", "blocksize": 32}),
        ("mixtral", {"format": "fp8", "skip": "self_attn"}),
        ("gpt_oss", {"format": "dynamic8", "skip": "self_attn"}),
    ],
)
def test_save_pretrained(hf, torch, tmp_path, kind, options):
    from safetensors.torch import load_file

    small_models.save(kind, tmp_path / "floats")
    config = hf.FewbitsConfig(**options)
    model = hf.from_pretrained(tmp_path / "floats", quantization_config=config)
    expected = logits(model)
    model.save_pretrained(tmp_path / "packed")
    assert logits(hf.from_pretrained(tmp_path / "packed")).equal(expected)
    # As a Trainer resumes.
    model.load_state_dict(load_file(tmp_path / "packed/model.safetensors"), strict=False)
    assert logits(model).equal(expected)
    check(hf, kind, tmp_path / "packed", expected)


def test_quantize_model(hf, torch, ft, tmp_path):
    model = ft.quantize_model(small_models.save("llama", tmp_path / "floats"), "fp8")
    model.save_pretrained(tmp_path / "packed")
    check(hf, "llama", tmp_path / "packed", logits(model))


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("llama", "dynamic8"), ("llama", "int8 --embeddings"), ("qwen3_moe", "int8 --experts")],
)
def test_the_command(hf, torch, tmp_path, kind, flags):
    expected = logits(small_models.save(kind, tmp_path / "floats"))
    paths = [str(tmp_path / "floats"), str(tmp_path / "packed")]
    assert main(["quantize", *paths, "--format", *flags.split()]) == 0
    check(hf, kind, tmp_path / "packed", expected)
