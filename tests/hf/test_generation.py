"""`generate` on an optimized model gives what transformers' own path gives."""

import copy
import functools
import threading

import generation
import pytest
from generation import FUSED, MODELS, OWN, REPLAYED, assert_ran, assert_same, compare, prompt, run


@pytest.fixture(scope="module")
def pairs(transformers):
    return functools.cache(generation.pair)


@pytest.fixture
def llama(pairs, torch_device):
    return pairs("llama", torch_device)


@pytest.fixture(params=["mistral", "gemma2"])
def sliding(request, pairs, torch_device):
    """One model for each kind of step, with a window of 12."""
    return (*pairs(request.param, torch_device), MODELS[request.param][2])


@pytest.mark.parametrize("name", MODELS)
def test_each_family(pairs, torch_device, name):
    """Far enough to pass every window and RoPE threshold, and then from the start again."""
    fast, plain = pairs(name, torch_device)
    compare(fast, plain, prompt(torch_device, padding=3), MODELS[name][2], steps=20)
    compare(fast, plain, prompt(torch_device, 1, 3), MODELS[name][2], steps=4)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("llama", "bfloat16", {"nested": True}),
        ("llama-biases", "float16", {"format": "fp4"}),
        ("llama", "float16", {"format": "int8"}),
        ("qwen3", "bfloat16", {"skip": ["k_proj", "down_proj"]}),
        ("qwen3-moe", "bfloat16", {}),
        ("gemma3", "bfloat16", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [1, 16, 33])
def test_16_bits(transformers, torch, pairs, torch_device, name, dtype, options, batch):
    """Rounding may change a token, so transformers is made to follow the same ones."""
    fast, plain = generation.pair(name, torch_device, dtype, **options)
    inputs = prompt(torch_device, batch)
    found = run(fast, inputs, 6)
    assert_ran(fast, MODELS[name][2])

    def follow(ids, scores):
        return scores.scatter(1, found.sequences[:, ids.shape[1], None], 1e9)

    expected = run(plain, inputs, 6, logits_processor=[follow])
    ours, theirs = torch.stack(found.logits), torch.stack(expected.logits)
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    # A token near a tie may go to another expert.
    assert (errors.median() if "moe" in name else errors.max()) < 0.05


def test_the_cache_grows(sliding, torch_device):
    fast, plain, path = sliding
    found, expected = compare(fast, plain, prompt(torch_device, padding=2), path, steps=270)
    for ours, theirs in zip(
        *(generation.cache_of(x).layers for x in (found, expected)), strict=True
    ):
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert (ours.keys - theirs.keys).abs().max() < 0.02
        assert (ours.values - theirs.values).abs().max() < 0.02


@pytest.mark.parametrize("length", [5, 20])
def test_a_static_cache(sliding, torch_device, length):
    fast, plain, path = sliding
    inputs = prompt(torch_device, length=length, padding=2)
    found = run(fast, inputs, 15, cache_implementation="static")
    assert_ran(fast, path)
    assert_same(found, run(plain, inputs, 15))
    assert type(generation.cache_of(found)).__name__ == "StaticCache"
    assert int(generation.cache_of(found).get_seq_length()) == length + 14


@pytest.mark.parametrize("kind", ["returned", "plain", "static"])
def test_a_cache_carried_between_turns(transformers, torch, sliding, torch_device, kind):
    """The first turn ends early, and the second leaves a hole in the mask."""
    fast, plain, path = sliding
    first, more = prompt(torch_device, padding=2), prompt(torch_device, length=4, padding=1)
    stops = run(plain, first, 9).sequences[:, -1].tolist()
    results = []
    for model in (fast, plain):
        cache = {"returned": None, "plain": transformers.DynamicCache()}.get(kind)
        if kind == "static":
            cache = transformers.StaticCache(config=model.config, max_cache_len=64)
        turn = run(model, first, 30, eos_token_id=stops, past_key_values=cache)
        cache = generation.cache_of(turn)
        assert int(cache.get_seq_length()) == turn.sequences.shape[1] - 1
        answered = torch.ones_like(turn.sequences[:, 7:])
        inputs = {
            "input_ids": torch.cat([turn.sequences, more["input_ids"]], 1),
            "attention_mask": torch.cat(
                [first["attention_mask"], answered, more["attention_mask"]], 1
            ),
        }
        results.append(run(model, inputs, 10, past_key_values=cache))
    assert_ran(fast, path)
    assert_same(*results)


@pytest.mark.parametrize("implementation", [None, "static"])
def test_results_are_never_overwritten(torch, llama, torch_device, implementation):
    options = {"output_scores": True, "cache_implementation": implementation}
    first = run(llama[0], prompt(torch_device), **options)
    tensors = [first.sequences, *first.scores, *first.logits]
    tensors += [
        x for layer in generation.cache_of(first).layers for x in (layer.keys, layer.values)
    ]
    before = copy.deepcopy(tensors)
    run(llama[0], prompt(torch_device, length=6), **options)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
        {"do_sample": True, "top_k": 5, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [7, 9]]},
        {"min_new_tokens": 9, "eos_token_id": list(range(2, 60))},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: next(iter(options)) + str(len(options)),
)
def test_options(torch, llama, torch_device, options):
    compare(*llama, prompt(torch_device, 1 if "guidance_scale" in options else 2), **options)


