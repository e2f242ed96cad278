"""What linear and embedding layers share: moving, saving and loading a quantized `weight`.

The scales live on the parameter. FSDP swaps that for a plain one, so the layer remembers them too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from fewbits._errors import FormatError
from fewbits.torch import _packed
from fewbits.torch._packed import Packed
from fewbits.torch._parameters import (
    Conversion,
    Int8Params,
    Params4bit,
    QuantizingParameter,
    keep_bits,
)
from fewbits.torch._state import QuantState, is_saved_key, stationary

Scales = TypeVar("Scales", QuantState, Tensor)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


class Holder(nn.Module, Generic[Scales]):
    weight: Any
    _remembered: Scales | None

    def _shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _scales(self) -> Scales | None:
        raise NotImplementedError

    def _remember(self, scales: Scales | None) -> None:
        self.__dict__["_remembered"] = scales

    def _parameter(self, data: Tensor, scales: Scales | None) -> QuantizingParameter:
        """A parameter with this layer's options. Without scales, `data` is floats."""
        raise NotImplementedError

    def _pack(self, codes: Tensor, scales: Scales) -> Packed:
        raise NotImplementedError

    def _move_scales(self, scales: Scales, convert: Conversion) -> Scales:
        raise NotImplementedError

    def _owns_key(self, key: str) -> bool:
        """Whether a key of the layer's state_dict belongs to the scales."""
        raise NotImplementedError

    def _write_scales(self, scales: Scales) -> dict[str, Tensor]:
        raise NotImplementedError

    def _read_scales(self, codes: Tensor, entries: Mapping[str, Tensor]) -> Scales:
        raise NotImplementedError

    def _is_dense(self, data: Tensor) -> bool:
        return data.is_floating_point() and data.shape == self._shape()

    def _packed_slowly(self) -> Packed:
        """The weight, when it is not yet quantized or not the layer's own kind of parameter."""
        weight, scales = self.weight, self._scales()
        if self._is_dense(weight):
            if weight.is_meta:
                raise ValueError(
                    f"{type(self).__name__}: the weight is on the meta device; load it"
                )
            self._install(self._parameter(weight.data, None).to(weight.device))
            weight, scales = self.weight, self._scales()
        if scales is None:
            raise FormatError(f"{type(self).__name__}: the weight has codes but no scales")
        if self._pack(weight, scales).scales.device != weight.device:  # FSDP moved only the codes
            scales = self._move_scales(scales, lambda part: part.to(weight.device))
            self._remember(scales)
        return self._pack(weight, scales)

    def _install(self, new: QuantizingParameter) -> None:
        """Keeps the parameter's identity if it can, for the sake of ties and optimizers."""
        old = self.weight
        if type(old) is type(new) and old.is_meta == new.is_meta:
            with torch.inference_mode(False):
                old.requires_grad = False
                old.data = new.data
                old.requires_grad = new.requires_grad
            old.__dict__.update(new.__dict__)
        else:
            self._parameters["weight"] = new
        self._remember(self._scales())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and self.__dict__.get("_parameters", {}).get(name) is not None:
            self._remember(self._scales())
            super().__setattr__(name, value)
            self._remember(self._scales())
        else:
            super().__setattr__(name, value)

    @contextlib.contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        """Lets nn.Module deal with everything else."""
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = weight

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        apply_to_rest: Any = super()._apply
        weight, scales = self._parameters.get("weight"), self._scales()
        if not isinstance(weight, QuantizingParameter):
            if scales is None:
                return apply_to_rest(fn, recurse)
            self._remember(self._move_scales(scales, fn))
            codes = self.weight
            return apply_to_rest(lambda t: keep_bits(fn, t) if t is codes else fn(t), recurse)
        with torch.no_grad():
            grad = weight.grad
            # Floats go as the parameter itself, which quantizes if fn names a device.
            moved = keep_bits(fn, weight.data) if weight._holds_codes() else fn(weight)
            if moved is not weight:
                new = weight._with_data(moved)
                new._move_scales(fn)
                weight.grad = None
                self._install(new)
                self.weight.grad = None if grad is None else fn(grad)
        self._remember(self._scales())
        with self._weight_hidden():
            return apply_to_rest(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        save_rest: Any = super()._save_to_state_dict
        save_rest(destination, prefix, keep_vars)
        scales = self._scales()
        if scales is not None:
            for key, value in self._write_scales(scales).items():
                destination[prefix + key] = value.detach()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        load_rest: Any = super()._load_from_state_dict
        others: list[str] = []
        with self._weight_hidden():
            load_rest(state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs)
        name = prefix + "weight"
        mine = [k for k in state_dict if k.startswith(prefix) and self._owns_key(k[len(prefix) :])]
        unexpected_keys.extend(key for key in others if key != name and key not in mine)
        if name not in state_dict:
            missing_keys.append(name)
            return
        entries = {key[len(prefix) :]: state_dict[key] for key in mine}
        assign = local_metadata.get("assign_to_params_buffers", False) or self.weight.is_meta
        try:
            with torch.no_grad():
                self._load_weight(state_dict[name], entries, assign)
        except (FormatError, TypeError, ValueError) as error:
            error_msgs.append(f"{name}: {error}")

    def _load_weight(self, data: Tensor, entries: Mapping[str, Tensor], assign: bool) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"it must be a tensor, not {type(data).__name__}")
        weight = self.weight
        scales = self._read_scales(data, entries) if entries else None
        if scales is None and not self._is_dense(data):
            raise FormatError(
                f"it is {data.dtype} of shape {tuple(data.shape)} and has no scales beside it; "
                f"the layer needs codes with their scales, or floats of shape {self._shape()}"
            )
        if is_sharded(weight):
            same_kind = (scales is None) == (self._scales() is None)
            if not same_kind or (data.shape, data.dtype) != (weight.shape, weight.dtype):
                raise FormatError("it is not stored as the sharded layer is: load it, then shard")
            if weight.is_meta:
                self.weight = nn.Parameter(data, weight.requires_grad)
            else:
                weight.copy_(data)
            if scales is not None:
                self._remember(self._move_scales(scales, lambda t: t.to(data.device, copy=True)))
        elif scales is None and self._is_dense(weight) and not assign:
            weight.copy_(data)
        elif assign or scales is None or not self._overwrite(data, scales):
            device = data.device if assign else weight.device
            if scales is not None:
                scales = self._move_scales(scales, lambda t: t.to(device, copy=not assign))
            new = self._parameter(data.detach().to(device, copy=not assign), scales)
            self._install(new if self._scales() is None else new.to(device))

    def _overwrite(self, codes: Tensor, scales: Scales) -> bool:
        """In place if the layout is the same, so that a captured CUDA graph stays valid."""
        mine = self._scales()
        if mine is None or mine.dtype != scales.dtype:
            return False
        old, new = self._pack(self.weight, mine), self._pack(self._parameter(codes, scales), scales)
        if _packed.layout(old) != _packed.layout(new):
            return False
        for target, source in zip(old, new, strict=True):
            if isinstance(target, Tensor) and isinstance(source, Tensor):
                target.copy_(source)
        return True


