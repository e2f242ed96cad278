"""Merging adapters into decoded weights. Quantizing each sum would round a light one away."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fewbits import _patches
from fewbits.torch import _marks, _models, _surgery, _weights
from fewbits.torch._layers import QuantizedModule
from fewbits.torch._subclass import QuantizedWeight

_UNLOADING = "_fewbits_unloading"  # marks a wrapper that will not be unmerged


def holder_of(wrapper: Any) -> Any:
    """The innermost wrapper, whose `base_layer` is the layer itself."""
    while hasattr(wrapper.base_layer, "base_layer"):
        wrapper = wrapper.base_layer
    return wrapper


def is_for_bitsandbytes(module: nn.Module) -> bool:
    """Whether it is one of the wrappers that PEFT has for raw codes."""
    return type(module).__module__ == "peft.tuners.lora.bnb"


def _wrappers_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "base_layer" in module._modules]


def _is_quantized(layer: nn.Module) -> bool:
    """Or was, until it was decoded to be merged into or trained."""
    return isinstance(layer, QuantizedModule) or _weights.has_codes(layer)


def extend(model: nn.Module) -> None:
    """For the classes of the model's wrappers, each of which merges in its own way."""
    for wrapper in _wrappers_in(model):
        if hasattr(wrapper, "merge") and _is_quantized(holder_of(wrapper).base_layer):
            _extend_class(type(wrapper))  # type: ignore[arg-type]


@functools.cache
def _extend_class(kind: type) -> None:
    _patches.wrap(kind, "merge", _merge)
    _patches.wrap(kind, "unmerge", _unmerge)


def _make_plain(wrapper: Any) -> None:
    """PEFT's wrappers for bitsandbytes differ from its plain one only in their methods."""
    kind = wrapper.__class__ = sys.modules["peft.tuners.lora"].Linear
    wrapper.fan_in_fan_out = wrapper.is_target_conv_1d_layer = False
    _extend_class(kind)


def _merge(merge: Any, wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """Into a twin of floats. The layer with the codes waits aside, for `unmerge`."""
    holder, name = holder_of(wrapper), getattr(wrapper, "parameter_name", "weight")
    own, dtype = vars(holder), None
    if name in _weights.quantized_names(layer := holder.base_layer):
        if _UNLOADING not in own:  # or PEFT may have taken hold of the layer already
            own.setdefault("_codes", layer)
            layer = holder.base_layer = _surgery.twin_of(layer)
        _surgery.make_native(layer, None)
        dtype = getattr(layer, name).dtype
        # Rounded to 16 bits before the sum as well as after it, a light change would be lost.
        wide = torch.promote_types(dtype, torch.float32) if hasattr(wrapper, "lora_A") else dtype
        _surgery.decode(layer, wide, names=[name])
    if "_codes" in own:
        own.setdefault("_mergers", {}).setdefault(wrapper, type(wrapper))
    try:
        if "_codes" in own and is_for_bitsandbytes(wrapper):
            _make_plain(wrapper)
            return wrapper.merge(*arguments, **options)
        return merge(wrapper, *arguments, **options)
    finally:
        if dtype is not None:
            getattr(layer, name).data = getattr(layer, name).data.to(dtype)
        _restore(holder)


def _unmerge(unmerge: Any, wrapper: Any, *arguments: Any, **options: Any) -> None:
    unmerge(wrapper, *arguments, **options)
    _restore(holder_of(wrapper))


def _restore(holder: Any) -> None:
    own = vars(holder)
    if "_codes" in own and not any(each.merged for each in (holder, *own.get("_mergers", ()))):
        device = next(holder.base_layer.parameters()).device
        holder.base_layer = own.pop("_codes").to(device)
        for wrapper, kind in own.pop("_mergers", {}).items():
            wrapper.__class__ = kind


def unload(unload: Any, tuner: Any, merge: bool = True, *arguments: Any, **options: Any) -> Any:
    """merge_and_unload decodes the whole model, so that it is of one kind when it is saved."""
    layers = [wrapper.base_layer for wrapper in _wrappers_in(tuner.model)]
    for module in tuner.model.modules():
        layers += module._modules.get("original_module", nn.Identity()).modules()
    if not merge or not any(map(_is_quantized, layers)):
        return unload(tuner, merge, *arguments, **options)
    tuner._check_merge_allowed()
    with _decoding(tuner.model, None):
        return unload(tuner, merge, *arguments, **options)


@contextlib.contextmanager
def _decoding(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Around the merging of every adapter. It leaves a model of floats."""
    wanted = dtype or _marks.float_dtype(model)
    if dtype is not None:
        nn.Module.to(model, dtype)
    owners = collections.Counter(id(p) for m in model.modules() for p in m.parameters(False))
    for wrapper in _wrappers_in(model):
        if not _is_quantized(layer := wrapper.base_layer):
            continue
        if is_for_bitsandbytes(wrapper):
            _make_plain(wrapper)
        vars(wrapper)[_UNLOADING] = True
        _surgery.make_native(layer, wanted)
        for weight in layer.parameters(recurse=False):
            if isinstance(weight, QuantizedWeight):
                weight.data = weight.to(wanted or weight.dtype)
                if owners[id(weight)] > 1:  # an adapter of the head is not one of the embedding
                    _marks.untie(model)
    extend(model)
    yield
    _models.decode_weights(model, None)
    _models.restore_classes(model)


def merge_lora(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Merges a model's active LoRA adapters into decoded weights. It consumes `model`.

    Unlike PEFT's `merge_and_unload`, it takes a dtype, and a model that is not a PeftModel.

    Args:
        model: A PEFT model, or any other that adapters were added to or loaded into.
        dtype: As in `dequantize_model`.

    Returns:
        The base model, as floats.

    Raises:
        TypeError: It has no LoRA adapter.

    Examples:
        >>> import peft
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        >>> fb.torch.merge_lora(tuned).save_pretrained("merged")
    """
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or not any(isinstance(m, lora.LoraLayer) for m in model.modules()):
        raise TypeError("merge_lora: model must be a PEFT model with a LoRA adapter")
    merge: Any = getattr(model, "merge_and_unload", None)
    with _decoding(model, dtype):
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
