"""fb.optim as an interface: array libraries, stored state and wrong arguments."""

import copy
import json
import pickle
import tracemalloc

import fewbits as fb
import numpy as np
import pytest
import stand_in
from optimizer_reference import CASES, assert_same_tensors, case_id, normal, reference_step, run

SHAPES = [(20, 30), (), (0,), (5,)]


def make(seed=0, count=4):
    rng = np.random.default_rng(seed)
    return normal(rng, SHAPES), [normal(rng, SHAPES) for _ in range(count)]


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_every_array_library_steps_in_place(place, name):
    start, steps = make(count=1)
    params, _ = run(place, name, start, steps, lr=0.1)
    for param, before, grad in zip(params, start, steps[0], strict=True):
        np.testing.assert_allclose(param, reference_step(name, before, grad, {}, 1, 0.1), atol=1e-6)


def resume(place, state, params, steps, **options):
    params = [place.put(param) for param in params]
    for grads in steps:
        fb.optim.step(state, params, [place.put(grad) for grad in grads], **options)
    return [place.get(param) for param in params]


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(("name", "options"), CASES[2::2], ids=case_id)
def test_state_resumes_bit_for_bit(backend, name, options, bits):
    start, steps = make()
    expected, whole = run(backend, name, start, steps, bits=bits, **options)
    halfway, state = run(backend, name, start, steps[:2], bits=bits, **options)
    state = fb.optim.State.from_dict(state.to_dict())
    params = resume(backend, state, halfway, steps[2:], **options)
    assert_same_tensors(dict(enumerate(params)), dict(enumerate(expected)))
    assert_same_tensors(state.to_dict(), whole.to_dict())


@pytest.mark.parametrize("paged", [False, True])
def test_state_goes_through_a_file_beside_the_weights(place, tmp_path, paged):
    start, steps = make()
    expected, _ = run(place, "adamw", start, steps)
    halfway, state = run(place, "adamw", start, steps[:2], paged=paged)
    fb.save(tmp_path / "run.safetensors", {"weight": halfway[0], **state.to_dict("adam")})
    state = fb.optim.State.from_dict(fb.load(tmp_path / "run.safetensors"), "adam")
    assert (state.optimizer, state.bits, state.paged) == ("adamw", 8, paged)
    params = resume(place, state, halfway, steps[2:])
    assert_same_tensors(dict(enumerate(params)), dict(enumerate(expected)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_snapshot_or_a_copy_does_not_follow_the_state(backend, clone):
    start, steps = make()
    params, state = run(backend, "adam", start, steps[:2])
    snapshot, other = state.to_dict(), clone(state)
    loaded = fb.optim.State.from_dict(snapshot)
    for stepped in (state, loaded):
        resume(backend, stepped, params, steps[2:])
    assert_same_tensors(other.to_dict(), snapshot)
    assert list(snapshot["optimizer.steps"]) == [2] * 4


def test_the_stored_form_of_version_1():
    config = {
        "version": 1,
        "optimizer": "rmsprop",
        "bits": 8,
        "min_8bit_size": 2,
        "paged": False,
        "shapes": [[2], []],
        "states": ["momentum", "square"],
    }
    tensors = {
        "optimizer.config": np.frombuffer(json.dumps(config).encode(), np.uint8),
        "optimizer.steps": np.int64([3, 1]),
        "optimizer.0.momentum": np.uint8([255, 127]),
        "optimizer.0.momentum.scales": np.float32([2]),
        "optimizer.0.square": np.uint8([255, 255]),
        "optimizer.0.square.scales": np.float32([4]),
        "optimizer.1.momentum": np.array(-1, np.float32),
        "optimizer.1.square": np.array(9, np.float32),
    }
    state = fb.optim.State.from_dict(tensors)
    assert_same_tensors(state.to_dict(), tensors)
    params = [np.zeros(2, np.float32), np.zeros((), np.float32)]
    grads = [np.ones(2, np.float32), np.array(6, np.float32)]
    fb.optim.step(state, params, grads, lr=1, alpha=1, momentum=0.5)
    np.testing.assert_allclose([*params[0], params[1]], [-1.5, -0.5, -1.5], rtol=1e-5)


def with_config(**changes):
    def change(text):
        return np.frombuffer(json.dumps(json.loads(text.tobytes()) | changes).encode(), np.uint8)

    return change


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("0.square.scales", lambda scales: scales[:0]),
        ("0.square.scales", lambda scales: scales[:-1]),
        ("0.square.scales", lambda scales: np.tile(scales, 2)),
        ("0.square.scales", lambda scales: scales[None]),
        ("0.square.scales", lambda scales: scales.astype(np.float16)),
        ("0.average.scales", lambda scales: scales * np.nan),
        ("0.average.scales", lambda scales: -scales),
        ("0.average.scales", None),
        ("0.average", lambda codes: codes.T),
        ("0.average", lambda codes: codes.astype(np.float32)),
        ("3.square", lambda codes: "text"),
        ("steps", lambda steps: steps[:1]),
        ("steps", lambda steps: -steps),
        ("config", None),
        ("config", lambda text: text[:-1]),
        ("config", lambda text: np.frombuffer(b"[1]", np.uint8)),
        ("config", lambda text: np.frombuffer(b"{}", np.uint8)),
        ("config", with_config(version=2)),
        ("config", with_config(optimizer="other")),
        ("config", with_config(bits=4)),
        ("config", with_config(states=["average"])),
        ("config", with_config(shapes=[[-1]])),
    ],
)
def test_damaged_state_is_a_format_error_that_names_the_key(key, damage):
    params, (grads,) = make(count=1)
    state = fb.optim.init("adam", params)
    fb.optim.step(state, params, grads)
    tensors, key = state.to_dict(), f"optimizer.{key}"
    array = tensors.pop(key)
    if damage:
        tensors[key] = damage(array)
    with pytest.raises(fb.FormatError, match=key):
        fb.optim.State.from_dict(tensors)


