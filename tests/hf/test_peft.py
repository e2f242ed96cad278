"""PEFT and TRL on weights of any format, beside the same model decoded. No bitsandbytes is used."""

import copy

import fewbits as fb
import pytest
import small_models
from children import run
from small_models import distance, logits, model_class, token_ids

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(transformers, need, tmp_path_factory):
    need("fewbits.hf")
    made = {}

    def get(kind):
        if kind not in made:
            made[kind] = tmp_path_factory.mktemp(kind)
            small_models.save(kind, made[kind])
        return made[kind]

    return get


@pytest.fixture
def load(folder, ft, peft, torch_device, monkeypatch):
    """load(format, kind) gives a quantized model, and the floats that it decodes to."""
    from fewbits.hf import FewbitsConfig
    from fewbits.torch import _parts, _weights
    from format_cases import random_weight

    def load(format, kind="llama"):
        config = FewbitsConfig() if kind in ("qwen3_moe", "gpt_oss") else None
        model = model_class(kind).from_pretrained(folder(kind), quantization_config=config)
        if config is None:
            ft.quantize_model(model, "int4" if format == "q4_1" else format)
        for seed, module in enumerate(list(model.modules())):
            for name in ("weight", "gate_up_proj", "down_proj"):
                q = _weights.weight_of(module, name)
                if q is not None and (format == "q4_1" or (q.ndim == 3 and format != "nf4")):
                    new, weight = random_weight(format, q.shape, seed=seed), getattr(module, name)
                    weight.data = weight._holding(_parts.from_tensor(new))
        floats = ft.dequantize_model(copy.deepcopy(model))
        return model.to(torch_device), floats.to(torch_device)

    monkeypatch.setattr("peft.utils.integrations.dequantize_bnb_weight", None)
    return load


