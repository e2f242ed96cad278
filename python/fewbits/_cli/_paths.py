"""The arguments that the converting commands share."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

from fewbits._convert.destination import is_single_file
from fewbits._convert.source import Source
from fewbits._errors import FormatError
from fewbits._files.gguf_reader import GgufCheckpoint

SOURCE_HELP = "a safetensors or GGUF file, a model's folder, or its name on the Hugging Face Hub"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=SOURCE_HELP)
    parser.add_argument(
        "destination",
        metavar="DST",
        help="a new folder; a .safetensors file, if SRC is a file; or for quantize, a .gguf file",
    )
    parser.add_argument("--force", action="store_true", help="replace the model that is at DST")


def source(options: argparse.Namespace) -> Source:
    found = Source(options.source, alone=is_single_file(options.destination))
    if isinstance(found.tensors, GgufCheckpoint):
        found.tokenizer = functools.partial(_tokenizer_in, found.tensors)
    return found


def _tokenizer_in(file: GgufCheckpoint) -> Any:
    from fewbits.hf._gguf_tokenizer import tokenizer_of

    return tokenizer_of(file.path, file.pairs)


def add_tokenizer(source: Source, options: argparse.Namespace, folder: Path) -> None:
    """A GGUF file has it inside."""
    file = source.original.tensors
    if not isinstance(file, GgufCheckpoint) or is_single_file(options.destination):
        return
    if file.generation:
        tokens = {name: file.config[name] for name in ("bos_token_id", "eos_token_id")}
        (folder / "generation_config.json").write_text(json.dumps(tokens | file.generation))
    try:
        _tokenizer_in(file).save_pretrained(folder)
    except (ImportError, FormatError) as error:
        reason = "it needs pip install 'fewbits[hf]'" if isinstance(error, ImportError) else error
        print(f"fewbits: the tokenizer is left out: {reason}", file=sys.stderr)
