"""A source's text model, as a GGUF file's metadata and the tensors that each parameter makes."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import transformers

from fewbits import _arrays
from fewbits._arrays import HostArray
from fewbits._convert import frameworks
from fewbits._convert.skeleton import Skeleton
from fewbits._convert.source import Source
from fewbits._dtypes import FLOAT32, Shape
from fewbits._errors import FormatError
from fewbits._files import gguf_config, gguf_writer
from fewbits._files.gguf_models import tensors
from fewbits._files.gguf_models.metadata import Config, unwritable
from fewbits._files.gguf_models.settings import at_layer
from fewbits._files.gguf_models.tensors import EMBEDDING, Place
from fewbits._files.safetensors_file import Entry

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
# Entries of a config that need not come back from the file as they are. Some do not change what the
# model computes from text. The others' settings write them in another form, or refuse them.
_FREE = re.compile(
    r".*(dropout|pdrop|_token_id|_mtp_layers|_predict_layers)|output_.*_logits|initializer_range"
    r"|use_cache|pretraining_tp|router_(aux_loss_coef|jitter_noise)|mtp_layer_types|seed"
    r"|split_ngram_parts|.*ngram_vocab_size_.*|tie_word_embeddings|rope_parameters"
    r"|max_position_embeddings|max_window_layers|query_pre_attn_scalar|full_attn_idxs|block_.*"
    r"|topk_method|n_group|topk_group|use_sliding_window|sliding_window"
)
_OF_EXPERTS = ("num_experts", "top_k_experts", "moe_intermediate_size")


class Tensor(NamedTuple):
    """One of the file's, made of some of a parameter's rows."""

    name: str
    place: Place
    config: Config  # of its layer

    def shape(self, whole: Shape) -> Shape:
        """From the parameter's, which has its outputs first."""
        place, shape = self.place, list(whole)
        if place.unit_axis:  # a first one stays, as ggml ignores it
            del shape[place.unit_axis]
        if place.rows:
            runs = place.rows(self.config, shape[place.is_stack])
            shape[place.is_stack] = tensors.count(runs)
            if place.by_head:
                heads, rows = runs[0].shape
                return (
                    (heads, rows, whole[1]) if place.by_head == "rows" else (heads, whole[1], rows)
                )
        return tuple(shape)

    def rows_of(self, array: HostArray) -> HostArray:
        """Of the parameter's values, or of its blocks."""
        if not self.place.rows:
            return array
        axis = int(self.place.is_stack)
        return array.take(tensors.indices(self.place.rows(self.config, array.shape[axis])), axis)

    def columns(self, count: int) -> HostArray | None:
        """The parameter's, in the file's order."""
        return tensors.indices(self.place.cols(self.config, count)) if self.place.cols else None

    def values_of(self, values: HostArray) -> HostArray:
        place, shape = self.place, self.shape(values.shape)
        values = self.rows_of(values)
        if place.values:
            values = place.values.to_file(values.astype(FLOAT32), self.config)
        if (order := self.columns(values.shape[-1])) is not None:
            values = values[:, order]
        if place.by_head == "columns":
            values = values.reshape(shape[0], shape[2], shape[1]).swapaxes(1, 2)
        return np.ascontiguousarray(values).reshape(shape)


class Parameter(NamedTuple):
    name: str  # the model's
    keys: list[str]  # the source's
    shape: Shape  # with outputs first
    tensors: list[Tensor]

    @property
    def is_flipped(self) -> bool:
        return self.tensors[0].place.is_flipped and len(self.shape) == 3


