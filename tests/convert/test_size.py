"""--size, --dry-run, --embeddings and --experts: the results that fewbits.hf loads."""

import json
import re

import fewbits as fb
import numpy as np
import pytest
import small_models
from fewbits._cli import main
from fewbits._cli._sizes import parsed
from fewbits._convert.source import Source
from reference import BFLOAT16, gaussian
from small_models import TEXT, distance, logits, model_class

pytestmark = pytest.mark.filterwarnings("ignore:fewbits.*does not divide")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT[:600])
    return tmp_path / "text"


@pytest.fixture
def tensors(tmp_path):
    """A checkpoint that needs no transformers. It stores its tied head too."""
    names = [f"model.layers.{i}.{kind}_proj.weight" for i in range(3) for kind in ("q", "v")]
    found = {name: gaussian((64, 256), BFLOAT16, seed) for seed, name in enumerate(names)}
    table = gaussian((100, 256), BFLOAT16)
    found |= {"model.embed_tokens.weight": table, "lm_head.weight": table}
    found["model.embed_positions.weight"] = table[:20]
    (tmp_path / "in").mkdir()
    fb.save(tmp_path / "in" / "model.safetensors", found)
    config = {"model_type": "llama", "vocab_size": 100, "tie_word_embeddings": True}
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    return tmp_path / "in"


def formats(folder):
    stored = fb.load_model(folder).items()
    return {name: q.format for name, q in stored if isinstance(q, fb.QuantizedTensor)}


def least_size(folder, capsys):
    assert main(["quantize", str(folder), str(folder.parent / "q"), "--size", "1kB"]) == 1
    return capsys.readouterr().err.split()[-1]


def test_sizes_as_people_write_them(tensors, tmp_path, capsys):
    written = ("90MB", "4.5GB", "6GiB", " 12 kb", "7B")
    assert [*map(parsed, written)] == [90 * 10**6, 45 * 10**8, 6 * 2**30, 12000, 7]
    for bad in ("90", "0MB", "4,5GB", "nanGB", "1e9B"):
        with pytest.raises(SystemExit):
            main(["quantize", str(tensors), str(tmp_path / "q"), "--size", bad])
        assert "such as 90MB" in capsys.readouterr().err


def test_more_room_is_used_and_never_passed(run, tensors, tmp_path):
    errors, original = [], fb.load(tensors)
    for size in (90_000, 110_000, 130_000):
        run("quantize", tensors, tmp_path / "q", "--size", f"{size}B", "--force")
        assert 0.95 * size < Source(str(tmp_path / "q")).nbytes <= size
        stored = fb.load(tmp_path / "q")
        assert original.keys() - stored.keys() == {"lm_head.weight"}
        assert stored.keys() - formats(tmp_path / "q") == {"model.embed_positions.weight"}
        decoded = {name: fb.dequantize(stored[name]) for name in formats(tmp_path / "q")}
        errors.append(sum(np.var(np.float32(w) - original[n]) for n, w in decoded.items()))
    assert errors == sorted(errors, reverse=True)
    run("inspect", tmp_path / "q")


def test_the_least_size_is_named_and_can_be_met(run, tensors, tmp_path, capsys):
    least = least_size(tensors, capsys)
    run("quantize", tensors, tmp_path / "q", "--size", f"{parsed(least) - 20}B", fails=least)
    assert not (tmp_path / "q").exists()
    run("quantize", tensors, tmp_path / "q", "--size", least)


@pytest.mark.parametrize(
    ("flags", "reader"),
    [
        ("--size 100kB", "only fewbits.hf"),
        ("--experts", "bitsandbytes"),
        ("--format nvfp4", "vLLM"),
        ("--format int4 --embeddings", "only fewbits.hf"),
        ("--format int8 --blocksize 32", "only fewbits.hf"),
        ("--format dynamic8", "only fewbits.hf"),
    ],
)
def test_a_dry_run_tells_what_a_real_one_does(run, tensors, tmp_path, flags, reader):
    plan = run("quantize", tensors, tmp_path / "q", "--dry-run", *flags.split())
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    report = run("quantize", tensors, tmp_path / "q", *flags.split())
    assert all(reader in out.splitlines()[-1] for out in (plan, report))
    planned = parsed(re.search(r"-> (.*?) \(", plan)[1])
    assert planned == pytest.approx(Source(str(tmp_path / "q")).nbytes, abs=150)
    assert all(f" {name}\n" in plan for name in formats(tmp_path / "q"))


