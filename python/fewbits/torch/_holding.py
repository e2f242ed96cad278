"""How any module moves, saves and loads the QuantizedWeights among its parameters.

nn.Module would swap a tensor subclass at every move, and put it in the state_dict whole. There it
must be the plain tensors of a checkpoint: the codes under its name, and the scales beside them.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._errors import FormatError
from fewbits._files.models import INPUT_SCALE
from fewbits.torch import _checkpoint, _parts, _sharding
from fewbits.torch._parts import Conversion, WeightParts, keep_bits
from fewbits.torch._subclass import QuantizedWeight, as_parameter, wrap

Entries = Mapping[str, Any]


def names_in(module: nn.Module) -> list[str]:
    """Of its own parameters that are quantized, whole or sharded."""
    own = module._parameters.items()
    return [
        n for n, p in own if isinstance(p, QuantizedWeight) or _sharding.shard_of(p) is not None
    ]


def replace(module: nn.Module, name: str, new: QuantizedWeight) -> None:
    """Keeps the parameter's identity if it can, for the sake of ties."""
    old = module._parameters.get(name)
    if isinstance(old, QuantizedWeight) and old.is_meta == new.is_meta:
        old.data = new
    else:
        module._parameters[name] = as_parameter(new)  # type: ignore[assignment]


def convert(module: nn.Module, inherited: Any, fn: Conversion, recurse: bool = True) -> Any:
    moved: dict[str, QuantizedWeight] = {}
    for name, old in module._parameters.items():
        if isinstance(old, QuantizedWeight):
            dtype = fn(torch.empty(0, dtype=old.dtype, device=old.device)).dtype
            dtype = dtype if dtype.is_floating_point else old.dtype
            moved[name] = old._map(lambda part: keep_bits(fn, part), dtype)
    convert_others(module, inherited, moved, fn, recurse)
    for name, new in moved.items():
        replace(module, name, new)
    return module


def convert_others(
    module: nn.Module, inherited: Any, names: Collection[str], fn: Conversion, recurse: bool
) -> None:
    """The class's own `_apply`, on all but these parameters."""
    own = module._parameters
    vars(module).update({name: own[name] for name in names})  # for other threads, meanwhile
    module._parameters = others = {name: p for name, p in own.items() if name not in names}
    try:
        inherited(fn, recurse)
    finally:
        own.update(others)
        module._parameters = own
        for name in names:
            del vars(module)[name]


