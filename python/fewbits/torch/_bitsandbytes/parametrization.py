"""bitsandbytes' way to quantize any parameter: raw codes, under a parametrization that decodes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fewbits._errors import FormatError
from fewbits.torch import _checkpoint, _functions, _parts
from fewbits.torch._bitsandbytes.state import QuantState
from fewbits.torch._parts import Conversion, WeightParts, keep_bits, ordinary
from fewbits.torch._subclass import wrap


class Decoder(nn.Module):
    """From codes to floats."""

    is_transposed = False  # whether the module reads the codes' matrices the other way round
    # Within one call of the owner it decodes once: a loop over experts reads it for each.
    in_call = False
    decoded: Tensor | None = None

    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.quant_state = quant_state
        self.dtype = quant_state.dtype or torch.float32

    def forward(self, codes: Tensor) -> Tensor:
        values = self.decoded
        if values is None or not self.in_call:
            values = _functions.dequantize(self.quant_state._pack(codes), self.dtype)
            values = values.mT.contiguous() if self.is_transposed else values
            if self.in_call:
                self.decoded = values
        return values

    def _apply(self, fn: Conversion, recurse: bool = True) -> Decoder:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        self.quant_state = self.quant_state._map(lambda part: keep_bits(fn, part))
        return self


class Chain(parametrize.ParametrizationList):
    """Keeps the codes from casts, which reach integers too through `Module.type`."""

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        apply: Any = super()._apply
        codes = self.original
        return apply(lambda t: keep_bits(fn, t) if t is codes else fn(t), recurse)


def attach(module: Any, name: str, codes: Tensor, state: QuantState) -> None:
    module._parameters[name] = nn.Parameter(_as_bytes(codes), requires_grad=False)
    parametrize.register_parametrization(module, name, Decoder(state), unsafe=True)
    module.parametrizations[name].__class__ = Chain
    # Partials of plain functions, so that a deep copy's hooks act on the copy.
    module.register_forward_pre_hook(functools.partial(mark_call, name, True))
    module.register_forward_hook(functools.partial(mark_call, name, False), always_call=True)
    module._register_state_dict_hook(functools.partial(save, name))
    module._register_load_state_dict_pre_hook(functools.partial(load, name), with_module=True)


def _as_bytes(codes: Tensor) -> Tensor:
    return ordinary(codes.detach().reshape(-1, 1).view(torch.uint8).view(-1, 1))


def decoder_of(module: Any, name: str) -> Decoder | None:
    """None if the parametrization was removed, which leaves the hooks behind."""
    chains = module._modules.get("parametrizations")
    chain = None if chains is None else chains._modules.get(name)
    first = None if chain is None else chain._modules.get("0")
    return first if isinstance(first, Decoder) else None


def quantized_names(module: nn.Module) -> list[str]:
    chains = module._modules.get("parametrizations")
    return [] if chains is None else [n for n in chains._modules if decoder_of(module, n)]


def stored_parts(module: Any, name: str) -> WeightParts:
    chain = module._modules["parametrizations"]._modules[name]
    weight: WeightParts = chain._modules["0"].quant_state._pack(chain.original)
    return weight


def remove(module: Any, name: str) -> Tensor:
    """Returns the parameter's value, which is still quantized unless something else changed it."""
    decoder: Any = decoder_of(module, name)
    value: Tensor = wrap(stored_parts(module, name), decoder.dtype, decoder.is_transposed)
    if len(module.parametrizations[name]) > 1:
        value = getattr(module, name)
    # A deep copy shares its class with the original, from which this removes the property.
    kind = type(module)
    module.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
    parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    return value


def mark_call(name: str, in_call: bool, module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and (decoder := decoder_of(module, name)) is not None:
        decoder.__dict__.update(in_call=in_call, decoded=None)


def save(name: str, module: nn.Module, entries: dict[str, Any], prefix: str, _: object) -> None:
    decoder = decoder_of(module, name)
    if decoder is not None:
        codes = entries[prefix + name] = entries.pop(f"{prefix}parametrizations.{name}.original")
        entries.update(_checkpoint.write(prefix + name, decoder.quant_state._pack(codes)))


@torch.no_grad()
def load(
    name: str, module: Any, entries: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    decoder, key, errors = decoder_of(module, name), prefix + name, rest[-1]
    if decoder is None or key not in entries:
        return
    chain, data = module.parametrizations[name], entries[key]
    used = [each for each in entries if each.startswith(f"{key}.")]
    old = stored_parts(module, name)
    assign = metadata.get("assign_to_params_buffers", False) or chain.original.is_meta
    try:
        new, used = _checkpoint.read(entries, key, old.layout)
        device = data.device if assign else chain.original.device
        if new is None:
            new = _parts.quantize_like(data.to(device), old)
        _checkpoint.require_shape(new, old.shape)
        if assign or not _checkpoint.overwrite(old, new):
            parts = [part.to(device, copy=not assign) for part in new.parts]
            decoder.quant_state = QuantState._from_parts(WeightParts(parts, new.layout))
            chain.original = nn.Parameter(_as_bytes(parts[0]), requires_grad=False)
    except (FormatError, TypeError, ValueError) as error:
        errors.append(f"{key}: {error}")
    for each in (key, *used):
        entries.pop(each, None)
    entries[f"{prefix}parametrizations.{name}.original"] = chain.original