def test_sampling_draws_no_number_past_the_stop(torch, llama, torch_device):
    draws = []
    for model in llama:
        done = run(model, prompt(torch_device), 40, do_sample=True, eos_token_id=list(range(2, 70)))
        draws.append((done.sequences, torch.rand(3, device=torch_device)))
    assert_ran(llama[0], FUSED)
    steps = draws[0][0].shape[1] - 7
    assert steps < 40
    assert torch.equal(draws[0][0], draws[1][0])
    run(llama[1], prompt(torch_device), steps, do_sample=True)
    assert torch.equal(draws[0][1], torch.rand(3, device=torch_device))


def test_callbacks_see_each_token_once(torch, llama, torch_device):
    fast, plain = llama
    inputs = prompt(torch_device)
    whole = run(plain, inputs, 20).sequences
    lengths, judged, streamed = [], [], []

    def processor(ids, scores):
        lengths.append(ids.shape[1])
        return scores

    def criterion(ids, scores):
        judged.append(ids.shape[1])
        return torch.tensor([False, ids.shape[1] == 13], device=ids.device)

    class Streamer:
        put = streamed.append

        def end(self):
            streamed.append("end")

    callbacks = {"logits_processor": [processor], "stopping_criteria": [criterion]}
    found = run(fast, inputs, 20, eos_token_id=int(whole[0, 7]), streamer=Streamer(), **callbacks)
    assert_ran(fast, FUSED)
    expected = whole[:, :13].clone()
    expected[0, 8:] = 0
    assert torch.equal(found.sequences, expected)
    assert (lengths, judged) == (list(range(7, 13)), list(range(8, 14)))
    assert streamed.pop() == "end"
    assert torch.equal(torch.column_stack(streamed), expected.cpu())


def test_an_error_in_a_callback_leaves_the_model_usable(llama, torch_device):
    def fail(ids, scores):
        return scores if ids.shape[1] < 10 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        run(llama[0], prompt(torch_device), logits_processor=[fail])
    compare(*llama, prompt(torch_device))


def test_stop_strings_and_pipelines(transformers, need, llama, torch_device):
    tokenizers = need("tokenizers")
    letters = tokenizers.models.BPE({chr(code): code for code in range(256)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    inputs = prompt(torch_device, 1)
    stop = "".join(map(chr, run(llama[1], inputs).sequences[0, 11:13].tolist()))
    found, _ = compare(*llama, inputs, stop_strings=[stop], tokenizer=tokenizer)
    assert found.sequences.shape[1] <= 13
    texts = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer)(
            "Once", max_new_tokens=8, do_sample=False
        )
        for model in llama
    ]
    assert_ran(llama[0], FUSED)
    assert texts[0] == texts[1]


def test_inputs_embeds(llama, torch_device):
    inputs = prompt(torch_device, padding=2)
    inputs["inputs_embeds"] = llama[0].get_input_embeddings()(inputs.pop("input_ids")).detach()
    compare(*llama, inputs)


@pytest.mark.parametrize("steps", [1, 2])
def test_very_few_tokens(llama, torch_device, steps):
    compare(*llama, prompt(torch_device, 1, 1), steps=steps)


def test_inference_mode_comes_and_goes(torch, transformers, torch_device):
    fast, plain = generation.pair("llama", torch_device)
    with torch.inference_mode():
        compare(fast, plain, prompt(torch_device))
    compare(fast, plain, prompt(torch_device), do_sample=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"use_cache": False}, "it uses no cache"),
    ],
    ids=["hidden states", "no cache"],
)
def test_what_takes_the_own_path(llama, torch_device, options, reason):
    compare(*llama, prompt(torch_device), f"{OWN}: {reason}", **options)
    compare(*llama, prompt(torch_device))


def test_beams(torch, llama, torch_device):
    found, expected = (
        m.generate(**prompt(torch_device), max_length=14, num_beams=3) for m in llama
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_second_thread(torch, transformers, torch_device, name):
    """It runs whole while the first is in the middle of its call."""
    fast, plain = generation.pair(name, torch_device)
    inputs, results = prompt(torch_device), []

    def interrupt(ids, scores):
        if ids.shape[1] == 10:
            thread = threading.Thread(target=lambda: results.append(run(fast, inputs)))
            thread.start()
            thread.join()
        return scores

    results.append(run(fast, inputs, logits_processor=[interrupt]))
    assert_ran(fast, f"{OWN}: another call is using the model")
    assert len(results) == 2
    for result in results:
        assert_same(result, run(plain, inputs))


def test_replayed_steps_leave_the_model_as_it_was(pairs, torch_device):
    fast, plain = pairs("granite", torch_device)
    compare(fast, plain, prompt(torch_device), REPLAYED)
    assert fast.config._attn_implementation == plain.config._attn_implementation
    assert not any(module._forward_hooks for module in fast.modules())
