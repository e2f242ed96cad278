"""The time of a call on a weight so small that only the host's work counts."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import fewbits as fb
from fewbits._arrays import Array
from fewbits._bench.harness import LOOSE_TOLERANCE, Harness
from fewbits._bench.report import DENSE, OURS, PEER, Result

_SIZE = 64
_CALLS_PER_PASS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    dtype = harness.dtype(None)
    x, bias = harness.random((1, _SIZE), dtype), harness.random((_SIZE,), dtype)
    q = fb.quantize(harness.random((_SIZE, _SIZE), dtype))
    w = fb.dequantize(q)

    def race(name: str, x: Array, expected: Array, contenders: dict[str, Any]) -> Result:
        times: dict[str, float | None] = {}
        for who, call in contenders.items():
            harness.check(who, call(x), expected, LOOSE_TOLERANCE)
            times[who] = harness.time(call, [x] * _CALLS_PER_PASS, eager=True)
        return Result({"against": name, "weight": f"{_SIZE}x{_SIZE} nf4", "rows": 1}, times, {})

    expected = harness.floats(x) @ harness.floats(w).T
    if not harness.on_gpu:
        yield race(
            "x @ w.T", x, expected, {OURS: lambda x: fb.linear(x, q), DENSE: lambda x: x @ w.T}
        )
    elif not harness.torch:
        yield race("nothing", x, expected, {OURS: lambda x: fb.linear(x, q)})
    if harness.torch:
        layer, added = harness.torch.nn.Linear(_SIZE, _SIZE), harness.as_torch(bias)
        layer.weight.data, layer.bias.data = harness.as_torch(w), added
        contenders = {OURS: lambda x: fb.linear(x, q, added), DENSE: layer}
        if harness.bnb:
            codes, state = harness.for_bitsandbytes(q)
            contenders[PEER] = functools.partial(
                harness.bnb.matmul_4bit, B=codes.t(), quant_state=state, bias=added
            )
        with harness.torch.no_grad():
            result = race(
                "nn.Linear", harness.as_torch(x), expected + harness.floats(bias), contenders
            )
        yield result
