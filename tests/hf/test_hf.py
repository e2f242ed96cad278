"""fewbits.hf, the quantizer for transformers."""

import copy
import json

import fewbits as fb
import generation
import pytest
import small_models
from fewbits._cli import main
from small_models import KINDS, TEXT, distance, logits, model_class


@pytest.fixture(scope="module")
def saved(hf, tmp_path_factory):
    """saved(kind) is a model's folder and its logits."""
    made = {}

    def get(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp(kind)
            made[kind] = folder, logits(small_models.save(kind, folder))
        return made[kind]

    return get


@pytest.fixture
def load(hf, saved):
    def load(kind, *arguments, device="cpu", dtype="auto", **options):
        config = hf.FewbitsConfig(*arguments, **options)
        return model_class(kind).from_pretrained(
            saved(kind)[0], quantization_config=config, device_map=device, dtype=dtype
        )

    return load


def quantized(model):
    return fb._containers.keys.quantized_names(model.state_dict())


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"method": "search", "nested": len(kind) % 2 == 1}) for kind in KINDS),
        ("llama", {"format": "fp4", "blocksize": 32}),
        ("gpt2", {"format": "int8"}),
    ],
)
def test_quantizes_saves_and_reloads(load, saved, torch, torch_device, tmp_path, kind, options):
    model = load(kind, device=torch_device, **options)
    found = logits(model)
    assert 0 < distance(found, saved(kind)[1]) < 0.2
    assert len(quantized(model)) >= 8

    model.save_pretrained(tmp_path, max_shard_size="50kB")
    again, report = model_class(kind).from_pretrained(
        tmp_path, device_map=torch_device, output_loading_info=True
    )
    assert not any(report.values())
    assert quantized(again) == quantized(model)
    assert torch.equal(logits(again), found)
    assert torch.equal(logits(copy.deepcopy(again)), found)
    assert main(["inspect", str(tmp_path)]) == 0


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss", "gpt2"])
def test_agrees_with_its_decoded_weights(load, torch, torch_device, tmp_path, kind):
    model = load(kind, device=torch_device)
    model.save_pretrained(tmp_path / "q")
    assert main(["dequantize", str(tmp_path / "q"), str(tmp_path / "d")]) == 0
    dense = model_class(kind).from_pretrained(tmp_path / "d", device_map=torch_device)

    def gradient(model):
        x = model.get_input_embeddings()(small_models.token_ids(torch_device)).detach()
        model(inputs_embeds=x.requires_grad_()).logits.square().sum().backward()
        return x.grad

    assert distance(logits(model), logits(dense)) < 1e-3
    assert distance(gradient(model), gradient(dense)) < 1e-3
    assert not quantized(model.dequantize())
    assert distance(logits(model), logits(dense)) < 1e-5


