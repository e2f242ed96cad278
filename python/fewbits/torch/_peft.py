"""One route through PEFT for every format, which needs no bitsandbytes.

PEFT wraps our layers as it wraps nn.Linear, which is all that training takes. It has no hook for
another quantizer, so the few functions that read or write a weight are extended here. Each does
what it did before for any model that fewbits has not quantized.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fewbits._errors import FormatError
from fewbits._ops import codec
from fewbits._patches import wrap
from fewbits.torch import _marks, _parametrize, _parts, _surgery, _weights
from fewbits.torch._bitsandbytes.state import store
from fewbits.torch._models import dequantize_model
from fewbits.torch._module import QuantizedModule

_FALLBACK_BLOCKSIZE = 32  # of the int8 that holds what a format cannot be quantized to

# The dtype of the model that PEFT is working on. A quantized layer just follows its input's.
_dtype = contextvars.ContextVar[torch.dtype | None]("dtype", default=None)


def extend(peft: ModuleType) -> None:
    lora = importlib.import_module("peft.tuners.lora.layer")
    tuner = importlib.import_module("peft.tuners.tuners_utils").BaseTuner
    wrap(peft, "prepare_model_for_kbit_training", _prepare)
    wrap(importlib.import_module("peft.utils.integrations"), "dequantize_module_weight", _read)
    wrap(tuner, "inject_adapter", _inject)
    wrap(tuner, "merge_adapter", _merge_all)
    merging = tuner if hasattr(tuner, "_unload_and_optionally_merge") else peft.LoraModel
    wrap(merging, "_unload_and_optionally_merge", _unload)
    for name, method in list(vars(lora.LoraLayer).items()):
        if name.endswith("_init") and inspect.isfunction(method):
            wrap(lora.LoraLayer, name, _initialize)
    for kind in (lora.Linear, lora.Embedding):
        _extend_merging(kind)
    if hasattr(other := importlib.import_module("peft.utils.other"), "AuxiliaryTrainingWrapper"):
        wrap(other.AuxiliaryTrainingWrapper, "__init__", _train)
    if hasattr(lora, "ParamWrapper"):
        wrap(lora.ParamWrapper, "_activate_lora", _activate)
        wrap(lora.ParamWrapper, "merge", _merge_parameter)


@functools.cache
def _extend_merging(kind: type) -> None:
    wrap(kind, "merge", _merge)
    wrap(kind, "unmerge", _unmerge)


def _prepare(prepare: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    """It turns checkpointing on only for a flag that makes transformers import bitsandbytes."""
    if hasattr(model, "is_loaded_in_4bit") or not any(map(_weights.has_codes, model.modules())):
        return prepare(model, *arguments, **options)
    model.is_loaded_in_4bit = hasattr(model, "gradient_checkpointing_enable")
    try:
        return prepare(model, *arguments, **options)
    finally:
        del model.is_loaded_in_4bit


def _read(read: Any, module: Any) -> Any:
    """For DoRA."""
    if not isinstance(module, QuantizedModule):
        return read(module)
    values, factors = _surgery.values_of(module, None), _surgery.input_scale(module)
    return values if factors is None else (values * factors).to(values.dtype)


def _holder(wrapper: Any) -> Any:
    """The innermost wrapper, whose `base_layer` is the layer itself."""
    while hasattr(wrapper.base_layer, "base_layer"):
        wrapper = wrapper.base_layer
    return wrapper


def _as_floats(layer: Any, dtype: torch.dtype | None) -> Any:
    """With any input scale folded in, since an adapter sees the inputs unscaled."""
    floats = _surgery.decoded(layer, dtype, as_source=False)
    _surgery.fold_input_scale(floats)
    return floats


def _train(init: Any, wrapper: Any, module_to_save: Any, *arguments: Any, **options: Any) -> None:
    """For `modules_to_save` and `trainable_token_indices`: codes cannot be trained."""
    if isinstance(module_to_save, QuantizedModule) and _weights.has_codes(module_to_save):
        module_to_save = _as_floats(module_to_save, _dtype.get())
    init(wrapper, module_to_save, *arguments, **options)


def _initialize(initialize: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """PiSSA, OLoRA and the like see floats. What they leave of the weight is quantized again."""
    holder = _holder(wrapper)
    layer = holder.base_layer
    if not isinstance(layer, QuantizedModule) or (old := _weights.parts_of(layer)) is None:
        return initialize(wrapper, *arguments, **options)
    floats = holder.base_layer = _as_floats(layer, torch.float32)
    # CorDA and LoRA-GA leave their measurements on the layer.
    vars(floats).update({k: v for k, v in vars(layer).items() if not hasattr(floats, k)})
    before = floats.weight.detach().clone()
    try:
        result = initialize(wrapper, *arguments, **options)
    finally:
        holder.base_layer = layer
    if not torch.equal(floats.weight, before):
        residual = floats.weight.detach()
        if (factors := _surgery.input_scale(layer)) is not None:
            residual = (residual / factors).masked_fill(factors == 0, 0)
        _weights.hold(layer, _requantized(residual, old))
    return result


def _requantized(values: torch.Tensor, old: _parts.WeightParts) -> _parts.WeightParts:
    try:
        (codes, *others), layout = _parts.quantize_like(values.to(old.dtype), old)
    except FormatError as error:
        warnings.warn(f"fewbits: {error}, so the residual weights are int8", stacklevel=1)
        q = codec.quantize(values.to(old.dtype), "int8", blocksize=_FALLBACK_BLOCKSIZE)
        return _parts.from_tensor(q)
    if codes.dtype != old.parts[0].dtype:
        codes = store(codes, old.parts[0].dtype)
    return _parts.WeightParts([codes, *others], layout)


@contextlib.contextmanager
def _working_on(model: nn.Module) -> Iterator[None]:
    token = _dtype.set(_marks.float_dtype(model))
    try:
        yield
    finally:
        _dtype.reset(token)


def _merge_all(merge: Any, tuner: Any, *arguments: Any, **options: Any) -> Any:
    with _working_on(tuner.model):
        return merge(tuner, *arguments, **options)


def _merge(merge: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """Into floats, which keep a light adapter. The codes wait aside, for `unmerge`."""
    holder = _holder(wrapper)
    layer = holder.base_layer
    if isinstance(layer, QuantizedModule) and _is_plainly_wrapped(holder):
        holder.base_layer, vars(holder)["_codes"] = _as_floats(layer, _dtype.get()), layer
    try:
        return merge(wrapper, *arguments, **options)
    finally:
        _restore(wrapper)


def _unmerge(unmerge: Any, wrapper: Any, *arguments: Any, **options: Any) -> None:
    unmerge(wrapper, *arguments, **options)
    _restore(wrapper)


def _restore(wrapper: Any) -> None:
    holder = _holder(wrapper)
    if "_codes" in vars(holder) and not wrapper.merged and not holder.merged:
        device = holder.base_layer.weight.device
        holder.base_layer = vars(holder).pop("_codes").to(device)


def _merge_parameter(merge: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    if _parametrize.decoder_of(wrapper.get_base_layer(), wrapper.parameter_name):
        raise ValueError(
            f"an adapter cannot be merged into the codes of {wrapper.parameter_name}: use "
            "merge_and_unload() or fewbits.torch.merge_lora, which decode the model"
        )
    return merge(wrapper, *arguments, **options)


def _unload(unload: Any, tuner: Any, merge: bool = True, *arguments: Any, **options: Any) -> Any:
    """merge_and_unload decodes the whole model, so that it is of one kind when it is saved."""
    if merge and any(map(_is_plainly_wrapped, tuner.model.modules())):
        _decode_under_adapters(tuner.model, None)
    return unload(tuner, merge, *arguments, **options)


def _is_plainly_wrapped(module: nn.Module) -> bool:
    """Under the stand-in, PEFT has wrappers for bitsandbytes, which merge as they do there."""
    base = module._modules.get("base_layer")
    is_theirs = type(module).__module__.endswith(".bnb") or vars(module).get("quantization_backend")
    return (
        not is_theirs
        and base is not None
        and ("_codes" in vars(module) or _weights.has_codes(base))
    )


def _decode_under_adapters(model: nn.Module, dtype: torch.dtype | None) -> None:
    lora = sys.modules["peft.tuners.lora"]
    wrappers: list[Any] = [
        module
        for module in model.modules()
        if isinstance(module._modules.get("base_layer"), QuantizedModule)
    ]
    if any(wrapper.merged for wrapper in wrappers):
        raise ValueError("the adapter is already merged into the codes; load both anew")
    dequantize_model(model, dtype)
    for wrapper in wrappers:
        if not isinstance(wrapper.base_layer, nn.Embedding):
            transposed = not isinstance(wrapper.base_layer, nn.Linear)
            wrapper.fan_in_fan_out = wrapper.is_target_conv_1d_layer = transposed
            if type(wrapper).__module__ == f"{lora.__name__}.bnb":
                wrapper.__class__ = lora.Linear  # from which they differ only in their methods


def _inject(inject: Any, tuner: Any, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """PEFT finds experts among a module's own parameters, and so must see them there."""
    with _working_on(model), contextlib.ExitStack() as stack:
        for module in list(model.modules()):
            if _parametrize.quantized_names(module):
                stack.enter_context(_parametrize.posing_as_floats(module))
        result = inject(tuner, model, *arguments, **options)
    # IA3, OFT and the others would merge into the codes as if they were values.
    for module in filter(_is_plainly_wrapped, model.modules()):
        if isinstance(module.base_layer, QuantizedModule):
            kind: Any = type(module)
            _extend_merging(kind)
    return result


