"""What linear and embedding layers share: holding, moving, saving and loading a quantized weight.

The codes are the frozen parameter `weight`, and the other parts its attribute `quant_state`. They
are not buffers, which frameworks cast, broadcast and re-initialise. FSDP and offloaders swap the
parameter for a plain one, so the layer remembers the scales too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._errors import FormatError
from fewbits.torch import _checkpoint
from fewbits.torch._checkpoint import is_sharded
from fewbits.torch._guard import Guard
from fewbits.torch._parts import Conversion, Scales, WeightParts, keep_bits, ordinary


class QuantizedModule(nn.Module):
    weight: Any
    _remembered: Any  # the scales
    _guard: Guard
    _keeps_floats = False  # and trains them, as LLM.int8 can

    # How the scales are held. The facade overrides these.

    def _shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _scales(self) -> Any:
        """None while the weight is floats."""
        return getattr(self.weight, "quant_state", None) or self._remembered

    def _scales_from(self, weight: WeightParts) -> Any:
        return Scales(weight)

    def _remember(self, scales: Any) -> None:
        self.__dict__["_remembered"] = scales
        self.weight.quant_state = scales

    def _move_scales(self, scales: Any, convert: Conversion) -> Any:
        return scales._map(lambda part: keep_bits(convert, part))

    def _pack(self, codes: Tensor, scales: Any) -> WeightParts:
        weight: WeightParts = scales._pack(codes)
        return weight

    def _parameter(self, codes: Tensor, scales: Any) -> nn.Parameter:
        parameter = nn.Parameter(ordinary(codes), requires_grad=False)
        vars(parameter)["quant_state"] = scales
        return parameter

    def _parts(self) -> WeightParts:
        """The weight as it is now."""
        codes = self._parameters.get("weight")  # self.weight takes a microsecond
        scales = getattr(codes, "quant_state", None)
        weight: WeightParts = self._recover() if scales is None else scales._pack(codes)
        return weight

    def _load_floats(self, values: Tensor, assign: bool) -> None:
        raise FormatError(
            f"it is {values.dtype} of shape {tuple(values.shape)} and has no scales beside it; "
            "the layer needs codes with their scales"
        )

    # Changing it.

    def _start(self, weight: WeightParts | None) -> None:
        self.__dict__.update(_guard=Guard(), _remembered=None)
        if weight is not None:
            scales = self._scales_from(weight)
            self._parameters["weight"] = self._parameter(weight.parts[0], scales)
            self._remember(scales)

    def _hold(self, weight: WeightParts) -> None:
        """Takes over another weight of the layer's shape, without copying it."""
        _checkpoint.require_shape(weight, self._shape())
        with self._guard:
            self._install(self._parameter(weight.parts[0].detach(), self._scales_from(weight)))

    def _held(self) -> WeightParts | None:
        scales = self._scales()
        return None if scales is None else self._pack(self.weight, scales)

    def _recover(self) -> WeightParts:
        """The weight, when the parameter has come apart from its scales."""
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
        restore: Any = super().__setstate__
        restore({"_guard": Guard(), "_remembered": None} | state)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        with self._guard:
            self._convert(fn, recurse)
        return self

    def _convert(self, fn: Conversion, recurse: bool) -> None:
        apply: Any = super()._apply
        scales, codes = self._scales(), self.weight
        if scales is None:
            apply(fn, recurse)
        else:
            moved = self._move_scales(scales, fn)
            apply(lambda t: keep_bits(fn, t) if t is codes else fn(t), recurse)
            self._remember(moved)

    # Saving and loading.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        save_rest: Any = super()._save_to_state_dict
        with self._guard.lock:
            save_rest(destination, prefix, keep_vars)
            weight = self._held()
        if weight is not None:
            entries = _checkpoint.write("weight", weight)
            destination.update({prefix + key: value for key, value in entries.items()})
            self._name_entries(entries)

    def _name_entries(self, entries: Mapping[str, Tensor]) -> None:
        """torch.distributed.checkpoint follows each key as a chain of attributes."""
        for key in entries:
            *path, last = key.split(".")
            holder: Any = self.weight if path else self
            if path[1:]:
                holder.quant_state = self._scales()
                holder = holder.quant_state
            if not hasattr(type(holder), last):
                vars(holder).setdefault(last, None)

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
        name, taken, earlier = prefix + "weight", {}, len(missing_keys)
        assign = local_metadata.get("assign_to_params_buffers", False)

        def take_weight(*_: object) -> None:
            """The last of the hooks, so that the others see the layer as it is, and go first."""
            if name not in state_dict:
                return
            own = {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
            try:
                used = self._load_weight(own, assign or self.weight.is_meta)
            except (FormatError, TypeError, ValueError) as error:
                error_msgs.append(f"{name}: {error}")
                used = [key for key in own if key != "bias"]
            taken.update({prefix + key: state_dict.pop(prefix + key) for key in used if key in own})

        module: Any = super()
        with self._guard, module._register_load_state_dict_pre_hook(take_weight):
            module._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        state_dict.update(taken)
        missing = [key for key in missing_keys[earlier:] if key != name]
        missing_keys[earlier:] = missing if taken else [*missing, name]

    @torch.no_grad()
    def _load_weight(self, entries: Mapping[str, Any], assign: bool) -> list[str]:
        """From the entries of a weight named "weight". Returns the keys that were its."""
        data, codes = entries["weight"], self.weight
        if not isinstance(data, Tensor):
            raise TypeError(f"it must be a tensor, not {type(data).__name__}")
        old = self._held()
        new, used = _checkpoint.read(entries, "weight", old)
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
