"""Follows what grows with the context through a decode step, and records attention as one call.

The model's own attention runs, on the real cache. Each tensor that it makes of the keys or values
is labelled by axis, and each operation must be a known step of softmax(scale q K^T + mask) V. So
the scale, the soft cap and the sinks are those that the code used, and anything else is refused.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fewbits._record import bias, inputs, latent
from fewbits._record.graph import FLOATS, Buffer, Kind, Node, Unsupported, View
from fewbits._record.lengths import Affine, Length
from fewbits._record.replay import autocast_of

if TYPE_CHECKING:
    from fewbits._record.recorder import Recorder

CROSS, ENCODER_MASK = "cross", "encoder_attention_mask"
ENCODED = -1  # in place of a window, for a mask of the encoder's positions

_CACHE_AXES = ("batch", "head", "position", "feature")
_HEAD_AXES = ["batch", "head", "repeat"]

Factors = list[list[tuple[str, int]]]  # for each axis of a view: what it runs over, outermost first


class Entry(NamedTuple):
    """One layer of a KV cache, and what this step adds to it."""

    name: Hashable  # of the input that holds its fb_kv_cache
    keys: Tensor
    values: Tensor
    window: int
    is_cross: bool = False  # then it does not grow, and those are a position that it has
    is_int8: bool = False


@dataclasses.dataclass(frozen=True)
class Growing:
    """`role` is hidden, input, keys, values, mask, scores, peak, weights, bias, or `latent`'s."""

    role: str
    length: Length
    axes: Sequence[tuple[str, int, int]] = ()  # the label, size and stride of each, in its storage
    source: Any = None  # an Entry, a mask's window, or an input's last position
    name: Hashable = None  # of an input
    q: Any = None  # (batch, heads, size)
    scale: float = 1.0
    softcap: float = 0.0
    window: int | None = None  # once the mask has been added
    sinks: Any = None
    bias: Any = None  # for a fixed number of positions; of scores, (batch, heads, positions)


