"""Reads GGUF models, whole or in shards, under transformers' names and in its order of rows."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from fewbits._arrays import HostArray
from fewbits._errors import FormatError
from fewbits._files import gguf_config, gguf_file, gguf_parameters
from fewbits._files.pinned import PinnedFile
from fewbits._files.reader import MAX_OPEN_FILES, Checkpoint
from fewbits._files.safetensors_file import Entry, Stored


class GgufCheckpoint(Checkpoint):
    """Any shard names the whole model. A quantized tensor's bytes come from `stored`."""

    def __init__(self, path: str) -> None:
        paths = [
            os.path.join(os.path.dirname(path), name)
            for name in gguf_file.shard_names(os.path.basename(path))
        ]
        self.path, self.entries, self.metadata, self.files = paths[0], {}, {}, {}
        self._parameters: dict[str, gguf_parameters.Parameter] = {}
        self._buffers: dict[str, Stored] = {}
        try:
            self.pairs = self._read_shards(paths)
            try:
                self._rename(gguf_config.described(self.pairs, self))
            except FormatError as error:
                raise type(error)(f"{self.path}: {error}") from None
        except BaseException:
            self.close()
            raise

    def _read_shards(self, paths: list[str]) -> dict[str, Any]:
        """Returns the metadata, which the first one holds."""
        if len(paths) > 1 and (missing := [path for path in paths if not os.path.isfile(path)]):
            raise FormatError(
                f"{missing[0]} is missing ({len(missing)} of {len(paths)} shards are). Download "
                "or copy the rest"
            )
        first: dict[str, Any] = {}
        for number, path in enumerate(paths):
            file = self.files[path] = PinnedFile(path)
            entries, pairs = gguf_file.read_header(file)
            if number >= MAX_OPEN_FILES:
                file.close()
            place = [pairs.get("split.no", 0), pairs.get("split.count", 1)]
            if not all(type(n) is int for n in place):
                raise FormatError(f"{path}: split.no and split.count must be integers")
            if (place[0], place[1] or 1) != (number, len(paths)):
                raise FormatError(
                    f"{path} is shard {place[0] + 1} of {place[1]}, but is not named so. Keep the "
                    "shards in one folder, named like model-00001-of-00002.gguf"
                )
            if twice := entries.keys() & self.entries.keys():
                raise FormatError(f"{path}: {min(twice)!r:.80} is also in an earlier shard")
            self.entries |= entries
            first = first or pairs
        count = first.get("split.tensors.count", len(self.entries))
        if type(count) is not int or count != len(self.entries):
            raise FormatError(f"{self.path} counts {count!r:.40} tensors, not {len(self.entries)}")
        self.require_current()
        return first

    def _rename(self, model: gguf_config.Described) -> None:
        self.config, self.generation, self._buffers = model.config, model.generation, model.buffers
        weights = {key: entry for key, entry in self.entries.items() if key not in model.unused}
        self._parameters = gguf_parameters.parameters(model.architecture, model.config, weights)
        self.entries = {name: each.entry for name, each in self._parameters.items()}
        for name, (dtype, shape, data) in self._buffers.items():
            self.entries[name] = Entry(self.path, dtype, shape, 0, data.nbytes)

    def stored(self, key: str) -> Stored:
        if key in self._parameters:
            return self._parameters[key].read(lambda e: self.files[e.file].read(e.start, e.nbytes))
        return self._buffers.get(key) or super().stored(key)

    def bytes_of(self, key: str, runs: HostArray | None) -> HostArray:
        found = self._parameters[key].row_places() if runs is not None else None
        if runs is None or found is None:
            return self.stored(key).data
        (paths, places), data = found, np.zeros(self.entries[key].nbytes, np.uint8)
        # A run is cut wherever the next row does not follow in the file.
        width = len(data) // len(places)
        jumps = width * (1 + np.flatnonzero((np.diff(places, axis=0) != [0, width]).any(1)))
        edges = np.union1d(runs, jumps)
        is_inside = np.searchsorted(runs.reshape(-1), edges[:-1], "right") % 2 == 1
        starts, stops = edges[:-1][is_inside], edges[1:][is_inside]
        files, firsts = places[starts // width].T
        pieces = np.stack([firsts + starts % width, starts, stops], 1)
        for number, path in enumerate(paths):
            self.files[path].read_into(data, pieces[files == number].tolist())
        return data


def find(folder: str) -> str | None:
    """The model in a folder that has no safetensors, if it has one."""
    names = [name for name in os.listdir(folder) if not name.startswith((".", "mmproj"))]
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        return None
    models = {gguf_file.shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    if len(models) > 1:
        listed = ", ".join(sorted(models)[:4])
        raise FormatError(
            f"{folder} has {len(models)} GGUF models ({listed}): name the one to read"
        )
    return os.path.join(folder, models.pop()) if models else None
