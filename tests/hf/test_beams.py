"""Beam search keeps transformers' loop, and reorders the cache that a step has on loan."""

from unittest import mock

import generation
import pytest
from generation import RECORD, assert_ran, cache_of, prompt, run


def _steering(torch):
    """Scores that depend on a beam's tokens alone, and so on no near tie of logits."""

    def steer(ids, scores):
        seeds = (ids * torch.arange(1, ids.shape[1] + 1, device=ids.device)).sum(1).tolist()
        draws = (torch.Generator().manual_seed(seed) for seed in seeds)
        return -3 * torch.stack([torch.rand(256, generator=each) for each in draws]).to(scores)

    return {"logits_processor": [steer], "num_beams": 4}


def _assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5", "glm-flash", "lfm2"])
def test_each_beam_has_its_own_past(hf, torch, torch_device, name, monkeypatch):
    """Past the window and the first room, with padding. The cache ends in the beams' last order."""
    from fewbits.hf._generation import kv_cache

    monkeypatch.setattr(kv_cache, "_LEAST_ROOM", 11)
    models, inputs = generation.pair(name, torch_device), prompt(torch_device, padding=2)
    found, expected = (run(model, inputs, 30, **_steering(torch)) for model in models)
    assert_ran(models[0], RECORD)
    assert found.beam_indices.equal(expected.beam_indices)
    for pair in zip(found.logits, expected.logits, strict=True):
        _assert_close(*pair)
    held = [
        [*kv_cache.states_of(cache).values(), *(x.keys for x in kv_cache.kv_layers(cache).values())]
        for cache in map(cache_of, (found, expected))
    ]
    for pair in zip(*held, strict=True):
        _assert_close(*pair)


def test_only_recent_positions_are_copied(hf, torch, torch_device):
    model, inputs = generation.load("llama", torch_device), prompt(torch_device, 1, 200)
    select, copied = torch.Tensor.index_select, []

    def spy(tensor, *arguments):
        copied.extend(tensor.shape[3:4] * (tensor.ndim == 5))
        return select(tensor, *arguments)

    run(model, inputs, 3, num_beams=4)
    with mock.patch.object(torch.Tensor, "index_select", spy):
        run(model, inputs, 40, **_steering(torch))
    assert len(copied) == 38
    assert sum(copied) < 38 * 10


@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 2, "eos_token_id": list(range(2, 30)), "length_penalty": 0.5},
        {"do_sample": True, "output_hidden_states": True},
    ],
)
def test_the_result_is_transformers(hf, torch, torch_device, options):
    models, inputs = generation.pair("llama", torch_device), prompt(torch_device)
    options = options | {"num_beams": 3, "output_scores": True}
    found, expected = (run(model, inputs, 7, **options) for model in models)
    assert_ran(models[0], RECORD)
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert found.sequences.equal(expected.sequences)
    _assert_close(found.sequences_scores, expected.sequences_scores)
    for ours, theirs in zip(found.hidden_states or (), expected.hidden_states or (), strict=True):
        _assert_close(ours[-1], theirs[-1])


def test_a_static_cache(hf, torch, torch_device):
    options = _steering(torch) | {"cache_implementation": "static", "disable_compile": True}
    generation.compare(*generation.pair("gemma2", torch_device), prompt(torch_device), **options)
