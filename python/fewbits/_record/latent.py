"""Latent attention (MLA) without expanding the cache.

The cache's keys are a latent vector for each position, and its values the rotated part of the real
keys. The model multiplies all the latents by a weight to get each head's keys and values. That
weight can meet the query and the result instead, so only the new token is ever multiplied.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fewbits._record.graph import Node, Unsupported, View

if TYPE_CHECKING:
    from fewbits._record.past import Entry, Factors, Growing, Past

EXPANDED = "expanded"  # (batch, position, heads x columns): the latents times the weight
JOINED = "joined"  # (batch, head, position, feature), where a list of pieces makes up the features

_UNKNOWN = "expands its cache in an unknown way"


class Term(NamedTuple):
    """scale * weight @ down. An adapter's factors stay apart, as their sum would be rounded."""

    weight: Callable[[], Tensor]  # its values, (heads x columns, rank)
    down: Callable[[], Tensor] | None = None
    scale: float = 1.0


class Expansion(NamedTuple):
    entry: Entry
    terms: list[Term]  # whose sum is the weight


class Piece(NamedTuple):
    """Some of each head's columns of an expansion, or without one, the cache's values."""

    entry: Entry
    expansion: Expansion | None
    start: int
    width: int


def factors(view: View, growing: Growing) -> Factors:
    known = {stride: label for label, size, stride in growing.axes if size > 1}
    columns = next(size for label, size, _ in growing.axes if label == "feature")
    found: Factors = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        label = "head" if 1 < stride < columns == size * stride else known.get(stride)
        whole = next((n for own, n, _ in growing.axes if own == label), size)
        if size > 1 and (label is None or (label != "feature" and size != whole)):
            raise Unsupported(_UNKNOWN)
        found.append([(str(label), size)] if size > 1 else [])
    return found


def resolved(view: View, growing: Growing) -> Growing:
    """With the piece that the view takes, if it is of an expansion."""
    if growing.role != EXPANDED:
        return growing
    widths = [n for n, stride in zip(view.shape, view.strides, strict=True) if stride == 1 < n]
    piece = Piece(growing.source.entry, growing.source, view.offset, max(widths, default=1))
    return dataclasses.replace(growing, role=JOINED, source=[piece])


def entry_of(growing: Growing) -> Entry:
    source = growing.source
    if growing.role == JOINED and source and all(p.entry is source[0].entry for p in source):
        return source[0].entry  # type: ignore[no-any-return]
    if growing.role not in ("keys", "values"):
        raise Unsupported("attends to something that is not its cache")
    return source  # type: ignore[no-any-return]


def follow(past: Past, node: Node, tensors: Sequence[Any], result: Tensor) -> bool:
    """Whether the operation is a step of the expansion."""
    growing = past.growing.get(node.reads[0].buffer)
    if growing is None:
        return False
    if node.name in ("matmul_kernel", "mm") and growing.role == "keys":
        return _expand(past, node, growing, tensors, result)
    labels = [[("batch", 0)], [("head", 0)], [("position", 0)], [("feature", 0)]]
    if result.ndim != 4 or result.shape[2] != growing.length.value:
        return False
    axes = [[(own[0][0], n)] for own, n in zip(labels, result.shape, strict=True)]
    if node.name == "new_empty":
        past.derive(result, axes, growing, role=JOINED, source=[])
    elif node.name == "cat" and node.argument(1, "dim") in (-1, 3):
        past.derive(
            result, axes, growing, role=JOINED, source=[_piece(past, v) for v in node.reads]
        )
    elif node.name == "copy_" and growing.role == JOINED:
        target, whole = node.reads[0], node.reads[0].buffer.whole
        filled = sum(piece.width for piece in growing.source)
        if not target.same(whole.narrow(3, filled, target.shape[3])):
            return False
        growing.source.append(_piece(past, node.reads[1]))
    else:
        return False
    return True


def _expand(past: Past, node: Node, keys: Growing, tensors: Sequence[Any], result: Tensor) -> bool:
    labels = [label for own in past.factors(node.reads[0]) for label, _ in own]
    if labels not in (["batch", "position", "feature"], ["position", "feature"]):
        return False
    if node.name == "mm":
        weight = tensors[1].t
    elif any(each is not None and each is not False and each != 0 for each in tensors[3:7]):
        return False  # a bias, experts or LLM.int8's outliers
    else:
        weight = lambda: torch.ops.fewbits.decode(*tensors[1:3], result.dtype)  # noqa: E731
    _label(past, result, keys, Expansion(keys.source, [Term(weight)]))
    return True


