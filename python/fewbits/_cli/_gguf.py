"""What `fewbits quantize` does differently when DST is a GGUF file."""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._convert import adapter
from fewbits._convert.conversion import Outcome, Request
from fewbits._convert.source import Source
from fewbits._errors import FewbitsError
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.gguf_tokens import PREFIX
from fewbits._formats.layout import GGUF_FORMATS
from fewbits._selection import Recipe

if TYPE_CHECKING:
    from fewbits._convert.gguf.conversion import GgufConversion


def recipe(options: argparse.Namespace) -> Recipe:
    for flag in ("blocksize", "nested", "zero_points"):
        if getattr(options, flag) not in (None, False):
            raise ValueError(f"GGUF's types are fixed: leave --{flag.replace('_', '-')} out")
    if options.size and options.format:
        raise ValueError("--size chooses the formats: leave --format out")
    if options.calibrate and options.method == "absmax":
        raise ValueError("--calibrate searches, so it rules out --method absmax")
    if (format := options.format or "q4_k") not in GGUF_FORMATS:
        raise ValueError(f"--format is {format}, but a GGUF file takes {', '.join(GGUF_FORMATS)}")
    return Recipe(format, method=options.method or "search")


def convert(
    source: Source, request: Request, options: argparse.Namespace
) -> tuple[GgufConversion, Outcome | None]:
    try:
        from fewbits._convert.gguf.conversion import GgufConversion
    except ImportError as error:
        raise FewbitsError(f"a GGUF file needs {error.name}: pip install 'fewbits[hf]'") from None
    is_free = not options.format and not options.size
    build, wider = (
        functools.partial(GgufConversion, chooses=is_free),
        Recipe("q8_0") if is_free else None,
    )
    conversion = adapter.planned(build, source, request, options.adapter, wider)
    pairs = _vocabulary(
        source.original, conversion.model.config, Path(options.source).resolve().name
    )
    if options.dry_run:
        return conversion, None
    return conversion, conversion.write_file(options.destination, options.force, pairs)


def _vocabulary(source: Source, config: dict[str, Any], name: str) -> dict[str, Any]:
    from fewbits.hf import _gguf_vocabulary

    if isinstance(file := source.tensors, GgufCheckpoint):
        kept = ("tokenizer.", "general.name", "general.license", "general.sampling.")
        return {key: value for key, value in file.pairs.items() if key.startswith(kept)}
    if source.folder and (tokenizer := _gguf_vocabulary.tokenizer_in(source.folder)) is not None:
        return _gguf_vocabulary.metadata_of(tokenizer, source.folder, config, name)
    print("fewbits: the source has no tokenizer, so the GGUF file takes only ids", file=sys.stderr)
    return {f"{PREFIX}model": "none"}
