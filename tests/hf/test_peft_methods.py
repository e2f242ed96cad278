"""Every method of the installed PEFT gives on a quantized model what it gives on its floats."""

import copy
import dataclasses

import fewbits as fb
import pytest
from format_cases import random_weight

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = 32
# Each config takes those of these that it has.
OPTIONS = {
    **{"r": 4, "num_virtual_tokens": 2, "encoder_hidden_size": 8, "total_step": 4},
    **{"adapter_len": 2, "adapter_layers": 1, "n_frequency": 20, "block_size": 8, "group_size": 8},
    **{"vector_length": 8, "num_vectors": 4, "theta_d_length": 16, "token_indices": [1, 3]},
    **{"num_subspaces": 2, "progressbar": False, "task_type": "CAUSAL_LM"},
}
OVERRIDES = {
    "OFT": {"r": 0, "oft_block_size": 8},
    "IA3": {"feedforward_modules": []},
    "ADAPTION_PROMPT": {"target_modules": "self_attn"},
    "SHADOW": {"target_modules": None},
    "CPT": {"cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
}
VARIANTS_OF_LORA = [
    {"use_dora": True},
    {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "mlp"]},
    {"target_modules": ["v_proj"], "trainable_token_indices": [1, 3]},
]
TARGETS = (["q_proj", "down_proj"], ["lm_head"], ["embed_tokens"])
REFUSED = {
    "GLORA": "subclasses are not supported",
    "LN_TUNING": "a quantized weight cannot be trained",
    "PACA": "a quantized weight, or a view of one, cannot be edited in place",
}


@pytest.fixture(scope="module")
def models(torch, ft, transformers):
    """Each kind of weight in every layer, head and embedding, with its decoded twin."""
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), SIZE)
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2, use_cache=False, **sizes
    )

    def native(quantize):
        return (
            lambda values: ft.QuantizedLinear(quantize(values)),
            lambda values: ft.QuantizedEmbedding(quantize(values)),
        )

    def loaded(layer, values):
        layer.load_state_dict({"weight": values})
        return layer.to("cpu")

    kinds = {
        "4-bit": native(lambda values: fb.quantize(values, "nf4")),
        "8-bit": native(lambda values: fb.quantize(values, "int8", blocksize=16)),
        "GGUF": native(
            lambda values: random_weight("q4_1", values.shape, seed=int(values[0].argmax()))
        ),
        # With this threshold every input is an outlier, and so is not rounded.
        "bitsandbytes": (
            lambda values: loaded(ft.Linear8bitLt(SIZE, SIZE, False, False, 1e-9), values),
            lambda values: loaded(ft.Embedding8bit(SIZE, SIZE), values),
        ),
    }
    found = {}
    for name, (linear, embedding) in kinds.items():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(copy.deepcopy(config)).eval()
        for path, module in list(model.named_modules()):
            if isinstance(module, (torch.nn.Linear, torch.nn.Embedding)):
                make = linear if isinstance(module, torch.nn.Linear) else embedding
                model.set_submodule(path, make(module.weight.data))
        found[name] = model, ft.dequantize_model(copy.deepcopy(model))
    return found


def configs(peft, method, experts):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    fields = {field.name for field in dataclasses.fields(kind)}
    options = {name: value for name, value in OPTIONS.items() if name in fields}
    if method == "XLORA":
        yield lambda: kind(hidden_size=SIZE, xlora_size=8, adapters=experts, **options)
        return
    own = OVERRIDES.get(method, {})
    choices = [{"target_modules": each} for each in TARGETS]
    if "target_modules" not in fields or "target_modules" in own:
        choices = [{}]
    if method == "LORA":
        choices += [each | VARIANTS_OF_LORA[0] for each in choices] + VARIANTS_OF_LORA[1:]
    for choice in choices:
        yield lambda choice=choice: kind(**copy.deepcopy(options | own | choice))


def outcomes(torch, peft, base, config, folder):
    """What each step gives, until one raises an error."""
    ids, extra = torch.arange(1, 9)[None], {}
    if hasattr(config, "n_tasks") or hasattr(config, "num_tasks"):
        extra["task_ids"] = torch.zeros(1, dtype=torch.long)

    def logits(model):
        with torch.no_grad():
            return model(input_ids=ids, **extra).logits

    torch.manual_seed(1)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for parameter in trained.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    yield "logits", logits(model)
    model(input_ids=ids, **extra).logits.square().sum().backward()
    gradients = [each.grad.flatten() for each in trained.values() if each.grad is not None]
    yield "gradients", torch.cat(gradients)
    model.save_pretrained(folder)
    torch.manual_seed(1)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
    yield "loaded", logits(loaded)
    model.merge_adapter()
    yield "merged", logits(model)
    yield "unloaded", logits(loaded.merge_and_unload())
    model.unmerge_adapter()
    yield "unmerged", logits(model)


def until_an_error(steps):
    found = {}
    try:
        found.update(steps)
    except Exception as error:
        return found, error
    return found, None


def pytest_generate_tests(metafunc):
    try:
        import peft
    except ImportError:
        methods = ["LORA"]  # which the fixtures skip
    else:
        methods = sorted(method.value for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING)
    metafunc.parametrize("method", methods)


def test_a_method(torch, peft, need, models, error, tmp_path, method):
    if method == "ADAMSS":
        need("sklearn")
    experts = {name: str(tmp_path / name) for name in "01"}
    for folder in experts.values() if method == "XLORA" else ():
        config = peft.LoraConfig(target_modules=TARGETS[0], init_lora_weights=False)
        peft.get_peft_model(copy.deepcopy(models["4-bit"][1]), config).save_pretrained(folder)
    compared = 0
    for config in configs(peft, method, experts):
        for name, pair in models.items():
            runs = (outcomes(torch, peft, each, config(), tmp_path / name) for each in pair)
            (found, failure), (expected, _) = map(until_an_error, runs)
            label = f"{name}, {getattr(config(), 'target_modules', None)}"
            compared += bool(expected)
            if expected and method in REFUSED:
                assert REFUSED[method] in str(failure), label
                continue
            if expected.keys() - found.keys():
                raise AssertionError(label) from failure
            for step, value in expected.items():
                # On floats, unmerging is not always exact. Here the codes come back.
                value = expected["logits"] if step == "unmerged" else value
                assert error(found[step], value) < 2e-3, f"{label}: {step}"
    assert compared, "it does not run even on floats, so it needs other options"
