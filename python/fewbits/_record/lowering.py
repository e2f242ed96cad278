"""Restates PyTorch's small operators as Pointwise ones. Any that it does not know stays a node."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fewbits._calls import layers
from fewbits._record.graph import FLOATS, Kind, Node, View, temporary
from fewbits._record.lengths import FreeSize
from fewbits._record.pointwise import Operand, Pointwise

READABLE = (*FLOATS, torch.int32, torch.int64, torch.bool, torch.uint8)

_BINARY = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "maximum": "max",
    "minimum": "min",
}
_UNARY = ("sigmoid", "silu", "tanh", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "abs")
_MOST_TERMS, _MOST_PRODUCTS = 16, 1 << 18  # of a matmul that is faster as a sum


class _Leave(Exception):
    """To PyTorch."""


def lower(node: Node, free: FreeSize) -> list[Any]:
    if getattr(node.function, "namespace", None) != "aten" or not node.writes:
        return [node]
    if not any(view.numel for view in node.writes):
        return []
    lowering = _Lowering(node, free)
    try:
        lowering.run()
    except _Leave:
        return [node]
    return lowering.made


class _Lowering:
    def __init__(self, node: Node, free: FreeSize) -> None:
        self.node, self.free, self.out = node, free, node.writes[0]
        self.made: list[Pointwise] = []

    def run(self) -> None:
        node, out, name = self.node, self.out, self.node.name
        if node.changes:
            name = name.removesuffix("_")
        # The later results of these are only for a gradient.
        has_more = len(node.writes) > 1 and name not in ("native_layer_norm", "_fused_rms_norm")
        if has_more or out.dtype not in FLOATS or "out" in node.named or _rank(out) > layers.AXES:
            raise _Leave
        if name in _BINARY:
            if node.argument(2, "alpha", 1) != 1 or node.named.get("rounding_mode"):
                raise _Leave
            self.emit(_BINARY[name], node.arguments[:2], out)
        elif name in _UNARY:
            self.emit(name, node.arguments[:1], out)
        else:
            method: Callable[..., None] | None = getattr(self, f"of_{name.strip('_')}", None)
            if method is None:
                raise _Leave
            method(node.arguments[0])

    def operand(self, given: Any, shape: tuple[int, ...]) -> Operand:
        if (
            type(given) is View
            and given.buffer.kind is Kind.CONSTANT
            and given.buffer.whole.numel == 1
        ):
            given = given.buffer.held.item()
        if type(given) in (int, float, bool):
            return float(given)
        if type(given) is not View or given.dtype not in READABLE:
            raise _Leave
        if given.buffer.kind is Kind.CONSTANT and given.buffer.held.is_cpu and not given.shape:
            raise _Leave
        return given.expand(shape)

    def emit(
        self, operation: str, operands: Any, out: View | None = None, constant: Any = 0.0
    ) -> View:
        """Without `out`, into float32 of the first operand's shape."""
        out = out or temporary(torch.float32, operands[0].shape)
        given = [self.operand(each, out.shape) for each in operands]
        self.made.append(Pointwise(operation, given, out, constant))
        return out

    def rows(self, x: View, axes: Any) -> list[int]:
        """The order of axes that puts the one to be reduced last."""
        axes = [axes] if type(axes) is int else axes
        if not axes or len(axes) != 1 or not x.shape or _rank(x) > layers.AXES:
            raise _Leave
        axis = axes[0] % len(x.shape)
        if not 1 < x.shape[axis] <= layers.MOST_ROW or self.free.divides(x.shape[axis]):
            raise _Leave
        return [*range(axis), *range(axis + 1, len(x.shape)), axis]

    def reduce(self, operation: str, x: View, scale: float = 1.0) -> View:
        out = temporary(torch.float32, (*x.shape[:-1], 1)).expand(x.shape)
        return self.emit(operation, [x], out, scale)

    def of_clone(self, x: View) -> None:
        self.emit("copy", [x], self.out)

    of_to_copy = of_clone

    def of_copy(self, _: View) -> None:
        self.emit("copy", self.node.arguments[1:2], self.out)

    def of_neg(self, x: View) -> None:
        self.emit("mul", [x, -1], self.out)

    def of_rsub(self, x: View) -> None:
        if self.node.argument(2, "alpha", 1) != 1:
            raise _Leave
        self.emit("sub", [self.node.arguments[1], x], self.out)

    def of_reciprocal(self, x: View) -> None:
        self.emit("div", [1, x], self.out)

    def of_relu(self, x: View) -> None:
        self.emit("max", [x, 0], self.out)

    def of_gelu(self, x: View) -> None:
        is_exact = self.node.named.get("approximate", "none") == "none"
        self.emit("gelu" if is_exact else "gelu_tanh", [x], self.out)

    def of_softplus(self, x: View) -> None:
        if (self.node.argument(1, "beta", 1), self.node.argument(2, "threshold", 20)) != (1, 20):
            raise _Leave
        self.emit("softplus", [x], self.out)

    def of_pow(self, x: View) -> None:
        power = self.node.arguments[1]
        if type(x) is not View or type(power) not in (int, float):
            raise _Leave
        if power in (0.5, -0.5):
            self.emit("sqrt" if power > 0 else "rsqrt", [x], self.out)
        elif power in (2, 3):
            self.emit("mul", [x if power == 2 else self.emit("mul", [x, x]), x], self.out)
        else:
            raise _Leave

    def of_clamp(self, x: View) -> None:
        least, most = self.node.argument(1, "min"), self.node.argument(2, "max")
        if least is not None:
            x = self.emit(
                "max", [x.expand(self.out.shape), least], self.out if most is None else None
            )
        if most is not None:
            self.emit("min", [x, most], self.out)

    of_hardtanh = of_clamp

    def of_clamp_min(self, x: View) -> None:
        self.emit("max", [x, self.node.arguments[1]], self.out)

    def of_clamp_max(self, x: View) -> None:
        self.emit("min", [x, self.node.arguments[1]], self.out)

    def of_sum(self, x: View) -> None:
        order = self.rows(x, self.node.argument(1, "dim"))
        if self.node.named.get("dtype") not in (None, torch.float32, x.dtype):
            raise _Leave
        x, out, name = x.permute(order), self.out, self.node.name
        strides = out.permute(order).strides[:-1] if len(out.shape) == len(order) else out.strides
        scale = 1 / x.shape[-1] if name == "mean" else 1
        self.emit("amax" if name == "amax" else "sum", [x], out.laid(x.shape, (*strides, 0)), scale)

    of_mean = of_amax = of_sum

    def of_bmm(self, a: View) -> None:
        """Such as Mamba-1's, which then joins the update of its state."""
        b, shape = self.node.arguments[1], (*self.out.shape, a.shape[2])
        size = math.prod(shape)
        if not 1 < shape[-1] <= _MOST_TERMS or size > _MOST_PRODUCTS or self.free.divides(size):
            raise _Leave
        a = a.laid(shape, (*a.strides[:2], 0, a.strides[2]))
        b = b.laid(shape, (b.strides[0], 0, b.strides[2], b.strides[1]))
        self.emit(
            "sum", [self.emit("mul", [a, b])], self.out.laid(shape, (*self.out.strides, 0)), 1
        )

    def of_repeat(self, x: View) -> None:
        pairs = zip(x.shape[::-1], self.out.shape[::-1], strict=False)
        if any(own not in (1, size) for own, size in pairs):
            raise _Leave
        self.emit("copy", [x], self.out)

    def of_softmax(self, x: View) -> None:
        order = self.rows(x, self.node.arguments[1])
        x = x.permute(order)
        powers = self.emit("exp", [self.emit("sub", [x, self.reduce("amax", x)])])
        self.emit("div", [powers, self.reduce("sum", powers)], self.out.permute(order))

    def of_native_layer_norm(self, x: View) -> None:
        _, shape, weight, bias, eps = self.node.arguments
        self.normalize(self.emit("center", [x]), shape, weight, bias, eps)

    def of_fused_rms_norm(self, x: View) -> None:
        _, shape, weight, eps = self.node.arguments
        self.normalize(x, shape, weight, None, eps)

    def normalize(self, x: View, shape: Any, weight: Any, bias: Any, eps: Any) -> None:
        if eps is None or any(view.buffer.readers for view in self.node.results[1:]):
            raise _Leave
        self.rows(x, [-1] * len(shape))
        x = self.emit("norm", [x], constant=eps)
        x = x if weight is None else self.emit("mul", [x, weight])
        self.emit("copy", [x if bias is None else self.emit("add", [x, bias])], self.out)

    def of_cat(self, pieces: list[View]) -> None:
        pieces, axis = [p for p in pieces if p.numel], self.node.argument(1, "dim", 0)
        if len(pieces) == 1:
            self.emit("copy", pieces, self.out)
        elif (
            len(pieces) > layers.MOST_PROGRAMS
            or any(p.dtype not in FLOATS for p in pieces)
            or self.free.divides(self.out.shape[axis])
        ):
            raise _Leave
        else:
            self.made.append(Pointwise("cat", pieces, self.out, axis % len(self.out.shape)))

    def of_stack(self, pieces: list[View]) -> None:
        axis = self.node.argument(1, "dim", 0) % len(self.out.shape)

        def widened(numbers: tuple[int, ...], new: int) -> tuple[int, ...]:
            return *numbers[:axis], new, *numbers[axis:]

        self.of_cat([p.laid(widened(p.shape, 1), widened(p.strides, 0)) for p in pieces])

    def of_embedding(self, table: View) -> None:
        self.gather(table, self.node.arguments[1])

    def of_index(self, table: View) -> None:
        if len(self.node.arguments[1]) != 1:
            raise _Leave
        self.gather(table, self.node.arguments[1][0])

    def gather(self, table: View, indices: View) -> None:
        rows, row, shape = table.shape[0], table.drop(0), self.out.shape
        is_small = rows < 1 << 24 and max(table.strides) < 1 << 31  # an index is a float32
        if not is_small or table.dtype not in FLOATS or self.free.divides(math.prod(table.shape)):
            raise _Leave
        spread = indices.laid(indices.shape + (1,) * len(row.shape), indices.strides + row.strides)
        operands = [self.operand(spread, shape), row.expand(shape)]
        self.made.append(Pointwise("gather", operands, self.out, (rows, table.strides[0])))


def _rank(view: View) -> int:
    return len(view.shape) - view.shape.count(1)
