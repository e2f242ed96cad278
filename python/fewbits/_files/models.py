"""A downloaded model in any published format, read one weight at a time."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fewbits import _arrays
from fewbits._arrays import Adapter, Array
from fewbits._containers import keys, published
from fewbits._containers.published.recipe import (
    FLOAT_TYPES,
    Field,
    Gather,
    Recipe,
    Settings,
    unserved,
    with_part,
)
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT_NAMES, UINT8, named
from fewbits._errors import FormatError
from fewbits._files import folder, gguf_file, gguf_reader, tensors
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.reader import Checkpoint
from fewbits._files.text import read_json
from fewbits._formats import slicing
from fewbits._formats.layout import Layout
from fewbits._ops import repack
from fewbits._tensor import QuantizedTensor, assemble, concatenate

# Where a config has the settings, and the files that older tools wrote them to instead.
SETTINGS_KEYS = ("quantization", "quantization_config", "compression_config")
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
INPUT_SCALE = "pre_quant_scale"  # ModelOpt's name, which AWQ's `act.scales` get too
OWN_METHODS = ("bitsandbytes", "fewbits")  # whose keys describe themselves

# GGUF and MLX keep a stack of experts for each projection.
_STACK = re.compile(r"(.*\.)(?:experts|switch_mlp)\.(gate|up|down)_proj\.(weight|bias)")


def open_checkpoint(path: str) -> Checkpoint:
    """Of safetensors or GGUF."""
    if os.path.isdir(path):
        path = gguf_reader.find(path) or path
    return GgufCheckpoint(path) if gguf_file.is_gguf(path) else Checkpoint(path)


def settings_of(config: Mapping[str, Any] | None, place: str | None) -> Settings | None:
    """How a model says that it is quantized. `place` is its folder."""
    for holder in (config, (config or {}).get("text_config")):
        for key in SETTINGS_KEYS if isinstance(holder, Mapping) else ():
            found = holder and holder.get(key)
            if isinstance(found, dict) and found:
                return found
            if found and key == "quantization_config":
                raise FormatError(f"the config's {key} must be an object, not {found!r:.40}")
    for name, method in SETTINGS_FILES.items():
        if place is not None and os.path.lexists(path := os.path.join(place, name)):
            whole = read_json(path)
            inner = whole.get("quantization", whole)
            return {"quant_method": method} | (inner if isinstance(inner, dict) else whole)
    return None


def is_published(settings: Settings | None) -> bool:
    return settings is not None and published.method_of(settings) not in OWN_METHODS


class Model:
    """A checkpoint that another tool quantized. Making one checks every weight's keys."""

    def __init__(
        self, checkpoint: Checkpoint, config: Mapping[str, Any] | None, settings: Settings
    ) -> None:
        self.checkpoint = checkpoint
        stated = (config or {}).get("dtype") or (config or {}).get("torch_dtype")
        # gpt-oss alternates gate and up. As floats, its experts have their inputs first.
        self._is_gpt_oss = (config or {}).get("model_type") == "gpt_oss"
        self.dtype = named(stated if stated in FLOAT_NAMES else "float32")
        try:
            self.recipes: dict[str, Recipe]
            self.recipes, plain = published.recipes(checkpoint, settings, self.dtype)
        except FormatError as error:
            raise FormatError(f"{checkpoint.path}: {error}") from None
        # Each weight's name, and those of the stored ones that it is made of.
        self.members: dict[str, list[str]] = {}
        for name in (*self.recipes, *plain):
            match = _STACK.fullmatch(name)
            if published.OF_INPUTS.fullmatch(name):
                self.members[input_scale_of(self._scaled_by(name))] = [name]
            elif match and len(self.shape(name)) == (3 if match[3] == "weight" else 2):
                whole = f"{match[1]}experts.{'down' if match[2] == 'down' else 'gate_up'}_proj"
                whole += "_bias" * (match[3] == "bias")
                self.members[whole] = sorted([*self.members.get(whole, ()), name])
            else:
                self.members[name] = [name]
        for name, members in self.members.items():
            if ".gate_up_proj" in name and members != [name] and len(members) != 2:
                raise FormatError(f"{checkpoint.path}: {name!r} lacks its gate or its up half")

    def _scaled_by(self, key: str) -> str:
        """The weight whose inputs the key scales: ModelOpt's own, or the one after AWQ's `act`."""
        layer, entry = key.rpartition(".")[0], self.checkpoint.entries[key]
        start = f"{layer}." if key.endswith(INPUT_SCALE) else f"{layer.rpartition('.')[0]}."
        found = [
            n for n in self.recipes if n.startswith(start) and self.shape(n)[1:] == entry.shape
        ]
        if len(found) != 1 or entry.dtype not in FLOAT_TYPES or ".experts." in key:
            raise unserved(f"{key!r}, which must scale the inputs of one linear layer, in floats")
        return found[0]

    @classmethod
    def of(cls, checkpoint: Checkpoint, place: str | None) -> Model | None:
        """None for floats, bitsandbytes' keys and fewbits' own. `place` is the config's folder."""
        if isinstance(checkpoint, GgufCheckpoint):
            return cls(checkpoint, checkpoint.config, {"quant_method": "gguf"})
        config = None if place is None else folder.read_config(place)
        settings = settings_of(config, place)
        if settings and is_published(settings):
            return cls(checkpoint, config, settings)
        if not settings and not keys.quantized_names(checkpoint.entries):
            try:
                does = "is missing" if config is None else "has no quantization_config"
                published.refuse_strays(checkpoint.entries, does)
            except FormatError as error:
                raise FormatError(f"{checkpoint.path}: {error}") from None
        return None

    def shape(self, stored: str) -> tuple[int, ...]:
        if stored in self.recipes:
            return self.recipes[stored].layout.shape
        return self.checkpoint.entries[stored].shape

    def is_packed(self, name: str) -> bool:
        return any(member in self.recipes for member in self.members[name])

    def read(
        self, name: str, device: str = CPU, adapter: Adapter = _arrays.NUMPY
    ) -> QuantizedTensor | Array:
        members = self.members[name]
        if self.is_packed(name):
            return self.read_packed(name, [members], device, adapter, is_stack=False)
        arrays = [self.checkpoint[member] for member in members]
        if len({(array.shape, array.dtype) for array in arrays}) > 1:
            raise FormatError(f"{self.checkpoint.path}: the two halves of {name!r} differ")
        whole = arrays[0]
        if len(arrays) > 1:
            whole = np.stack(arrays, 1 + self._is_gpt_oss).reshape(len(whole), -1, *whole.shape[2:])
        if members != [name] and name.endswith(INPUT_SCALE):
            with np.errstate(all="ignore"):
                whole = 1 / whole.astype(np.float32)  # AWQ divides
        elif members != [name] and self._is_gpt_oss and whole.ndim == 3:
            whole = np.ascontiguousarray(whole.swapaxes(1, 2))
        return tensors.placed(repr(name), whole, device, adapter)

    def read_packed(
        self,
        name: str,
        experts: Sequence[Sequence[str]],
        device: str,
        adapter: Adapter,
        is_stack: bool,
    ) -> QuantizedTensor:
        """Stored weights, joined along their outputs. Each list of them is a matrix of a stack,
        or else the only list, of matrices or of whole stacks."""
        recipes = self._alike(name, [member for expert in experts for member in expert])

        def follow(member: str) -> QuantizedTensor:
            read = self.checkpoint.stored
            return repack.follow(recipes[member], lambda key: read(key).data, device, adapter)

        pieces = ([*map(follow, names)] for names in experts)
        try:
            if len(self.shape(experts[0][0])) == 3:
                return _of_halves(next(pieces), self._is_gpt_oss)
            if not is_stack:
                return concatenate(next(pieces))
            return concatenate([_as_stack(concatenate(halves)) for halves in pieces])
        except ValueError as error:
            raise _unjoinable(name, str(error).removeprefix("concatenate: ")) from None

    def _alike(self, name: str, members: Sequence[str]) -> dict[str, Recipe]:
        """Zero points and act-order, where only some have them, are spelt out for the others."""
        if floats := [member for member in members if member not in self.recipes]:
            raise _unjoinable(name, f"{floats[0]!r} alone is not quantized")
        recipes = {member: self.recipes[member] for member in members}
        if len({recipe.layout.shape for recipe in recipes.values()}) > 1:
            raise _unjoinable(name, "they differ in shape")
        for part in ("zero_points", "positions"):
            if any(part in recipe.parts for recipe in recipes.values()):
                recipes = {member: with_part(recipe, part) for member, recipe in recipes.items()}
        return recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)


