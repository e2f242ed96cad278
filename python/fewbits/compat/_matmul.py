"""The differentiable products of `bitsandbytes`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fewbits import int8
from fewbits._ops.products import Product
from fewbits.torch import MatmulLtState, QuantState, _functions, _operators
from fewbits.torch._bitsandbytes.linear import outlier_threshold
from fewbits.torch._bitsandbytes.state import int8_parts

__all__ = ["MatMul4Bit", "MatMul8bitFp", "MatMul8bitLt", "MatmulLtState", "matmul", "matmul_4bit"]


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
    """A @ B.T + bias by LLM.int8. B is floats, or int8 codes whose scales are in `state.SCB`.

    Without `state.has_fp16_weights` the weight is `state.CB`, which the first call fills from B.
    """
    state = state or MatmulLtState()
    if threshold > 0:
        state.threshold = threshold
    x, outliers = _autocast(A), outlier_threshold(state.threshold)
    codes = None if state.has_fp16_weights else state.CB
    if codes is None and B.is_floating_point():
        if state.has_fp16_weights or B.requires_grad:
            return into(out, _operators.trainable_int8(x, B, bias, outliers))
        codes, state.SCB, _ = int8.quantize_rows(B)
        state.CB = codes
    scales = getattr(B, "SCB", None) if state.SCB is None else state.SCB
    if scales is None:
        raise ValueError("matmul: the weight is int8, so state.SCB must hold its scales")
    weight = int8_parts(B if codes is None else codes, scales)
    return into(out, _functions.multiply(x, weight, bias, Product(threshold=outliers)))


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


# Programs call `apply` of bitsandbytes' autograd functions, which takes its arguments in order.


class MatMul4Bit:
    @staticmethod
    def apply(A: Tensor, B: Tensor, out: Any = None, bias: Any = None, state: Any = None) -> Tensor:
        return matmul_4bit(A, B, state, out, bias)


class MatMul8bitLt:
    @staticmethod
    def apply(A: Tensor, B: Tensor, out: Any = None, bias: Any = None, state: Any = None) -> Tensor:
        return matmul(A, B, out, state, bias=bias)


MatMul8bitFp = MatMul8bitLt
