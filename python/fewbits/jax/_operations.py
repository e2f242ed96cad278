"""The functional API on JAX arrays, eager and under jit, grad and vmap."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fewbits import _arrays, _dtypes, _tensor
from fewbits._arrays import Array
from fewbits._calls import weights
from fewbits._calls.products import Plan, Request
from fewbits._containers.keys import Parts
from fewbits._dtypes import CODES, FLOAT32, FLOATS, INT32, DType, Shape
from fewbits._formats import layout as layouts
from fewbits._formats.layout import Layout
from fewbits._loader import Backend
from fewbits._ops import codec, products
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor
from fewbits.jax import _ffi
from fewbits.jax._ffi import Backends, is_traced


def _refuse_options(operation: str, out: object, stream: object) -> None:
    if out is not None:
        raise TypeError(f"{operation}: JAX arrays cannot be written to, so there is no `out`")
    if stream is not None:
        raise TypeError(f"{operation}: JAX chooses its own streams, so there is no `stream`")


def _operand(label: str, array: Array, dtypes: Collection[DType] | None = FLOATS) -> Array:
    """As something that JAX takes. Another library's array keeps its memory if it can."""
    if not is_traced(array):
        adapter, array = _arrays.accept(label, array)
        if adapter.name != "jax" and adapter.device(array) == "cpu":
            array = _arrays.to_numpy(array)
        elif adapter.name != "jax":
            array = jax.dlpack.from_dlpack(array)
    if dtypes is not None and array.dtype not in dtypes:
        raise TypeError(f"{label} is {array.dtype} but must be {_dtypes.describe(dtypes)}")
    return array


