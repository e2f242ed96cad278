"""Which weights of a model are quantized, and how each is put in its module."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from fewbits import _selection
from fewbits._convert.matching import origins
from fewbits._dtypes import FLOAT_NAMES
from fewbits._errors import FormatError
from fewbits.hf._config import FewbitsConfig
from fewbits.torch import _checkpoint, _mixing, _parametrize, _surgery, _weights
from fewbits.torch._parts import WeightParts


class Slot:
    """The place of one weight that is to be quantized."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model, self.name = model, name
        self.path, _, self.attribute = name.rpartition(".")
        self.module: Any = model.get_submodule(self.path)
        self.shape = tuple(self.orient(getattr(self.module, self.attribute)).shape)
        self.filled = False

    @property
    def is_transposed(self) -> bool:
        return False

    def orient(self, values: Tensor) -> Tensor:
        """A checkpoint's floats as they are to be quantized."""
        return values.mT if self.is_transposed else values

    def prepare(self, config: FewbitsConfig) -> None:
        """Before the codes come."""

    def fill(self, entries: Mapping[str, Tensor]) -> nn.Parameter:
        """Takes the checkpoint keys of a weight named "weight". Returns the module's parameter."""
        raise NotImplementedError

    def read(self, entries: Mapping[str, Tensor]) -> WeightParts:
        weight = _checkpoint.read(entries, "weight", None)[0]
        if weight is None:
            raise FormatError("its scales are missing")
        _checkpoint.require_shape(weight, self.shape)
        return weight

    def finish(self) -> None:
        """After loading."""


class LinearSlot(Slot):
    def __init__(self, model: nn.Module, name: str) -> None:
        self.source_class = type(model.get_submodule(name.rpartition(".")[0]))
        super().__init__(model, name)

    @property
    def is_transposed(self) -> bool:
        return not issubclass(self.source_class, nn.Linear)

    def prepare(self, config: FewbitsConfig) -> None:
        recipe = _selection.Recipe(config.format, config.nested, threshold=config.threshold)
        new = _surgery.empty_linear(self.module, recipe)
        # Some versions of transformers cast a checkpoint's floats to the dtype that they find.
        if config._storage in FLOAT_NAMES:
            new.weight.data = new.weight.data.to(getattr(torch, config._storage))
        self.module = _surgery.take_over(new, self.module)
        self.model.set_submodule(self.path, new)

    def fill(self, entries: Mapping[str, Tensor]) -> nn.Parameter:
        _weights.hold(self.module, self.read(entries))
        self.module._is_hf_initialized = self.filled = True
        weight: nn.Parameter = self.module.weight
        return weight


class ExpertsSlot(Slot):
    weight: WeightParts

    def prepare(self, config: FewbitsConfig) -> None:
        self.dtype = getattr(self.module, self.attribute).dtype

    def fill(self, entries: Mapping[str, Tensor]) -> nn.Parameter:
        weight = self.weight = self.read(entries)
        codes = nn.Parameter(weight.parts[0].reshape(-1).view(torch.uint8), requires_grad=False)
        setattr(self.module, self.attribute, codes)
        self.module._is_hf_initialized = self.filled = True
        return codes

    def finish(self) -> None:
        # Not sooner, as transformers could not then assign the codes.
        _parametrize.hold(self.module, self.attribute, self.weight)
        self.module.parametrizations[self.attribute][0].dtype = self.dtype
        del self.weight


Candidates = Mapping[str, type[Slot]]


def candidates_in(model: nn.Module) -> Candidates:
    found: dict[str, type[Slot]] = {}
    for path, module in model.named_modules():
        if _selection.is_linear(module):
            found[f"{path}.weight"] = LinearSlot
        else:
            found |= {f"{path}.{name}": ExpertsSlot for name in _mixing.stacks_in(path, module)}
    return found


def to_quantize(model: Any, config: FewbitsConfig, candidates: Candidates) -> dict[str, Slot]:
    """Of a model that loads from floats."""
    layers = candidates_in(model)
    ends = _selection.vocabulary_weights(model) if config.embeddings else {}
    if (pattern := _selection.unmatched(config.skip, [*layers, *ends])) is not None:
        raise ValueError(f"FewbitsConfig: skip has {pattern!r}, which matches no layer")
    names = _selection.choose_weights(
        model, layers, config.skip, config._recipe, by_default=True, body_only=True
    )
    if not config.experts:
        names = [n for n in names if layers[n] is LinearSlot and not _selection.is_expert(n)]
    is_llm_int8 = config.format == "int8" and not config._is_packed
    if is_llm_int8 and any(layers[name] is ExpertsSlot for name in names):
        warnings.warn("fewbits: in int8 the experts stay floats; nf4 covers them", stacklevel=1)
        names = [name for name in names if layers[name] is LinearSlot]
    for name, twins in ends.items():
        if not any(_selection.matches(twin, pattern) for twin in twins for pattern in config.skip):
            names.append(name)
    if (pattern := _selection.unmatched(config.layers, names)) is not None:
        raise ValueError(f"FewbitsConfig: layers has {pattern!r}, which matches no quantized layer")
    slots = {name: candidates[name](model, name) for name in names}
    if not slots:
        raise ValueError(f"FewbitsConfig: {type(model).__name__} has no layer left to quantize")
    usual = (
        slot for name, slot in slots.items() if config._recipe_for([name]).format == config.format
    )
    config._recipe.announce_blocks(slot.shape[-1] for slot in usual)
    for name in layers.keys() - slots.keys():
        module = model.get_submodule(name.rpartition(".")[0])
        if _selection.is_linear(module) and module is not model.get_output_embeddings():
            _surgery.accept_codes(module)
    return slots


def stored(model: Any, config: FewbitsConfig, candidates: Candidates) -> dict[str, Slot]:
    """Of a model that loads from a quantized checkpoint."""
    if config._weights is not None:
        # The command lists them as the checkpoint names them.
        renamed = [_inner(model, name) for name in origins(model, config._weights)]
        names = named_in(model, [*config._weights, *renamed * config._is_mixed], candidates)
    else:  # the layers that transformers would give to bitsandbytes
        exempt = HfQuantizer.get_modules_to_not_convert(
            model, config._exemptions, model._keep_in_fp32_modules
        )
        names = [
            name
            for name, kind in candidates.items()
            if kind is LinearSlot and should_convert_module(name.removesuffix(".weight"), exempt)
        ]
    return {name: candidates[name](model, name) for name in names}


def record(model: Any, names: Collection[str], candidates: Candidates) -> list[str]:
    """The list that `stored` reads. Call it before any slot is prepared."""
    kinds = collections.defaultdict(list)
    for name in candidates:
        kinds[_general(_inner(model, name))].append(name)
    listed = []
    for kind, members in kinds.items():
        chosen = [_inner(model, name) for name in members if name in names]
        listed += [kind] if len(chosen) == len(members) else chosen
    return listed


def named_in(model: Any, recorded: Collection[str], names: Collection[str]) -> list[str]:
    listed = set(recorded)
    return [n for n in names if listed & {_inner(model, n), _general(_inner(model, n))}]


def _inner(model: Any, name: str) -> str:
    """The same under every head."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def _general(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
