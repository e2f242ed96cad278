"""`fewbits quantize --adapter`: `merged` puts the adapter in, and `survival` keeps it there."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fewbits._convert.conversion import Conversion, Request
from fewbits._convert.source import Source
from fewbits._errors import FewbitsError
from fewbits._selection import Recipe

AnyConversion = TypeVar("AnyConversion", bound=Conversion)


def planned(
    build: Callable[[Source, Request], AnyConversion],
    source: Source,
    request: Request,
    folder: Path | None,
    wider: Recipe | None,
) -> AnyConversion:
    """The conversion of the source with the adapter in it, or without one if `folder` is None.

    Args:
        wider: What weights may be instead of the request's format. None if the user chose that.
    """
    if folder is None:
        return build(source, request)
    try:
        from fewbits._convert.adapter import merged, survival
    except ImportError as error:
        raise FewbitsError(
            f"--adapter needs {error.name}: pip install 'fewbits[hf,peft]'"
        ) from None
    conversion, report = survival.planned(
        build, merged.MergedSource(source, folder), request, wider
    )
    print(report)
    return conversion
