"""The command on architectures whose checkpoints hold more than their names show."""

import json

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


OWN_CODE = """
import torch
import transformers


class Config(transformers.PreTrainedConfig):
    model_type = "reads_its_weight"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layers = torch.nn.ModuleList([torch.nn.Linear(64, 64, bias=False)])
        self.post_init()

    def forward(self, x):
        weight = self.layers[0].weight
        return self.layers[0](x.to(weight.dtype)) @ weight
"""


def test_a_model_with_its_own_code_is_for_fewbits_alone(
    torch, transformers, hf, run, tmp_path, monkeypatch
):
    """bitsandbytes would give its forward the codes."""
    (source := tmp_path / "source").mkdir()
    (source / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config = {"model_type": "reads_its_weight", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    weight, x = torch.randn(2, 64, 64)
    fb.save(source / "model.safetensors", {"layers.0.weight": weight})
    report = run("quantize", source, tmp_path / "nf4")
    assert "It is a bitsandbytes checkpoint, for fewbits.hf." in report
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    model = hf.from_pretrained(tmp_path / "nf4", transformers.AutoModel, trust_remote_code=True)
    decoded = fb.dequantize(fb.quantize(weight))
    torch.testing.assert_close(model(x), x @ decoded.T @ decoded, rtol=0, atol=0.1)
