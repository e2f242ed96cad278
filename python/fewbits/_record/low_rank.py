"""Restates products of floats so that LoRA's casts, scales, dropout and sums are part of them.

Each has a row to a token, and two other sides, of which the smaller is its rank. The three kinds
are those of fb_thin_kind, and the functions here are what runs where no kernel serves.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._record.graph import FLOATS, Buffer, Kind, Node, View, is_pure, lies_as, mapped
from fewbits._record.lengths import FreeSize
from fewbits.torch import _grouped

aten = torch.ops.aten

_MOST_ROUNDED_RANK = 256  # of an adapter in float32 that is multiplied as its bfloat16 input is


def _multiply(x: Tensor, w: Tensor, scale: float, offsets: Tensor | None) -> Tensor:
    if offsets is not None:
        return _grouped.multiply(x, w.to(x.dtype) * scale, offsets)  # type: ignore[no-any-return]
    if scale == 1:
        return torch.mm(x, w.to(x.dtype))
    return torch.addmm(x.new_empty(()), x, w.to(x.dtype), beta=0, alpha=scale)


def narrow(wide: Tensor, factor: Tensor, scale: float, mask: Any, offsets: Any) -> Tensor:
    return _multiply(wide if mask is None else wide * mask, factor.mT, scale, offsets)


def widen(
    thin: Tensor, factor: Tensor, scale: float, mask: Any, offsets: Any, addend: Any, first: Any
) -> Tensor:
    """In place on any addend. If that is x times a quantized weight, and `thin` is a narrowing of
    the same x, `first` has that one's factor and scale."""
    if addend is not None and mask is None and offsets is None:
        return addend.addmm_(thin, factor.to(thin.dtype), alpha=scale)  # type: ignore[no-any-return]
    found = _multiply(thin, factor, scale, offsets)
    found = found if mask is None else found.mul_(mask)
    return found if addend is None else addend.add_(found)


def correlate(
    wide: Tensor, thin: Tensor, scale: float, mask: Any, offsets: Any, dtype: torch.dtype
) -> Tensor:
    wide = wide if mask is None else wide * mask
    if offsets is None:
        return _multiply(thin.mT, wide, scale, None).to(dtype)
    return _grouped.correlate(thin, wide, offsets).to(dtype).mul_(scale)  # type: ignore[no-any-return]


KINDS = narrow, widen, correlate


class _Source(NamedTuple):
    """A view is scale * mask * this one, but for roundings."""

    view: View
    scale: float = 1.0
    mask: View | None = None


def _transposed(view: View) -> View:
    axes = [*range(len(view.shape))]
    return view.permute([*axes[:-2], axes[-1], axes[-2]])


def _moved(view: View, like: View) -> View:
    """The same places in another's buffer."""
    return view._replace(buffer=like.buffer, dtype=like.dtype)


def _fresh(like: View, dtype: torch.dtype) -> View:
    return _moved(like, Buffer(Kind.TEMPORARY, dtype, *like.buffer.whole[2:4]).whole)


def _cast(x: View, out: View) -> Node:
    return Node(aten._to_copy.default, [x.buffer.whole], {"dtype": out.dtype}, [out.buffer.whole])


def _is_sum(node: Node | None) -> bool:
    if not node or node.function is not aten.add.Tensor or node.named or len(node.reads) != 2:
        return False
    return all(lies_as(view, node.results[0]) for view in node.reads)


