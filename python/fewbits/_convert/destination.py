"""Writes a model beside its destination, which it becomes by one rename once it is whole."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fewbits import _files
from fewbits._arrays import HostArray
from fewbits._containers import keys
from fewbits._convert import staging
from fewbits._convert.source import PIPELINE_INDEX, Source
from fewbits._errors import FormatError
from fewbits._files.folder import CONFIG, NAMED_WEIGHTS, USUAL_NAMES, WEIGHTS
from fewbits._files.reader import Checkpoint
from fewbits._files.safetensors_file import Stored
from fewbits._tensor import QuantizedTensor

SHARD_BYTES = 500 * 10**6

_MAX_LINKS = 40  # in a row, as on Linux


def is_single_file(name: str) -> bool:
    return name.endswith(".safetensors")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


class Writer:
    """Holds one shard in memory. A quantized tensor's keys always share a shard."""

    def __init__(self, folder: Path, shard_bytes: float, stem: str) -> None:
        self._stem = stem
        self.folder, self.shard_bytes, self.nbytes = folder, shard_bytes, 0
        self._held: dict[str, QuantizedTensor | HostArray | Stored] = {}
        self._held_bytes = 0
        self._shards: list[Path] = []
        self.guards_codes = False  # for a model whose quant_method transformers may not know

    def add(self, name: str, tensor: QuantizedTensor | HostArray | Stored) -> None:
        if self._held and self._held_bytes + tensor.nbytes > self.shard_bytes:
            self._flush()
        self._held[name] = tensor
        self._held_bytes += tensor.nbytes
        if self._held_bytes > self.shard_bytes:
            self._flush()

    def _flush(self) -> None:
        self._shards.append(self.folder / f".shard-{len(self._shards)}")
        arrays: dict[str, Any] = {}
        for name, each in self._held.items():
            if self.guards_codes and isinstance(each, QuantizedTensor):
                arrays |= each.to_dict(name)
                arrays[name] = keys.guarded(arrays[name], each.shape)
            else:
                arrays[name] = each
        _files.save(self._shards[-1], arrays)
        self._held, self._held_bytes = {}, 0

    def finish(self) -> None:
        if self._held or not self._shards:
            self._flush()
        count, files = len(self._shards), {}
        for number, shard in enumerate(self._shards, 1):
            name = self._stem + f"-{number:05}-of-{count:05}" * (count > 1) + ".safetensors"
            with Checkpoint(str(shard)) as written:
                entries = written.entries
            for key, entry in entries.items():
                if key in files:
                    raise ValueError(f"two tensors need the key {key!r}")
                files[key] = name
                self.nbytes += entry.nbytes
            shard.rename(self.folder / name)
        if count > 1:
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": files}
            self.write_json(f"{self._stem}.safetensors.index.json", index)

    def write_config(self, config: dict[str, Any], guard: str | None = None) -> None:
        """transformers takes a `guard` for the name of the weights' file, and raises an error."""
        config = {key: value for key, value in config.items() if key != NAMED_WEIGHTS}
        self.write_json(CONFIG, config | {NAMED_WEIGHTS: guard} if guard else config)

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(value, indent=2) + "\n", "ascii")

    def copy(self, path: Path, folder: Path | None = None) -> None:
        """Contents only: a cache's files are links, and may be read-only."""
        target = (folder or self.folder) / path.name
        if path.is_file():
            shutil.copyfile(path, target)
        elif not path.exists():
            raise FormatError(f"{path} is a link to a missing file: restore it, or remove the link")
        elif path.is_dir() and not (folder and path.is_symlink()) and path != self.folder.parent:
            target.mkdir()
            for child in path.iterdir():
                self.copy(child, target)


@contextlib.contextmanager
def writing(
    name: str,
    source: Source,
    config: dict[str, Any] | None,
    replace: bool,
    other_inputs: Sequence[Path] = (),
) -> Iterator[Writer]:
    """The destination gets the tensors added, `config` and the source's other files."""
    if (single := is_single_file(name)) and source.folder:
        raise ValueError(f"{source.folder} is a model's folder, so {name} must be a folder too")
    if is_gguf(name):
        raise ValueError(f"only `fewbits quantize` writes GGUF files, so {name} must be a folder")
    inputs, companions = [*source.paths(), *other_inputs], source.companions()
    with staged(name, inputs, single, replace) as new:
        writer = Writer(new, float("inf") if single else SHARD_BYTES, source.weights_name)
        for path in companions:
            writer.copy(path)
        if config is not None:
            writer.write_config(config)
        yield writer
        writer.finish()


@contextlib.contextmanager
def writing_file(
    name: str, source: Source, replace: bool, other_inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Where to write a file that holds a whole model. It may lie in the source's folder."""
    read = [*map(Path, source.tensors.files), *other_inputs]
    with staged(name, [*read, *source.companions()], True, replace) as new:
        yield new / WEIGHTS


@contextlib.contextmanager
def staged(name: str, inputs: Sequence[Path], single: bool, replace: bool) -> Iterator[Path]:
    """A folder that becomes the destination or, if `single`, whose file of weights does."""
    target = Path(os.path.realpath(name))
    for folder in staging.abandoned(target.parent):
        if not _needed_by(folder, inputs):
            staging.recover(folder)
    _check_target(target, inputs, single, replace)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _exiting_on_signals(), staging.building(target) as new:
        yield new
        for path in (*new.rglob("*"), new):
            staging.sync(path)
        _check_target(target, inputs, single, replace)  # much time may have passed
        if single:
            os.replace(new / WEIGHTS, target)
        elif replace and target.exists():
            staging.replace(new, target)
        else:
            if sys.platform == "win32" and target.exists():
                target.rmdir()
            new.rename(target)  # which fails rather than lose a latecomer's files
        staging.sync(target.parent)


def _needed_by(place: Path, inputs: Sequence[Path]) -> Path | None:
    """An input that lies in a file or folder, or is reached through a link that does."""
    for path in inputs:
        if any(os.path.exists(step) and step.samefile(place) for step in _route(path)):
            return path
    return None


def _route(path: Path, links: int = 0) -> Iterator[Path]:
    """Every file and folder that opening `path` passes through."""
    path = path.absolute()
    for step in (path, *path.parents):
        yield step
        if links < _MAX_LINKS and step.is_symlink():
            yield from _route(step.parent / step.readlink(), links + 1)


def _check_target(target: Path, inputs: Sequence[Path], single: bool, replace: bool) -> None:
    if not os.path.lexists(target):
        return
    if needed := _needed_by(target, inputs):
        raise ValueError(f"{target} holds the source ({str(needed)!r}): choose another destination")
    if not (target.is_file() if single else target.is_dir()):
        raise FileExistsError(f"{target} exists and is not a {'file' if single else 'folder'}")
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(f"{target} is in use and cannot be replaced: name a folder inside it")
    if not single and not any(target.iterdir()):
        return
    if not replace:
        raise FileExistsError(f"{target} exists: pass --force to replace it")
    if not single and not any((target / name).is_file() for name in (*USUAL_NAMES, PIPELINE_INDEX)):
        raise FileExistsError(f"{target} holds no {WEIGHTS}, and --force replaces only a model")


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
