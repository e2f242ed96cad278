"""Encoding and decoding: quantize, dequantize and embedding."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from fewbits import _arrays, _checks, _dtypes, _tensor
from fewbits._arrays import Array, ArrayLike, HostArray, Integers
from fewbits._calls import weights
from fewbits._context import CallContext
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT16, FLOAT32, INT32, INT64, DType
from fewbits._errors import OutOfRangeError
from fewbits._formats import layout as layouts
from fewbits._formats.catalog import GGUF_BITS, TRELLIS
from fewbits._formats.layout import Layout
from fewbits._formats.widening import wide_layout
from fewbits._ops import operands, repack, trellis
from fewbits._tensor import QuantizedTensor

_INFINITY_BITS = 0x7C00  # of float16


def quantize(
    w: ArrayLike,
    format: str = "nf4",
    *,
    blocksize: int | None = None,
    bits: float | None = None,
    nested: bool = False,
    symmetric: bool = True,
    method: str = "absmax",
    importance: ArrayLike | Sequence[float] | None = None,
    table: ArrayLike | Sequence[float] | None = None,
    check_finite: bool = True,
    stream: object = None,
) -> QuantizedTensor:
    """Quantizes a float32, float16 or bfloat16 array of any shape, on its own device.

    Args:
        w: The values, in an array of any supported library.
        format: "nf4", "fp4", "int4", "mxfp4" or "nvfp4" (4 bits); "dynamic8", "int8" or "fp8".
            Or one that is encoded on the CPU: "int2" and "int3", for rows of a multiple of 8;
            GGUF's "q2_k" to "q6_k" and "iq4_xs", of 256; and its "q4_0", "q4_1", "q5_0", "q5_1",
            "q8_0" and "iq4_nl", of 32.
            Or "trellis", for matrices and stacks: the least error for its size, but slow to make.
        blocksize: How many elements share a scale. For nf4 and fp4 a power of two from 32 to 4096
            (default 64), and for dynamic8 any number (default 256). For integers and fp8 a
            multiple of 16: int8 and fp8 default to a whole row, and the others to the largest of
            128, 64, 32 and 16 that divides a row. mxfp4 has 32, and nvfp4 16.
        bits: For trellis, those of each weight: 1 to 8 in steps of a half (default 4).
        nested: For nf4, fp4 and dynamic8: quantize the scales too, from 32 bits to about 8.
        symmetric: False gives each block of int4, int3 or int2 a zero point.
        method: "absmax" scales a block by its extremes, which gives bitsandbytes' bytes in its
            formats. "search" finds scales of lower error, for up to 4 bits and GGUF's formats.
        importance: For "search", how much each column's error counts: K non-negative numbers.
        table: For dynamic8, its 256 levels. The default is the signed dynamic map.
        check_finite: Refuse NaN and infinity. On a GPU this waits for the stream, so turn it
            off under graph capture.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        The codes and scales, held by the array library of `w`.

    Raises:
        TypeError: `w` is not an array of one of those dtypes.
        ValueError: `w` holds NaN or infinity, or an option does not suit the format.
        BackendError: No library can run on the arrays' device.

    Examples:
        >>> q = fb.quantize(np.ones((8, 64), np.float32))
        >>> q.format, q.shape, q.blocksize
        ('nf4', (8, 64), 64)
    """
    check_finite = _checks.flag("quantize: check_finite", check_finite)
    if isinstance(format, str) and format == TRELLIS.name:
        unused = {"blocksize": blocksize, "importance": importance, "table": table}
        if nested or not symmetric or method not in weights.METHODS:
            raise ValueError("quantize: trellis has no nested or symmetric, and always searches")
        for name in (name for name, value in unused.items() if value is not None):
            raise ValueError(f"quantize: trellis has no {name}: leave it out")
        return _to_trellis(w, layouts.check_rate("quantize: bits", bits), stream)
    if bits is not None:
        raise ValueError(f"quantize: bits is for trellis; {format} has its own")
    if (
        isinstance(format, str)
        and format in layouts.ON_THE_HOST
        and (place := _place_of(format, w, importance, stream))
    ):
        on_host = quantize(
            _arrays.to_numpy(w), format, blocksize=blocksize, nested=nested, symmetric=symmetric,
            method=method, importance=importance, table=table, check_finite=check_finite,
        )  # fmt: skip
        return _tensor.moved(on_host, *place)
    if _arrays.needs_xla(w, importance):
        q: QuantizedTensor = _arrays.xla_operations().quantize(
            w, format, blocksize, nested, symmetric, method, importance, table, check_finite, stream
        )
        return q
    with CallContext("quantize", "w", w, stream) as context:
        values = context.input("w", w)
        layout = layouts.choose(format, values.shape, values.dtype, blocksize, nested, symmetric)
        check_method(layout, method, importance)
        layout, levels = wide_layout(layout), checked_table(layout, table)
        importance_at = _importance(context, layout, importance, check_finite)
        # The rows of an int8 weight with no columns have scales, but no block to set them.
        allocate = context.empty if values.size else context.zeros
        parts = {name: allocate(*spec) for name, spec in layout.parts().items()}
        flag = context.empty((1,), INT32) if check_finite else None

        addresses = {name: part.address for name, part in parts.items()}
        weight = weights.Weight(context.backend, layout, addresses, parts)
        flag_at = flag.address if flag else 0
        gguf_bits = GGUF_BITS.get(format, (0, 0))
        options = weights.QuantizeOptions(
            context.backend, method, levels, importance_at, flag_at, gguf_bits
        )
        workspace = context.workspace(weights.quantize_workspace(weight, options))
        weights.quantize(weight, options, values.address, values.dtype, workspace, context.stream)
        if flag and (faults := context.download(flag)[0]):
            if faults == weights.BEYOND_SCALES:
                raise ValueError(
                    f"quantize: w has values too large for the float16 scales of {format}"
                )
            raise not_finite_error()
        results = {name: context.result(part) for name, part in parts.items()}
    return repack.narrowed(_tensor.assemble(layout, results))


def _to_trellis(w: Array, rate: float, stream: object) -> QuantizedTensor:
    place = _place_of(TRELLIS.name, w, None, stream) or (CPU, _arrays.accept("quantize: w", w)[0])
    values = _arrays.to_numpy(w)
    _dtypes.resolve("quantize: w", values.dtype)
    return _tensor.moved(trellis.encode(rate, values, device=place[0]), *place)


def _place_of(
    format: str, w: Array, importance: object, stream: object
) -> tuple[str, _arrays.Adapter] | None:
    """The device and library of an array that the CPU's encoders cannot take as it is."""
    if _arrays.needs_xla(None, w, importance):
        raise ValueError(f"quantize: {format} is encoded on the host, so not under jit or vmap")
    adapter, plain = _arrays.accept("quantize: w", w)
    if adapter.device(plain) == CPU and not _arrays.needs_xla(w):
        return None
    if stream is not None:
        raise ValueError(f"quantize: {format} is encoded on the host: leave stream out")
    if _arrays.needs_xla(w):
        _arrays.xla_operations()  # so that the result is a pytree
    return adapter.device(plain), adapter


