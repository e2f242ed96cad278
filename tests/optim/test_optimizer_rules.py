"""Every rule, on every backend, against its paper and against torch.optim."""

import fewbits as fb
import ml_dtypes
import numpy as np
import pytest
from optimizer_reference import (
    CASES,
    NAMES,
    TORCH_CASES,
    assert_same_tensors,
    case_id,
    decoded,
    map_of,
    normal,
    reference_step,
    run,
)

SHAPES = [(33, 259), (), (0, 3), (256,), (7,)]
BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(("name", "options"), CASES, ids=case_id)
def test_32_bit_state_follows_the_paper(backend, name, options):
    rng = np.random.default_rng(0)
    start, steps = normal(rng, SHAPES), [normal(rng, SHAPES) for _ in range(7)]
    params, state = run(backend, name, start, steps, bits=32, lr=0.02, **options)
    tensors = state.to_dict()
    for index, expected in enumerate(start):
        states = {}
        for t, grads in enumerate(steps, 1):
            expected = reference_step(name, expected, grads[index], states, t, 0.02, **options)
        np.testing.assert_allclose(params[index], expected, rtol=1e-5, atol=1e-5)
        found = decoded(tensors, index)
        for key, values in states.items():
            largest = np.abs(values).max(initial=0)
            np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-5 * largest)


@pytest.mark.parametrize(("name", "options"), TORCH_CASES, ids=case_id)
def test_32_bit_state_matches_torch_optim(backend, torch, name, options):
    rng = np.random.default_rng(1)
    start, steps = normal(rng, [(1000,)]), [normal(rng, [(1000,)]) for _ in range(10)]
    (param,), _ = run(backend, name, start, steps, bits=32, **options)
    expected = torch.tensor(start[0])
    peers = {kind.lower(): kind for kind in ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad")}
    optimizer = getattr(torch.optim, peers[name])([expected], **options)
    for (grad,) in steps:
        expected.grad = torch.tensor(grad)
        optimizer.step()
    np.testing.assert_allclose(param, expected.numpy(), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("name", "options"), CASES, ids=case_id)
def test_an_8_bit_step_is_exact_and_stores_a_neighbouring_level(backend, name, options):
    rng = np.random.default_rng(2)
    sizes = (10 ** rng.uniform(-5, 0, 8999)).astype(np.float32)
    steps = [[g * sizes] for g in normal(rng, [8999] * 4)]
    (start,), state = run(backend, name, normal(rng, [8999]), steps[:3], lr=0.02, **options)
    states = decoded(state.to_dict())
    if options.get("momentum") == 0:
        del states["momentum"]
    expected = reference_step(name, start, steps[3][0], states, 4, 0.02, **options)
    param = backend.put(start)
    fb.optim.step(state, [param], [backend.put(steps[3][0])], lr=0.02, **options)
    np.testing.assert_allclose(backend.get(param), expected, rtol=1e-5, atol=1e-6)
    tensors = state.to_dict()
    for key, values in states.items():
        scales, levels = tensors[f"optimizer.0.{key}.scales"], map_of(key)
        largest = np.maximum.reduceat(np.abs(values), np.arange(0, values.size, 256))
        np.testing.assert_allclose(scales * levels[254], largest, rtol=1e-5)
        position = np.interp(values / np.repeat(scales, 256)[: values.size], levels, range(256))
        assert np.abs(tensors[f"optimizer.0.{key}"] - position).max() < 1.02, key


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [
        (np.float16, np.float16),
        (BFLOAT16, BFLOAT16),
        (BFLOAT16, np.float32),
        (np.float32, BFLOAT16),
    ],
)
@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_16_bit_parameters_take_the_float32_step_rounded_once(
    backend, name, dtype, grad_dtype, bits
):
    rng = np.random.default_rng(3)
    start, grads = normal(rng, SHAPES, dtype), normal(rng, SHAPES, grad_dtype)
    params, state = run(backend, name, start, [grads], bits=bits, lr=0.5)
    wide = [[array.astype(np.float32) for array in arrays] for arrays in (start, grads)]
    expected, expected_state = run(backend, name, wide[0], wide[1:], bits=bits, lr=0.5)
    for param, exact in zip(params, expected, strict=True):
        assert param.tobytes() == exact.astype(dtype).tobytes()
    assert_same_tensors(state.to_dict(), expected_state.to_dict())


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(("name", "options"), CASES, ids=case_id)
def test_a_non_finite_gradient_is_left_out(backend, name, options, bits):
    rng = np.random.default_rng(4)
    start, (first, second) = normal(rng, [600]), normal(rng, [600, 600])
    bad = [3, 300, 599]
    second[bad] = np.nan, np.inf, -np.inf
    (before,), old = run(backend, name, start, [[first]], bits=bits, lr=0.02, **options)
    (after,), new = run(backend, name, start, [[first], [second]], bits=bits, lr=0.02, **options)
    np.testing.assert_array_equal(after[bad], before[bad])
    assert np.isfinite(after).all()

    good = np.isfinite(second)
    old, new = decoded(old.to_dict()), decoded(new.to_dict())
    states = {key: values[good] for key, values in old.items()}
    expected = reference_step(name, before[good], second[good], states, 2, 0.02, **options)
    # The reference's norms leave out the three parameters, and fewbits' do not.
    np.testing.assert_allclose(after[good], expected, atol=1e-3 if name[:2] == "la" else 1e-5)
    for key, values in states.items():
        level = (0.025 if bits == 8 or name[:2] == "la" else 1e-5) * np.abs(new[key]).max()
        np.testing.assert_allclose(new[key][good], values, atol=level)
        np.testing.assert_allclose(new[key][bad], old[key][bad], atol=level * (bits == 8))


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_gradient_whose_square_overflows_is_left_out(backend, name):
    grad = np.ones(256, np.float32)
    grad[5] = 1e30
    (param,), state = run(backend, name, [np.zeros(256, np.float32)], [[grad]] * 2)
    assert param[5] == 0
    assert (np.delete(param, 5) < -1e-3).all()
    assert np.isfinite(decoded(state.to_dict())["square"]).all()


def test_skip_zeros_leaves_elements_with_no_gradient_alone(backend):
    ones = np.ones(512, np.float32)
    sparse = ones * (np.arange(512) % 2).astype(np.float32)
    (once,), _ = run(backend, "adamw", [ones], [[ones]], skip_zeros=True)
    (twice,), _ = run(backend, "adamw", [ones], [[ones], [sparse]], skip_zeros=True)
    np.testing.assert_array_equal(twice[::2], once[::2])
    assert (twice[1::2] < once[1::2]).all()


@pytest.mark.parametrize("options", [{}, {"max_unorm": 0.1}], ids=case_id)
@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_a_tensor_of_zeros_can_leave_zero(backend, name, options):
    grad = np.ones(300, np.float32)
    (param,), _ = run(backend, name, [0 * grad], [[grad]], lr=0.1, **options)
    np.testing.assert_allclose(param, -0.1, rtol=1e-4)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", NAMES)
def test_a_long_list_steps_as_its_tensors_do_alone(backend, name):
    rng = np.random.default_rng(5)
    shapes = [int(size) for size in rng.integers(0, 600, 340)] + [20000]
    start, steps = normal(rng, shapes), [normal(rng, shapes) for _ in range(2)]
    together, _ = run(backend, name, start, steps)
    for index in (0, 35, 36, 319, 320, 340):
        (alone,), _ = run(backend, name, [start[index]], [[grads[index]] for grads in steps])
        assert alone.tobytes() == together[index].tobytes()
