"""Who loads a checkpoint, with which of the caller's options, and what a failure says."""

import json
import shutil
import threading

import fewbits as fb
import published_models as pm
import pytest
import tiny_architectures as tiny
from children import run
from fewbits._cli import main
from fewbits._containers import keys


@pytest.fixture
def publish(hf, tmp_path):
    """Returns the folder of a Llama in one of the cases, and the logits of its values."""

    def publish(case, **changes):
        (settings, _, write), model, tensors = pm.CASES[case], tiny.make("llama"), {}
        pack = tiny.packing(write)
        for key, value in model.state_dict().items():
            tensors |= pack(key[:-7], value) if key.endswith("_proj.weight") else {key: value}
        return tiny.save(tmp_path / case, model, tensors, settings | changes), tiny.logits(model)

    return publish


@pytest.fixture
def installed(hf, transformers, monkeypatch):
    monkeypatch.setattr(hf._takeover, "_installed", threading.Event())
    hf.install()
    return transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("ct-mxfp4", "Mxfp4Config", {"dequantize": True}),
        ("fp8-block", "FineGrainedFP8Config", {"dequantize": True}),
        ("ct-4", "CompressedTensorsConfig", {"dequantize": True}),
        ("ct-4", "CompressedTensorsConfig", {"run_compressed": False}),
        ("ct-4", None, {"run_compressed": False}),
    ],
)
def test_dequantizing_is_honoured(case, kind, options, hf, transformers, need, publish):
    if kind == "CompressedTensorsConfig":
        need("compressed_tensors")
    folder, expected = publish(case)
    asked = getattr(transformers, kind)(**options) if kind else options
    model = hf.from_pretrained(folder, quantization_config=asked)
    assert not keys.quantized_names(model.state_dict())
    assert tiny.logits(model).equal(expected)


@pytest.mark.parametrize("kind", [None, "AutoModelForCausalLM"])
def test_an_adapters_folder(kind, hf, peft, transformers, publish, error, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    folder, plain = publish("awq")
    tuned = peft.get_peft_model(hf.from_pretrained(folder), config)
    tuned.save_pretrained(tmp_path / "adapter")
    found = tiny.logits(
        hf.from_pretrained(tmp_path / "adapter", kind and getattr(transformers, kind))
    )
    assert error(found, tiny.logits(tuned)) < 1e-4 < 1e-2 < error(found, plain)


def test_install_leaves_to_transformers_what_only_it_loads(hf, need, installed, publish, error):
    need("compressed_tensors")
    note = {"a_note_of_some_tool": "made on a Tuesday", "ignore": ["lm_head"]}
    with pytest.raises(fb.FormatError, match=r"cannot read it either.*random"):
        installed(publish("ct-4", **note)[0])
    folder, expected = publish("ct-4", quantization_status="compressed", **note)
    with pytest.warns(UserWarning, match="a_note_of_some_tool.*transformers' own reader"):
        assert error(tiny.logits(installed(folder)), expected) < 1e-2
    with pytest.raises(fb.FormatError, match="a_note_of_some_tool"):
        hf.from_pretrained(folder)


def test_install_leaves_nothing_to_a_reader_that_would_ignore_the_scales(installed, publish):
    with pytest.raises(fb.FormatError, match="rotation"):
        installed(publish("modelopt-fp8", rotation="hadamard")[0])


def test_floats_beside_a_file_that_a_quantizer_left(installed, tmp_path):
    (model := tiny.make("llama")).save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert tiny.logits(installed(tmp_path)).equal(tiny.logits(model))


def test_weights_that_were_not_fetched_are_not_called_pickles(hf, publish, tmp_path):
    repository, commit = tmp_path / "models--some--model", "1" * 40
    for name in ("refs", f"snapshots/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    shutil.copy(publish("awq")[0] / "config.json", repository / "snapshots" / commit)
    with pytest.raises(OSError, match="couldn't connect"):
        hf.from_pretrained("some/model", cache_dir=tmp_path, local_files_only=True)


PROGRAM = """
import sys, torch, transformers
for name in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    torch.save(model(torch.arange(5, 17)[None]).logits.detach(), f"{name}.pt")
"""


def test_floats_stay_floats_and_own_checkpoints_load_under_run(hf, torch, error, tmp_path):
    """transformers renames Gemma 3's layers, so the list of skipped ones misses them."""
    expected = {}
    for format, settings in (("nf4", {"load_in_4bit": True}), ("int8", {"load_in_8bit": True})):
        model, pack, tensors = tiny.make("gemma3"), tiny.packing(tiny.as_bitsandbytes(format)), {}
        for key, value in model.state_dict().items():
            key = key.removeprefix("model.").replace("language_model.", "language_model.model.")
            is_packed = key.startswith("language_model.model.layers.0.mlp")
            tensors |= pack(key[:-7], value) if is_packed else {key: value}
        skipped = ["lm_head", "vision_tower", "language_model.model.layers.1"]
        settings |= {"quant_method": "bitsandbytes", "llm_int8_skip_modules": skipped}
        loaded = hf.from_pretrained(tiny.save(tmp_path / format, model, tensors, settings))
        assert len(keys.quantized_names(loaded.state_dict())) == 3
        expected[format] = tiny.logits(loaded)
        assert error(expected[format], tiny.logits(model)) < (1e-4 if format == "nf4" else 0.02)
    tiny.make("llama").save_pretrained(tmp_path / "floats")
    assert main(["quantize", str(tmp_path / "floats"), str(tmp_path / "own"), "--embeddings"]) == 0
    expected["own"] = tiny.logits(hf.from_pretrained(tmp_path / "own"))
    (tmp_path / "program.py").write_text(PROGRAM)
    done = run("-m", "fewbits", "run", "program.py", *expected, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    for name, logits in expected.items():
        assert error(torch.load(tmp_path / f"{name}.pt"), logits) < 1e-4, name
