"""Quantizing with method="search", beside plain quantization."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator

import numpy as np

import fewbits as fb
from fewbits._bench import arguments
from fewbits._bench.harness import Harness
from fewbits._bench.report import FLOOR, OURS, Result
from fewbits._dtypes import FLOAT32

_ROUND_TRIP_TOLERANCE = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_weight_options(parser)


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    plain = functools.partial(
        fb.quantize,
        format=options.format,
        blocksize=options.blocksize,
        nested=options.nested,
        check_finite=False,
    )
    for shape in options.shapes or [(14336, 4096) if harness.on_gpu else (4096, 4096)]:
        w = harness.random(shape, harness.dtype(options.dtype))
        copies, uneven = (
            harness.copies(w),
            harness.put(np.geomspace(1, 100, shape[1], dtype=FLOAT32)),
        )
        absmax = harness.time(plain, copies)
        for work, importance in (("search", None), ("weighted", uneven)):
            search = functools.partial(plain, method="search", importance=importance)
            q = search(w)
            error = harness.check(OURS, fb.dequantize(q), w, _ROUND_TRIP_TOLERANCE)
            case = {"weight": arguments.weight_name(q), "dtype": q.dtype.name}
            times: dict[str, float | None] = {OURS: harness.time(search, copies), "absmax": absmax}
            times[FLOOR] = harness.floor(w.nbytes + q.nbytes)
            yield Result({"work": work, **case}, times, {"error": error})