def adapt(torch, peft, model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def gradients(model):
    ids = token_ids(model.device)
    model(ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("format", "kind", "options"),
    [
        ("nf4", "llama", {"use_dora": True}),
        ("q4_1", "llama", {"use_dora": True}),
        ("int4", "gpt2", {}),
        ("mxfp4", "qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("mxfp4", "gpt_oss", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        ("nf4", "gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_adapters_train_load_and_merge(torch, ft, peft, load, tmp_path, format, kind, options):
    model, floats = load(format, kind)
    adapt(torch, peft, floats, init_lora_weights=False, **options).save_pretrained(tmp_path / "a")
    model, floats = (
        peft.PeftModel.from_pretrained(base, tmp_path / "a", is_trainable=True)
        for base in load(format, kind)
    )
    expected = logits(floats)
    assert distance(logits(model), expected) < 1e-3
    with model.disable_adapter():
        assert distance(logits(model), expected) > 1e-2
    found, wanted = gradients(model), gradients(floats)
    assert found.keys() == wanted.keys()
    assert max(distance(found[name], wanted[name]) for name in wanted) < 5e-3

    model.save_pretrained(tmp_path / "b")
    again = peft.PeftModel.from_pretrained(load(format, kind)[1], tmp_path / "b")
    assert distance(logits(again), expected) < 1e-5
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert distance(logits(model_class(kind).from_pretrained(tmp_path / "merged")), expected) < 1e-3


def test_adapted_experts_are_not_decoded(torch, peft, load, monkeypatch):
    model = adapt(torch, peft, load("nf4", "qwen3_moe")[0])
    monkeypatch.delattr("fewbits.torch._functions.dequantize")
    assert any("experts" in name and g.any() for name, g in gradients(model).items())
    monkeypatch.undo()
    expected = logits(model)
    model.merge_adapter()
    assert distance(logits(model), expected) < 1e-3
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("format", ["nf4", "int8", "nvfp4", "q4_1"])
@pytest.mark.parametrize("how", ["pissa", "olora"])
def test_initialisations_that_read_the_weight(torch, ft, peft, load, format, how):
    model, floats = load(format)
    before, options = logits(floats), {"init_lora_weights": how, "target_modules": ["o_proj"]}
    layer = adapt(torch, peft, model, **options).model.model.layers[0].self_attn.o_proj
    twin = adapt(torch, peft, floats, **options).model.model.layers[0].self_attn.o_proj
    assert isinstance(layer.base_layer, ft.QuantizedLinear)
    deltas = (each.get_delta_weight("default").detach() for each in (layer, twin))
    assert distance(*deltas) < 1e-3
    assert distance(logits(model), before) < 0.1


def test_merging_in_16_bits_keeps_a_light_adapter(torch, peft, load):
    model, floats = load("nf4")
    model = adapt(torch, peft, model.bfloat16(), target_modules=["up_proj"])
    layer = model.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].weight.data.normal_(std=2e-5)
    change, before = layer.get_delta_weight("default"), floats.model.layers[0].mlp.up_proj.weight
    after = model.merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert after.dtype == torch.bfloat16
    kept = ((after.float() - before.bfloat16().float()) * change).sum() / change.square().sum()
    assert kept > 0.7


@pytest.mark.parametrize("kind", ["Linear8bitLt", "LinearNF4"])
def test_merging_into_raw_codes_of_a_16_bit_model(torch, ft, peft, error, kind):
    options = {"has_fp16_weights": False} if kind == "Linear8bitLt" else {}
    base = torch.nn.Sequential(torch.nn.LayerNorm(64), getattr(ft, kind)(64, 64, **options))
    model = adapt(
        torch, peft, base.to("cpu").bfloat16(), target_modules=["1"], init_lora_weights=False
    )
    x = torch.randn(4, 64).bfloat16()
    expected = model(x)
    model.merge_adapter()
    assert error(model(x), expected) < 0.03
    model.unmerge_adapter()
    assert error(model.merge_and_unload()(x), expected) < 0.03


def test_merging_in_place_can_be_undone(torch, ft, peft, load):
    model = adapt(torch, peft, load("int4")[0], init_lora_weights=False)
    expected, kinds = logits(model), [type(module) for module in model.modules()]
    model.merge_adapter()
    assert distance(logits(model), expected) < 1e-3
    model.unmerge_adapter()
    assert [type(module) for module in model.modules()] == kinds
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("kind", ["IA3", "OFT"])
def test_other_adapters_do_not_merge_into_codes(peft, load, kind):
    options = {
        "IA3": {"feedforward_modules": [], "init_ia3_weights": False},
        "OFT": {"oft_block_size": 8, "init_weights": False},
    }[kind]
    config = getattr(peft, f"{kind}Config")(target_modules=["o_proj"], **options)
    model = peft.get_peft_model(load("fp8")[0], config)
    expected = logits(model)
    model.merge_adapter()
    assert distance(logits(model), expected) < 1e-3
    model.unmerge_adapter()
    assert distance(logits(model), expected) == 0


def test_layers_that_become_floats_get_the_models_dtype(torch, peft, load):
    """A GGUF file's weights count as float32, whichever dtype the model computes in."""
    options = {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}
    model = adapt(torch, peft, load("q4_1")[0].bfloat16(), **options)
    expected, attention = logits(model), model.model.model.layers[0].self_attn
    assert attention.o_proj.original_module.weight.dtype == torch.bfloat16
    model.merge_adapter()
    assert distance(logits(model), expected) < 0.02


def test_a_quantized_layer_that_is_trained_whole(torch, peft, load):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}
    found, wanted = (gradients(adapt(torch, peft, each, **options)) for each in load("nvfp4"))
    trained = [name for name in wanted if "o_proj" in name]
    assert max(distance(found[name], wanted[name]) for name in trained) < 5e-3


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": False},
        {"init_lora_weights": False, "use_dora": True},
        {"init_lora_weights": "pissa"},
    ],
    ids=["lora", "dora", "pissa"],
)
def test_a_layer_whose_inputs_are_scaled(torch, ft, peft, load, options):
    """As in some AWQ and ModelOpt checkpoints. The adapter belongs to the whole layer."""
    from fewbits.torch._subclass import wrap

    model = load("fp8")[0]
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = wrap(weight._parts(), weight.dtype, False, 3.0 ** (torch.arange(128) % 3))
    floats = ft.dequantize_model(copy.deepcopy(model))
    model, floats = (
        adapt(torch, peft, each, target_modules=["down_proj"], **options)
        for each in (model, floats)
    )
    limit = 0.03 if options["init_lora_weights"] else 1e-3  # PiSSA quantizes its residual
    assert distance(logits(model), logits(floats)) < limit
    ours, theirs = (peft.get_peft_model_state_dict(each) for each in (model, floats))
    assert max(distance(ours[key].abs(), theirs[key].abs()) for key in theirs) < 1e-3
    expected = logits(model)
    model.merge_adapter()
    assert distance(logits(model), expected) < 1e-3
    model.unmerge_adapter()
    assert distance(logits(model), expected) < 1e-6
    assert distance(logits(model.merge_and_unload()), expected) < 1e-3


