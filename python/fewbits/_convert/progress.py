"""A progress bar on standard error, if that is a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(total_bytes: int) -> tqdm[NoReturn]:
    from tqdm import tqdm  # not for every command to load

    return tqdm(total=total_bytes, unit="B", unit_scale=True, disable=None)


def share_bar(label: str) -> tqdm[NoReturn]:
    """Its updates add up to 1."""
    from tqdm import tqdm

    shown = "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(desc=label, total=1 + 1e-6, bar_format=shown, disable=None, leave=False)
