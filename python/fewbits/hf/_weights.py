"""Which weights of a model are quantized, and how each is put in its module."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from fewbits import _selection
from fewbits._convert.matching import origins
from fewbits._errors import FormatError
from fewbits._formats import cuts
from fewbits.hf._config import FewbitsConfig
from fewbits.torch import _checkpoint, _holding, _migrations, _mixing, _surgery
from fewbits.torch._subclass import as_parameter, wrap


class Slot:
    """The place of one weight that is to be quantized."""

    def __init__(self, model: nn.Module, name: str, outputs_first: bool = True) -> None:
        """Unless `outputs_first`, a stack of experts is stored as its module has it."""
        self.name = name
        path, _, self.attribute = name.rpartition(".")
        self.module: Any = model.get_submodule(path)
        self.is_transposed = _surgery.is_conv1d(self.module)
        if _mixing.is_standard(self.module):
            self.is_transposed = outputs_first and bool(self.module.is_transposed)
        floats = getattr(self.module, self.attribute)
        self.shape, self.dtype = tuple(self.orient(floats).shape), floats.dtype
        self.filled = False

    def transpose(self) -> None:
        """For experts with code of their own, which has their inputs first."""
        self.is_transposed, self.shape = True, (self.shape[0], self.shape[2], self.shape[1])

    def orient(self, values: Tensor) -> Tensor:
        """A checkpoint's floats as they are to be quantized."""
        return values.mT if self.is_transposed else values

    def fill(
        self,
        entries: Mapping[str, Tensor],
        threshold: float,
        is_sharded: bool = False,
        picks: cuts.Picks | None = None,
    ) -> Tensor:
        """Takes the checkpoint keys of a weight named "weight". Returns the module's parameter.

        `picks` are those that a rank has taken of it already.
        """
        stored = _checkpoint.read(entries, "weight")[0]
        if stored is None:
            raise FormatError("its scales are missing")
        _checkpoint.require_shape(stored, cuts.shape_after(self.shape, picks or {}))
        weight = wrap(stored, self.dtype, self.is_transposed)
        if is_sharded and _surgery.is_conv1d(self.module):  # its axes must stay as they were cut
            _holding.extend(self.module)
            self.module._parameters[self.attribute] = as_parameter(weight)
        else:
            _surgery.install(self.module, self.attribute, weight, threshold)
        self.filled = True
        if not self.module._buffers:  # which may be yet to be set
            self.module._is_hf_initialized = True
        parameter: Tensor = getattr(self.module, self.attribute)
        return parameter


def layers_in(model: nn.Module) -> list[str]:
    """The weights of linear layers, and stacks of experts."""
    found = []
    for path, module in model.named_modules():
        names = ["weight"] if _selection.is_linear(module) else _mixing.stacks_in(path, module)
        found += [f"{path}.{name}" for name in names]
    return found


def matrices_in(model: nn.Module) -> list[str]:
    """Every parameter that a checkpoint may hold quantized."""
    parameters = model.named_parameters(remove_duplicate=False)
    return [name for name, parameter in parameters if parameter.ndim in (2, 3)]


def _is_linear(model: nn.Module, name: str) -> bool:
    return _selection.is_linear(model.get_submodule(name.rpartition(".")[0]))


def to_quantize(model: Any, config: FewbitsConfig) -> dict[str, Slot]:
    """Of a model that loads from floats."""
    layers = layers_in(model)
    ends = _selection.vocabulary_weights(model) if config.embeddings else {}
    if (pattern := _selection.unmatched(config.skip, [*layers, *ends])) is not None:
        raise ValueError(f"FewbitsConfig: skip has {pattern!r}, which matches no layer")
    names = _selection.choose_weights(
        model,
        layers,
        config.skip,
        config._recipe,
        experts=config.experts,
        asked_for=[*config.layers],
    )
    is_llm_int8 = config.format == "int8" and not config._is_packed
    if is_llm_int8 and not all(_is_linear(model, name) for name in names):
        warnings.warn("fewbits: in int8 the experts stay floats; nf4 covers them", stacklevel=1)
        names = [name for name in names if _is_linear(model, name)]
    for name, twins in ends.items():
        if not any(_selection.matches(twin, pattern) for twin in twins for pattern in config.skip):
            names.append(name)
    if (pattern := _selection.unmatched(config.layers, names)) is not None:
        raise ValueError(f"FewbitsConfig: layers has {pattern!r}, which matches no quantized layer")
    slots = {name: Slot(model, name, config._is_packed) for name in names}
    if not slots:
        raise ValueError(f"FewbitsConfig: {type(model).__name__} has no layer left to quantize")
    usual = (
        slot for name, slot in slots.items() if config._recipe_for([name]).format == config.format
    )
    config._recipe.announce_blocks(slot.shape[-1] for slot in usual)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for name in set(layers) - slots.keys():
        module = model.get_submodule(name.rpartition(".")[0])
        if _selection.is_linear(module) and module is not head:
            _migrations.accept_codes(module)
    return slots


def stored(model: Any, config: FewbitsConfig, candidates: Collection[str]) -> dict[str, Slot]:
    """Of a model that loads from a quantized checkpoint."""
    if config._weights is not None:
        # The command lists them as the checkpoint names them.
        renamed = [inner(model, name) for name in origins(model, config._weights)]
        names = named_in(model, [*config._weights, *renamed * config._is_mixed], candidates)
    else:  # the layers that transformers would give to bitsandbytes
        exempt = HfQuantizer.get_modules_to_not_convert(
            model, config._exemptions, model._keep_in_fp32_modules
        )
        names = [
            name
            for name in candidates
            if _is_linear(model, name)
            and should_convert_module(name.removesuffix(".weight"), exempt)
        ]
    return {name: Slot(model, name, config._is_packed) for name in names}


def record(model: Any, names: Collection[str], candidates: Collection[str]) -> list[str]:
    """The list that `stored` reads. Call it before any slot is filled."""
    kinds = collections.defaultdict(list)
    for name in candidates:
        kinds[_general(inner(model, name))].append(name)
    listed = []
    for kind, members in kinds.items():
        chosen = [inner(model, name) for name in members if name in names]
        listed += [kind] if len(chosen) == len(members) else chosen
    return listed


def named_in(model: Any, recorded: Collection[str], names: Collection[str]) -> list[str]:
    listed = set(recorded)
    return [n for n in names if listed & {inner(model, n), _general(inner(model, n))}]


def inner(model: Any, name: str) -> str:
    """The same under every head."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def _general(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
