"""Quantize a model's linear layers, or make the best model that fits a size.

The result is a checkpoint of bitsandbytes, of compressed-tensors, of EXL3 or of fewbits.hf,
whichever can hold it, or a GGUF file if DST ends in .gguf. The last line printed says what loads
it. A conversion to trellis codes that was stopped resumes when the command is given again.
"""

from __future__ import annotations

import argparse
import collections
import functools
import os
import re
import statistics
import sys
from pathlib import Path

from fewbits import _selection
from fewbits._cli import _gguf, _paths
from fewbits._cli._sizes import parsed, size
from fewbits._convert import adapter, decoded, destination
from fewbits._convert.conversion import LEFT_OUT, Conversion, Outcome, Request
from fewbits._convert.pipeline import Pipeline
from fewbits._convert.source import PIPELINE_INDEX, Source, located
from fewbits._errors import printable
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.layout import FORMATS, GGUF_FORMATS, INTEGERS, check_options, check_rate

_WORST_SHOWN = 5
_NAMES_SHOWN = 6
_READERS = {
    "bitsandbytes": "a bitsandbytes checkpoint, for transformers with bitsandbytes or fewbits.hf",
    "compressed-tensors": "a compressed-tensors checkpoint, for fewbits.hf",
    "exl3": "an EXL3 checkpoint, for fewbits.hf.from_pretrained; never tried in exllamav3",
    "fewbits": "a checkpoint that only fewbits.hf can load: import that before from_pretrained",
    "gguf": "a GGUF file, for llama.cpp, Ollama and fewbits.hf",
    "tensors": "tensors without a config, for fewbits.load",
}
_FOR_DIFFUSERS = {
    "bitsandbytes": "a bitsandbytes checkpoint, for diffusers with bitsandbytes or fewbits.hf",
    "fewbits": "fewbits' own checkpoint, for diffusers after `import fewbits.hf`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _paths.add_arguments(parser)
    parser.add_argument(
        "--size",
        type=parsed,
        help="choose each layer's format so that the tensors fit, such as 90MB, 4.5GB or 6GiB; "
        "implies --embeddings and --experts",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan and write nothing")
    parser.add_argument(
        "--format",
        choices=(*FORMATS, TRELLIS.name, *GGUF_FORMATS),
        help="default: nf4, or in a GGUF file a mix of q4_k's size",
    )
    parser.add_argument("--bits", type=float, help="for trellis: 1 to 8, in halves (default 4)")
    parser.add_argument("--blocksize", type=int, help="how many weights share a scale")
    parser.add_argument("--zero-points", action="store_true", help="make integers asymmetric")
    parser.add_argument("--nested", action="store_true", help="quantize the scales too")
    parser.add_argument(
        "--embeddings", action="store_true", help="quantize the token embeddings and the head too"
    )
    parser.add_argument("--experts", action="store_true", help="quantize experts too")
    parser.add_argument(
        "--method",
        choices=("absmax", "search"),
        help="absmax gives bitsandbytes' bytes; search gives lower error. Default: absmax, but "
        "search in a GGUF file",
    )
    parser.add_argument(
        "--calibrate",
        metavar="TEXTFILE",
        type=Path,
        help="fit the weights to the model's work on this text; needs transformers",
    )
    parser.add_argument(
        "--adapter", metavar="DIR", type=Path, help="merge this adapter of PEFT's in first"
    )
    parser.add_argument("--device", default="cpu", help="where --calibrate runs, such as cuda:0")
    parser.add_argument(
        "--skip",
        metavar="PATTERN",
        action="append",
        default=[],
        help="also keep these as floats: part of a name, such as down_proj or 'layers.0.*_proj'",
    )


def run(options: argparse.Namespace) -> int:
    if options.device != "cpu" and not options.calibrate:
        raise ValueError("--device is only used by --calibrate")
    if options.bits is not None and (options.format != TRELLIS.name or options.size):
        raise ValueError("--bits is for --format trellis, without --size")
    is_gguf = destination.is_gguf(options.destination)
    request = Request(
        _gguf.recipe(options) if is_gguf else _recipe(options),
        options.skip,
        embeddings=options.embeddings or bool(options.size),
        experts=options.experts or bool(options.size),
        size=options.size,
        calibration=options.calibrate,
        device=options.device,
    )
    if os.path.lexists((folder := located(options.source)) / PIPELINE_INDEX):
        return _convert_pipeline(folder, request, options)
    source = _paths.source(options)
    source = decoded.as_floats(source) or source
    conversion, outcome = (_gguf.convert if is_gguf else _convert)(source, request, options)
    _report(conversion, outcome, options)
    return 0


def _convert_pipeline(folder: Path, request: Request, options: argparse.Namespace) -> int:
    for flag in ("size", "calibrate", "adapter"):
        if getattr(options, flag):
            raise ValueError(
                f"--{flag} is for one model, but SRC is a pipeline: name one component's folder"
            )
    if destination.is_gguf(options.destination) or destination.is_single_file(options.destination):
        raise ValueError(f"SRC is a pipeline, so {options.destination} must be a folder")
    pipeline, outcomes = Pipeline(folder, request), {}
    if not options.dry_run:
        with pipeline.writing(options.destination, options.force) as new:
            for name, conversion in pipeline.conversions.items():
                outcomes[name] = conversion.write(str(new / name), False, lambda _: None)
    for name, conversion in pipeline.conversions.items():
        own = vars(options) | {"destination": os.path.join(options.destination, name)}
        _report(conversion, outcomes.get(name), argparse.Namespace(**own))
    return 0


def _report(conversion: Conversion, outcome: Outcome | None, options: argparse.Namespace) -> None:
    source = conversion.source
    _report_plan(source, conversion, outcome, options)
    _report_kept(source, conversion.kept)
    if outcome:
        _report_errors(outcome)
    if source.original is not source:
        print("The source was decoded first, so its own error comes on top of that.")
    is_diffusers = conversion.kind in _FOR_DIFFUSERS and conversion.is_for_diffusers
    readers = (_FOR_DIFFUSERS if is_diffusers else _READERS)[conversion.kind]
    if conversion.has_own_code:
        readers = readers.partition(", for ")[0] + ", for fewbits.hf" * (", for " in readers)
    elif conversion.kind == "compressed-tensors":
        objections = conversion.objections()
        readers += "".join(f" and {name}" for name, why in objections.items() if not why)
        readers = readers.replace(" and ", ", ", readers.count(" and ") - 1)
        for name, why in objections.items():
            if why:
                print(
                    f"fewbits quantize: {name} cannot load this: {printable(why)}", file=sys.stderr
                )
    print(f"It is {readers}." if outcome else f"Nothing was written. It would be {readers}.")


def _convert(
    source: Source, request: Request, options: argparse.Namespace
) -> tuple[Conversion, Outcome | None]:
    wider = None if options.format or options.size else _selection.Recipe("int8", blocksize=32)
    conversion = adapter.planned(Conversion, source, request, options.adapter, wider)
    add_files = functools.partial(_paths.add_tokenizer, source, options)
    if options.dry_run:
        if conversion.is_in_trellis:
            print(conversion.forecast())
        return conversion, None
    return conversion, conversion.write(options.destination, options.force, add_files)


def _recipe(options: argparse.Namespace) -> _selection.Recipe:
    if options.format == TRELLIS.name:
        for flag in ("blocksize", "nested", "zero_points", "method"):
            if getattr(options, flag) not in (None, False, "search"):
                raise ValueError(f"trellis has only --bits: leave --{flag.replace('_', '-')} out")
        return _selection.Recipe(TRELLIS.name, rate=check_rate("--bits", options.bits))
    for flag in ("format", "blocksize", "nested", "zero_points") if options.size else ():
        if getattr(options, flag) not in (None, False):
            raise ValueError(f"--size chooses the formats: leave --{flag.replace('_', '-')} out")
    if (format := options.format or "nf4") in GGUF_FORMATS:
        raise ValueError(f"--format {format} is for a GGUF file, so DST must end in .gguf")
    method = options.method or ("search" if options.calibrate or options.size else "absmax")
    if options.calibrate and method != "search":
        raise ValueError("--calibrate searches, so it rules out --method absmax")
    if options.nested and format not in ("nf4", "fp4", "dynamic8"):
        raise ValueError(f"--nested is for nf4, fp4 and dynamic8, not {format}")
    if method == "search" and _selection.Recipe(format).bits > 4:
        raise ValueError(f"--calibrate and --method search are for 4-bit formats, not {format}")
    if format not in INTEGERS and options.zero_points:
        raise ValueError(f"--zero-points is for int4, int3 and int2, not {format}")
    blocksize = check_options("--blocksize", format, options.blocksize, options.nested, True)
    return _selection.Recipe(
        format, options.nested, method, blocksize, symmetric=not options.zero_points
    )


def _report_plan(
    source: Source, conversion: Conversion, outcome: Outcome | None, options: argparse.Namespace
) -> None:
    """A dry run names every weight."""
    recipes, is_listed = conversion.recipes, options.dry_run or options.size
    sizes = {w.name: conversion.nbytes_of(w) for w in conversion.weights} if is_listed else {}
    nbytes = outcome.nbytes if outcome else conversion.kept_bytes + sum(sizes.values())
    before = source.original.nbytes
    formats = " and ".join(sorted({recipe.format for recipe in recipes.values()}))
    print(
        f"{options.destination}: {size(before)} -> {size(nbytes)} "
        f"({nbytes / before:.0%}), {len(recipes)} weights in {formats}"
    )
    by_label = collections.defaultdict(list)
    for name in sorted(sizes, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name)):
        by_label[_label(recipes[name])].append(name)
    for label, names in sorted(by_label.items()):
        print(f"  {len(names):5} {size(sum(sizes[name] for name in names)):>9}  {label}")
        for line in map(printable, names) if options.dry_run else [_some(names)]:
            print(f"{'':19}{line}")


def _label(recipe: _selection.Recipe) -> str:
    block = f" in blocks of {recipe.blocksize}" if recipe.blocksize else ""
    extras = ", nested" * recipe.nested + ", with zero points" * (not recipe.symmetric)
    return recipe.format + f" of {recipe.rate:g} bits" * bool(recipe.rate) + block + extras


def _report_kept(source: Source, kept: dict[str, str]) -> None:
    by_reason = collections.defaultdict(list)
    for name, reason in kept.items():
        by_reason[reason].append(name)
    if left_out := by_reason.pop(LEFT_OUT, None):
        print(f"Left out, as {LEFT_OUT}: {_some(left_out)}")
    if by_reason:
        print("Kept as they were:")
    for reason, names in by_reason.items():
        nbytes = sum(source.tensors.entries[name].nbytes for name in names)
        print(f"  {len(names):5} {size(nbytes):>9}  {reason}")
        if reason != _selection.NOT_MATRICES:
            print(f"{'':19}{_some(names)}")


def _report_errors(outcome: Outcome) -> None:
    if outcome.uncalibrated:
        print(
            f"Searched without calibration, which never reached them: {_some(outcome.uncalibrated)}"
        )
    print(f"Relative error of the weights: median {statistics.median(outcome.errors.values()):.2%}")
    for name, error in collections.Counter(outcome.errors).most_common(_WORST_SHOWN):
        print(f"  {error:6.2%}  {printable(name)}")


def _some(names: list[str]) -> str:
    """A few of the names, those that differ only in their numbers as one."""
    kinds = collections.defaultdict(list)
    for name in names:
        kinds[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)].append(name)
    shown = [printable(kind if len(like) > 1 else like[0]) for kind, like in kinds.items()]
    return ", ".join(shown[:_NAMES_SHOWN] + ["..."] * (len(shown) > _NAMES_SHOWN))