class TextModel:
    """Making one refuses a model that llama.cpp would not run as transformers does."""

    def __init__(self, source: Source) -> None:
        if source.config is None:
            raise ValueError(
                "a GGUF file describes its model, so SRC must be a folder with a config.json"
            )
        self._source = source
        model = frameworks.build(source.config, is_causal=True)
        self._text = text = model.config.get_text_config()
        self.config: Config = text.to_dict()
        self.config |= {alias: self.config.get(name) for alias, name in text.attribute_map.items()}
        self.architecture = gguf_config.architecture_for(self.config)
        if not self.config.get("head_dim"):
            self.config["head_dim"] = text.hidden_size // text.num_attention_heads
        self.skeleton = Skeleton(source, model)
        self.pairs = gguf_config.pairs_of(self.architecture, self.config)
        self.factors = {k: self.pairs.pop(k) for k in [*self.pairs] if k.endswith(".weight")}
        self.keys_in_metadata: list[str] = []
        names = self._names()
        self.head, second = names["lm_head.weight"], self._tied(names)
        self.is_tied = second is not None
        self.parameters = list(self._parameters(names, second))
        self._require_same_config()

    @property
    def metadata(self) -> dict[str, Any]:
        name = self.architecture.name
        own = {f"{name}.{key}": gguf_writer.typed(value) for key, value in self.pairs.items()}
        return {"general.architecture": name, "general.type": "model"} | own

    def read(self, parameter: Parameter) -> HostArray:
        """As the model has it."""
        origin = self.skeleton.origins[parameter.name]
        if origin.converter is None:
            return self._source.tensors[origin.keys[0]]
        return _arrays.to_numpy(self.skeleton.read(parameter.name))

    def _names(self) -> dict[str, str]:
        """For each name in a model of text alone, the name in this one."""
        model = self.skeleton.model
        paths = {module: path for path, module in model.named_modules()}
        head, body = model.get_output_embeddings(), model.get_decoder()
        if head is None:
            raise ValueError(
                f"llama.cpp runs a GGUF file to predict tokens, but {type(model).__name__} has no "
                "head for that. Write a folder instead"
            )
        names = {f"model.{name}": f"{paths[body]}.{name}" for name in body.state_dict()}
        return names | {f"lm_head.{name}": f"{paths[head]}.{name}" for name in head.state_dict()}

    def _parameters(self, names: dict[str, str], tied: list[str] | None) -> Iterator[Parameter]:
        architecture, origins = self.architecture, self.skeleton.origins
        shapes = {n: tuple(each.shape) for n, each in self.skeleton.model.state_dict().items()}
        buffers = {architecture.located(n, self.config): k for k, n in architecture.buffers.items()}
        for usual, name in names.items():
            if name not in origins:
                raise FormatError(f"{self._source.tensors.path} lacks the model's {name!r}")
            keys, found = origins[name].keys, self._tensors(usual)
            stored = self._source.tensors.entries[keys[0]].shape
            if origins[name].converter is None and stored != shapes[name]:
                raise FormatError(
                    f"the config disagrees with the tensors: {keys[0]!r} has shape {stored}, but "
                    f"the model needs {shapes[name]}"
                )
            if usual in buffers:
                self.pairs[buffers[usual]] = self._source.tensors[keys[0]].astype(np.uint64)
                self.keys_in_metadata += keys
                continue
            if not found:
                raise ValueError(
                    f"llama.cpp's {architecture.name} has no place for {name!r}, so a GGUF file "
                    "cannot hold this model. Write a folder instead"
                )
            if tied is not None and found[0].name == EMBEDDING:
                keys, found = (
                    keys + tied,
                    found + self._tensors("lm_head.weight") * (not architecture.ties),
                )
            parameter = Parameter(name, keys, shapes[name], found)
            if parameter.is_flipped:
                parameter = parameter._replace(shape=(shapes[name][0], *shapes[name][:0:-1]))
            yield parameter

    def _tied(self, names: dict[str, str]) -> list[str] | None:
        """Makes one of a tied pair. Returns the keys of its second copy, or None if untied."""
        table, head = names["model.embed_tokens.weight"], names["lm_head.weight"]
        model, origins = self.skeleton.model, self.skeleton.origins
        if model.get_parameter(table) is not model.get_parameter(head):
            return None
        stored = self._source.tensors
        copies = [origins[name].keys[0] for name in (table, head) if name in origins]
        if len(copies) == 2 and not np.array_equal(stored[copies[0]], stored[copies[1]]):
            return None  # as transformers has it
        names["model.embed_tokens.weight"] = table if table in origins else head
        del names["lm_head.weight"]
        return copies[1:]

    def _tensors(self, name: str) -> list[Tensor]:
        architecture, config = self.architecture, self.config
        outer = architecture.outer.items()
        found = [
            Tensor(key, place, config)
            for key, place in outer
            if architecture.located(place.parameter, config) == name
        ]
        if match := _IN_LAYER.fullmatch(name):
            layer = int(match[1])
            found += (
                Tensor(f"blk.{layer}.{key}", place, at_layer(config, layer))
                for key, place in architecture.places_in(layer, config).items()
                if place.parameter == match[2] and place.is_written
            )
        return found

    def _require_same_config(self) -> None:
        """Reads the metadata back. What a file cannot say comes back as llama.cpp would take it."""
        shapes = {t.name: t.shape(p.shape) for p in self.parameters for t in p.tensors}
        try:
            described = gguf_config.described(self.metadata, _Planned(shapes, self.factors))
        except FormatError as error:
            raise ValueError(f"a GGUF file cannot hold this model: {error}") from None
        kind, stated = type(self._text), described.config.copy()
        del stated["model_type"]  # which may be a twin's
        own, found = self._text.to_dict(), kind(**stated).to_dict()
        general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
        for name in (field.name for field in dataclasses.fields(kind)):
            is_free = name in general or _FREE.fullmatch(name) or _is_idle(name, own)
            if not is_free and not _is_same(own.get(name), found.get(name)):
                raise unwritable(name, own.get(name))


def _is_idle(name: str, config: Config) -> bool:
    """Whether the rest of the config leaves this entry without effect on text."""
    return bool(
        (name.startswith(("ple_", "ngram_", "heads_per_ngram")) and not config["ple_layer_ids"])
        or (name == "vocab_size_per_layer_input" and not config["hidden_size_per_layer_input"])
        or (name == "use_double_wide_mlp" and not config["num_kv_shared_layers"])
        or (name in _OF_EXPERTS and config.get("enable_moe_block") is False)
        or (name == "use_bidirectional_attention" and config[name] == "vision")
        or (name == "intermediate_size" and config.get("block_auto_adjust_ff_dim"))
        or (name == "norm_topk_prob" and config["model_type"] == "deepseek_v2")
    )


def _is_same(own: Any, found: Any) -> bool:
    if isinstance(own, float) and isinstance(found, float):
        return math.isclose(own, found, rel_tol=1e-6)
    return bool(own == found or not (own or found))


class _Planned:
    """A file's tensors, before there is one."""

    def __init__(self, shapes: dict[str, Shape], factors: dict[str, HostArray]) -> None:
        shapes = shapes | {name: values.shape for name, values in factors.items()}
        self.entries = {name: Entry("", "F32", shape, 0, 0) for name, shape in shapes.items()}
        self._factors = factors

    def __getitem__(self, key: str) -> HostArray:
        return self._factors[key].astype(FLOAT32)