class Holder4bit(Holder[QuantState]):
    quant_storage: torch.dtype
    _options: dict[str, Any]

    def _start(self, quant_type: str, nested: bool, quant_storage: torch.dtype) -> None:
        self._options = {"quant_type": quant_type, "compress_statistics": nested}
        self.quant_storage = quant_storage
        self._remember(None)
        self.weight = self._parameter(self.weight.data, None)

    @property
    def quant_state(self) -> QuantState | None:
        return self._scales()

    @quant_state.setter
    def quant_state(self, state: QuantState | None) -> None:
        self._remember(state)

    def _packed(self) -> Packed:
        weight = self._parameters.get("weight")  # self.weight takes a microsecond
        if isinstance(weight, Params4bit) and weight.quant_state is not None:
            return weight.quant_state._pack(weight)
        return self._packed_slowly()

    def _scales(self) -> QuantState | None:
        weight = self.weight
        if isinstance(weight, Params4bit) and weight.quant_state is not None:
            return weight.quant_state
        if self._is_dense(weight):
            return None
        # A whole model pickled by bitsandbytes has the state under the property's name.
        found: QuantState | None = self.__dict__.get("_remembered")
        return found or self.__dict__.get("quant_state")

    def _remember(self, scales: QuantState | None) -> None:
        super()._remember(scales)
        if isinstance(self.weight, Params4bit) and scales is not None:
            self.quant_storage = self.weight.dtype

    def _parameter(self, data: Tensor, scales: QuantState | None) -> Params4bit:
        old = self.weight
        options: dict[str, Any] = self._options | {"quant_storage": self.quant_storage}
        if isinstance(old, Params4bit):
            options = {name: getattr(old, name) for name in (*options, "blocksize")}
        return Params4bit(data, quant_state=scales, bnb_quantized=scales is not None, **options)

    def _pack(self, codes: Tensor, scales: QuantState) -> Packed:
        if codes.dtype != self.quant_storage and not isinstance(codes, Params4bit):
            raise TypeError(
                f"{type(self).__name__}: the codes were cast from {self.quant_storage} to "
                f"{codes.dtype}, which destroys them; under FSDP's mixed precision, "
                "quant_storage must be the same as param_dtype"
            )
        return scales._pack(codes)

    def _move_scales(self, scales: QuantState, convert: Conversion) -> QuantState:
        return scales._map(lambda part: keep_bits(convert, part))

    def _owns_key(self, key: str) -> bool:
        return key.startswith("weight.") and is_saved_key(key.removeprefix("weight."))

    def _write_scales(self, scales: QuantState) -> dict[str, Tensor]:
        entries = scales.as_dict(packed=True)
        if is_sharded(self.weight):
            # torch.distributed.checkpoint follows each key as a chain of attributes.
            vars(self.weight).update(entries, quant_state=scales)
        return {f"weight.{key}": value for key, value in entries.items()}

    def _read_scales(self, codes: Tensor, entries: Mapping[str, Tensor]) -> QuantState:
        state = QuantState.from_dict(entries, None)
        if state.shape != self._shape():
            raise FormatError(f"it has shape {state.shape} but the layer needs {self._shape()}")
        state._check(codes)
        return state