def _as_stack(q: QuantizedTensor) -> QuantizedTensor:
    return assemble(*slicing.reshaped(q._stored(), (1, *q.shape)))


def _of_halves(halves: list[QuantizedTensor], alternate: bool) -> QuantizedTensor:
    """Joins whole stacks along their outputs, a row or an expert of each in turn."""
    if len(halves) == 1:
        return halves[0]
    (count, rows, cols), joined = halves[0].shape, concatenate(halves)
    halves.clear()
    spec, turns = joined._layout.spec, count * rows if alternate else count
    if spec.block_rows > 1:
        raise ValueError("their blocks span rows")
    layout, parts = Layout(spec, (count, 2 * rows, cols), joined.dtype), {}
    for part, (shape, dtype) in layout.parts().items():
        nbytes = math.prod(shape) * dtype.itemsize
        run, data = (
            nbytes // (2 * turns),
            joined._adapter.view(joined._parts[part], (nbytes,), UINT8),
        )
        step = Gather((turns, 2, run), 8, (Field(8, (8 * run, 4 * nbytes, 8)),))
        parts[part] = joined._adapter.view(repack.gather(data, step), shape, dtype)
    return assemble(layout, parts)


def input_scale_of(weight: str) -> str:
    """The name of the floats that multiply a layer's inputs, if it has any."""
    return weight.removesuffix("weight") + INPUT_SCALE