def test_refusals(run, tensors, tmp_path):
    run("quantize", tensors, tmp_path / "q", "--size", "1MB", "--nested", fails="leave --nested")
    assert not (tmp_path / "q").exists()


@pytest.mark.parametrize(
    ("kind", "flags", "stacks"),
    [
        ("llama", "--embeddings --format int8", 0),
        ("gpt2", "--format mxfp4", 0),
        ("mixtral", "--experts --embeddings --nested --skip 1.block_sparse_moe.experts.3.w2", 3),
        ("gpt_oss", "--experts", 4),
        ("qwen3_moe", "--experts --format int4", 4),
    ],
)
def test_it_loads_decodes_and_saves(run, hf, tmp_path, kind, flags, stacks):
    expected = logits(small_models.save(kind, tmp_path / "in"))
    out = run("quantize", tmp_path / "in", tmp_path / "q", *flags.split())
    assert ("compressed-tensors" in out) == (kind == "qwen3_moe")
    model = hf.from_pretrained(tmp_path / "q")
    found, packed = logits(model), fb._containers.keys.quantized_names(model.state_dict())
    assert 0 < distance(found, expected) < 0.3
    assert sum(".experts." in name for name in packed) == stacks
    assert ("lm_head.weight" in packed) == ("--embeddings" in flags)
    model.save_pretrained(tmp_path / "saved")
    assert logits(model_class(kind).from_pretrained(tmp_path / "saved")).equal(found)
    run("dequantize", tmp_path / "q", tmp_path / "back")
    assert distance(logits(model_class(kind).from_pretrained(tmp_path / "back")), found) < 1e-3


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_measurements_find_the_layer_that_matters(run, hf, torch_device, text, tmp_path, kind):
    model = small_models.save(kind, tmp_path / "in")
    # Their relative errors stay alike, and those are all that the rule sees.
    model.model.layers[1].self_attn.o_proj.weight.data *= 30
    model.model.layers[0].self_attn.o_proj.weight.data /= 30
    model.save_pretrained(tmp_path / "in")
    smallest = "--blocksize", 256, "--nested", "--embeddings", "--experts"
    run("quantize", tmp_path / "in", tmp_path / "nf4", *smallest)
    size = f"{Source(str(tmp_path / 'nf4')).nbytes + 12_000}B"
    calibration = ["--calibrate", text, "--device", torch_device]
    out = run("quantize", tmp_path / "in", tmp_path / "q", "--size", size, *calibration)
    assert "without calibration" not in out
    chosen = formats(tmp_path / "q")
    early, late = (chosen[f"model.layers.{i}.self_attn.o_proj.weight"] for i in (0, 1))
    assert early != late == "int8"
    run("quantize", tmp_path / "in", tmp_path / "rule", "--size", size)
    errors = [
        distance(logits(hf.from_pretrained(tmp_path / n)), logits(model)) for n in ("q", "rule")
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_config_by_layer(hf, tmp_path, is_calibrated):
    expected = logits(small_models.save("gpt2", tmp_path / "in"))
    layers = {"lm_head": "int8", "mlp": {"format": "int4", "blocksize": 16}, "1.mlp.c_fc": "fp8"}
    calibration = TEXT[:600] if is_calibrated else None
    config = hf.FewbitsConfig(nested=True, embeddings=True, layers=layers, calibration=calibration)
    model = model_class("gpt2").from_pretrained(tmp_path / "in", quantization_config=config)
    assert 0 < distance(logits(model), expected) < 0.2
    assert model.lm_head.weight is model.transformer.wte.weight
    model.save_pretrained(tmp_path / "q")
    chosen = formats(tmp_path / "q")
    names = ("wte", "h.0.attn.c_attn", "h.0.mlp.c_fc", "h.1.mlp.c_fc")
    assert [chosen[f"transformer.{n}.weight"] for n in names] == ["int8", "nf4", "int4", "fp8"]
    again = model_class("gpt2").from_pretrained(tmp_path / "q")
    assert logits(again).equal(logits(model))
    assert again.config.quantization_config.to_dict() == model.config.quantization_config.to_dict()


def test_config_can_keep_experts(hf, tmp_path):
    small_models.save("mixtral", tmp_path)
    load = model_class("mixtral").from_pretrained
    model = load(tmp_path, quantization_config=hf.FewbitsConfig(experts=False))
    assert len(fb._containers.keys.quantized_names(model.state_dict())) == 8
    with pytest.raises(ValueError, match="layers has 'lm_head', which matches no quantized layer"):
        load(tmp_path, quantization_config=hf.FewbitsConfig(layers={"lm_head": "int8"}))