class Holder8bit(Holder[Tensor]):
    weight_format = 0  # row-major; bitsandbytes once had tiled layouts too
    _keeps_floats = False

    def _start(self, has_fp16_weights: bool) -> None:
        self._keeps_floats = has_fp16_weights
        self._remember(None)
        self.weight = self._parameter(self.weight.data, None)

    @property
    def SCB(self) -> Tensor | None:
        return self._scales()

    def _packed(self) -> Packed:
        weight = self._parameters.get("weight")
        if isinstance(weight, Int8Params) and weight.SCB is not None:
            return _packed.int8(weight, weight.SCB)
        return self._packed_slowly()

    def _scales(self) -> Tensor | None:
        weight = self.weight
        if isinstance(weight, Int8Params):
            return weight.SCB
        return None if weight.is_floating_point() else self.__dict__.get("_remembered")

    def _parameter(self, data: Tensor, scales: Tensor | None) -> Int8Params:
        floats = self._keeps_floats and scales is None
        return Int8Params(data, floats, floats, SCB=scales)

    def _pack(self, codes: Tensor, scales: Tensor) -> Packed:
        return _packed.int8(codes, scales)

    def _move_scales(self, scales: Tensor, convert: Conversion) -> Tensor:
        return stationary(keep_bits(convert, scales))

    def _owns_key(self, key: str) -> bool:
        return key in ("SCB", "weight_format")

    def _write_scales(self, scales: Tensor) -> dict[str, Tensor]:
        return {"SCB": scales, "weight_format": torch.zeros((), dtype=torch.uint8, device="cpu")}

    def _read_scales(self, codes: Tensor, entries: Mapping[str, Tensor]) -> Tensor:
        layout, scales = entries.get("weight_format", 0), entries.get("SCB")
        if layout != "row" if isinstance(layout, str) else layout != 0:
            raise FormatError(f"its weight_format is {layout}, but only row-major (0) is supported")
        if codes.dtype != torch.int8 or codes.shape != self._shape():
            raise FormatError(
                f"it is {codes.dtype} of shape {tuple(codes.shape)}, but the layer needs int8 of "
                f"shape {self._shape()}"
            )
        if scales is None:
            raise FormatError("its scales, SCB, are missing")
        if not scales.is_floating_point() or scales.shape != codes.shape[:1]:
            raise FormatError(
                f"its scales, SCB, are {scales.dtype} of shape {tuple(scales.shape)}, but must be "
                f"floats of shape ({len(codes)},)"
            )
        return scales.float()