class _Pass:
    """Over all lists of nodes, in the order in which they run."""

    def __init__(self, changed: set[Buffer]) -> None:
        self._changed = changed
        self._made: dict[Buffer, Node] = {}
        self._local: set[Buffer] = set()

    def run(self, lists: Sequence[list[Node]]) -> None:
        for nodes in lists:
            given, nodes[:], self._local = nodes[:], [], set()
            for node in given:
                restated = self._restated(node) if is_pure(node, self._changed) else None
                for each in restated or [node]:
                    nodes.append(each)
                    if is_pure(each, self._changed):
                        self._made[each.results[0].buffer] = each
                        self._local.add(each.results[0].buffer)

    def _restated(self, node: Node) -> list[Node] | None:
        raise NotImplementedError

    def _sources(self, view: View) -> Iterator[_Source]:
        found = _Source(view)
        while True:
            yield found
            view, scale, mask = found
            node = self._made.get(view.buffer)
            if (
                not node
                or node.name not in ("_to_copy", "mul")
                or node.arguments[0] != node.reads[0]
            ):
                return
            (x, *others), (out,) = node.arguments, node.results
            are_floats = (
                view.dtype == out.dtype in FLOATS and x.dtype == x.buffer.whole.dtype in FLOATS
            )
            if not are_floats or not all(lies_as(each, out) for each in node.reads):
                return
            if others and type(others[0]) in (int, float):
                scale *= others[0]
            elif others and not mask and getattr(others[0], "dtype", None) == torch.bool:
                mask = _moved(view, others[0])
            elif others:
                return
            found = _Source(_moved(view, x), scale, mask)


class Products(_Pass):
    """Gives each product its kind, and the operands from which its own were made."""

    def __init__(self, changed: set[Buffer], free: FreeSize, nodes: Sequence[Node]) -> None:
        super().__init__(changed)
        self._free = free
        self._made = {n.results[0].buffer: n for n in nodes if is_pure(n, changed)}
        thins = (found[1] for found in map(self._kind_of, nodes) if found and found[0] is widen)
        self._widened = {each.view.buffer for view in thins for each in self._sources(view)}

    def _kind_of(self, node: Node) -> tuple[Any, View, View, View] | None:
        """With its two operands and its result, as that function has them."""
        if node.function not in (
            aten.mm.default,
            _grouped.multiply.default,
            _grouped.correlate.default,
        ):
            return None
        (a, b), (out,), divides = node.arguments[:2], node.results, self._free.divides
        if node.function is aten.mm.default and divides(a.shape[1]):
            a = _transposed(a)
        elif node.function is not _grouped.correlate.default:
            if not divides(a.shape[0]) or divides(b.numel) or not out.is_contiguous:
                return None
            return (
                (narrow, a, _transposed(b), out)
                if b.shape[-1] < b.shape[-2]
                else (widen, a, b, out)
            )
        if divides(out.numel):
            return None
        return (
            (correlate, b, a, out)
            if a.shape[1] <= b.shape[1]
            else (correlate, a, b, _transposed(out))
        )

    def _deepest(self, view: View, dtype: Any = None, may_mask: bool = False) -> _Source | None:
        found = (each for each in self._sources(view) if may_mask or not each.mask)
        return next((s for s in reversed([*found]) if dtype in (None, s.view.dtype)), None)

    def _is_rounded(self, kind: Any, a: View, b: View, out: View) -> bool:
        """PEFT keeps adapters in float32. Between activations in bfloat16, they are multiplied as
        autocast would have it."""
        if kind is not widen and not self._deepest(a, torch.bfloat16, True):
            return False
        if kind is narrow:
            return out.buffer in self._widened and out.shape[1] <= _MOST_ROUNDED_RANK
        thin = self._deepest(a if kind is widen else b, torch.bfloat16)
        return bool(thin) and getattr(self._made.get(thin.view.buffer), "function", None) is narrow  # type: ignore[union-attr]

    def _restated(self, node: Node) -> list[Node] | None:
        found = self._kind_of(node)
        if not found or found[3].dtype not in FLOATS or not all(v.numel for v in node.reads):
            return None
        kind, a, b, out = found
        is_rounded = out.dtype == torch.float32 and self._is_rounded(*found)
        dtype = torch.bfloat16 if is_rounded else out.dtype
        one: Any = self._deepest(a, dtype, kind is not widen)
        other: Any = self._deepest(b, dtype if kind is correlate else None)
        offsets = node.argument(2, "offsets")
        given = one.view, other.view, one.scale * other.scale, one.mask, offsets
        if kind is correlate:
            return [Node(kind, (*given, out.dtype), {}, [out])]
        result = _fresh(out, dtype) if is_rounded else out
        product = Node(kind, (*given, None, None) if kind is widen else given, {}, [result])
        return [product, _cast(result, out)] if is_rounded else [product]


