"""Tensors of floats whose values are made each time that they are read, and cannot be edited.

A subclass holds plain tensors, its parts, and says how to make values of them. An operation that it
has no shortcut for runs on those values. A view of them is read-only too, as an edit would be lost.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, _pytree

from fewbits.torch._parts import Conversion, ordinary

aten = torch.ops.aten

_Self = TypeVar("_Self", bound="ReadOnly")

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALIASES = (aten.detach.default, aten.alias.default)
_READS_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like),
    *(aten.randn_like, aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones),
    aten.new_full,
}


class ReadOnly(Tensor):
    _names: tuple[str, ...]  # of the attributes that are its parts
    _facts: tuple[str, ...] = ()  # of the others that describe it, which are plain data

    @classmethod
    def _make(
        cls: type[_Self],
        parts: Mapping[str, Tensor],
        facts: Sequence[Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> _Self:
        device = next(iter(parts.values())).device
        # PyTorch could not make an inference tensor a view of an ordinary one.
        with torch.inference_mode(False):
            self: _Self = Tensor._make_wrapper_subclass(
                cls, shape, strides=strides, dtype=dtype, device=device
            )
        vars(self).update(zip(cls._facts, facts, strict=True), _names=tuple(parts), **parts)
        return self

    def _described(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._facts)

    def _map(self: _Self, convert: Conversion, dtype: torch.dtype | None = None) -> _Self:
        """The same tensor, with each part converted."""
        parts = {name: ordinary(convert(getattr(self, name))) for name in self._names}
        return self._make(parts, self._described(), self.shape, dtype or self.dtype, self.stride())

    def _alias(self: _Self, dtype: torch.dtype | None = None) -> _Self:
        return self._map(lambda part: part, dtype)

    def dequantize(self) -> Tensor:
        """Its values, as a plain tensor of its dtype."""
        raise NotImplementedError

    def _shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operation that has this tensor among `args`, or else None."""
        return self._alias() if func in _ALIASES else None

    # What PyTorch asks of a subclass.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._names), (self._described(), self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: Mapping[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> ReadOnly:
        facts, dtype = context
        return cls._make(parts, facts, shape, dtype, strides)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if is_dynamo_compiling() or not _is_watched():
                return func(*args, **(kwargs or {}))
            with _Unwrapping():  # type: ignore[no-untyped-call]
                return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with DisableTorchFunctionSubclass():
            return _dispatch(func, args, kwargs or {})

    # What reads a tensor's memory without the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def data_ptr(self) -> int:
        """Libraries find tied weights by it. It is negative, as no floats lie at any address."""
        first: Tensor = getattr(self, self._names[0])
        return -first.data_ptr()

    def is_pinned(self, *_: Any) -> bool:
        return all(getattr(self, name).is_pinned() for name in self._names)

    def record_stream(self, stream: Any) -> None:
        for name in self._names:
            getattr(self, name).record_stream(stream)

    def is_shared(self) -> bool:
        return all(getattr(self, name).is_shared() for name in self._names)

    def share_memory_(self: _Self) -> _Self:
        self._map(Tensor.share_memory_)
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of its parts."""
        return sum(getattr(self, name).nbytes for name in self._names)

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        twin = memo[id(self)] = self._alias()
        for name, value in vars(self).items():
            value = copy.deepcopy(value, memo)
            vars(twin)[name] = ordinary(value) if name in self._names else value
        return twin


class View(ReadOnly):
    """A view of values that have been made."""

    viewed: Tensor

    @classmethod
    def of(cls, values: Tensor) -> View:
        return cls._make({"viewed": values}, (), values.shape, values.dtype, values.stride())

    def dequantize(self) -> Tensor:
        return self.viewed

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.viewed)

    def __format__(self, spec: str) -> str:
        return format(self.viewed, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.viewed.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _is_watched() -> bool:
    """By a dispatch mode, other than those of PyTorch's compiler, which know of subclasses."""
    if not _len_torch_dispatch_stack():
        return False
    mode: Any = _python_dispatch._get_current_dispatch_mode()
    return not mode.is_infra_mode() and type(mode) is not _Unwrapping


class _Unwrapping(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A mode comes before a subclass. This one lets the others see what is done to the parts."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ReadOnly) for kind in types):
            return NotImplemented
        return func(*args, **(kwargs or {}))


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = next((each for each in args if isinstance(each, ReadOnly)), None)
    if first is not None and (result := first._shortcut(func, args, kwargs)) is not None:
        return result
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        return func.decompose(*args, **kwargs)  # as autograd would, but for inference mode
    _refuse_edits(func, args, kwargs)
    read: Callable[[Any], Tensor] = _values
    if func.overloadpacket in _READS_NO_VALUES:
        read = _placeholder
    given, named = _pytree.tree_map_only(ReadOnly, read, (args, kwargs))
    result = func(*given, **named)
    if func.is_view and args[0] is first:
        return _pytree.tree_map_only(Tensor, View.of, result)
    return result


def _values(tensor: ReadOnly) -> Tensor:
    return tensor.dequantize()


def _placeholder(tensor: ReadOnly) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _refuse_edits(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for at, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[at] if at < len(args) else kwargs.get(argument.name)
            if any(isinstance(each, ReadOnly) for each in _pytree.tree_leaves(given)):
                raise RuntimeError(
                    f"{func.overloadpacket.__name__}: a quantized weight, or a view of one, cannot "
                    "be edited in place. Edit `weight.dequantize()` and assign that, or decode "
                    "the model with fewbits.torch.dequantize_model"
                )
