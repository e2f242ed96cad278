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


class Expansion(NamedTuple):
    entry: Entry
    weight: Callable[[], Tensor]  # its values, (heads x columns, rank)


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
    sizes = len(keys.source.keys), keys.length.value, result.shape[-1]
    axes = [[each] for each in zip(("batch", "position", "feature"), sizes, strict=True)]
    past.derive(
        result.view(sizes), axes, keys, role=EXPANDED, source=Expansion(keys.source, weight)
    )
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
    weight = plain.expansion.weight().to(q.dtype).unflatten(0, (q.shape[1], -1))
    of_keys, of_values = (weight.narrow(1, each.start, each.width) for each in (plain, value))
    absorbed = torch.bmm(q[..., : plain.width].transpose(0, 1), of_keys).transpose(0, 1)
    out = call(torch.cat([absorbed, q[..., plain.width :]], 2), is_latent=True)
    return torch.bmm(out.to(q.dtype).transpose(0, 1), of_values.mT).transpose(0, 1)
