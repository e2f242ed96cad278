"""What only a GPU has: streams, graphs, a learning rate on the device, and paged state."""

import fewbits as fb
import numpy as np
import pytest
from optimizer_reference import NAMES, assert_same_tensors, normal, run

SHAPES = [(100, 130), (3,)]


@pytest.fixture
def cuda(gpu_place, torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch makes the streams and graphs")
    return torch.cuda


def make(count):
    rng = np.random.default_rng(0)
    return normal(rng, SHAPES), [normal(rng, SHAPES) for _ in range(count)]


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("name", NAMES)
def test_paged_state_gives_the_same_bytes(gpu_place, name, bits):
    start, steps = make(3)
    paged, paged_state = run(gpu_place, name, start, steps, bits=bits, paged=True)
    plain, plain_state = run(gpu_place, name, start, steps, bits=bits)
    assert_same_tensors(dict(enumerate(paged)), dict(enumerate(plain)))
    tensors = plain_state.to_dict()
    assert_same_tensors(
        {**paged_state.to_dict(), "optimizer.config": tensors["optimizer.config"]}, tensors
    )


def test_paged_state_and_a_step_take_next_to_no_device_memory(cuda, torch):
    param = torch.ones(1 << 24, device="cuda")
    grad, before = param.clone(), cuda.memory_allocated()
    cuda.reset_peak_memory_stats()
    fb.optim.step(fb.optim.init("lamb", [param], paged=True), [param], [grad])
    assert cuda.max_memory_allocated() - before < param.nbytes / 50
    assert (param < 1).all()


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("name", ["adamw", "ademamix", "lamb"])
def test_a_captured_step_follows_its_count_and_its_learning_rate(
    gpu_place, cuda, torch, name, paged
):
    start, (grads,) = make(1)
    grads = [gpu_place.put(grad) for grad in grads]
    eager, replayed = ([gpu_place.put(param) for param in start] for _ in range(2))
    eager_state, state = fb.optim.init(name, eager), fb.optim.init(name, replayed, paged=paged)
    lr, graph = torch.zeros((), device="cuda"), cuda.CUDAGraph()
    with cuda.graph(graph):
        fb.optim.step(state, replayed, grads, lr=lr, stream=cuda.current_stream())
    for rate in (0.5, 0.25, 0.125):
        lr.fill_(rate)
        graph.replay()
        fb.optim.step(eager_state, eager, grads, lr=rate)
    cuda.synchronize()
    for actual, expected in zip(replayed, eager, strict=True):
        np.testing.assert_array_equal(gpu_place.get(actual), gpu_place.get(expected))
    assert list(state.to_dict()["optimizer.steps"]) == [3, 3]


def test_a_step_keeps_its_place_on_a_side_stream(cuda, torch):
    param, grad = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    state, side = fb.optim.init("lion", [param]), cuda.Stream()
    cuda.synchronize()
    with cuda.stream(side):
        cuda._sleep(10**7)
        grad.fill_(1)
        fb.optim.step(state, [param], [grad], lr=1)
    assert state.to_dict(stream=side)["optimizer.steps"] == 1
    assert (param == -1).all()


def test_state_follows_its_parameters_to_another_device(gpu_place):
    start, steps = make(2)
    params, state = run(gpu_place, "adam", start, steps[:1], bits=32, paged=True)
    fb.optim.step(state, params, steps[1])
    expected, _ = run(gpu_place, "adam", start, steps, bits=32)
    np.testing.assert_allclose(params[0], expected[0], atol=1e-6)


def test_mixed_devices_are_refused(gpu_place):
    start, (grads,) = make(1)
    params = [gpu_place.put(param) for param in start]
    with pytest.raises(ValueError, match=r"grads\[0\] is on cpu"):
        fb.optim.step(fb.optim.init("adam", params), params, grads)
