"""Speculative decoding gives what plain decoding does, and checks its drafts from a record."""

import re
from unittest import mock

import generation
import pytest
from fewbits import FormatError
from fewbits._cli import main
from generation import OWN, RECORD, assert_ran, assert_same, cache_of, prompt, run

STEPS = 40


def _counts(model):
    """Tokens drafted and accepted in the last call."""
    import fewbits.hf

    last = fewbits.hf.explain(model).splitlines()[-1]
    found = re.search(r"Of (\d+) drafted tokens, (\d+) were right", last)
    assert found, last
    return tuple(map(int, found.groups()))


def _knowing(transformers, sequences, wrong=()):
    """Makes prompt lookup draft the true text, but for a wrong token at each of these places."""
    text = sequences.clone()
    text[0, list(wrong)] ^= 1

    def get_candidates(generator, ids):
        longer = text[:, : ids.shape[1] + generator.num_output_tokens].clone()
        longer[:, : ids.shape[1]] = ids
        return longer, None

    kind = transformers.generation.candidate_generator.PromptLookupCandidateGenerator
    return mock.patch.object(kind, "get_candidates", get_candidates)


def _forcing(torch):
    """Options for a text that does not depend on the logits, and so not on their near ties."""

    def force(ids, scores):
        tokens = 2 + (ids[:, -1:] * 37 + ids.shape[1] * 11) % 251
        return torch.zeros_like(scores).scatter(1, tokens, 1.0)

    return {"logits_processor": [force]}


def _assert_same_cache(torch, found, expected):
    from fewbits.hf._generation import kv_cache

    def tensors(cache):
        layers = kv_cache.kv_layers(cache).values()
        return [*kv_cache.states_of(cache).values(), *(x.values for x in layers)]

    assert kv_cache.length_of(found) == kv_cache.length_of(expected)
    for ours, theirs in zip(tensors(found), tensors(expected), strict=True):
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize(
    "name",
    ["llama", "gemma2", "gpt-oss", "qwen3.5-moe", "gemma4", "glm-flash", "mamba", "mamba2", "lfm2"],
)
def test_rejected_tokens_are_rolled_back(hf, torch, transformers, torch_device, name):
    """From keys past a window, and from recurrent states, wherever in a draft they stand."""
    fast, plain = generation.pair(name, torch_device)
    inputs = prompt(torch_device, 1, padding=2 * ("mamba" not in name))
    expected = run(plain, inputs, STEPS, **_forcing(torch))
    with _knowing(transformers, expected.sequences, wrong=(12, 13, 17, 25, 34)):
        found = run(fast, inputs, STEPS, prompt_lookup_num_tokens=7, **_forcing(torch))
    assert_ran(fast, RECORD)
    # Gemma 4 does not scale its scores, so with random weights it magnifies rounding tenfold.
    assert_same(found, expected, 2e-2 if name == "gemma4" else 2e-3)
    _assert_same_cache(torch, cache_of(found), cache_of(expected))
    drafted, accepted = _counts(fast)
    assert 20 <= accepted < drafted


def test_the_cache_grows_under_a_draft(hf, torch, transformers, torch_device):
    fast, plain = generation.pair("qwen2", torch_device)
    expected = run(plain, inputs := prompt(torch_device, 1), 300, **_forcing(torch))
    with _knowing(transformers, expected.sequences, wrong=range(9, 300, 23)):
        found = run(fast, inputs, 300, prompt_lookup_num_tokens=10, **_forcing(torch))
    assert_same(found, expected)
    assert _counts(fast)[1] > 200


