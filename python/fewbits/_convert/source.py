"""The model to read: its tensors, its config and the files that travel with it."""

from __future__ import annotations

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from fewbits._errors import FewbitsError, FormatError
from fewbits._files.reader import Checkpoint

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
MAX_CONFIG_BYTES = 2**26

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja"]
_HUB_FILES += ["*.codes", "*.py", "README*", "LICENSE*", "NOTICE*"]
_HUB_EXTRAS = ["consolidated*", "onnx/*", "openvino/*", "coreml/*", "original/*"]
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|tflite)(\.index\.json)?"
)
# Those of tokenizers, and the stages of a sentence-transformers model.
_COMPANION_FOLDERS = re.compile(r"additional_chat_templates|\d+_[A-Z]\w*")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Source:
    """A safetensors file, a shard index, a folder with either, or a model's name on the Hub."""

    def __init__(self, name: str, *, alone: bool = False) -> None:
        """With `alone`, a file is taken by itself even if it belongs to a model's folder."""
        path = Path(name if os.path.lexists(name) else _download(name))
        self.tensors = Checkpoint(str(path))
        self.folder: Path | None = None
        if path.is_dir():
            self.folder = path
        elif path.name in (WEIGHTS, INDEX) and (path.parent / CONFIG).exists() and not alone:
            self.folder = path.parent
        self.config: dict[str, Any] | None = None
        if self.folder and (self.folder / CONFIG).exists():
            self.config = _read_config(self.folder / CONFIG)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.entries.values())

    def companions(self) -> list[Path]:
        """The tokenizer's files and the like: all but the config and weights in any format."""
        return [
            path
            for path in (sorted(self.folder.iterdir()) if self.folder else ())
            if _is_companion(path)
        ]


def _is_companion(path: Path) -> bool:
    if path.is_dir():
        return bool(_COMPANION_FOLDERS.fullmatch(path.name))
    is_other = path.name.startswith(".") or path.name == CONFIG or _ANY_WEIGHTS.fullmatch(path.name)
    return path.is_file() and not is_other


def _download(name: str) -> str:
    missing = f"there is no file or folder {name!r}"
    if not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".json")):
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


def read_text(path: Path, limit: int) -> str:
    """The text in the first `limit` bytes of a file, however an editor saved it."""
    with open(path, "rb") as file:
        data = file.read(limit)
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(data, len(data) < limit)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise FormatError(f"{path} is not text in a known encoding: save it as UTF-8")


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size >= MAX_CONFIG_BYTES:
        raise FormatError(f"{path} must be a file of less than {MAX_CONFIG_BYTES} bytes")
    try:
        config = json.loads(read_text(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise FormatError(f"{path} must hold a JSON object")
    return config
