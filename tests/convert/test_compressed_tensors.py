"""`fewbits quantize` writes int4, FP8, MXFP4 and NVFP4 as compressed-tensors."""

import json

import fewbits as fb
import numpy as np
import pytest
import small_models
from fewbits._cli import main

OPTIONS = [
    ("int4", [], {}),
    ("int4", ["--zero-points", "--blocksize", "32"], {"symmetric": False, "blocksize": 32}),
    ("fp8", [], {}),
    ("fp8", ["--blocksize", "32"], {"blocksize": 32}),
    ("mxfp4", ["--method", "search"], {"method": "search"}),
    ("nvfp4", [], {}),
]
each_format = pytest.mark.parametrize(("format", "flags", "options"), OPTIONS)
LAYER = "model.layers.0"


def convert(source, target, format, *flags):
    assert main(["quantize", str(source), str(target), "--format", format, *flags]) == 0
    return target


@pytest.fixture
def floats(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"q_proj": (11, 128), "k_proj": (8, 128), "o_proj": (9, 192), "odd": (8, 41)}
    tensors = {
        f"{LAYER}.{name}.weight": (rng.normal(size=shape) * number).astype("bfloat16")
        for number, (name, shape) in enumerate(shapes.items(), 1)
    }
    (tmp_path / "in").mkdir()
    fb.save(tmp_path / "in" / "model.safetensors", tensors)
    (tmp_path / "in" / "config.json").write_text("{}")
    return tensors


@each_format
def test_it_holds_the_values_of_quantize(format, flags, options, floats, tmp_path):
    weights = fb.load_model(convert(tmp_path / "in", tmp_path / "out", format, *flags))
    name = f"{LAYER}.o_proj.weight"
    expected = fb.dequantize(fb.quantize(floats[name], format, **options), dtype="float32")
    found = fb.dequantize(weights[name], dtype="float32")
    np.testing.assert_allclose(found, expected, rtol=2**-22 if format == "nvfp4" else 0)
    is_packed = isinstance(weights[f"{LAYER}.odd.weight"], fb.QuantizedTensor)
    assert is_packed == (format == "fp8" and not options)


def test_layers_that_vllm_fuses_share_nvfp4s_outer_scale(floats, tmp_path):
    stored = fb.load(convert(tmp_path / "in", tmp_path / "out", "nvfp4"))
    q, k, o = (stored[f"{LAYER}.{n}_proj.weight_global_scale"].item() for n in "qko")
    assert q == k != o
    assert k == pytest.approx(2688 / float(np.abs(floats[f"{LAYER}.k_proj.weight"]).max()))


def test_a_file_by_itself_gets_fewbits_own_keys(floats, tmp_path):
    target = convert(tmp_path / "in" / "model.safetensors", tmp_path / "q.safetensors", "mxfp4")
    assert fb.load(target)[f"{LAYER}.q_proj.weight"].format == "mxfp4"


@each_format
def test_the_package_decodes_the_same_weights(format, flags, options, need, transformers, tmp_path):
    need("compressed_tensors")
    hf = need("fewbits.hf")
    small_models.save("llama", tmp_path / "in")
    target = convert(tmp_path / "in", tmp_path / "out", format, *flags, "--skip", "1.mlp.up_proj")
    groups = json.loads((target / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    assert len(groups) == (2 if (format, flags) == ("int4", []) else 1)  # K is 64 or 128
    # It decodes FP4 through bfloat16.
    dtype = "bfloat16" if format.endswith("fp4") else "float32"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=dtype)
    ours = hf.from_pretrained(target, dtype=dtype).dequantize()
    small_models.logits(theirs)  # which decodes its weights
    for name, weight in ours.named_parameters():
        expected = theirs.get_parameter(name).detach().float()
        tolerance = 2**-7 if format == "nvfp4" else 0
        np.testing.assert_allclose(weight.detach().float(), expected, rtol=tolerance, err_msg=name)
