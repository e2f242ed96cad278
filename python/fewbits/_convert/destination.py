"""Writes a model beside its destination, which it becomes by one rename once it is whole."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fewbits import _files
from fewbits._arrays import HostArray
from fewbits._convert.source import CONFIG, INDEX, WEIGHTS, Source
from fewbits._files.reader import Checkpoint
from fewbits._tensor import QuantizedTensor

SHARD_BYTES = 500 * 10**6

_STAGING = ".fewbits-partial-"
_LOCK = "lock"


def is_single_file(name: str) -> bool:
    return name.endswith(".safetensors")


class Writer:
    """Holds one shard in memory. A quantized tensor's keys always share a shard."""

    def __init__(self, folder: Path, shard_bytes: float) -> None:
        self.folder, self.shard_bytes, self.nbytes = folder, shard_bytes, 0
        self._held: dict[str, QuantizedTensor | HostArray] = {}
        self._held_bytes = 0
        self._shards: list[Path] = []

    def add(self, name: str, tensor: QuantizedTensor | HostArray) -> None:
        if self._held and self._held_bytes + tensor.nbytes > self.shard_bytes:
            self._flush()
        self._held[name] = tensor
        self._held_bytes += tensor.nbytes
        if self._held_bytes > self.shard_bytes:
            self._flush()

    def _flush(self) -> None:
        self._shards.append(self.folder / f".shard-{len(self._shards)}")
        _files.save(self._shards[-1], self._held)
        self._held, self._held_bytes = {}, 0

    def finish(self) -> None:
        if self._held or not self._shards:
            self._flush()
        count, files = len(self._shards), {}
        for number, shard in enumerate(self._shards, 1):
            name = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            for key, entry in Checkpoint(str(shard)).entries.items():
                if key in files:
                    raise ValueError(f"two tensors need the key {key!r}")
                files[key] = name
                self.nbytes += entry.nbytes
            shard.rename(self.folder / name)
        if count > 1:
            self.write_json(INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": files})

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(value, indent=2) + "\n", "ascii")

    def copy(self, path: Path, folder: Path | None = None) -> None:
        """Contents only: a cache's files are links, and may be read-only."""
        target = (folder or self.folder) / path.name
        if path.is_file():
            shutil.copyfile(path, target)
        elif path.is_dir() and not (folder and path.is_symlink()):
            target.mkdir()
            for child in path.iterdir():
                self.copy(child, target)


@contextlib.contextmanager
def writing(
    name: str, source: Source, config: dict[str, Any] | None, replace: bool
) -> Iterator[Writer]:
    """The destination gets the tensors added, `config` and the source's other files."""
    target, single = Path(os.path.realpath(name)), is_single_file(name)
    if single and source.folder:
        raise ValueError(f"{source.folder} is a model's folder, so {name} must be a folder too")
    _check_target(target, source, single, replace)
    companions = source.companions()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _exiting_on_signals(), _staging(target.parent) as staging:
        writer = Writer(staging / "new", float("inf") if single else SHARD_BYTES)
        writer.folder.mkdir()
        for path in companions:
            writer.copy(path)
        if config is not None:
            writer.write_json(CONFIG, config)
        yield writer
        writer.finish()
        for path in (*writer.folder.rglob("*"), writer.folder):
            _sync(path)
        _check_target(target, source, single, replace)  # much time may have passed
        if single:
            os.replace(writer.folder / WEIGHTS, target)
        elif replace:
            _swap(writer.folder, target, staging / "old")
        else:
            with contextlib.suppress(FileNotFoundError):
                target.rmdir()  # like the rename, it fails rather than lose a latecomer's files
            writer.folder.rename(target)
        _sync(target.parent)


def _check_target(target: Path, source: Source, single: bool, replace: bool) -> None:
    if not os.path.lexists(target):
        return
    files = [Path(file) for file in source.tensors.metadata]
    if any(
        target in (file.resolve(), *file.parent.resolve().joinpath("_").parents) for file in files
    ):
        raise ValueError(f"{target} holds the source: choose another destination")
    if not (target.is_file() if single else target.is_dir()):
        raise FileExistsError(f"{target} exists and is not a {'file' if single else 'folder'}")
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(f"{target} is in use and cannot be replaced: name a folder inside it")
    if not single and not any(target.iterdir()):
        return
    if not replace:
        raise FileExistsError(f"{target} exists: pass --force to replace it")
    if not single and not any((target / name).is_file() for name in (WEIGHTS, INDEX)):
        raise FileExistsError(f"{target} holds no {WEIGHTS}, and --force replaces only a model")


def _swap(new: Path, target: Path, old: Path) -> None:
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A private folder, locked while in use. Those that killed runs left behind are removed."""
    for stale in parent.glob(f"{_STAGING}*"):
        with contextlib.suppress(OSError), open(stale / _LOCK, "rb+") as lock:
            if _try_lock(lock.fileno()):
                shutil.rmtree(stale)
    folder = Path(tempfile.mkdtemp(prefix=_STAGING, dir=parent))
    try:
        with open(folder / f"{_LOCK}.new", "wb") as lock:
            if _try_lock(lock.fileno()):  # only then may others judge the folder by it
                os.rename(lock.name, folder / _LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _try_lock(descriptor: int) -> bool:
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """So that a plain `kill` cleans up, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
