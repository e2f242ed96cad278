"""transformers' continuous batching runs from a record, and gives what its own path does."""

import threading
import time
from unittest import mock

import generation
import pytest
from generation import OWN, RECORD, assert_ran, pair

CALL = "continuous batching"


@pytest.fixture(autouse=True)
def _newer_transformers(transformers, monkeypatch):
    from transformers.generation.continuous_batching import cache

    if not hasattr(cache, "hook_cached_tensor_meta"):
        pytest.skip("its attention functions update the paged cache themselves")
    monkeypatch.setattr("gc.collect", lambda: 0)  # each manager's end would take a second


def _prompts(*lengths):
    return [generation.prompt("cpu", 1, length)["input_ids"][0].tolist() for length in lengths]


def _settings(sampling=None, **options):
    import transformers

    cache = {"num_blocks": 96, "page_size": 4, "max_batch_tokens": 24, "seed": 0}
    return {
        "generation_config": transformers.GenerationConfig(
            **{"do_sample": False, "eos_token_id": -1} | (sampling or {})
        ),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            **cache | {"return_logprobs": True, "use_async_batching": False} | options
        ),
    }


def _run(model, prompts, **options):
    """Requests end one by one. All are queued first, so that the batches are always the same."""
    manager = model.init_continuous_batching(**_settings(**options))
    for index, prompt in enumerate(prompts):
        manager.add_request(prompt, str(index), max_new_tokens=14 - 2 * index)
    manager.start()
    manager.stop()
    results = sorted(manager.output_router.output_queue.queue, key=lambda each: each.request_id)
    assert len(results) >= len(prompts)
    assert not any(each.error for each in results)
    return results


def _assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.generated_tokens == theirs.generated_tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=5e-3)


def _compare(fast, plain, prompts, path=RECORD, **options):
    _assert_same(*(_run(model, prompts, **options) for model in (fast, plain)))
    assert_ran(fast, path, CALL)


@pytest.fixture
def steps(monkeypatch):
    """For each step that ran from a record: its tokens, and whether a kernel read the pages."""
    from fewbits.hf._generation.batching import Engine

    seen, forward, replay = [], Engine.forward, Engine.replay

    def replaying(engine, record, given, recurs):
        engine.names = {launch.name for launch in record.schedule.body.launches}
        return replay(engine, record, given, recurs)

    def counting(engine, model, given, goes_on):
        seen.append(None)
        logits = forward(engine, model, given, goes_on)
        seen[-1] = given["input_ids"].shape[1], "attend" in engine.names
        return logits

    monkeypatch.setattr(Engine, "replay", replaying)
    monkeypatch.setattr(Engine, "forward", counting)
    return seen


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gemma4-own-kv", "gpt-oss"])
def test_every_step_is_from_a_record(hf, torch_device, steps, name):
    """Prompts come in chunks, beside tokens that are being decoded, and outgrow any window."""
    _compare(*pair(name, torch_device), _prompts(1, 30, 5, 17))
    assert None not in steps
    assert {(24, False), (4, True), (2, True), (1, True)} <= set(steps)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt-oss"])
