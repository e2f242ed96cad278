"""Any parameter in any format: it is stored as codes, and decoded when its module reads it.

Pickles name Decoder and the three hooks.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fewbits import _checks
from fewbits._arrays.torch_adapter import torch_dtype
from fewbits._errors import FormatError
from fewbits._formats.layout import FOUR_BIT, Layout
from fewbits._ops import codec
from fewbits.torch import _checkpoint, _functions, _parts
from fewbits.torch._bitsandbytes.state import QuantState, is_4bit
from fewbits.torch._guard import Guard, undisturbed
from fewbits.torch._parts import Conversion, Scales, WeightParts, keep_bits, ordinary


class Decoder(nn.Module):
    """The parametrization from codes to floats."""

    is_transposed = False  # whether the module reads the codes' matrices the other way round

    def __init__(self, quant_state: QuantState | Scales) -> None:
        super().__init__()
        self.quant_state = quant_state
        self.dtype = getattr(quant_state, "dtype", None) or torch.float32
        # Within one call of the owner it decodes once: a loop over experts reads it for each.
        self.in_call = False
        self.decoded: Tensor | None = None
        self._guard = Guard()

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore: Any = super().__setstate__
        restore({"_guard": Guard()} | state)

    def forward(self, codes: Tensor) -> Tensor:
        values = self.decoded
        if values is None or not self.in_call:
            values = undisturbed(self, codes)
            if self.in_call:
                self.decoded = values
        return values

    def _compute(self, codes: Tensor) -> Tensor:
        values = _functions.dequantize(self.quant_state._pack(codes), self.dtype)
        return values.mT.contiguous() if self.is_transposed else values

    def _apply(self, fn: Conversion, recurse: bool = True) -> Decoder:
        with self._guard:
            self.dtype, self.decoded = fn(torch.empty(0, dtype=self.dtype)).dtype, None
            self.quant_state = self.quant_state._map(lambda part: keep_bits(fn, part))
        return self


class _Chain(parametrize.ParametrizationList):
    """Keeps the codes from casts, which reach integers too through `Module.type`."""

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        apply: Any = super()._apply
        decoder: Any = self[0]
        codes = self.original
        with decoder._guard:
            return apply(lambda t: keep_bits(fn, t) if t is codes else fn(t), recurse)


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

    Args:
        format, blocksize, nested, method: As in `fewbits.quantize`.

    Raises:
        TypeError: The attribute is not an nn.Parameter of floats.
        ValueError: It is parametrized already, or holds NaN or infinity.
    """
    _checks.choice("quantize_parameter: format", format, FOUR_BIT)
    values = parameter_of(module, name).data
    q = codec.quantize(values, format, blocksize=blocksize, nested=nested, method=method)
    hold(module, name, _parts.from_tensor(q))


def parameter_of(module: nn.Module, name: str) -> nn.Parameter:
    if parametrize.is_parametrized(module, name):
        raise ValueError(f"{name!r} of {type(module).__name__} is already parametrized")
    found = getattr(module, name)
    if not isinstance(found, nn.Parameter):
        raise TypeError(f"{name!r} must be an nn.Parameter, not {type(found).__name__}")
    return found


def hold(module: nn.Module, name: str, weight: WeightParts) -> None:
    """Makes `weight`, uncopied, the value of a parameter of floats or of one that is quantized."""
    layout, codes = Layout.from_text(weight.layout), _as_codes(weight)
    state = QuantState._from_parts(weight) if is_4bit(layout) else Scales(weight)
    decoder = decoder_of(module, name)
    if decoder is None:
        old = parameter_of(module, name)
        if old.is_floating_point():
            _checkpoint.require_shape(weight, tuple(old.shape))
        dtype = old.dtype if old.is_floating_point() else torch_dtype(layout.dtype)
        attach(module, name, codes, state).dtype = dtype
        return
    chain: Any = module.parametrizations
    with decoder._guard:
        _checkpoint.require_shape(weight, decoder.quant_state._pack(codes).shape)
        old = chain[name].original
        if old.is_meta or codes.is_meta or old.is_inference():
            chain[name].original = nn.Parameter(codes, requires_grad=False)
        else:
            old.data = codes
        decoder.quant_state, decoder.decoded = state, None


