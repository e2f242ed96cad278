"""Follows a bias by position, such as T5's, from the positions' numbers to attention's scores.

The model computes it for the positions so far. The record has the same elementwise operations on a
fixed number of them, and holds until the context outgrows that. Those are a Growing's `bias`, which
is None for zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fewbits._record.graph import FLOATS, Kind, Node, Unsupported, View, leaves, mapped
from fewbits._record.inputs import with_length
from fewbits._record.lengths import Length

if TYPE_CHECKING:
    from fewbits._record.past import Growing, Past
    from fewbits._record.recorder import Recorder

BIAS = "bias"

_FEWEST_POSITIONS = 512
_COPIES = ("clone", "_to_copy")
_BY_ELEMENT = (*_COPIES, "embedding", "zeros_like", "ones_like", "full_like")
_HIDING = torch.finfo(torch.float16).min
_UNKNOWN = "computes a bias for its attention in an unknown way"


def start(recorder: Recorder, function: Any, arguments: Sequence[Any], named: Any) -> Tensor | None:
    """The result of a call that numbers all the positions, or makes a zero for each."""
    sizes = [*leaves((int, Length), arguments)]
    *before, length = sizes or [None]
    if type(length) is not Length or Length in map(type, before):
        return None
    counts = function is torch.arange and len(arguments) == 1 and length.form == (1, 0)
    if not counts and function is not torch.zeros:
        return None
    with recorder.paused():
        made: Tensor = function(*before, length.value, **named)
    fixed = None
    if counts:
        most = _FEWEST_POSITIONS
        while length > most:  # which narrows the record's range
            most *= 4
        last = with_length(recorder, torch.add, (made.new_zeros(1), length - 1), {})
        assert last is not None
        fixed = torch.arange(most, **named).minimum(last)  # only numbers that the model has too
    _label(recorder.past, made, made.ndim - 1, length, bias=fixed)
    return made


def _label(past: Past, tensor: Tensor, along: int, length: Length, **fields: Any) -> None:
    labels = ["position" if axis == along else f"axis {axis}" for axis in range(tensor.ndim)]
    past.label(tensor, BIAS, labels, length.form, None, **fields)


def _fixed(past: Past, view: View) -> tuple[Tensor | None, int]:
    """The same view of the record's bias, and the axis of its positions, from the end."""
    growing, factors = past.growing[view.buffer], past.factors(view)
    labels = [own[0][0] if own else None for own in factors]
    if "position" not in labels or any(len(own) > 1 for own in factors):
        raise Unsupported(_UNKNOWN)
    along, fixed = labels.index("position") - len(labels), growing.bias
    if fixed is not None:
        axes = {label: axis for axis, (label, _, _) in enumerate(growing.axes)}
        shape = list(view.shape)
        shape[along] = fixed.shape[axes["position"]]
        fixed = fixed.as_strided(shape, [fixed.stride(axes[n]) if n in axes else 0 for n in labels])
    return fixed, along


def follow(recorder: Recorder, node: Node, tensors: Sequence[Any], result: Any) -> None:
    """For an operation that reads a bias, and no scores."""
    past = recorder.past
    found = {view: past.growing[view.buffer] for view in node.reads if view.buffer in past.growing}
    view, growing = next(pair for pair in found.items() if pair[1].role == BIAS)
    is_by_element = node.name in _BY_ELEMENT or torch.Tag.pointwise in node.function.tags
    if not is_by_element or node.name.endswith("_") or type(result) is not Tensor:
        raise Unsupported(_UNKNOWN)
    fixed, along = _fixed(past, view)
    window = growing.window
    if mask := next((each for each, own in found.items() if own.role == "mask"), None):
        if window is not None or along != -1 or not _hides(node, mask, view):
            raise Unsupported(_UNKNOWN)
        window = past.window_of(mask, len(result), result.shape)
    elif fixed is None or window is not None:
        if node.name not in _COPIES or result.dtype not in FLOATS or not _is_whole(view):
            raise Unsupported(_UNKNOWN)
    else:
        fixed = _again(recorder, node, tensors, along)
        along -= node.name == "embedding"
    if fixed is not None:
        shape = list(result.shape)
        shape[along] = -1
        fixed = fixed.expand(shape)
    _label(past, result, result.ndim + along, growing.length, bias=fixed, window=window)


def _is_whole(view: View) -> bool:
    return view.same(view.buffer.whole)


def _hides(node: Node, mask: View, bias: View) -> bool:
    """Whether it is bias + mask, or the bias wherever the mask is true."""
    if node.name == "add":
        return len(node.arguments) == 2 and not node.named and mask.dtype in FLOATS
    if node.name != "where" or node.reads[:2] != [mask, bias] or len(node.reads) != 3:
        return False
    other = node.reads[2].buffer
    return other.kind is Kind.CONSTANT and bool((other.held <= _HIDING).all())


def _again(recorder: Recorder, node: Node, tensors: Sequence[Any], along: int) -> Tensor:
    """Records the operation on the fixed number of positions."""
    past = recorder.past

    def operand(tensor: Tensor) -> Tensor:
        if (growing := past.of(tensor)) is None:
            is_table = node.name == "embedding" and tensor is tensors[0]
            if is_table or tensor.ndim < -along or tensor.shape[along] == 1:
                return tensor
        elif growing.role == BIAS and growing.window is None:
            fixed, own = _fixed(past, recorder.view(tensor))
            if fixed is not None and own == along:
                return fixed
        raise Unsupported(_UNKNOWN)

    arguments = mapped(operand, Tensor, tensors)
    if any(leaves(View, node.named)) or recorder.given:
        raise Unsupported(_UNKNOWN)
    with recorder.recording():
        return node.function(*arguments, **node.named)  # type: ignore[no-any-return]


def added(past: Past, view: View, scores: Growing) -> dict[str, Any]:
    """What changes of scores of shape (batch, heads, 1, positions) when this is added to them."""
    growing, (fixed, along) = past.growing[view.buffer], _fixed(past, view)
    is_masked = growing.window is not None
    if (
        along != -1
        or view.dtype not in FLOATS
        or (is_masked and (scores.window is not None or not _is_whole(view)))
        or (fixed is not None and (scores.bias is not None or scores.length.form != (1, 0)))
    ):
        raise Unsupported(_UNKNOWN)
    changes: dict[str, Any] = {"window": growing.window} if is_masked else {}
    if fixed is not None:
        changes["bias"] = fixed.expand(*scores.q.shape[:2], 1, -1).squeeze(2)
    return changes