def _unjoinable(name: str, reason: str) -> FormatError:
    return unserved(f"experts that cannot form one weight, as those of {name!r}: {reason}")


def load_model(
    path: str | os.PathLike[str], *, device: str = "cpu", like: Array | None = None
) -> dict[str, Any]:
    """Reads a model in any format that docs/published.md lists, with its weights still packed.

    Codes are moved into fewbits' order on `device`, a weight at a time. No value changes.

    Args:
        path: A model's folder, or a GGUF file. Any shard names the whole model.
        device: Where the weights go.
        like: As in `load`.

    Returns:
        The weights by transformers' names, such as "model.layers.0.mlp.up_proj.weight". Quantized
        ones are QuantizedTensors of shape (outputs, inputs), or (experts, outputs, inputs).

    Raises:
        FormatError: The model is damaged, disagrees with its config, or has a layout or GGUF
            architecture that fewbits does not read.
        OSError: A file could not be read.

    Examples:
        >>> weights = fb.load_model("smol-int4")
        >>> weights["model.layers.0.mlp.up_proj.weight"].format
        'int4'
    """
    path = tensors.checked_path("load_model: path", path)
    device, adapter = tensors.destination("load_model", device, like)
    with open_checkpoint(path) as checkpoint:
        model = Model.of(checkpoint, path if os.path.isdir(path) else os.path.dirname(path))
        if model is None:
            return tensors.read_all("load_model", checkpoint, device, adapter)
        return {name: model.read(name, device, adapter) for name in model}
