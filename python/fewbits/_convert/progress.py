"""Progress bars on standard error."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


_LOG_SECONDS = 60


def progress_bar(total_bytes: int, is_shown: bool = True) -> tqdm[NoReturn]:
    """Only on a terminal."""
    from tqdm import tqdm  # not for every command to load

    return tqdm(total=total_bytes, unit="B", unit_scale=True, disable=None if is_shown else True)


def share_bar(label: str) -> tqdm[NoReturn]:
    """Its updates add up to 1. A file gets one a minute."""
    from tqdm import tqdm

    shown = "{l_bar}{bar}| {elapsed}<{remaining}"
    pace: dict[str, Any] = {}
    if not (sys.stderr and sys.stderr.isatty()):
        pace = {"delay": _LOG_SECONDS, "mininterval": _LOG_SECONDS, "disable": not sys.stderr}
    return tqdm(desc=label, total=1 + 1e-6, bar_format=shown, leave=False, miniters=0, **pace)
