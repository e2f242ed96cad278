"""The quantize, dequantize and inspect commands."""

import json
import os
import signal
import subprocess
import sys

import fewbits as fb
import numpy as np
import pytest
import reference
import small_models
from fewbits._cli import main
from fewbits._convert import destination, source
from fewbits._files.reader import Checkpoint
from fewbits._selection import saved
from reference import BFLOAT16, gaussian
from small_models import distance, logits, model_class

LINEAR = [f"model.layers.{i}.{name}.weight" for i in (0, 1, 10) for name in ("q_proj", "up_proj")]
OTHERS = {
    "model.embed_tokens.weight": (100, 64),
    "model.layers.0.norm.weight": (64,),
    "model.layers.0.q_proj.bias": (96,),
    "model.layers.0.mlp.gate.weight": (8, 64),
    "model.layers.0.mlp.experts.0.up_proj.weight": (32, 64),
    "lm_head.weight": (100, 64),
}
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and file locks")


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    shapes = OTHERS | dict.fromkeys(LINEAR, (96, 64))
    tensors = {name: gaussian(shapes[name], BFLOAT16, seed) for seed, name in enumerate(shapes)}
    fb.save(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text('{"model_type": "llama", "dtype": "bfloat16"}')
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--format fp4 --nested", {"format": "fp4", "nested": True}),
        ("--method search", {"method": "search"}),
        ("--format int8", {"format": "int8"}),
        ("--format int3 --zero-points", {"format": "int3", "symmetric": False}),
    ],
)
def test_there_and_back(run, model, tmp_path, monkeypatch, flags, options):
    monkeypatch.setattr(destination, "SHARD_BYTES", 12_000)
    run("quantize", model, tmp_path / "q", *flags.split())
    assert {"config.json", "tokenizer.json", "model.safetensors.index.json"} == {
        name for name in names(tmp_path / "q") if not name.startswith("model-0")
    }
    run("inspect", tmp_path / "q")
    run("dequantize", tmp_path / "q", tmp_path / "back")
    original, back = fb.load(model), fb.load(tmp_path / "back")
    assert back.keys() == original.keys()
    for name, w in original.items():
        expected = fb.dequantize(fb.quantize(w, **options)) if name in LINEAR else w
        reference.assert_same_bits(back[name], expected)
    assert config(tmp_path / "back") == config(model)
    assert names(tmp_path) == ["back", "q", "source"]


def test_the_report(run, model, tmp_path):
    out = run("quantize", model, tmp_path / "q", "--skip", "layers.1", "--skip", "10.u*")
    for words in (
        "3 weights in nf4",
        "embeddings",
        "routers",
        "output heads",
        "only with --experts",
    ):
        assert words in out
    assert "matching --skip layers.1\n" in out
    original, q = fb.load(model), fb.load(tmp_path / "q")
    percent, name = out.splitlines()[-4].split()
    error = reference.relative_error(
        fb.dequantize(q[name], dtype="float32"), original[name].astype(np.float64)
    )
    assert percent == f"{error:.2%}"


def test_a_lone_file(run, tmp_path):
    tensors = {"fc.weight": gaussian((16, 70)), "steps": np.arange(3), "wide.weight": np.eye(9)}
    fb.save(tmp_path / "a.safetensors", tensors)
    run("quantize", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    run("quantize", tmp_path / "a.safetensors", tmp_path / "deep" / "folder")
    assert names(tmp_path / "deep" / "folder") == ["model.safetensors"]
    run("dequantize", tmp_path / "b.safetensors", tmp_path / "c.safetensors", "--dtype", "float16")
    dtypes = {name: w.dtype.name for name, w in fb.load(tmp_path / "c.safetensors").items()}
    assert dtypes == {"fc.weight": "float16", "steps": "int64", "wide.weight": "float64"}


def test_a_name_on_the_hub(run, model, need, tmp_path, monkeypatch):
    def download(name, **options):
        if name != "someone/model":
            raise RuntimeError("404")
        return str(model)

    monkeypatch.setattr(need("huggingface_hub"), "snapshot_download", download)
    assert "6 weights" in run("quantize", "someone/model", tmp_path / "q")
    run("inspect", "someone/other", fails="the Hugging Face Hub gave none: 404")
    run("inspect", "./absent", fails="there is no file or folder './absent'")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    run("inspect", "someone/model", fails="fewbits[hub]")


def test_never_overwrites_unasked(run, model, tmp_path):
    run("quantize", model, tmp_path / "q")
    run("quantize", model, tmp_path / "q", "--nested", fails="pass --force")
    assert not config(tmp_path / "q")["quantization_config"]["bnb_4bit_use_double_quant"]
    run("quantize", model, tmp_path / "q", "--nested", "--force")
    assert config(tmp_path / "q")["quantization_config"]["bnb_4bit_use_double_quant"]

    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("precious")
    run("quantize", model, tmp_path / "notes", "--force", fails="replaces only a model")
    run("quantize", model, tmp_path / "notes" / "mine.txt", "--force", fails="not a folder")
    for holder in (model, tmp_path):
        run("quantize", model, holder, "--force", fails="holds the source")
    assert names(tmp_path) == ["notes", "q", "source"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--skip v_proj", "matches no tensor"),
        ("--skip *_proj", "no linear weights"),
        ("--format int8 --nested", "not int8"),
        ("--calibrate absent.txt", "absent.txt"),
        ("--calibrate absent.txt --method absmax", "rules out"),
        (f"--calibrate {os.devnull}", "no text"),
    ],
)
def test_refusals_leave_nothing(run, model, tmp_path, flags, message):
    run("quantize", model, tmp_path / "q", *flags.split(), fails=message)
    assert names(tmp_path) == ["source"]


