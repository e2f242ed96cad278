"""Models that are split by layers. With one GPU, the CPU stands in for the second."""

import generation
import pytest
from generation import OWN, RECORD


@pytest.fixture
def split(torch, hf, need, torch_device):
    """Makes a model whose later layers are on another device, and a plain one like it."""
    accelerate = need("accelerate")
    other = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"

    def load(name, optimized):
        model = generation.load(name, torch_device, optimized=False)
        inner = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
        layers = [f"model.layers.{index}" for index in range(len(model.model.layers))]
        places = dict.fromkeys([*inner, *layers, "lm_head"], torch.device(other))
        first = ["model.embed_tokens", *layers[: len(layers) // 2]]
        places |= dict.fromkeys(first, torch.device(torch_device))
        accelerate.dispatch_model(
            model, places, skip_keys=model._skip_keys_device_placement, force_hooks=True
        )
        return hf.optimize(model) if optimized else model

    return lambda name: (load(name, True), load(name, False))


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt-oss", "qwen3.5-moe", "deepseek"])
def test_it_generates_from_a_record(hf, split, torch_device, name):
    fast, plain = split(name)
    for options in ({}, {"padding": 2}, {"length": 20}, {"length": 20}):
        generation.compare(fast, plain, generation.prompt(torch_device, **options))
        text = hf.explain(fast)
        assert "transformers read the prompt" not in text
    is_split = torch_device != "cpu"
    assert ("CUDA graph" in text) == is_split == ("transfer" in generation.launches_of(fast))


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_beams_drafts_and_a_loop_of_ones_own(torch, split, torch_device, name):
    fast, plain = split(name)
    inputs = generation.prompt(torch_device, batch=1)
    for options in [{"num_beams": 3}] + [{"prompt_lookup_num_tokens": 3}] * (name == "llama"):
        found, expected = (
            m.generate(**inputs, **options, max_new_tokens=12) for m in (fast, plain)
        )
        assert found.equal(expected)
        if "num_beams" in options:
            generation.assert_ran(fast, RECORD)
    results = []
    for model in (fast, plain):
        with torch.no_grad():
            outputs = model(inputs["input_ids"], use_cache=True)
            for token in inputs["input_ids"].T:
                outputs = model(token[None], past_key_values=outputs.past_key_values)
        results.append(outputs.logits)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    generation.assert_ran(fast, RECORD, "forward")


def test_it_trains_with_fused_layers(torch, hf, peft, split, torch_device, error):
    ids, gradients = generation.prompt(torch_device, length=16)["input_ids"], []
    for base in (models := split("llama")):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(base, config).train()
        for _ in range(2):
            model(ids, labels=ids, use_cache=False).loss.backward()
        trained = (p for p in model.parameters() if p.requires_grad)
        gradients.append(torch.cat([p.grad.flatten().cpu() for p in trained]))
    assert error(*gradients) < 1e-3
    assert "2 of 2 layers ran fused layers" in hf.explain(models[0])


def test_an_offloaded_model_is_not_recorded(hf, need, torch_device):
    fast, plain = generation.pair("llama", torch_device)
    need("accelerate").cpu_offload(fast.model.layers[1], torch_device)
    path = f"{OWN}: model.layers.1.self_attn.q_proj is offloaded by accelerate"
    generation.compare(fast, plain, generation.prompt(torch_device), path)