def test_experts_shrink_and_are_never_decoded(load, saved, torch, torch_device, monkeypatch):
    dense = model_class("qwen3_moe").from_pretrained(saved("qwen3_moe")[0], dtype=torch.bfloat16)
    model = load("qwen3_moe", device=torch_device, dtype=torch.bfloat16)
    assert stored_bytes(model) < 0.35 * stored_bytes(dense)
    assert "model.layers.1.mlp.gate.weight" not in quantized(model)
    monkeypatch.delattr(fb.torch._functions, "dequantize")
    prompt = small_models.token_ids(torch_device)[:1]
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 27)


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama"])
def test_trains_lora(load, peft, torch, torch_device, tmp_path, kind):
    base = load(kind, device=torch_device)
    base.save_pretrained(tmp_path / "base")
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    ids, losses = small_models.token_ids(torch_device), []
    for _ in range(4):
        loss = model.train()(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.01

    trained = logits(model.eval())
    model.save_pretrained(tmp_path / "lora")
    base = model_class(kind).from_pretrained(tmp_path / "base", device_map=torch_device)
    again = peft.PeftModel.from_pretrained(base, tmp_path / "lora")
    assert torch.equal(logits(again), trained)
    fb.torch.merge_lora(again).save_pretrained(tmp_path / "merged")
    merged = model_class(kind).from_pretrained(tmp_path / "merged")
    assert not quantized(merged)
    assert distance(logits(merged), trained) < 1e-3


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_calibration_lowers_the_error(load, saved, torch_device, tmp_path, kind):
    ids = [list(TEXT[:500].encode()), list(TEXT[2000:2500].encode())]
    model = load(kind, device=torch_device, calibration=TEXT[:999] if kind == "llama" else ids)
    searched = load(kind, device=torch_device, method="search")
    assert quantized(model) == quantized(searched)
    assert distance(logits(model), saved(kind)[1]) < 0.9 * distance(
        logits(searched), saved(kind)[1]
    )
    model.save_pretrained(tmp_path)
    assert TEXT[:20] not in (tmp_path / "config.json").read_text()
    assert distance(logits(model_class(kind).from_pretrained(tmp_path)), logits(model)) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
        {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]},
    ],
)
def test_loads_what_bitsandbytes_saved(hf, bnb, transformers, saved, tmp_path, options):
    config = transformers.BitsAndBytesConfig(**options)
    theirs = model_class("llama").from_pretrained(
        saved("llama")[0], quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path)
    model = hf.from_pretrained(tmp_path, use_cache=False)
    assert type(model.model.layers[0].mlp.up_proj).__module__ == "fewbits.torch"
    assert not model.config.use_cache
    assert quantized(model) == quantized(theirs)
    assert distance(logits(model), logits(theirs)) < 0.02


@pytest.mark.parametrize("kind", ["bert", "t5", "qwen3_moe"])
def test_loads_what_the_command_wrote(hf, saved, torch, tmp_path, kind):
    assert main(["quantize", str(saved(kind)[0]), str(tmp_path)]) == 0
    model = hf.from_pretrained(tmp_path, model_class(kind), dtype=torch.bfloat16)
    assert 0 < distance(logits(model), saved(kind)[1]) < 0.2


def test_skip_and_another_head(load, transformers, tmp_path):
    model = load("llama", skip=["layers.0.mlp", "?_proj"])
    expected = [f"layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
    assert quantized(model.model) == expected
    model.save_pretrained(tmp_path)
    for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        assert quantized(kind.from_pretrained(tmp_path).base_model) == expected
    with pytest.raises(ValueError, match=r"'layers\.7', which matches no layer"):
        load("llama", skip="layers.7")


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_parameters_and_bytes_are_counted(load, saved, kind):
    model, floats = load(kind, embeddings=True), model_class(kind).from_pretrained(saved(kind)[0])
    assert model.num_parameters() == floats.num_parameters()
    assert 0.14 < model.get_memory_footprint() / floats.get_memory_footprint() < 0.16


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gpt2", "h.0.attn.c_proj.weight"), ("gpt_oss", "layers.0.mlp.experts.down_proj")],
)
def test_a_weight_that_was_given_floats_is_saved_as_floats(load, ft, torch, tmp_path, kind, name):
    model = load(kind, "mxfp4")
    weight = model.base_model.get_parameter(name)
    weight.data = weight + 0.05 * torch.randn(weight.shape)
    model.save_pretrained(tmp_path)
    again = model_class(kind).from_pretrained(tmp_path)
    assert quantized(again) == quantized(model)
    assert distance(logits(again), logits(model)) < 1e-5


@pytest.mark.parametrize("tied", [True, False])
def test_the_vocabulary_can_be_resized(load, torch, tmp_path, tied):
    kind = "llama" if tied else "mixtral"
    model = load(kind, embeddings=True)
    expected = logits(model)
    model.resize_token_embeddings(small_models.VOCABULARY + 2, mean_resizing=False)
    found = logits(model)
    assert distance(found[..., :-2], expected) < 1e-3
    model.save_pretrained(tmp_path)
    assert distance(logits(model_class(kind).from_pretrained(tmp_path)), found) < 1e-5