def test_bad_sources(run, model, tmp_path):
    run("dequantize", model, tmp_path / "out", fails="no tensors in a quantized format")
    run("quantize", model, tmp_path / "q")
    tensors = fb.load(model)
    tensors[LINEAR[3]][5, 5] = np.nan
    fb.save(model / "model.safetensors", tensors)
    run("quantize", model, tmp_path / "out", fails=f"{LINEAR[3]!r} holds NaN")
    run("inspect", model, fails=f"{LINEAR[3]!r} holds NaN")
    (model / "config.json").write_text('{"model_type": "nomic_bert"}')
    run("quantize", model, tmp_path / "out", fails="fewbits.hf can quantize it")
    (model / "config.json").write_text('{"a": 1,\n}')
    run("quantize", model, tmp_path / "out", fails="config.json is not valid JSON")
    assert names(tmp_path) == ["q", "source"]


def test_adapters(run, model, tmp_path):
    adapter = {"layers.0.q_proj.lora_A.weight": gaussian((8, 64))}
    fb.save(model / "adapter_model.safetensors", adapter)
    fb.save(model / "model.safetensors", fb.load(model) | adapter)
    assert "adapters" in run("quantize", model, tmp_path / "q")
    for name in ("adapter_model.safetensors", "model.safetensors"):
        np.testing.assert_equal(
            [fb.load(tmp_path / "q" / name)[key] for key in adapter], [*adapter.values()]
        )
    (model / "model.safetensors").unlink()
    run("quantize", model, tmp_path / "out", fails="is a LoRA adapter")
    run("dequantize", tmp_path / "q", model, "--force", fails="replaces only a model")


def test_a_diffusers_model_keeps_its_file_names(run, model, tmp_path, monkeypatch):
    name = "diffusion_pytorch_model.safetensors"
    (model / "model.safetensors").rename(model / name)
    run("quantize", model, tmp_path / "q")
    assert name in names(tmp_path / "q")
    monkeypatch.setattr(destination, "SHARD_BYTES", 12_000)
    run("quantize", model, tmp_path / "q", "--force")
    run("dequantize", tmp_path / "q", tmp_path / "back")
    assert f"{name}.index.json" in names(tmp_path / "back")
    assert fb.load(tmp_path / "back").keys() == fb.load(model).keys()


def command(*arguments, prelude=""):
    code = f"import os, sys\n{prelude}\nfrom fewbits._cli import main\nsys.exit(main(sys.argv[1:]))"
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True
    )


@posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_kill_leaves_no_destination(run, model, tmp_path, name):
    number = int(getattr(signal, name))
    prelude = (
        "from fewbits._convert.destination import Writer\n"
        f"Writer.finish = lambda self: (self._flush(), os.kill(os.getpid(), {number}))"
    )
    assert command("quantize", model, tmp_path / "q", prelude=prelude).returncode
    assert len(names(tmp_path)) == 1 + (name == "SIGKILL")
    assert "q" not in names(tmp_path)
    run("quantize", model, tmp_path / "q")
    assert names(tmp_path) == ["q", "source"]


