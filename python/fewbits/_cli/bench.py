"""Time fewbits beside the read floor, dense arithmetic and the peers that are installed.

Every result is checked before it is timed. Without a suite, `linear` runs with its defaults.
"""

from __future__ import annotations

import argparse
import json
import pathlib

import fewbits as fb
from fewbits._bench import chart, report
from fewbits._bench.harness import Harness, default_device
from fewbits._bench.suites import linear
from fewbits._cli._plugins import add_subcommands
from fewbits._cli.info import hardware_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = add_subcommands(parser, "fewbits._bench.suites", "suite", required=False)
    for each in (parser, *suites):
        group = each.add_argument_group("for every suite", argument_default=argparse.SUPPRESS)
        group.add_argument("--device", help="default: the first GPU if there is one, else cpu")
        group.add_argument("--threads", type=int, help="for fewbits and PyTorch, on the CPU")
        group.add_argument("--no-peers", action="store_true", help="leave out bitsandbytes")
        group.add_argument("--quick", action="store_true", help="less data, fewer passes: rough")
        group.add_argument("--json", action="store_true", help="print JSON instead of a table")
        group.add_argument("--chart", metavar="FILE.svg", help="draw time against rows")
        group.add_argument("--replay", metavar="FILE.json", help="show saved results instead")
    parser.set_defaults(device=None, threads=0, chart=None, replay=None)
    parser.set_defaults(no_peers=False, quick=False, json=False)


def run(options: argparse.Namespace) -> int:
    table = None if options.json else report.Table()
    if options.replay:
        document = report.read(options.replay)
        if table:
            table.show_all(document)
    else:
        document = _measure(options, table)
    if options.json:
        print(json.dumps(document, indent=1))
    if options.chart:
        pathlib.Path(options.chart).write_text(chart.draw(document), encoding="utf-8")
    return 0


def _measure(options: argparse.Namespace, table: report.Table | None) -> report.Document:
    suite = options.suite_module if options.suite else linear
    if not options.suite:
        defaults = argparse.ArgumentParser()
        suite.add_arguments(defaults)
        defaults.parse_args([], options)
    device = options.device or default_device()
    harness = Harness(
        device, peers=not options.no_peers, quick=options.quick, threads=options.threads
    )
    document: report.Document = {
        "suite": options.suite or "linear",
        "hardware": hardware_of(harness.backend.device),
        "backend": harness.backend.name,
        "versions": {"fewbits": fb.__version__, **harness.versions()},
        "results": [],
    }
    if table:
        table.open(document)
    for result in suite.run(options, harness):
        document["results"].append(result._asdict())
        if table:
            table.show(result)
    return document
