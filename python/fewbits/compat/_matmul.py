"""The differentiable products of `bitsandbytes`."""

from __future__ import annotations

from torch import Tensor

from fewbits._ops.products import Product
from fewbits.torch import MatmulLtState, QuantState, _functions, _operators
from fewbits.torch._bitsandbytes.state import int8_parts

__all__ = ["MatmulLtState", "matmul", "matmul_4bit"]


def into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)} but must have {tuple(result.shape)}")
    return out.copy_(result)


def _autocast(x: Tensor) -> Tensor:
    return x.to(_functions.autocast_dtype(x) or x.dtype)


def matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    state: MatmulLtState | None = None,
    threshold: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """A @ B.T + bias by LLM.int8. B is floats, or int8 codes whose scales are in `state.SCB`."""
    state = state or MatmulLtState()
    if threshold > 0:
        state.threshold = threshold
    if B.is_floating_point():
        return into(out, _operators.trainable_int8(_autocast(A), B, bias, state.threshold))
    scales = getattr(B, "SCB", None) if state.SCB is None else state.SCB
    if scales is None:
        raise ValueError("matmul: B is int8, so state.SCB must hold its scales")
    weight = int8_parts(B, scales)
    return into(
        out, _functions.multiply(_autocast(A), weight, bias, Product(threshold=state.threshold))
    )


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A @ W.T + bias for the codes B of a weight W, or A @ W if only that fits A's width."""
    if quant_state is None or quant_state.shape is None or len(quant_state.shape) != 2:
        raise ValueError("matmul_4bit: quant_state must be that of a matrix")
    x, weight = _autocast(A), quant_state._pack(B)
    rows, cols = quant_state.shape
    if x.shape[-1] != rows or rows == cols:
        return into(out, _functions.multiply(x, weight, bias))
    y = _functions.multiply(x, weight, None, Product(backward=True))
    return into(out, y if bias is None else y + bias.to(y.dtype))
