"""`fewbits quantize` writes int4, FP8, MXFP4 and NVFP4 as compressed-tensors."""

import json
import re

import fewbits as fb
import ml_dtypes
import numpy as np
import pytest
import small_models
import tiny_architectures as tiny
from fewbits._cli import main

OPTIONS = [
    ("int4", [], {}),
    ("int4", ["--zero-points", "--blocksize", "32"], {"symmetric": False, "blocksize": 32}),
    ("fp8", [], {}),
    ("mxfp4", ["--method", "search"], {"method": "search"}),
    ("nvfp4", [], {}),
]
each_format = pytest.mark.parametrize(("format", "flags", "options"), OPTIONS)
READERS = ("vLLM", "transformers")
LAYER = "model.layers.0"


def convert(source, target, format, *flags):
    assert main(["quantize", str(source), str(target), "--format", format, *flags]) == 0
    return target


@pytest.fixture
def floats(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"q_proj": (11, 128), "k_proj": (8, 128), "o_proj": (9, 192), "odd": (8, 41)}
    tensors = {
        f"{LAYER}.{name}.weight": (rng.normal(size=shape) * number).astype(ml_dtypes.bfloat16)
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
    assert is_packed == (format == "fp8")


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


def test_fp8_in_groups_gets_fewbits_own_keys(floats, tmp_path, capsys):
    """compressed-tensors could describe it, but vLLM has no such scheme."""
    target = convert(tmp_path / "in", tmp_path / "out", "fp8", "--blocksize", "32")
    assert "only fewbits.hf" in capsys.readouterr().out
    assert fb.load(target)[f"{LAYER}.q_proj.weight"].blocksize == 32


@pytest.mark.parametrize(
    ("kind", "flags", "objections"),
    [
        ("gemma3", "int4", {}),
        ("qwen3_5", "int4 --blocksize 32", {}),
        ("qwen3_moe", "int4 --experts --blocksize 32", {}),
        ("qwen3_moe", "fp8", {}),
        ("qwen3_moe", "fp8 --experts", {"vLLM": "activations"}),
        ("qwen3_moe", "int4", {"transformers": "Pass --experts"}),
        ("qwen3_moe", "int4 --experts --zero-points", dict.fromkeys(READERS, "zero points")),
        ("llama", "int4 --blocksize 16", {"vLLM": "not of 16"}),
        ("llama", "int4 --skip k_proj", {"vLLM": "fuses"}),
        ("llama", "mxfp4", {"transformers": "bfloat16"}),
        ("gpt_bigcode", "int4", {"transformers": "as it starts"}),
    ],
)
def test_it_names_just_the_readers_that_load_it(
    kind, flags, objections, need, transformers, error, tmp_path, capsys
):
    need("compressed_tensors")
    (model := tiny.make(kind)).save_pretrained(tmp_path / "in")
    capsys.readouterr()
    target = convert(tmp_path / "in", tmp_path / "out", *flags.split())
    printed = capsys.readouterr()
    for reader in READERS:
        assert (reader in printed.out.splitlines()[-1]) == (reader not in objections)
    for reader, reason in objections.items():
        assert re.search(f"{reader} cannot load this: .*{reason}", printed.err)
    expected = tiny.logits(need("fewbits.hf").from_pretrained(target))
    if "transformers" in objections:
        with pytest.raises((RuntimeError, AttributeError)):
            tiny.logits(type(model).from_pretrained(target))
    else:
        assert error(tiny.logits(type(model).from_pretrained(target)), expected) < 1e-3
