"""Turn a quantized model back into floats, one tensor at a time."""

from __future__ import annotations

import argparse

from fewbits._cli import _paths
from fewbits._cli._sizes import size
from fewbits._convert import decoded, destination
from fewbits._convert.progress import progress_bar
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
    floats = decoded.as_floats(source, options.dtype)
    if floats is None or not isinstance(tensors := floats.tensors, decoded.Decoded):
        raise ValueError("the source has no tensors in a quantized format that fewbits knows")
    with (
        destination.writing(options.destination, source, floats.config, options.force) as writer,
        progress_bar(floats.nbytes) as progress,
    ):
        _paths.add_tokenizer(source, options, writer.folder)
        for name, entry in tensors.entries.items():
            writer.add(name, tensors[name])
            progress.update(entry.nbytes)
    print(
        f"{options.destination}: {size(source.nbytes)} -> {size(writer.nbytes)}, "
        f"{tensors.count} weights decoded"
    )
    return 0
