"""Reads safetensors checkpoints, whole or in shards, one array at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import numpy as np

from fewbits._arrays import HostArray
from fewbits._errors import FormatError
from fewbits._files import folder
from fewbits._files.pinned import PinnedFile
from fewbits._files.safetensors_file import DTYPE_NAMES, Entry, Stored, read_header

__all__ = ["DTYPE_NAMES", "Checkpoint", "Entry"]

MAX_OPEN_FILES = 64  # macOS allows a process 256


class Checkpoint(Mapping[str, HostArray]):
    """A file, a shard index, or a folder with either. Looking a key up reads its array.

    All that is read belongs to one version of the checkpoint, or a FormatError is raised. Leaving a
    `with` block closes the files at once, which Windows needs before they can be replaced.
    """

    def __init__(self, path: str) -> None:
        self.path = folder.find_weights(path) if os.path.isdir(path) else path
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, dict[str, str]] = {}  # by file
        self.files = {self.path: PinnedFile(self.path)}  # with the index, if there is one
        try:
            if self.path.endswith(".json"):
                self._add_shards(folder.read_index(self.path))
            else:
                self.entries, self.metadata[self.path] = read_header(self.files[self.path])
        except BaseException:
            self.close()
            raise

    def _add_shards(self, listed: Mapping[str, str]) -> None:
        for path in dict.fromkeys(listed.values()):
            file = self.files[path] = PinnedFile(path)
            entries, self.metadata[path] = read_header(file)
            if len(self.files) > MAX_OPEN_FILES:
                file.close()
            for key, entry in entries.items():
                if listed.get(key, path) == path and self.entries.setdefault(key, entry) != entry:
                    raise FormatError(f"{path}: {key!r} is also in {self.entries[key].file}")
        self.require_current()  # or the first shards could be older than the last
        for key, path in listed.items():
            if key not in self.entries:
                raise FormatError(f"{path}: {key!r} is missing, although the index puts it here")

    def require_current(self) -> None:
        """Fails if a file has been replaced since it was opened."""
        for file in self.files.values():
            file.require_current()

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> HostArray:
        return self.stored(key).array(f"{self.entries[key].file}: {key!r}")

    def stored(self, key: str) -> Stored:
        """The tensor's bytes as they are, whatever its dtype."""
        path, dtype, shape, start, nbytes = self.entries[key]
        return Stored(dtype, shape, self.files[path].read(start, nbytes))

    def bytes_of(self, key: str, runs: HostArray | None) -> HostArray:
        """As many as `stored` gives. Those outside the runs may be left as untouched zeros."""
        if runs is None:
            return self.stored(key).data
        entry = self.entries[key]
        data, places = np.zeros(entry.nbytes, np.uint8), entry.start + runs[:, 0]
        self.files[entry.file].read_into(data, np.column_stack([places, runs]).tolist())
        return data
