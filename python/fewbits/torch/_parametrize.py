"""Any parameter in 4 bits: it is stored as codes, and decoded when its module reads it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fewbits import _checks
from fewbits._errors import FormatError
from fewbits._formats.layout import FOUR_BIT
from fewbits.torch import _functions
from fewbits.torch._parameters import Conversion, keep_bits
from fewbits.torch._state import QuantState, is_saved_key


class Decoder(nn.Module):
    """The parametrization from codes to floats."""

    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.quant_state = quant_state
        self.dtype = quant_state.dtype or torch.float32
        # Within one call of the owner it decodes once: a loop over experts reads it for each.
        self.in_call = False
        self.decoded: Tensor | None = None

    def forward(self, codes: Tensor) -> Tensor:
        if self.decoded is not None:
            return self.decoded
        values = _functions.dequantize(self.quant_state._pack(codes), self.dtype)
        if self.in_call:
            self.decoded = values
        return values

    def _apply(self, fn: Conversion, recurse: bool = True) -> Decoder:
        device = self.quant_state.absmax.device
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=device)).dtype
        self.quant_state = self.quant_state._map(lambda part: keep_bits(fn, part))
        return self


def quantize_parameter(
    module: nn.Module,
    name: str,
    format: str = "nf4",
    *,
    blocksize: int | None = None,
    nested: bool = False,
    method: str = "absmax",
) -> None:
    """Freezes the parameter `name` of `module` and stores it in 4 bits, whatever its shape.

    Reading the attribute gives its decoded values. The state_dict has the keys of a 4-bit weight.
    """
    _checks.choice("quantize_parameter: format", format, FOUR_BIT)
    values = parameter_of(module, name).data
    options = {"blocksize": blocksize, "nested": nested, "method": method}
    attach(module, name, *QuantState._quantize(values, format, **options))


def parameter_of(module: nn.Module, name: str) -> nn.Parameter:
    if parametrize.is_parametrized(module, name):
        raise ValueError(f"{name!r} of {type(module).__name__} is already parametrized")
    found = getattr(module, name)
    if not isinstance(found, nn.Parameter):
        raise TypeError(f"{name!r} must be an nn.Parameter, not {type(found).__name__}")
    return found


def attach(module: nn.Module, name: str, codes: Tensor, state: QuantState) -> None:
    setattr(module, name, nn.Parameter(_as_bytes(codes), requires_grad=False))
    parametrize.register_parametrization(module, name, Decoder(state), unsafe=True)
    # Partials of plain functions, so that a deep copy's hooks act on the copy.
    module.register_forward_pre_hook(functools.partial(_mark_call, name, True))
    module.register_forward_hook(functools.partial(_mark_call, name, False), always_call=True)
    hooks: Any = module
    hooks._register_state_dict_hook(functools.partial(_save, name))
    hooks._register_load_state_dict_pre_hook(functools.partial(_load, name), with_module=True)


def decode_all(module: nn.Module) -> None:
    """Turns the module's quantized parameters back into floats."""
    for name in list(getattr(module, "parametrizations", ())):
        if _decoder(module, name) is not None:
            values = getattr(module, name)
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)
            setattr(module, name, nn.Parameter(values, requires_grad=False))


def _as_bytes(codes: Tensor) -> Tensor:
    """Which no cast of the model touches."""
    return codes.detach().reshape(-1).view(torch.uint8).view(-1, 1)


def _decoder(module: Any, name: str) -> Decoder | None:
    """None if the parametrization was removed, which leaves the hooks behind."""
    chain = getattr(module, "parametrizations", None)
    first = chain[name][0] if chain is not None and name in chain else None
    return first if isinstance(first, Decoder) else None


def _mark_call(name: str, in_call: bool, module: nn.Module, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    decoder = _decoder(module, name)
    if decoder is not None:
        decoder.in_call, decoder.decoded = in_call, None


def _save(name: str, module: nn.Module, entries: dict[str, Any], prefix: str, _: object) -> None:
    decoder = _decoder(module, name)
    if decoder is not None:
        entries[prefix + name] = entries.pop(f"{prefix}parametrizations.{name}.original")
        for key, value in decoder.quant_state.as_dict(packed=True).items():
            entries[f"{prefix}{name}.{key}"] = value.detach()


def _load(name: str, module: Any, entries: dict[str, Any], prefix: str, *rest: Any) -> None:
    decoder, key, errors = _decoder(module, name), prefix + name, rest[-1]
    if decoder is None or key not in entries:
        return
    old, data = decoder.quant_state, entries.pop(key)
    original = module.parametrizations[name].original
    parts = [k[len(key) + 1 :] for k in entries if k.startswith(key + ".")]
    saved = {part: entries.pop(f"{key}.{part}") for part in parts if is_saved_key(part)}
    device = data.device if original.is_meta else original.device
    try:
        if not saved and data.is_floating_point():
            options = {"blocksize": old.blocksize, "nested": old.nested}
            data, state = QuantState._quantize(data.to(device), str(old.quant_type), **options)
        else:
            state = QuantState.from_dict(saved, None)
            state._check(data)
        if state.shape != old.shape:
            raise FormatError(f"it has shape {state.shape} but the module needs {old.shape}")
        decoder.quant_state = state._map(lambda part: part.to(device, copy=True))
    except (FormatError, TypeError, ValueError) as error:
        errors.append(f"{key}: {error}")
        data = original
    entries[f"{prefix}parametrizations.{name}.original"] = _as_bytes(data)
