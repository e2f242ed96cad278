"""Options that several suites share."""

from __future__ import annotations

import argparse
import re

import fewbits as fb
from fewbits import _tensor
from fewbits._bench.harness import Harness
from fewbits._dtypes import FLOAT_NAMES, Shape
from fewbits._formats.catalog import CATALOG, NESTED_BLOCKSIZE, TRELLIS
from fewbits._formats.layout import FORMATS, FOUR_BIT, Layout, check_rate, of_trellis
from fewbits._formats.samples import random_parts
from fewbits._tensor import QuantizedTensor


def count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]*", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def counts(text: str) -> list[int]:
    """Such as 1,4,16."""
    return [count(item) for item in text.split(",")]


def shapes(text: str) -> list[Shape]:
    """Such as 4096x4096,14336x4096."""
    found = [tuple(map(count, item.split("x"))) for item in text.lower().split(",")]
    if any(len(shape) != 2 for shape in found):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 4096x4096,576x1536")
    return found


def add_weight_options(parser: argparse.ArgumentParser, *, any_format: bool = False) -> None:
    parser.add_argument("--shapes", type=shapes, metavar="NxK,...", help="of the weight")
    formats = (*CATALOG, TRELLIS.name) if any_format else FORMATS
    parser.add_argument("--format", choices=formats, default="nf4")
    if any_format:
        parser.add_argument("--bits", type=float, help="for trellis (default 4)")
        parser.add_argument("--zero-points", action="store_true", help="for integer formats")
    parser.add_argument("--blocksize", type=count)
    parser.add_argument("--nested", action="store_true")
    parser.add_argument(
        "--dtype",
        choices=FLOAT_NAMES,
        help="default: bfloat16 on a GPU, float32 on the CPU",
    )


def weight(options: argparse.Namespace, harness: Harness, shape: Shape) -> QuantizedTensor:
    """Quantized from random values if the format is bitsandbytes', else of random codes."""
    dtype, name = harness.dtype(options.dtype), options.format
    if getattr(options, "bits", None) is not None and name != TRELLIS.name:
        raise ValueError(f"--bits is for --format trellis; {name} has its own")
    if name in (*FOUR_BIT, "dynamic8", "int8") and not options.zero_points:
        w = harness.random(shape, dtype)
        return fb.quantize(w, name, blocksize=options.blocksize, nested=options.nested)
    nested = NESTED_BLOCKSIZE if options.nested else 0
    if name == TRELLIS.name:
        layout = of_trellis(check_rate("--bits", options.bits), shape, dtype)
    else:
        layout = Layout(
            name, shape, dtype, options.blocksize, nested, zero_points=options.zero_points
        )
    parts = {part: harness.put(array) for part, array in random_parts(layout).items()}
    return _tensor.from_parts(layout, parts)


def weight_name(q: QuantizedTensor) -> str:
    nested = "nested " if q._layout.spec.scales == "table" else ""
    return f"{'x'.join(map(str, q.shape))} {nested}{q.format}"