def test_a_parameter_with_no_gradient_keeps_its_own_count_of_steps(place):
    start, steps = make()
    steps[0][0] = steps[2][0] = steps[1][3] = None
    params, state = run(place, "adam", start, [*steps, [None] * 4])
    assert list(state.to_dict()["optimizer.steps"]) == [2, 4, 4, 3]
    (alone,), _ = run(place, "adam", start[:1], [steps[1][:1], steps[3][:1]])
    np.testing.assert_array_equal(params[0], alone)


def test_small_parameters_can_keep_32_bits():
    params, (grads,) = make(count=1)
    state = fb.optim.init("adam", iter(params), min_8bit_size=600)
    fb.optim.step(state, iter(params), iter(grads))
    assert state.nbytes == 2 * (600 + 3 * 4) + 2 * 6 * 4
    assert state.to_dict()["optimizer.3.square"].dtype == np.float32


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.sanitizer
def test_views_are_updated_and_their_surroundings_are_not(backend, dtype, bits):
    if backend.library == "fewbits":
        pytest.skip("a DeviceArray cannot be sliced")
    whole, grad = normal(np.random.default_rng(0), [(40, 50), (40, 50)], dtype)
    for view in (lambda a: a.reshape(-1)[1:1500], lambda a: a.T, lambda a: a[3:, ::2]):
        held, expected = backend.put(whole), whole.copy()
        state = fb.optim.init("adam", [view(held)], bits=bits)
        for _ in range(2):
            fb.optim.step(state, [view(held)], [view(backend.put(grad))], lr=0.1)
        steps = [[view(grad)]] * 2
        view(expected)[...] = run(backend, "adam", [view(whole)], steps, bits=bits, lr=0.1)[0][0]
        np.testing.assert_array_equal(backend.get(held), expected)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_the_result_does_not_depend_on_the_threads(name):
    start, grad = normal(np.random.default_rng(0), [1 << 19] * 2)
    results = []
    try:
        for threads in (1, 3):
            fb.set_num_threads(threads)
            results.append(start.copy())
            state = fb.optim.init(name, results[-1:])
            for _ in range(2):
                fb.optim.step(state, results[-1:], [grad])
    finally:
        fb.set_num_threads(0)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_step_makes_no_large_temporary(name):
    params = [np.ones(1 << 22, np.float32)]
    state, grads = fb.optim.init(name, params), [params[0].copy()]
    tracemalloc.start()
    try:
        fb.optim.step(state, params, grads)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < params[0].nbytes / 100