class Past:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.growing: dict[Buffer, Growing] = {}
        self._autocast = autocast_of(recorder.device)  # attention may be more exact than that
        self.attended: set[Any] = set()
        self.is_padded = self.is_encoder_padded = False  # so attention must take the mask

    def label(
        self,
        tensor: Tensor,
        role: str,
        labels: Sequence[str],
        form: Affine | None,
        source: Any,
        **fields: Any,
    ) -> None:
        """Declares a tensor that grows along the axis that is labelled "position"."""
        with self._recorder.paused():
            axes = list(zip(labels, tensor.shape, tensor.stride(), strict=True))
            length = self._recorder.length(tensor.shape[labels.index("position")], form)
        length.least = min(length.value, 2)
        self.note(tensor, Growing(role, length, axes, source, **fields))

    def label_input(self, name: Hashable, tensor: Tensor, form: Affine | None) -> None:
        """Only its last position, along its last axis, is an input of the record."""
        last = tensor[..., -1:].clone(memory_format=torch.contiguous_format)
        self._recorder.input(name, last)
        labels = [*(f"axis {axis}" for axis in range(tensor.ndim - 1)), "position"]
        self.label(tensor, "input", labels, form, last, name=name)

    def hide(self, tensor: Tensor, name: Hashable = None) -> None:
        """For one that differs from call to call. It may only be passed on."""
        self.note(tensor, Growing("hidden", self._recorder.length(0, None), name=name))

    def label_cache(self, keys: Tensor, values: Tensor, form: Affine | None, entry: Entry) -> None:
        self.label(keys, "keys", _CACHE_AXES, form, entry)
        self.label(values, "values", _CACHE_AXES, form, entry)

    def note(self, tensor: Tensor, growing: Growing) -> None:
        buffer = Buffer(Kind.TEMPORARY, torch.uint8, (), ())
        self.growing[buffer] = growing
        buffer.whole = self._recorder.assign(tensor, buffer)

    def of(self, tensor: Any) -> Growing | None:
        is_plain = type(tensor) is Tensor and self.growing
        return self.growing.get(self._recorder.view(tensor).buffer) if is_plain else None

    def shape(self, tensor: Tensor) -> torch.Size:
        growing = self.of(tensor)
        if growing is None:
            return tensor.shape
        if growing.role == "hidden":
            unknown: list[Any] = [self._recorder.length(size, None) for size in tensor.shape]
            return torch.Size(unknown)
        size, stride = next(((n, s) for label, n, s in growing.axes if label == "position"), (0, 0))
        sizes: list[Any] = list(tensor.shape)
        for axis, step in enumerate(tensor.stride()):
            if size < 2:  # no stride tells which axis it is
                is_last = axis == tensor.ndim - 1 and growing.role == "input"
                sizes[axis] = growing.length if is_last else sizes[axis]
            elif step == stride and sizes[axis] == size:
                sizes[axis] = growing.length
            elif step and sizes[axis] > 1 and step <= stride < step * sizes[axis]:
                sizes[axis] = self._recorder.length(sizes[axis], None)
        return torch.Size(sizes)

    def part(self, tensor: Tensor, axis: int, item: Any, bounds: Any) -> tuple[Tensor, Any] | None:
        """An input's last position, or the weights without the sink's."""
        growing, view = self.of(tensor), self._recorder.view(tensor)
        assert growing is not None
        if growing.role == "input" and bounds == (-1, None, None) and view.same(view.buffer.whole):
            return growing.source, item
        if growing.role == "weights" and growing.sinks is not None and bounds == (None, -1, None):
            factors = self.factors(view)
            with self._recorder.paused():
                rest = tensor.narrow(axis, 0, tensor.shape[axis] - 1).contiguous()
            factors[axis] = [("position", rest.shape[axis])]
            self.derive(
                rest, factors, growing, length=self._recorder.length(rest.shape[axis], None)
            )
            return rest, slice(None)
        return None

    def factors(self, view: View) -> Factors:
        growing = self.growing[view.buffer]
        if growing.role == latent.EXPANDED:
            return latent.factors(view, growing)
        by_stride = {stride: (label, size) for label, size, stride in growing.axes if size > 1}
        repeats = by_stride.pop(0, None)
        found: Factors = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            found.append([("repeat", size)] if size > 1 and not stride else [])
            while size > 1 and stride:
                factor = by_stride.pop(stride, None)
                if factor is None or size % factor[1]:
                    raise Unsupported("reshapes its keys, values or scores in an unknown way")
                found[-1].insert(0, factor)
                size, stride = size // factor[1], stride * factor[1]
        if (
            by_stride
            or view.offset != view.buffer.whole.offset
            or (repeats and repeats[0] == "position")
        ):
            raise Unsupported("uses a part of its keys, values or scores")
        return found

    def derive(self, tensor: Tensor, factors: Factors, like: Growing, **changes: Any) -> None:
        """Labels a new tensor whose axes run over these factors."""
        axes = []
        for own, stride in zip(factors, tensor.stride(), strict=True):
            for label, size in reversed(own):
                axes.append((label, size, stride))
                stride *= size
        self.note(tensor, dataclasses.replace(like, axes=axes, **changes))

    def follow(self, node: Node, tensors: Sequence[Any], result: Any) -> None:
        """For an operation that reads something that grows."""
        name, first = node.name, node.reads[0]
        growing = self.growing.get(first.buffer)
        role = growing.role if growing else None
        if name == "_to_copy" and growing and growing.name == ENCODER_MASK:
            return self.hide(result, ENCODER_MASK if first.same(first.buffer.whole) else None)
        roles = {self.growing[v.buffer].role for v in node.reads if v.buffer in self.growing}
        if bias.BIAS in roles and role != "scores":
            return bias.follow(self._recorder, node, tensors, result)
        if role in ("hidden", "peak"):
            raise Unsupported(f"applies {name} to an argument that differs from call to call")
        if role == "input" and inputs.follow(self._recorder, node, tensors, result):
            return None
        if role == latent.EXPANDED and latent.follow_adapter(self, node, tensors, result):
            return None
        if name in ("clone", "_to_copy") and growing and role != "input":
            if result.dtype != first.dtype and not self._keeps_values(first.dtype, result.dtype):
                raise Unsupported("converts its keys, values or scores")
            self.derive(result, self.factors(first), latent.resolved(first, growing))
        elif name == "bmm":
            self._multiply(node, tensors[0], result)
        elif growing and role == "scores":
            self._score(node, growing, tensors, result)
        elif not latent.follow(self, node, tensors, result):
            raise Unsupported(f"applies {name} to what grows with the context")

    def _keeps_values(self, before: torch.dtype, after: torch.dtype) -> bool:
        entries = (each.source for each in self.growing.values() if each.role == "keys")
        allowed = torch.float32, self._autocast, *(entry.keys.dtype for entry in entries)
        return before in FLOATS and after in allowed

    def _score(self, node: Node, scores: Growing, tensors: Sequence[Any], result: Any) -> None:
        name, view = node.name, node.reads[0]
        factors, other = self.factors(view), node.argument(1, "other")
        if isinstance(other, View) and other.buffer.kind is Kind.CONSTANT and other.numel == 1:
            other = tensors[1].item()
        is_bare = scores.window is None and scores.sinks is None and not node.named.get("alpha")
        is_along = factors[-1][:1] == [("position", view.shape[-1])]
        is_last = is_along and type(other) is int and other in (-1, len(view.shape) - 1)
        second = self.growing.get(other.buffer) if isinstance(other, View) else None
        changes: dict[str, Any] | None = None
        is_linear = is_bare and scores.bias is None
        if name in ("mul", "mul_", "div", "div_") and is_linear and type(other) in (int, float):
            factor = other if name.startswith("mul") else 1 / other
            if factor > 0 and not node.named:
                changes = {"scale": scores.scale * factor, "softcap": scores.softcap * factor}
        elif name == "tanh" and is_linear and not scores.softcap:
            changes = {"softcap": 1.0}
        elif name in ("add", "add_") and is_bare and second and second.role == "mask":
            if is_along and other.dtype in FLOATS and result.shape == view.shape:
                changes = {"window": self.window_of(other, len(scores.q), view.shape)}
        elif name in ("add", "add_") and second and second.role == bias.BIAS and is_along:
            is_usual = result.shape[:3] == view.shape[:3] == (*scores.q.shape[:2], 1)
            if is_usual and scores.sinks is None and not node.named:
                changes = bias.added(self, other, scores)
        elif name in ("_softmax", "_safe_softmax") and is_last:
            changes = {"role": "weights"}
        elif name in ("max", "amax") and (is_last or (is_along and other in ([-1], (-1,)))):
            for each in result if name == "max" else [result]:
                self.note(each, Growing("peak", scores.length, source=view.buffer))
            return
        elif name == "sub" and second and second.role == "peak" and second.source is view.buffer:
            changes = {} if result.shape == view.shape and other.shape[-1] == 1 else None
        elif name == "cat" and is_last and len(node.reads) == 2 and scores.sinks is None:
            sinks = node.reads[1]
            is_shared = view.shape[0] == 1 or not sinks.strides[0]
            if sinks.shape == (*scores.q.shape[:2], 1, 1) and is_shared:
                factors[-1] = [("position", view.shape[-1] + 1)]
                length = self._recorder.length(view.shape[-1] + 1, None)
                changes = {"sinks": tensors[0][1][0, :, 0, 0], "length": length}
        if changes is None:
            raise Unsupported(f"applies {name} to its attention's scores")
        self.derive(result, factors, scores, **changes)

    def window_of(self, mask: View, batch: int, shape: Sequence[int]) -> int:
        """The mask's, once it is seen to give each sequence its own row."""
        labels = [[label for label, _ in own if label != "repeat"] for own in self.factors(mask)]
        is_own = len(shape) == 4 and shape[0] == batch and mask.shape[-1] == shape[-1]
        if not is_own or labels not in (
            [["batch"], [], [], ["position"]],
            [[], [], [], ["position"]],
        ):
            raise Unsupported("reshapes its attention's mask")
        return int(self.growing[mask.buffer].source)

    def _heads(self, view: View, tail: Sequence[str]) -> Growing:
        """Of keys or values whose leading axes are the sequences and their heads, in order."""
        growing = self.growing.get(view.buffer)
        if growing is not None:
            labels = [[label for label, _ in own] for own in self.factors(view)]
            leading = [label for own in labels[:-2] for label in own]
            are_heads = set(leading) <= set(_HEAD_AXES) and (
                "head" not in leading or leading == sorted(leading, key=_HEAD_AXES.index)
            )
            if are_heads and [label for own in labels[-2:] for label in own] == list(tail):
                return latent.resolved(view, growing)
        raise Unsupported("multiplies its cache in an unknown way")

    def _multiply(self, node: Node, left: Tensor, result: Tensor) -> None:
        a, b = node.reads
        weights = self.growing.get(a.buffer)
        if weights is None:
            keys = self._heads(b, ["feature", "position"])
            with self._recorder.recording():
                q = left.reshape(len(latent.entry_of(keys).keys), -1, a.shape[2])
            factors = [
                [("batch", len(q)), ("head", q.shape[1] // a.shape[1])],
                [("query", a.shape[1])],
            ]
            factors = [[f for f in own if f[1] > 1] for own in factors] + [
                [("position", b.shape[2])]
            ]
            self.derive(result, factors, Growing("scores", keys.length, source=keys, q=q))
            return
        labels = [label for own in self.factors(a) for label, _ in own]
        in_order = [label for label in ("batch", "head", "query", "position") if label in labels]
        if weights.role != "weights" or labels != in_order or a.shape[2] != b.shape[1]:
            raise Unsupported("weighs its values in an unknown way")
        self._attend(weights, self._heads(b, ["position", "feature"]), result)

    def scaled_dot_product(
        self,
        function: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **named: Any,
    ) -> Tensor:
        arguments, recorder = (query, key, value, attn_mask, dropout_p, is_causal), self._recorder
        with recorder.paused():
            result: Tensor = function(*arguments, **named).contiguous()
        mask = self.of(attn_mask)
        if dropout_p:
            recorder.refuse("has dropout in its attention, and is in training mode")
        elif self.of(key) is None:
            recorder.add(recorder.with_autocast(function), arguments, named, [result])
        elif (
            is_causal
            or query.ndim != 4
            or (attn_mask is not None and not (mask and mask.role in ("mask", bias.BIAS)))
        ):
            recorder.refuse("attends with a mask or a bias of its own")
        else:
            self.attend(query, key, value, attn_mask, result, scale=named.get("scale"))
        return result

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, result: Tensor, **options: Any
    ) -> None:
        """Records attention that gave a contiguous `result`. `options` are fields of Growing."""
        recorder = self._recorder
        try:
            keys, values = (self._heads(recorder.view(x), ["position", "feature"]) for x in (k, v))
            is_one_query, q = q.shape[2] == 1, q.reshape(len(q), -1, q.shape[-1])
            options["scale"] = options.get("scale") or 1 / math.sqrt(q.shape[-1])
            weights = Growing("weights", keys.length, source=keys, q=q, **options)
            if mask is not None and (own := self.of(mask)):
                view = recorder.view(mask)
                if own.role == bias.BIAS and is_one_query:
                    weights = dataclasses.replace(weights, **bias.added(self, view, weights))
                elif own.role == "mask":
                    window = self.window_of(view, len(q), recorder.view(k.mT).shape)
                    weights = dataclasses.replace(weights, window=window)
                else:
                    raise Unsupported("attends with a mask or a bias of its own")
            self._attend(weights, values, result)
        except Unsupported as reason:
            recorder.refuse(str(reason))

    def _attend(self, weights: Growing, values: Growing, result: Tensor) -> None:
        recorder, keys = self._recorder, weights.source
        entry = latent.entry_of(keys)
        if entry is not latent.entry_of(values):
            raise Unsupported("attends to the keys of one layer and the values of another")
        is_padded = self.is_encoder_padded if entry.is_cross else self.is_padded
        if is_padded if weights.window is None else (weights.window == ENCODED) != entry.is_cross:
            raise Unsupported("attends without the mask")
        windows = [window for window in (weights.window, entry.window) if window and window > 0]
        options = {"scale": weights.scale, "softcap": weights.softcap, "sinks": weights.sinks}
        options |= {"window": min(windows, default=0), "cache": entry.name, "bias": weights.bias}
        options["quantized"] = entry.is_int8

        def attend(q: Tensor, is_latent: bool = False) -> Tensor:
            size = (entry.keys if is_latent else entry.values).shape[-1]
            q = q.to(entry.keys.dtype)
            with recorder.paused():
                out = q.new_zeros(*q.shape[:2], size)
            new = entry.keys[:, :, 0], entry.values[:, :, 0]
            recorder.add("attend", (q, *new), options | {"latent": is_latent}, [out])
            return out

        with recorder.recording(), torch.autocast(result.device.type, enabled=False):
            if (keys.role, values.role) == ("keys", "values"):
                out = attend(weights.q)
            else:
                out = latent.attend(weights.q, keys, values, attend)
            out = out.to(result.dtype).contiguous()
        recorder.assign(result, recorder.view(out).buffer)
        self.attended.add(entry.name)
