"""A checkpoint as it would be with an adapter merged in, made a tensor at a time."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from fewbits import _arrays
from fewbits._arrays import HostArray
from fewbits._convert import frameworks
from fewbits._convert.adapter.layers import CONFIG, WEIGHTS, Layers
from fewbits._convert.decoded import Decoded
from fewbits._convert.skeleton import Skeleton
from fewbits._convert.source import Source
from fewbits._dtypes import FLOAT32, named
from fewbits._errors import FewbitsError
from fewbits._files.reader import DTYPE_NAMES, Checkpoint
from fewbits._files.safetensors_file import Stored

View = Literal["merged", "base", "change"]


class MergedSource(Source):
    tensors: Merged

    def __init__(self, source: Source, folder: Path) -> None:
        """`source` holds floats."""
        for name in (CONFIG, WEIGHTS):
            if not (folder / name).is_file():
                raise FileNotFoundError(
                    f"--adapter is {folder}, which has no {name}: give the folder that PEFT's "
                    "save_pretrained wrote"
                )
        if source.config is None:
            raise ValueError("--adapter needs a source with a config.json, to find its layers")
        vars(self).update(vars(source))
        self.original = self if source.original is source else source.original
        self.tensors, self._adapter = Merged(source, folder), folder
        if self.tensors.unties:
            self.config = _untied(source.config)

    def companions(self) -> list[Path]:
        """Less an adapter beside the model, which transformers would put on the result again."""
        return [path for path in super().companions() if not path.name.startswith("adapter_")]

    def paths(self) -> list[Path]:
        return [*super().paths(), self._adapter, self._adapter / CONFIG, self._adapter / WEIGHTS]


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    return config


class Merged(Checkpoint):
    """It has the source's keys and dtypes, and a key for a head that is no longer tied."""

    def __init__(self, source: Source, folder: Path) -> None:
        base = self._base = source.tensors
        self.path, self.files, self.metadata = base.path, base.files, base.metadata
        self.entries = dict(base.entries)
        self.was_quantized = isinstance(base, Decoded) and base.count > 0
        self._view: View = "merged"
        model = frameworks.build(source.config or {})
        self._skeleton = Skeleton(source, model)
        with Checkpoint(str(folder / WEIGHTS)) as file:
            self._layers = Layers(model, folder, file)
        # Each key that changes: its parameter, and its place in that.
        self.changed: dict[str, tuple[str, Any]] = {}
        self._stored_as: dict[str, str] = {}  # of a tied parameter that has no key
        self.unties = False
        self._find_ties(model)
        for name in self._layers.changed:
            if name not in self._stored_as or name in self.entries:
                self.changed |= {key: (name, place) for key, place in self._places(name)}

    def _find_ties(self, model: Any) -> None:
        origins, changed = self._skeleton.origins, self._layers.changed
        pairs = [pair for pair in model.all_tied_weights_keys.items() if set(pair) & set(changed)]
        for pair in model.all_tied_weights_keys.items():
            for absent, present in (pair, pair[::-1]):
                if absent not in origins and present in origins:
                    self._stored_as[absent] = present
        self.unties = not all(torch.equal(*map(self._parameter, pair)) for pair in pairs)
        for absent, present in self._stored_as.items() if self.unties else ():
            self.entries[absent] = self.entries[origins[present].keys[0]]

    def _places(self, name: str) -> Iterator[tuple[str, Any]]:
        """transformers stacks experts and joins projections as it loads. This undoes that."""
        origin = self._skeleton.origins.get(name)
        if origin is None and name in self.entries:
            yield name, ...
        elif origin is not None and origin.converter is None:
            yield origin.keys[0], ...
        elif origin is not None and origin.only_joins(2):
            is_stack = self._skeleton.model.get_parameter(name).ndim == 3
            lists = [origin.by_pattern[each] for each in origin.converter.source_patterns]
            for expert, keys in enumerate(zip(*lists, strict=True)):
                start = 0
                for key in keys:
                    rows = slice(start, start := start + self.entries[key].shape[0])
                    yield key, (expert, rows) if is_stack else rows
        else:
            raise FewbitsError(
                f"--adapter changes {name}, which the source lacks or stores rearranged: load it "
                "with PEFT, save what merge_and_unload() gives, and quantize that"
            )

    def _original(self, name: str) -> torch.Tensor:
        return self._skeleton.read(self._stored_as.get(name, name))

    def _parameter(self, name: str) -> torch.Tensor:
        if name in self._layers.changed:
            return self._layers.merged(name, self._original)
        return self._original(name).float()

    @contextlib.contextmanager
    def viewed_as(self, view: View) -> Iterator[None]:
        """Meanwhile it gives the tensors without the adapter, or what that adds, in float32."""
        self._view = view
        try:
            yield
        finally:
            self._view = "merged"

    def _unchanged(self, key: str) -> HostArray:
        return self._base[key] if key in self._base else _arrays.to_numpy(self._original(key))

    def __getitem__(self, key: str) -> HostArray:
        entry = self.entries[key]
        if self._view == "change" and key not in self.changed:
            return np.zeros(entry.shape, FLOAT32)
        if self._view == "base" or key not in self.changed:
            return self._unchanged(key)
        name, place = self.changed[key]
        values: HostArray = self._parameter(name)[place].numpy()
        if self._view == "change":
            return np.asarray(values - self._unchanged(key).astype(FLOAT32))
        return values.astype(named(DTYPE_NAMES[entry.dtype]))

    def stored(self, key: str) -> Stored:
        if key in self._base and key not in self.changed:
            return self._base.stored(key)
        return Stored.of(repr(key), self[key])
