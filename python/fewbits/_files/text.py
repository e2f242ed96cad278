"""Text and JSON files, however an editor saved them."""

from __future__ import annotations

import json
import math
import os
from typing import Any

from fewbits._errors import FormatError

MAX_JSON_BYTES = 100 * 2**20

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """The text in the first `limit` bytes of a file."""
    import charset_normalizer

    with open(path, "rb") as file:
        data = file.read(limit + 2)
    if len(data) > limit:
        data = data[: next((n for n in range(limit & ~3, 0, -4) if _can_cut(data, n)), 0)]
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Nearly any bytes are valid Windows-1252, so it is believed last.
    match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if match is None or "\0" in str(match):
        raise FormatError(f"{path} is not text in a known encoding: save it as UTF-8")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _can_cut(data: bytes, at: int) -> bool:
    """Whether that splits neither a UTF-8 sequence nor a UTF-16 pair."""
    return data[at] & 0xC0 != 0x80 and all(byte & 0xFC != 0xDC for byte in data[at : at + 2])


def read_json(path: str) -> dict[str, Any]:
    """The object that a file holds."""
    if not os.path.exists(path) and os.path.islink(path):
        raise FormatError(f"{path} is a link to {os.readlink(path)}, which is missing")
    size = os.path.getsize(path)
    if not os.path.isfile(path) or size > MAX_JSON_BYTES:
        raise FormatError(f"{path} must be a regular file of at most {MAX_JSON_BYTES} bytes")
    try:
        value = json.loads(read_text(path, size))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{path} must hold a JSON object")
    return value
