"""The config.json that a GGUF file's metadata stands for, and the metadata of a config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fewbits._containers.published.recipe import Tensors, unserved
from fewbits._errors import FormatError
from fewbits._files import gguf_tokens
from fewbits._files.gguf_file import unknown
from fewbits._files.gguf_models import ARCHITECTURES, NAMES, Architecture
from fewbits._files.gguf_models.metadata import Config, Options, Pairs, Size
from fewbits._files.gguf_models.tensors import EMBEDDING, HEAD
from fewbits._files.safetensors_file import Stored

MAX_LAYERS = 2**12

_OF_ALL = (
    Size("hidden_size", "embedding_length"),
    Size("num_attention_heads", "attention.head_count"),
    Size("max_position_embeddings", "context_length"),
)
_LAYER = re.compile(r"blk\.(\d{1,6})\.", re.ASCII)


class Described(NamedTuple):
    architecture: Architecture
    config: Config
    generation: Config  # what generation_config.json has besides the config's tokens
    buffers: dict[str, Stored]  # by transformers' names
    unused: set[str]  # the tensors of draft layers, and those that were settings


def described(metadata: Mapping[str, Any], tensors: Tensors) -> Described:
    """`tensors` are under GGUF's names. Each key is honoured, harmless or refused."""
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in NAMES:
        advice = f"It reads {', '.join(NAMES)}; for others use a safetensors checkpoint"
        raise unknown(f"GGUF files of the architecture {name!r}", advice)
    if str(metadata.get("general.type")) == "adapter":
        raise unserved("adapters in GGUF files", "Use the adapter's PEFT folder")
    if EMBEDDING not in tensors.entries:
        raise FormatError(f"{EMBEDDING!r} is missing")
    try:
        return _described(Options(name, metadata, tensors))
    except (TypeError, ValueError) as error:
        raise FormatError(f"the metadata's {str(error)[:200]}") from None


def _described(options: Options) -> Described:
    entries, metadata = options.tensors.entries, options.metadata
    kind = next(a for a in ARCHITECTURES if a.name == options.family and a.test(options))
    blocks = options.size("block_count", most=min(MAX_LAYERS, len(entries)))
    layers = blocks - options.size("nextn_predict_layers", 0, 0, blocks - 1)
    vocabulary = entries[EMBEDDING].shape[0]
    config: Config = {
        "model_type": kind.model_type,
        "architectures": [kind.model_class],
        "dtype": "float32",
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "tie_word_embeddings": HEAD not in entries,
        "bos_token_id": gguf_tokens.named(metadata, "bos", vocabulary),
        "eos_token_id": gguf_tokens.stops(metadata, vocabulary),
        "pad_token_id": None,  # or its row of the embedding would never be trained
    }
    for setting in (*_OF_ALL, *kind.settings):
        config |= setting.read(options, config)
    if len(stops := config["eos_token_id"]) < 2:
        config["eos_token_id"] = next(iter(stops), None)
    buffers = {}
    for key, name in kind.buffers.items() if config.get("ple_layer_ids") else ():
        values = np.array(options.sizes(key, np.size(options.get(key))), np.int64)
        buffers[kind.located(name, config)] = Stored("I64", values.shape, values.view(np.uint8))
    options.refuse_the_unread()
    drafts = {key for key in entries if (at := _LAYER.match(key)) and layers <= int(at[1]) < blocks}
    generation = gguf_tokens.generation(metadata, vocabulary)
    return Described(kind, config, generation, buffers, drafts | options.read)


def architecture_for(config: Config) -> Architecture:
    """The entry that a text model is written as."""
    name = config.get("model_type")
    found = [each for each in ARCHITECTURES if name in (each.model_type, *each.also)]
    if not found:
        known = sorted({kind for each in ARCHITECTURES for kind in (each.model_type, *each.also)})
        raise ValueError(
            f"fewbits writes no GGUF file of the model type {name!r}, only of {', '.join(known)}. "
            "Write a folder instead"
        )
    return found[name == "gemma4_text" and not config.get("enable_moe_block")]


def pairs_of(architecture: Architecture, config: Config) -> Pairs:
    """`config` has transformers' defaults filled in, and a head_dim."""
    pairs = {"block_count": config["num_hidden_layers"], "vocab_size": config["vocab_size"]}
    for setting in (*_OF_ALL, *architecture.settings):
        pairs |= setting.write(config)
    return pairs
