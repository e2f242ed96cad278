"""Shows Python a Length wherever a shape follows the free size, and sees what it does with it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewbits._record import bias, inputs, operators
from fewbits._record.graph import Node, Unsupported, View, leaves, mapped
from fewbits._record.lengths import DEPENDS, Affine, Length

if TYPE_CHECKING:
    from fewbits._record.recorder import Recorder

_PICKS = "picks tokens by their place"
_FOREIGN = "hands a tensor to code outside PyTorch"
_ESCAPES = ("data_ptr", "numpy", "__array__", "__dlpack__", "untyped_storage", "storage")
_HOST_READS = ("tolist", "__repr__", "__format__", "__reduce_ex__")
# These may have no tokens in their result, though their arguments have.
_REDUCTIONS = {
    "sum",
    "mean",
    "all",
    "any",
    "max",
    "min",
    "amax",
    "amin",
    "index",
    "gather",
    "histc",
}
_TO_THE_END = 1 << 62


class Shapes(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._is_approved = recorder, False
        self._special: dict[Any, Callable[..., Any]] = {
            Tensor.shape.__get__: lambda _, tensor: self.shape(tensor),  # type: ignore[attr-defined]
            Tensor.size: self._size,
            Tensor.numel: lambda _, tensor: math.prod(self.shape(tensor)),
            torch.numel: lambda _, tensor: math.prod(self.shape(tensor)),
            Tensor.__len__: lambda plain, tensor: (
                int(self.shape(tensor)[0]) if tensor.ndim else plain(tensor)
            ),
            Tensor.__getitem__: self._index,
            Tensor.__setitem__: self._index,
            torch.nn.functional.scaled_dot_product_attention: self._attend,
        }
        for names, reason in ((_ESCAPES, _FOREIGN), (_HOST_READS, operators.HOST_READ)):
            for name in names:
                self._special[getattr(Tensor, name)] = self._refusing(reason)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        special = self._special.get(function)
        if special and self._recorder.is_recording:
            return special(function, *arguments, **(named or {}))
        return self._call(function, arguments, named or {})

    def _call(self, function: Any, arguments: Any, named: Any) -> Any:
        if not _has_lengths(arguments) and not (named and _has_lengths(named.values())):
            return function(*arguments, **named)
        recorder = self._recorder
        if recorder.is_recording and not recorder.free.is_prime:
            for make in (inputs.with_length, bias.start):
                if (made := make(recorder, function, arguments, named)) is not None:
                    return made

        def unwrap(leaf: Any) -> Any:
            if type(leaf) is slice:
                return slice(*mapped(unwrap, Length, (leaf.start, leaf.stop, leaf.step)))
            if recorder.given.setdefault(leaf.value, leaf.form) != leaf.form:
                recorder.given[leaf.value] = None
            return leaf.value

        try:
            arguments, named = mapped(unwrap, (Length, slice), (arguments, named))
            if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and recorder.given:
                recorder.refuse(DEPENDS)
            return function(*arguments, **named)
        finally:
            recorder.given.clear()

    def _refusing(self, reason: str) -> Callable[..., Any]:
        def refuse(function: Any, *arguments: Any, **named: Any) -> Any:
            self._recorder.refuse(reason)
            return function(*arguments, **named)

        return refuse

    def shape(self, tensor: Tensor) -> Any:
        recorder, shape = self._recorder, tensor.shape
        free = recorder.free
        if not free.is_prime or recorder.past.of(tensor):
            return recorder.past.shape(tensor)
        if all(size % free.value for size in shape):
            return shape
        sizes: list[Any] = list(shape)
        for axis, size in enumerate(shape):
            if free.divides(size):
                scale = size // free.value
                sizes[axis] = recorder.length(
                    size, None if free.divides(scale) else Affine(scale, 0)
                )
        return torch.Size(sizes)

    def _size(self, _: Any, tensor: Tensor, dim: int | None = None) -> Any:
        return self.shape(tensor) if dim is None else self.shape(tensor)[dim]

    def _attend(self, function: Any, *arguments: Any, **named: Any) -> Any:
        return self._recorder.past.scaled_dot_product(function, *arguments, **named)

    def _index(self, function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        """Indexing leaves out a slice that has no effect at this size, so it is seen here."""
        shape, recorder = self.shape(tensor), self._recorder
        items = list(index) if type(index) is tuple else [index]
        rest = len(shape) - sum(_axes_of(item) for item in items)
        axis = 0
        for item in items:
            if item is Ellipsis:
                axis += rest
            elif _axes_of(item) and axis < len(shape):
                size = shape[axis]
                if type(size) is not Length:
                    if _has_lengths([item]):
                        recorder.refuse(_PICKS)
                elif not isinstance(item, Tensor) and not _takes_all(item, size):
                    part = None if value else self._part(tensor, axis, item)
                    if part is None:
                        recorder.refuse(_PICKS)
                    else:
                        tensor = part[0]
                        items = [part[1] if each is item else each for each in items]
                        index = tuple(items)
            axis += _axes_of(item)
        self._is_approved = True
        try:
            return self._call(function, (tensor, index, *value), {})
        finally:
            self._is_approved = False

    def _part(self, tensor: Tensor, axis: int, item: Any) -> tuple[Tensor, Any] | None:
        """A tensor and an index that stand for part of the free axis, if it has a meaning."""
        recorder = self._recorder
        bounds = (item.start, item.stop, item.step) if type(item) is slice else (item, None, None)
        if _has_lengths(bounds):
            return None
        if not recorder.free.is_prime:
            return recorder.past.part(tensor, axis, item, bounds)
        if bounds != (-1, None, None) or tensor.shape[axis] != recorder.free.value:
            return None
        with recorder.paused():
            last = _last(tensor, axis).clone(memory_format=torch.contiguous_format)
        recorder.add(_last, (tensor, axis), {}, [last])
        return last, item

    def check_cut(self, facts: operators.Facts, arguments: Any, result: Any) -> None:
        """Of a view that was not made by indexing."""
        if self._is_approved:
            return
        recorder, tensor = self._recorder, arguments[0]
        free = [axis for axis, size in enumerate(self.shape(tensor)) if type(size) is Length]
        position = 2 if facts.name.startswith("split") else 1
        if facts.name in ("unfold", "diagonal", "as_strided"):
            is_fine = not free and not recorder.given
        elif (arguments[position] if len(arguments) > position else 0) % tensor.ndim not in free:
            is_fine = not recorder.given
        else:
            bounds = arguments[2:4] if facts.name == "slice" else [1]
            known = all(not n or n >= _TO_THE_END or n in recorder.given for n in bounds)
            is_fine = known and result.numel() in (0, tensor.numel())
        if not is_fine:
            recorder.refuse(_PICKS)

    def check_sizes(self, node: Node, facts: operators.Facts) -> None:
        """A size such as the tokens + 3 would pass for a constant."""
        free = self._recorder.free
        if not free.is_prime or facts.name in _REDUCTIONS or facts.is_factory:
            return

        def power(view: View) -> int:
            return sum(map(free.divides, view.shape))

        most = max(map(power, node.reads), default=int(any(leaves(Affine, node.arguments))))
        if any(power(result) < most and result.numel for result in node.results):
            raise Unsupported(f"changes the number of tokens, in {node.name}")


def _last(tensor: Tensor, axis: int) -> Tensor:
    return tensor.narrow(axis, -1, 1)


def _has_lengths(items: Any) -> bool:
    for item in items:
        kind = type(item)
        if kind is Length:
            return True
        if kind is slice:
            if Length in (type(item.start), type(item.stop), type(item.step)):
                return True
        elif kind in (tuple, list, torch.Size) and _has_lengths(item):
            return True
    return False


def _axes_of(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis or type(item) is bool else 1


def _takes_all(item: Any, size: Length) -> bool:
    if type(item) is not slice or item.step not in (None, 1):
        return False
    start, stop = item.start, item.stop
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        return False
    if type(start) is int and start and (start > -size.value or size.form is None):
        return False  # without narrowing the range, since `_part` may serve it at every size
    if type(stop) is int and stop < size.value:
        return False
    from_first = start is None or (type(start) is int and start == 0) or -start >= size
    return bool(from_first and (stop is None or stop >= size))