def _label(past: Past, result: Tensor, like: Growing, expansion: Expansion) -> None:
    sizes = len(expansion.entry.keys), like.length.value, result.shape[-1]
    axes = [[each] for each in zip(("batch", "position", "feature"), sizes, strict=True)]
    past.derive(result.view(sizes), axes, like, role=EXPANDED, source=expansion)


def follow_adapter(past: Past, node: Node, tensors: Sequence[Any], result: Any) -> bool:
    """Whether the operation is one by which LoRA adds to a whole expansion."""

    def whole(view: Any) -> Growing | None:
        growing = past.growing.get(view.buffer) if type(view) is View else None
        is_whole = growing and view.covers and view.is_contiguous
        is_whole = is_whole and view.shape[-1] == view.buffer.whole.shape[-1]
        return growing if growing and is_whole and growing.role == EXPANDED else None

    if (growing := whole(node.arguments[0])) is None or type(result) is not Tensor:
        return False
    (entry, terms), other = growing.source, node.argument(1, "other")
    if node.name == "mm" and other.buffer not in past.growing:
        if len(terms) != 1 or terms[0].down is not None:
            return False
        terms = [Term(tensors[1].t, terms[0].weight, terms[0].scale)]
    elif node.name == "mul" and type(other) in (int, float):
        terms = [term._replace(scale=term.scale * other) for term in terms]
    elif node.name == "add" and not node.named and (second := whole(other)):
        if second.source.entry is not entry or other.shape != node.arguments[0].shape:
            return False
        terms = terms + second.source.terms
    elif node.name != "_to_copy" or result.dtype not in (torch.float32, entry.keys.dtype):
        return False
    _label(past, result, growing, Expansion(entry, terms))
    return True


def _piece(past: Past, view: View) -> Piece:
    growing = past.growing.get(view.buffer)
    if growing is None or len(view.shape) != 4:
        raise Unsupported(_UNKNOWN)
    allowed = [("batch",), ("head", "repeat"), ("position",), ("feature",)]
    if any(
        f[0] not in ok for own, ok in zip(past.factors(view), allowed, strict=True) for f in own
    ):
        raise Unsupported(_UNKNOWN)
    if growing.role == "values" and growing.source.values.shape[1] == 1:
        return Piece(growing.source, None, 0, view.shape[3])
    growing = resolved(view, growing)
    if growing.role != JOINED or len(growing.source) != 1:
        raise Unsupported(_UNKNOWN)
    return growing.source[0]  # type: ignore[no-any-return]


def attend(q: Tensor, keys: Growing, values: Growing, call: Callable[..., Tensor]) -> Tensor:
    """`call` attends in the latent space. The result is (batch, heads, size)."""
    if (keys.role, values.role) != (JOINED, JOINED) or len(keys.source + values.source) != 3:
        raise Unsupported(_UNKNOWN)
    plain, rotated, value = keys.source + values.source
    is_usual = plain.expansion is value.expansion is not None and rotated.expansion is None
    if not is_usual or plain.width + rotated.width != q.shape[2]:
        raise Unsupported(_UNKNOWN)
    by_head = q[..., : plain.width].transpose(0, 1)
    terms = [_ByHead(term, q) for term in plain.expansion.terms]
    absorbed = _sum([term.absorb(by_head, plain) for term in terms])
    out = call(torch.cat([absorbed, q[..., plain.width :]], 2), is_latent=True)
    return _sum([term.expand(out.to(q.dtype).transpose(0, 1), value) for term in terms])


class _ByHead:
    """A term, for operands of shape (heads, batch, size)."""

    def __init__(self, term: Term, q: Tensor) -> None:
        self._weight = torch.unflatten(term.weight().to(q.dtype), 0, (q.shape[1], -1))
        self._down = term.down().to(q.dtype) if term.down else None
        self._scale = term.scale

    def absorb(self, q: Tensor, piece: Piece) -> Tensor:
        y = torch.bmm(q, self._weight.narrow(1, piece.start, piece.width))
        return self._scaled(y if self._down is None else y @ self._down)

    def expand(self, out: Tensor, piece: Piece) -> Tensor:
        out = out if self._down is None else out @ self._down.T
        return self._scaled(torch.bmm(out, self._weight.narrow(1, piece.start, piece.width).mT))

    def _scaled(self, y: Tensor) -> Tensor:
        return y if self._scale == 1 else y * self._scale


def _sum(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0]).transpose(0, 1)