def save(module: Any, inherited: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    inherited(destination, prefix, keep_vars)
    for name in names_in(module):
        weight = module._parameters[name]
        entries = entries_of(name, weight) | ({name: weight} if keep_vars else {})
        destination.update({prefix + key: value for key, value in entries.items()})


def entries_of(name: str, weight: Any) -> dict[str, Tensor]:
    """They share the weight's memory."""
    if isinstance(weight, QuantizedWeight):
        stored, factors = weight._parts(), weight.pre_quant_scale
    else:
        stored, factors = _sharding.distributed_parts(weight)
    entries = {name: stored.parts[0].detach()} | _checkpoint.write(name, stored)
    return entries if factors is None else entries | {scale_key(name): factors.detach()}


def scale_key(name: str) -> str:
    return name.removesuffix("weight") + INPUT_SCALE


def load(module: Any, inherited: Any, *arguments: Any) -> None:
    def take(name: str, entries: Entries, assign: bool) -> list[str]:
        return load_weight(module, name, entries, assign)

    load_with(take, names_in(module), module, inherited, *arguments)


def load_with(
    take: Callable[[str, Entries, bool], list[str]],
    names: Collection[str],
    module: Any,
    inherited: Any,
    *arguments: Any,
) -> None:
    """`take` loads each of these parameters, and returns the keys that were its."""
    state_dict, prefix, metadata, _, missing, _, errors = arguments
    taken, earlier = {}, len(missing)
    assign = metadata.get("assign_to_params_buffers", False)

    def take_weights(*_: object) -> None:
        """The last of the hooks, so that the others see the module as it is, and go first."""
        own = {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
        for name in (name for name in names if name in own):
            try:
                if not isinstance(own[name], Tensor):
                    raise TypeError(f"it must be a tensor, not {type(own[name]).__name__}")
                with torch.no_grad():
                    used = take(name, own, assign or getattr(module, name).is_meta)
            except (FormatError, TypeError, ValueError) as error:
                errors.append(f"{prefix}{name}: {error}")
                used = [name, *_checkpoint.keys_beside(name, own)]
            taken.update({prefix + key: state_dict.pop(prefix + key) for key in used if key in own})

    with module._register_load_state_dict_pre_hook(take_weights):
        inherited(*arguments)
    state_dict.update(taken)
    keys = [prefix + name for name in names]
    others = [key for key in missing[earlier:] if key not in keys]
    missing[earlier:] = others + [key for key in keys if key not in taken]


def read(entries: Entries, name: str, like: Any) -> tuple[QuantizedWeight | None, list[str]]:
    """The weight under `name`, to take the place of a parameter, and the keys that belong to it.

    It is None if there are no scales. A FormatError if it is damaged, or does not fit.
    """
    if isinstance(given := entries[name], QuantizedWeight):
        entries = {**entries, **entries_of(name, given)}
    shard = _sharding.shard_of(like)
    held = like if shard is None else shard
    stored, used = _checkpoint.read(entries, name, getattr(held, "_layout", None))
    if stored is None:
        return None, used
    is_transposed = getattr(given, "_is_transposed", getattr(held, "_is_transposed", False))
    factors = entries.get(scale_key(name))
    if factors is not None and factors.shape != stored.shape[-1:]:
        raise FormatError(f"its {INPUT_SCALE} has shape {tuple(factors.shape)}, for {stored.shape}")
    weight = wrap(stored, like.dtype, is_transposed, factors)
    _checkpoint.require_shape(weight, tuple(like.shape))
    return weight, [*used, scale_key(name)]


def load_weight(module: Any, name: str, entries: Entries, assign: bool) -> list[str]:
    old = getattr(module, name)
    if is_sharded := _sharding.shard_of(old) is not None:
        entries = _sharding.gathered(entries, [name, *_checkpoint.keys_beside(name, entries)])
    new, used = read(entries, name, old)
    if is_sharded:
        _sharding.load(module, name, new)
    elif new is None:
        _load_floats(module, name, entries[name], assign)
    elif assign or not _overwrite(old, new):
        device = new.device if assign else old.device
        replace(module, name, new._map(lambda part: part.detach().to(device, copy=not assign)))
    return used


def _overwrite(old: Tensor, new: QuantizedWeight) -> bool:
    """In place if it is stored alike, so that a captured CUDA graph stays valid."""
    if not isinstance(old, QuantizedWeight) or old.is_meta or new.is_meta or not old._is_like(new):
        return False
    old.copy_(new)
    return True


def _load_floats(module: Any, name: str, values: Tensor, assign: bool) -> None:
    """Only an empty weight quantizes them. Any other would round what was not asked to be."""
    old = getattr(module, name)
    _checkpoint.require_floats(values, tuple(old.shape))
    values = values.detach()
    if isinstance(old, QuantizedWeight):
        if old.is_meta and _parts.can_quantize_like(old._parts()):
            stored = values.mT if old._is_transposed else values
            new: WeightParts = _parts.quantize_like(stored, old._parts())
            replace(module, name, wrap(new, values.dtype, old._is_transposed))
            return
        if not old.is_meta and _are_its_values(values.to(old.device), old):
            return
        warnings.warn(
            "fewbits: a state_dict has other floats in place of a quantized weight, which now "
            "holds them as floats. To quantize them, load them before quantizing",
            stacklevel=1,
        )
    elif not assign:
        old.copy_(values)
        return
    values = values if assign else values.to(old.device, old.dtype, copy=True)
    module._parameters[name] = nn.Parameter(values.contiguous(), requires_grad=False)


def _are_its_values(values: Tensor, weight: QuantizedWeight) -> bool:
    """Exactly, once both are rounded to a dtype that they may have been saved in."""
    own = weight.float().dequantize()
    dtypes = dict.fromkeys((values.dtype, torch.bfloat16, torch.float16))
    return any(torch.equal(own.to(dtype).to(values.dtype), values) for dtype in dtypes)


class _Method:
    """One of the functions above as a method of one module, which it does not keep alive."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = weakref.ref(module), name

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module = self.module()
        inherited = getattr(type(module), self.name).__get__(module)
        return _METHODS[self.name](module, inherited, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self.module(), self.name)


_METHODS: dict[str, Any] = {
    "_apply": convert,
    "_save_to_state_dict": save,
    "_load_from_state_dict": load,
}


def extend(module: nn.Module) -> None:
    """For a module of another's class."""
    vars(module).update({name: _Method(module, name) for name in _METHODS})


def release(module: nn.Module) -> None:
    for name in _METHODS:
        if isinstance(vars(module).get(name), _Method):
            del vars(module)[name]