@posix
def test_a_failed_write_keeps_the_old_model(run, model, tmp_path):
    run("quantize", model, tmp_path / "q")
    before = (tmp_path / "q" / "model.safetensors").read_bytes()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"
    result = command("quantize", model, tmp_path / "q", "--nested", "--force", prelude=limit)
    assert result.returncode == 1
    assert "could not write" in result.stderr
    assert (tmp_path / "q" / "model.safetensors").read_bytes() == before
    assert names(tmp_path) == ["q", "source"]


@posix
def test_two_conversions_share_a_folder(run, model, tmp_path):
    with destination.writing(str(tmp_path / "a"), source.Source(str(model)), None, False) as writer:
        run("quantize", model, tmp_path / "b")
        writer.add("x", np.ones(3))
    assert names(tmp_path) == ["a", "b", "source"]


def test_needs_no_framework(model, tmp_path):
    absent = "sys.modules.update(torch=None, transformers=None, huggingface_hub=None)"
    assert command("quantize", model, tmp_path / "q", prelude=absent).returncode == 0
    text = model / "config.json"
    result = command("quantize", model, tmp_path / "c", "--calibrate", text, prelude=absent)
    assert "pip install 'fewbits[hf]'" in result.stderr


def test_memory_follows_the_shard_not_the_model(run, tmp_path, monkeypatch):
    import tracemalloc

    w = gaussian((256, 512))
    fb.save(tmp_path / "a.safetensors", {f"{i}.weight": w for i in range(100)})
    monkeypatch.setattr(destination, "SHARD_BYTES", w.nbytes)
    fb.quantize(w)
    tracemalloc.start()
    try:
        run("quantize", tmp_path / "a.safetensors", tmp_path / "q")
        run("dequantize", tmp_path / "q", tmp_path / "back")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * w.nbytes


def test_inspect(run, model, tmp_path):
    run("quantize", model, tmp_path / "q", "--nested")
    assert "96 x 64   nf4/64 nested of bfloat16" in run("inspect", tmp_path / "q")
    file = tmp_path / "q" / "model.safetensors"
    tensors = dict(Checkpoint(str(file)))
    tensors[f"{LINEAR[0]}.absmax"] = tensors[f"{LINEAR[0]}.absmax"][:-1]
    tensors[f"{LINEAR[1]}.nested_absmax"][0] = np.inf
    fb.save(file, tensors)
    (tmp_path / "q" / "config.json").write_text("{}")
    assert main(["inspect", str(file), "--json"]) == 1
    assert "problems: 3" in run("inspect", file, fails="(95,) but must have (96,)")
    file.write_bytes(file.read_bytes()[:-9])
    run("inspect", file, fails="not a whole safetensors file")


def test_exemptions_hit_only_their_layers(need):
    converts = need("transformers.quantizers.quantizers_utils").should_convert_module
    quantized = ["decoder.layers.11.q_proj", "decoder.layers.1.gate_proj", "decoder.layers.1.fc.0"]
    kept = ["decoder.layers.1.q_proj", "decoder.layers.1.gate", "proj", "decoder.layers.1.fc.2"]
    entries = saved.exemptions(kept, quantized)
    for prefix in ("", "model."):
        assert all(converts(prefix + name, entries) for name in quantized)
        assert not any(converts(prefix + name, entries) for name in [*kept, "lm_head"])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", "--method search --nested --skip layers.1.mlp"),
        ("llama", "--format int8"),
        ("gpt2", ""),
        ("gpt2", "--format int8"),
        ("bert", "--format fp4"),
        ("t5", ""),
        ("qwen3_moe", ""),
        ("qwen2_moe", "--skip layers.0.self_attn.q_proj"),
        ("gpt2", "--skip h.1.mlp.c_proj"),
    ],
)
def test_bitsandbytes_loads_it(run, transformers, bnb, need, tmp_path, kind, flags):
    need("accelerate")
    expected = logits(small_models.save(kind, tmp_path / "source", max_shard_size="200kB"))
    run("quantize", tmp_path / "source", tmp_path / "q", *flags.split())
    model, report = model_class(kind).from_pretrained(
        tmp_path / "q", device_map="cpu", dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    layers = [m for m in model.modules() if isinstance(m, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt))]
    assert (
        len(layers)
        == len(fb._containers.keys.quantized_names(Checkpoint(str(tmp_path / "q"))))
        >= 7
    )
    assert 0 < distance(logits(model), expected) < 0.2
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "q") is not None
