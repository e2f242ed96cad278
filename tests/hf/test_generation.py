"""`generate` on an optimized model gives what transformers' own path gives."""

import concurrent.futures
import copy
import functools
import threading

import generation
import pytest
from generation import MODELS, OWN, RECORD, assert_ran, assert_same, compare, prompt, run


@pytest.fixture(scope="module")
def pairs(transformers):
    return functools.cache(generation.pair)


@pytest.fixture
def llama(pairs, torch_device):
    return pairs("llama", torch_device)


@pytest.fixture(params=["mistral", "gemma2"])
def sliding(request, pairs, torch_device):
    """With SDPA and with eager attention, and a window of 12."""
    return (*pairs(request.param, torch_device), MODELS[request.param][2])


@pytest.mark.parametrize("name", MODELS)
def test_each_family(pairs, torch_device, name):
    """Far enough to pass every window and RoPE threshold, and then from the start again."""
    fast, plain = pairs(name, torch_device)
    compare(fast, plain, prompt(torch_device, padding=3), MODELS[name][2], steps=20)
    path = OWN if name == "bloom" else RECORD  # a dynamic RoPE is fixed up to its threshold
    compare(fast, plain, prompt(torch_device, 1, 3), path, steps=4)


def _errors_on_the_same_tokens(torch, fast, plain, inputs):
    """Rounding may change a token, so transformers is made to follow the same ones."""
    found = run(fast, inputs, 6)

    def follow(ids, scores):
        return scores.scatter(1, found.sequences[:, ids.shape[1], None], 1e9)

    expected = run(plain, inputs, 6, logits_processor=[follow])
    ours, theirs = torch.stack(found.logits), torch.stack(expected.logits)
    return (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("llama", "bfloat16", {"nested": True}),
        ("llama-biases", "float16", {"format": "fp4"}),
        ("llama", "float16", {"format": "int8"}),
        ("qwen3", "bfloat16", {"skip": ["k_proj", "down_proj"]}),
        ("qwen3-moe", "bfloat16", {}),
        ("llama", "bfloat16", {"format": "int3"}),
        ("gemma3", "bfloat16", {}),
        ("qwen3.5", "bfloat16", {}),
        ("glm-flash", "float16", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [1, 16, 33])
def test_16_bits(transformers, torch, pairs, torch_device, name, dtype, options, batch):
    fast, plain = generation.pair(name, torch_device, dtype, **options)
    errors = _errors_on_the_same_tokens(torch, fast, plain, prompt(torch_device, batch))
    assert_ran(fast, MODELS[name][2])
    # A token near a tie may go to another expert, and a head near zero is normalized.
    is_touchy = MODELS[name][1].keys() & {"num_experts", "linear_key_head_dim"}
    assert (errors.median() if is_touchy else errors.max()) < 0.05


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5", "glm-flash", "diffllama"])
def test_float32_norms_under_autocast(hf, torch, pairs, torch_device, name):
    """As after `prepare_model_for_kbit_training`: the keys are float32, and the values are not."""
    (fast, plain), inputs = pairs(name, torch_device), prompt(torch_device, padding=2)
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
        errors = _errors_on_the_same_tokens(torch, fast, plain, inputs)
    assert errors.median() < 0.05
    assert_ran(fast, RECORD)
    assert ("fixed size" in hf.explain(fast).splitlines()[-1]) == (name == "diffllama")
    assert name != "llama" or "transformers read the prompt" not in hf.explain(fast)


@pytest.mark.parametrize("name", ["glm-flash", "diffllama"])
def test_inside_inference_mode_and_then_outside(hf, torch, torch_device, name):
    """These leave operations to PyTorch, whose tensors are made by the first replay."""
    models = generation.pair(name, torch_device)
    for is_inside in (True, False, True):
        with torch.inference_mode(is_inside):
            compare(*models, prompt(torch_device), steps=4)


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


@pytest.mark.parametrize("least", [{}, {"min_new_tokens": 5}, {"min_length": 13}], ids=str)
def test_plain_greedy_search_takes_one_launch(torch, llama, torch_device, monkeypatch, least):
    options = prompt(torch_device, 4) | {"max_new_tokens": 30, "eos_token_id": list(range(2, 60))}
    expected = llama[1].generate(**options, **least)
    monkeypatch.setattr(torch.Tensor, "argmax", None)
    assert torch.equal(llama[0].generate(**options, **least), expected)


def test_sampling_draws_no_number_past_the_stop(torch, llama, torch_device):
    draws = []
    for model in llama:
        done = run(model, prompt(torch_device), 40, do_sample=True, eos_token_id=list(range(2, 70)))
        draws.append((done.sequences, torch.rand(3, device=torch_device)))
    assert_ran(llama[0], RECORD)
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
    assert_ran(fast, RECORD)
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
    assert_ran(llama[0], RECORD)
    assert texts[0] == texts[1]


def test_inputs_embeds(llama, torch_device):
    inputs = prompt(torch_device, padding=2)
    inputs["inputs_embeds"] = llama[0].get_input_embeddings()(inputs.pop("input_ids")).detach()
    compare(*llama, inputs)


def test_very_few_tokens(llama, torch_device):
    compare(*llama, prompt(torch_device, 1, 1), steps=2)
    assert_same(*(run(model, prompt(torch_device, 1, 1), 1) for model in llama))


def test_inference_mode_comes_and_goes(torch, transformers, torch_device):
    fast, plain = generation.pair("llama", torch_device)
    with torch.inference_mode():
        compare(fast, plain, prompt(torch_device))
    compare(fast, plain, prompt(torch_device), do_sample=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_attentions": True}, "output_attentions is set"),
        ({"use_cache": False}, "it uses no cache"),
    ],
    ids=["attentions", "no cache"],
)
def test_what_takes_the_own_path(llama, torch_device, options, reason):
    compare(*llama, prompt(torch_device), f"{OWN}: {reason}", **options)
    compare(*llama, prompt(torch_device))


