"""Sizes as people read them."""

from __future__ import annotations


def size(nbytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.{2 if nbytes < 10 * factor else 1}f} {unit}"
    return f"{nbytes:.0f} B"
