"""The 8-bit KV cache, in transformers' own path and in a record."""

import generation
import pytest
from generation import RECORD, assert_ran, cache_of, prompt, run

INT8 = {"cache_implementation": "quantized", "cache_config": {"backend": "fewbits", "nbits": 8}}


def _along(torch, tokens):
    """Options that make a call choose these tokens."""

    def force(ids, scores):
        return torch.zeros_like(scores).scatter(1, tokens[:, ids.shape[1], None], 1.0)

    return {"logits_processor": [force]}


def _distance(torch, found, expected):
    """The median, since a router's near tie may send a token to another expert."""
    ours, theirs = torch.stack(found.logits), torch.stack(expected.logits)
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5", "glm-flash"])
def test_attention_reads_the_codes(hf, torch, torch_device, name):
    """A rounding of float32 may tip a code, so the two paths differ by less than the codes do."""
    fast, plain = generation.pair(name, torch_device)
    exact = run(plain, inputs := prompt(torch_device, padding=2), 20)
    options = INT8 | _along(torch, exact.sequences)
    found, expected = (run(model, inputs, 20, **options) for model in (fast, plain))
    assert_ran(fast, RECORD)
    assert 2 * _distance(torch, found, expected) < _distance(torch, expected, exact) < 0.05
    layers = (cache_of(each).layers[-1] for each in (found, expected, exact))
    ours, theirs, floats = (layer.keys for layer in layers)
    assert (ours.dtype, ours.shape) == (torch.int8, (*floats.shape[:3], floats.shape[3] + 4))
    assert (ours[..., :-4].int() - theirs[..., :-4]).abs().max() <= 1


def test_turns_drafts_and_beams(hf, torch, torch_device):
    fast, plain = generation.pair("llama", torch_device)
    inputs, text = prompt(torch_device, 1), torch.arange(60, device=torch_device)[None] % 5 + 9
    options = _along(torch, text)
    expected = run(plain, inputs, 30, **INT8, **options)
    first = run(fast, inputs, 20, prompt_lookup_num_tokens=3, **INT8, **options)
    more = {"input_ids": first.sequences, "past_key_values": cache_of(first)}
    first.logits += run(fast, more, 10, **options).logits
    assert_ran(fast, RECORD)
    assert _distance(torch, first, expected) < 0.01
    scores = [
        run(model, inputs, 6, num_beams=3, output_scores=True, **INT8).sequences_scores
        for model in (fast, plain)
    ]
    torch.testing.assert_close(*scores, rtol=0.01, atol=0)


def test_codes_stand_for_their_values(hf, torch):
    from fewbits.hf._generation.int8_cache import decode, encode

    torch.manual_seed(0)
    values = torch.randn(2, 3, 5, 30).transpose(1, 2) * torch.tensor([0, 1e-30, 1e30])[:, None]
    error = (decode(encode(values), torch.float32) - values).abs()
    assert (error <= values.abs().amax(-1, keepdim=True) / 253).all()
    values[0, 0, 1, 3] = torch.nan
    assert decode(encode(values), torch.float32)[0, 0, 1].isnan().all()


def test_other_settings_are_refused(hf, transformers):
    model = generation.load("llama")
    for options in ({"nbits": 4}, {"residual_length": 16}):
        with pytest.raises(ValueError, match="takes only nbits=8"):
            run(model, prompt("cpu"), **INT8 | {"cache_config": {"backend": "fewbits", **options}})
    config = transformers.T5Config(vocab_size=256, d_model=8, d_kv=8, d_ff=8, num_layers=1)
    with pytest.raises(ValueError, match="cannot quantize this model's cache"):
        run(transformers.T5ForConditionalGeneration(config), prompt("cpu"), bos_token_id=1, **INT8)