@pytest.mark.parametrize("way", ["add_adapter", "inject"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_merge_lora_however_it_was_attached(ft, peft, load, tmp_path, way, kind):
    model = load("nf4", kind)[0]
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    config.modules_to_save = ["norm"]
    if way == "inject":
        peft.inject_adapter_in_model(config, model)
    else:
        model.add_adapter(config)
    expected = logits(model)
    ft.merge_lora(model).save_pretrained(tmp_path)
    assert distance(logits(model_class(kind).from_pretrained(tmp_path)), expected) < 1e-3


@pytest.fixture
def gemma(torch, transformers, need, tmp_path):
    """Its embedding has a scale, and is tied to its head. Both are quantized."""
    hf, sizes = need("fewbits.hf"), {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    config = transformers.Gemma3TextConfig(
        vocab_size=128, num_hidden_layers=1, initializer_range=0.15, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "gemma")
    settings = hf.FewbitsConfig("int8", blocksize=32, embeddings=True)
    return lambda: hf.from_pretrained(tmp_path / "gemma", quantization_config=settings)


def test_an_embedding_keeps_its_scale(torch, peft, gemma, transformers, tmp_path):
    fresh = adapt(torch, peft, gemma(), target_modules=["q_proj"], trainable_token_indices=[101])
    assert distance(logits(fresh), logits(gemma())) < 1e-3
    options = {"target_modules": ["embed_tokens"], "init_lora_weights": False}
    model, floats = (adapt(torch, peft, m, **options) for m in (gemma(), gemma().dequantize()))
    expected = logits(floats)
    assert distance(logits(model), expected) < 1e-3
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert distance(logits(merged), expected) < 1e-3


@pytest.mark.parametrize("way", ["PeftModel", "transformers"])
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_of_an_end_moves_between_codes_and_floats(
    torch, ft, peft, gemma, tmp_path, target, way
):
    for is_from_codes in (True, False):
        origin, other = (gemma(), gemma().dequantize())[:: 1 if is_from_codes else -1]
        model = adapt(torch, peft, origin, target_modules=[target], init_lora_weights=False)
        model.save_pretrained(tmp_path / "adapter")
        saved = fb.load(tmp_path / "adapter" / "adapter_model.safetensors")
        assert not any(isinstance(each, fb.QuantizedTensor) for each in saved.values())
        if way == "PeftModel":
            other = peft.PeftModel.from_pretrained(other, tmp_path / "adapter")
        else:
            other.load_adapter(str(tmp_path / "adapter"))
        assert distance(logits(other), logits(model)) < 1e-3
        for end in (other.get_input_embeddings(), other.get_output_embeddings()):
            assert isinstance(end.weight, ft.QuantizedWeight) != is_from_codes


def test_preparing_for_training(torch, peft, load):
    model, floats = load("mxfp4")
    assert not peft.prepare_model_for_kbit_training(floats).is_gradient_checkpointing
    assert peft.prepare_model_for_kbit_training(model.bfloat16()).is_gradient_checkpointing
    assert model.model.norm.weight.dtype == torch.float32
    assert model.num_parameters() == floats.num_parameters()
    assert any(g.any() for g in gradients(adapt(torch, peft, model).train()).values())


@pytest.mark.parametrize(("name", "head"), [("SFT", "int8"), ("DPO", "int4")])
def test_trl(torch, ft, peft, need, transformers, folder, load, torch_device, tmp_path, name, head):
    """With a quantized head, as GGUF and MLX models have."""
    trl, datasets = need("trl"), need("datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder("llama"))
    tokenizer.add_special_tokens({"eos_token": "\x02", "pad_token": "\x03"})
    row = {"prompt": "one two", "chosen": " three", "rejected": " ten"}
    rows = [{"text": "one two three"} if name == "SFT" else row] * 4
    options = {"max_steps": 2, "use_cpu": torch_device == "cpu", "bf16": False, "report_to": []}
    model, losses = load("int4")[0], []
    model.lm_head = ft.QuantizedLinear(fb.quantize(model.lm_head.weight, head, blocksize=32))
    for each in (ft.dequantize_model(copy.deepcopy(model)), model):
        torch.manual_seed(0)
        trainer = getattr(trl, f"{name}Trainer")(
            each,
            args=getattr(trl, f"{name}Config")(tmp_path, learning_rate=0.01, **options),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]),
        )
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert isinstance(model.lm_head, ft.QuantizedLinear)
    assert all(p.any() for key, p in trainer.model.named_parameters() if "lora_B.default" in key)


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("", "import fewbits.torch; from peft import prepare_model_for_kbit_training"),
        ("", "from peft import prepare_model_for_kbit_training; import fewbits.torch"),
        ("-m fewbits run", "from peft import prepare_model_for_kbit_training; import bitsandbytes"),
        ("-m fewbits run --all-formats", "from peft import prepare_model_for_kbit_training"),
    ],
    ids=["before", "after", "by-peft", "by-transformers"],
)
def test_whenever_fewbits_is_imported(peft, tmp_path, command, start):
    (tmp_path / "a.py").write_text(f"{start}; assert prepare_model_for_kbit_training.__wrapped__")
    done = run(*command.split(), tmp_path / "a.py")
    assert done.returncode == 0, done.stderr
