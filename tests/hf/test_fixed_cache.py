"""Models whose attention is recorded only on a cache of fixed size, beside their dynamic one."""

import copy
import functools
import sys
from unittest import mock

import generation
import pytest
from generation import FIXED, ON_A_FIXED_CACHE, OWN, assert_ran, assert_same, compare, prompt, run


@pytest.fixture(scope="module")
def pairs(transformers):
    @functools.cache
    def pair(name, device):
        if ON_A_FIXED_CACHE[name][0] not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {name}")
        if name.startswith(("qwen", "deep")) and not hasattr(transformers, "StaticCompressedLayer"):
            pytest.skip(f"this transformers has no static cache for {name}")
        return generation.pair(name, device)

    return pair


@pytest.fixture(autouse=True)
def small_capacities(hf, monkeypatch):
    """20, 40 and so on, which are no multiples of every group."""
    from fewbits.hf._generation import fixed

    monkeypatch.setattr(fixed, "_CAPACITIES", dict.fromkeys(("cpu", "cuda"), (20, 4)))


@pytest.fixture
def qwen4(pairs, torch_device):
    return pairs("qwen4", torch_device)


def _contents(cache):
    from torch.utils._pytree import tree_leaves

    names = "keys values compressed_states compression_tails conv_states recurrent_states"
    found = [[vars(layer).get(name) for name in names.split()] for layer in cache.layers]
    return [x for x in tree_leaves(found) if x is not None]


@pytest.mark.parametrize("name", ON_A_FIXED_CACHE)
def test_past_its_capacity_its_window_and_its_index(pairs, torch, torch_device, name):
    fast, plain = pairs(name, torch_device)
    results = compare(fast, plain, prompt(torch_device, padding=3), FIXED, steps=27)
    ours, theirs = map(generation.cache_of, results)
    assert [*map(type, ours.layers)] == [*map(type, theirs.layers)]
    assert ours.get_seq_length() == theirs.get_seq_length()
    torch.testing.assert_close(_contents(ours), _contents(theirs), rtol=0, atol=0.02)
    before = copy.deepcopy(_contents(ours))
    compare(fast, plain, prompt(torch_device, length=9, padding=1), FIXED, steps=20)
    assert all(map(torch.equal, _contents(ours), before))


@pytest.mark.parametrize("name", ["qwen4", "llama4"])
def test_attention_runs_on_the_kernel(hf, torch, torch_device, name):
    from fewbits._record import launches, masked

    fast, plain = generation.pair(name, torch_device)
    with mock.patch.object(
        launches.Torch, "bind", autospec=True, side_effect=launches.Torch.bind
    ) as left:
        compare(fast, plain, prompt(torch_device, padding=3), FIXED, steps=5)
    names = {call.args[0].name for call in left.call_args_list}
    assert "index_copy_" in names
    assert masked.NAME not in names


def test_layers_share_their_index_arithmetic(hf, pairs, torch_device):
    from fewbits.hf._generation import records

    fast, plain = pairs("deepseek-3.2", torch_device)
    compare(fast, plain, prompt(torch_device), FIXED, steps=3)
    names = [each.name for each in records.of(fast).fixed.records[-1].schedule.launches]
    assert names.count("cummax") == 1 < names.count("searchsorted")


@pytest.mark.parametrize("name", ["qwen4", "deepseek-4", "llama4"])
def test_beams(pairs, torch_device, name):
    fast, plain = pairs(name, torch_device)
    compare(fast, plain, prompt(torch_device, 1, 13), FIXED, steps=7, num_beams=3)


def test_llama_4_reads_its_experts_packed(hf, pairs, torch_device):
    from fewbits.hf._generation import records

    fast, plain = pairs("llama4", torch_device)
    for length in (5, 9, 41):
        compare(fast, plain, prompt(torch_device, 1, length), FIXED, steps=3)
        assert "transformers read the prompt" not in hf.explain(fast)
    for shelf in (records.of(fast).prompts, records.of(fast).fixed):
        assert "decode" not in [each.name for each in shelf.records[-1].schedule.launches]


def test_a_second_turn_by_transformers(qwen4, torch, torch_device):
    fast, plain = qwen4
    inputs, results = prompt(torch_device, 1), []
    for model in qwen4:
        first = run(model, inputs, 30, eos_token_id=run(plain, inputs, 8).sequences[0, -1])
        ids = torch.cat([first.sequences, inputs["input_ids"]], 1)
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        results.append(run(plain, more, 5, past_key_values=generation.cache_of(first)))
    assert_ran(fast, FIXED)
    assert_same(*results)


def test_sampling_hidden_states_and_drafts(hf, qwen4, torch, torch_device):
    inputs = prompt(torch_device, 1)
    compare(*qwen4, inputs, FIXED, do_sample=True, top_k=20)
    found, expected = compare(*qwen4, inputs, FIXED, output_hidden_states=True)
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, rtol=0, atol=0.02)
    assert_same(run(qwen4[0], inputs, prompt_lookup_num_tokens=3), expected)
    assert_ran(qwen4[0], f"{FIXED}{', as a CUDA graph' * (torch_device != 'cpu')}. It checked no")


def test_draft_layers_are_left_out(qwen4, transformers, torch_device, monkeypatch):
    fast, plain = qwen4
    kind, inputs = transformers.modeling_layers.MtpModel, prompt(torch_device, 1)
    monkeypatch.setattr(fast.config, "num_mtp_layers", 1, raising=False)
    monkeypatch.setattr(fast.config, "mtp_layer_types", ["indexed_attention"], raising=False)
    monkeypatch.setattr(kind, "from_pretrained", lambda model, **_: kind(model, 1))
    assert_same(run(fast, inputs, use_mtp=True), run(plain, inputs))
    assert_ran(fast, FIXED)


def test_a_callback_sees_the_cache(qwen4, transformers, torch, torch_device):
    seen = []
    for model in qwen4:
        cache = transformers.DynamicCache(config=model.config)

        def look(ids, scores, cache=cache):
            seen.append(copy.deepcopy(_contents(cache)))
            return scores

        run(model, prompt(torch_device, 1), 6, past_key_values=cache, logits_processor=[look])
    assert_ran(qwen4[0], FIXED)
    torch.testing.assert_close(seen[:6], seen[6:], rtol=0, atol=0.02)


def test_a_patch_never_meets_a_static_cache(torch_device, monkeypatch):
    """It could compute with the length of the keys."""
    fast, plain = generation.pair("diffllama", torch_device)
    for model in (fast, plain):
        model.set_attn_implementation("eager")
    compare(fast, plain, prompt(torch_device), FIXED)
    source, lengths = sys.modules[type(fast).__module__], set()

    def repeat(x, count, own=source.repeat_kv):
        return own(x, count) * (1 + x.shape[2] / 100)

    monkeypatch.setattr(source, "repeat_kv", repeat)
    compare(fast, plain, prompt(torch_device), OWN)
    monkeypatch.setattr(
        source, "repeat_kv", lambda x, n: lengths.add(int(x.shape[2])) or repeat(x, n)
    )
    compare(fast, plain, prompt(torch_device), OWN, steps=4)
    assert lengths == {7, 8, 9, 10}


def test_explain_and_the_longest_context(hf, torch_device, monkeypatch):
    from fewbits.hf._generation import fixed

    fast, plain = generation.pair("llama4", torch_device)
    assert f"Decoding runs {FIXED}, in " in hf.explain(fast)
    monkeypatch.setattr(fixed, "_MOST_POSITIONS", 20)
    compare(fast, plain, prompt(torch_device, 1, 15), OWN)
