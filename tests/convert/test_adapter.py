"""fewbits quantize --adapter."""

import json
import shutil

import fewbits as fb
import pytest
import small_models
from small_models import distance, logits

pytestmark = pytest.mark.filterwarnings("ignore")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


@pytest.fixture
def tune(torch, hf, peft, tmp_path):
    """Saves an adapter of a folder's model. Returns the logits without it and with it."""

    def tune(folder, size=0.05, method="Lora", **options):
        model = hf.from_pretrained(folder)
        before = logits(model)
        torch.manual_seed(1)
        model = peft.get_peft_model(model, getattr(peft, f"{method}Config")(**options)).eval()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.data += size * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / "adapter")
        return before, logits(model)

    return tune


@pytest.fixture
def floats(hf, peft, tmp_path):
    small_models.save("llama", tmp_path / "floats")
    return tmp_path / "floats"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["norm"]}),
        ("llama", ATTENTION | {"use_rslora": True, "alpha_pattern": {"v_proj": 2}}),
        ("llama", {"target_modules": ["lm_head", "o_proj"]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", ATTENTION | {"modules_to_save": ["lm_head"]}),
        ("llama", ATTENTION | {"trainable_token_indices": list(range(97, 123))}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "lora_bias": True}),
        ("gpt2", {"target_modules": ["c_fc"], "bias": "all"}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"], "size": 0.3}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("llama", ATTENTION | {"method": "AdaLora", "total_step": 2, "size": 0.5}),
        ("llama", ATTENTION | {"method": "IA3", "feedforward_modules": [], "size": 0.5}),
        *(("llama", ATTENTION | {"method": name, "size": 0.2}) for name in ("LoHa", "LoKr", "HRA")),
        ("llama", ATTENTION | {"method": "OFT"}),
        ("llama", ATTENTION | {"method": "Vera", "size": 0.5}),
    ],
)
def test_it_merges_as_peft_does(hf, run, tune, tmp_path, kind, options):
    small_models.save(kind, tmp_path / "floats")
    before, tuned = tune(tmp_path / "floats", **options)
    # Little but one layer is rounded, so that the rest shows.
    flags = ["--format", "int8", "--blocksize", 16, "--skip", "0"]
    run("quantize", tmp_path / "floats", tmp_path / "q", "--adapter", tmp_path / "adapter", *flags)
    assert distance(logits(hf.from_pretrained(tmp_path / "q")) - before, tuned - before) < 0.1


def test_floats_keep_a_light_adapter_in_4_bits(torch, hf, run, tune, floats, tmp_path):
    tune(floats, 0.002, target_modules="all-linear")
    out = run("quantize", floats, tmp_path / "q", "--adapter", tmp_path / "adapter")
    assert "The rounded weights keep" in out
    assert "bitsandbytes checkpoint" in out
    run("quantize", floats, tmp_path / "plain")
    with_it, without, factors = (
        fb.load(tmp_path / name) for name in ("q", "plain", "adapter/adapter_model.safetensors")
    )
    kept = whole = 0
    for key in (key for key in factors if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        change = factors[key.replace("lora_A", "lora_B")] @ factors[key]
        kept += ((fb.dequantize(with_it[name]) - fb.dequantize(without[name])) * change).sum()
        whole += (change**2).sum()
    assert kept / whole == pytest.approx(1, abs=0.15)


def test_trellis_codes_keep_it_unless_they_are_found_again(hf, run, tune, floats, tmp_path):
    flags = "--format", "trellis", "--bits", 6
    run("quantize", floats, tmp_path / "plain", *flags)
    before, tuned = tune(floats, 0.05, **ATTENTION)
    flags = *flags, "--adapter", tmp_path / "adapter"
    assert "keep the adapter" in run("quantize", floats, tmp_path / "q", *flags)
    assert distance(logits(hf.from_pretrained(tmp_path / "q")) - before, tuned - before) < 0.5
    tune(floats, 1e-5, **ATTENTION)
    run("quantize", tmp_path / "plain", tmp_path / "again", *flags, fails="too light")


@pytest.mark.parametrize("options", [ATTENTION, {"target_modules": "all-linear"}])
def test_a_quantized_source_gets_more_bits(hf, run, tune, floats, tmp_path, options):
    run("quantize", floats, tmp_path / "nf4")
    before, tuned = tune(tmp_path / "nf4", 0.002, **options)
    arguments = "quantize", tmp_path / "nf4", tmp_path / "q", "--adapter", tmp_path / "adapter"
    run(*arguments, "--format", "nf4", fails="leave --format and --size out")
    assert not (tmp_path / "q").exists()
    assert f"so {4 if options is ATTENTION else 14} weights are int8" in run(*arguments)
    assert distance(logits(hf.from_pretrained(tmp_path / "q")) - before, tuned - before) < 0.4

    tune(tmp_path / "nf4", 0.0002, **options)
    run(*arguments, "--force", fails="even int8")
    tune(tmp_path / "nf4", 0.1, **options)
    assert "bitsandbytes checkpoint" in run(*arguments, "--force")


def test_a_gguf_file_from_a_gguf_file(hf, run, tune, floats, tmp_path):
    (floats / "tokenizer.json").unlink()
    (floats / "tokenizer_config.json").unlink()
    run("quantize", floats, tmp_path / "base.gguf", "--format", "q4_0")
    before, tuned = tune(tmp_path / "base.gguf", 0.004, target_modules="all-linear")
    target = tmp_path / "tuned.gguf"
    assert "are q8_0" in run(
        "quantize", tmp_path / "base.gguf", target, "--adapter", tmp_path / "adapter"
    )
    assert distance(logits(hf.from_pretrained(target)) - before, tuned - before) < 0.4


def test_with_calibration_and_experts(hf, run, tune, tmp_path):
    small_models.save("mixtral", tmp_path / "floats")
    before, tuned = tune(tmp_path / "floats", 0.2, target_modules="all-linear")
    (tmp_path / "text").write_text(small_models.TEXT[:300])
    flags = "--experts", "--calibrate", tmp_path / "text", "--adapter", tmp_path / "adapter"
    run("quantize", tmp_path / "floats", tmp_path / "q", *flags)
    assert distance(logits(hf.from_pretrained(tmp_path / "q")) - before, tuned - before) < 0.3


def test_an_adapter_beside_the_model_is_not_applied_twice(run, tune, floats, tmp_path):
    tune(floats, **ATTENTION)
    shutil.copytree(tmp_path / "adapter", floats, dirs_exist_ok=True)
    run("quantize", floats, tmp_path / "q", "--adapter", floats)
    assert not list((tmp_path / "q").glob("adapter*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "PREFIX_TUNING"}, "it is PREFIX_TUNING"),
        ({"new_idea": True}, "new_idea=True"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"r": 3}, "size mismatch"),
        ({"target_modules": ["q_proj"]}, "no place for"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "it lacks"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(run, tune, floats, tmp_path, settings, message):
    tune(floats, **ATTENTION)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    run("quantize", floats, tmp_path / "q", "--adapter", path.parent, fails=message)
    assert not (tmp_path / "q").exists()


def test_bad_folders(run, tune, floats, tmp_path):
    tune(floats, **ATTENTION)
    adapter = tmp_path / "adapter"
    run("quantize", floats, tmp_path / "q", "--adapter", floats, fails="no adapter_config.json")
    run("quantize", floats, adapter, "--adapter", adapter, "--force", fails="adapter")
    assert (adapter / "adapter_model.safetensors").exists()