class _Sums(_Pass):
    def __init__(self, changed: set[Buffer], reads: Sequence[View]) -> None:
        super().__init__(changed)
        self._readers = collections.Counter(view.buffer for view in reads)

    def _spare(self, view: View) -> Iterator[tuple[_Source, Node]]:
        """Its sources, with their nodes, as far back as nothing else reads them."""
        for source in self._sources(view):
            buffer = source.view.buffer
            if buffer not in self._local or self._readers[buffer] > 1 or not source.view.covers:
                return
            if source.view.dtype != buffer.whole.dtype or self._made[buffer].name == "clone":
                return  # a clone may come to be its original
            yield source, self._made[buffer]

    def _open(self, view: View) -> tuple[_Source, Node] | None:
        found = (each for each in self._spare(view) if each[1].function is widen)
        return next((each for each in found if not each[1].arguments[5]), None)

    def _narrowing(self, widening: Node, view: View) -> Node | None:
        """That of a widening, if the view is a quantized product of the same x."""
        first = self._made.get(widening.arguments[0].buffer)
        if not first or first.function is not narrow or widening.arguments[0] != first.results[0]:
            return None
        wide = first.arguments[0]
        for source, node in self._spare(view):
            if node.name == "matmul_kernel" and source[1:] == (1, None):
                x = node.arguments[0]
                is_same = x.shape[-1] == wide.shape[1] and x.numel == wide.numel
                return first if is_same and x.reshape(wide.shape) == wide else None
        return None


class Pairs(_Sums):
    """Autograd sums the gradients of siblings as (earlier + adapter's) + weight's. Here the two of
    one projection are summed first."""

    def _restated(self, node: Node) -> list[Node] | None:
        for partial, base in (node.reads, node.reads[::-1]) if _is_sum(node) else ():
            inner = next((made for _, made in self._spare(partial)), None)
            if (
                not inner
                or not _is_sum(inner)
                or not node.results[0].same(_moved(partial, node.results[0]))
            ):
                continue
            for earlier, adapter in (inner.reads, inner.reads[::-1]):
                if (found := self._open(adapter)) and self._narrowing(found[1], base):
                    (out,) = node.results
                    earlier, adapter = _moved(partial, earlier), _moved(partial, adapter)
                    pair = _fresh(out, torch.promote_types(base.dtype, adapter.dtype))
                    return [
                        Node(node.function, [base, adapter], {}, [pair]),
                        Node(node.function, [earlier, pair], {}, [out]),
                    ]
        return None


class Epilogues(_Sums):
    """A widening takes in the sum that follows it, and a correlation the cast."""

    def _restated(self, node: Node) -> list[Node] | None:
        (out,) = node.results
        if node.function is aten._to_copy.default and out.dtype in FLOATS:
            source, made = next(self._spare(node.reads[0]), (None, None))
            if source and made and made.function is correlate and lies_as(source.view, out):
                given = *made.arguments[:5], out.dtype
                return [Node(correlate, given, {}, [_moved(made.results[0], out)])]
        for rest, other in (node.reads, node.reads[::-1]) if _is_sum(node) else ():
            if not (found := self._open(rest)):
                continue
            (_, gain, mask), made = found
            (thin, factor, scale, _, offsets, *_), (matrix,) = made.arguments, made.results
            plain = [s.view for s, _ in self._spare(other) if s[1:] == (1, None)]
            addend = next((view for view in plain[::-1] if view.dtype == matrix.dtype), None)
            if not addend or torch.promote_types(matrix.dtype, out.dtype) != out.dtype:
                continue
            first = None if mask else self._narrowing(made, other)
            merged = first.arguments[1:3] if first and first.arguments[3:] == (None, None) else None
            mask, addend = mapped(lambda view: _moved(matrix, view), View, (mask, addend))  # noqa: B023
            result = out if out.dtype == matrix.dtype else _fresh(out, matrix.dtype)
            given = thin, factor, scale * gain, mask, offsets, addend, merged
            product = Node(widen, given, {}, [_moved(matrix, result)])
            return [product] if result is out else [product, _cast(result, out)]
        return None
