"""Sizes as people read and write them."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?))?b", re.ASCII | re.IGNORECASE)


def parsed(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match:
        power = " kmgt".index((match[2] or " ").lower())
        if nbytes := int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power):
            return nbytes
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 90MB, 4.5GB or 6GiB")


def size(nbytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.{2 if nbytes < 10 * factor else 1}f} {unit}"
    return f"{nbytes:.0f} B"
