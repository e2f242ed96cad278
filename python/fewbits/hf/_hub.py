"""Finds a model's files, in a folder or on the Hub, as `from_pretrained`'s options say."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from fewbits._errors import FormatError
from fewbits._files import folder, gguf_file, models

OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)


def options_in(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in OPTIONS if given.get(name) is not None}


def _optional(name: str, file: str, hub: Mapping[str, Any]) -> str | None:
    if os.path.isdir(name):
        path = os.path.join(name, hub.get("subfolder", ""), file)
        return path if os.path.lexists(path) else None
    quietly = ("missing_entries", "connection_errors", "gated_repo")
    return cached_file(name, file, **hub, **{f"_raise_exceptions_for_{q}": False for q in quietly})


def older_settings(name: str, hub: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Of a model whose config has none."""
    for file in models.SETTINGS_FILES:
        if path := _optional(name, file, hub):
            return models.settings_of(None, os.path.dirname(path))
    return None


def weights(name: str, hub: Mapping[str, Any], variant: str | None, stem: object) -> str:
    """The safetensors file or index, with its shards beside it. AutoGPTQ had its own `stem`."""
    if os.path.isdir(name) and not variant:
        return folder.find_weights(os.path.join(name, hub.get("subfolder", "")))
    infix = f".{variant}" if variant else ""
    files = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    if isinstance(stem, str) and stem == os.path.basename(stem):
        files.append(f"{stem}.safetensors")
    for file in files:
        if path := _optional(name, file, hub):
            if file.endswith(".json") and not os.path.isdir(name):
                get_checkpoint_shard_files(name, path, **hub)  # type: ignore[no-untyped-call]
            return path
    raise FormatError(f"{name} has none of {', '.join(files)}. Pickled checkpoints are never read")


def gguf(name: object, file: object, hub: Mapping[str, Any]) -> str:
    """The first shard. `file` is in the model called `name`, or else a path by itself."""
    if not isinstance(file, (str, os.PathLike)):
        raise TypeError(f"gguf_file must be a file's name, not {type(file).__name__}")
    name, shards = str(name), gguf_file.shard_names(os.fspath(file))
    inside = os.path.join(name, hub.get("subfolder", ""), shards[0])
    if os.path.isdir(name) and (os.path.lexists(inside) or not os.path.isfile(shards[0])):
        return inside
    if os.path.isfile(shards[0]):
        return shards[0]
    found = [cached_file(name, shard, **hub) for shard in shards]
    return str(found[0])
