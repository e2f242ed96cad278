"""Routing to experts on every backend, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import _dtypes
from fewbits._calls import layers
from layer_bench import sigmoid

pytestmark = pytest.mark.sanitizer
FLOAT32 = _dtypes.FLOAT32


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


SCORINGS = {
    "as_given": lambda x: x,
    "by_sigmoid": sigmoid,
    "by_softmax": softmax,
    "by_sum": lambda x: x / (x.sum(-1, keepdims=True) + 0.125),
}


@pytest.mark.parametrize(
    ("tokens", "experts", "top"), [(1, 128, 8), (5, 3, 3), (40, 60, 7), (2, 1024, 1)]
)
@pytest.mark.parametrize(
    ("scoring", "weighting"),
    [
        ("by_softmax", "as_given"),
        ("by_softmax", "by_sum"),
        ("as_given", "by_softmax"),
        ("by_sigmoid", "by_sum"),
    ],
)
def test_route(bench, tokens, experts, top, scoring, weighting):
    # Coarse logits, so that there are ties.
    logits = bench.put(np.round(bench.random.standard_normal((tokens, experts)) * 4) / 4)
    choices, weights = bench.blank(tokens, top, dtype=np.int64), bench.blank(tokens, top)
    fields = {"tokens": tokens, "experts": experts, "top": top, "eps": 0.125, "scale": 2.5}
    fields |= {
        "scoring": layers.SCORINGS.index(scoring),
        "weighting": layers.SCORINGS.index(weighting),
    }
    bench.run(
        "route", **fields, logits=logits, choices=choices, weights=weights, weight_dtype=bench.code
    )
    best = np.argsort(-bench.get(logits), kind="stable")[:, :top]
    np.testing.assert_array_equal(bench.get(choices), best)
    scores = np.take_along_axis(SCORINGS[scoring](bench.get(logits)), best, 1)
    bench.assert_close(weights, 2.5 * SCORINGS[weighting](scores))


@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(256, 8, 4), (12, 3, 1), (64, 1, 1)])
def test_route_with_a_bias_and_groups(bench, experts, groups, top_groups):
    logits, bias = bench.normal(9, experts), bench.normal(experts, dtype=FLOAT32)
    choices, weights = bench.blank(9, 3, dtype=np.int64), bench.blank(9, 3, dtype=FLOAT32)
    fields = {"tokens": 9, "experts": experts, "top": 3, "groups": groups, "top_groups": top_groups}
    fields |= {
        "scoring": layers.SCORINGS.index("by_sigmoid"),
        "scale": 1,
        "bias": bench.strided(bias),
    }
    bench.run("route", **fields, logits=logits, choices=choices, weights=weights)
    scores = sigmoid(bench.get(logits))
    ranks = (scores + bench.get(bias)).reshape(9, groups, -1)
    places = np.argsort(np.argsort(-np.sort(ranks)[..., -2:].sum(-1)))
    best = np.argsort(-np.where(places[..., None] < top_groups, ranks, -np.inf).reshape(9, -1))[
        :, :3
    ]
    np.testing.assert_array_equal(bench.get(choices), best)
    bench.assert_close(weights, np.take_along_axis(scores, best, 1))


def test_logits_that_are_not_numbers_route_within_bounds(bench):
    logits = bench.put([[np.nan, 1, np.nan, -np.inf], [np.nan] * 4, [-np.inf] * 4])
    choices, weights = bench.blank(3, 2, dtype=np.int64), bench.blank(3, 2, dtype=FLOAT32)
    bench.run("route", tokens=3, experts=4, top=2, logits=logits, choices=choices, weights=weights)
    assert all(len(set(row) & set(range(4))) == 2 for row in bench.get(choices))


@pytest.mark.parametrize(
    ("tokens", "experts", "top", "cols"),
    [(1, 128, 8, 2048), (5, 3, 3, 8), (90, 60, 7, 72), (2, 1024, 37, 4104), (700, 9, 5, 16)],
)
def test_dispatch_and_combine(bench, tokens, experts, top, cols):
    chosen = bench.random.integers(-1, experts + 2, (tokens, top))  # some name no expert
    fields = {"tokens": tokens, "experts": experts, "top": top, "cols": cols} | {
        "choices": bench.put(chosen, np.int64),
        "weights": bench.normal(tokens, top, dtype=FLOAT32),
        "tokens_rows": bench.normal(tokens, cols),
        "sorted_rows": bench.blank(tokens * top, cols),
        "places": bench.blank(tokens, top, dtype=np.int32),
        "sorted_experts": bench.blank(tokens * top, dtype=np.int32),
        "offsets": bench.blank(experts + 1, dtype=np.int32),
    }
    bench.run("dispatch", **fields)
    keys = np.where(chosen < 0, experts, np.minimum(chosen, experts))
    order = np.argsort(keys, None, kind="stable")
    exact = {
        "places": np.argsort(order).reshape(tokens, top),
        "sorted_experts": np.minimum(keys.flat[order], experts - 1),
        "offsets": np.searchsorted(keys.flat[order], np.arange(experts + 1)),
        "sorted_rows": bench.get(fields["tokens_rows"])[order // top],
    }
    for name, expected in exact.items():
        np.testing.assert_array_equal(bench.get(fields[name]), expected, name)

    fields |= {
        "sorted_rows": bench.normal(tokens * top, cols),
        "tokens_rows": bench.blank(tokens, cols),
    }
    bench.run("combine", **fields)
    weights = bench.get(fields["weights"]) * (keys < experts)
    rows = bench.get(fields["sorted_rows"])[exact["places"]]
    bench.assert_close(fields["tokens_rows"], (rows * weights[..., None]).sum(1))

    if bench.place.on_gpu:
        mixture = {name: bench.at(x) if hasattr(x, "shape") else x for name, x in fields.items()}
        of_rows, of_weights = (
            bench.blank(tokens * top, cols),
            bench.blank(tokens, top, dtype=FLOAT32),
        )
        made = {"grad_rows": of_rows, "grad_weights": of_weights}
        bench.run("combine_backward", mixture=mixture | {"dtype": bench.code}, **made)
        gradient = bench.get(fields["tokens_rows"])[:, None]
        bench.assert_close(of_rows, gradient * weights[..., None], lambda x: x[exact["places"]])
        bench.assert_close(of_weights, (gradient * rows).sum(2) * (keys < experts))
