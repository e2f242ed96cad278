"""Quantizing and decoding a weight."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Iterator

import fewbits as fb
from fewbits._bench import arguments
from fewbits._bench.harness import Harness
from fewbits._bench.report import FLOOR, OURS, PEER, Result
from fewbits._dtypes import Shape
from fewbits._formats.layout import FOUR_BIT

_ROUND_TRIP_TOLERANCE = 0.2  # FP4 loses about 0.12 of Gaussian data
_AGREEMENT_TOLERANCE = 1e-6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_weight_options(parser)


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    for shape in options.shapes or [(14336, 4096) if harness.on_gpu else (4096, 4096)]:
        yield from _measure(options, harness, shape)


def _measure(options: argparse.Namespace, harness: Harness, shape: Shape) -> Iterator[Result]:
    w = harness.random(shape, harness.dtype(options.dtype))
    quantize = functools.partial(
        fb.quantize,
        format=options.format,
        blocksize=options.blocksize,
        nested=options.nested,
        check_finite=False,
    )
    q = quantize(w)
    error = harness.check(OURS, fb.dequantize(q), w, _ROUND_TRIP_TOLERANCE)
    plain, packed, floor = harness.copies(w), harness.copies(q), harness.floor(w.nbytes + q.nbytes)
    encoding: dict[str, float | None] = {OURS: harness.time(quantize, plain), FLOOR: floor}
    decoding: dict[str, float | None] = {OURS: harness.time(fb.dequantize, packed), FLOOR: floor}
    # New host memory is faulted in page by page, which takes longer than decoding.
    outs = [] if harness.on_gpu else harness.copies(fb.dequantize(q))
    pairs = list(zip(packed, itertools.cycle(outs)))
    filling: dict[str, float | None] = {}
    if pairs:
        filling = {OURS: harness.time(lambda p: fb.dequantize(p[0], out=p[1]), pairs), FLOOR: floor}

    if harness.bnb and q.format in FOUR_BIT:
        decode = harness.bnb.functional.dequantize_4bit
        encode = functools.partial(
            harness.bnb.functional.quantize_4bit,
            blocksize=q.blocksize,
            compress_statistics=options.nested,
            quant_type=q.format,
        )
        theirs = [harness.for_bitsandbytes(copy) for copy in packed]
        harness.check(PEER, decode(*encode(harness.as_torch(w))), w, _ROUND_TRIP_TOLERANCE)
        harness.check(PEER, decode(*theirs[0]), fb.dequantize(q), _AGREEMENT_TOLERANCE)
        # Its quantizer copies a table from the host, which a graph cannot capture.
        encoding[PEER] = harness.time(
            encode, [harness.as_torch(copy) for copy in plain], eager=True
        )
        decoding[PEER] = harness.time(lambda pair: decode(*pair), theirs)
        filling[PEER] = decoding[PEER]  # on the CPU it refuses `out`

    case = {"weight": arguments.weight_name(q), "dtype": q.dtype.name}
    yield Result({"work": "quantize", **case}, encoding, {"error": error})
    yield Result({"work": "dequantize", **case}, decoding, {"error": error})
    if pairs:
        yield Result({"work": "into out", **case}, filling, {"error": error})
