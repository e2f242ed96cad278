"""The steps of transformers' loading that quantize a weight, or gather its stored keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter

from fewbits._containers import bitsandbytes, native
from fewbits._errors import FormatError
from fewbits._formats import cuts
from fewbits._formats.format import ROW
from fewbits.hf._weights import Slot
from fewbits.torch import _cutting


def ending_of(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _only(value: Tensor | list[Tensor]) -> Tensor:
    return value[0] if isinstance(value, list) else value


class _Step(ConversionOps):
    """A step of transformers' loading. Faults are kept, as it would bury their messages."""

    def __init__(self, quantizer: Any) -> None:
        self.hf_quantizer = quantizer  # by this name, transformers knows not to cast the inputs

    def __deepcopy__(self, memo: object) -> _Step:
        return self

    def fill(self, model: Any, name: str, entries: Mapping[str, Tensor]) -> Tensor:
        slot = self.hf_quantizer.slots[name]
        try:
            placed: Tensor = self.hf_quantizer.placed(model, slot, *self._read(slot, entries))
        except (FormatError, TypeError, ValueError) as error:
            self.hf_quantizer.faults.append(f"{name!r}: {error}")
            return torch.zeros(slot.shape[-1:])
        return placed

    def _read(self, slot: Slot, entries: Mapping[str, Tensor]) -> tuple[Tensor, cuts.Picks]:
        """The weight, and those of this rank's picks that have yet to be taken from it."""
        quantizer, placement = self.hf_quantizer, self.hf_quantizer.placement
        if "weight" not in entries:
            raise FormatError("its codes are missing")
        is_sharded = placement is not None and slot.name in placement.sharded
        device = placement.device_of(slot.name) if is_sharded else entries["weight"].device
        picks = left = placement.picks.get(slot.name, {}) if is_sharded else {}
        if quantizer.reader is not None:
            q, left = quantizer.reader.read(slot, picks, device)
            entries = q.to_dict("weight")
        elif len(entries) == 1:
            floats = _checked_floats(slot, entries["weight"])
            if quantizer.pre_quantized:  # what a checkpoint holds as floats stays so
                slot.filled = True
                return floats.to(slot.dtype), picks
            floats = slot.orient(floats)
            if picks and _is_the_same_in_pieces(quantizer, slot, picks):
                floats, left = _cutting.take(floats, picks), {}
            entries = quantizer.encode(slot.name, floats.to(device), None).to_dict("weight")
        taken = {axis: each for axis, each in picks.items() if axis not in left}
        return slot.fill(entries, quantizer.threshold, is_sharded, taken), left


def _is_the_same_in_pieces(quantizer: Any, slot: Slot, picks: cuts.Picks) -> bool:
    """Whether quantizing a rank's floats gives its share of what quantizing them all would."""
    spec = quantizer.layout_for(slot.name, slot.shape).spec
    if spec.nested or (len(slot.shape) - 1 in picks and spec.blocksize == ROW):
        return False
    return bool(spec == quantizer.layout_for(slot.name, cuts.shape_after(slot.shape, picks)).spec)


def _checked_floats(slot: Slot, floats: Tensor) -> Tensor:
    if not floats.is_floating_point():
        raise FormatError("its scales are missing")
    if floats.ndim != len(slot.shape) or slot.orient(floats).shape != slot.shape:
        raise FormatError(f"it has shape {tuple(floats.shape)} but the model needs {slot.shape}")
    return floats


class Quantize(_Step):
    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        return {
            name: self.fill(context["model"], name, {"weight": _only(value)})
            if name in self.hf_quantizer.slots
            else value
            for name, value in input_dict.items()
        }


class Gather(_Step):
    """For the weights whose names have one ending, such as "q_proj.weight"."""

    def __init__(self, quantizer: Any, ending: str) -> None:
        super().__init__(quantizer)
        self.ending = ending
        config = quantizer.quantization_config
        format = "nf4" if config._is_mixed else config.format  # whose keys cover all but LLM.int8
        pairs = zip(
            bitsandbytes.keys_of(ending, format),
            bitsandbytes.keys_of("weight", format),
            strict=True,
        )
        self.entry_of = {f"{key}$": entry for key, entry in pairs}
        self.entry_of |= {f"{ending}{end}$": f"weight{end}" for end in native.SUFFIXES}

    def converter(self) -> WeightConverter:
        return WeightConverter(list(self.entry_of), self.ending, [self])

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        name = context["full_layer_name"]
        entries = {self.entry_of[pattern]: _only(value) for pattern, value in input_dict.items()}
        if name in self.hf_quantizer.slots:
            return {name: self.fill(context["model"], name, entries)}
        if len(entries) > 1:
            self.hf_quantizer.faults.append(f"{name!r} is quantized, but the config says it is not")
        expected = context["model"].get_parameter_or_buffer(name)
        return {name: entries.get("weight", expected).to(expected.dtype)}
