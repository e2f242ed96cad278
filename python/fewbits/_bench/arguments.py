"""Options that several suites share."""

from __future__ import annotations

import argparse
import re

from fewbits._dtypes import FLOAT_NAMES, Shape
from fewbits._formats.layout import FORMATS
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


def add_weight_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", type=shapes, metavar="NxK,...", help="of the weight")
    parser.add_argument("--format", choices=FORMATS, default="nf4")
    parser.add_argument("--blocksize", type=count)
    parser.add_argument("--nested", action="store_true")
    parser.add_argument(
        "--dtype",
        choices=FLOAT_NAMES,
        help="default: bfloat16 on a GPU, float32 on the CPU",
    )


def weight_name(q: QuantizedTensor) -> str:
    nested = "nested " if q._layout.nested_blocksize else ""
    return f"{'x'.join(map(str, q.shape))} {nested}{q.format}"
