"""Encoder-decoder models decode from a record, and give what transformers' own path does."""

import copy
import functools
import warnings

import every_architecture
import generation
import pytest
from generation import OWN, RECORD, assert_ran, cache_of, compare


@functools.cache
def _plain(kind, device):
    task = "SpeechSeq2Seq" if kind == "whisper" else "Seq2SeqLM"
    model = every_architecture.quantized(every_architecture.make(kind, task), device)
    model.generation_config.update(decoder_start_token_id=1, num_beams=1)
    return model


@pytest.fixture
def pair(hf, torch_device):
    def make(kind, attention=None):
        plain = copy.deepcopy(_plain(kind, torch_device))
        for module in plain.modules() if attention else ():
            if hasattr(module, "config"):
                module.config._attn_implementation = attention
        return hf.optimize(copy.deepcopy(plain)), plain

    return make


def _text(device, batch=2, length=9, padding=0):
    """The first sequence is padded on the right, or with a negative count on the left."""
    inputs = every_architecture.prompt(device, batch, length, abs(padding))
    return {name: x.flip(1) if padding > 0 else x for name, x in inputs.items()}


def _records(model):
    from fewbits.hf._generation import records

    return records.of(model).steps.records


@pytest.mark.parametrize(
    "kind", ["m2m_100", "marian", "mvp", "pegasus_x", "switch_transformers", "umt5", "prophetnet"]
)
def test_a_sample_of_architectures(pair, torch_device, kind):
    warnings.simplefilter("ignore")
    path = OWN if kind == "prophetnet" else RECORD
    compare(*pair(kind), _text(torch_device, padding=3), path, steps=6)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_one_record_serves_every_length_of_the_source(pair, torch_device, kind, attention):
    fast, plain = pair(kind, attention)
    for length, padding in ((2, 0), (70, 0), (9, 4), (3, 1), (80, -33)):
        found, expected = compare(fast, plain, _text(torch_device, 2, length, padding), RECORD, 6)
        for ours, theirs in zip(cache_of(found), cache_of(expected), strict=True):
            assert ours[3].equal(theirs[3])  # the encoder's keys and values
            assert ours[4].equal(theirs[4])
    assert len(_records(fast)) == 2  # with and without padding


def test_a_source_of_one_token_leaves_no_record_for_others(pair, torch_device):
    fast, plain = pair("bart")
    compare(fast, plain, _text(torch_device, 1, 1), OWN)
    compare(fast, plain, _text(torch_device, 1, 5))


def test_a_bias_past_the_positions_that_were_recorded(pair, torch_device, monkeypatch):
    monkeypatch.setattr("fewbits._record.bias._FEWEST_POSITIONS", 6)
    fast, plain = pair("t5")
    compare(fast, plain, _text(torch_device), RECORD, steps=30)
    assert [record.free.most for record in _records(fast)] == [6, 24, 96]


def test_a_padded_prompt_for_the_decoder(pair, torch_device):
    prompt = {f"decoder_{name}": x for name, x in _text(torch_device, 2, 5, -2).items()}
    for kind in ("t5", "bart"):
        compare(*pair(kind), _text(torch_device, padding=2) | prompt, RECORD)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"output_hidden_states": True},
    ],
    ids=str,
)
def test_options(pair, torch, torch_device, options):
    found, expected = compare(*pair("bart"), _text(torch_device, padding=3), **options)
    assert type(found) is type(expected)
    assert found.keys() == expected.keys()
    for name in {"encoder_hidden_states", "decoder_hidden_states"} & found.keys():
        torch.testing.assert_close(found[name], expected[name], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_beams(pair, torch, torch_device, kind):
    (fast, plain), inputs = pair(kind), _text(torch_device, padding=3)
    found, expected = (
        generation.run(model, inputs, num_beams=3, output_scores=True) for model in (fast, plain)
    )
    assert_ran(fast, RECORD)
    assert found.sequences.equal(expected.sequences)
    torch.testing.assert_close(found.sequences_scores, expected.sequences_scores, atol=2e-3, rtol=0)


def test_a_loop_of_the_users(pair, torch, torch_device):
    (fast, plain), inputs = pair("bart"), _text(torch_device, padding=3)
    with torch.no_grad():
        given = {"encoder_outputs": plain.get_encoder()(**inputs), "use_cache": True}
        given["attention_mask"], outputs = inputs["attention_mask"], {}
        for token in range(3, 9):
            given["decoder_input_ids"] = inputs["input_ids"].new_full((2, 1), token)
            for model in (fast, plain):
                cache = cache_of(outputs[model]) if model in outputs else None
                outputs[model] = model(**given, cache=cache)
            assert outputs[fast].keys() == outputs[plain].keys()
            torch.testing.assert_close(
                outputs[fast].logits, outputs[plain].logits, atol=2e-3, rtol=0
            )
    assert outputs[fast].encoder_last_hidden_state is given["encoder_outputs"].last_hidden_state
    assert_ran(fast, RECORD, "forward")


def test_a_callback_that_edits_the_encoders_cache(pair, transformers, torch_device):
    outputs, (fast, plain) = [], pair("bart")
    for model in (fast, plain):
        cache = transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in "ab"))

        def edit(ids, scores, cache=cache):
            cache.cross_attention_cache.layers[0].values.mul_(0.5)
            return scores

        inputs = _text(torch_device) | {"cache": cache, "logits_processor": [edit]}
        outputs.append(generation.run(model, inputs))
    generation.assert_same(*outputs)
    assert_ran(fast, f"{OWN}: a callback")


