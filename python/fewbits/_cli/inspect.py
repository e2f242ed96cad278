"""List a checkpoint's tensors and check them.

The exit status is 1 if anything is wrong.
"""

from __future__ import annotations

import argparse
import json
import math
import sys

from fewbits._cli import _paths
from fewbits._cli._sizes import size
from fewbits._convert import validation
from fewbits._convert.source import Source
from fewbits._errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=_paths.SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def run(options: argparse.Namespace) -> int:
    source = Source(options.path)
    tensors, problems = validation.examine(source)
    if options.json:
        listed = [tensor._asdict() for tensor in tensors]
        print(json.dumps({"tensors": listed, "problems": problems}, indent=2))
        return int(bool(problems))

    rows = [
        (printable(t.name), " x ".join(map(str, t.shape)) or "scalar", _storage(t), size(t.nbytes))
        for t in tensors
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    values = sum(math.prod(tensor.shape) for tensor in tensors)
    settings = (source.config or {}).get("quantization_config")
    if isinstance(settings, dict) and "quant_method" in settings:
        print(f"Quantized as {printable(str(settings['quant_method']))}, by its config")
    print(
        f"{len(tensors)} tensors, {sum(t.format is not None for t in tensors)} of them quantized; "
        f"{values:,} values in {size(source.nbytes)}, {8 * source.nbytes / max(values, 1):.2f} "
        f"bits each; problems: {len(problems) or 'none'}"
    )
    for problem in problems:
        print(f"fewbits inspect: {printable(problem)}", file=sys.stderr)
    return int(bool(problems))


def _storage(tensor: validation.Listing) -> str:
    if tensor.format is None:
        return tensor.dtype
    blocks = (
        ""
        if (tensor.format, (tensor.blocksize,)) == ("int8", tensor.shape[-1:])
        else f"/{tensor.blocksize}"
    )
    return f"{tensor.format}{blocks}{' nested' * tensor.nested} of {tensor.dtype}"
