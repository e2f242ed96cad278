"""Products with a quantized weight, for a range of row counts."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fewbits as fb
from fewbits._arrays import Array
from fewbits._bench import arguments
from fewbits._bench.harness import LOOSE_TOLERANCE, TOLERANCES, Harness
from fewbits._bench.report import DENSE, FLOOR, OURS, PEER, Result
from fewbits._bench.torch_int4 import TorchInt4
from fewbits._calls.products import ACTIVATIONS
from fewbits._dtypes import FLOAT32, Shape
from fewbits._formats.layout import FOUR_BIT
from fewbits._ops.products import UnsupportedError, force_kernel, kernel_names

_GPU_SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]
_GPU_ROWS = [1, 4, 16, 32, 64, 128, 256, 512, 2048]
_CPU_SHAPES = [(4096, 4096)]
_CPU_ROWS = [1, 8, 64, 512]
_ROUNDED_TOLERANCE = 2**-4  # E4M3's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_weight_options(parser, any_format=True)
    parser.add_argument("--rows", type=arguments.counts, metavar="M,...", help="of x")
    parser.add_argument("--product", choices=["linear", "matmul"], default="linear")
    parser.add_argument("--activations", choices=ACTIVATIONS, help="also time x rounded to this")
    parser.add_argument("--no-dense", action="store_true", help="leave out the dense product")
    parser.add_argument(
        "--kernels", metavar="TEXT,...", help="also force each kernel whose name has such a text"
    )


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    for shape in options.shapes or (_GPU_SHAPES if harness.on_gpu else _CPU_SHAPES):
        contest = _Contest(options, harness, shape)
        for rows in options.rows or (_GPU_ROWS if harness.on_gpu else _CPU_ROWS):
            yield contest.measure(rows)


class _Contest:
    """Every contender's copies of one weight."""

    def __init__(self, options: argparse.Namespace, harness: Harness, shape: Shape) -> None:
        self.options, self.harness, self.shape = options, harness, shape
        self.dtype = harness.dtype(options.dtype)
        self.backward = options.product == "matmul"
        q = arguments.weight(options, harness, shape)
        self.floor = harness.floor(q.nbytes)
        self.decoded = harness.floats(fb.dequantize(q, dtype=FLOAT32))
        self.ours = harness.copies(q)
        self.theirs = []
        if harness.bnb and q.format in FOUR_BIT:
            self.theirs = [harness.for_bitsandbytes(copy) for copy in self.ours]
        self.dense: dict[str, list[Array]] = {}
        if not options.no_dense:
            if harness.torch and (harness.on_gpu or self.dtype != FLOAT32):
                self.dense[DENSE] = harness.copies(harness.as_torch(fb.dequantize(q)))
            if not harness.on_gpu:
                name = DENSE if self.dtype == FLOAT32 else f"{DENSE} float32"
                self.dense[name] = harness.copies(self.decoded)
        self.int4 = None
        if harness.torch and not (harness.on_gpu or self.backward) and TorchInt4.fits(harness, q):
            self.int4 = TorchInt4(harness, shape)

    def measure(self, rows: int) -> Result:
        harness, options = self.harness, self.options
        x = harness.random((rows, self.shape[0 if self.backward else 1]), self.dtype)
        expected = harness.floats(x) @ self._oriented(self.decoded)
        tolerance = LOOSE_TOLERANCE if options.format == "int8" else TOLERANCES[self.dtype.name]
        product = fb.matmul if self.backward else fb.linear
        errors = {}

        def timed(name: str, call: Callable[[Any], Array], data: list[Any], limit: float) -> float:
            errors[name] = harness.check(name, call(data[0]), expected, limit)
            return harness.time(call, data)

        times: dict[str, float | None] = {}
        with force_kernel(None) as chosen:
            times[OURS] = timed(OURS, lambda q: product(x, q), self.ours, tolerance)
        if kind := options.activations:
            rounding = functools.partial(product, x, activations=kind)
            times[f"{kind} x"] = timed(kind, rounding, self.ours, _ROUNDED_TOLERANCE)
        times[FLOOR] = self.floor
        tensor = harness.as_torch(x) if harness.torch else None
        for name, copies in self.dense.items():
            times[name] = min(
                timed(name, functools.partial(self._dense, left), weights, LOOSE_TOLERANCE)
                for left, weights in self._dense_operands(x, copies)
            )
        if self.int4:
            times["torch int4"] = self.int4.time(tensor)
        if self.theirs:
            times[PEER] = timed(
                PEER, lambda w: self._peer(tensor, *w), self.theirs, LOOSE_TOLERANCE
            )
        for kernel in self._forced_kernels():
            name = f"[{kernel}]"
            try:
                with force_kernel(kernel):
                    times[name] = timed(name, lambda q: product(x, q), self.ours, tolerance)
            except UnsupportedError:
                times[name] = None

        weight = arguments.weight_name(self.ours[0])
        case = {
            "product": options.product,
            "weight": weight,
            "dtype": self.dtype.name,
            "rows": rows,
        }
        return Result(case, times, {"error": errors[OURS], "kernel": chosen.plans[0].kernel})

    def _oriented(self, w: Array) -> Array:
        return w if self.backward else w.T

    def _dense(self, x: Array, w: Array) -> Array:
        return x @ self._oriented(w)

    def _dense_operands(self, x: Array, copies: list[Array]) -> Iterator[tuple[Array, list[Array]]]:
        """For each library that can multiply by these. NumPy is fast in float32 only."""
        harness = self.harness
        if isinstance(copies[0], np.ndarray):
            x = harness.floats(x)
            yield x, copies
        if harness.torch:
            yield harness.as_torch(x), [harness.as_torch(w) for w in copies]

    def _peer(self, x: Array, codes: Array, state: Any) -> Array:
        bnb = self.harness.bnb
        if self.backward:
            return x @ bnb.functional.dequantize_4bit(codes, state)
        return bnb.matmul_4bit(x, codes.t(), quant_state=state)

    def _forced_kernels(self) -> list[str]:
        wanted = [] if self.options.kernels is None else self.options.kernels.split(",")
        return [
            name for name in kernel_names(self.harness.backend) if any(t in name for t in wanted)
        ]
