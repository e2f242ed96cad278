"""The command on architectures whose checkpoints hold more than their names show."""

import fewbits as fb
import pytest
import small_models
import tiny_architectures as tiny


@pytest.mark.parametrize("flags", ["--format nf4", "--format int4 --blocksize 32", "--embeddings"])
@pytest.mark.parametrize("kind", ["qwen4_moe_text", "gemma3n_text"])
def test_the_result_loads_whole(kind, flags, run, hf, tmp_path):
    """The first has a table in shards that look like layers, and the second an output_scale."""
    (model := tiny.make(kind)).save_pretrained(tmp_path / "in")
    run("quantize", tmp_path / "in", tmp_path / "q", *flags.split())
    found = hf.from_pretrained(tmp_path / "q").dequantize().state_dict()
    for name, expected in model.state_dict().items():
        distance = small_models.distance(found[name].float(), expected.float())
        assert distance < 0.15 if expected.ndim == 2 else found[name].equal(expected), name


def test_a_multimodal_model_is_calibrated_and_scored_on_text(run, hf, tmp_path):
    tiny.make("qwen3_vl").save_pretrained(tmp_path / "in")
    small_models.save_tokenizer(tmp_path / "in", 96)
    (text := tmp_path / "text").write_text(small_models.TEXT[:200].upper())
    printed = run("quantize", tmp_path / "in", tmp_path / "q", "--calibrate", text)
    (unreached,) = (line for line in printed.splitlines() if "without calibration" in line)
    assert "visual" in unreached
    assert "language_model" not in unreached
    scoring = ["--text", text, "--length", 32, "--windows", 2]
    *_, last = run("eval", tmp_path / "q", "--reference", tmp_path / "in", *scoring).splitlines()
    assert 0 < float(last.split()[2]) < 0.05


def test_a_model_that_takes_no_text_is_refused(run, hf, transformers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=16, patch_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(source := tmp_path / "in")
    (text := tmp_path / "text").write_text(small_models.TEXT)
    run("quantize", source, tmp_path / "q", "--calibrate", text, fails="ViTModel takes no text")
    run("eval", source, "--reference", source, "--text", text, fails="ViTModel takes no text")


def test_a_quantized_source_is_calibrated_as_its_floats_are(run, hf, tmp_path):
    small_models.save("qwen3_moe", tmp_path / "in")
    (text := tmp_path / "text").write_text(small_models.TEXT[:200])
    run("quantize", tmp_path / "in", tmp_path / "fp8", "--format", "fp8", "--experts")
    run("dequantize", tmp_path / "fp8", tmp_path / "floats")
    found = []
    for name in ("fp8", "floats"):
        run("quantize", tmp_path / name, tmp_path / f"{name}-q", "--experts", "--calibrate", text)
        found.append(tiny.logits(hf.from_pretrained(tmp_path / f"{name}-q")))
    assert found[0].equal(found[1])
    assert fb.load(tmp_path / "fp8-q")["model.layers.0.mlp.experts.down_proj"].format == "nf4"
