"""A record: nodes that read and write views of buffers. It holds none of the model's memory."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Ints = tuple[int, ...]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

buffer_of, _kind_of = operator.attrgetter("buffer"), operator.attrgetter("kind")

UNFORESEEN = "does something that fewbits did not foresee"


class Unsupported(Exception):
    """Why a call cannot be recorded or replayed, in words for the user."""


class Kind(enum.Enum):
    TEMPORARY = enum.auto()
    WEIGHT = enum.auto()  # someone else's memory, at a fixed address
    CONSTANT = enum.auto()  # depends on no tensor, so the record keeps its value
    INPUT = enum.auto()  # given by name at each replay


class Buffer:
    """One storage. `whole` is the view that it was made as."""

    __slots__ = ("device", "held", "kind", "producer", "readers", "skew", "whole")

    def __init__(
        self, kind: Kind, dtype: torch.dtype, shape: Ints, strides: Ints, held: Any = None
    ) -> None:
        self.kind, self.held = kind, held  # an address, a tensor or a name
        self.whole = View(self, dtype, shape, strides, 0)
        self.device: torch.device | None = None  # where it lay, if it was recorded
        self.producer: Any = None  # if it is written once, and from what never changes
        self.readers: list[Any] = []
        self.skew = 0  # of a weight's address from a multiple of 16, where kernels mind that


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    shape: Ints
    strides: Ints
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.same_layout(dense_strides(self.shape))

    @property
    def is_aligned(self) -> bool:
        """To 16 bytes."""
        return not (self.buffer.skew + self.offset * self.dtype.itemsize) % 16

    @property
    def covers(self) -> bool:
        """Whether it has each element of its buffer once."""
        return self.numel == self.buffer.whole.numel and is_dense(self.shape, self.strides)

    def same_layout(self, strides: Ints) -> bool:
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True)
        )

    def same(self, other: View) -> bool:
        """Whether both name the same elements in the same order."""
        alike = self[:3] == other[:3] and self.offset == other.offset
        return alike and self.same_layout(other.strides)

    def laid(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def expand(self, shape: Ints) -> View:
        if shape == self.shape:
            return self
        own = [stride * (n != 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.laid(shape, [0] * (len(shape) - len(own)) + own)

    def permute(self, axes: Sequence[int]) -> View:
        return self.laid([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def narrow(self, axis: int, start: int, size: int) -> View:
        shape = list(self.shape)
        shape[axis] = size
        return self.laid(shape, self.strides, start * self.strides[axis])

    def drop(self, axis: int) -> View:
        """Its first slice along an axis."""
        return self.permute([a for a in range(len(self.shape)) if a != axis % len(self.shape)])

    def reshape(self, shape: Ints) -> View | None:
        """None if that would take a copy."""
        strides = _reshaped(self.shape, self.strides, shape)
        return None if strides is None else self.laid(shape, strides)


def dense_strides(shape: Sequence[int]) -> Ints:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(4096)
def is_dense(shape: Ints, strides: Ints) -> bool:
    """Contiguous in some order of its axes."""
    expected = 1
    for stride, size in sorted((s, n) for n, s in zip(shape, strides, strict=True) if n != 1):
        if stride != expected:
            return False
        expected *= size
    return True


@functools.lru_cache(4096)
def _reshaped(shape: Ints, strides: Ints, wanted: Ints) -> Ints | None:
    try:
        return torch.empty_strided(shape, strides, device="meta").view(wanted).stride()
    except RuntimeError:
        return None


def temporary(dtype: torch.dtype, shape: Ints) -> View:
    return Buffer(Kind.TEMPORARY, dtype, shape, dense_strides(shape)).whole


def transfer(tensor: Tensor) -> Tensor:
    """The function of a copy to another device, which no fusion looks through."""
    return tensor


def mapped(change: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    """A copy of nested lists, tuples and dictionaries, with the leaves of one kind changed."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is dict:
        return {key: mapped(change, kind, each) for key, each in tree.items()}
    if isinstance(tree, (list, tuple)) and not hasattr(tree, "_fields"):
        each = [mapped(change, kind, item) for item in tree]
        return each if type(tree) is list else tuple(each)
    return tree


def leaves(kind: Any, tree: Any) -> Iterator[Any]:
    """Not a generator, since each of its resumptions would call the tracer."""
    found: list[Any] = []
    left = [tree]
    while left:
        item = left.pop()
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            left += item.values() if isinstance(item, dict) else item
    return iter(found[::-1])


class Node:
    """`function(*arguments, **named)`, with views in place of tensors.

    The function is an operator of PyTorch, a Python function, or the name of a native call.
    """

    __slots__ = ("arguments", "changes", "function", "named", "reads", "results")

    def __init__(
        self,
        function: Any,
        arguments: Sequence[Any],
        named: dict[str, Any],
        results: Sequence[View],
        changes: Sequence[View] = (),
    ) -> None:
        self.function, self.arguments, self.named = function, arguments, named
        self.results, self.changes = list(results), list(changes)  # new, and written in place
        self.reads: list[View] = [*leaves(View, (arguments, named))]

    @property
    def writes(self) -> list[View]:
        return self.results + self.changes

    @property
    def name(self) -> str:
        packet = getattr(self.function, "overloadpacket", self.function)
        return str(getattr(packet, "__name__", packet))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        given = self.arguments
        return given[position] if position < len(given) else self.named.get(name, default)


def needed(nodes: Sequence[Any], outputs: Sequence[View], effects: bool = True) -> list[Any]:
    """Those that the outputs depend on, and with `effects` those that change what outlasts them."""
    live, kept = {*map(buffer_of, outputs)}, []
    for node in reversed(nodes):
        written = [*map(buffer_of, node.writes)]
        if not live.isdisjoint(written) or (
            effects and {*map(_kind_of, written)} != {Kind.TEMPORARY}
        ):
            kept.append(node)
            live.update(map(buffer_of, node.reads))
    return kept[::-1]


def is_random(function: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())


def is_pure(node: Node, changed: set[Buffer]) -> bool:
    """Whether it makes one result, and the same one wherever it is put."""
    touched = (view.buffer for view in node.reads + node.writes)
    return len(node.writes) == 1 and changed.isdisjoint(touched) and not is_random(node.function)


def lies_as(view: View, result: View) -> bool:
    """Whether an elementwise result has each element where its operand's buffer has it."""
    return view.covers and view.shape == result.shape and view.same_layout(result.strides)


class Check(NamedTuple):
    """The record holds only for inputs from which these nodes compute what Python read."""

    nodes: list[Node]
    view: View
    expected: Any


def view_of(buffer: Buffer, tensor: Tensor) -> View:
    return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]
