"""A downloaded model in any published format, read one weight at a time."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fewbits import _arrays, _tensor
from fewbits._arrays import Adapter, Array, HostArray
from fewbits._containers import keys, published
from fewbits._containers.published import exl3, shares
from fewbits._containers.published.recipe import (
    FLOAT_TYPES,
    Recipe,
    Settings,
    flipped,
    unserved,
    with_part,
)
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT16, FLOAT32, FLOAT_NAMES, Shape, named
from fewbits._errors import FormatError
from fewbits._files import folder, gguf_file, gguf_reader, mlx, stacks, tensors
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.reader import Checkpoint
from fewbits._files.text import read_json
from fewbits._formats.cuts import Picks
from fewbits._formats.layout import Layout
from fewbits._ops import codec, repack
from fewbits._tensor import QuantizedTensor, assemble, concatenate

# Where a config has the settings, and the files that older tools wrote them to instead.
SETTINGS_KEYS = ("quantization", "quantization_config", "compression_config")
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
INPUT_SCALE = "pre_quant_scale"  # ModelOpt's name, which AWQ's `act.scales` get too

# MLX keeps a stack of experts for each projection. Most tools keep a layer for each expert.
_STACK = re.compile(r"(.*\.experts\.)(gate|up|down)_proj\.(weight|bias)")
_EXPERT = re.compile(
    r"(?P<path>.*\.experts\.)(?:(\d{1,6})\.(gate|up|down|gate_up)_proj|(\d{1,6})\.(w[123])"
    r"|(gate_up|down)_projs\.(\d{1,6}))\.(?P<kind>weight|bias)"
)
_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
# As floats, their experts have the inputs first.
INPUTS_FIRST = ("gpt_oss", "llama4", "llama4_text", "aria", "aria_text", "openai_privacy_filter")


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
                return _flattened(found)
            if found and key == "quantization_config":
                raise FormatError(f"the config's {key} must be an object, not {found!r:.40}")
    for name, method in SETTINGS_FILES.items():
        if place is not None and os.path.lexists(path := os.path.join(place, name)):
            return {"quant_method": method} | _flattened(read_json(path))
    return None


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt, and compressed-tensors at first, nested theirs beside a note of their version."""
    for key in SETTINGS_KEYS:
        if isinstance(inner := settings.get(key), dict):
            return {name: value for name, value in settings.items() if name != key} | inner
    return settings


def is_published(settings: Settings | None) -> bool:
    return settings is not None and published.method_of(settings) not in published.OWN_METHODS


