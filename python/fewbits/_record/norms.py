"""An RMSNorm's gradient as one program.

Autograd's own saves each row's factor, and takes several launches to use it. So where the record
shows that a product is x * rsqrt(mean(x^2) + eps), however it is spelt, this is differentiated
in its place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._record.graph import Node, View

_LOOK_BACK = 8  # nodes


def eps_of(nodes: Sequence[Node], x: View, factor: View) -> float | None:
    """If the latest nodes have made the factor that normalises the rows of x."""
    recent = nodes[-_LOOK_BACK:]
    if any(node.changes for node in recent):
        return None
    made = {node.results[0]: node for node in recent if len(node.results) == 1 and not node.named}

    def operands(view: Any, *names: str) -> Sequence[Any]:
        node = made.get(view) if type(view) is View else None
        return (node.name, *node.arguments) if node and node.name in names else (None, None, None)

    _, total, *power = root = operands(factor, "rsqrt", "pow")
    _, mean, eps, *alpha = operands(total, "add")
    _, squares, *axes = operands(mean, "mean")
    is_root = power == ([] if root[0] == "rsqrt" else [-0.5])
    is_by_rows = axes in ([[-1], True], [[len(x.shape) - 1], True])
    is_square = operands(squares, "pow") == ("pow", x, 2)
    return (
        eps if is_root and is_by_rows and is_square and type(eps) is float and not alpha else None
    )


def is_differentiated_through(factor: Tensor, x: Tensor) -> bool:
    """Whether those four nodes lead autograd to x itself, and not to another view of its memory."""
    edge: Any = factor.grad_fn, 0
    for _ in range(4):
        edge = edge[0].next_functions[0] if edge[0] and edge[0].next_functions else (None, 0)
    if x.grad_fn is None:
        return getattr(edge[0], "variable", None) is x
    return edge[0] is x.grad_fn and edge[1] == x.output_nr


def _factor(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, eps: float) -> Tensor:
        context.save_for_backward(x)
        context.eps = eps
        return x * _factor(x, eps)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """Each factor has one reader, or it would be stored by a launch of its own."""
        (x,), (gradient,) = context.saved_tensors, gradients
        unit = x * _factor(x, context.eps)
        across = gradient - unit * (gradient * unit).mean(-1, keepdim=True)
        return _factor(x, context.eps) * across, None