@pytest.mark.parametrize("choice", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_transformers_own_experts_get_values(load, kind, choice):
    model = load(kind, "mxfp4")
    expected = logits(model)
    model.set_experts_implementation(choice)
    assert distance(logits(model), expected) < 1e-3


def test_int8_says_that_experts_stay_floats(load):
    with pytest.warns(UserWarning, match="experts stay floats"):
        assert len(quantized(load("qwen3_moe", "int8"))) == 8


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("1.self_attn.q_proj.weight.", "q_proj.weight': its scales are missing"),
        ("1.self_attn.q_proj.weight", "q_proj.weight' is missing"),
        ("1.mlp.experts.down_proj.absmax", "experts.down_proj'.*absmax"),
    ],
)
def test_a_damaged_checkpoint_is_refused(load, need, tmp_path, dropped, message):
    load("qwen3_moe").save_pretrained(tmp_path)
    files, path = need("safetensors.torch"), tmp_path / "model.safetensors"
    kept = {
        key: value.clone() for key, value in files.load_file(path).items() if dropped not in key
    }
    files.save_file(kept, path, {"format": "pt"})
    with pytest.raises(fb.FormatError, match=message):
        model_class("qwen3_moe").from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"format": "q4_k"}, ValueError),
        ({"layers": {"mlp": "int7"}}, ValueError),
        ({"layers": {"mlp": {"bits": 8}}}, ValueError),
        ({"layers": {"mlp": {"format": "int8", "nested": True}}}, ValueError),
        ({"layers": ["mlp"]}, TypeError),
        ({"format": "int8", "calibration": "text"}, ValueError),
        ({"blocksize": 48}, ValueError),
        ({"format": "int8", "nested": True}, ValueError),
        ({"calibration": "text", "method": "absmax"}, ValueError),
        ({"calibration": ""}, ValueError),
        ({"calibration": [1, 2, 3]}, TypeError),
        ({"skip": [1]}, TypeError),
    ],
)
def test_bad_options(hf, options, error):
    with pytest.raises(error, match="FewbitsConfig"):
        hf.FewbitsConfig(**options)


def test_the_saved_config(hf, load, tmp_path):
    load("gpt2", nested=True, skip="h.1.mlp.c_fc").save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    layers = ["*.attn.c_attn", "*.attn.c_proj", "0.mlp.c_fc", "*.mlp.c_proj"]
    assert settings == {
        **{"quant_method": "fewbits", "version": 1, "format": "nf4", "blocksize": None},
        **{"nested": True, "method": "absmax", "threshold": 6.0, "skip": ["h.1.mlp.c_fc"]},
        "weights": [f"h.{layer}.weight" for layer in layers],
    }
    with pytest.raises(fb.FormatError, match="upgrade fewbits"):
        hf.FewbitsConfig.from_dict(settings | {"version": 2})


def test_a_mixture_of_experts_exports_and_compiles_whole(load, torch, torch_device):
    model, ids = load("mixtral", device=torch_device), small_models.token_ids(torch_device)
    with torch.no_grad():
        expected = model(ids, use_cache=False).logits
        program = torch.export.export(model, (ids,), {"use_cache": False})
        assert not any("decode" in str(node.target) for node in program.graph.nodes)
        assert torch.equal(program.module()(ids, use_cache=False).logits, expected)
    block = model.model.layers[0].mlp
    x = torch.randn(1, 5, 64, device=torch_device, requires_grad=True)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, block)))


@pytest.mark.parametrize("format", ["dynamic8", "q8_0"])
def test_quantize_model_saves_any_format(hf, ft, torch, transformers, format, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = ft.quantize_model(load(generation.folder_of("llama").name), format)
    model.save_pretrained(tmp_path)
    ids = generation.prompt("cpu")
    assert torch.equal(load(tmp_path)(**ids).logits, model(**ids).logits)
