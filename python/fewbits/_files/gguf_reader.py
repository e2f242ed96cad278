"""Reads GGUF models, whole or in shards, under transformers' names and in its order of rows."""

from __future__ import annotations

import os
import re
from typing import Any

from fewbits._containers.published.recipe import unserved
from fewbits._errors import FormatError
from fewbits._files import gguf_config, gguf_file
from fewbits._files.pinned import PinnedFile
from fewbits._files.reader import MAX_OPEN_FILES, Checkpoint
from fewbits._files.safetensors_file import Entry, Stored

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
}
_IN_GPT_OSS = _IN_LAYER | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "attn_sinks": "self_attn.sinks",
}
_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)\.(weight|bias)", re.ASCII)


class GgufCheckpoint(Checkpoint):
    """Any shard names the whole model. A quantized tensor's bytes come from `stored`."""

    def __init__(self, path: str) -> None:
        paths = [
            os.path.join(os.path.dirname(path), name)
            for name in gguf_file.shard_names(os.path.basename(path))
        ]
        self.path, self.entries, self.metadata, self.files = paths[0], {}, {}, {}
        self._heads: dict[str, int] = {}  # of each tensor whose rows llama.cpp has permuted
        try:
            self.pairs = self._read_shards(paths)
            try:
                self.config = gguf_config.config_of(self.pairs, self)
                self._rename()
            except FormatError as error:
                raise FormatError(f"{self.path}: {error}") from None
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

    def _rename(self) -> None:
        config, renamed = self.config, {}
        heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        in_layer = _IN_GPT_OSS if config["model_type"] == "gpt_oss" else _IN_LAYER
        for key, entry in self.entries.items():
            if key == gguf_config.ROPE_FACTORS:
                continue
            layer, kind, ending = match.groups() if (match := _NAME.fullmatch(key)) else ("",) * 3
            if kind not in (in_layer if layer else _OUTER):
                raise unserved(f"models with a tensor {key!r}")
            if layer and int(layer) >= config["num_hidden_layers"]:
                raise FormatError(f"{key!r} lies beyond the metadata's block_count")
            path = f"model.layers.{layer}.{in_layer[kind]}" if layer else _OUTER[kind]
            renamed[path if kind == "attn_sinks" else f"{path}.{ending}"] = entry
            if kind in heads:
                self._check_heads(key, entry, heads[kind])
                if gguf_config.architecture(self.pairs) == "llama":
                    self._heads[f"{path}.{ending}"] = heads[kind]
        self.entries = renamed

    def _check_heads(self, key: str, entry: Entry, heads: int) -> None:
        size = self.config["head_dim"]
        if entry.shape[0] != heads * size or size % 2 or entry.nbytes % entry.shape[0]:
            raise FormatError(
                f"the metadata disagrees with the tensors: {key!r} has shape {entry.shape}, but "
                f"needs a row for each value of {heads} heads of {size}"
            )

    def stored(self, key: str) -> Stored:
        dtype, shape, data = super().stored(key)
        if key in self._heads:  # llama.cpp rotates adjacent values, and transformers two halves
            pairs = data.reshape(self._heads[key], self.config["head_dim"] // 2, 2, -1)
            data = pairs.swapaxes(1, 2).reshape(-1)
        return Stored(dtype, shape, data)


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
