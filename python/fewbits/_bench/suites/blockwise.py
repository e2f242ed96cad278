"""Blockwise 8-bit quantizing and decoding."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator

import fewbits as fb
from fewbits._bench import arguments
from fewbits._bench.harness import Harness
from fewbits._bench.report import FLOOR, OURS, PEER, Result

_ROUND_TRIP_TOLERANCE = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--elements", type=arguments.count, help="by default 2^27 on a GPU, 2^24 on the CPU"
    )
    parser.add_argument("--blocksizes", type=arguments.counts, default=[256, 4096])
    parser.add_argument("--dtype", default="float32")


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    count = options.elements or 1 << (16 if harness.quick else 27 if harness.on_gpu else 24)
    x = harness.random((count,), harness.dtype(options.dtype))
    plain = harness.copies(x)
    for blocksize in options.blocksizes:
        quantize = functools.partial(
            fb.quantize, format="dynamic8", blocksize=blocksize, check_finite=False
        )
        q = quantize(x)
        error = harness.check(OURS, fb.dequantize(q), x, _ROUND_TRIP_TOLERANCE)
        floor, packed = harness.floor(x.nbytes + q.nbytes), [quantize(copy) for copy in plain]
        # All are timed eagerly, as bitsandbytes copies its table from the host.
        time = functools.partial(harness.time, eager=True)
        encoding: dict[str, float | None] = {OURS: time(quantize, plain), FLOOR: floor}
        decoding: dict[str, float | None] = {OURS: time(fb.dequantize, packed), FLOOR: floor}
        if harness.bnb:
            encode = functools.partial(
                harness.bnb.functional.quantize_blockwise, blocksize=blocksize
            )
            decode = harness.bnb.functional.dequantize_blockwise
            tensors = [harness.as_torch(copy) for copy in plain]
            theirs = [encode(tensor) for tensor in tensors]
            harness.check(PEER, decode(*theirs[0]), x, _ROUND_TRIP_TOLERANCE)
            encoding[PEER] = time(encode, tensors)
            decoding[PEER] = time(
                lambda pair: harness.bnb.functional.dequantize_blockwise(*pair), theirs
            )
        case = {"elements": str(count), "blocksize": str(blocksize), "dtype": q.dtype.name}
        yield Result({"work": "quantize", **case}, encoding, {"error": error})
        yield Result({"work": "dequantize", **case}, decoding, {"error": error})
