"""Greedy search on every backend, against NumPy's argmax."""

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
