"""Adapters in a recorded step, and changes to them between steps."""

import generation
import pytest
from generation import RECORD, assert_ran, assert_same, compare, prompt, run


def _adapted(peft, torch, model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 16, "use_rslora": True, "lora_dropout": 0.5, "rank_pattern": {"v_proj": 3}},
        {"target_modules": ["q_proj", "v_proj", "lm_head"]},
        {"target_modules": ["k_proj", "up_proj"], "lora_bias": True},
        {"target_modules": ["o_proj"], "use_dora": True, "modules_to_save": ["norm"]},
    ],
    ids=["all", "ranks", "some", "bias", "dora"],
)
def test_adapters(hf, peft, torch, warm, torch_device, options):
    before = run(warm[1], prompt(torch_device))
    fast, plain = (_adapted(peft, torch, model, **options) for model in warm)
    found, _ = compare(fast, plain, prompt(torch_device))
    assert not torch.equal(found.sequences, before.sequences)
    with fast.disable_adapter():
        assert_same(run(fast, prompt(torch_device)), before)
        assert_ran(fast, RECORD)


@pytest.mark.parametrize("name", ["qwen3-moe", "glm-flash"])
def test_adapters_on_routers_and_latents(hf, peft, torch, torch_device, name):
    """The plain model's routers go through PEFT's own parametrization."""
    models = generation.pair(name, torch_device)
    targets = {"target_parameters": ["mlp.gate.weight"], "lora_alpha": 6}
    fast, plain = (_adapted(peft, torch, model, **targets) for model in models)
    assert sum(vars(each).pop("_fewbits_beside_codes", 0) for each in plain.modules())
    inputs = prompt(torch_device, padding=2)
    compare(fast, plain, inputs)
    assert "on a cache of fixed size" not in hf.explain(fast)
    for model in (fast, plain):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    for (key, ours), theirs in zip(fast.named_parameters(), plain.parameters(), strict=True):
        if ours.requires_grad:
            assert (ours.grad - theirs.grad).norm() < 2e-3 * theirs.grad.norm(), key


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_switching_and_training_adapters(hf, peft, torch, torch_device, name):
    models = [_adapted(peft, torch, model) for model in generation.pair(name, torch_device)]
    inputs, seen = prompt(torch_device), []

    def add(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules=["o_proj", "k_proj"], init_lora_weights=False)
        model.add_adapter("other", config)
        model.set_adapter("other")
        model.eval()

    def train(model):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0).step()

    def both(model):
        model.base_model.set_adapter(["default", "other"])

    def weaken(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scale_layer(0.3)

    for change in (hf.explain, add, train, both, weaken):
        for model in models:
            change(model)
        found, _ = compare(*models, inputs, generation.MODELS[name][2], steps=5)
        assert not any(torch.allclose(found.logits[-1], other, atol=0.01) for other in seen)
        seen.append(found.logits[-1])


def test_switching_an_adapter_off_records_nothing_again(
    peft, torch, warm, observations, torch_device
):
    model = _adapted(peft, torch, warm[0])
    for _ in range(3):
        run(model, prompt(torch_device), 3)
        with model.disable_adapter():
            run(model, prompt(torch_device), 3)
    assert observations == [2, 2]


def test_a_callback_turns_an_adapter_off(peft, torch, warm, torch_device):
    results = []
    for model in (_adapted(peft, torch, each) for each in warm):

        def switch(ids, scores, model=model):
            if ids.shape[1] == 11:
                model.base_model.disable_adapter_layers()
            return scores

        results.append(run(model, prompt(torch_device), logits_processor=[switch]))
    assert_ran(warm[0], RECORD)
    assert_same(*results)