@pytest.mark.parametrize(
    "patch",
    [
        lambda bias: bias - bias.mean(-1, keepdim=True),
        lambda bias: bias.flip(-1),
        lambda bias: bias * bias.shape[-1],
    ],
    ids=["mean", "flip", "length"],
)
def test_a_bias_that_is_not_by_position_alone(pair, torch_device, patch):
    models = pair("t5")
    for model in models:
        table = model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias
        table.register_forward_hook(lambda _, given, bias: patch(bias.mT).mT)
    compare(*models, _text(torch_device), OWN)


@pytest.mark.parametrize("kind", ["bart", "whisper"])
@pytest.mark.parametrize("path", [OWN, RECORD])
def test_a_gpu_leaves_an_assistant_out(hf, pair, torch, torch_device, monkeypatch, kind, path):
    from fewbits.hf._generation import drafters

    monkeypatch.setattr(drafters, "_WAITS_FOR_THE_HOST", ("cpu", "cuda") * (path == RECORD))
    (fast, plain), inputs = pair(kind), _text(torch_device, 1)
    if kind == "whisper":
        inputs = {"input_features": torch.randn(1, 80, 48, device=torch_device)}
    found = fast.generate(**inputs, max_new_tokens=6, assistant_model=copy.deepcopy(plain))
    assert found.equal(plain.generate(**inputs, max_new_tokens=6))
    assert_ran(fast, path)
    assert hf.explain(fast).count("it has drafts for an encoder-decoder") == 1


def test_positions_that_are_counted_from_the_mask(pair, torch, transformers, torch_device):
    """Whisper's own `generate` has no way to return the logits of such a batch."""
    models, draws = pair("whisper"), torch.Generator().manual_seed(0)
    config = models[0].config
    audio = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions, generator=draws)
    for model in models:
        model.generate = functools.partial(transformers.GenerationMixin.generate, model)
        model.generation_config.begin_suppress_tokens = None
    for padding in (-3, -1, 0):
        inputs = {f"decoder_{n}": x for n, x in _text(torch_device, 2, 6, padding).items()}
        compare(*models, inputs | {"input_features": audio.to(torch_device)}, steps=5)


@pytest.mark.parametrize("beams", [1, 2])
def test_whisper_on_long_audio_with_timestamps(pair, torch, transformers, torch_device, beams):
    fast, plain = pair("whisper")
    frames = 2 * plain.config.max_source_positions
    draws = torch.Generator().manual_seed(0)
    audio = torch.randn(2, plain.config.num_mel_bins, 5 * frames // 2, generator=draws)
    mask = (torch.arange(audio.shape[2]) < torch.tensor([[audio.shape[2]], [frames + 9]])).long()
    outputs, tokens = [], {"no_timestamps_token_id": 70, "prev_sot_token_id": 69}
    for model in (fast, plain):
        model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=1, pad_token_id=0, eos_token_id=2, **tokens
        )
        outputs.append(
            model.generate(
                audio.to(torch_device),
                attention_mask=mask.to(torch_device),
                return_timestamps=True,
                condition_on_prev_tokens=True,  # which pads the decoder's prompts
                num_beams=beams,
                max_new_tokens=8,
            )
        )
    assert_ran(fast, RECORD)
    assert outputs[0].equal(outputs[1])
    assert outputs[0].shape[1] > 8