@contextlib.contextmanager
def _activate(activate: Any, wrapper: Any, names: list[str]) -> Iterator[None]:
    """Leaves an adapter on experts as two factors, so that they still run from their codes."""
    decoder = _parametrize.decoder_of(wrapper.get_base_layer(), wrapper.parameter_name)
    inputs_last = getattr(wrapper, "_did_swap_in_out_features", None)
    if decoder is None or inputs_last is None or wrapper.num_experts == 1:
        with activate(wrapper, names):
            yield
        return
    count, before = wrapper.num_experts, decoder.adapters
    decoder.adapters = tuple(
        _parametrize.LowRank(
            wrapper.lora_A[name].weight.unflatten(0, (count, -1)),
            wrapper.lora_B[name].weight.unflatten(1, (-1, count)),
            wrapper.scaling[name],
            inputs_last,
        )
        for name in names
        if name in wrapper.lora_A
    )
    try:
        yield
    finally:
        decoder.adapters = before


def merge_lora(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Merges a model's active LoRA adapters into decoded weights. It consumes `model`.

    Quantizing each sum again, as PEFT does for bitsandbytes, would round a light adapter away.

    Args:
        model: A PEFT model, or any other that adapters were added to or loaded into.
        dtype: As in `dequantize_model`.

    Returns:
        The base model, as floats.

    Raises:
        TypeError: It has no LoRA adapter.
        ValueError: The adapter has already been merged into codes.

    Examples:
        >>> import peft
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        >>> fb.torch.merge_lora(tuned).save_pretrained("merged")
    """
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or not any(isinstance(m, lora.LoraLayer) for m in model.modules()):
        raise TypeError("merge_lora: model must be a PEFT model with a LoRA adapter")
    _decode_under_adapters(model, dtype)
    merge: Any = getattr(model, "merge_and_unload", None)
    if merge is not None:
        merged: nn.Module = merge()
        return merged
    _merge_injected(model)
    # Or transformers would save the adapter alone.
    for mark in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(mark, None)
    return model


def _merge_injected(parent: Any) -> None:
    for name, child in parent._modules.items():
        if hasattr(type(child), "unload_and_optionally_merge_module"):
            parent._modules[name] = child.unload_and_optionally_merge_module(True, False, None)
        elif hasattr(type(child), "get_base_layer"):
            child.merge()
            parent._modules[name] = child.get_base_layer()
        elif child is not None:
            _merge_injected(child)
