"""Where bitsandbytes' layers of 4 and of 8 bits keep their scales."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fewbits._errors import FormatError
from fewbits._formats.layout import Layout
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._bitsandbytes.parameters import Int8Params, Params4bit
from fewbits.torch._bitsandbytes.state import QuantState, int8_parts
from fewbits.torch._parts import Conversion, WeightParts, keep_bits, stationary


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

    def _move_scales(self, scales: QuantState, convert: Conversion) -> QuantState:
        return scales._map(lambda part: keep_bits(convert, part))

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
