"""The time of a call on a weight so small that only the host's work counts."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import fewbits as fb
from fewbits._arrays import Array
from fewbits._bench.report import DENSE, OURS, PEER, Result
from fewbits._bench.rig import LOOSE_TOLERANCE, Rig

_SIZE = 64
_CALLS_PER_PASS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace, rig: Rig) -> Iterator[Result]:
    dtype = rig.dtype(None)
    x, bias = rig.random((1, _SIZE), dtype), rig.random((_SIZE,), dtype)
    q = fb.quantize(rig.random((_SIZE, _SIZE), dtype))
    w = fb.dequantize(q)

    def race(name: str, x: Array, expected: Array, contenders: dict[str, Any]) -> Result:
        times: dict[str, float | None] = {}
        for who, call in contenders.items():
            rig.check(who, call(x), expected, LOOSE_TOLERANCE)
            times[who] = rig.time(call, [x] * _CALLS_PER_PASS, eager=True)
        return Result({"against": name, "weight": f"{_SIZE}x{_SIZE} nf4", "rows": 1}, times, {})

    expected = rig.floats(x) @ rig.floats(w).T
    if not rig.on_gpu:
        yield race(
            "x @ w.T", x, expected, {OURS: lambda x: fb.linear(x, q), DENSE: lambda x: x @ w.T}
        )
    elif not rig.torch:
        yield race("nothing", x, expected, {OURS: lambda x: fb.linear(x, q)})
    if rig.torch:
        layer, added = rig.torch.nn.Linear(_SIZE, _SIZE), rig.as_torch(bias)
        layer.weight.data, layer.bias.data = rig.as_torch(w), added
        contenders = {OURS: lambda x: fb.linear(x, q, added), DENSE: layer}
        if rig.bnb:
            codes, state = rig.for_bitsandbytes(q)
            contenders[PEER] = functools.partial(
                rig.bnb.matmul_4bit, B=codes.t(), quant_state=state, bias=added
            )
        with rig.torch.no_grad():
            result = race("nn.Linear", rig.as_torch(x), expected + rig.floats(bias), contenders)
        yield result
