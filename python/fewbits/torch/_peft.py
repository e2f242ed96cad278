"""What PEFT needs beyond reading a weight: to change one, to train one, and to save one.

PEFT has no hook for another quantizer, so those of its functions are extended here. Each does what
it did before for any model that fewbits has not quantized.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fewbits import _patches
from fewbits._arrays.torch_adapter import CODES
from fewbits._containers import keys
from fewbits._errors import FormatError
from fewbits._ops import codec
from fewbits.torch import (
    _checkpoint,
    _experts,
    _holding,
    _marks,
    _merging,
    _models,
    _parts,
    _surgery,
    _weights,
)
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._bitsandbytes.state import store
from fewbits.torch._layers import QuantizedModule
from fewbits.torch._subclass import QuantizedWeight, wrap

_FALLBACK_BLOCKSIZE = 32  # of the int8 that holds what a format cannot be quantized to
_BESIDE_CODES = "_fewbits_beside_codes"  # on the wrapper of a parameter, in a quantized model
_shadowing = threading.RLock()


def extend() -> None:
    _patches.when_imported("peft", _extend)
    _patches.patch("transformers.modeling_utils", "convert_and_load_state_dict_in_model", _assign)


def _extend(peft: ModuleType) -> None:
    wrappers: dict[str, _patches.Wrapper] = {
        "prepare_model_for_kbit_training": _prepare,
        "get_peft_model_state_dict": _saved,
        "set_peft_model_state_dict": _load,
        "tuners.tuners_utils.BaseTuner.__init__": _start,
        "tuners.tuners_utils.BaseTuner.inject_adapter": _inject,
        "tuners.tuners_utils.BaseTuner._unload_and_optionally_merge": _merging.unload,
        "tuners.lora.layer.LoraLayer.update_layer": _initialize,
        "tuners.lora.layer.ParamWrapper._activate_lora": _activate,
        "utils.other.AuxiliaryTrainingWrapper.__init__": _train,
    }
    for path, wrapper in wrappers.items():
        _patches.wrap(peft, path, wrapper)


def _prepare(prepare: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """It turns checkpointing on only for a flag that makes transformers import bitsandbytes."""
    if hasattr(model, "is_loaded_in_4bit") or not any(map(_weights.has_codes, model.modules())):
        return prepare(model, *arguments, **options)
    model.is_loaded_in_4bit = hasattr(model, "gradient_checkpointing_enable")
    try:
        return prepare(model, *arguments, **options)
    finally:
        del model.is_loaded_in_4bit


def _start(
    init: Any, tuner: Any, model: nn.Module, peft_config: Any, *rest: Any, **named: Any
) -> None:
    """Some methods read the weights before they inject anything."""
    for config in peft_config.values() if isinstance(peft_config, dict) else [peft_config]:
        _wrap_raw_codes(model, config)
    init(tuner, model, peft_config, *rest, **named)


def _inject(
    inject: Any, tuner: Any, model: nn.Module, adapter_name: str, *rest: Any, **named: Any
) -> Any:
    _wrap_raw_codes(model, tuner.peft_config[adapter_name])
    result = inject(tuner, model, adapter_name, *rest, **named)
    _merging.extend(model)
    if any(map(_weights.has_codes, model.modules())):
        for module in model.modules():
            if hasattr(module, "_activate_lora"):
                setattr(module, _BESIDE_CODES, True)
    return result


def _wrap_raw_codes(model: nn.Module, config: Any) -> None:
    dtype = _marks.float_dtype(model)
    theirs = {m.base_layer for m in model.modules() if _merging.is_for_bitsandbytes(m)}
    for module in list(model.modules()):
        if module not in theirs and not _may_stay_raw(module, config):
            _surgery.make_native(module, dtype)


def _may_stay_raw(module: nn.Module, config: Any) -> bool:
    """Only LoRA is sure to know bitsandbytes' layers. Other methods would take codes for values."""
    if not isinstance(module, Facade):
        return False
    if module._keeps_floats and not _weights.has_codes(module):
        return True
    if config.peft_type != "LORA" or not isinstance(module, nn.Linear):
        return False
    # FSDP1 needs codes that pose as floats, and plain LoRA only calls its layer.
    is_for_fsdp = _weights.has_codes(module) and module.weight.is_floating_point()
    return _marks.stand_in_is_installed() or (is_for_fsdp and not config.use_dora)


def _train(init: Any, wrapper: Any, module_to_save: Any, *arguments: Any, **options: Any) -> None:
    """For `modules_to_save` and `trainable_token_indices`: codes cannot be trained."""
    if any(map(_weights.has_codes, module_to_save.modules())):
        holder = nn.Sequential(module_to_save)
        _models.decode_weights(holder, None)
        module_to_save = holder[0]
    init(wrapper, module_to_save, *arguments, **options)


