"""An LLM.int8 layer with outlier columns, called eagerly, so that the host's time counts."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fewbits as fb
from fewbits._arrays import Array
from fewbits._bench import arguments
from fewbits._bench.harness import LOOSE_TOLERANCE, Harness
from fewbits._bench.report import DENSE, FLOOR, OURS, PEER, Result
from fewbits._dtypes import FLOAT16, FLOAT32, FLOAT_NAMES, DType, Shape
from fewbits._ops.products import force_kernel

_GPU_SHAPES, _GPU_ROWS = [(14336, 4096)], [1, 4, 16, 64, 256, 4096]
_CPU_SHAPES, _CPU_ROWS = [(4096, 4096)], [1, 16, 64, 512]
_LARGEST_USUAL, _OUTLIER = 5.0, 20.0  # either side of the usual threshold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", type=arguments.shapes, metavar="NxK,...", help="of the weight")
    parser.add_argument("--rows", type=arguments.counts, metavar="M,...", help="of x")
    parser.add_argument("--threshold", type=float, default=6.0, help="default: 6")
    parser.add_argument(
        "--outliers", type=int, default=16, help=f"columns of x near {_OUTLIER:g}; default: 16"
    )
    parser.add_argument(
        "--dtype",
        choices=FLOAT_NAMES,
        help="default: float16 on a GPU, float32 on the CPU",
    )


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    dtype = FLOAT16 if harness.on_gpu and not options.dtype else harness.dtype(options.dtype)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of float32 on every call
    for shape in options.shapes or (_GPU_SHAPES if harness.on_gpu else _CPU_SHAPES):
        if not 0 <= options.outliers <= shape[1]:
            raise ValueError(f"--outliers is {options.outliers} but must be from 0 to {shape[1]}")
        contest = _Contest(harness, shape, dtype, options.threshold)
        for rows in options.rows or (_GPU_ROWS if harness.on_gpu else _CPU_ROWS):
            yield contest.measure(rows, options.outliers)


class _Contest:
    """Every contender's copies of one weight."""

    def __init__(self, harness: Harness, shape: Shape, dtype: DType, threshold: float) -> None:
        self.harness, self.shape, self.dtype, self.threshold = harness, shape, dtype, threshold
        q = fb.quantize(harness.random(shape, dtype), "int8")
        self.floor = harness.floor(q.nbytes)
        self.decoded = harness.floats(fb.dequantize(q, dtype=FLOAT32))
        self.ours = harness.copies(q)
        self.theirs = [self._peer_state(copy) for copy in self.ours] if harness.bnb else []
        # NumPy has a fast product for float32 only.
        self.numpy_dense = not harness.on_gpu and dtype == FLOAT32
        self.dense = harness.copies(fb.dequantize(q)) if self.numpy_dense or harness.torch else []

    def _peer_state(self, q: fb.QuantizedTensor) -> Any:
        state = self.harness.bnb.MatmulLtState()
        state.CB, state.SCB = map(self.harness.as_torch, (q.codes, q._parts["scales"]))
        state.threshold, state.has_fp16_weights, state.is_training = self.threshold, False, False
        return state

    def measure(self, rows: int, outliers: int) -> Result:
        harness, threshold = self.harness, self.threshold
        random = np.random.default_rng(0)
        values = random.standard_normal((rows, self.shape[1]), FLOAT32)
        values = values.clip(-_LARGEST_USUAL, _LARGEST_USUAL)
        if threshold:
            values[:, random.permutation(self.shape[1])[:outliers]] += _OUTLIER
        x = harness.put(values.astype(self.dtype))
        tensor = harness.as_torch(x) if harness.torch else None
        expected = harness.floats(x) @ self.decoded.T

        def timed(name: str, call: Callable[[Any], Array], data: list[Any]) -> float:
            harness.check(name, call(data[0]), expected, LOOSE_TOLERANCE)
            return harness.time(call, data, eager=True)

        def ours(q: fb.QuantizedTensor) -> Array:
            return fb.linear(x, q, threshold=threshold)

        with force_kernel(None) as chosen:
            error = harness.check(OURS, ours(self.ours[0]), expected, LOOSE_TOLERANCE)
        times: dict[str, float | None] = {OURS: timed(OURS, ours, self.ours), FLOOR: self.floor}
        dense = [timed(DENSE, lambda w: x @ w.T, self.dense)] if self.numpy_dense else []
        if harness.torch:
            weights = [harness.as_torch(w) for w in self.dense]
            dense.append(
                timed(DENSE, lambda w: harness.torch.nn.functional.linear(tensor, w), weights)
            )
        if dense:
            times[DENSE] = min(dense)
        if self.theirs:
            times[PEER] = timed(
                PEER, lambda s: harness.bnb.matmul(tensor, s.CB, state=s), self.theirs
            )

        case: dict[str, object] = {
            "weight": arguments.weight_name(self.ours[0]),
            "dtype": self.dtype.name,
            "outliers": outliers if threshold else 0,
            "rows": rows,
        }
        return Result(case, times, {"error": error, "kernel": chosen.plans[0].kernel})
