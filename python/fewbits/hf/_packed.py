"""The places of weights that arrive packed, in whichever format each one has.

While transformers loads, an empty tensor stands in for each. transformers gives it its device and
ties it to others as it would the weight. The modules are replaced once it has finished.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewbits import _direct_reads, _selection
from fewbits.hf._weights import Slot
from fewbits.torch import (
    QuantizedEmbedding,
    QuantizedLinear,
    _checkpoint,
    _mixing,
    _parametrize,
    _surgery,
)
from fewbits.torch._module import QuantizedModule
from fewbits.torch._parts import WeightParts, to_tensor


class PackedSlot(Slot):
    """Outputs come before inputs here, whichever way round the module has its floats."""

    model: Any
    weight: WeightParts
    stand_in: nn.Parameter
    is_read_directly = False  # by the model's own code, which must then be given floats

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__(model, name)
        self.dtype = getattr(self.module, self.attribute).dtype

    @property
    def is_transposed(self) -> bool:
        if _mixing.is_standard(self.module):
            return bool(self.module.is_transposed)
        return _selection.is_linear(self.module) and not isinstance(self.module, nn.Linear)

    def fill(self, entries: Mapping[str, Tensor]) -> nn.Parameter:
        weight = self.read(entries)
        self.weight, self.filled = weight, True
        if _selection.is_linear(self.module):  # others may have buffers that are yet to be set
            self.module._is_hf_initialized = True
        # A tied head's bias is fitted to the number of rows.
        empty = torch.empty(self.shape[0], 0, dtype=self.dtype, device=weight.parts[0].device)
        self.stand_in = nn.Parameter(empty)
        return self.stand_in

    def finish(self) -> None:
        old, q = self.module, to_tensor(self.weight)
        new: Any
        is_replaced = self.attribute == "weight" and not self.is_read_directly
        if is_replaced and _selection.is_linear(old):
            new = QuantizedLinear(q, old.bias)
            new.source_cls = type(old)
        elif is_replaced and _is_lookup(old):
            new = QuantizedEmbedding(q)
            new.dtype, new.padding_idx = self.dtype, old.padding_idx
        else:
            codes = nn.Parameter(self.weight.parts[0], requires_grad=False)
            setattr(old, self.attribute, codes)
            _parametrize.hold(old, self.attribute, self.weight)
            decoder = old.parametrizations[self.attribute][0]
            decoder.dtype, decoder.is_transposed = self.dtype, self.is_transposed
            return
        self.module = _surgery.take_over(new, old)
        if hasattr(old, "embed_scale"):
            new.register_forward_hook(functools.partial(_scale, float(old.embed_scale)))
        self.model.set_submodule(self.path, new)

    def share_with(self, twin: PackedSlot, dropped: str) -> None:
        """After `finish`. Saving drops the codes of one of the two, so its other keys must go."""
        twin.weight = self.weight
        twin.finish()
        if all(isinstance(slot.module, QuantizedModule) for slot in (self, twin)):
            twin.module.weight = self.module.weight
        ignored = self.model._keys_to_ignore_on_save or ()
        self.model._keys_to_ignore_on_save = {*ignored, *_checkpoint.write(dropped, self.weight)}


def _is_lookup(module: nn.Module) -> bool:
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding")  # as Gemma's is
    return type(module) is nn.Embedding or (is_scaled and hasattr(module, "embed_scale"))


def _scale(factor: float, module: nn.Module, inputs: object, rows: Tensor) -> Tensor:
    return rows * torch.tensor(factor, dtype=rows.dtype)


def candidates_in(model: nn.Module) -> dict[str, type[Slot]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: PackedSlot for name, parameter in parameters if parameter.ndim in (2, 3)}


def mark_direct_reads(model: nn.Module, slots: Mapping[str, Slot]) -> None:
    ends = {
        model.get_submodule(name.rpartition(".")[0])
        for name in _selection.vocabulary_weights(model)
    }
    modules = _direct_reads.inspected(model) | (_direct_reads.suspected(model) & ends)
    patterns = _direct_reads.patterns_in(model)
    for name, slot in slots.items():
        if isinstance(slot, PackedSlot):
            is_listed = any(_selection.matches(name, pattern) for pattern in patterns)
            slot.is_read_directly = is_listed or slot.module in modules


def ties_to(model: nn.Module, slots: Mapping[str, Slot]) -> dict[str, PackedSlot]:
    """The other parameters that transformers has tied to a stand-in."""
    owners = {id(slot.stand_in): slot for slot in slots.values() if isinstance(slot, PackedSlot)}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: owners[id(p)] for name, p in parameters if id(p) in owners and name not in slots}
