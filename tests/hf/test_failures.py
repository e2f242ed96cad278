"""What fails while a step is set up or run costs speed, or raises. It gives no wrong token."""

import itertools
import threading

import generation
import pytest
from generation import OWN, compare, prompt


def test_running_out_of_memory_falls_back(warm, torch_device, monkeypatch):
    from fewbits.hf._generation.step import Step

    def fail(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Step, "__init__", fail)
        compare(*warm, prompt(torch_device, 3), f"{OWN}: memory ran out", do_sample=True)
    compare(*warm, prompt(torch_device, 3))


def test_a_step_that_runs_out_halfway_is_not_taken_again(torch, torch_device, monkeypatch):
    """Its recurrent layers have had the token already."""
    from fewbits._record.replay import Replay
    from fewbits.hf._generation.step import Step

    def fail(stream):
        raise torch.OutOfMemoryError

    def third_fails(step, tokens):
        if next(runs) == 2:
            step.replay._calls.append(fail)
        return own(step, tokens)

    own, runs = Step.run, itertools.count()
    monkeypatch.setattr(Step, "run", third_fails)
    monkeypatch.setattr(Replay, "capture", lambda _: None)
    fast, plain = generation.pair("qwen3.5", torch_device)
    with pytest.raises(torch.OutOfMemoryError):
        compare(fast, plain, prompt(torch_device))
    compare(fast, plain, prompt(torch_device))


def test_a_static_cache_that_is_half_updated_is_not_used(torch, torch_device, monkeypatch):
    from fewbits.hf._generation import kv_cache

    def fail(*arguments):
        del layers[-1].update
        raise torch.OutOfMemoryError

    def last_layer_fails_once(loan, steps):
        if loan.length == 20 and not layers:
            layers.extend(loan._layers)
            layers[-1].update = fail
        count(loan, steps)

    count, layers = kv_cache.Loan.count, []
    monkeypatch.setattr(kv_cache.Loan, "count", last_layer_fails_once)
    monkeypatch.setattr(kv_cache, "_LEAST_ROOM", 4)
    arguments = *generation.pair("mistral", torch_device), prompt(torch_device, length=14)
    with pytest.raises(torch.OutOfMemoryError):
        compare(*arguments, cache_implementation="static", disable_compile=True)
    compare(*arguments, cache_implementation="static", disable_compile=True)


def test_a_fault_in_planning_costs_only_speed(warm, torch_device, monkeypatch):
    monkeypatch.setattr("fewbits._record.schedule.lower", None)
    compare(*warm, prompt(torch_device, 3), f"{OWN}: the model does something that fewbits did")


def test_a_capture_takes_no_work_of_other_threads(torch, on_gpu, torch_device, monkeypatch):
    from fewbits._record import replay

    counts, capture = torch.zeros(80, device=torch_device), replay._capture

    def count():
        for index in range(len(counts)):
            with torch.cuda.stream(torch.cuda.Stream(priority=-(index % 2))):
                counts[index] += 1

    def beside_a_thread(graph, work):
        thread = threading.Thread(target=count)
        capture(graph, lambda: (work(), thread.start(), thread.join()))

    monkeypatch.setattr(replay, "_capture", beside_a_thread)
    model = generation.load("llama", torch_device)
    generation.run(model, generation.prompt(torch_device))
    torch.cuda.synchronize()
    assert counts.tolist() == [1] * len(counts)


def test_a_failed_capture_costs_only_the_graph(hf, torch, on_gpu, warm, torch_device, monkeypatch):
    from fewbits._record.replay import Replay

    def synchronizing(self):
        own(self)
        torch.cuda.current_stream().synchronize()

    own = Replay.run
    monkeypatch.setattr(Replay, "run", synchronizing)
    compare(*warm, prompt(torch_device, 3), do_sample=True)
    assert "CUDA graph" not in hf.explain(warm[0])
