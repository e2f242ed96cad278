"""Any parameter in any format: it is stored as codes, and decoded when its module reads it.

Pickles name Decoder and the three hooks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fewbits import _checks
from fewbits._arrays.torch_adapter import torch_dtype
from fewbits._errors import FormatError
from fewbits._formats.layout import FOUR_BIT, Layout
from fewbits._ops import codec
from fewbits._ops.products import Product
from fewbits.torch import _checkpoint, _functions, _parts
from fewbits.torch._bitsandbytes.state import QuantState, is_4bit
from fewbits.torch._guard import Guard, undisturbed
from fewbits.torch._parts import Conversion, Scales, WeightParts, keep_bits, ordinary


class LowRank(NamedTuple):
    """An adapter on E experts: each one's weight gains scaling * up[:, :, e] @ down[e]."""

    down: Tensor  # (E, rank, inputs)
    up: Tensor  # (outputs, rank, E)
    scaling: float
    inputs_last: bool  # in the parameter as its module reads it

    def delta(self) -> Tensor:
        delta = torch.einsum("ore,eri->eoi", self.up, self.down) * self.scaling
        return delta if self.inputs_last else delta.mT

    def product(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Each row meets every expert's `down`, and keeps its own: nothing waits for the GPU."""
        index = torch.arange(len(rows), device=rows.device)[:, None]
        is_own = (offsets[:-1] <= index) & (index < offsets[1:])
        hidden = rows.to(self.down.dtype) @ self.down.flatten(0, 1).T
        hidden = hidden.view(len(rows), *self.down.shape[:2]) * is_own[:, :, None]
        return (hidden.mT.flatten(1) * self.scaling) @ self.up.flatten(1).T


class Decoder(nn.Module):
    """The parametrization from codes to floats."""

    is_transposed = False  # whether the module reads the codes' matrices the other way round
    adapters: tuple[LowRank, ...] = ()  # while PEFT's wrapper calls the module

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
        values = values.mT.contiguous() if self.is_transposed else values
        for adapter in self.adapters:
            values = values + adapter.delta().to(values.dtype)
        return values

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
        module: Its owner.
        name: The attribute that holds it.
        format: As in `fewbits.quantize`.
        blocksize: As in `fewbits.quantize`.
        nested: As in `fewbits.quantize`.
        method: As in `fewbits.quantize`.

    Raises:
        TypeError: The attribute is not an nn.Parameter of floats.
        ValueError: It is parametrized already, or holds NaN or infinity.

    Examples:
        >>> import torch
        >>> layer = torch.nn.Conv1d(8, 8, 4)
        >>> fb.torch.quantize_parameter(layer, "weight")
        >>> "weight.absmax" in layer.state_dict()
        True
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


def quantized_names(module: nn.Module) -> list[str]:
    chains = module._modules.get("parametrizations")
    return [] if chains is None else [n for n in chains._modules if decoder_of(module, n)]


def stored_parts(module: Any, name: str) -> WeightParts:
    chain = module._modules["parametrizations"]._modules[name]
    weight: WeightParts = chain._modules["0"].quant_state._pack(chain.original)
    return weight


def is_plain(module: Any, name: str) -> bool:
    """Not once it is decoded, nor if another parametrization changes the decoded values."""
    return decoder_of(module, name) is not None and len(module.parametrizations[name]) == 1


def parts_of(module: Any, name: str) -> WeightParts | None:
    """None unless the parameter's value is just what its codes say."""
    if not is_plain(module, name) or module.parametrizations[name]._modules["0"].adapters:
        return None
    return stored_parts(module, name)


def multiply_grouped(
    module: Any, name: str, rows: Tensor, offsets: Tensor, inputs_last: bool
) -> Tensor:
    """Rows sorted by expert times a plain stack of experts, with its adapters, from its codes."""
    decoder: Any = decoder_of(module, name)
    product = Product(inputs_last == decoder.is_transposed, True, 0.0, False)
    if torch.compiler.is_dynamo_compiling():
        y = _functions.multiply(rows, stored_parts(module, name), None, product, offsets)
    else:
        with decoder._guard.lock:
            y = _functions.multiply(rows, stored_parts(module, name), None, product, offsets)
    for adapter in decoder.adapters:
        y = y + adapter.product(rows, offsets).to(y.dtype)
    return y


@contextlib.contextmanager
def posing_as_floats(module: Any) -> Iterator[None]:
    """For code that looks over a module's own parameters. They have no values meanwhile."""
    chains, kind, own = module.parametrizations, type(module), dict(module._parameters)
    stand_ins = {}
    for name, chain in chains.items():
        decoder = decoder_of(module, name)
        if decoder is None:
            stand_ins[name] = getattr(module, name).detach()
        else:
            zero = chain.original.new_zeros((), dtype=decoder.dtype)
            values = zero.expand(stored_parts(module, name).shape)
            stand_ins[name] = values.mT if decoder.is_transposed else values
    module.__class__ = kind.__bases__[0]
    del module._modules["parametrizations"]
    module._parameters.update({n: nn.Parameter(v, False) for n, v in stand_ins.items()})
    try:
        yield
    finally:
        module.__class__, module._parameters = kind, own
        module._modules["parametrizations"] = chains


def decode_all(module: nn.Module) -> None:
    """Turns the module's quantized parameters back into floats."""
    for name in quantized_names(module):
        values = getattr(module, name)
        # A deep copy shares its class with the original, from which this removes the property.
        kind = type(module)
        module.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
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
