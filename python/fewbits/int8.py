"""The steps of LLM.int8, one at a time. `fewbits.linear` on an int8 weight fuses them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fewbits import _arrays, _checks, _dtypes
from fewbits._arrays import Array, ArrayLike
from fewbits._calls import int8 as calls
from fewbits._context import Buffer, CallContext
from fewbits._dtypes import FLOAT32, INT8, INT32

__all__ = ["Quantized", "matmul", "quantize_columns", "quantize_rows", "rescale"]

_LONGEST_SUM = (2**31 - 1) // 128**2


class Quantized(NamedTuple):
    """An element decodes as code * scale / 127."""

    codes: Array
    """int8, in the shape of the input."""
    scales: Array
    """float32: the largest magnitude of each row or column, outliers left out."""
    outliers: Array
    """bool, one per column: whether it holds an outlier."""


def quantize_rows(x: ArrayLike, *, threshold: float = 0.0, stream: object = None) -> Quantized:
    """Quantizes with one scale per row. A row with NaN gets a scale of NaN and codes of zero.

    Args:
        x: Shape (..., K).
        threshold: If above 0, an element at least that large in magnitude is an outlier, and the
            codes of its whole column are zero.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        The codes, the rows' scales, and which columns hold an outlier.

    Raises:
        TypeError: `x` is not float32, float16 or bfloat16.
        ValueError: It is a scalar, or the threshold is negative.

    Examples:
        >>> x = np.float32([[1, -2, 9], [3, 4, 0]])
        >>> fb.int8.quantize_rows(x, threshold=6.0).codes.tolist()
        [[64, -127, 0], [95, 127, 0]]
    """
    return _quantize("int8.quantize_rows", x, False, threshold, stream)


def quantize_columns(x: ArrayLike, *, threshold: float = 0.0, stream: object = None) -> Quantized:
    """Quantizes with one scale per column.

    Args:
        x: Shape (..., K).
        threshold: As in `quantize_rows`, but only the outliers themselves become zero.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        The codes, K scales, and which columns hold an outlier.

    Raises:
        TypeError: `x` is not float32, float16 or bfloat16.
        ValueError: It is a scalar, or the threshold is negative.

    Examples:
        >>> x = np.float32([[1, -2, 9], [3, 4, 0]])
        >>> fb.int8.quantize_columns(x).scales.tolist()
        [3.0, 4.0, 9.0]
    """
    return _quantize("int8.quantize_columns", x, True, threshold, stream)


def matmul(
    a: ArrayLike, b: ArrayLike, *, out: ArrayLike | None = None, stream: object = None
) -> Array:
    """The exact product `a @ b.T` of int8 arrays.

    Args:
        a: Shape (..., K).
        b: Shape (N, K).
        out: An int32 array to write to.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        int32 sums, of shape (..., N).

    Raises:
        TypeError: An operand is not int8.
        ValueError: The shapes disagree, or K is over 131,071, where a sum could overflow.

    Examples:
        >>> fb.int8.matmul(np.int8([[100, 100]]), np.int8([[100, 27]])).tolist()
        [[12700]]
    """
    with CallContext("int8.matmul", "a", a, stream) as context:
        left, right = context.input("a", a, (INT8,)), context.input("b", b, (INT8,))
        m, k = _as_matrix("int8.matmul: a", left)
        if len(right.shape) != 2 or right.shape[1] != k:
            raise ValueError(
                f"int8.matmul: b has shape {right.shape} but a {left.shape} needs (N, {k})"
            )
        if k > _LONGEST_SUM:
            raise ValueError(
                f"int8.matmul: a sum of {k} products could overflow int32; "
                f"split the columns into parts of at most {_LONGEST_SUM}"
            )
        n = right.shape[0]
        sums = context.output("out", out, (*left.shape[:-1], n), INT32)
        calls.matmul(
            context.backend, left.address, right.address, sums.address, m, n, k, context.stream
        )
        return context.result(sums)


def rescale(
    sums: ArrayLike,
    row_scales: ArrayLike,
    col_scales: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dtype: object = None,
    out: ArrayLike | None = None,
    stream: object = None,
) -> Array:
    """`sums * row_scales[..., None] * col_scales / 127**2 + bias`.

    Args:
        sums: int32, of shape (..., N).
        row_scales: One for each row of `sums`.
        col_scales: N floats.
        bias: N floats.
        dtype: Of the result. By default that of `out`, else float32.
        out: An array to write to.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        Floats in the shape of `sums`.

    Raises:
        TypeError: `sums` is not int32.
        ValueError: The shapes or devices disagree.

    Examples:
        >>> fb.int8.rescale(np.int32([[127**2]]), np.float32([2]), np.float32([3])).round(3)
        array([[6.]], dtype=float32)
    """
    if dtype is None and out is not None:
        adapter, plain = _arrays.accept("int8.rescale: out", out)
        wanted = _dtypes.resolve("int8.rescale: out", adapter.dtype(plain))
    else:
        wanted = FLOAT32 if dtype is None else _dtypes.resolve("int8.rescale: dtype", dtype)
    with CallContext("int8.rescale", "sums", sums, stream) as context:
        values = context.input("sums", sums, (INT32,))
        shape = _as_matrix("int8.rescale: sums", values)
        rows = context.input("row_scales", row_scales, shape=values.shape[:-1], convert=FLOAT32)
        cols = context.input("col_scales", col_scales, shape=shape[1:], convert=FLOAT32)
        offsets = None if bias is None else context.input("bias", bias, shape=shape[1:])
        result = context.output("out", out, values.shape, wanted)
        inputs = (values.address, rows.address, cols.address, offsets.address if offsets else 0)
        bias_dtype = offsets.dtype if offsets else FLOAT32
        calls.rescale(
            context.backend, inputs, bias_dtype, result.address, wanted, shape, context.stream
        )
        return context.result(result)


def _as_matrix(label: str, buffer: Buffer) -> tuple[int, int]:
    if not buffer.shape:
        raise ValueError(f"{label} is a scalar but must have at least one dimension")
    return math.prod(buffer.shape[:-1]), buffer.shape[-1]


def _quantize(
    operation: str, x: Array, by_column: bool, threshold: float, stream: object
) -> Quantized:
    threshold = _checks.real(f"{operation}: threshold", threshold, 0)
    with CallContext(operation, "x", x, stream) as context:
        values = context.input("x", x)
        shape = _as_matrix(f"{operation}: x", values)
        codes = context.empty(values.shape, INT8)
        scales = context.empty(shape[1:] if by_column else values.shape[:-1], FLOAT32)
        marks = context.empty(shape[1:], np.dtype(bool))
        outputs = (codes.address, scales.address, marks.address)
        calls.quantize(
            context.backend,
            values.address,
            values.dtype,
            shape,
            by_column,
            threshold,
            outputs,
            context.stream,
        )
        return Quantized(context.result(codes), context.result(scales), context.result(marks))
