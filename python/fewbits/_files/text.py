"""Text and JSON files, however an editor saved them."""

from __future__ import annotations

import io
import json
import os
from typing import Any

from fewbits._errors import FormatError

MAX_JSON_BYTES = 100 * 2**20


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """The text in the first `limit` bytes of a file, less a last character that is cut in two."""
    import chardet

    with open(path, "rb") as file:
        data = file.read(limit)
    era, whole = chardet.EncodingEra.MODERN_WEB, max(len(data), 1)
    encoding = chardet.detect(data, encoding_era=era, max_bytes=whole, prefer_superset=True)[
        "encoding"
    ]
    if encoding is None:
        raise FormatError(f"{path} is not text in a known encoding: save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="ignore").read()


def read_json(path: str) -> dict[str, Any]:
    """The object that a file holds."""
    if not os.path.exists(path) and os.path.islink(path):
        raise FormatError(f"{path} is a link to {os.readlink(path)}, which is missing")
    if not os.path.isfile(path) or os.path.getsize(path) > MAX_JSON_BYTES:
        raise FormatError(f"{path} must be a regular file of at most {MAX_JSON_BYTES} bytes")
    try:
        with open(path, "rb") as file:
            value = json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{path} must hold a JSON object")
    return value
