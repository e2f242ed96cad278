"""A progress bar on standard error, and sizes as people read them."""

from __future__ import annotations

import sys
import time

_WIDTH = 30
_LOGGED_STEPS = 10  # lines written where there is no terminal


def size(nbytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.{2 if nbytes < 10 * factor else 1}f} {unit}"
    return f"{nbytes:.0f} B"


def printable(name: str) -> str:
    """A name from a file, which must not steer the terminal."""
    return name if name.isprintable() else ascii(name)


class Progress:
    def __init__(self, total_bytes: int) -> None:
        self._total, self._done, self._shown = max(total_bytes, 1), 0, 0
        self._start = time.monotonic()
        self._live = sys.stderr.isatty()

    def __enter__(self) -> Progress:
        if self._live:
            self._draw()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            print(file=sys.stderr)

    def advance(self, nbytes: int) -> None:
        self._done = min(self._done + nbytes, self._total)
        step = self._done * (1000 if self._live else _LOGGED_STEPS) // self._total
        if step > self._shown:
            self._shown = step
            self._draw()

    def _draw(self) -> None:
        share = self._done / self._total
        rate = self._done / max(time.monotonic() - self._start, 1e-3)
        bar = "#" * int(share * _WIDTH)
        line = f"[{bar:{_WIDTH}}] {share:4.0%} of {size(self._total)}, {size(rate)}/s"
        print(f"\r{line:70}" if self._live else f"{line}\n", end="", file=sys.stderr, flush=True)
