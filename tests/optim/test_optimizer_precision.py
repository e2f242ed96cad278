"""Long runs, where a small bias in rounding would add up."""

import hashlib

import fewbits as fb
import ml_dtypes
import numpy as np
import pytest
from fewbits._formats.levels import dynamic_map
from optimizer_reference import NAMES, decoded, map_of, normal, run


def test_the_maps_in_saved_state_are_those_of_the_format():
    digests = [
        hashlib.sha256(dynamic_map(signed).tobytes()).hexdigest() for signed in (True, False)
    ]
    assert digests == [
        "e732639a65f497b4ad684bb166a4467708255edd5207757de8b8f0c7e1fda89c",
        "305f002cc11278fb769d13b25b9fd0c7c83c8402c40a878fe086f4039fde6398",
    ]


def test_lion_does_not_move_weights_that_never_have_a_gradient(backend):
    rng = np.random.default_rng(0)
    (start,) = normal(rng, [4096])
    mask = (np.arange(4096) % 2).astype(np.float32)
    (param,), _ = run(backend, "lion", [start], [[g * mask] for g in normal(rng, [4096] * 50)])
    np.testing.assert_array_equal(param[::2], start[::2])
    assert np.mean(param[1::2] != start[1::2]) > 0.8


@pytest.mark.parametrize(("mean", "noise"), [(1, 0), (1, 1), (0, 1)])
def test_adam_moves_small_gradients_as_far_beside_large_ones(backend, mean, noise):
    sizes = np.tile(np.float32([1, 1e-3]), 128)
    draws = np.random.default_rng(1).standard_normal((1000, 1, 256), np.float32)
    steps = (mean + noise * draws) * sizes
    moved = {}
    for bits in (8, 32):
        (param,), _ = run(backend, "adam", [0 * sizes], steps, bits=bits)
        moved[bits] = np.abs(param[1::2]).mean()
    assert 1 / 1.25 < moved[8] / moved[32] < 1.25


@pytest.mark.parametrize("key", ["average", "square"])
def test_rounding_is_unbiased_between_every_two_levels(backend, key):
    levels = map_of(key)[: 255 if key == "square" else 254]
    low, gaps = levels[1:-1], np.diff(levels[1:])
    wanted = np.append(low + 0.3 * gaps, [map_of(key)[254]] * (256 - len(low)))
    grad = np.tile(np.sqrt(wanted) if key == "square" else wanted, 1000).astype(np.float32)
    _, state = run(backend, "adam", [0 * grad], [[grad]], betas=(0, 0))
    mean = decoded(state.to_dict())[key].reshape(-1, 256).mean(0)
    np.testing.assert_allclose((mean[: len(low)] - low) / gaps, 0.3, atol=0.02)


def test_a_positive_second_moment_is_never_stored_as_zero(backend):
    grad = np.tile(np.float32([1, 1e-9, 0, -1e-15]), 64)
    _, state = run(backend, "adam", [0 * grad], [[grad]] * 3)
    states = decoded(state.to_dict())
    np.testing.assert_array_equal(states["square"] > 0, grad != 0)
    assert not states["average"][grad == 0].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_slow_average_neither_sticks_nor_leaks(backend, sign):
    grad = sign * np.linspace(0.1, 1, 256, dtype=np.float32)
    steps = [[grad]] * 500 + [[grad[::-1]]] * 500
    _, state = run(backend, "ademamix", [0 * grad], steps)
    part = 1 - 0.9999**500
    expected = part * (1 - part) * grad + part * grad[::-1]
    np.testing.assert_allclose(decoded(state.to_dict())["slow_average"], expected, rtol=0.05)


def test_stochastic_rounding_keeps_steps_too_small_for_bfloat16(backend):
    ones = np.ones(4096, ml_dtypes.bfloat16)

    def train(**options):
        (param,), _ = run(backend, "adamw", [ones], [[ones]] * 200, lr=1e-4, **options)
        return param.astype(np.float64)

    assert train().mean() == 1
    seeded = train(stochastic_rounding=True, seed=1)
    assert seeded.mean() == pytest.approx(1 - 200 * 1e-4 * 1.01, abs=5e-4)
    np.testing.assert_array_equal(seeded, train(stochastic_rounding=True, seed=1))
    assert np.mean(seeded != train(stochastic_rounding=True, seed=2)) > 0.5


def test_stochastic_rounding_leaves_special_values_as_they_are(backend):
    start = np.tile([np.inf, -np.inf, np.nan, 0, 1], 60).astype(ml_dtypes.bfloat16)
    (param,), _ = run(backend, "sgd", [start], [[np.zeros_like(start)]], stochastic_rounding=True)
    np.testing.assert_array_equal(param.astype(np.float32), start.astype(np.float32))


TRAINING = {
    "adam": {"lr": 5e-3},
    "adamw": {"lr": 5e-3},
    "ademamix": {"lr": 3e-3, "betas": (0.9, 0.999, 0.99), "t_alpha": 300, "t_beta3": 300},
    "lion": {"lr": 1e-3},
    "sgd": {"lr": 0.1, "momentum": 0.9},
    "rmsprop": {"lr": 3e-3},
    "adagrad": {"lr": 5e-2},
    "lamb": {"lr": 2e-2},
    "lars": {"lr": 1.0, "trust_coefficient": 5e-3},
}


def train_network(place, name, bits):
    """Fits a two-layer network to noisy data. Returns its loss before and after."""
    rng = np.random.default_rng(7)
    x, teacher, head, noise = normal(rng, [(4096, 16), (16, 8), (8, 8), (4096, 8)])
    y = np.tanh(x @ teacher / 4) @ head / 2 + 0.2 * noise
    params = [place.put(w / 4) for w in normal(rng, [(16, 32), (32, 8)])]
    state = fb.optim.init(name, params, bits=bits)

    def evaluate(rows):
        first, second = map(place.get, params)
        hidden = np.tanh(x[rows] @ first)
        error = hidden @ second - y[rows]
        slope = 2 * error / error.size
        return np.mean(error**2), [
            x[rows].T @ (slope @ second.T * (1 - hidden**2)),
            hidden.T @ slope,
        ]

    before, _ = evaluate(slice(None))
    for t in range(300):
        options = {**TRAINING[name], "lr": TRAINING[name]["lr"] * (1 - t / 300)}
        _, grads = evaluate(rng.integers(0, len(x), 128))
        fb.optim.step(state, params, [place.put(grad) for grad in grads], **options)
    return before, evaluate(slice(None))[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_network_trains_as_well_in_8_bits(backend, name):
    before, wide = train_network(backend, name, 32)
    _, narrow = train_network(backend, name, 8)
    assert wide < before / 10
    assert narrow == pytest.approx(wide, rel=0.02)
