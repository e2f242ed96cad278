"""Choosing tokens on every backend, against NumPy."""

import numpy as np
import pytest
from layer_bench import ROUNDING, Bench

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("cols", [1, 5, 19, 1024, 50257])
@pytest.mark.parametrize("bans", [0, 3, 1024])
def test_pick(backend, dtype, cols, bans):
    bench = Bench(backend, dtype)
    values = np.round(bench.random.standard_normal((6, cols + 3)) * 2)  # so that there are ties
    values[1], values[2, cols // 2 :: 3], values[3, -4] = -np.inf, np.nan, np.inf
    values[4] = -np.abs(values[4])
    banned = bench.random.integers(-2, cols + 2, max(bans, 1))
    banned[:2] = values[0, :cols].argmax()
    logits, tokens, report = bench.put(values), *(bench.blank(6, dtype=np.int64) for _ in "ab")
    fields = {"rows": 6, "cols": cols, "row_stride": cols + 3, "banned_count": bans}
    arrays = {"logits": logits, "tokens": tokens, "report": report}
    bench.run("pick", **fields, **arrays, banned=bench.put(banned, np.int64))
    expected = np.where(np.isin(np.arange(cols), banned[:bans]), -np.inf, values[:, :cols])
    np.testing.assert_array_equal(bench.get(tokens), expected.argmax(1))
    np.testing.assert_array_equal(bench.get(report), expected.argmax(1))
    np.testing.assert_array_equal(bench.get(logits), values)


@pytest.mark.parametrize("cols", [1, 19, 3001, 9100])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (0, 1, 0),
        (7, 1, 0),
        (1500, 0.5, 0),
        (0, 0.613, 0),
        (0, 0, 0),
        (0, 1, 0.3),
        (0, 1, 1),
        (50, 0.871, 0.05),
    ],
)
def test_sample(backend, cols, top_k, top_p, min_p):
    bench, rows = Bench(backend, "float32"), 60
    scores = np.round(bench.random.standard_normal((rows, cols)) * 8) / 4  # so that there are ties
    scores[3, 1:], scores[4, 1::2], scores[5] = -np.inf, -np.inf, 0
    noise, expected = bench.random.exponential(size=scores.shape), [-1] * 3
    for row, each in zip(scores[3:], noise[3:], strict=True):
        weights = np.exp(row - row.max()) * (row >= np.sort(row)[-min(top_k, cols)])
        order = np.argsort(row, kind="stable")[::-1]
        above = np.cumsum(weights[order]) - weights[order]
        weights[order[1:][above[1:] >= top_p * weights.sum()]] = 0
        expected.append(np.argmax(weights * (weights >= min_p) / each))
    scores[0, -1], scores[1, 0], scores[2] = np.nan, np.inf, -np.inf
    fields = {"rows": rows, "cols": cols, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    arrays = {"scores": bench.put(scores), "noise": bench.put(noise)}
    bench.run("sample", **fields, **arrays, tokens=(tokens := bench.blank(rows, dtype=np.int64)))
    np.testing.assert_array_equal(bench.get(tokens), expected)