class Model:
    """A quantized checkpoint, under transformers' names. Making one checks every weight's keys."""

    def __init__(
        self, checkpoint: Checkpoint, config: Mapping[str, Any] | None, settings: Settings
    ) -> None:
        self.checkpoint, self.config = checkpoint, config
        stated = (config or {}).get("dtype") or (config or {}).get("torch_dtype")
        self.dtype = named(stated if stated in FLOAT_NAMES else "float32")
        self.method, self._mlx = published.method_of(settings), None
        try:
            self.recipes: dict[str, Recipe]
            self.recipes, plain = published.recipes(checkpoint, settings, self.dtype)
            # bitsandbytes' keys do not say what an int8 weight was quantized from.
            recorded = tensors.recorded_dtypes(checkpoint)
            for name, (layout, *_) in self.recipes.items():
                if layout.is_llm_int8:
                    dtype = recorded.get(name, self.dtype if stated else FLOAT16)
                    self.recipes[name] = self.recipes[name]._replace(
                        layout=Layout(layout.spec, layout.shape, dtype)
                    )
            if self.method == "mlx":
                self._mlx = mlx.Undoing(config or {}, [*self.recipes, *plain])
                self.config = config and self._mlx.config
            kind = (self.config or {}).get("model_type")
            self.has_inputs_first = kind in INPUTS_FIRST
            self.alternates = kind == "gpt_oss"  # gate and up, a row of each in turn
            # Each weight's name, and those of the stored ones that it is made of.
            self.members: dict[str, list[str]] = {}
            self._counts: dict[str, int] = {}  # of the experts in each stack that `stack` made
            self._regrouped: set[str] = set()
            self._unpadded: dict[str, Shape] = {}  # of floats
            self._group([*self.recipes, *plain])
        except FormatError as error:
            raise type(error)(f"{checkpoint.path}: {error}") from None

    def _group(self, stored: Sequence[str]) -> None:
        names = {key: self._mlx.name(key) if self._mlx else key for key in sorted(stored)}
        if self.alternates:  # whose router Unsloth gives a linear layer
            names = {
                key: name.replace(".router.linear.", ".router.") for key, name in names.items()
            }
        known = set(names.values())
        for key in stored:
            name, match = names[key], _STACK.fullmatch(names[key])
            if published.OF_INPUTS.fullmatch(key):
                name = input_scale_of(self._scaled_by(key))
            elif match and len(self.shape(key)) == (3 if match[3] == "weight" else 2):
                has_gate = f"{match[1]}gate_proj.{match[3]}" in known
                is_half = match[2] != "down" and (has_gate or not self._mlx)
                name = _stack_name(match[1], "gate_up" if is_half else match[2], match[3])
                self._regrouped.add(name)
            self.members[name] = sorted([*self.members.get(name, ()), key])
        for name, members in self.members.items():
            if ".gate_up_proj" in name and len(members) != 2 and names[members[0]] != name:
                raise FormatError(f"{name!r} lacks its gate or its up half")
            if len({len(self.shape(member)) for member in members}) > 1:
                raise FormatError(f"the halves of {name!r} differ in their dimensions")
            self.shape_of(name)

    def unstacked(self) -> dict[str, list[list[str]]]:
        """The stacks that experts stored one by one could form: for each expert, its weights."""
        found: dict[tuple[str, str, bool], dict[int, dict[str, str]]] = {}
        for match in filter(None, map(_EXPERT.fullmatch, self.members)):
            number, projection = sorted(filter(None, match.groups()[1:-1]))
            projection = _PROJECTIONS.get(projection, projection)
            experts = found.setdefault((match["path"], match["kind"], projection == "down"), {})
            experts.setdefault(int(number), {})[projection] = match[0]
        grids = {}
        for (path, kind, _), experts in found.items():
            projections = sorted({projection for each in experts.values() for projection in each})
            grids[_stack_name(path, "_".join(projections), kind)] = [
                [experts.get(number, {}).get(projection, "") for projection in projections]
                for number in range(len(experts))
            ]
        return grids

    def stack(self, name: str, experts: Sequence[Sequence[str]]) -> None:
        """Makes one weight of those, which `unstacked` gave."""
        names = [each for expert in experts for each in expert]
        if not all(names) or name in self.members:
            raise FormatError(
                f"{self.checkpoint.path}: some of the experts of {name!r} are missing"
            )
        self.members[name] = [member for each in names for member in self.members.pop(each)]
        self._counts[name] = len(experts)
        self._regrouped.add(name)

    def flip(self, name: str) -> bool:
        """Transposes each matrix of a stack that is stored with its inputs first, if it can."""
        recipe = flipped(self.recipes[name]) if name in self.recipes else None
        self.recipes |= {name: recipe} if recipe else {}
        return recipe is not None

    def unpad(self, stored: str, shape: Shape) -> None:
        """Cuts a tensor to the shape that the model needs, if EXL3's padding explains the rest."""
        if self.shape(stored) != shape and exl3.is_padding_of(self.shape(stored), shape):
            if stored in self.recipes:
                self.recipes[stored] = exl3.unpadded(self.recipes[stored], shape)
            else:
                self._unpadded[stored] = shape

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

    def shape(self, stored: str) -> Shape:
        if stored in self.recipes:
            return self.recipes[stored].layout.shape
        return self._unpadded.get(stored, self.checkpoint.entries[stored].shape)

    def shape_of(self, name: str) -> Shape:
        """Of what `read` gives."""
        members = self.members[name]
        shape = self.shape(members[0])
        if self._mlx and mlx.is_by_head(members):
            return mlx.by_head_shape(name, [*map(self.shape, members)])
        if name in self._counts:
            shape = (self._counts[name], *shape)
        elif len(members) == 1 and not self.is_regrouped(name):
            return self._mlx.shape(name, shape) if self._mlx and not self.is_packed(name) else shape
        axis, halves = int(self.is_regrouped(name)), len(members) // self._counts.get(name, 1)
        shape = (*shape[:axis], *(halves * n for n in shape[axis : axis + 1]), *shape[axis + 1 :])
        return (shape[0], shape[2], shape[1]) if self._swaps(name, len(shape)) else shape

    def is_regrouped(self, name: str) -> bool:
        """Whether it is a stack made of other keys. Packed, that has its outputs first."""
        return name in self._regrouped

    def is_recomputed(self, name: str) -> bool:
        """Whether its floats come in float32, so that no digit of what is stored is lost."""
        return bool(self._mlx and self._mlx.is_shifted(name))

    def _swaps(self, name: str, rank: int) -> bool:
        return (
            self.has_inputs_first
            and rank == 3
            and self.is_regrouped(name)
            and not self.is_packed(name)
        )

    def is_packed(self, name: str) -> bool:
        members = self.members[name]
        return all(member in self.recipes for member in members) and not mlx.is_by_head(members)

    def read(
        self, name: str, device: str = CPU, adapter: Adapter = _arrays.NUMPY
    ) -> QuantizedTensor | Array:
        if self.is_packed(name):
            return self.read_packed(
                name, self.experts_of(name), device, adapter, name in self._counts
            )
        return tensors.placed(repr(name), self._floats(name), device, adapter)

    def experts_of(self, name: str) -> list[list[str]]:
        """Its members, as `read_packed` takes them."""
        members = self.members[name]
        step = len(members) // self._counts.get(name, 1)
        return [members[first : first + step] for first in range(0, len(members), step)]

    def _plain(self, key: str) -> HostArray:
        kept = tuple(slice(size) for size in self._unpadded.get(key, ()))
        return self.checkpoint[key][kept] if kept else self.checkpoint[key]

    def _floats(self, name: str) -> HostArray:
        """Where only some of its members are packed, those are decoded."""
        members = self.members[name]
        arrays = [
            codec.dequantize(
                self._follow(self.recipes[member], member, CPU, _arrays.NUMPY), dtype=FLOAT32
            )
            if member in self.recipes
            else self._plain(member)
            for member in members
        ]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(FLOAT32) for array in arrays]
        if self._mlx and mlx.is_by_head(members):
            return mlx.joined_by_head(*arrays)
        if len({array.shape for array in arrays}) > 1:
            raise FormatError(f"{self.checkpoint.path}: the parts of {name!r} differ in shape")
        whole = arrays[0]
        if name in self._counts:
            step = len(arrays) // self._counts[name]
            arrays = [np.stack(arrays[half::step]) for half in range(step)]
        if self.is_regrouped(name):
            whole = np.stack(arrays, 1 + self.alternates)
            whole = whole.reshape(len(whole), math.prod(whole.shape[1:3]), *whole.shape[3:])
        elif len(arrays) > 1:
            whole = np.concatenate([np.atleast_1d(array) for array in arrays])
        if name.endswith(INPUT_SCALE) and not members[0].endswith(INPUT_SCALE):
            with np.errstate(all="ignore"):
                whole = 1 / whole.astype(FLOAT32)  # AWQ divides
        if self._swaps(name, whole.ndim):
            return np.ascontiguousarray(whole.swapaxes(1, 2))
        return self._mlx.floats(name, whole) if self._mlx else whole

    def read_packed(
        self,
        name: str,
        experts: Sequence[Sequence[str]],
        device: str,
        adapter: Adapter,
        is_stack: bool,
        ranges: Sequence[Picks] = (),
    ) -> QuantizedTensor:
        """Stored weights, joined along their outputs. Each list of them is a matrix of a stack,
        or else the only list, of matrices or of whole stacks. `ranges` cut the items of a list."""
        recipes = self._alike(name, [member for expert in experts for member in expert])
        try:
            common = stacks.common_format({recipe.layout for recipe in recipes.values()})
            widen = stacks.widening(common) if common else None

            def follow(member: str, picks: Picks) -> QuantizedTensor:
                if widen is None and not picks:
                    return self._follow(recipes[member], member, device, adapter)
                on_host = self._follow(recipes[member], member, CPU, _arrays.NUMPY, picks)
                return _tensor.moved(widen(on_host) if widen else on_host, device, adapter)

            pieces = ([*map(follow, names, ranges or [{}] * len(names))] for names in experts)
            if is_stack and len(self.shape(experts[0][0])) == 2:
                return stacks.stacked(pieces, self.alternates)
            halves = next(pieces)
            if len(halves) > 1 and halves[0].ndim != 3:
                return concatenate(halves)
            return stacks.of_halves(halves, self.alternates)
        except ValueError as error:
            raise _unjoinable(name, str(error).removeprefix("concatenate: ")) from None

    def packed_bytes(self, name: str, members: Sequence[str]) -> int:
        """About those of what `read_packed` makes of these."""
        layouts = [recipe.layout for recipe in self._alike(name, members).values()]
        try:
            common = stacks.common_format({*layouts})
        except ValueError as error:
            raise _unjoinable(name, str(error)) from None
        if common:
            return len(layouts) * Layout(common, layouts[0].shape, layouts[0].dtype).nbytes
        return sum(layout.nbytes for layout in layouts)

    def _follow(
        self, recipe: Recipe, key: str, device: str, adapter: Adapter, picks: Picks | None = None
    ) -> QuantizedTensor:
        if recipe.parts:
            recipe, runs = shares.cut(recipe, picks) if picks else (recipe, {})
            read = self.checkpoint.bytes_of
            return repack.follow(recipe, lambda each: read(each, runs.get(each)), device, adapter)
        own = assemble(*keys.decode(self.checkpoint, key, recipe.layout.dtype))
        return _tensor.moved(own, device, adapter)

    def _alike(self, name: str, members: Sequence[str]) -> dict[str, Recipe]:
        """Zero points and act-order, where only some have them, are spelt out for the others."""
        recipes = {member: self.recipes[member] for member in members}
        if len({recipe.layout.shape for recipe in recipes.values()}) > 1:
            raise _unjoinable(name, "they differ in shape")
        for part in ("zero_points", "positions"):
            if any(part in recipe.parts for recipe in recipes.values()):
                recipes = {member: with_part(recipe, part) for member, recipe in recipes.items()}
        return recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)


def _stack_name(path: str, projection: str, kind: str) -> str:
    return f"{path}{projection}_proj" + "_bias" * (kind == "bias")


def input_scale_of(weight: str) -> str:
    """The name of the floats that multiply a layer's inputs, if it has any."""
    return weight.removesuffix("weight") + INPUT_SCALE


def _unjoinable(name: str, reason: str) -> FormatError:
    return unserved(f"experts that cannot form one weight, as those of {name!r}: {reason}")
