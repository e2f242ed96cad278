"""A progress bar on standard error, if that is a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(total_bytes: int) -> tqdm[NoReturn]:
    from tqdm import tqdm  # not for every command to load

    return tqdm(total=total_bytes, unit="B", unit_scale=True, disable=None)
