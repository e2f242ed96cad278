"""Matches the weights of a published checkpoint to a model's parameters, and reads each in turn."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits import _selection
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._containers.published import static_input_scale
from fewbits._containers.published.recipe import unserved
from fewbits._convert.matching import Matching
from fewbits._devices import CPU, resolve
from fewbits._errors import FormatError
from fewbits._files import shares
from fewbits._files.models import INPUT_SCALE, Model, input_scale_of
from fewbits._formats.cuts import Picks
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor
from fewbits.hf._weights import Slot, matrices_in


@dataclasses.dataclass(frozen=True)
class Lazy:
    """transformers reads a value of its state_dict by indexing it, when its turn comes."""

    read: Callable[[], Tensor]
    shape: tuple[int, ...]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]


class Reader:
    """`state_dict` is for transformers. It is empty until `slots` has seen the model."""

    def __init__(self, source: Model, name: str, key_mapping: dict[str, str] | None) -> None:
        self.source, self.name, self._key_mapping = source, name, key_mapping
        self.state_dict: dict[str, Any] = {}
        self._experts: dict[str, list[list[str]]] = {}  # the stored weights of each slot
        self.scaled: list[str] = []  # the slots whose inputs are scaled first
        self.transposed: list[str] = []  # the stacks that their modules do not declare to be so

    def __deepcopy__(self, memo: object) -> Reader:
        return self

    @property
    def bits(self) -> float:
        """Of a quantized weight in memory, on average."""
        layouts = [recipe.layout for recipe in self.source.recipes.values()]
        size = sum(layout.rows * layout.cols for layout in layouts)
        return round(8 * sum(layout.nbytes for layout in layouts) / size, 3)

    def input_scales(self) -> dict[str, float]:
        """Of the linear layers that have a static one. Joined weights take the largest."""
        checkpoint, recipes, found = self.source.checkpoint, self.source.recipes, {}
        for name, experts in self._experts.items():
            scales = [static_input_scale(checkpoint, each, recipes[each]) for each in experts[0]]
            if len(experts) == 1 and all(scales):
                found[name] = max(scales)
        return found

    def nbytes(self, name: str) -> int:
        """Of a slot's weight, once it is loaded."""
        return self.source.packed_bytes(name, [n for each in self._experts[name] for n in each])

    def require(self, slot: Slot, picks: Picks) -> None:
        shares.require(self.source, self._experts[slot.name], len(slot.shape), picks)

    def read(self, slot: Slot, picks: Picks, device: Any) -> tuple[QuantizedTensor, Picks]:
        """The weight, and those of the picks that have yet to be taken from it."""
        place, experts = resolve("from_pretrained: device_map", device), self._experts[slot.name]
        return shares.read(self.source, slot.name, experts, len(slot.shape), picks, place, ADAPTER)

    def slots(self, model: Any) -> dict[str, Slot]:
        source, known = self.source, set(matrices_in(model))
        scales = {name for name in source if name.endswith(INPUT_SCALE)}
        matching, slots, decoded = Matching(model, source, self._key_mapping), {}, []
        matching.require_complete()
        matching.keep_transposed_stacks_packed()
        for target, origin in matching.origins.items():
            names = origin.keys
            is_wanted = target in known and not _is_router(model, target)
            is_packed = bool(names) and all(map(source.is_packed, names))
            if is_wanted and is_packed and origin.only_joins(len(source.shape_of(names[0]))):
                slot = slots[target] = Slot(model, target)
                is_regrouped = source.has_inputs_first and source.is_regrouped(names[0])
                if is_regrouped and not slot.is_transposed:
                    slot.transpose()
                    self.transposed.append(target)
                self._experts[target] = self._grouped(slot, *origin)
                self.state_dict[target] = torch.empty(0, 0, 0, device="cpu")
            else:
                self.state_dict |= {name: self.floats(name) for name in names}
                members = (member for name in names for member in source.members[name])
                decoded += [target] * (is_wanted and any(map(source.recipes.get, members)))
        for target, experts in self._experts.items():
            if experts[0][1:] == [] and (scale := input_scale_of(experts[0][0])) in scales:
                self.state_dict[input_scale_of(target)] = self.floats(scale)
                self.scaled.append(target)
                scales.remove(scale)
        if scales:
            raise unserved(f"{min(scales)!r}, as the model has no such linear layer")
        if decoded:
            warnings.warn(
                f"fewbits: the codes of {decoded[0]!r} do not lie as the model needs them, or "
                f"cover only a part of it, so it is decoded to floats "
                f"({len(decoded)} such weights)",
                stacklevel=1,
            )
        return slots

    def floats(self, name: str) -> Lazy:
        def read() -> Tensor:
            value: Any = self.source.read(name, CPU, ADAPTER)
            is_packed = isinstance(value, QuantizedTensor)
            floats: Tensor = codec.dequantize(value, dtype="float32") if is_packed else value
            return floats

        return Lazy(read, self.source.shape_of(name))

    def _grouped(self, slot: Slot, converter: Any, by_pattern: Any) -> list[list[str]]:
        """Checks the shapes before any codes are read."""
        if converter is None:
            if len(by_pattern[None]) > 1:
                raise FormatError(f"{self.name}: {slot.name!r} is stored under two names")
            (name,) = by_pattern[None]
            experts = self.source.experts_of(name)
        else:
            lists = [by_pattern[pattern] for pattern in converter.source_patterns]
            if len({len(names) for names in lists}) > 1:
                raise FormatError(f"{self.name}: some of the weights of {slot.name!r} are missing")
            experts = [list(names) for names in zip(*lists, strict=True)]
        *stack, rows, cols = self.source.shape(experts[0][0])
        count = [len(experts)] * (len(experts) > 1 or (len(slot.shape) == 3 and not stack))
        if (found := (*count, *stack, rows * len(experts[0]), cols)) != slot.shape:
            raise FormatError(
                f"{self.name}: the config disagrees with the tensors: {slot.name!r} has shape "
                f"{found}, but the model needs {slot.shape}"
            )
        return experts


def _is_router(model: Any, name: str) -> bool:
    """They are tiny, and read as floats by their own modules."""
    path = name.rpartition(".")[0]
    return _selection.is_router(path) and not isinstance(model.get_submodule(path), torch.nn.Linear)
