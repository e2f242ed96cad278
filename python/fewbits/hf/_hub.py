"""Finds a model's files, in a folder or on the Hub, as `from_pretrained`'s options say."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from fewbits._errors import UnsupportedError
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
    try:
        return cached_file(name, file, **hub)
    except OSError as error:
        # Only a file that the repository lacks is None, and not one that could not be fetched.
        if error.__cause__ is None or isinstance(error.__cause__, RemoteEntryNotFoundError):
            return None
        raise


def older_settings(name: str, hub: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Of a model whose config has none."""
    for file in models.SETTINGS_FILES:
        with contextlib.suppress(OSError):  # as offline, where the cache has only what was needed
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
    failure = None
    for file in files:
        try:
            path = _optional(name, file, hub)
        except OSError as error:  # offline, the cache may still have the next
            failure = failure or error
            continue
        if path:
            if file.endswith(".json") and not os.path.isdir(name):
                get_checkpoint_shard_files(name, path, **hub)  # type: ignore[no-untyped-call]
            return path
    raise failure or UnsupportedError(
        f"{name} has none of {', '.join(files)}. Pickled checkpoints are never read"
    )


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
