"""The model to read: its tensors, its config and the files that travel with it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fewbits._errors import FewbitsError
from fewbits._files import models
from fewbits._files.folder import CONFIG, DIFFUSERS_WEIGHTS, INDEX, WEIGHTS, read_config
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.reader import Checkpoint

PIPELINE_INDEX = "model_index.json"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja"]
_HUB_FILES += ["*.codes", "*.py", "README*", "LICENSE*", "NOTICE*"]
_HUB_EXTRAS = ["consolidated*", "onnx/*", "openvino/*", "coreml/*", "original/*"]
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|tflite)(\.index\.json)?"
)
_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)")
# Those of tokenizers, and the stages of a sentence-transformers model.
_COMPANION_FOLDERS = re.compile(r"additional_chat_templates|\d+_[A-Z]\w*")


class Source:
    """A safetensors or GGUF file, a shard index, a folder with one, or a name on the Hub."""

    def __init__(self, name: str, *, alone: bool = False) -> None:
        """With `alone`, a file is taken by itself even if it belongs to a model's folder."""
        path = located(name)
        if os.path.lexists(path / PIPELINE_INDEX):
            raise ValueError(f"{name} is a pipeline of diffusers: name one component's folder")
        self.tensors: Checkpoint = models.open_checkpoint(str(path))
        self.folder: Path | None = None
        self.tokenizer: Callable[[], Any] | None = None  # loads one that is not in the folder
        self.original = self  # what is on disk, where `tensors` are decoded from that
        if path.is_dir():
            self.folder = path
        elif path.name in (WEIGHTS, INDEX) and os.path.lexists(path.parent / CONFIG) and not alone:
            self.folder = path.parent
        self.config = read_config(str(self.folder)) if self.folder else None
        if isinstance(self.tensors, GgufCheckpoint):
            self.config = self.tensors.config
        if self.config is not None:
            self.tensors.require_current()  # or the config could be another model's

    def published(self) -> models.Model | None:
        """If another tool quantized it. Of safetensors, only a config can tell."""
        is_alone = self.folder is None and not isinstance(self.tensors, GgufCheckpoint)
        if is_alone or self.original is not self:
            return None
        return models.Model.of(self.tensors, str(self.folder))

    @property
    def is_adapter(self) -> bool:
        return bool(_ADAPTER.fullmatch(Path(self.tensors.path).name))

    @property
    def weights_name(self) -> str:
        """Under which the library that this model belongs to looks for its weights."""
        is_diffusers = Path(self.tensors.path).name.startswith(f"{DIFFUSERS_WEIGHTS}.")
        return DIFFUSERS_WEIGHTS if is_diffusers and self.folder else "model"

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.entries.values())

    def companions(self) -> list[Path]:
        """The tokenizer's files and the like: all but the config and weights in any format."""
        return [
            path
            for path in (sorted(self.folder.iterdir()) if self.folder else ())
            if is_companion(path)
        ]

    def paths(self) -> list[Path]:
        """All that belongs to the model, whether it is read or not."""
        found = [Path(file) for file in self.tensors.files]
        if self.folder:
            found += [self.folder, *(path for path in self.folder.iterdir() if not path.is_dir())]
        for companion in filter(Path.is_dir, self.companions()):
            found += companion.rglob("*")
        return found


def is_companion(path: Path) -> bool:
    if path.is_dir():
        return bool(_COMPANION_FOLDERS.fullmatch(path.name))
    is_config = path.name in (CONFIG, *models.SETTINGS_FILES)
    is_weights = _ANY_WEIGHTS.fullmatch(path.name) and not _ADAPTER.fullmatch(path.name)
    is_other = path.name.startswith(".") or is_config or is_weights
    return (path.is_file() or not path.exists()) and not is_other  # a broken link is reported


def located(name: str) -> Path:
    return Path(name if os.path.lexists(name) else _download(name))


def _download(name: str) -> str:
    missing = f"there is no file or folder {name!r}"
    if not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".json", ".gguf")):
        raise FileNotFoundError(missing)
    try:
        import huggingface_hub
    except ImportError:
        raise FewbitsError(
            f"{missing}. To fetch a model from the Hugging Face Hub: pip install 'fewbits[hub]'"
        ) from None
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=_HUB_FILES, ignore_patterns=_HUB_EXTRAS
        )
    except Exception as error:  # its errors differ between versions, as does its HTTP library
        reason = " ".join(str(error).split())
        raise FewbitsError(f"{missing}, and the Hugging Face Hub gave none: {reason}") from None
    return str(folder)
