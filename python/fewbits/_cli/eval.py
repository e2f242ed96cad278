"""Measure how far quantized language models stray from their original.

Reports each one's size, KL divergence, perplexity and top-1 agreement on the start of a text. Use
other text than that of any calibration. It needs transformers.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from fewbits import _checks, _devices
from fewbits._bench import chart
from fewbits._calls.products import ACTIVATIONS
from fewbits._cli._sizes import size
from fewbits._convert.source import Source
from fewbits._dtypes import FLOAT_NAMES
from fewbits._errors import FewbitsError, printable
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.text import read_text
from fewbits._loader import backend_for
from fewbits._ops import activations

_MODEL_HELP = "a model's folder, a GGUF file, or a name on the Hugging Face Hub"
_BYTES_PER_TOKEN = 64  # of text to read, which is far more than any tokenizer needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help=_MODEL_HELP)
    parser.add_argument("--reference", metavar="ORIGINAL", required=True, help="likewise")
    parser.add_argument("--text", metavar="FILE", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4, help="how many to score; default: 4")
    parser.add_argument("--length", type=int, default=512, help="tokens in each; default: 512")
    parser.add_argument("--device", default="cpu", help="such as cuda:0")
    parser.add_argument("--dtype", choices=FLOAT_NAMES, default="float32", help="default: float32")
    parser.add_argument(
        "--activations", choices=ACTIVATIONS, help="round the inputs of each MODEL's layers"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument("--chart", metavar="FILE.svg", type=Path, help="draw KL against size")


def run(options: argparse.Namespace) -> int:
    windows = _checks.integer("--windows", options.windows, 1, 2**10)
    length = _checks.integer("--length", options.length, 2, 2**20)
    place = _devices.resolve("--device", options.device)
    if options.activations:
        activations.require("eval", backend_for(place), options.activations)
    if options.chart and (options.chart.suffix != ".svg" or not options.chart.parent.is_dir()):
        raise ValueError(f"--chart is {options.chart} but must be an .svg in a folder that exists")
    text = read_text(options.text, windows * length * _BYTES_PER_TOKEN)
    names = [options.reference, *options.models]
    paths, sizes = zip(*map(_located, names), strict=True)
    try:
        import transformers
        from tqdm import tqdm

        from fewbits.hf._evaluation import Judge
    except ImportError as error:
        raise FewbitsError(f"it needs {error.name}: pip install 'fewbits[hf]'") from None
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with tqdm(total=windows * len(names), unit="window", disable=None, file=sys.stderr) as bar:
        loading = {"device_map": place.replace("rocm", "cuda"), "dtype": options.dtype}
        judge = Judge(paths[0], text, (windows, length), bar.update, options.activations, **loading)
        scores = [judge.reference, *map(judge.score, paths[1:])]
    reference, *models = (
        {"name": name, "nbytes": nbytes} | score._asdict()
        for name, nbytes, score in zip(names, sizes, scores, strict=True)
    )
    if options.json:
        print(
            json.dumps(
                {"tokens": windows * length, "reference": reference, "models": models}, indent=2
            )
        )
    else:
        _print_table([reference, *models])
    if options.chart:
        points = [(_label(m["name"]), m["nbytes"] / 1e6, m["kl"]) for m in models]
        title = f"Divergence from {_label(options.reference)}: lower and further left is better"
        options.chart.write_text(chart.scatter(title, "MB", "KL divergence", points), "utf-8")
    return 0


def _located(name: str) -> tuple[str, int]:
    """What to load, and the bytes of its tensors. A mistake shows before any model is run."""
    source = Source(name)
    with source.tensors as checkpoint:
        if isinstance(checkpoint, GgufCheckpoint):
            return checkpoint.path, source.nbytes
        if source.config is None:
            raise ValueError(f"{name} has no config.json, so it cannot be run")
        source.published()
        return str(source.folder), source.nbytes


def _label(name: str) -> str:
    return printable(os.path.basename(os.path.abspath(name)))


def _print_table(results: list[dict[str, Any]]) -> None:
    print(f"{'size':>9}  {'KL':>7}  {'perplexity':>10}  {'top-1':>6}  model")
    for result in results:
        print(
            f"{size(result['nbytes']):>9}  {result['kl']:7.4f}  {result['perplexity']:10.2f}  "
            f"{result['agreement']:6.1%}  {printable(result['name'])}"
        )
