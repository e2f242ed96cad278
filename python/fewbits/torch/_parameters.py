"""Parameters that quantize themselves when they are first sent to a device.

transformers, PEFT and accelerate know them by class name and rebuild one as
`cls(data, **old.__dict__)`, so every attribute is also an argument of the constructor.
"""

from __future__ import annotations

import copy
import importlib
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fewbits import _checks
from fewbits._formats.layout import FOUR_BIT
from fewbits.torch import _packed
from fewbits.torch._state import QuantState, stationary, store

Conversion = Callable[[Tensor], Tensor]
_Self = TypeVar("_Self", bound="QuantizingParameter")


def keep_bits(convert: Conversion, tensor: Tensor) -> Tensor:
    """Moves a tensor as `convert` would, but never casts it: that would destroy codes or scales."""
    probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    return convert(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)


class QuantizingParameter(nn.Parameter):
    """Holds floats until it is quantized, and codes afterwards."""

    def _is_pending(self) -> bool:
        """Whether it holds floats that are meant to be quantized."""
        raise NotImplementedError

    def _holds_codes(self) -> bool:
        raise NotImplementedError

    def _encode(self, values: Tensor) -> None:
        raise NotImplementedError

    def _move_scales(self, convert: Conversion) -> None:
        raise NotImplementedError

    def _quantize(self, values: Tensor) -> None:
        # Under inference mode the codes could never serve in training.
        with torch.inference_mode(False), torch.no_grad():
            self._encode(values)

    def _hold(self, codes: Tensor) -> None:
        self.requires_grad = False
        self.grad = None
        self.data = codes

    def _with_data(self: _Self, data: Tensor) -> _Self:
        """Another parameter with the same attributes."""
        twin = type(self)(data, self.requires_grad)
        twin.__dict__.update(self.__dict__)
        return twin

    def to(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        """Naming a device quantizes floats, in place. Codes are moved, and never cast."""
        options = {name: value for name, value in kwargs.items() if name != "copy"}
        device = torch._C._nn._parse_to(*args, **options)[0]

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(*args, **kwargs)

        data = self.data
        moved = keep_bits(convert, data) if self._holds_codes() else convert(data)
        if self._is_pending() and device is not None and not moved.is_meta:
            self._quantize(moved)
            return self
        if moved is data:
            return self
        twin = self._with_data(moved)
        twin._move_scales(convert)
        return twin

    def cpu(self: _Self, memory_format: torch.memory_format = torch.preserve_format) -> _Self:
        return self.to("cpu")

    def cuda(
        self: _Self,
        device: torch.device | int | str | None = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> _Self:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        twin = memo[id(self)] = type(self)(self.data.clone(), self.requires_grad)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.data, self.requires_grad), self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def _from_state(name: str) -> property:
    return property(operator.attrgetter(f"quant_state.{name}"))


class Params4bit(QuantizingParameter):
    """An NF4 or FP4 weight: packed codes as its data, and the rest in `quant_state`."""

    __module__ = "fewbits.torch"

    quant_state: QuantState | None
    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_storage: torch.dtype
    bnb_quantized: bool
    module = None  # a layer asks its weight for the state, so no cycle keeps the two alive

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: nn.Module | None = None,
        bnb_quantized: bool = False,
        **kwargs: object,
    ) -> Params4bit:
        data = torch.empty(0) if data is None else data.detach()
        if not isinstance(quant_storage, torch.dtype):
            raise TypeError(f"quant_storage must be a torch.dtype, not {quant_storage!r}")
        if quant_state is not None and _are_values(data, quant_state, bnb_quantized):
            quant_state = None
        trainable = requires_grad and quant_state is None and data.is_floating_point()
        self = Tensor._make_subclass(cls, data, trainable)
        self.blocksize = 64 if blocksize is None else blocksize
        self.compress_statistics = compress_statistics
        self.quant_type = _checks.choice("quant_type", quant_type, FOUR_BIT)
        self.quant_storage = quant_storage
        self.quant_state = None
        self.bnb_quantized = False
        if quant_state is not None:
            self._adopt(quant_state)
        return self

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: torch.device | str | int = "cuda",
        module: nn.Module | None = None,
        **kwargs: object,
    ) -> Params4bit:
        """From saved codes and the entries saved beside them."""
        data = data.to(device)
        state = QuantState.from_dict(quantized_stats, None if data.is_meta else data.device)
        state._check(data)
        return cls(data, quant_state=state, bnb_quantized=True)

    # torch.distributed.checkpoint follows each key of a state_dict as a chain of attributes.
    absmax = _from_state("absmax")
    code = _from_state("code")
    quant_map = _from_state("code")
    offset = _from_state("offset")
    state2 = _from_state("state2")
    nested_absmax = _from_state("state2.absmax")
    nested_blocksize = _from_state("state2.blocksize")
    nested_quant_map = _from_state("state2.code")
    nested_dtype = _from_state("state2.dtype")
    nested_offset = _from_state("offset")

    def _adopt(self, state: QuantState) -> None:
        self.quant_state = state
        self.blocksize = state.blocksize or self.blocksize
        self.quant_type = state.quant_type or self.quant_type
        self.compress_statistics = state.nested
        self.quant_storage = self.dtype
        self.bnb_quantized = True

    def _is_pending(self) -> bool:
        return self.quant_state is None and self.is_floating_point()

    def _holds_codes(self) -> bool:
        return not self._is_pending()

    def _encode(self, values: Tensor) -> None:
        codes, state = QuantState._quantize(
            values, self.quant_type, blocksize=self.blocksize, nested=self.compress_statistics
        )
        self._hold(store(codes, self.quant_storage))
        self._adopt(state)

    def _move_scales(self, convert: Conversion) -> None:
        # accelerate parks codes on the meta device and brings back only them.
        if self.quant_state is not None and not self.is_meta:
            self.quant_state = self.quant_state._map(lambda part: keep_bits(convert, part))