def _require_shape(label: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise ValueError(f"{label} has shape {array.shape} but must have {shape}")


def _parts(operation: str, q: QuantizedTensor) -> Parts:
    parts = {}
    for name, (shape, dtype) in q._layout.parts().items():
        label = f"{operation}: the weight's {name}"
        parts[name] = _operand(label, q._parts[name], (dtype,))
        _require_shape(label, parts[name], shape)
    return parts


def _integers(label: str, array: Array) -> Array:
    array = _operand(label, array, None)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{label} is {array.dtype} but must be of an integer type")
    return array


def quantize(
    w: Array,
    format: str,
    blocksize: int | None,
    nested: bool,
    symmetric: bool,
    method: str,
    importance: Array | None,
    table: Array | None,
    check_finite: bool,
    stream: object,
) -> QuantizedTensor:
    _refuse_options("quantize", None, stream)
    where = _ffi.backends("quantize", {"w": w})
    w = _operand("quantize: w", w)
    layout = layouts.choose(format, w.shape, w.dtype, blocksize, nested, symmetric)
    codec.check_method(layout, method, importance)
    levels = codec.checked_table(layout, table)
    if is_traced(importance):
        _require_shape("quantize: importance", importance, (layout.cols,))
    elif importance is not None:
        importance = codec.checked_importance(layout, importance, may_wait=True)
    packed_levels = None if levels is None else levels.tobytes()
    parts, not_finite = _quantize(where, layout, method, packed_levels, w, importance)
    if check_finite and is_traced(not_finite):
        raise ValueError("quantize: under jit or vmap w has no values yet: pass check_finite=False")
    if check_finite and np.asarray(not_finite)[0]:
        raise codec.not_finite_error()
    return _tensor.assemble(layout, parts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _quantize(
    where: Backends, layout: Layout, method: str, table: bytes | None, w: Array, importance: Array
) -> tuple[Parts, Array]:
    levels = None if table is None else np.frombuffer(table, FLOAT32)

    def workspace(backend: Backend) -> int:
        weighted = 0 if importance is None else weights.ALIGNED_ADDRESS
        options = weights.QuantizeOptions(
            backend, method, levels, weighted, weights.ALIGNED_ADDRESS
        )
        return weights.quantize_workspace(weights.Weight.stand_in(backend, layout), options)

    fields = {
        "weight": layout.native_fields(),
        "dtype": CODES[w.dtype],
        "method": weights.METHODS.index(method),
        "has_levels": levels is not None,
        "levels": [] if levels is None else levels.tolist(),
    }
    inputs = {"x": w, "importance": None if importance is None else importance.astype(FLOAT32)}
    outputs = {**layout.parts(), "not_finite": ((1,), INT32)}
    inputs = jax.lax.stop_gradient(inputs)
    results = _ffi.call(where, "quantize", fields, inputs, outputs, workspace)
    if not w.size:
        results["scales"] = jnp.zeros_like(results["scales"])
    return {name: results[name] for name in layout.parts()}, results["not_finite"]


def dequantize(q: QuantizedTensor, dtype: DType, stream: object) -> Array:
    _refuse_options("dequantize", None, stream)
    parts = _parts("dequantize", q)
    return _decode(_ffi.backends("dequantize", parts), q._layout, dtype, parts, None)


def embedding(indices: Array, q: QuantizedTensor, dtype: DType, stream: object) -> Array:
    _refuse_options("embedding", None, stream)
    where = _ffi.backends("embedding", {"indices": indices, "the weight": q._parts["codes"]})
    indices = _integers("embedding: indices", indices)
    return _decode(where, q._layout, dtype, _parts("embedding", q), indices)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _decode(where: Backends, layout: Layout, dtype: DType, parts: Parts, indices: Array) -> Array:
    parts = jax.lax.stop_gradient(parts)
    fields = {"weight": layout.native_fields(), "dtype": CODES[dtype]}
    if indices is None:
        return _ffi.call(where, "dequantize", fields, parts, {"y": (layout.shape, dtype)})["y"]

    def look_up(parts: Parts, indices: Array) -> Array:
        indices = indices.astype(f"i{max(indices.dtype.itemsize, 4)}")
        sizes = {**fields, "m": indices.size, "index_bytes": indices.dtype.itemsize}
        result = {"y": ((*indices.shape, layout.cols), dtype)}
        return _ffi.call(where, "embedding", sizes, {**parts, "indices": indices}, result)["y"]

    return _batching_rows(look_up)(parts, indices)


def _batching_rows(function: Any) -> Any:
    """Under vmap, a batch of the last argument alone becomes more rows of one call."""
    wrapped = jax.custom_batching.custom_vmap(function)

    def rule(size: int, batched: list[Any], *arguments: Any) -> tuple[Array, bool]:
        if not any(jax.tree.leaves(batched[:-1])):
            return wrapped(*arguments), True
        return _one_by_one(wrapped, size, batched, arguments), True

    wrapped.def_vmap(rule)
    return wrapped


def _one_by_one(function: Any, size: int, batched: list[Any], arguments: Any) -> Array:
    def one(index: Array) -> Array:
        picked = jax.tree.map(lambda a, b: a[index] if b else a, list(arguments), list(batched))
        return function(*picked)

    return jax.lax.map(one, jnp.arange(size))


def multiply(
    product: Product,
    x: Array,
    q: QuantizedTensor,
    bias: Array | None,
    offsets: Array | None,
    out: Array | None,
    stream: object,
) -> Array:
    name = product.name
    _refuse_options(name, out, stream)
    where = _ffi.backends(name, {"x": x, "the weight": q._parts["codes"], "bias": bias})
    x = _operand(f"{name}: x", x)
    shape = product.result_shape(x.shape, q.shape)
    if bias is not None:
        bias = _operand(f"{name}: bias", bias)
        _require_shape(f"{name}: bias", bias, shape[-1:])
    if product.grouped:
        if not is_traced(offsets):
            offsets = products.checked_offsets(name, offsets, q.shape[0], shape[0])
        offsets = _integers(f"{name}: offsets", offsets)
        _require_shape(f"{name}: offsets", offsets, (q.shape[0] + 1,))
    return _compiled_multiply(where, product, q._layout, _parts(name, q), bias, offsets, x)


def _plain_multiply(
    where: Backends,
    product: Product,
    layout: Layout,
    parts: Parts,
    bias: Array,
    offsets: Array,
    x: Array,
) -> Array:
    def run(parts: Parts, bias: Array, offsets: Array, x: Array) -> Array:
        request = Request(
            backward=product.backward,
            m=math.prod(x.shape[:-1]),
            groups=layout.shape[0] if product.grouped else 0,
            dtype=x.dtype,
            bias_dtype=x.dtype if bias is None else bias.dtype,
            exact=product.exact,
            threshold=product.threshold,
            has_dense=False,
            kernel=None,
            activations=product.activations,
        )
        return _ffi.call(
            where,
            "multiply",
            {"weight": layout.native_fields(), **request.fields()},
            {**parts, "x": x, "bias": bias, "indices": offsets},
            {"y": (product.result_shape(x.shape, layout.shape), x.dtype)},
            lambda backend: Plan(weights.Weight.stand_in(backend, layout), request).workspace_bytes,
        )["y"]

    if product.grouped:
        return run(parts, bias, offsets.astype(INT32), x)
    return _batching_rows(run)(parts, bias, offsets, x)


_multiply: Any = jax.custom_vjp(_plain_multiply, nondiff_argnums=(0, 1, 2))


def _forward(where: Backends, product: Product, layout: Layout, *arrays: Any) -> tuple[Array, Any]:
    return _multiply(where, product, layout, *arrays), arrays[:-1]


def _backward(where: Backends, product: Product, layout: Layout, saved: Any, dy: Array) -> Any:
    parts, bias, offsets = saved
    for_x = _multiply(where, product.transposed(), layout, parts, None, offsets, dy)
    if bias is None:
        return None, None, None, for_x
    return None, dy.sum(tuple(range(dy.ndim - 1)), FLOAT32).astype(bias.dtype), None, for_x


_multiply.defvjp(_forward, _backward)
_compiled_multiply = jax.jit(_multiply, static_argnums=(0, 1, 2))
