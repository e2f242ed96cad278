"""QuantizedWeight: a quantized tensor that PyTorch takes for the floats that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass

from fewbits import _tensor
from fewbits._arrays.torch_adapter import CODES, torch_dtype
from fewbits._files.models import INPUT_SCALE
from fewbits._formats.layout import Layout
from fewbits._tensor import QuantizedTensor
from fewbits.torch import _functions, _parts
from fewbits.torch._parts import Pair, WeightParts, ordinary
from fewbits.torch._read_only import ReadOnly, View, aten

_DATA: Any = torch._C.TensorBase.data
_REQUIRES_GRAD: Any = torch._C.TensorBase.requires_grad

# `_shortcuts` fills these: by PyTorch's operators, and by the functions that layers call.
SHORTCUTS: dict[Any, Any] = {}
LAYERS: dict[Any, Any] = {}


class Packed(ReadOnly):
    """Moving it moves its parts. Casting it changes only the dtype that it is read in."""

    def _shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is aten._to_copy.default:
            dtype = kwargs.get("dtype") or self.dtype
            if dtype not in (*CODES, torch.float64):
                return None
            if kwargs.get("memory_format") == torch.contiguous_format and not self.is_contiguous():
                return None
            device, is_cast = kwargs.get("device") or self.device, dtype != self.dtype
            options = {"non_blocking": kwargs.get("non_blocking", False), "copy": not is_cast}
            return self._map(lambda part: part.to(device, **options), dtype)
        if func is aten._pin_memory.default:
            return self._map(Tensor.pin_memory)
        if func is aten.is_pinned.default:
            return self.is_pinned()
        return super()._shortcut(func, args, kwargs)


class QuantizedWeight(Packed):
    """The weight of a quantized layer, or a stack of experts: a frozen tensor of floats.

    It has the shape of the floats that it stands for, and holds only their codes and scales.
    Products and look-ups run from the codes, `to` moves them, and any other operation gets the
    decoded values. An edit in place raises a RuntimeError.

    `QuantizedWeight(data)` takes another one, or a QuantizedTensor, whose memory it shares if that
    is PyTorch's or NumPy's. `requires_grad` must be False, as codes cannot be trained.

    Raises:
        TypeError: `data` is neither of those.

    Examples:
        >>> import torch
        >>> weight = fb.torch.QuantizedWeight(fb.quantize(torch.ones(8, 64)))
        >>> weight.shape, weight.dtype, weight.nbytes
        (torch.Size([8, 64]), torch.float32, 288)
        >>> (torch.ones(64) @ weight.T)[0], weight.sum()
        (tensor(64.), tensor(512.))
    """

    __module__ = "fewbits.torch"

    _facts = ("_layout", "_stored", "_is_llm_int8", "_is_transposed")
    _layout: str  # as text
    _stored: tuple[str, ...]  # the names of the layout's parts
    _is_llm_int8: bool
    _is_transposed: bool  # whether its last two axes are the layout's, swapped
    codes: Tensor
    scales: Tensor
    # Some AWQ and ModelOpt checkpoints multiply the layout's columns by factors.
    pre_quant_scale: Tensor | None = None

    def __new__(
        cls, data: QuantizedTensor | QuantizedWeight, requires_grad: bool = False
    ) -> QuantizedWeight:
        if not isinstance(data, QuantizedWeight):
            q = _tensor.require("QuantizedWeight: data", data)
            data = wrap(_parts.from_tensor(q), torch_dtype(q.dtype))
        return as_parameter(data._alias()).requires_grad_(requires_grad)

    def _parts(self) -> WeightParts:
        return WeightParts(*pair_of(self))

    def _holding(
        self, weight: WeightParts, strides: Sequence[int] | None = None
    ) -> QuantizedWeight:
        """One like it, with other codes and scales."""
        return wrap(weight, self.dtype, self._is_transposed, self.pre_quant_scale, strides)

    def _widened(self) -> QuantizedWeight:
        """With codes of 4 or 8 bits."""
        return self._holding(_parts.widened(self._parts()), self.stride())

    def _is_like(self, other: QuantizedWeight) -> bool:
        return (self._names, self._described()) == (other._names, other._described())

    def dequantize(self) -> Tensor:
        values = finish(self, _functions.dequantize(self._parts(), decoded_dtype(self)))
        values = values.mT if self._is_transposed else values
        if values.stride() == self.stride():
            return values
        return values.new_empty_strided(self.shape, self.stride()).copy_(values)

    def _shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in SHORTCUTS:
            return SHORTCUTS[func](*args, **kwargs)
        return super()._shortcut(func, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A layer with a forward of another's, as Gemma's embedding has, is spared the dispatcher.
        if func in LAYERS and len(args) > 1 and type(weight := args[1]) is QuantizedWeight:
            with DisableTorchFunctionSubclass():
                is_plain = weight.ndim == 2 and not (weight._is_transposed or weight.requires_grad)
                if is_plain and (y := LAYERS[func](*args, **(kwargs or {}))) is not None:
                    return y
        return super().__torch_function__(func, types, args, kwargs)

    @property
    def data(self) -> Tensor:
        with DisableTorchFunctionSubclass():
            alias: Tensor = _DATA.__get__(self)
        return alias

    @data.setter
    def data(self, new: Tensor) -> None:
        """Floats make it a plain tensor."""
        with DisableTorchFunctionSubclass(), torch.inference_mode(False):
            if isinstance(new, QuantizedWeight) and new.is_meta == self.is_meta:
                _DATA.__set__(self, new)
                own = (*new._names, *new._facts, "_names", INPUT_SCALE)
                held = {name: getattr(new, name) for name in own}
                for name in set(self._names) - held.keys():  # of another format
                    del vars(self)[name]
                vars(self).update(held)
                return
            new = new.dequantize() if isinstance(new, View) else ordinary(new.detach())
            try:
                torch.utils.swap_tensors(self, nn.Parameter(new, False))  # type: ignore[no-untyped-call]
            except RuntimeError as error:
                raise RuntimeError(
                    "a quantized weight cannot take this `data` while a view or a compiled graph "
                    "refers to it: give its module a new nn.Parameter"
                ) from error

    @property
    def requires_grad(self) -> bool:
        with DisableTorchFunctionSubclass():
            found: bool = _REQUIRES_GRAD.__get__(self)
        return found

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and isinstance(self, nn.Parameter):
            raise RuntimeError(
                "a quantized weight cannot be trained: add an adapter, or decode it with "
                "fewbits.torch.dequantize_model"
            )
        with DisableTorchFunctionSubclass():
            _REQUIRES_GRAD.__set__(self, wanted)

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeight:
        self.requires_grad = requires_grad
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        format, shape = Layout.from_text(self._layout).format, tuple(self.shape)
        return (
            f"QuantizedWeight({format!r}, shape={shape}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        parts = {name: getattr(self, name) for name in self._names}
        options = self.dtype, self._is_transposed, self.stride(), isinstance(self, nn.Parameter)
        return _unpickle, (parts, self._layout, *options)


# The compiler looks into a function, but would put a tensor's method in its graph whole.


def pair_of(weight: QuantizedWeight) -> Pair:
    names = weight._stored
    if len(names) == 2:
        return (weight.codes, weight.scales), weight._layout
    if len(names) == 3:
        return (weight.codes, weight.scales, getattr(weight, names[2])), weight._layout
    return [*map(getattr, (weight,) * len(names), names)], weight._layout


def rows_of(weight: QuantizedWeight, indices: Tensor) -> Tensor:
    """Of a matrix that is not transposed."""
    with DisableTorchFunctionSubclass():
        dtype = weight.dtype
        if dtype in CODES and weight.pre_quant_scale is None:
            return _functions.embedding(indices, pair_of(weight), dtype)
        return finish(weight, _functions.embedding(indices, pair_of(weight), torch.float32))


def decoded_dtype(weight: QuantizedWeight) -> torch.dtype:
    is_direct = weight.dtype in CODES and weight.pre_quant_scale is None
    return weight.dtype if is_direct else torch.float32


def finish(weight: QuantizedWeight, values: Tensor) -> Tensor:
    factors = weight.pre_quant_scale
    values = values if factors is None else values * factors
    return values if values.dtype is weight.dtype else values.to(weight.dtype)


def wrap(
    weight: WeightParts,
    dtype: torch.dtype,
    is_transposed: bool = False,
    input_scale: Tensor | None = None,
    strides: Sequence[int] | None = None,
) -> QuantizedWeight:
    """It shares the parts, whose codes may pose as any dtype and shape."""
    layout, parts = Layout.from_text(weight.layout), {}
    for (name, (size, kind)), part in zip(layout.parts().items(), weight.parts, strict=True):
        part = ordinary(part.detach() if type(part) is nn.Parameter else part)
        if (part.shape, part.dtype) != (size, torch_dtype(kind)) and part.numel():
            part = ordinary(part.reshape(-1).view(torch_dtype(kind)).view(size).detach())
        parts[name] = part
    facts = weight.layout, tuple(parts), layout.is_llm_int8, is_transposed
    if input_scale is not None:
        parts[INPUT_SCALE] = ordinary(input_scale.to(parts["codes"].device, torch.float32))
    shape = swapped(layout.shape) if is_transposed else layout.shape
    return QuantizedWeight._make(parts, facts, shape, dtype, strides)


def as_parameter(weight: QuantizedWeight) -> QuantizedWeight:
    vars(weight)["_is_param"] = True  # which is how nn.Parameter marks a subclass
    return weight


def _unpickle(
    parts: dict[str, Tensor],
    layout: str,
    dtype: torch.dtype,
    is_transposed: bool,
    strides: tuple[int, ...],
    is_parameter: bool,
) -> QuantizedWeight:
    stored = WeightParts([parts[name] for name in Layout.from_text(layout).parts()], layout)
    weight = wrap(stored, dtype, is_transposed, parts.get(INPUT_SCALE), strides)
    return as_parameter(weight) if is_parameter else weight


torch.serialization.add_safe_globals([_unpickle])


def swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return *sizes[:-2], sizes[-1], sizes[-2]