def attach(module: Any, name: str, codes: Tensor, state: QuantState | Scales) -> Decoder:
    decoder = Decoder(state)
    module._parameters[name] = nn.Parameter(_as_codes(state._pack(codes)), requires_grad=False)
    parametrize.register_parametrization(module, name, decoder, unsafe=True)
    module.parametrizations[name].__class__ = _Chain
    # Partials of plain functions, so that a deep copy's hooks act on the copy.
    module.register_forward_pre_hook(functools.partial(_mark_call, name, True))
    module.register_forward_hook(functools.partial(_mark_call, name, False), always_call=True)
    module._register_state_dict_hook(functools.partial(_save, name))
    module._register_load_state_dict_pre_hook(functools.partial(_load, name), with_module=True)
    return decoder


def _as_codes(weight: WeightParts) -> Tensor:
    """As the integers that they are, whichever dtype they posed as."""
    shape, dtype = Layout.from_text(weight.layout).parts()["codes"]
    return ordinary(weight.parts[0].detach().reshape(-1).view(torch_dtype(dtype)).view(shape))


def decoder_of(module: Any, name: str) -> Decoder | None:
    """None if the parametrization was removed, which leaves the hooks behind."""
    chains = module._modules.get("parametrizations")
    chain = None if chains is None else chains._modules.get(name)
    first = None if chain is None else chain._modules.get("0")
    return first if isinstance(first, Decoder) else None


def parts_of(module: Any, name: str) -> WeightParts | None:
    """None once it is decoded, or if another parametrization changes the decoded values."""
    decoder = decoder_of(module, name)
    if decoder is None:
        return None
    chain = module._modules["parametrizations"]._modules[name]
    return decoder.quant_state._pack(chain.original) if len(chain._modules) == 1 else None


def decode_all(module: nn.Module) -> None:
    """Turns the module's quantized parameters back into floats."""
    for name in list(getattr(module, "parametrizations", ())):
        if decoder_of(module, name) is not None:
            values = getattr(module, name)
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)
            setattr(module, name, nn.Parameter(values, requires_grad=False))


def _mark_call(name: str, in_call: bool, module: nn.Module, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    decoder = decoder_of(module, name)
    if decoder is not None:
        decoder.__dict__.update(in_call=in_call, decoded=None)


def _save(name: str, module: nn.Module, entries: dict[str, Any], prefix: str, _: object) -> None:
    decoder = decoder_of(module, name)
    if decoder is not None:
        codes = entries[prefix + name] = entries.pop(f"{prefix}parametrizations.{name}.original")
        entries.update(_checkpoint.write(prefix + name, decoder.quant_state._pack(codes)))


@torch.no_grad()
def _load(
    name: str, module: Any, entries: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    decoder, key, errors = decoder_of(module, name), prefix + name, rest[-1]
    if decoder is None or key not in entries:
        return
    chain, data = module.parametrizations[name], entries[key]
    used = [each for each in entries if each.startswith(f"{key}.")]
    with decoder._guard:
        old = decoder.quant_state._pack(chain.original)
        assign = metadata.get("assign_to_params_buffers", False) or chain.original.is_meta
        try:
            new, used = _checkpoint.read(entries, key, old)
            device = data.device if assign else chain.original.device
            if new is None:
                new = _parts.quantize_like(data.to(device), old)
            _checkpoint.require_shape(new, old.shape)
            if assign or not _checkpoint.overwrite(old, new):
                parts = [part.to(device, copy=not assign) for part in new.parts]
                hold(module, name, WeightParts(parts, new.layout))
        except (FormatError, TypeError, ValueError) as error:
            errors.append(f"{key}: {error}")
        decoder.decoded = None
    for each in (key, *used):
        entries.pop(each, None)
    entries[f"{prefix}parametrizations.{name}.original"] = chain.original