def _are_values(data: Tensor, state: QuantState, said_to_be_codes: bool) -> bool:
    """Whether `data` is a new weight that came with the attributes of an old one."""
    if not data.is_floating_point() or state.shape is None:
        return False
    fits = data.nbytes == (math.prod(state.shape) + 1) // 2
    return data.shape == state.shape or not (fits or said_to_be_codes)


class Int8Params(QuantizingParameter):
    """An LLM.int8 weight: codes as its data, and each row's scale in `SCB`.

    With `has_fp16_weights` it stays a trainable matrix of floats.
    """

    __module__ = "fewbits.torch"

    SCB: Tensor | None = None  # transformers deletes the attribute of an instance
    has_fp16_weights: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = True,
        has_fp16_weights: bool = False,
        CB: Tensor | None = None,
        SCB: Tensor | None = None,
        **kwargs: object,
    ) -> Int8Params:
        data = CB if data is None else data
        data = torch.empty(0) if data is None else data.detach()
        floats = data.is_floating_point()
        self = Tensor._make_subclass(cls, data, requires_grad and floats)
        self.has_fp16_weights = has_fp16_weights
        self.SCB = None if floats or SCB is None else stationary(SCB)
        return self

    @property
    def CB(self) -> Tensor | None:
        """The codes, which are the parameter's own data."""
        return self.data if self._holds_codes() else None

    @CB.setter
    def CB(self, codes: Tensor | None) -> None:
        if codes is not None:
            self._hold(codes)

    def _is_pending(self) -> bool:
        return self.is_floating_point() and not self.has_fp16_weights

    def _holds_codes(self) -> bool:
        return not self.is_floating_point()

    def _encode(self, values: Tensor) -> None:
        weight = _packed.quantize(values, "int8")
        self._hold(weight.codes)
        self.SCB = stationary(weight.scales)

    def _move_scales(self, convert: Conversion) -> None:
        if self.SCB is not None and not self.is_meta:
            self.SCB = stationary(keep_bits(convert, self.SCB))


# Older compilers take a subclass for a tensor only if they are told to.
if torch.__version__ < "2.8":
    _traceable = importlib.import_module("torch._dynamo.config").traceable_tensor_subclasses
    _traceable.update((Params4bit, Int8Params))
