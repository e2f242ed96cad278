"""Runs of pointwise operations that a kernel does in passing. Each is proved by its structure.

A kernel computes in float32 throughout, so it may leave out a rounding to its own 16-bit type.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fewbits._calls import layers
from fewbits._record.graph import Node, View
from fewbits._record.lengths import FreeSize
from fewbits._record.pointwise import Pointwise, look, uncast


def _both_ways(made: Pointwise | None) -> Iterator[tuple[Any, Any]]:
    if made:
        yield made.operands[0], made.operands[1]
        if made.operation in ("add", "mul"):
            yield made.operands[1], made.operands[0]


def _mean_of(view: Any, coarse: torch.dtype) -> View | None:
    total = look(uncast(view, coarse), "sum")
    is_mean = total and math.isclose(total.constant * view.shape[-1], 1)
    return uncast(total.operands[0]) if total and is_mean else None


def fold_norm(made: Pointwise) -> None:
    """x * rsqrt(mean(x * x) + eps), however it is spelt, is one operation, as does x - mean."""
    if made.operation not in ("mul", "div", "sub"):
        return
    for x, other in _both_ways(made):
        if type(x) is not View or type(other) is not View or not x.shape or other.strides[-1]:
            continue
        x = uncast(x)
        if made.operation == "sub":
            if (mean := _mean_of(other, x.dtype)) and mean.same(x):
                made.operation, made.operands = "center", [x]
            return
        root = look(uncast(other, x.dtype), "rsqrt" if made.operation == "mul" else "sqrt")
        for variance, eps in _both_ways(root and look(root.operands[0], "add")):
            square = look(_mean_of(variance, x.dtype), "mul") if type(eps) is float else None
            if square and len(square.reads) == 2 and all(uncast(v).same(x) for v in square.reads):
                made.operation, made.operands, made.constant = "norm", [x], eps
                return


def fold_cat(made: Pointwise) -> None:
    """Pieces that lie side by side already, as those of a split do, are one view."""
    if made.operation != "cat":
        return
    axis, (first, *_), start = made.constant, made.reads, 0
    whole = first.laid(made.out.shape, first.strides)
    for piece in made.reads:
        if not piece.same(whole.narrow(axis, start, piece.shape[axis])):
            return
        start += piece.shape[axis]
    made.operation, made.operands, made.constant = "copy", [whole], 0.0


def fold_turn(made: Pointwise, free: FreeSize) -> None:
    """stack([-x[..., 1::2], x[..., ::2]], -1), as RoPE of adjacent pairs has, is one operation."""
    out, pieces = made.out, made.reads
    if made.operation != "cat" or out.shape[made.constant :] != (2,) or len(out.shape) < 2:
        return
    negated, even, size = look(pieces[0].drop(-1), "mul"), pieces[1].drop(-1), 2 * out.shape[-2]
    if not negated or negated.operands[1] != -1 or size > layers.MOST_ROW or free.divides(size):
        return
    odd, shape = even.laid(even.shape, even.strides, 1), (*out.shape[:-2], size)
    is_alike = even.dtype == pieces[0].dtype == out.dtype and out.is_contiguous
    if is_alike and even.strides[-1] == 2 and any(view.same(odd) for view in negated.reads):
        made.operation, made.constant = "turn", 0.0
        made.operands = [even.laid(shape, (*even.strides[:-1], 1))]
        made.out = out.laid(shape, (*out.strides[:-2], 1))


def is_in_vectors(view: View) -> bool:
    """Whether a kernel can read its rows 16 bytes at a time."""
    outer = zip(view.shape[:-1], view.strides[:-1], strict=True)
    return view.strides[-1] == 1 and view.is_aligned and not any(n > 1 and s % 8 for n, s in outer)


def _varies_only_by_last(view: View) -> bool:
    return all(n == 1 or not s for n, s in zip(view.shape[:-1], view.strides[:-1], strict=True))


class Heads(NamedTuple):
    """An fb_heads."""

    x: View
    normalizes: bool = False
    eps: float = 0.0
    weight_offset: float = 0.0
    weight: View | None = None


class Rotation(NamedTuple):
    rotary: int = 0
    cos: View | None = None  # the lower half's
    sin: View | None = None
    upper_angles: int = 0


def heads_of(view: View, dtype: torch.dtype) -> Heads | None:
    """Of (batch, heads, size), with any norm of each head left to attention."""
    view = uncast(view, dtype)
    for normed, weight in [(view, None), *_both_ways(look(view, "mul"))]:
        norm, offset = look(uncast(normed, dtype), "norm"), float(weight is None)
        weight = uncast(weight, dtype)
        for bare, added in _both_ways(look(weight, "add")):
            if type(added) is float:
                weight, offset = uncast(bare, dtype), added
        if norm is None or type(weight) is float:
            continue
        arrays = [uncast(norm.operands[0]), *[weight] * (weight is not None)]
        are_vectors = all(v.dtype == dtype and is_in_vectors(v) for v in arrays)
        if are_vectors and (weight is None or _varies_only_by_last(weight)):
            return Heads(arrays[0], True, norm.constant, offset, weight)
    return Heads(view) if view.dtype == dtype and is_in_vectors(view) else None


def _terms(view: View, dtype: torch.dtype) -> dict[float, list[tuple[View, View]]]:
    """For a sum of two products: by sign, each way to read one as an x and an angle."""
    total, found = look(uncast(view, dtype), "add", "sub"), {}  # type: ignore[var-annotated]
    for index, term in enumerate(total.operands if total else ()):
        for x, angle in _both_ways(look(uncast(term, dtype), "mul")):
            sign, x = (
                -1.0 if index and total and total.operation == "sub" else 1.0,
                uncast(x, dtype),
            )
            if (negated := look(x, "mul")) and negated.operands[1] == -1:
                sign, x = -sign, uncast(negated.operands[0], dtype)
            while type(angle) is View and angle.dtype != dtype and (cast := look(angle, "copy")):
                angle = cast.operands[0] if angle.dtype == torch.float32 else None
            if type(x) is View and type(angle) is View and angle.dtype == dtype:
                is_shared = angle.shape[1] == 1 or not angle.strides[1]
                if is_shared and is_in_vectors(angle):
                    found.setdefault(sign, []).append((x, angle))
    return found


def _unrotated(view: View, rotary: int, dtype: torch.dtype) -> tuple[View, Rotation] | None:
    half, size = rotary // 2, view.shape[2]
    low = _terms(view.narrow(2, 0, half), dtype)
    high = _terms(view.narrow(2, half, half), dtype).get(1, []) if low else []
    for first, cos in low.get(1, []):
        x = first.laid(view.shape, first.strides)
        second, rest = x.narrow(2, half, half), x.narrow(2, rotary, size - rotary)
        sin = next((angle for each, angle in low.get(-1, []) if each.same(second)), None)
        if sin is None or (
            rest.numel and not uncast(view.narrow(2, rotary, size - rotary), dtype).same(rest)
        ):
            continue
        if cos.shape[0] > 1 and cos.strides[0] != sin.strides[0]:
            continue
        for upper in (0, half):
            wanted = (second, cos.narrow(2, upper, half)), (first, sin.narrow(2, upper, half))
            if all(any(a.same(x_) and b.same(angle) for x_, angle in high) for a, b in wanted):
                return x, Rotation(rotary, cos, sin, upper)
    return None


def attention_inputs(q: View, k: View, v: View) -> tuple[list[Heads | None], Rotation]:
    """What of the norms and RoPE attention can do itself. None for an input that needs a copy."""
    dtype, size = k.dtype, k.shape[2]
    if size % 16 or size > layers.MOST_PREPARED_SIZE or not size == q.shape[2] == v.shape[2]:
        return [Heads(x) if is_in_vectors(x) else None for x in (q, k, v)], Rotation()
    for rotary in range(size, 0, -16):
        if (of_q := _unrotated(q, rotary, dtype)) and (of_k := _unrotated(k, rotary, dtype)):
            (_, one), (_, other) = of_q, of_k
            heads = [heads_of(x, dtype) for x in (of_q[0], of_k[0])]
            angles = zip(one[1:3], other[1:3], strict=True)
            is_shared = all(a.drop(1).same(b.drop(1)) for a, b in angles)  # type: ignore[union-attr]
            if is_shared and one.upper_angles == other.upper_angles and all(heads):
                return [*heads, heads_of(v, dtype)], one
    return [heads_of(x, dtype) for x in (q, k, v)], Rotation()


def _log_of_rate(view: Any, coarse: torch.dtype) -> View | None:
    """a, if the view is -exp(a)."""
    negated = look(uncast(view, coarse), "mul")
    power = look(negated.operands[0], "exp") if negated and negated.operands[1] == -1 else None
    found = uncast(power.operands[0]) if power else None
    return found if type(found) is View else None


def fold_gates(named: dict[str, Any]) -> None:
    """Leaves to a recurrence what computes its step, its rate and its beta."""
    coarse = named["v"].dtype
    if named["rate"] is None:
        for rate, step in _both_ways(look(uncast(named["step"]), "mul")):
            logarithm = _log_of_rate(rate, coarse)
            if type(step) is View and logarithm and _varies_only_by_last(logarithm):
                named |= {"rate": rate, "step": step}
                break
    if logarithm := _log_of_rate(named["rate"], coarse):
        named |= {"rate": logarithm, "rate_is_log": True}
    named |= {name: uncast(named[name]) for name in ("step_bias", "skip")}
    # Mamba-1 takes the bias off a quantized layer's result, for the recurrence to add it again.
    if named["step_bias"] and (less := look(named["step"], "sub")):
        step, bias = less.operands
        if type(step) is type(bias) is View and bias.same(named["step_bias"].expand(bias.shape)):
            named |= {"step": step, "step_bias": None}
    is_bare = named["step_bias"] is None and named["step_function"] == "identity"
    if is_bare and (softplus := look(uncast(named["step"]), "softplus")) and softplus.reads:
        named |= {"step": softplus.reads[0], "step_function": "softplus"}
        for step, bias in _both_ways(look(named["step"], "add")):
            if type(step) is type(bias) is View and _varies_only_by_last(bias):
                named |= {"step": uncast(step), "step_bias": uncast(bias)}
                break
    if (sigmoid := look(uncast(named["beta"], coarse), "sigmoid")) and sigmoid.reads:
        named |= {"beta": uncast(sigmoid.reads[0]), "beta_function": "sigmoid"}


def fold_addend(made: Pointwise, products: dict[Any, Node]) -> Node | None:
    """y + scale * a dense product, as LoRA has it, becomes that product with an addend."""
    total = made if made.operation == "add" else None
    if made.operation == "copy" and made.reads and len(made.reads[0].buffer.readers) == 1:
        total = look(made.reads[0], "add")
    dtype = made.out.dtype
    for addend, rest in _both_ways(total):
        rest, scale = uncast(rest, dtype), 1.0
        if (scaled := look(rest, "mul")) and type(scaled.operands[1]) is float:
            rest, scale = uncast(scaled.operands[0], dtype), scaled.operands[1]
        product = products.get(rest.buffer) if type(rest) is type(addend) is View else None
        if product is None or product.named["addend"] or len(rest.buffer.readers) != 1:
            continue
        shape = product.results[0].shape
        if (
            addend.dtype == dtype
            and rest.covers
            and all(v.is_contiguous for v in (addend, rest, made.out))
        ):
            named = product.named | {"addend": addend.reshape(shape), "scale": scale}
            return Node("dense", (), named, [made.out.reshape(shape)])  # type: ignore[list-item]
    return None