def test_16_bits_with_the_default_settings(hf, torch, torch_device, steps, name):
    """On a GPU, the host is a step ahead, and neither a prompt nor a step has a mask."""
    from fewbits.hf._generation import pages

    fast, plain = pair(name, torch_device, "bfloat16")
    prompts, on_gpu = _prompts(1, 30, 5, 17), torch_device != "cpu"
    with (
        mock.patch.object(pages, "_attend_packed", wraps=pages._attend_packed) as packed,
        mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as replayed,
    ):
        replayed.side_effect = torch._C._CUDAGraph.replay if on_gpu else None
        results = _run(fast, prompts, use_async_batching=None)
    assert None not in steps
    assert (packed.called, replayed.called) == (on_gpu and name != "gpt-oss", on_gpu)
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + result.generated_tokens], device=torch_device)
        odds = plain(ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
        expected = odds.gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
        errors.append((expected - torch.tensor(result.logprobs)).abs().median())
    assert max(errors) < 0.1


def test_a_manager_has_no_masks_unless_its_user_asks_for_graphs(hf, torch_device):
    from fewbits.hf._generation import managers

    model = generation.load("llama", torch_device)
    with model.continuous_batching_context_manager(**_settings()) as manager:
        _answer(manager, [5, 6], 2)
        assert manager.batch_processor.inputs_and_outputs.attention_mask is None
        assert not manager.continuous_batching_config.auto_switch_to_flash
    assert model.config._attn_implementation == "sdpa"
    settings = _settings(use_cuda_graph=True)["continuous_batching_config"]
    assert managers.settings_for(model, settings) is settings


def test_generate_batch_gives_the_tokens_of_generate(hf, torch, torch_device):
    model, prompts = generation.load("qwen3", torch_device), _prompts(9, 3, 12)
    results = model.generate_batch(prompts, max_new_tokens=8, **_settings())
    assert_ran(model, RECORD, CALL)
    for prompt, result in zip(prompts, results.values(), strict=True):
        alone = model.generate(torch.tensor([prompt], device=torch_device), max_new_tokens=8)
        assert alone[0].tolist() == prompt + result.generated_tokens


def test_sampling_with_shared_prefixes_and_forks(hf, torch_device):
    (start,) = _prompts(26)
    sampling = {"do_sample": True, "top_k": 30, "temperature": 0.8, "num_return_sequences": 2}
    _compare(*pair("llama", torch_device), [[*start, 7], [*start, 8, 9]], sampling=sampling)


def test_requests_that_outgrow_the_cache_wait_their_turn(hf, torch_device):
    _compare(*pair("llama", torch_device), _prompts(11, 12, 13), num_blocks=12)


@pytest.fixture
def adapted(hf, peft, torch, torch_device):
    """A pair of models, as PEFT holds them."""
    models = []
    for model in pair("llama", torch_device):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        models.append(peft.get_peft_model(model, config).base_model)
    return models


def _answer(manager, prompt, tokens):
    manager.add_request(prompt, max_new_tokens=tokens)
    return manager.get_result(timeout=60)


def test_a_change_between_two_requests_is_seen(adapted):
    """Even by a prompt of one token, whose first step looks like any other."""
    results = [], []
    for model, answers in zip(adapted, results, strict=True):
        with model.model.continuous_batching_context_manager(**_settings()) as manager:
            answers.append(_answer(manager, [5], 4))
            model.disable_adapter_layers()
            answers.append(_answer(manager, [5], 4))
    _assert_same(*results)
    assert results[0][0].logprobs != results[0][1].logprobs
    assert_ran(adapted[0], RECORD, CALL)


def test_a_change_during_a_pause_is_seen(adapted):
    def answer(model):
        def change():
            with manager.pause():
                model.disable_adapter_layers()

        def step():
            own_step()
            if manager.current_batch == 4:
                threading.Thread(target=change).start()
                while not manager.background_thread_status.is_pause_requested():
                    time.sleep(0.001)

        with model.model.continuous_batching_context_manager(**_settings()) as manager:
            own_step, manager._generation_step = manager._generation_step, step
            return [_answer(manager, [5, 6, 7], 10)]

    _assert_same(*map(answer, adapted))
    assert_ran(adapted[0], RECORD, CALL)


def test_a_hook_that_computes_is_recorded_and_one_with_an_effect_runs(hf, torch_device):
    models, calls = pair("llama", torch_device), []
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(lambda module, given, out: 3 * out)
    _compare(*models, _prompts(6, 4))
    for model in models:
        model.model.norm.register_forward_hook(lambda module, given, out: calls.append(module))
    _compare(*models, _prompts(6, 4), OWN)
    assert calls.count(models[0].model.norm) >= calls.count(models[1].model.norm) > 14


def test_a_registered_attention_is_not_taken_for_the_stock_one(
    hf, transformers, torch_device, monkeypatch
):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    stock, models = functions["sdpa"], pair("llama", torch_device)
    _compare(*models, _prompts(6, 4))

    def sharper(module, q, *arguments, **named):
        return stock(module, 3 * q, *arguments, **named)

    monkeypatch.setitem(functions._global_mapping, "sdpa", sharper)
    _compare(*models, _prompts(6, 4), OWN)


@pytest.mark.parametrize("name", ["glm-flash", "llama-dynamic-rope"])
def test_what_has_no_record_takes_the_own_path(hf, torch_device, name):
    _compare(*pair(name, torch_device), _prompts(9, 4), OWN)


def test_a_runner_that_captures_or_compiles_gets_the_model_itself(hf, torch_device, monkeypatch):
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False)
    _compare(*pair("llama", torch_device), _prompts(9, 4), f"{OWN}: it captures")


def test_attention_that_the_kernel_does_not_know(hf, torch_device, steps, monkeypatch):
    monkeypatch.setattr("fewbits.hf._generation.pages._sees_only_its_mask", lambda *_: False)
    _compare(*pair("gemma3", torch_device), _prompts(1, 30, 5))
    assert None not in steps


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "lfm2"])
def test_a_model_with_no_paged_cache(hf, torch, transformers, torch_device, name):
    """Each prompt gets what it would alone, in whichever batch, and ends by itself."""
    (fast, plain), prompts = pair(name, torch_device), _prompts(5, 17, 1, 10, 30)
    options = {"max_new_tokens": 10, "repetition_penalty": 1.3}

    def alone(prompt, end):
        ids = torch.tensor([prompt], device=torch_device)
        given = {"attention_mask": torch.ones_like(ids), "eos_token_id": end}
        return plain.generate(ids, **given, **options)[0, len(prompt) :].tolist()

    end = fast.generation_config.eos_token_id = alone(prompts[1], None)[3]
    settings = transformers.ContinuousBatchingConfig(max_requests_per_batch=3)
    for given in (end, -1):
        config = transformers.GenerationConfig(eos_token_id=given, **options)
        results = fast.generate_batch(prompts, config, settings, record_timestamps=True)
        assert_ran(fast, RECORD)
        assert list(results) == [f"req_{n}" for n in range(5)]
        for prompt, result in zip(prompts, results.values(), strict=True):
            assert result.generated_tokens == alone(prompt, end if given == end else None)
            assert result.is_finished()
            assert len(result.timestamps) == len(result.generated_tokens)
    config.update(do_sample=True, num_return_sequences=2)
    results = fast.generate_batch(prompts[:1], config, max_new_tokens=4)
    assert {key: len(each.generated_tokens) for key, each in results.items()} == {
        "req_0__child#0": 4,
        "req_0": 4,
    }
    with pytest.raises(ValueError, match="no return_logprobs"):
        fast.generate_batch(prompts, **_settings())


def test_a_model_that_would_read_padding_gets_none(hf, transformers):
    import every_architecture

    model = every_architecture.quantized(every_architecture.make("recurrent_gemma"), "cpu")
    config = transformers.GenerationConfig(max_new_tokens=2)
    with mock.patch.object(hf.optimize(model), "generate", wraps=model.generate) as generate:
        model.generate_batch([[5, 6], [7, 8, 9], [3, 4]], config)
    batches = [call.args[0].tolist() for call in generate.call_args_list if call.args]
    assert batches[-2:] == [[[7, 8, 9]], [[5, 6], [3, 4]]]