ONES = np.ones(4, np.float32)
ONES.flags.writeable = False


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        (("adamax", [ONES]), {}, ValueError, "'adamw'"),
        (("adam", [ONES]), {"bits": 16}, ValueError, "8 or 32"),
        (("adam", ONES), {}, TypeError, "list of arrays"),
        (("adam", []), {}, ValueError, "empty"),
        (("adam", [ONES, np.ones(2)]), {}, TypeError, r"params\[1\] is float64"),
    ],
)
def test_init_refuses(arguments, options, error, text):
    with pytest.raises(error, match=text):
        fb.optim.init(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "change", "error", "text"),
    [
        ("adam", {"momentum": 0.9}, TypeError, "not an option of adam"),
        ("lion", {"amsgrad": True}, TypeError, "not an option of lion"),
        ("adam", {"lr": -1}, ValueError, "lr"),
        ("adam", {"lr": float("nan")}, ValueError, "lr"),
        ("adam", {"lr": "fast"}, TypeError, "lr"),
        ("adam", {"betas": (0.9, 1)}, ValueError, "below 1"),
        ("ademamix", {"betas": (0.9, 0.99)}, ValueError, "3 numbers"),
        ("sgd", {"nesterov": True}, ValueError, "needs a momentum"),
        ("rmsprop", {"alpha": 2}, ValueError, "alpha"),
        ("lars", {"max_unorm": 1, "trust_coefficient": 1}, ValueError, "replaces"),
        ("adam", {"stochastic_rounding": True}, ValueError, "not float16"),
        ("adam", {"grads": [ONES]}, ValueError, "1 grads"),
        ("adam", {"grads": [ONES, ONES[:3]]}, ValueError, r"grads\[1\] has shape"),
        ("adam", {"grads": [ONES, np.arange(4)]}, TypeError, r"grads\[1\] is int64"),
        ("adam", {"params": lambda a, b: [a, ONES]}, ValueError, "read-only"),
        ("adam", {"params": lambda a, b: [a, b[:2]]}, ValueError, r"params\[1\] has shape"),
        ("adam", {"params": lambda a, b: [a, a]}, ValueError, "share memory"),
    ],
)
def test_step_refuses_and_changes_nothing(name, change, error, text):
    params, options = [ONES.copy(), ONES.astype(np.float16)], dict(change)
    state = fb.optim.init(name, params)
    before = state.to_dict()
    given = options.pop("params", lambda *both: both)(*params)
    with pytest.raises(error, match=text):
        fb.optim.step(state, given, options.pop("grads", [ONES, ONES]), **options)
    assert_same_tensors(state.to_dict(), before)
    assert all((param == 1).all() for param in params)


def test_shared_memory_is_refused_unless_a_parameter_is_its_own_gradient():
    a, b = np.ones(600, np.float32), np.ones(300, np.float32)
    for params, grads in [
        ([a[1:]], [a[:-1]]),
        ([a[:-1]], [a[1:]]),
        ([a[:300], a[300:]], [b, a[:300]]),
        ([a[::2], a[::2]], [b, b]),
    ]:
        with pytest.raises(ValueError, match="share memory"):
            fb.optim.step(fb.optim.init("sgd", params), params, grads)
    params = [a[:200], a[400:]]
    fb.optim.step(fb.optim.init("sgd", params), params, [a[:200], a[200:400]], lr=0.25)
    np.testing.assert_array_equal(a, np.repeat([0.75, 1, 0.75], 200))


def test_autograd_notices_a_step(torch):
    param = torch.nn.Parameter(torch.ones(4))
    loss = (param * param).sum()
    fb.optim.step(fb.optim.init("sgd", [param]), [param], [torch.ones(4)])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(backend):
    count = 2**31 + 300
    param, grad = backend.put(np.zeros(count, np.float16)), backend.put(np.ones(count, np.float16))
    state = fb.optim.init("lion", [param])
    fb.optim.step(state, [param], [grad], lr=1)
    assert (backend.get(param).view(np.uint16) == np.float16(-1).view(np.uint16)).all()


def test_paged_state_goes_to_the_device_where_pinned_memory_is_refused(monkeypatch):
    start, results = np.linspace(-1, 1, 5000, dtype=np.float32), []
    with stand_in.gpu(monkeypatch), stand_in.refusing_pinned_memory(after=1):
        params, grads = ([fb.to_device(start, "cuda:0")] for _ in range(2))
        with pytest.warns(RuntimeWarning, match="pinned host memory was refused") as caught:
            paged = fb.optim.init("ademamix", params, paged=True)
        assert len(caught) == 1
        for state in (paged, fb.optim.init("ademamix", params)):
            params = [fb.to_device(start, "cuda:0")]
            for _ in range(2):
                fb.optim.step(state, params, grads)
            results.append(params[0].numpy())
    np.testing.assert_array_equal(*results)
