"""Turn a quantized model back into floats, one tensor at a time."""

from __future__ import annotations

import argparse

from fewbits._cli import _paths
from fewbits._cli._sizes import size
from fewbits._convert import models
from fewbits._dtypes import FLOAT_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _paths.add_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=FLOAT_NAMES,
        help="of every float tensor; by default each gets the dtype that it had",
    )


def run(options: argparse.Namespace) -> int:
    source = _paths.source(options)
    count, nbytes = models.dequantize(source, options.destination, options.dtype, options.force)
    print(
        f"{options.destination}: {size(source.nbytes)} -> {size(nbytes)}, {count} weights decoded"
    )
    return 0