def test_a_draft_stops_where_python_branches_on_the_position(hf, transformers, torch_device):
    fast, plain = generation.pair("llama-dynamic-rope", torch_device)
    expected = run(plain, inputs := prompt(torch_device, 1, 3), 24)
    with _knowing(transformers, expected.sequences):
        assert_same(run(fast, inputs, 24, prompt_lookup_num_tokens=3), expected)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_prompt_lookup_finds_what_repeats(hf, torch_device, monkeypatch, runs_ahead):
    monkeypatch.setattr("fewbits.hf._generation.loop._ASYNCHRONOUS", ["cpu", "cuda"] * runs_ahead)
    fast, plain = generation.pair("llama", torch_device)
    cycle = [[[n, 5 + (n - 4) % 3], 1e4] for n in (5, 6, 7)] + [[[5], 100.0]]
    inputs = prompt(torch_device, 1)
    found = run(fast, inputs, STEPS, sequence_bias=cycle, prompt_lookup_num_tokens=7)
    assert_same(found, run(plain, inputs, STEPS, sequence_bias=cycle))
    drafted, accepted = _counts(fast)
    assert drafted == accepted > STEPS // 2
    generation.compare(fast, fast, inputs, steps=STEPS, prompt_lookup_num_tokens=7)


def test_callbacks_see_each_token_once_and_none_past_the_stop(hf, transformers, torch_device):
    fast, plain = generation.pair("llama", torch_device)
    text = run(plain, inputs := prompt(torch_device, 1), STEPS).sequences
    end = next(int(t) for n, t in enumerate(text[0]) if n > 26 and t not in text[0, 7:n])
    expected = run(plain, inputs, STEPS, eos_token_id=end, output_hidden_states=True)
    lengths, streamer = [], mock.Mock()
    options = {"eos_token_id": end, "streamer": streamer, "output_hidden_states": True}
    options["logits_processor"] = [lambda ids, scores: lengths.append(ids.shape[1]) or scores]
    with _knowing(transformers, text):
        found = run(fast, inputs, STEPS, prompt_lookup_num_tokens=7, **options)
    assert_same(found, expected)
    assert _counts(fast)[1] > 7
    assert lengths == list(range(7, found.sequences.shape[1]))
    streamed = [t for call in streamer.put.call_args_list for t in call.args[0].flatten().tolist()]
    assert streamed == found.sequences[0].tolist()
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert ours[-1].shape == theirs[-1].shape
        assert (ours[-1] - theirs[-1]).norm() < 2e-3 * theirs[-1].norm()


def test_a_change_to_the_model_drops_the_rest_of_a_draft(hf, transformers, torch_device):
    def generate(model, **options):
        def change(ids, scores):
            model.model.norm.variance_epsilon = 10.0 if ids.shape[1] >= 16 else 1e-6
            return scores

        model.model.norm.variance_epsilon = 1e-6
        return run(model, prompt(torch_device, 1), 24, logits_processor=[change], **options)

    fast, plain = generation.pair("llama", torch_device)
    expected = generate(plain)
    with _knowing(transformers, expected.sequences):
        assert_same(generate(fast, prompt_lookup_num_tokens=7), expected)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5"])
def test_an_assistant_decodes_from_its_own_record(hf, torch_device, name):
    """It is the same model in other codes, so that it is often right, and not always."""
    fast, plain = generation.pair(name, torch_device)
    assistant = generation.load(name, torch_device, format="int4", blocksize=32)
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    expected = run(plain, inputs := prompt(torch_device, 1), STEPS)
    with mock.patch.object(type(assistant), "_sample", side_effect=AssertionError):
        assert_same(run(fast, inputs, STEPS, assistant_model=assistant), expected)
    drafted, accepted = _counts(fast)
    assert 0 < accepted < drafted

    fast.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    assert_same(run(fast, inputs, STEPS, assistant_model=fast), expected)
    drafted, accepted = _counts(fast)
    assert accepted == drafted > STEPS // 2


def test_an_assistant_forgets_what_was_rejected(hf, torch, torch_device):
    """The model assists itself, and a processor that it does not see rejects every fifth token."""

    def meddle(ids, scores):
        return scores.roll(1, 1) if ids.shape[1] % 5 == 0 else scores

    fast, plain = generation.pair("qwen3.5", torch_device)
    fast.generation_config.update(num_assistant_tokens=7, assistant_confidence_threshold=0)
    inputs, options = prompt(torch_device, 1, 8), {"logits_processor": [meddle]}
    found = run(fast, inputs, 60, assistant_model=fast, **options)
    assert_same(found, run(plain, inputs, 60, **options))
    assert _counts(fast)[1] >= 4 * 9


