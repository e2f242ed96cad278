"""Gives each of a text model's parameters one of GGUF's types, and writes the file."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fewbits import _arrays, _selection, _tensor
from fewbits._arrays import Array, HostArray
from fewbits._calibration.fitting import Target
from fewbits._containers.published.gguf import BLOCK_TYPES, packed
from fewbits._convert import destination, sizing
from fewbits._convert.conversion import LEFT_OUT, Conversion, Outcome, Request
from fewbits._convert.gguf.text_model import Parameter, Tensor, TextModel
from fewbits._convert.progress import progress_bar
from fewbits._convert.skeleton import Skeleton
from fewbits._convert.source import Source
from fewbits._convert.weights import Weight
from fewbits._dtypes import FLOAT32, Shape, named
from fewbits._files import models
from fewbits._files.gguf_models.tensors import EMBEDDING, HEAD
from fewbits._files.gguf_writer import GgufWriter, nbytes_of
from fewbits._files.reader import DTYPE_NAMES
from fewbits._formats.catalog import CATALOG, GGUF_BITS
from fewbits._formats.layout import Layout
from fewbits._ops import codec, repack
from fewbits._selection import Recipe
from fewbits._tensor import QuantizedTensor

_SENSITIVE = "routers, gates and convolutions, in float32"
_SKIPPED, _RAGGED = "matched by --skip", "rows that are not whole blocks of 32"
_LATENT = "latent attention's kv_b_proj, in q8_0 where it is whole blocks"

# For rows that are not whole runs of 256: the smallest type that is no less accurate.
_IN_BLOCKS_OF_32 = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_IN_BLOCKS_OF_32 |= dict.fromkeys(("q2_k", "q3_k", "iq4_xs"), "iq4_nl")
_LEAST_OF_A_HEAD = "q6_k"
_TABLES = (EMBEDDING, HEAD, "per_layer_token_embd.weight")
# general.file_type, by the type that holds most of the weights.
_FILE_TYPES = {"q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10, "q3_k": 11}
_FILE_TYPES |= {"q4_k": 14, "q5_k": 16, "q6_k": 18, "iq4_nl": 25, "iq4_xs": 30, "mxfp4": 38}


class GgufConversion(Conversion):
    """`kept` has the source's tensors that no search touches, and those that are left out."""

    def __init__(self, source: Source, request: Request, chooses: bool = False) -> None:
        """With `chooses`, the request's format only sets the size, which 4 bits and more fill."""
        self._least_bits = 4 if chooses else 0
        self._source, self._request, self._recipe = source, request, request.recipe
        self.kind = "gguf"
        self.model = model = TextModel(source)
        entries = source.tensors.entries
        if (pattern := _selection.unmatched(request.skip, entries)) is not None:
            raise ValueError(f"--skip {pattern!r} matches no tensor; `fewbits inspect` lists them")
        self.weights, self.kept = [], dict.fromkeys(entries, LEFT_OUT)
        self._parameters: dict[str, Parameter] = {}  # of each weight
        self._others: list[tuple[Parameter, dict[str, str]]] = []  # with each tensor's type
        for parameter in model.parameters:
            if reason := self._reason_to_keep(parameter):
                self._others.append((parameter, self._plain_types(parameter, reason)))
                self.kept |= dict.fromkeys(parameter.keys, reason)
            else:
                self.weights.append(self._weight(parameter))
                self._parameters[self.weights[-1].name] = parameter
        for key in (*model.keys_in_metadata, *(key for w in self.weights for key in w.keys)):
            del self.kept[key]
        if not self.weights:
            raise ValueError(
                "the source has no matrix whose rows are whole blocks of 32 to quantize"
            )
        self._by_name = {weight.name: weight for weight in self.weights}
        self.kept_bytes = sum(nbytes_of(*each) for each in self._plain_tensors().values())
        if chooses:
            size = sum(self._nbytes(w, self._usual(w).format) for w in self.weights)
            self._request = dataclasses.replace(request, size=self.kept_bytes + size)
        elif request.size:
            least = (min(self._choices(weight).values()) for weight in self.weights)
            sizing.require_room(request.size, self.kept_bytes + sum(least))

    @property
    def _skeleton(self) -> Skeleton:
        return self.model.skeleton

    def _reason_to_keep(self, parameter: Parameter) -> str | None:
        first, skip = parameter.tensors[0], self._request.skip
        is_matrix = len(parameter.shape) == 2 + first.place.is_stack
        if first.place.is_float or first.place.unit_axis is not None:
            return _SENSITIVE
        if not is_matrix:
            return _selection.NOT_MATRICES
        if any(_selection.matches(key, pattern) for key in parameter.keys for pattern in skip):
            return _SKIPPED
        return _LATENT if first.place.by_head else _RAGGED if parameter.shape[-1] % 32 else None

    def _plain_types(self, parameter: Parameter, reason: str) -> dict[str, str]:
        stored = self._source.tensors.entries[parameter.keys[0]].dtype
        floats = (
            stored
            if stored in ("F16", "BF16") and reason in (_SKIPPED, _RAGGED, _LATENT)
            else "F32"
        )
        in_blocks = {t.name: t.shape(parameter.shape)[-1] % 32 == 0 for t in parameter.tensors}
        return {
            n: "Q8_0" if reason == _LATENT and fits else floats for n, fits in in_blocks.items()
        }

    def _plain_tensors(self) -> dict[str, tuple[str, Shape]]:
        found = {name: ("F32", values.shape) for name, values in self.model.factors.items()}
        for parameter, types in self._others:
            found |= {t.name: (types[t.name], t.shape(parameter.shape)) for t in parameter.tensors}
        return found

    def _weight(self, parameter: Parameter) -> Weight:
        """A tied table goes by the head's name, as it matters as much as one. Of a table in shards,
        which may be far larger than a layer, the first stands for all in the plan."""
        first, entries = parameter.tensors[0].name, self._source.tensors.entries
        fetch: Callable[[], HostArray] = functools.partial(self.model.read, parameter)
        if self._is_in_shards(parameter):
            fetch = functools.partial(self._source.tensors.__getitem__, parameter.keys[0])
        return Weight(
            self.model.head if first == EMBEDDING and self.model.is_tied else parameter.name,
            parameter.shape,
            named(DTYPE_NAMES[entries[parameter.keys[0]].dtype]),
            parameter.keys,
            fetch,
            parameter.is_flipped,
            is_vocabulary=first in _TABLES,
        )

    def _is_in_shards(self, parameter: Parameter) -> bool:
        origin = self._skeleton.origins[parameter.name]
        return parameter.tensors[0].name in _TABLES and len(origin.keys) > 1

    def _choices(self, weight: Weight) -> dict[Recipe, int]:
        formats = [format for format, (bits, _) in GGUF_BITS.items() if bits >= self._least_bits]
        formats = [format for format in formats if weight.shape[-1] % CATALOG[format].span == 0]
        formats = ["mxfp4"] if self._is_mxfp4(weight) else formats
        return {self._recipe_of(format): self._nbytes(weight, format) for format in formats}

    def _recipe_of(self, format: str) -> Recipe:
        method = "absmax" if format == "mxfp4" else self._recipe.method
        return Recipe(format, method=method)

    def _is_mxfp4(self, weight: Weight) -> bool:
        """gpt-oss's experts are published so, and encoding their values again changes none."""
        if not set(getattr(self._source.tensors, "changed", ())).isdisjoint(weight.keys):
            return False  # by an adapter, which the same grid would erase
        settings = models.settings_of(self._source.original.config, None) or {}
        stored = self._source.original.tensors.entries.get(weight.keys[0])
        is_stored_so = settings.get("quant_method") == "mxfp4" or (
            stored and stored.dtype == "MXFP4"
        )
        return bool(is_stored_so) and len(weight.shape) == 3

    def _usual(self, weight: Weight) -> Recipe:
        format = self._recipe.format
        if weight.name == self.model.head and GGUF_BITS[format] < GGUF_BITS[_LEAST_OF_A_HEAD]:
            format = _LEAST_OF_A_HEAD
        if weight.shape[-1] % CATALOG[format].span:
            format = _IN_BLOCKS_OF_32[format]
        return self._recipe_of("mxfp4" if self._is_mxfp4(weight) else format)

    def _nbytes(self, weight: Weight, format: str) -> int:
        parameter = self._parameters[weight.name]
        return sum(nbytes_of(format.upper(), t.shape(weight.shape)) for t in parameter.tensors)

    def nbytes_of(self, weight: Weight) -> int:
        return self._nbytes(weight, self.recipes[weight.name].format)

    def _targets(self, recipes: Mapping[str, Recipe]) -> list[Target]:
        return [
            Target(
                *(
                    weight.name,
                    parameter.name,
                    weight.is_flipped,
                    getattr(torch, weight.dtype.name),
                ),
                recipes[weight.name].is_fitted and recipes[weight.name].format != "mxfp4",
                functools.partial(self._encode, weight, recipes[weight.name]),
            )
            for weight in self.weights
            if not self._is_in_shards(parameter := self._parameters[weight.name])
        ]

    def _encode(
        self, weight: Weight, recipe: Recipe, values: Array, importance: Array | None
    ) -> QuantizedTensor:
        """Blocks run along the file's columns. If the model has others, the result is permuted."""
        order = self._parameters[weight.name].tensors[0].columns(weight.shape[-1])
        if order is None:
            return super()._encode(weight, recipe, values, importance)
        importance = None if importance is None else importance[order]
        q = super()._encode(weight, recipe, values[:, order], importance)
        positions = _arrays.move(np.argsort(order).astype(np.int32), q.device, q._adapter)
        layout = Layout(q._layout.spec.variant(permuted=True), q.shape, q.dtype)
        return _tensor.from_parts(layout, q._parts | {"positions": positions})

    def write_file(self, target: str, replace: bool, pairs: Mapping[str, Any]) -> Outcome:
        """`pairs` are the tokenizer's keys."""
        source, outcome = self._source, Outcome({}, 0, [])
        texts = [self._request.calibration] if self._request.calibration else []
        with (
            destination.writing_file(target, source, replace, texts) as path,
            open(path, "wb") as file,
        ):
            writer = GgufWriter(file, self._metadata() | dict(pairs), self._tensors())
            with progress_bar(writer.nbytes) as progress:
                for name, data in self._data(outcome):
                    writer.add(name, data)
                    progress.update(data.nbytes)
            writer.finish()
        outcome.nbytes = writer.nbytes
        return outcome

    def _metadata(self) -> dict[str, Any]:
        counts: collections.Counter[str] = collections.Counter()
        for weight in self.weights:
            counts[self.recipes[weight.name].format] += int(np.prod(weight.shape))
        return self.model.metadata | {
            "general.file_type": _FILE_TYPES[counts.most_common(1)[0][0]],
            "general.quantization_version": 2,
            "general.quantized_by": "fewbits",
        }

    def _tensors(self) -> dict[str, tuple[str, Shape]]:
        """A layer's lie together, as llama.cpp maps and offloads a file by ranges."""
        found = self._plain_tensors()
        for name, parameter in self._parameters.items():
            kind = self.recipes[name].format.upper()
            found |= {t.name: (kind, t.shape(parameter.shape)) for t in parameter.tensors}
        in_order = (t.name for parameter in self.model.parameters for t in parameter.tensors)
        return {name: found[name] for name in (*self.model.factors, *in_order)}

    def _data(self, outcome: Outcome) -> Iterator[tuple[str, HostArray]]:
        yield from ((name, values.astype(FLOAT32)) for name, values in self.model.factors.items())
        for parameter, types in self._others:
            values = self.model.read(parameter)
            for tensor in parameter.tensors:
                yield tensor.name, _plain(parameter, tensor, values, types[tensor.name])
        for name, q in self._quantized(outcome):
            parameter, weight = self._parameters[name], self._by_name[name]
            blocks = _blocks(q)
            yield from ((tensor.name, tensor.rows_of(blocks)) for tensor in parameter.tensors)
            for key in parameter.keys[1:] if self._is_in_shards(parameter) else ():
                q = self._encode(weight, self.recipes[name], self._source.tensors[key], None)
                yield parameter.tensors[0].name, _blocks(q)


def _blocks(q: QuantizedTensor) -> HostArray:
    """The file's bytes, with a row of them for each of the weight's."""
    return packed(BLOCK_TYPES[q.format.upper()], repack.narrowed(q)._parts).reshape(
        *q.shape[:-1], -1
    )


def _plain(parameter: Parameter, tensor: Tensor, values: HostArray, dtype: str) -> HostArray:
    values = tensor.values_of(values.swapaxes(1, 2) if parameter.is_flipped else values)
    if dtype in BLOCK_TYPES:
        return _blocks(codec.quantize(values, dtype.lower(), method="search"))
    return values.astype(named(DTYPE_NAMES[dtype]), copy=False)
