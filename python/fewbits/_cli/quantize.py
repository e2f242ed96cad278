"""Quantize a model's linear layers, one tensor at a time.

The result is a folder that transformers loads with bitsandbytes or with fewbits. int4, fp8, mxfp4
and nvfp4 are written as compressed-tensors instead.
"""

from __future__ import annotations

import argparse
import collections
import re
import statistics
from pathlib import Path

from fewbits import _selection
from fewbits._cli import _paths
from fewbits._cli._sizes import size
from fewbits._convert import models
from fewbits._convert.source import Source
from fewbits._errors import printable
from fewbits._formats.layout import FOUR_BIT, check_options

_WORST_SHOWN = 5
_NAMES_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _paths.add_arguments(parser)
    parser.add_argument(
        "--format", choices=_selection.MODEL_FORMATS, default="nf4", help="default: nf4"
    )
    parser.add_argument("--blocksize", type=int, help="how many weights share a scale")
    parser.add_argument("--zero-points", action="store_true", help="make int4 asymmetric")
    parser.add_argument("--nested", action="store_true", help="quantize the scales too")
    parser.add_argument(
        "--method",
        choices=("absmax", "search"),
        help="absmax (the default) gives bitsandbytes' bytes; search gives lower error",
    )
    parser.add_argument(
        "--calibrate",
        metavar="TEXTFILE",
        type=Path,
        help="fit the weights to the model's work on this text; needs transformers",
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
    method = options.method or ("search" if options.calibrate else "absmax")
    if options.calibrate and method != "search":
        raise ValueError("--calibrate searches, so it rules out --method absmax")
    if options.format not in FOUR_BIT and (options.nested or options.calibrate):
        raise ValueError(f"--nested and --calibrate are for nf4 and fp4, not {options.format}")
    if options.format in ("int8", "fp8") and method == "search":
        raise ValueError(f"--method search is for the 4-bit formats, not {options.format}")
    if options.format != "int4" and options.zero_points:
        raise ValueError(f"--zero-points is for int4, not {options.format}")
    if options.format == "int8" and options.blocksize is not None:
        raise ValueError(
            "--format int8 is bitsandbytes', with a scale for each row: no --blocksize"
        )
    blocksize = check_options(
        "--blocksize", options.format, options.blocksize, options.nested, True
    )
    if options.device != "cpu" and not options.calibrate:
        raise ValueError("--device is only used by --calibrate")
    recipe = models.Recipe(
        options.format,
        options.nested,
        method,
        blocksize,
        symmetric=not options.zero_points,
        skip=options.skip,
        calibration=options.calibrate,
        device=options.device,
    )
    source = _paths.source(options)
    outcome = models.quantize(source, options.destination, recipe, options.force)
    _report(source, outcome, options)
    if models.writes_compressed_tensors(source, recipe):
        print("It is a compressed-tensors checkpoint, for fewbits.hf, vLLM and transformers.")
    return 0


def _report(source: Source, outcome: models.Outcome, options: argparse.Namespace) -> None:
    print(
        f"{options.destination}: {size(source.nbytes)} -> {size(outcome.nbytes)} "
        f"({outcome.nbytes / source.nbytes:.0%}), {len(outcome.errors)} weights in {options.format}"
    )
    by_reason = collections.defaultdict(list)
    for name, reason in outcome.kept.items():
        by_reason[reason].append(name)
    if by_reason:
        print("Kept as they were:")
    for reason, names in by_reason.items():
        nbytes = sum(source.tensors.entries[name].nbytes for name in names)
        print(f"  {len(names):5} {size(nbytes):>9}  {reason}")
        if reason != _selection.NOT_MATRICES:
            print(f"{'':19}{_some(names)}")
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
