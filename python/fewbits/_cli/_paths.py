"""The arguments that the converting commands share."""

from __future__ import annotations

import argparse

from fewbits._convert.destination import is_single_file
from fewbits._convert.source import Source

SOURCE_HELP = "a safetensors or GGUF file, a model's folder, or its name on the Hugging Face Hub"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=SOURCE_HELP)
    parser.add_argument(
        "destination", metavar="DST", help="a new folder; or, if SRC is a file, a .safetensors file"
    )
    parser.add_argument("--force", action="store_true", help="replace the model that is at DST")


def source(options: argparse.Namespace) -> Source:
    return Source(options.source, alone=is_single_file(options.destination))
