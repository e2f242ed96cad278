"""How bitsandbytes' layers hold a weight: floats at first, then raw codes, as its users expect.

The codes are the frozen parameter `weight`, and the other parts its attributes. They are not
buffers, which frameworks cast, broadcast and re-initialise. FSDP and offloaders swap the parameter
for a plain one, so the layer remembers the scales too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fewbits._errors import FormatError
from fewbits.torch import _checkpoint, _holding
from fewbits.torch._bitsandbytes.parameters import QUANTIZING, QuantizingParameter
from fewbits.torch._checkpoint import is_sharded
from fewbits.torch._guard import Guard
from fewbits.torch._layers import QuantizedModule
from fewbits.torch._parts import Conversion, WeightParts, keep_bits


class Facade(QuantizedModule):
    _remembered: Any  # the scales
    _keeps_floats = False  # and trains them, as LLM.int8 can

    # How the scales are held, which differs between 4 and 8 bits.

    def _scales(self) -> Any:
        """None while the weight is floats."""
        raise NotImplementedError

    def _scales_from(self, weight: WeightParts) -> Any:
        raise NotImplementedError

    def _remember(self, scales: Any) -> None:
        raise NotImplementedError

    def _move_scales(self, scales: Any, convert: Conversion) -> Any:
        raise NotImplementedError

    def _pack(self, codes: Tensor, scales: Any) -> WeightParts:
        raise NotImplementedError

    def _parameter(self, codes: Tensor, scales: Any) -> QuantizingParameter:
        """A parameter with this layer's options. Without scales, it holds floats."""
        raise NotImplementedError

    def _parts(self) -> WeightParts:
        """The weight as it is now. One that is still floats is quantized."""
        raise NotImplementedError

    # Changing it.

    def _start(self) -> None:
        self.__dict__.update(_guard=Guard(), _remembered=None)
        self.weight = self._parameter(self.weight.data, None)

    def _hold(self, weight: WeightParts) -> None:
        """Takes over another weight of the layer's shape, without copying it."""
        _checkpoint.require_shape(weight, self._shape())
        with self._guard:
            self._install(self._parameter(weight.parts[0].detach(), self._scales_from(weight)))

    def _held(self) -> WeightParts | None:
        scales = self._scales()
        return None if scales is None else self._pack(self.weight, scales)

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
        codes, weight = self.weight, self._held()
        if weight is None:
            raise FormatError(f"{type(self).__name__}: the weight has codes but no scales")
        if weight.parts[1].device != codes.device and not codes.is_meta:  # only the codes moved
            with self._guard:
                self._remember(self._move_scales(self._scales(), lambda t: t.to(codes.device)))
                return self._pack(codes, self._scales())
        return weight

    def _install(self, new: nn.Parameter) -> None:
        """Keeps the parameter's identity if it can, for the sake of ties and optimizers."""
        old = self.weight
        if type(old) is type(new) and old.is_meta == new.is_meta and not old.is_inference():
            with torch.inference_mode(False):
                old.requires_grad = False
                old.data = new.data
                old.requires_grad = new.requires_grad
            old.__dict__.update(new.__dict__)
        else:
            self._parameters["weight"] = new
        self._remember(self._scales())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "_guard" in self.__dict__ and isinstance(value, Tensor):
            with self._guard:
                if self._parameters.get(name) is not None:
                    self._remember(self._scales())
                super().__setattr__(name, value)
                self._remember(self._scales())
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_remembered": None} | state)
        self._remember(self._scales())

    def _convert(self, fn: Conversion, recurse: bool) -> None:
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizingParameter):
            self._convert_plain(fn, recurse)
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
        _holding.convert_others(self, super(QuantizedModule, self)._apply, ["weight"], fn, recurse)

    def _convert_plain(self, fn: Conversion, recurse: bool) -> None:
        apply: Any = super(QuantizedModule, self)._apply
        scales, codes = self._scales(), self.weight
        if scales is None:
            apply(fn, recurse)
        else:
            moved = self._move_scales(scales, fn)
            apply(lambda t: keep_bits(fn, t) if t is codes else fn(t), recurse)
            self._remember(moved)

    # Saving and loading.

    def _save(self, inherited: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        inherited(destination, prefix, keep_vars)
        if (weight := self._held()) is not None:
            destination.update(_checkpoint.write(f"{prefix}weight", weight))

    def _load_weight(self, name: str, entries: _holding.Entries, assign: bool) -> list[str]:
        data, codes, old = entries[name], self.weight, self._held()
        new, used = _checkpoint.read(entries, name, None if old is None else old.layout)
        if new is None:
            self._load_floats(data, assign)
            return used
        _checkpoint.require_shape(new, self._shape())
        device = data.device if assign or is_sharded(codes) else codes.device
        if is_sharded(codes):
            others = [part.to(device, copy=True) for part in new.parts[1:]]
            scales = self._scales_from(WeightParts([data, *others], new.layout))
            self._load_shard(data, has_scales=True)
            self._remember(scales)
        elif assign or not _checkpoint.overwrite(old, new):
            parts = [part.detach().to(device, copy=not assign) for part in new.parts]
            self._hold(WeightParts(parts, new.layout))
        return used

    def _load_shard(self, data: Tensor, has_scales: bool) -> None:
        shard, same_kind = self.weight, has_scales == (self._scales() is not None)
        if not same_kind or (data.shape, data.dtype) != (shard.shape, shard.dtype):
            raise FormatError("it is not stored as the sharded layer is: load it, then shard")
        if shard.is_meta:
            self.weight = nn.Parameter(data, shard.requires_grad)
        else:
            shard.copy_(data)

    def _load_floats(self, values: Tensor, assign: bool) -> None:
        weight = self.weight
        _checkpoint.require_floats(values, self._shape())
        if is_sharded(weight):
            self._load_shard(values, has_scales=False)
        elif self._is_dense(weight) and not assign:
            weight.copy_(values)
        else:
            device = values.device if assign else weight.device
            new = self._parameter(values.detach().to(device, copy=not assign), None)
            self._install(new if self._scales() is None else new.to(device))