def _initialize(update: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """PiSSA, OLoRA and the like edit floats. What they leave of the weight is quantized again."""
    config = inspect.signature(update).bind(wrapper, *arguments, **options).arguments["config"]
    holder = _merging.holder_of(wrapper)
    layer = holder.base_layer
    is_ours = isinstance(layer, QuantizedModule) and _weights.has_codes(layer)
    if not is_ours or not isinstance(config.init_lora_weights, str):
        return update(wrapper, *arguments, **options)
    floats = holder.base_layer = _surgery.twin_of(layer)
    _surgery.decode(floats, None)
    before = floats.weight.detach().clone()
    try:
        result = update(wrapper, *arguments, **options)
    finally:
        holder.base_layer = layer
    if not torch.equal(floats.weight, before):
        _requantize(layer, floats.weight.detach())
    return result


def _requantize(layer: Any, values: torch.Tensor) -> None:
    old, factors = layer._held(), getattr(layer.weight, "pre_quant_scale", None)
    if factors is not None:
        values = (values / factors).masked_fill(factors == 0, 0)
    values = values.to(old.dtype)
    try:
        new = _parts.quantize_like(values, old)
    except FormatError as error:
        warnings.warn(f"fewbits: {error}, so the residual weights are int8", stacklevel=1)
        new = _parts.from_tensor(codec.quantize(values, "int8", blocksize=_FALLBACK_BLOCKSIZE))
    if isinstance(layer, Facade):
        (codes, *others), layout = new
        codes = codes if codes.dtype == layer.weight.dtype else store(codes, layer.weight.dtype)
        layer._hold(_parts.WeightParts([codes, *others], layout))
    else:  # a weight that is tied to it stays as it was
        _surgery.install(layer, "weight", layer.weight._holding(new))


@contextlib.contextmanager
def _activate(activate: Any, wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    """Leaves an adapter on experts as two factors, so that they still run from their codes."""
    module, count = wrapper.get_base_layer(), wrapper.num_experts
    weight = module._parameters.get(wrapper.parameter_name)
    if type(weight) is not QuantizedWeight or count == 1 or not _experts.runs_packed(module):
        is_plain = type(weight) is nn.Parameter and weight.dtype in CODES and count == 1
        is_ours = _BESIDE_CODES in vars(wrapper) and not torch.compiler.is_compiling()
        with (_shadowed if is_plain and is_ours else activate)(wrapper, active_adapters):
            yield
        return
    adapters = [
        _experts.LowRank(
            wrapper.lora_A[name].weight.unflatten(0, (count, -1)),
            wrapper.lora_B[name].weight.unflatten(1, (-1, count)),
            wrapper.scaling[name],
        )
        for name in active_adapters
        if name in wrapper.lora_A
    ]
    with _experts.adapted(wrapper.parameter_name, adapters):
        yield


@contextlib.contextmanager
def _shadowed(wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    """For a router's weight. PEFT makes a new class in each call, which no record could follow."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    with _shadowing:
        deltas = [wrapper.get_delta_weight(n) for n in active_adapters if n in wrapper.lora_A]
        weight = module._parameters[name]
        vars(module)[name] = weight + sum(deltas[1:], deltas[0]) if deltas else weight
        try:
            yield
        finally:
            del vars(module)[name]


def _saved(collect: Any, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """PEFT saves an adapted head or embedding with its adapter, which may then go on floats."""
    return with_values(collect(model, *arguments, **options), model)


def _load(
    load: Any, model: nn.Module, peft_model_state_dict: Any, *rest: Any, **options: Any
) -> Any:
    """An adapter that an earlier release saved may hold codes."""
    return load(model, with_values(peft_model_state_dict, model), *rest, **options)


def _assign(assign: Any, model: nn.Module, state_dict: Any, *rest: Any, **named: Any) -> Any:
    """transformers' `load_adapter` would cast a saved head to the dtype of its codes."""
    for path, module in model.named_modules():
        key = f"base_model.model.{path}.weight"
        key = key if key in state_dict else f"{path}.weight"
        if key in state_dict and "weight" in _holding.names_in(module):
            state_dict, start = dict(state_dict), len(key) - len("weight")
            own = key, *_checkpoint.keys_beside(key, state_dict)
            entries = {each[start:]: state_dict.pop(each)[...] for each in own}
            module.load_state_dict(entries, strict=False)
    return assign(model, state_dict, *rest, **named)


def with_values(entries: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    names = [name for name in keys.quantized_names(entries) if name in entries]
    if not names:
        return entries
    entries, dtype = dict(entries), _marks.float_dtype(model)
    for name in names:
        stored, used = _checkpoint.read(entries, name)
        if stored is not None:
            factors = entries.pop(_holding.scale_key(name), None)
            values = wrap(stored, dtype or stored.dtype, False, factors).dequantize()
            entries = {key: each for key, each in entries.items() if key not in used}
            entries[name] = values
    return entries
