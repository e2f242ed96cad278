"""Recurrent layers and the loss, with their gradients, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import _dtypes
from fewbits._calls import layers
from fewbits._errors import BackendError
from fewbits._loader import cuda
from layer_bench import sigmoid

pytestmark = pytest.mark.sanitizer
FLOAT32 = _dtypes.FLOAT32


def run(bench, name, is_served, **fields):
    """Whether the backend has the call, which it must if the call `is_served`."""
    if not is_served:
        with pytest.raises(
            BackendError, match=r"this library has no|it needs sm_80|must be aligned"
        ):
            layers.workspace_bytes(bench.backend, name, fields) if "rule" in name else bench.run(
                name, **fields
            )
        return False
    if "rule" in name:
        nbytes = layers.workspace_bytes(bench.backend, "apply_delta_rule", fields)
        fields["workspace"] = bench.put(np.full(nbytes + 16, 255), np.uint8)
    bench.run(name, **fields)
    return True


def starts_of(bench, tokens, is_packed):
    starts = (bench.random.random((2, tokens)) < 0.03) * is_packed
    starts[0, 1:3] = starts[1, 32:33] = is_packed
    return starts, bench.put(starts, np.uint8) if is_packed else 0


def flat(values):
    return values.reshape(2, -1)


def channels_first(values):
    return values.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("tokens", "channels", "taps"), [(41, 530, 4), (2, 9, 3), (5, 16, 1), (290, 136, 4), (64, 8, 2)]
)
@pytest.mark.parametrize("is_plain", [False, True])
def test_convolution(bench, tokens, channels, taps, is_plain):
    x, grad_out = (bench.normal(2, tokens, channels) for _ in range(2))
    out, grad_x = (bench.blank(2, tokens, channels) for _ in range(2))
    weight, bias = bench.normal(channels, taps), bench.normal(channels)
    shares = bench.blank(2, taps + 1, channels, dtype=FLOAT32)
    starts, given = starts_of(bench, tokens, not is_plain)
    fields = {"batch": 2, "tokens": tokens, "channels": channels, "taps": taps}
    fields |= {"x": bench.strided(x, channels_first), "weight": bench.strided(weight)}
    if not is_plain:
        fields |= {"bias": bench.strided(bias), "function": layers.FUNCTIONS.index("silu")}
    forward, backward = (
        fields | {"out": bench.strided(y, channels_first)} for y in (out, grad_out)
    )
    is_served = not (bench.place.on_gpu and channels % 8)
    if not run(bench, "short_convolve", is_served, convolution=forward, starts=given):
        return
    more = {"grad_x": bench.strided(grad_x, channels_first), "grad_weight": shares}
    run(bench, "short_convolve_backward", True, convolution=backward, starts=given, **more)

    numbers, x, weight = starts.cumsum(1), bench.get(x), bench.get(weight)
    ages = np.arange(tokens)[:, None] - np.arange(tokens)
    sees = (ages == np.arange(taps)[::-1, None, None]) & (
        numbers[:, None, :, None] == numbers[:, None, None]
    )
    windows = np.einsum("bkts,bsc->btck", sees, x)
    sums, gradient = (windows * weight).sum(-1), bench.get(grad_out)
    if not is_plain:
        gate = sigmoid(sums := sums + bench.get(bias))
        sums, gradient = sums * gate, gradient * gate * (1 + sums * (1 - gate))
    bench.assert_close(out, sums)
    bench.assert_close(grad_x, np.einsum("bkts,btck->bsc", sees, gradient[..., None] * weight))
    of_weight = np.einsum("btck,btc->bkc", windows, gradient)
    expected = np.concatenate([of_weight, gradient.sum(1, keepdims=True)], 1)
    bench.assert_close(shares, flat(expected), flat)


def rule_by_tokens(given, starts, normalizes, scale):
    """The results and the gradients, by the recurrence and its adjoint."""
    v, beta, heads = given["v"], given["beta"][..., None], given["v"].shape[2]
    raw = [given[name].repeat(heads // given[name].shape[2], 2) for name in "qk"]
    norms = [np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) if normalizes else 1 for x in raw]
    q, k = raw[0] / norms[0], raw[1] / norms[1]
    decays = (np.exp(given["step"]) * ~starts.astype(bool)[..., None])[..., None, None]
    state, steps = given["first_state"], []
    found = {name: np.zeros_like(x) for name, x in {"out": v, "q": q, "k": k, "v": v}.items()}
    found |= {name: np.zeros_like(given[name]) for name in ("step", "beta")}
    for t in range(v.shape[1]):
        decayed = state * decays[:, t]
        residual = v[:, t] - np.einsum("bhkv,bhk->bhv", decayed, k[:, t])
        state = decayed + k[:, t, :, :, None] * (beta[:, t] * residual)[:, :, None]
        found["out"][:, t] = scale * np.einsum("bhkv,bhk->bhv", state, q[:, t])
        steps.append((t, decayed, residual, state))
    found["last_state"], adjoint = state, given["last_state"]
    for t, decayed, residual, state in reversed(steps):
        gradient = scale * given["out"][:, t]
        found["q"][:, t] = np.einsum("bhkv,bhv->bhk", state, gradient)
        adjoint = adjoint + q[:, t, :, :, None] * gradient[:, :, None]
        written = np.einsum("bhkv,bhk->bhv", adjoint, k[:, t])
        found["v"][:, t], found["beta"][:, t] = beta[:, t] * written, (written * residual).sum(-1)
        found["k"][:, t] = np.einsum("bhkv,bhv->bhk", adjoint, beta[:, t] * residual)
        found["k"][:, t] -= np.einsum("bhkv,bhv->bhk", decayed, found["v"][:, t])
        adjoint = adjoint - k[:, t, :, :, None] * found["v"][:, t, :, None]
        found["step"][:, t] = (adjoint * decayed).sum((2, 3))
        adjoint = adjoint * decays[:, t]
    for name, x, norm in zip("qk", (q, k), norms, strict=True):
        found[name] = (
            found[name] - normalizes * x * (x * found[name]).sum(-1, keepdims=True)
        ) / norm
    return found | {"first_state": adjoint}


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "key_size", "value_size", "decay", "is_plain"),
    [
        (1, 1, 1, 8, 8, 0.1, True),
        (64, 2, 1, 64, 32, 5, False),
        (45, 2, 2, 40, 70, 0.1, True),
        (layers.STATE_INTERVAL + 37, 1, 1, 16, 7, 0.003, True),
        (2 * layers.STATE_INTERVAL, 2, 1, 9, 16, 0.02, False),
        (130, 4, 2, 128, 128, 0.02, False),
        (200, 1, 1, 96, 200, 0.003, True),
    ],
)
def test_delta_rule(bench, tokens, heads, key_heads, key_size, value_size, decay, is_plain):
    shape, state = (2, tokens, heads), (2, heads, key_size, value_size)
    arrays = {
        name: bench.normal(2, tokens, key_heads, key_size, scale=(2 * key_size) ** -0.5)
        for name in "qk"
    }
    arrays |= {name: bench.normal(*shape, value_size) for name in ("v", "out")}
    arrays |= {name: bench.normal(*state, dtype=FLOAT32) for name in ("first_state", "last_state")}
    arrays["step"] = bench.put(-decay * bench.random.exponential(size=shape), FLOAT32)
    arrays["beta"] = bench.put(bench.random.random(shape))
    results = {name: bench.blank(*array.shape) for name, array in arrays.items()}
    results |= {name: bench.blank(*state, dtype=FLOAT32) for name in ("first_state", "last_state")}
    results |= {name: bench.blank(*shape, key_size) for name in "qk"}
    starts, given = starts_of(bench, tokens, not is_plain)
    states = bench.blank(2, heads, -(-tokens // layers.STATE_INTERVAL), *state[2:], dtype=FLOAT32)
    fields = {"batch": 2, "tokens": tokens, "heads": heads, "key_heads": key_heads, "q_scale": 0.5}
    fields |= {"key_size": key_size, "value_size": value_size, "normalizes": not is_plain}
    fields |= {"least_step": -np.inf, "most_step": np.inf}
    fields |= {name: bench.strided(array) for name, array in arrays.items()}
    made = {name: bench.strided(array) for name, array in results.items()}
    forward = fields | {name: made.pop(name) for name in ("out", "last_state")}
    is_served = not bench.place.on_gpu or (
        bench.backend.name.startswith("cuda")
        and bench.dtype.name == "bfloat16"
        and not cuda.multiplies_only_float16(bench.backend.target)
        and not (key_size | value_size) % 8
    )
    more = {"starts": 0 if is_plain else bench.at(given), "states": bench.at(states)}
    if not run(bench, "apply_delta_rule", is_served, recurrence=forward, **more):
        return
    made = {f"grad_{name}": array for name, array in made.items()}
    run(bench, "apply_delta_rule_backward", True, recurrence=fields, **more, **made)

    given = {name: bench.get(array) for name, array in arrays.items()}
    for name, expected in rule_by_tokens(given, starts, not is_plain, 0.5).items():
        bench.assert_close(results[name], flat(expected), flat)


@pytest.mark.parametrize(("rows", "cols"), [(3, 1), (9, 1003), (4, 20000)])
@pytest.mark.parametrize("in_place", [False, True])
def test_cross_entropy(bench, rows, cols, in_place):
    values = 5 * bench.random.standard_normal((rows, cols))
    values[:, 1::7] = -np.inf
    targets = bench.random.integers(0, cols, rows) // 7 * 7
    targets[1] = -100
    logits, losses = bench.put(values), bench.blank(rows, dtype=FLOAT32)
    values, gradient = bench.get(logits), logits if in_place else bench.blank(rows, cols)
    fields = {"rows": rows, "cols": cols, "ignored": -100, "targets": bench.put(targets, np.int64)}
    fields |= {"logits": logits, "losses": losses, "gradient": gradient}
    if run(bench, "cross_entropy", bench.place.on_gpu, **fields):
        logs, is_target = np.logaddexp.reduce(values, 1), np.arange(cols) == targets[:, None]
        expected = (logs - values[range(rows), targets.clip(0)]) * (targets >= 0)
        np.testing.assert_allclose(bench.get(losses), expected, 1e-5, 1e-6)
        slopes = (np.exp(values - logs[:, None]) - is_target) * (targets >= 0)[:, None]
        np.testing.assert_allclose(bench.get(gradient), slopes, bench.rounding, 1e-6)