def test_an_assistant_that_cannot_be_recorded_costs_only_speed(hf, torch_device):
    fast, plain = generation.pair("llama", torch_device)
    inputs, assistant = prompt(torch_device, 1), generation.load("bloom", torch_device)
    assert_same(run(fast, inputs, assistant_model=assistant), run(plain, inputs))
    assert "no more drafts: its assistant cannot be replayed" in hf.explain(fast)


def test_other_sources_of_drafts(hf, torch, transformers, torch_device):
    """An early exit runs by transformers' `generate`, and MTP reads the hidden states."""
    fast, plain = generation.pair("llama", torch_device)
    expected = run(plain, inputs := prompt(torch_device, 1), 20)
    assert_same(run(fast, inputs, 20, assistant_early_exit=1), expected)
    assert _counts(fast)[0]

    kind = transformers.modeling_layers.MtpModel
    fast, plain = generation.pair("deepseek", torch_device)
    seen = []

    def draft_layers(model, **_):
        torch.manual_seed(0)
        layers = kind(model, 1).to(torch_device)
        layers.tie_with_main_model(model)
        seen.append(calls := {})

        def note(_, arguments, named):
            calls.update(zip(named["position_ids"][0].tolist(), arguments[1][0], strict=True))

        layers.layers[0].register_forward_pre_hook(note, with_kwargs=True)
        return layers

    with mock.patch.object(kind, "from_pretrained", draft_layers):
        assert_same(*(run(model, inputs, 20, use_mtp=True) for model in (fast, plain)))
    assert _counts(fast)[0] > 10
    for position, hidden in seen[0].items():
        assert (hidden - seen[1][position]).norm() < 2e-3 * hidden.norm()


