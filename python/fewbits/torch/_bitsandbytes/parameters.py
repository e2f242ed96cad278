"""Parameters that quantize themselves when they are first sent to a device.

transformers, PEFT and accelerate know them by class name and rebuild one as
`cls(data, **old.__dict__)`, so every attribute is also an argument of the constructor.
"""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import threading
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fewbits import _checks
from fewbits._formats.layout import FOUR_BIT
from fewbits._ops import codec
from fewbits.torch._bitsandbytes.state import QuantState, store
from fewbits.torch._parts import Conversion, keep_bits, ordinary, stationary

# Held while floats become codes, so that a second thread does not take the codes for floats.
QUANTIZING = threading.RLock()

_Self = TypeVar("_Self", bound="QuantizingParameter")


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

    def _quantize(self: _Self, device: Any, dtype: torch.dtype | None = None) -> _Self:
        """Turns its floats into codes on a device. Subclasses of bitsandbytes' call this."""
        # Under inference mode the codes could never serve in training.
        with QUANTIZING, torch.inference_mode(False), torch.no_grad():
            if self._is_pending():
                self._encode(self.data.to(device, dtype))
        return self

    def _hold(self, codes: Tensor) -> None:
        self.requires_grad = False
        self.grad = None
        self.data = ordinary(codes)

    def _with_data(self: _Self, data: Tensor) -> _Self:
        """Another parameter with the same attributes."""
        trainable = self.requires_grad and data.is_floating_point()
        twin: _Self = Tensor._make_subclass(type(self), ordinary(data), trainable)
        twin.__dict__.update(self.__dict__)
        return twin

    def to(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        """Naming a device quantizes floats, in place. Codes are moved, and never cast."""
        options = {name: value for name, value in kwargs.items() if name != "copy"}
        device, dtype = torch._C._nn._parse_to(*args, **options)[:2]

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(*args, **kwargs)

        with QUANTIZING if self.is_floating_point() else contextlib.nullcontext():
            if self._is_pending() and device is not None and device.type != "meta":
                return self._quantize(device) if dtype is None else self._quantize(device, dtype)
            data, holds_codes = self.data, self._holds_codes()
        moved = keep_bits(convert, data) if holds_codes else convert(data)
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

    def xpu(
        self: _Self,
        device: torch.device | int | str | None = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> _Self:
        return self.to("xpu" if device is None else device, non_blocking=non_blocking)

    def __copy__(self: _Self) -> _Self:
        return self._with_data(self.data)

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        twin = memo[id(self)] = self._with_data(self.data.clone())
        twin.__dict__.update(copy.deepcopy(self._attributes(), memo))
        # It has the original's layer, unless that is being copied too.
        owner = memo.get(id(getattr(self, "module", None)))
        if isinstance(owner, nn.Module):
            twin.__dict__["module"] = weakref.ref(owner)
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.data, self.requires_grad), self._attributes()

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "module"}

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
            quant_state, bnb_quantized = None, False
        trainable = requires_grad and quant_state is None and data.is_floating_point()
        self = Tensor._make_subclass(cls, ordinary(data), trainable)
        self.blocksize = 64 if blocksize is None else blocksize
        self.compress_statistics = bool(compress_statistics)
        self.quant_type = _checks.choice("quant_type", quant_type, FOUR_BIT)
        self.quant_storage = quant_storage
        self.quant_state = None
        self.bnb_quantized = bnb_quantized
        self.module = module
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
        self = cls(data, quant_state=state, module=module, bnb_quantized=True)
        self._tell_module()
        return self

    @property
    def module(self) -> nn.Module | None:
        """Its layer. The reference is weak, so that no cycle keeps the memory of both alive."""
        reference = vars(self).get("module")
        module: nn.Module | None = reference() if type(reference) is weakref.ref else reference
        return module

    @module.setter
    def module(self, module: Any) -> None:
        vars(self)["module"] = weakref.ref(module) if isinstance(module, nn.Module) else module

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The chunks that sharding makes keep the attributes. All else gives plain tensors."""
        result = super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]
        if (func is torch.chunk or func is torch.split) and args and isinstance(args[0], cls):
            return tuple(args[0]._with_data(piece) for piece in result)
        return result

    def _tell_module(self) -> None:
        module: Any = self.module
        if module is not None:
            module.quant_state = self.quant_state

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
        if self.quant_state is not None or not self.is_floating_point():
            return False
        # Wrappers drop the state of codes that pose as floats. Those are a column, or a shard.
        return not (self.bnb_quantized and self.shape[1:] in ((), (1,)))

    def _holds_codes(self) -> bool:
        return not self._is_pending()

    def _encode(self, values: Tensor) -> None:
        codes, state = QuantState._quantize(
            values, self.quant_type, blocksize=self.blocksize, nested=bool(self.compress_statistics)
        )
        self._hold(store(codes, self.quant_storage))
        self._adopt(state)
        self._tell_module()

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
        self = Tensor._make_subclass(cls, ordinary(data), requires_grad and floats)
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
        parts = codec.quantize(values, "int8")._parts
        self._hold(parts["codes"])
        self.SCB = stationary(parts["scales"])

    def _move_scales(self, convert: Conversion) -> None:
        if self.SCB is not None and not self.is_meta:
            self.SCB = stationary(keep_bits(convert, self.SCB))
