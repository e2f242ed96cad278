"""One walk over a model at the start of each call.

A step holds bare addresses, and settings that it read once. So every call lists all that a step
could depend on, and steps are kept only while that list stays the same.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._files.models import INPUT_SCALE
from fewbits._tensor import QuantizedTensor
from fewbits.hf._inspection import Unserved, alteration_of, has_global_hooks, is_stock, package_of
from fewbits.torch._subclass import QuantizedWeight
from fewbits.torch._weights import weight_of

_SCALARS = frozenset((bool, int, float, str, type(None), torch.dtype, types.FunctionType))
_BOOKKEEPING = frozenset(vars(nn.Module()))
# Hooks that do nothing to a step: they serve training, or outputs that were not asked for.
_IDLE_HOOKS = ("make_inputs_require_grad", "output_capturing_hook")


class Survey:
    def __init__(self, model: Any) -> None:
        self.weights: dict[tuple[nn.Module, str], QuantizedTensor] = {}
        # While these live, nothing that a step reads can be freed.
        self.held: list[Tensor] = []
        self.fingerprint: list[object] = [_settings(vars(model.config))]
        if has_global_hooks():
            raise Unserved("a hook is registered on all modules")
        for name, module in model.named_modules():
            if fault := _fault_of(module):
                raise Unserved(f"{name or 'the model'} {fault}")
            self._note(module, is_root=module is model)
        devices = {tensor.device for tensor in self.held}
        if len(devices) != 1:
            raise Unserved(f"the model is spread over {', '.join(sorted(map(str, devices)))}")
        (self.device,) = devices
        self.fingerprint += [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in self.held]

    def _note(self, module: nn.Module, is_root: bool) -> None:
        kind, own = type(module), vars(module)
        self.fingerprint += (id(module), kind, kind.forward)
        if has_dynamic_rope(module):
            return  # it changes as it runs, so a step calls it afresh each time
        for name in {"weight": None, **module._parameters}:
            if (q := weight_of(module, name)) is not None:
                self.weights[module, name] = q
                self.fingerprint += (
                    q._layout,
                    getattr(module, "_threshold", None),
                    getattr(module._parameters.get(name), "dtype", None),
                )
                self.held += q._parts.values()
        for tensors in (module._parameters, module._buffers):
            for tensor in tensors.values():
                if tensor is None or type(tensor) is QuantizedWeight:
                    continue
                if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                    raise Unserved(f"{kind.__name__} holds a {type(tensor).__name__}")
                self.held.append(Tensor.detach(tensor))
        if not is_root:  # generate itself leaves notes there
            self.fingerprint += [_settings(own[name]) for name in own if name not in _BOOKKEEPING]


def has_dynamic_rope(module: nn.Module) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on the length."""
    kinds = str(vars(module).get("rope_type", ""))
    return "dynamic" in kinds or "longrope" in kinds


def _settings(value: object) -> object:
    """A snapshot of the plain data in a value."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return [(key, _settings(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, set)):
        return [_settings(item) for item in value]
    return value.data_ptr() if type(value) is Tensor else None


def _fault_of(module: Any) -> str | None:
    own = vars(module)
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        is_idle = getattr(hook, "__name__", "").startswith(_IDLE_HOOKS) and is_stock(hook)
        if not is_idle and package_of(hook) != "fewbits":
            return "has a hook"
    if getattr(module._parameters.get("weight"), INPUT_SCALE, None) is not None:
        return "scales its inputs"
    if module.training and _acts_in_training(module):
        return "is in training mode"
    if own.get("merged_adapters") and own.get("_disable_adapters"):
        return "has an adapter that its next call will unmerge"
    return alteration_of(module)


def _acts_in_training(module: nn.Module) -> bool:
    """PEFT's new modules start in training mode, which matters only to their dropout."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return type(module).__module__.startswith("transformers.models.")
