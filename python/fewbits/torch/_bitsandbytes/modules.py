"""How bitsandbytes' layers hold a weight: floats at first, then codes, in their own parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fewbits._errors import FormatError
from fewbits._formats.layout import Layout
from fewbits.torch._bitsandbytes.parameters import (
    QUANTIZING,
    Int8Params,
    Params4bit,
    QuantizingParameter,
)
from fewbits.torch._bitsandbytes.state import QuantState, int8_parts
from fewbits.torch._checkpoint import is_sharded
from fewbits.torch._module import QuantizedModule
from fewbits.torch._parts import Conversion, WeightParts, keep_bits, stationary


class Facade(QuantizedModule):
    def _start(self, weight: WeightParts | None = None) -> None:
        super()._start(None)
        self.weight = self._parameter(self.weight.data, None)

    def _parameter(self, codes: Tensor, scales: Any) -> QuantizingParameter:
        """A parameter with this layer's options. Without scales, it holds floats."""
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._remember(self._scales())

    def _is_dense(self, data: Tensor) -> bool:
        return data.is_floating_point() and data.shape == self._shape()

    def _recover(self) -> WeightParts:
        """The weight, also when it is not yet quantized."""
        if self._scales() is None:
            with self._guard, QUANTIZING:  # another thread may be at it
                weight = self.weight
                if self._is_dense(weight):
                    if weight.is_meta:
                        name = type(self).__name__
                        raise ValueError(f"{name}: the weight is on the meta device; load it")
                    self._install(self._parameter(weight.data, None).to(weight.device))
        return super()._recover()

    def _convert(self, fn: Conversion, recurse: bool) -> None:
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizingParameter):
            super()._convert(fn, recurse)
            return
        self._remember(self._scales())
        with torch.no_grad():
            grad = weight.grad
            # Floats go as the parameter itself, which quantizes if fn names a device.
            moved = keep_bits(fn, weight.data) if weight._holds_codes() else fn(weight)
            if moved is not weight:
                new = weight._with_data(moved.detach())
                new._move_scales(fn)
                state = vars(weight).get("quant_state")
                if state is not None:  # whoever holds it can still edit it
                    vars(state).update(vars(vars(new)["quant_state"]))
                    vars(new)["quant_state"] = state
                weight.grad = None
                self._install(new)
                self.weight.grad = None if grad is None else fn(grad)
        self._remember(self._scales())
        # nn.Module deals with the rest, while other threads can still see the weight.
        rest: Any = nn.Module()
        rest._modules, rest._buffers = self._modules, self._buffers
        rest._parameters = {k: v for k, v in self._parameters.items() if k != "weight"}
        self._parameters.update(rest._apply(fn, recurse)._parameters)

    def _load_floats(self, values: Tensor, assign: bool) -> None:
        weight = self.weight
        if not self._is_dense(values):
            raise FormatError(
                f"it is {values.dtype} of shape {tuple(values.shape)} and has no scales beside it; "
                f"the layer needs codes with their scales, or floats of shape {self._shape()}"
            )
        if is_sharded(weight):
            self._load_shard(values, has_scales=False)
        elif self._is_dense(weight) and not assign:
            weight.copy_(values)
        else:
            device = values.device if assign else weight.device
            new = self._parameter(values.detach().to(device, copy=not assign), None)
            self._install(new if self._scales() is None else new.to(device))


class Facade4bit(Facade):
    quant_storage: torch.dtype
    _options: dict[str, Any]

    def _configure(self, quant_type: str, nested: bool, quant_storage: torch.dtype) -> None:
        self._options = {"quant_type": quant_type, "compress_statistics": nested}
        self.quant_storage = quant_storage
        self._start()

    @property
    def quant_state(self) -> QuantState | None:
        return self._scales()

    @quant_state.setter
    def quant_state(self, state: QuantState | None) -> None:
        self.__dict__["_remembered"] = state

    def _scales(self) -> QuantState | None:
        weight = self.weight
        if isinstance(weight, Params4bit) and weight.quant_state is not None:
            return weight.quant_state
        if self._is_dense(weight):
            return None
        # A whole model pickled by bitsandbytes has the state under the property's name.
        found: QuantState | None = self._remembered or self.__dict__.get("quant_state")
        return found

    def _scales_from(self, weight: WeightParts) -> QuantState:
        return QuantState._from_parts(weight)

    def _remember(self, scales: QuantState | None) -> None:
        self.__dict__["_remembered"] = scales
        weight = self.weight
        if isinstance(weight, Params4bit):
            if weight.module is None:
                weight.module = self
            if scales is not None:
                self.quant_storage = weight.dtype
                if weight.quant_state is None:
                    weight._adopt(scales)
        elif "quant_state" in vars(weight):  # for torch.distributed.checkpoint
            weight.quant_state = scales

    def _parts(self) -> WeightParts:
        codes = self._parameters.get("weight")
        if isinstance(codes, Params4bit):
            state = codes.quant_state
            if state is not None:
                return state._pack(codes)
            if not torch.compiler.is_compiling():
                with self._guard:
                    self._remember(self._scales())
        return self._recover()

    def _parameter(self, codes: Tensor, scales: QuantState | None) -> Params4bit:
        old = self.weight
        options: dict[str, Any] = {"quant_storage": self.quant_storage}
        if isinstance(old, Params4bit):
            names = ("quant_type", "compress_statistics", "quant_storage", "blocksize")
            options = {name: getattr(old, name) for name in names}
        else:
            options |= self._options
        return Params4bit(codes, quant_state=scales, bnb_quantized=scales is not None, **options)

    def _pack(self, codes: Tensor, scales: QuantState) -> WeightParts:
        if codes.dtype != self.quant_storage and not isinstance(codes, Params4bit):
            raise TypeError(
                f"{type(self).__name__}: the codes were cast from {self.quant_storage} to "
                f"{codes.dtype}, which destroys them; under FSDP's mixed precision, "
                "quant_storage must be the same as param_dtype"
            )
        return scales._pack(codes)


class Facade8bit(Facade):
    weight_format = 0  # row-major; bitsandbytes once had tiled layouts too

    @property
    def SCB(self) -> Tensor | None:
        return self._scales()

    def _scales(self) -> Tensor | None:
        weight = self.weight
        if weight.is_floating_point():
            return None
        scales = weight.SCB if isinstance(weight, Int8Params) else None
        return self._remembered if scales is None else scales

    def _scales_from(self, weight: WeightParts) -> Tensor:
        layout = Layout.from_text(weight.layout)
        if not layout.is_llm_int8:
            raise FormatError(
                f"it is {layout.format} in blocks, but the layer holds int8 with a scale for each "
                "row; QuantizedLinear and QuantizedEmbedding hold any format"
            )
        return stationary(weight.parts[1])

    def _remember(self, scales: Tensor | None) -> None:
        self.__dict__["_remembered"] = scales

    def _parts(self) -> WeightParts:
        codes = self._parameters.get("weight")
        if isinstance(codes, Int8Params):
            scales = codes.SCB
            if scales is not None:
                return int8_parts(codes, scales)
        return self._recover()

    def _parameter(self, codes: Tensor, scales: Tensor | None) -> Int8Params:
        floats = self._keeps_floats and scales is None
        return Int8Params(codes, floats, floats, SCB=scales)

    def _pack(self, codes: Tensor, scales: Tensor) -> WeightParts:
        return int8_parts(codes, scales)

    def _move_scales(self, scales: Tensor, convert: Conversion) -> Tensor:
        return stationary(keep_bits(convert, scales))