def not_finite_error() -> ValueError:
    return ValueError(
        "quantize: w holds NaN or infinity. Replace those values, or pass check_finite=False "
        "to let them spoil their blocks"
    )


def check_method(layout: Layout, method: object, importance: Array | None) -> None:
    _checks.choice("quantize: method", method, weights.METHODS)
    if method == "search" and layout.spec.bits > 4 and layout.format not in GGUF_BITS:
        raise ValueError(
            f"quantize: method 'search' is for 4-bit formats or less, not {layout.format}"
        )
    if importance is not None and method != "search":
        raise ValueError("quantize: importance is only used by method='search'")


def _real_vector(label: str, array: Array, length: int) -> tuple[_arrays.Adapter, Array]:
    adapter, plain = _arrays.accept(label, array)
    dtype = adapter.dtype(plain)
    if dtype.kind not in "fiu" and not _dtypes.is_bfloat16(dtype):
        raise TypeError(f"{label} is {dtype} but must hold real numbers")
    if tuple(plain.shape) != (length,):
        raise ValueError(f"{label} has shape {tuple(plain.shape)} but must have {(length,)}")
    return adapter, plain


def _finite_float32(label: str, array: Array) -> HostArray:
    with np.errstate(all="ignore"):
        values = _arrays.to_numpy(array).astype(FLOAT32)
    if not np.isfinite(values).all():
        raise ValueError(f"{label} must be finite in float32")
    return values


def checked_table(layout: Layout, table: Array | None) -> HostArray | None:
    if table is None:
        return None
    label = "quantize: table"
    if layout.format != "dynamic8":
        raise ValueError(f"{label} is only for dynamic8; {layout.format} has fixed levels")
    return _finite_float32(label, _real_vector(label, table, layouts.TABLE_SIZE)[1])


def checked_importance(layout: Layout, importance: Array, may_wait: bool) -> HostArray | None:
    """Its values, unless reading them would wait for a GPU and that is not allowed."""
    label = "quantize: importance"
    adapter, plain = _real_vector(label, importance, layout.cols)
    if not may_wait and adapter.device(plain) != CPU:
        return None
    values = _finite_float32(label, plain)
    if (values < 0).any():
        raise ValueError(f"{label} must not be negative")
    return values


def _importance(
    context: CallContext, layout: Layout, importance: Array | None, may_wait: bool
) -> int:
    if importance is None:
        return 0
    values = checked_importance(layout, importance, may_wait)
    if values is None:
        return context.input("importance", importance, None, convert=FLOAT32).address
    return context.upload(values).address


