"""A model's folder: its config, and which of its files hold the weights."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

from fewbits._errors import FormatError, UnsupportedError
from fewbits._files.text import read_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model"
NAMED_WEIGHTS = "transformers_weights"  # the config's key for weights under another name
USUAL_NAMES = [
    name.replace("model", stem)
    for stem in ("model", DIFFUSERS_WEIGHTS)
    for name in (WEIGHTS, INDEX)
]

_ENDINGS = (".safetensors.index.json", ".safetensors")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)((?:\.\w+)?\.safetensors)")
_NAMES_SHOWN = 4


def read_config(folder: str) -> dict[str, Any] | None:
    """None if the folder has none."""
    path = os.path.join(folder, CONFIG)
    return read_json(path) if os.path.lexists(path) else None


def find_weights(folder: str) -> str:
    """The file or index that transformers or diffusers would read, or else the only one."""
    config = None
    with contextlib.suppress(FormatError, OSError):  # the weights can be read without it
        config = read_config(folder)
    if config and str(config.get(NAMED_WEIGHTS)).endswith(_ENDINGS):
        return _inside(os.path.join(folder, CONFIG), NAMED_WEIGHTS, config[NAMED_WEIGHTS])
    for name in USUAL_NAMES:
        if os.path.isfile(os.path.join(folder, name)):
            return os.path.join(folder, name)
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for ending in _ENDINGS:
        found = [name for name in names if name.endswith(ending)]
        _refuse_loose_shards(folder, found)
        if len(found) == 1:
            return os.path.join(folder, found[0])
        if found:
            raise FormatError(f"{folder} has {len(found)} *{ending} files: name the one to read")
    raise UnsupportedError(f"{folder} has no .safetensors file. Pickled checkpoints are never read")


def _refuse_loose_shards(folder: str, names: Sequence[str]) -> None:
    shards = [match for match in map(_SHARD.fullmatch, names) if match and int(match[2]) > 1]
    if shards:
        present = [match[0] for match in shards if match.groups() == shards[0].groups()]
        raise FormatError(
            f"{folder} is incomplete: it has {len(present)} of {int(shards[0][2])} shards "
            f"({_some(present)}), and their index, {shards[0][1]}{_ENDINGS[0]}, is missing. "
            "Download or copy the rest"
        )


def read_index(path: str) -> dict[str, str]:
    """The file of each key. Shards may be symlinks to anywhere, as in a Hugging Face cache."""
    names = read_json(path).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise FormatError(f"{path} is not a shard index: it has no 'weight_map'")
    files = {key: _inside(path, key, name) for key, name in names.items()}
    shards = {file: names[key] for key, file in files.items()}
    if missing := sorted(name for file, name in shards.items() if not os.path.isfile(file)):
        raise FormatError(
            f"{path} is incomplete: it lists {_some(missing)}, which "
            f"{'is' if len(missing) == 1 else 'are'} missing ({len(missing)} of {len(shards)} "
            "shards). Download or copy the rest"
        )
    return files


def _inside(path: str, key: str, name: object) -> str:
    """The file that the JSON file at `path` names under `key`."""
    if isinstance(name, str):
        steps = name.replace("\\", "/").split("/")
        if steps[0] and ".." not in steps and not os.path.splitdrive(name)[0]:
            return os.path.join(os.path.dirname(path), os.path.normpath(name))
    raise FormatError(f"{path}: {key!r} points to {name!r}, outside its folder")


def _some(names: Sequence[str]) -> str:
    return ", ".join([*map(repr, names[:_NAMES_SHOWN]), *["..."] * (len(names) > _NAMES_SHOWN)])
