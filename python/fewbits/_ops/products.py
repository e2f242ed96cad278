"""Products with a quantized weight: linear, matmul and their grouped forms."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fewbits import _arrays, _checks, _loader, _tensor
from fewbits._arrays import Array, ArrayLike, ArrayT, Integers
from fewbits._arrays.runners import PlannedCall
from fewbits._calls import weights
from fewbits._calls.products import Plan, Request, UnsupportedError, kernel_names
from fewbits._context import GPU_ALIGNMENT, Buffer, CallContext
from fewbits._dtypes import FLOAT32, INT32, Shape
from fewbits._errors import OutOfRangeError
from fewbits._ops import operands, plan_cache
from fewbits._ops.activations import checked as checked_activations
from fewbits._ops.forcing import Forcing, force_kernel
from fewbits._tensor import QuantizedTensor

__all__ = [
    "Product",
    "UnsupportedError",
    "force_kernel",
    "grouped_linear",
    "grouped_matmul",
    "kernel_names",
    "linear",
    "matmul",
]

_MAX_GROUPED_ROWS = 2**31 - 1
_FLOAT32_RANGE = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)


class Product(NamedTuple):
    backward: bool = False  # x @ W instead of x @ W.T
    grouped: bool = False
    threshold: float = 0.0
    exact: bool = False
    activations: str | None = None
    input_scale: float = 0.0  # a checkpoint's static one, for x in the type of the weight's codes

    @property
    def name(self) -> str:
        return "grouped_" * self.grouped + ("matmul" if self.backward else "linear")

    def transposed(self) -> Product:
        """The product that carries gradients back through this one."""
        return Product(not self.backward, self.grouped, 0.0, self.exact, self.activations)

    def checked(self, q: QuantizedTensor) -> Product:
        name = self.name
        if len(_tensor.require(f"{name}: q", q).shape) != 2 + self.grouped:
            needed = "(E, N, K)" if self.grouped else "(N, K)"
            raise ValueError(f"{name}: the weight has shape {q.shape} but must have {needed}")
        threshold = _checks.real(f"{name}: threshold", self.threshold, 0)
        if threshold and not q._layout.is_llm_int8:
            found = "block-wise int8" if q.format == "int8" else q.format
            raise ValueError(f"{name}: threshold is for int8 weights, not {found}")
        if threshold:
            threshold = min(max(threshold, _FLOAT32_RANGE[0]), _FLOAT32_RANGE[1])
        exact = _checks.flag(f"{name}: exact", self.exact)
        activations = checked_activations(name, self.activations)
        if activations and (exact or (threshold and activations != "int8")):
            raise ValueError(
                f"{name}: activations={activations!r} rules out "
                f"{'exact' if exact else 'a threshold'}: leave one of them out"
            )
        return Product(self.backward, self.grouped, threshold, exact, activations, self.input_scale)

    def result_shape(self, shape: Shape, weight: Shape) -> Shape:
        outputs, inputs = weight[-2:][:: -1 if self.backward else 1]
        if not shape or shape[-1] != inputs:
            found = f"{shape[-1]} columns" if shape else "no dimensions"
            raise ValueError(f"{self.name}: x has {found} but the weight {weight} needs {inputs}")
        if self.grouped and (len(shape) != 2 or shape[0] > _MAX_GROUPED_ROWS):
            raise ValueError(
                f"{self.name}: x has shape {shape} but must be (M, {inputs}), M < 2**31"
            )
        if self.grouped and not weight[0]:
            raise ValueError(f"{self.name}: the weight {weight} has no experts")
        return (*shape[:-1], outputs)


def linear(
    x: ArrayT,
    q: QuantizedTensor,
    bias: ArrayLike | None = None,
    *,
    out: ArrayT | None = None,
    threshold: float = 0.0,
    exact: bool = False,
    activations: str | None = None,
    stream: object = None,
) -> ArrayT:
    """`x @ W.T + bias`, without decoding the weight.

    Args:
        x: Shape (..., K).
        q: The weight W, of shape (N, K).
        bias: N floats.
        out: An array of the result's shape and dtype to write to.
        threshold: For int8, columns of x that hold a value this large are not quantized.
        exact: Use plain float32 arithmetic, which is slower.
        activations: "int8" or "fp8" rounds x to that type first, unless it has few rows. That adds
            an error of about 1% or 3%, and int8 is faster. Only the CPU has kernels for it.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        Shape (..., N), in the array type, dtype and device of x.

    Raises:
        TypeError: x is not float32, float16 or bfloat16, or `q` is not a QuantizedTensor.
        ValueError: The shapes or devices disagree.

    Examples:
        >>> q = fb.quantize(np.ones((8, 64), np.float32))
        >>> fb.linear(np.ones((2, 64), np.float32), q).shape
        (2, 8)
    """
    key: Any = None
    if out is None and stream is None:
        try:
            key = type(x), x.shape, x.dtype, bias is None, exact, threshold, activations
            y: ArrayT | None = q._plans[key](x, bias)
        except plan_cache.MISSES:
            y = None
        if y is not None:
            return y
    result: ArrayT = multiply(
        Product(False, False, threshold, exact, activations), x, q, bias, None, out, stream, key
    )
    return result


def matmul(
    x: ArrayT,
    q: QuantizedTensor,
    *,
    out: ArrayT | None = None,
    exact: bool = False,
    activations: str | None = None,
    stream: object = None,
) -> ArrayT:
    """`x @ W`: the backward pass of `linear`.

    Args:
        x: Shape (..., N).
        q: The weight W, of shape (N, K).
        out: An array of the result's shape and dtype to write to.
        exact: Use plain float32 arithmetic, which is slower.
        activations: As in `linear`.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        Shape (..., K), in the array type, dtype and device of x.

    Raises:
        TypeError: x is not float32, float16 or bfloat16, or `q` is not a QuantizedTensor.
        ValueError: The shapes or devices disagree.

    Examples:
        >>> q = fb.quantize(np.ones((8, 64), np.float32))
        >>> fb.matmul(np.ones((2, 8), np.float32), q).shape
        (2, 64)
    """
    key: Any = None
    if out is None and stream is None:
        try:
            key = type(x), x.shape, x.dtype, exact, activations
            y: ArrayT | None = q._plans[key](x, None)
        except plan_cache.MISSES:
            y = None
        if y is not None:
            return y
    result: ArrayT = multiply(
        Product(True, False, 0.0, exact, activations), x, q, None, None, out, stream, key
    )
    return result


def grouped_linear(
    x: ArrayT,
    q: QuantizedTensor,
    offsets: Integers,
    *,
    out: ArrayT | None = None,
    exact: bool = False,
    activations: str | None = None,
    stream: object = None,
) -> ArrayT:
    """`x[offsets[e]:offsets[e + 1]] @ W[e].T` for each expert e, in one call.

    Args:
        x: Shape (M, K), with its rows sorted by expert.
        q: The weights W, of shape (E, N, K).
        offsets: E + 1 integers that never decrease. Rows outside their range become zero. On a
            GPU they are not checked: wrong ones give unspecified values, but touch no other memory.
        out: An array of the result's shape and dtype to write to.
        exact: Use plain float32 arithmetic, which is slower.
        activations: As in `linear`.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        Shape (M, N), in the array type, dtype and device of x.

    Raises:
        TypeError: x is not float32, float16 or bfloat16, or `q` is not a QuantizedTensor.
        ValueError: The shapes or devices disagree, or offsets on the host are wrong.

    Examples:
        >>> experts = fb.quantize(np.ones((3, 8, 64), np.float32))
        >>> fb.grouped_linear(np.ones((5, 64), np.float32), experts, [0, 2, 2, 5]).shape
        (5, 8)
    """
    result: ArrayT = multiply(
        Product(False, True, 0.0, exact, activations), x, q, None, offsets, out, stream
    )
    return result


def grouped_matmul(
    x: ArrayT,
    q: QuantizedTensor,
    offsets: Integers,
    *,
    out: ArrayT | None = None,
    exact: bool = False,
    activations: str | None = None,
    stream: object = None,
) -> ArrayT:
    """`x[offsets[e]:offsets[e + 1]] @ W[e]` for each e: the backward pass of `grouped_linear`.

    Args:
        x: Shape (M, N), with its rows sorted by expert.
        q: The weights W, of shape (E, N, K).
        offsets: As in `grouped_linear`.
        out: An array of the result's shape and dtype to write to.
        exact: Use plain float32 arithmetic, which is slower.
        activations: As in `linear`.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        Shape (M, K), in the array type, dtype and device of x.

    Raises:
        TypeError: x is not float32, float16 or bfloat16, or `q` is not a QuantizedTensor.
        ValueError: The shapes or devices disagree, or offsets on the host are wrong.

    Examples:
        >>> experts = fb.quantize(np.ones((3, 8, 64), np.float32))
        >>> fb.grouped_matmul(np.ones((5, 8), np.float32), experts, [0, 2, 2, 5]).shape
        (5, 64)
    """
    result: ArrayT = multiply(
        Product(True, True, 0.0, exact, activations), x, q, None, offsets, out, stream
    )
    return result


def multiply(
    product: Product,
    x: Array,
    q: QuantizedTensor,
    bias: Array | None,
    offsets: Array | None,
    out: Array | None,
    stream: object,
    key: Hashable = None,
) -> Array:
    """Computes a product, unless a framework must take it over to trace or differentiate it."""
    product = product.checked(q)
    arguments = product, x, q, bias, offsets, out, stream
    if _arrays.needs_xla(x, bias, offsets, *q._parts.values()):
        return _arrays.xla_operations().multiply(*arguments)
    for array in (x, bias):
        adapter = None if array is None else _arrays.adapter_of(array)
        if adapter and (adapter.tracks_gradient(array) or adapter.is_observed()):
            return adapter.take_over().multiply(*arguments)
    return compute(*arguments, key)


def compute(
    product: Product,
    x: Array,
    q: QuantizedTensor,
    bias: Array | None,
    offsets: Array | None,
    out: Array | None = None,
    stream: object = None,
    key: Hashable = None,
    is_watched: bool = False,
) -> Array:
    """The general path of a checked product. With a `key`, it leaves a runner in the plan cache.

    `is_watched` says that whoever looks the key up sees to the weight's memory and to autograd.
    """
    epoch = _loader.state.epoch
    with CallContext(product.name, "x", x, stream) as context:
        inputs = context.input("x", x)
        shape = product.result_shape(inputs.shape, q.shape)
        weight = operands.weight_at(context, q)
        added = None if bias is None else context.input("bias", bias, shape=shape[-1:])
        rows = math.prod(shape[:-1])
        offsets_at = _offsets(context, offsets, q, rows) if product.grouped else 0
        if out is not None:
            operands.protect(context, q)
        result = context.output("out", out, shape, inputs.dtype)

        forcing = Forcing.current
        request = Request(
            backward=product.backward,
            m=rows,
            groups=q.shape[0] if product.grouped else 0,
            dtype=inputs.dtype,
            bias_dtype=added.dtype if added else inputs.dtype,
            exact=product.exact,
            threshold=product.threshold,
            has_dense=_has_dense(context, product, inputs, added, result),
            kernel=forcing.kernel if forcing else None,
            activations=product.activations,
            input_scale=product.input_scale,
        )
        plan = Plan(weight, request)
        if forcing:
            forcing.plans.append(plan)
        if plan.use_dense:
            _multiply_densely(context, plan, q, inputs, added, result)
        else:
            workspace = context.workspace(plan.workspace_bytes)
            bias_at = added.address if added else 0
            plan.run(inputs.address, bias_at, offsets_at, result.address, workspace, context.stream)

        if key is not None and inputs.size and result.size and not context.staged:
            parts = None if is_watched else list(q._parts.values())
            dtypes = inputs.dtype, added.dtype if added else None
            call = PlannedCall(plan, epoch, shape, *dtypes, q.shape, GPU_ALIGNMENT, parts)
            plan_cache.remember(q, key, inputs.adapter, x, call)
        return context.result(result)


def checked_offsets(operation: str, offsets: Array, experts: int, rows: int) -> Array:
    label = f"{operation}: offsets"
    array, values = operands.integers(label, offsets)
    if tuple(array.shape) != (experts + 1,):
        raise ValueError(
            f"{label} has shape {tuple(array.shape)} but {experts} experts need {(experts + 1,)}"
        )
    if values is not None:
        if (values[1:] < values[:-1]).any():
            raise ValueError(f"{label} must never decrease")
        if int(values[0]) < 0 or int(values[-1]) > rows:
            raise OutOfRangeError(
                f"{label} runs from {values[0]} to {values[-1]} but x has {rows} rows"
            )
    return array


def _offsets(context: CallContext, offsets: Array, q: QuantizedTensor, rows: int) -> int:
    array = checked_offsets(context.operation, offsets, q.shape[0], rows)
    if isinstance(offsets, operands.PYTHON_VALUES):
        return context.upload(array.astype(INT32)).address
    return context.input("offsets", array, None, convert=INT32).address


def _has_dense(
    context: CallContext, product: Product, x: Buffer, bias: Buffer | None, y: Buffer
) -> bool:
    if context.staged or product.grouped or product.exact or not x.size:
        return False
    same_library = y.adapter is x.adapter and (bias is None or bias.adapter is x.adapter)
    return same_library and x.adapter.has_dense(context.device)


def _multiply_densely(
    context: CallContext, plan: Plan, q: QuantizedTensor, x: Buffer, bias: Buffer | None, y: Buffer
) -> None:
    decoded = context.empty(q.shape, x.dtype)
    weights.dequantize(plan.weight, decoded.address, x.dtype, context.stream)
    added = bias and (bias.array if bias.dtype == x.dtype else x.adapter.copy(bias.array, x.dtype))
    x.adapter.dense_product(x.array, decoded.array, added, y.array, transpose=not plan.backward)