def dequantize(
    q: QuantizedTensor, *, dtype: object = None, out: ArrayLike | None = None, stream: object = None
) -> Array:
    """Decodes a quantized tensor.

    On the host, a value that `dtype=float16` turns into infinity gives a RuntimeWarning.

    Args:
        q: The tensor.
        dtype: float32, float16 or bfloat16, as any framework's dtype or its name. By default that
            of `out`, else the original's.
        out: An array of the tensor's shape to write to.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        `out`, or a new array of the library and device that hold `q`.

    Raises:
        TypeError: `q` is not a QuantizedTensor, or the dtype is not one of those.
        ValueError: `out` has another shape or device.

    Examples:
        >>> q = fb.quantize(np.ones((8, 64), np.float32))
        >>> fb.dequantize(q, dtype="float16")[0, :3]
        array([1., 1., 1.], dtype=float16)
    """
    _tensor.require("dequantize: q", q)
    if dtype is None and out is not None:
        adapter, plain = _arrays.accept("dequantize: out", out)
        wanted = _dtypes.resolve("dequantize: out", adapter.dtype(plain))
    else:
        wanted = result_dtype("dequantize", q, dtype)
    if out is None and _arrays.needs_xla(*q._parts.values()):
        return _arrays.xla_operations().dequantize(q, wanted, stream)
    # The stream to follow is that of whoever will read the result.
    name, leader = ("the weight", q._parts["codes"]) if out is None else ("out", out)
    with CallContext("dequantize", name, leader, stream) as context:
        weight = operands.weight_at(context, q)
        if out is not None:
            operands.protect(context, q)
        result = context.output("out", out, q.shape, wanted)
        weights.dequantize(weight, result.address, wanted, context.stream)
        values = context.result(result)
    if wanted == FLOAT16 != q.dtype:
        _warn_of_overflow("dequantize", values, lambda: dequantize(q, dtype=FLOAT32))
    return values


def _warn_of_overflow(operation: str, half: Array, in_float32: Callable[[], Array]) -> None:
    """As NumPy's casts do. Only on the host, since a look at a GPU's result would wait for it."""
    adapter, plain = _arrays.accept(operation, half)
    if adapter.device(plain) != CPU:
        return
    values = adapter.to_numpy(plain)
    # As integers, which NumPy compares many times faster.
    positive, negative = (values.view(kind).max(initial=0) for kind in (np.int16, np.uint16))
    if positive < _INFINITY_BITS and negative < 0x8000 + _INFINITY_BITS:
        return
    if lost := (np.isinf(values) & np.isfinite(_arrays.to_numpy(in_float32()))).sum():
        warnings.warn(
            f"{operation}: {lost} values exceed float16 and became infinite; ask for bfloat16 or "
            "float32",
            RuntimeWarning,
            stacklevel=3,
        )


def result_dtype(operation: str, q: QuantizedTensor, dtype: object) -> DType:
    return q.dtype if dtype is None else _dtypes.resolve(f"{operation}: dtype", dtype)


def embedding(
    indices: Integers, q: QuantizedTensor, *, dtype: object = None, stream: object = None
) -> Array:
    """Decodes some rows of a weight.

    Args:
        indices: Integers of any shape, in an array or a list.
        q: A weight of shape (N, K).
        dtype: As in `dequantize`.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        An array of shape `indices.shape + (K,)`.

    Raises:
        IndexError: An index on the host is outside 0 to N - 1. On a GPU it gives a row of NaN.
        TypeError: `indices` are not integers, or `q` is not a QuantizedTensor.
        ValueError: `q` is not a matrix, or is on another device.

    Examples:
        >>> q = fb.quantize(np.ones((8, 64), np.float32))
        >>> fb.embedding([3, 0, 3], q).shape
        (3, 64)
    """
    _tensor.require("embedding: q", q)
    if len(q.shape) != 2:
        raise ValueError(f"embedding: the weight has shape {q.shape} but must be a matrix")
    wanted = result_dtype("embedding", q, dtype)
    is_literal = isinstance(indices, operands.PYTHON_VALUES)
    if not _arrays.needs_xla(None, indices):
        checked = _checked_indices(indices, q)
        indices = checked if is_literal else indices
    if _arrays.needs_xla(q._parts["codes"] if is_literal else indices, *q._parts.values()):
        return _arrays.xla_operations().embedding(indices, q, wanted, stream)
    if is_literal:
        indices = _arrays.move(indices, q.device, q._adapter)
    with CallContext("embedding", "indices", indices, stream) as context:
        weight = operands.weight_at(context, q)
        adapter, plain = _arrays.accept("embedding: indices", indices, context.stream)
        width = INT32 if adapter.dtype(plain) == INT32 else INT64
        picks = context.input("indices", indices, None, convert=width)
        result = context.empty((*picks.shape, q.shape[1]), wanted)
        weights.embedding(
            weight,
            picks.address,
            width.itemsize,
            picks.size,
            result.address,
            wanted,
            context.stream,
        )
        values = context.result(result)
    if wanted == FLOAT16 != q.dtype:
        _warn_of_overflow("embedding", values, lambda: embedding(indices, q, dtype=FLOAT32))
    return values


def _checked_indices(indices: Array, q: QuantizedTensor) -> Array:
    array, values = operands.integers("embedding: indices", indices)
    if values is not None and values.size:
        for index in (int(values.min()), int(values.max())):
            if not 0 <= index < q.shape[0]:
                raise OutOfRangeError(
                    f"embedding: indices holds {index} but the weight has {q.shape[0]} rows"
                )
    return array
