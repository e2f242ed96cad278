"""A user's own loop of `model(ids, past_key_values=...)` runs from a record too."""

import copy

import generation
import pytest
from generation import OWN, RECORD, assert_ran, prompt


def _loop(torch, model, inputs, steps, meddle=lambda step, cache: None, **options):
    """Along tokens that do not depend on the logits. It gives each call's result."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    results = [model(**inputs, use_cache=True)]
    cache = generation.cache_of(results[0])
    for step in range(steps):
        meddle(step, cache)
        if mask is not None:
            options["attention_mask"] = mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        results.append(model(ids[:, -1:] // 2 + step % 99, past_key_values=cache, **options))
    return results


def _assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs)
        assert ours.keys() == theirs.keys()
        assert ours.logits.shape == theirs.logits.shape
        assert (ours.logits - theirs.logits).norm() < 2e-3 * theirs.logits.norm()


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5", "gemma4", "glm-flash"])
def test_each_kind_of_cache(hf, torch, torch_device, name):
    """Past the window, with and without padding. No result is overwritten by a later one."""
    models, padded = generation.pair(name, torch_device), prompt(torch_device, padding=2)
    for inputs in (padded, {"input_ids": prompt(torch_device, 1)["input_ids"]}):
        with torch.no_grad():
            _assert_close(*(_loop(torch, model, inputs, 14) for model in models))
        assert_ran(models[0], RECORD, "forward")


def test_positions_that_are_counted_on_the_host(hf, torch, torch_device):
    """As Qwen's multimodal models do, once `generate` or a picture has given them an offset."""
    models = generation.pair("llama", torch_device)

    def count(module, arguments, named):
        cache = named.get("cache", named.get("past_key_values"))
        start = 0 if cache is None else cache.get_seq_length()
        positions = torch.arange(start, start + named["input_ids"].shape[1])
        positions = (positions * torch.tensor([2])).view(1, -1).expand(2, -1)
        return arguments, named | {"position_ids": positions.to(torch_device)}

    for model in models:
        model.model.register_forward_pre_hook(count, with_kwargs=True)
    inputs = {"input_ids": prompt(torch_device)["input_ids"]}
    with torch.no_grad():
        _assert_close(*(_loop(torch, model, inputs, 14) for model in models))
    assert_ran(models[0], RECORD, "forward")


def test_past_the_room_of_the_cache(hf, torch, torch_device):
    models, inputs = generation.pair("qwen2", torch_device), prompt(torch_device, padding=2)
    with torch.inference_mode():
        found, expected = (_loop(torch, m, inputs, 270, output_hidden_states=True) for m in models)
    assert_ran(models[0], RECORD, "forward")
    _assert_close(found, expected)
    ours, theirs = (torch.stack(each[-2].hidden_states) for each in (found, expected))
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


def test_the_cache_is_the_users(hf, torch, torch_device):
    """It is cropped, edited, reordered and forked, and what was taken from it stays as it was."""
    results, inputs = [], {"input_ids": prompt(torch_device)["input_ids"]}
    for model in (models := generation.pair("llama", torch_device)):
        kept, forks = [], []

        def meddle(step, cache, kept=kept, forks=forks):
            kept.append((cache.layers[0].keys, cache.layers[0].keys.clone()))
            if step == 3:
                cache.crop(-2)
            elif step == 5:
                cache.layers[1].values.mul_(2)
            elif step == 7:
                cache.reorder_cache(torch.tensor([1, 0], device=torch_device))
            elif step == 9:
                forks.append(copy.copy(cache))
                forks[0].layers = [*map(copy.copy, cache.layers)]

        with torch.no_grad():
            results.append(_loop(torch, model, inputs, 12, meddle))
            results[-1].append(model(inputs["input_ids"][:, :1], past_key_values=forks[0]))
        assert all(torch.equal(*pair) for pair in kept)
    assert_ran(models[0], RECORD, "forward")
    _assert_close(*results)


def test_gradients_and_tuples_take_the_own_path(hf, torch, torch_device):
    model, inputs = generation.load("llama", torch_device), prompt(torch_device)
    assert _loop(torch, model, inputs, 3)[-1].logits.requires_grad
    with torch.no_grad():
        assert type(_loop(torch, model, inputs, 3, return_dict=False)[-1]) is tuple
    assert_ran(model, f"{OWN}: the model returns more", "forward")


def test_a_model_that_keeps_changing_is_not_recorded_each_time(hf, torch, torch_device):
    results = []
    for model in (models := generation.pair("llama", torch_device)):

        def meddle(step, cache, model=model):
            model.model.norm.variance_epsilon = step / 8

        with torch.no_grad():
            results.append(_loop(torch, model, prompt(torch_device), 8, meddle))
    assert_ran(models[0], f"{OWN}: the model changes between", "forward")
    _assert_close(*results)
