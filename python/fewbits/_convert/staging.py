"""A hidden folder in which a model is built, and from which it takes its destination's place.

    .fewbits-partial-*/lock      held for as long as the run lives
                       name      the destination's; written once the lock is held
                       new/      the model being built
                       old/      the model being replaced, where the two cannot be exchanged

While both `old` and `new` exist, `old` is the user's only copy, and is put back, never removed.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".fewbits-partial-"

_LOCK, _NAME, _NEW, _OLD = "lock", "name", "new", "old"
_AT_FDCWD = -100  # Linux's
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextlib.contextmanager
def building(target: Path) -> Iterator[Path]:
    """An empty folder on the target's file system. What is left in it is removed afterwards."""
    import filelock

    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=target.parent))
    lock = filelock.FileLock(folder / _LOCK)
    try:
        # Where the file system has no locks, no other run can take this one for dead either.
        with contextlib.suppress(OSError, NotImplementedError):
            lock.acquire(timeout=0)
        (folder / _NAME).write_bytes(os.fsencode(target.name))
        (folder / _NEW).mkdir()
        yield folder / _NEW
    finally:
        try:
            _empty(folder)
        finally:
            lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def abandoned(parent: Path) -> list[Path]:
    """The folders in `parent` that killed runs may have left."""
    return [
        folder
        for folder in parent.glob(f"{PREFIX}*")
        if not folder.is_symlink() and os.path.isfile(folder / _NAME)
    ]


def recover(folder: Path) -> None:
    """Undoes a run's work, unless it is still alive."""
    import filelock

    with contextlib.suppress(OSError, NotImplementedError):  # a Timeout is an OSError
        with filelock.FileLock(folder / _LOCK, timeout=0):
            _empty(folder)
        shutil.rmtree(folder)


def _empty(folder: Path) -> None:
    if (folder / _OLD).exists() and (folder / _NEW).exists():
        name = Path(os.fsdecode((folder / _NAME).read_bytes())).name
        home = folder.parent / name
        if os.path.lexists(home):
            home = folder.parent / f"{name}-recovered-{folder.name.removeprefix(PREFIX)}"
        (folder / _OLD).rename(home)
        print(f"fewbits: an interrupted --force was undone; its model is {home}", file=sys.stderr)
    for name in (_OLD, _NEW):
        shutil.rmtree(folder / name, ignore_errors=True)


def replace(new: Path, target: Path) -> None:
    """Puts the folder that `building` gave in the place of another."""
    if not _exchange(new, target):
        for path in (new.with_name(_NAME), new.parent):
            sync(path)
        target.rename(new.with_name(_OLD))
        new.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names in one step. Windows and most network file systems cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(a, b, _EXCHANGE)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