def test_a_criterion_sees_the_cache_that_was_passed(transformers, torch, llama, torch_device):
    for model in llama:
        cache = transformers.DynamicCache(config=model.config)

        def is_full(ids, scores, cache=cache):
            return torch.full((2,), cache.get_seq_length() >= 12, device=ids.device)

        found = run(
            model, prompt(torch_device), 40, past_key_values=cache, stopping_criteria=[is_full]
        )
        assert len(found.logits) == 6
    assert_ran(llama[0], RECORD)


@pytest.mark.parametrize("name", ["qwen3.5", "mamba2"])
def test_recurrent_state_is_carried_between_turns(torch, pairs, torch_device, name):
    """The first turn stops early, so a step that ran ahead must not count."""
    fast, plain = pairs(name, torch_device)
    first = {"input_ids": prompt(torch_device, 1)["input_ids"]}
    stop = int(run(plain, first, 5).sequences[0, -1])
    results = []
    for model in (fast, plain):
        turn = run(model, first, 30, eos_token_id=stop)
        cache = {
            "cache_params" if name == "mamba2" else "past_key_values": generation.cache_of(turn)
        }
        results.append(run(model, {"input_ids": turn.sequences}, 6, **cache))
    assert_ran(fast, RECORD)
    assert_same(*results)


@pytest.mark.parametrize(
    "name", ["mistral", "qwen3.5-moe", "gemma4", "glm-flash", "gpt-oss", "qwen3-moe"]
)
def test_prompts_of_any_length_share_a_record(transformers, torch_device, name):
    from fewbits.hf import explain
    from fewbits.hf._generation import records

    floats = {"gemma4": ["self_attn"], "qwen3-moe": ["experts"]}.get(name, [])
    fast, plain = generation.pair(name, torch_device, skip=floats)
    if "experts" in floats:  # on a GPU, transformers' default divides by the number of tokens
        fast.set_experts_implementation("grouped_mm")
    for length in (40, 5, 64, 131, 11, 12, 13, 33):
        compare(fast, plain, prompt(torch_device, 1, length), steps=3)
    assert "transformers read the prompt" not in explain(fast)
    (record,) = records.of(fast).prompts.records
    assert record.free.least == 2
    assert record.free.most > 4096


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "gemma4"])
def test_hidden_states(torch, pairs, torch_device, name):
    options = {"output_hidden_states": True, "eos_token_id": list(range(2, 40))}
    found, expected = compare(*pairs(name, torch_device), prompt(torch_device), **options)
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        ours, theirs = torch.stack(ours), torch.stack(theirs)
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()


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
            assert_ran(fast, RECORD)
        return scores

    results.append(run(fast, inputs, logits_processor=[interrupt]))
    assert_ran(fast, RECORD)
    assert len(results) == 2
    for result in results:
        assert_same(result, run(plain, inputs))


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_threads_each_get_their_own_tokens(hf, torch_device, name):
    fast, plain = generation.pair(name, torch_device)
    prompts = [prompt(torch_device, 1, length) for length in range(5, 17)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(functools.partial(run, fast), prompts))
    assert_ran(fast, RECORD)
    for inputs, result in zip(prompts, results, strict=True):
        assert_same(result, run(plain, inputs))
