"""The short convolution and the recurrences on every backend, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import _dtypes
from fewbits._calls import layers
from layer_bench import sigmoid

pytestmark = pytest.mark.sanitizer
FLOAT32 = _dtypes.FLOAT32


def channels_first(values):
    return values.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("tokens", "channels", "taps", "kept"),
    [(1, 1100, 4, 4), (1, 24, 3, 2), (1, 7, 2, 4), (21, 300, 4, 0), (2, 9, 3, 0)],
)
@pytest.mark.parametrize("is_plain", [False, True])
def test_convolve(bench, tokens, channels, taps, kept, is_plain):
    x, out = bench.normal(2, tokens, channels), bench.blank(2, tokens, channels)
    weight, bias, state = (
        bench.normal(channels, taps),
        bench.normal(channels),
        bench.normal(2, channels, kept or 1),
    )
    before = bench.get(state) if kept else np.zeros((2, channels, taps))
    inputs = np.concatenate([before, channels_first(bench.get(x))], 2)
    fields = {"batch": 2, "tokens": tokens, "channels": channels, "taps": taps, "kept": kept}
    fields |= {"x": bench.strided(x, channels_first), "out": bench.strided(out, channels_first)}
    fields |= {"weight": bench.strided(weight), "state": bench.strided(state) if kept else ()}
    if not is_plain:
        fields |= {"bias": bench.strided(bias), "function": layers.FUNCTIONS.index("silu")}
    bench.run("convolve", **fields)
    windows = np.lib.stride_tricks.sliding_window_view(inputs, taps, 2)[:, :, -tokens:]
    sums = np.einsum("bctk,ck->btc", windows, bench.get(weight)) + (not is_plain) * bench.get(bias)
    bench.assert_close(out, sums if is_plain else sums * sigmoid(sums))
    if kept:
        np.testing.assert_array_equal(bench.get(state), inputs[..., -kept:])


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "key_size", "value_size"),
    [
        *(
            (1, *sizes)
            for sizes in [(4, 2, 128, 128), (3, 1, 256, 40), (2, 2, 72, 8), (2, 1, 136, 7)]
        ),
        *[(37, 3, 1, 16, 40), (5, 2, 2, 256, 7), (49, 2, 1, 72, 64)],
    ],
)
@pytest.mark.parametrize("rule", ["delta", "delta from zeros", "mamba", "mamba in its dtype"])
def test_recur(bench, tokens, heads, key_heads, key_size, value_size, rule):
    is_delta, shape = rule.startswith("delta"), (2, tokens, heads)
    arrays = {name: bench.normal(2, tokens, key_heads, key_size) for name in "qk"}
    arrays |= {"v": bench.normal(*shape, value_size), "out": bench.blank(*shape, value_size)}
    arrays |= {"step": bench.normal(*shape), "step_bias": bench.normal(heads, dtype=FLOAT32)}
    arrays["rate"] = bench.normal(heads) if is_delta else bench.put(-bench.random.random(heads))
    arrays["beta" if is_delta else "skip"] = (
        bench.normal(*shape) if is_delta else bench.normal(heads)
    )
    view = (lambda s: s) if is_delta else (lambda s: s.swapaxes(2, 3))  # Mamba-2's lies transposed
    sizes = (key_size, value_size)[:: 1 if is_delta else -1]
    stored = bench.normal(2, heads, *sizes, dtype=None if "dtype" in rule else FLOAT32)
    state = view(bench.get(stored)) * ("zeros" not in rule)
    fields = {name: bench.strided(array) for name, array in arrays.items()}
    fields |= {
        "last_state": bench.strided(stored, view),
        "step_function": layers.FUNCTIONS.index("softplus"),
    }
    fields |= {"first_state": () if "zeros" in rule else fields["last_state"], "q_scale": 0.5}
    fields |= {"batch": 2, "tokens": tokens, "heads": heads, "key_heads": key_heads}
    fields |= {"key_size": key_size, "value_size": value_size, "least_step": 0.1, "most_step": 2}
    if is_delta:
        fields |= {
            "normalizes": 1,
            "rate_is_log": 1,
            "beta_function": layers.FUNCTIONS.index("sigmoid"),
        }
    bench.run("recur", **fields)

    given = {name: bench.get(array) for name, array in arrays.items()}
    q, k = (given[name].repeat(heads // key_heads, 2) for name in "qk")
    if is_delta:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    dt = np.logaddexp(0, given["step"] + given["step_bias"]).clip(0.1, 2)[..., None]
    rate, outs = (-np.exp(given["rate"]) if is_delta else given["rate"])[:, None], []
    for t, v in enumerate(given["v"].swapaxes(0, 1)):
        state = state * np.exp(dt[:, t] * rate)[..., None]
        error = v - np.einsum("bhkv,bhk->bhv", state, k[:, t])
        added = sigmoid(given["beta"][:, t, :, None]) * error if is_delta else dt[:, t] * v
        state = state + k[:, t, :, :, None] * added[:, :, None]
        skipped = 0 if is_delta else given["skip"][:, None] * v
        outs.append(0.5 * np.einsum("bhkv,bhk->bhv", state, q[:, t]) + skipped)
    bench.assert_close(
        arrays["out"], np.stack(outs, 1).reshape(2, tokens, -1), lambda x: x.reshape(2, tokens, -1)
    )
    bench.assert_close(stored, state.reshape(2, heads, -1), lambda x: view(x).reshape(2, heads, -1))


@pytest.mark.parametrize(("tokens", "heads", "keys"), [(1, 200, 16), (11, 70, 24), (6, 3, 128)])
@pytest.mark.parametrize("way", ["from zeros", "in place", "consecutive"])
def test_selective_scan(bench, tokens, heads, keys, way):
    batch, tokens = (tokens, 1) if way == "consecutive" else (2, tokens)
    arrays = {name: bench.normal(batch, tokens, 1, keys) for name in "qk"}
    arrays |= {"v": bench.normal(batch, tokens, heads, 1), "rate": bench.normal(heads, keys)}
    arrays |= {"step": bench.normal(batch, tokens, heads), "skip": bench.normal(heads)}
    arrays["step_bias"] = bench.normal(heads, dtype=FLOAT32)
    if way == "from zeros":
        arrays["rate"] = bench.put(-bench.random.random((heads, keys)), FLOAT32)
    stored = bench.normal(batch, heads, keys, 1, dtype=None if way == "in place" else FLOAT32)
    given = {name: bench.get(array) for name, array in arrays.items()}
    states, out = bench.get(stored)[..., 0] * (way != "from zeros"), bench.blank(*given["v"].shape)
    fields = {name: bench.strided(array) for name, array in arrays.items()}
    fields |= {"out": bench.strided(out), "last_state": bench.strided(stored), "selective": True}
    fields |= {"first_state": () if way == "from zeros" else fields["last_state"], "q_scale": 1}
    fields |= {"batch": batch, "tokens": tokens, "heads": heads, "key_heads": 1, "key_size": keys}
    fields |= {"value_size": 1, "most_step": np.inf, "rate_is_log": way != "from zeros"}
    fields |= {"step_function": layers.FUNCTIONS.index("softplus")}
    bench.run("recur", **fields, consecutive=way == "consecutive")

    rate = given["rate"] if way == "from zeros" else -np.exp(given["rate"])
    dt, expected = np.logaddexp(0, given["step"] + given["step_bias"]), np.empty_like(given["v"])
    for b, t in np.ndindex(batch, tokens):
        before = states[max(b - 1, 0) if way == "consecutive" else b]
        step, v = dt[b, t, :, None], given["v"][b, t]
        states[b] = before * np.exp(step * rate) + step * v * given["k"][b, t]
        expected[b, t] = states[b] @ given["q"][b, t].T + given["skip"][:, None] * v
    bench.assert_close(out, expected.reshape(batch, -1), lambda x: x.reshape(batch, -1))
    bench.assert_close(stored, states.reshape(batch, -1), lambda x: x.reshape(batch, -1))


def _in_turn(bench, name, rows, state, fields_of):
    """The state after each row, from a call for each."""
    alone, expected = bench.put(bench.get(state)[:1], bench.place.get(state).dtype), []
    for row in range(rows):
        bench.run(name, batch=1, **fields_of(lambda x, row=row: x[row : row + 1], alone))
        expected.append(bench.get(alone)[0])
    return np.stack(expected)


@pytest.mark.parametrize(("taps", "kept"), [(4, 4), (4, 3), (2, 4), (3, 2)])
def test_consecutive_rows_of_a_convolution(bench, taps, kept):
    x, weight, state = (
        bench.normal(*shape) for shape in ((7, 300, 1), (300, taps), (7, 300, kept))
    )
    ours, theirs = bench.blank(7, 300, 1), bench.blank(7, 300, 1)

    def fields(part, state, out=theirs):
        arrays = {"x": bench.strided(x, part), "out": bench.strided(out, part)}
        arrays |= {"weight": bench.strided(weight), "state": bench.strided(state)}
        return arrays | {"tokens": 1, "channels": 300, "taps": taps, "kept": kept}

    expected = _in_turn(bench, "convolve", 7, state, fields)
    bench.run("convolve", batch=7, consecutive=True, **fields(lambda x: x, state, ours))
    np.testing.assert_array_equal(bench.get(state), expected)
    np.testing.assert_array_equal(bench.get(ours), bench.get(theirs))


@pytest.mark.parametrize("rows", [2, 19])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_consecutive_rows_of_a_recurrence(bench, rows, is_transposed):
    given = {name: bench.normal(rows, 1, 2, 48) for name in "qk"}
    given |= {"v": bench.normal(rows, 1, 4, 48), "beta": bench.normal(rows, 1, 4, scale=0.3)}
    given["step"] = bench.put(-bench.random.random((rows, 1, 4)))
    state = bench.normal(rows, 4, 48, 48, dtype=FLOAT32)
    ours, theirs = bench.blank(rows, 1, 4, 48), bench.blank(rows, 1, 4, 48)

    def fields(part, state, out=theirs):
        found = {name: bench.strided(x, part) for name, x in (given | {"out": out}).items()}
        laid = bench.strided(state, lambda x: x.swapaxes(2, 3) if is_transposed else x)
        found |= {"first_state": laid, "last_state": laid, "tokens": 1, "heads": 4, "key_heads": 2}
        found |= {"key_size": 48, "value_size": 48, "normalizes": 1, "q_scale": 1}
        return found | {"least_step": -9, "most_step": 9}

    expected = _in_turn(bench, "recur", rows, state, fields)
    bench.run("recur", batch=rows, consecutive=True, **fields(lambda x: x, state, ours))
    np.testing.assert_array_equal(bench.get(state), expected)
    np.testing.assert_array_equal(bench.get(ours), bench.get(theirs))