@pytest.fixture
def with_a_draft_layer(transformers, torch, need, tmp_path, monkeypatch):
    """A checkpoint of two layers, which has a third as GLM-4.5 has its draft layer."""
    ignored = "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"]
    monkeypatch.setattr(transformers.Glm4MoeForCausalLM, *ignored)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 128}
    config = transformers.Glm4MoeConfig(
        **sizes, num_hidden_layers=3, n_routed_experts=8, num_mtp_layers=1
    )
    torch.manual_seed(0)
    transformers.Glm4MoeForCausalLM(config).save_pretrained(folder := tmp_path / "floats")
    files = need("safetensors.torch")
    more = {name: torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    more["eh_proj"] = torch.randn(128, 256) / 16
    tensors = files.load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.2.{name}.weight": value for name, value in more.items()}
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.num_hidden_layers = 2
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("flags", [None, "--experts", "--format int4 --experts", "--format fp8"])
def test_draft_layers_from_a_checkpoint(hf, transformers, with_a_draft_layer, torch_device, flags):
    from fewbits.hf._generation import records

    folder, options = with_a_draft_layer, {"quantization_config": hf.FewbitsConfig()}
    load = transformers.modeling_layers.MtpModel.from_pretrained
    expected = load(transformers.AutoModelForCausalLM.from_pretrained(folder), {"": torch_device})
    if flags:
        source, folder = folder, folder.parent / "quantized"
        assert main(["quantize", str(source), str(folder), *flags.split()]) == 0
    model = hf.from_pretrained(folder, device_map=torch_device, **({} if flags else options))
    inputs = prompt(torch_device, 1)
    assert_same(run(model, inputs, use_mtp=True), run(model, inputs))
    found = load(model, {"": model.device})
    assert load(model, {"": model.device}) is found
    assert [each.refusal for each in records.of(found).forwards.records] == [None]
    for name, theirs in expected.layers.named_parameters():
        error = (found.layers.get_parameter(name) - theirs).norm()
        assert error <= (0.15 if flags else 0) * theirs.norm(), name


def test_a_draft_layer_drafts_what_transformers_would(hf, with_a_draft_layer, torch_device):
    from fewbits.hf._generation.drafters import Draft, DraftLayer, MultiTokenPrediction

    options = {"quantization_config": hf.FewbitsConfig(), "device_map": torch_device}
    model, drafts = hf.from_pretrained(with_a_draft_layer, **options), ([], [])
    # In a new process the second call records again, and starts its drafts a token later.
    run(model, inputs := prompt(torch_device, 1), 20, use_mtp=True)
    text = run(model, inputs, 20, use_mtp=True).sequences[0].tolist()
    for own, seen in zip((DraftLayer.draft, MultiTokenPrediction.draft), drafts, strict=True):

        def draft(drafter, ids, tokens, most, own=own, seen=seen):
            seen.extend(own(drafter, ids, tokens, most))
            return [Draft(text[len(tokens)] if len(seen) % 3 else 0)]

        with mock.patch.object(DraftLayer, "draft", draft):
            run(model, inputs, 20, use_mtp=True)
    assert 0 < _counts(model)[1] < _counts(model)[0]
    assert drafts[0] == drafts[1]
    assert len(set(drafts[0])) > 3


def test_a_checkpoint_without_its_draft_layers(hf, with_a_draft_layer):
    model = hf.from_pretrained(with_a_draft_layer, quantization_config=hf.FewbitsConfig())
    model.save_pretrained(saved := with_a_draft_layer.parent / "saved")
    with pytest.raises(FormatError, match="lacks the weights of its draft layers"):
        run(hf.from_pretrained(saved), prompt("cpu", 1), use_mtp=True)


def test_speculative_sampling_keeps_the_distribution(torch, hf):
    from fewbits.hf._generation.sampling import Draft, given

    torch.manual_seed(0)
    wanted, drawn = (3 * torch.randn(2, 1, 9)).softmax(-1)
    wanted[0, :2], drawn[0, 1:3] = 0, 0
    wanted, drawn = wanted / wanted.sum(), drawn / drawn.sum()
    for odds in (drawn, wanted):
        tokens = odds[0].nonzero()[:, 0].tolist()
        after = {token: given(wanted, Draft(token, odds)) for token in tokens}
        torch.testing.assert_close(sum(odds[0, t] * after[t] for t in tokens), wanted)
        kept = sum(odds[0, t] * after[t][0, t] for t in tokens)
        torch.testing.assert_close(kept, torch.minimum(wanted, odds).sum())


def test_sampling_with_drafts(hf, transformers, torch_device):
    """Drafts that were not drawn leave even the draws as they are."""
    fast, plain = generation.pair("llama", torch_device)
    inputs, options = prompt(torch_device, 1), {"do_sample": True, "top_k": 8}
    expected = run(plain, inputs, STEPS, **options)
    with _knowing(transformers, expected.sequences, wrong=[20]):
        assert_same(run(fast, inputs, STEPS, prompt_lookup_num_tokens=7, **options), expected)
    fast.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    run(fast, inputs, STEPS, assistant_model=fast, **options)
    drafted, accepted = _counts(fast)
    assert accepted > 0.9 * drafted > 20


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_what_has_no_record_takes_transformers_path(hf, transformers, torch_device, name):
    fast, plain = generation.pair(name, torch_device)
    expected = run(plain, inputs := prompt(torch_device, 1))
    if name != "llama" and not hasattr(cache_of(expected), "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot roll a recurrent state back")
    rows = []
    fast.model.norm.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    for _ in range(2):  # the first call learns that there is none
        with _knowing(transformers, expected.sequences, wrong=[11]):
            assert_same(run(fast, inputs, prompt_lookup_num_tokens=3), expected)
        assert_ran(fast, OWN)
    assert 4 in rows
    with pytest.raises(ValueError, match="batch_size = 1"):
        run(fast, prompt(torch_device), prompt_lookup_num_tokens=3)
