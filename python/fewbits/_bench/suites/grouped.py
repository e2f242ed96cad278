"""A mixture of experts, of which a few are active."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import numpy as np

import fewbits as fb
from fewbits._bench import arguments
from fewbits._bench.harness import LOOSE_TOLERANCE, TOLERANCES, Harness
from fewbits._bench.report import FLOOR, OURS, Result
from fewbits._dtypes import FLOAT32, INT32, Shape
from fewbits._ops.products import force_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_weight_options(parser, any_format=True)
    parser.add_argument("--experts", type=arguments.count, help="default: 64, or 16 on the CPU")
    parser.add_argument("--active", type=arguments.count, default=8)
    parser.add_argument(
        "--rows", type=arguments.counts, default=[1, 4, 16, 64], help="for each active expert"
    )
    parser.add_argument("--product", choices=["linear", "matmul"], default="linear")


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    experts = options.experts or (64 if harness.on_gpu else 16)
    if options.active > experts:
        raise ValueError(f"--active is {options.active}, but there are {experts} experts")
    for shape in options.shapes or [(1536, 2048)]:
        yield from _measure(options, harness, (experts, *shape))


def _measure(options: argparse.Namespace, harness: Harness, shape: Shape) -> Iterator[Result]:
    experts, active, dtype = shape[0], options.active, harness.dtype(options.dtype)
    backward = options.product == "matmul"
    product = fb.grouped_matmul if backward else fb.grouped_linear
    q = arguments.weight(options, harness, shape)
    decoded = harness.floats(fb.dequantize(q, dtype=FLOAT32))
    floor = harness.floor(q.nbytes * active // experts)
    copies = harness.copies(q)
    # Each turn wakes other experts, so that all of every copy is read before any of it again.
    turns = [np.arange(active) * (experts // active) + turn for turn in range(experts // active)]
    tolerance = LOOSE_TOLERANCE if q._layout.is_llm_int8 else TOLERANCES[dtype.name]

    for rows in options.rows:
        x = harness.random((rows * active, shape[1 if backward else 2]), dtype)
        offsets = [
            harness.put((rows * np.searchsorted(chosen, np.arange(experts + 1))).astype(INT32))
            for chosen in turns
        ]
        with force_kernel(None) as forcing:
            y = harness.floats(product(x, q, offsets[0])).reshape(active, rows, -1)
        picked = decoded[turns[0]] if backward else decoded[turns[0]].swapaxes(1, 2)
        error = harness.check(
            OURS, y, harness.floats(x).reshape(active, rows, -1) @ picked, tolerance
        )
        calls = [(x, copy, each) for each in offsets for copy in copies]
        time = harness.time(lambda call: product(*call), calls)
        case = {"product": options.product, "weight": arguments.weight_name(q), "dtype": dtype.name}
        yield Result(
            {**case, "active": active, "rows": rows},
            {OURS: time, FLOOR: floor},
            {"error": error, "kernel": forcing.plans[0].kernel},
        )
