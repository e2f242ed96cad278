"""Follows what a step computes from an input that grows, or from the number of tokens.

Only its last position can be used, so only that is recorded: it is the Growing's source.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fewbits._record.graph import Buffer, Kind, Node, Unsupported, View, mapped
from fewbits._record.lengths import Affine, Length

if TYPE_CHECKING:
    from fewbits._record.recorder import Recorder

SIZE, MASK = "size", "attention_mask"  # the names of two inputs
PADDING = "padding"  # and of a third, (batch, 1): the size less the sum of the mask

_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.sub, Tensor.__sub__)
_COPIES = ("clone", "_to_copy")


def with_length(
    recorder: Recorder, function: Any, arguments: Sequence[Any], named: Any
) -> Tensor | None:
    """The result of a call that counts positions from a Length, which is then an input."""
    *before, last = arguments or [None]
    sizes = last if function is torch.ones and type(last) is tuple else arguments
    if function is torch.ones and len(sizes) == 2 and tuple(map(type, sizes)) == (int, Length):
        if recorder.past.is_padded or sizes[1].form != (1, 0):
            return None
        with recorder.paused():  # the mask of a call that has none
            mask: Tensor = torch.ones(sizes[0], sizes[1].value, **named)
        recorder.past.label(
            mask,
            "input",
            ("batch", "position"),
            Affine(1, 0),
            torch.ones(sizes[0], 1, **named),
            name=MASK,
        )
        return mask
    if len(before) != 1 or type(last) is not Length or last.form is None:
        return None
    if function is torch.arange and type(count := last - before[0]) is int:
        return with_length(recorder, torch.add, (torch.arange(count, **named), before[0]), {})
    if function not in _SUMS or named or not isinstance(before[0], Tensor) or not before[0].ndim:
        return None
    with recorder.paused():
        size = torch.tensor(recorder.free.value, device=before[0].device)
    if size.device in recorder.devices:
        recorder.input(SIZE, size)
    else:
        _pretend(recorder, size, Kind.INPUT, SIZE)
    scale, shift = last.form
    return function(before[0], (size if scale == 1 else size * scale) + shift)  # type: ignore[no-any-return]


def _pretend(recorder: Recorder, tensor: Tensor, kind: Kind, held: Any = None) -> View:
    """The call has this tensor on the host, and the record on its device."""
    with recorder.paused():
        buffer = Buffer(kind, tensor.dtype, tuple(tensor.shape), tensor.stride(), held)
    view = recorder.assign(tensor, buffer)
    buffer.device = recorder.device
    recorder.counted_on_host.add(buffer)
    return view


def off_the_host(recorder: Recorder, node: Node, results: Sequence[Tensor]) -> Node:
    """Some models count their positions on the host. Integers come out the same on the device."""
    is_plain = torch.Tag.pointwise in node.function.tags or node.name in (*_COPIES, "repeat")
    if not is_plain or len(results) != 1 or node.name.endswith("_") or "out" in node.named:
        raise Unsupported("computes on cpu")
    (result,) = results

    def moved(view: View) -> View:
        if view.buffer.kind is not Kind.CONSTANT:
            return view
        with recorder.paused():
            copy = view.buffer.held.to(recorder.device, copy=True)
        return view._replace(buffer=recorder.new(copy, Kind.CONSTANT, copy).buffer)

    if result.device == recorder.device:
        made = recorder.new(result)
    elif result.is_cpu and result.dtype == torch.int64:
        made = _pretend(recorder, result, Kind.TEMPORARY)
    else:
        raise Unsupported("computes on cpu")
    named = node.named | ({"device": recorder.device} if "device" in node.named else {})
    return Node(node.function, mapped(moved, View, node.arguments), named, [made])


def follow(recorder: Recorder, node: Node, tensors: Sequence[Any], result: Any) -> bool:
    """Whether the operation, whose first argument is such a tensor, is of a kind that is known."""
    past, first = recorder.past, node.reads[0]
    growing = past.growing[first.buffer]
    for view in node.reads:
        own = past.growing.get(view.buffer)
        is_alike = own and own.role == "input" and view.shape == first.shape
        if not (is_alike and view.same(view.buffer.whole)) and (own or view.shape):
            return False
    is_by_element = torch.Tag.pointwise in node.function.tags and not node.name.endswith("_")
    with recorder.recording():
        if node.name in _COPIES:
            last = growing.source.to(result.device, result.dtype)
        elif is_by_element or node.name == "masked_fill":
            lasts = mapped(lambda x: getattr(past.of(x), "source", x), Tensor, tensors)
            last = node.function(*lasts, **node.named)
        elif node.name == "cumsum" and growing.name == MASK and tensors[1] in (-1, 1):
            if growing.length.form != (1, 0) or result.dtype != torch.int64:
                return False
            last = _count(recorder, result)
        else:
            return False
    name = growing.name if node.name in _COPIES else None
    past.derive(result, past.factors(first), growing, source=last, name=name)
    return True


def _count(recorder: Recorder, sums: Tensor) -> Tensor:
    """The last of the mask's running sums. The call that is being recorded goes on with it too."""
    with recorder.paused():
        padding = recorder.free.value - sums[:, -1:]
    recorder.input(PADDING, padding)
    size = recorder.length(recorder.free.value, Affine(1, 0))
    return with_length(recorder, torch.add, (-padding, size), {})  # type: ignore[return-value]
