"""The quantizer that diffusers calls while it loads a model. Importing this registers it."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping
from typing import Any

from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from fewbits import _arrays, _patches
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._containers import keys
from fewbits._containers.published import own
from fewbits._containers.published.recipe import FLOAT_TYPES, unserved
from fewbits._devices import CPU
from fewbits._errors import FormatError
from fewbits._files.reader import Checkpoint
from fewbits._ops import codec
from fewbits._selection.saved import recipe_of_bitsandbytes
from fewbits.hf import _takeover, _weights
from fewbits.hf._config import METHOD, FewbitsConfig, merged
from fewbits.hf._weights import Slot
from fewbits.torch import _activations, _checkpoint, _holding, dequantize_model
from fewbits.torch._read_only import ReadOnly
from fewbits.torch._subclass import QuantizedWeight


class Method(str, enum.Enum):
    """diffusers wants a method to have a `value`."""

    FEWBITS = METHOD


class Quantizer(DiffusersQuantizer):
    quantization_config: Any
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(copy.copy(quantization_config), **options)
        config = self.quantization_config
        config.quant_method = Method.FEWBITS
        self._is_single_file = vars(config).pop("_is_single_file", False)
        self.pre_quantized: bool = self.pre_quantized and not self._is_single_file
        if config._calibration is not None or (config.embeddings and not self.pre_quantized):
            raise ValueError(
                "FewbitsConfig: calibration and embeddings are for language models: leave them out "
                "for a model of diffusers"
            )
        # Only while loading. Saving may have put a weight's scales in another shard than its codes.
        self._slots: dict[str, Slot] = {}
        self._files: dict[str, str] = {}  # by key
        self._floats: set[str] = set()  # such as a weight into which an adapter has been fused
        self._beside: dict[str, list[str]] = {}  # each stored weight's keys but that of its codes

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, Mapping) and "disk" in device_map.values():
            raise ValueError(
                "device_map: fewbits cannot load a part of a model to the disk: name only devices, "
                "or load it to the CPU and call enable_group_offload"
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        stored = set(loaded_keys)
        for name in keys.quantized_names(stored):
            self._beside[name] = _checkpoint.keys_beside(name, dict.fromkeys(stored))
        for file in checkpoint_files if self._beside or self.quantization_config._weights else ():
            with Checkpoint(str(file)) as checkpoint:
                self._files |= dict.fromkeys(checkpoint, str(file))
                self._floats |= {k for k, e in checkpoint.entries.items() if e.dtype in FLOAT_TYPES}
        return list(self.maybe_update_state_dict(dict.fromkeys(loaded_keys)))

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        others = {key for beside in self._beside.values() for key in beside}
        return {key: value for key, value in state_dict.items() if key not in others}

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        config = self.quantization_config
        if self._is_single_file and config._source:
            self._slots = _of_single_file(model, given["state_dict"])
            return
        if not self.pre_quantized:
            self._slots = _weights.to_quantize(model, config)
            return
        known = set(_weights.matrices_in(model))
        if strays := self._beside.keys() - known:
            raise FormatError(f"{min(strays)!r} is quantized, but the model has no such matrix")
        if lacking := set(config._weights or ()) & known - self._beside.keys() - self._floats:
            raise FormatError(f"the config says that {min(lacking)!r} is quantized, but it is not")
        self._slots = {name: Slot(model, name) for name in self._beside}

    def check_if_quantized_param(
        self, model: Any, param_value: Any, param_name: str, state_dict: Any, **_: Any
    ) -> bool:
        return param_name in self._slots

    def check_quantized_param_shape(self, *_: Any, **__: Any) -> bool:
        return True  # the slot does, once it has the scales too

    def create_quantized_param(
        self,
        model: Any,
        value: Tensor,
        name: str,
        device: Any,
        state_dict: Mapping[str, Tensor],
        *_: Any,
        **__: Any,
    ) -> Any:
        slot, config = self._slots[name], self.quantization_config
        slot.dtype = value.dtype if self._is_single_file else slot.dtype
        try:
            if isinstance(value, QuantizedWeight):
                entries = _holding.entries_of("weight", value.to(device))
            elif self.pre_quantized:
                entries = self._stored(name, state_dict[name], device)
            else:
                recipe, floats = config._recipe_for([name]), slot.orient(value.to(device))
                q = codec.quantize(floats, recipe.format, **recipe.options(floats.shape[-1]))
                entries = q.to_dict("weight")
            return slot.fill(entries, 0.0 if config._is_packed else config.threshold)
        except (FormatError, TypeError, ValueError) as error:
            raise FormatError(f"{name!r}: {error}") from None

    def _stored(self, name: str, codes: Tensor, device: Any) -> dict[str, Tensor]:
        entries = {"weight": codes.to(device)}
        for file in {self._files[key] for key in self._beside[name]}:
            with Checkpoint(file) as checkpoint:
                for key in (key for key in self._beside[name] if key in checkpoint):
                    part = _arrays.move(checkpoint[key], CPU, ADAPTER)
                    entries[key.removeprefix(name.removesuffix("weight"))] = part
        return entries

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        slots, self._slots, self._files, self._beside = self._slots, {}, {}, {}
        self._floats = set()
        if missing := [name for name, slot in slots.items() if not slot.filled]:
            raise FormatError(f"{missing[0]!r} is missing")
        self.quantization_config._weights = list(slots)
        _activations.assign("FewbitsConfig", model, self.quantization_config.activations, False)
        model.register_to_config(quantization_config=self.quantization_config.to_dict())
        return model

    def get_cuda_warm_up_factor(self) -> int:
        config = self.quantization_config
        return 16 // int(config._bits or config._recipe.bits) * 2

    def dequantize(self, model: Any) -> Any:
        return dequantize_model(model)  # which removes `hf_quantizer` too

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _of_single_file(model: Any, state: dict[str, Tensor]) -> dict[str, Slot]:
    """The linear layers that have packed weights. It gives the others floats, in their shapes."""
    own, linear, slots = model.state_dict(), set(_weights.layers_in(model)), {}
    if missing := own.keys() - state.keys():
        raise FormatError(f"{min(missing)!r} is missing from the file: check the class and config")
    for name in sorted(state.keys() - own.keys()):
        if f"{name.rpartition('.')[0]}.weight" in linear:
            raise unserved(f"{name!r}, which may change the values of its layer")
    for name, needed in own.items():
        value, sizes = state[name], [size for size in needed.shape if size != 1]
        if isinstance(value, QuantizedWeight) and name in linear:
            slots[name] = Slot(model, name)
            continue
        value = value.dequantize() if isinstance(value, ReadOnly) else value
        # llama.cpp's tools drop axes of one, and hold five axes as four.
        is_merged = needed.ndim == 5 and value.shape == needed.flatten(0, 1).shape
        is_alike = is_merged or [size for size in value.shape if size != 1] == sizes
        state[name] = value.reshape(needed.shape) if is_alike else value
    return slots


def _from_dict(from_dict: Any, settings: dict[str, Any]) -> Any:
    """Where fewbits has been asked to, it serves a checkpoint of bitsandbytes."""
    if _takeover.is_active() and (recipe := recipe_of_bitsandbytes(settings)):
        own.check(settings | {"quant_method": "bitsandbytes"})
        return FewbitsConfig(recipe.format, nested=recipe.nested, threshold=recipe.threshold)
    return from_dict(settings)


_patches.wrap(auto, "DiffusersAutoQuantizer.from_dict", _from_dict)
_patches.wrap(auto, "DiffusersAutoQuantizer.merge_quantization_configs", merged)
_tables: Any = auto
_tables.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
_tables.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = FewbitsConfig
