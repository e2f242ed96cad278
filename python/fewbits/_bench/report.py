"""Results, as a table that is printed while they arrive."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, TypeAlias

from fewbits._errors import FormatError

Document: TypeAlias = dict[str, Any]  # what --json prints

OURS, FLOOR, DENSE, PEER = "fewbits", "floor", "dense", "bitsandbytes"


class Result(NamedTuple):
    case: dict[str, object]  # what was run
    microseconds: dict[str, float | None]  # by contender, "fewbits" first; None if it cannot
    notes: dict[str, object]  # such as the error, and the kernel that was chosen


def read(path: str) -> Document:
    with open(path, "rb") as file:
        try:
            document: Document = json.loads(file.read())
            if not {"suite", "hardware", "backend", "versions"} <= document.keys():
                raise ValueError("a key is missing")
            for result in document["results"]:
                _cells(Result(**result))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise FormatError(f"{path} is not the output of bench --json: {error}") from None
    return document


def _cells(result: Result) -> dict[str, str]:
    cells = {name: str(value) for name, value in result.case.items()}
    times = result.microseconds
    cells |= {name: "-" if time is None else f"{time:.1f}" for name, time in times.items()}
    ours = times.get(OURS)
    for name, time in times.items():
        if name not in (OURS, FLOOR) and not name.startswith("["):
            cells[f"vs {name}"] = f"{time / ours:.2f}x" if time and ours else "-"
    notes = result.notes.items()
    return cells | {name: f"{v:.1e}" if isinstance(v, float) else str(v) for name, v in notes}


class Table:
    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def open(self, document: Document) -> None:
        versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items())
        print(f"{document['suite']} on {document['hardware']} ({document['backend']}); {versions}")
        print("Microseconds per call. `vs` is how many times faster fewbits is.", flush=True)

    def show(self, result: Result) -> None:
        cells = _cells(result)
        if list(cells) != list(self._widths):
            self._widths = {name: max(len(name), len(cell) + 2) for name, cell in cells.items()}
            print("\n" + "  ".join(name.rjust(width) for name, width in self._widths.items()))
        print("  ".join(cells[name].rjust(w) for name, w in self._widths.items()), flush=True)

    def show_all(self, document: Document) -> None:
        self.open(document)
        for result in document["results"]:
            self.show(Result(**result))
