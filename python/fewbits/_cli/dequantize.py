"""Turn a quantized model back into floats, one tensor at a time."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from pathlib import Path

from fewbits._cli import _paths
from fewbits._cli._sizes import size
from fewbits._convert import decoding
from fewbits._convert.destination import is_single_file
from fewbits._convert.source import Source
from fewbits._dtypes import FLOAT_NAMES
from fewbits._errors import FormatError
from fewbits._files.gguf_reader import GgufCheckpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _paths.add_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=FLOAT_NAMES,
        help="of every float tensor; by default each gets the dtype that it had",
    )


def run(options: argparse.Namespace) -> int:
    source = _paths.source(options)
    target, add_files = options.destination, functools.partial(_add_tokenizer, source, options)
    count, nbytes = decoding.dequantize(source, target, options.dtype, options.force, add_files)
    print(
        f"{options.destination}: {size(source.nbytes)} -> {size(nbytes)}, {count} weights decoded"
    )
    return 0


def _add_tokenizer(source: Source, options: argparse.Namespace, folder: Path) -> None:
    """A GGUF file has it inside."""
    file = source.tensors
    if not isinstance(file, GgufCheckpoint) or is_single_file(options.destination):
        return
    if file.generation:
        tokens = {name: file.config[name] for name in ("bos_token_id", "eos_token_id")}
        (folder / "generation_config.json").write_text(json.dumps(tokens | file.generation))
    try:
        from fewbits.hf._gguf_tokenizer import tokenizer_of

        tokenizer_of(file.path, file.pairs).save_pretrained(folder)
    except (ImportError, FormatError) as error:
        reason = "it needs pip install 'fewbits[hf]'" if isinstance(error, ImportError) else error
        print(f"fewbits dequantize: the tokenizer is left out: {reason}", file=sys.stderr)
