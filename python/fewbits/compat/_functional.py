"""`bitsandbytes.functional`: its signatures over the operations of fewbits."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

import fewbits as fb
from fewbits import _dtypes, _tensor, int8
from fewbits._formats.layout import Layout, check_blocksize
from fewbits._formats.levels import dynamic_map
from fewbits.compat._lib import lib
from fewbits.compat._maps import (
    create_dynamic_map,
    create_fp8_map,
    create_linear_map,
    create_normal_map,
    get_4bit_type,
)
from fewbits.compat._matmul import into, matmul_4bit
from fewbits.compat._paged import (
    FIRST_CUDA_DEVICE,
    GlobalPageManager,
    elementwise_func,
    fill,
    get_paged,
    prefetch_tensor,
)
from fewbits.compat.optim_functional import optimizer_update_8bit_blockwise, optimizer_update_32bit
from fewbits.torch import QuantState, _functions
from fewbits.torch._bitsandbytes.linear import outlier_threshold
from fewbits.torch._bitsandbytes.state import (
    int8_parts,
    pack_dict_to_tensor,
    store,
    unpack_tensor_to_dict,
)

__all__ = [
    "FIRST_CUDA_DEVICE",
    "C",
    "CUBLAS_Context",
    "GlobalPageManager",
    "QuantState",
    "batched_igemm",
    "check_matmul",
    "create_dynamic_map",
    "create_fp8_map",
    "create_linear_map",
    "create_normal_map",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_fp4",
    "dequantize_nf4",
    "elementwise_func",
    "fill",
    "gemv_4bit",
    "get_4bit_type",
    "get_paged",
    "get_ptr",
    "has_avx512bf16",
    "igemm",
    "int8_double_quant",
    "int8_linear_matmul",
    "int8_mm_dequant",
    "int8_vectorwise_dequant",
    "int8_vectorwise_quant",
    "is_on_gpu",
    "lib",
    "name2qmap",
    "optimizer_update_8bit_blockwise",
    "optimizer_update_32bit",
    "pack_dict_to_tensor",
    "prefetch_tensor",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_fp4",
    "quantize_nf4",
    "unpack_tensor_to_dict",
]

C = 127.0
name2qmap = {"dynamic": torch.tensor(dynamic_map(True))}


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    options = {"blocksize": blocksize, "nested": bool(compress_statistics), "check_finite": False}
    codes, state = QuantState._quantize(A, quant_type, **options)
    state.absmax = into(absmax, state.absmax)
    return into(out, store(codes, quant_storage)), state


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    state = quant_state
    if state is None:
        if absmax is None or out is None:
            raise ValueError("dequantize_4bit: pass quant_state, or both absmax and out")
        state = QuantState(absmax, out.shape, None, blocksize or 64, quant_type, out.dtype)
    dtype = (state.dtype or torch.float32) if out is None else out.dtype
    values = into(out, _functions.dequantize(state._pack(A), dtype))
    # Programs ask for the transpose by transposing the column of codes.
    is_transposed = A.ndim == 2 and A.shape[0] == 1 < A.shape[1] and values.ndim == 2
    return values.t() if is_transposed else values


def _quantizer(quant_type: str) -> Callable[..., tuple[Tensor, QuantState]]:
    def quantize(
        A: Tensor,
        absmax: Tensor | None = None,
        out: Tensor | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = False,
        quant_storage: torch.dtype = torch.uint8,
    ) -> tuple[Tensor, QuantState]:
        options = (blocksize, compress_statistics, quant_type, quant_storage)
        return quantize_4bit(A, absmax, out, *options)

    return quantize


def _dequantizer(quant_type: str) -> Callable[..., Tensor]:
    def dequantize(
        A: Tensor,
        quant_state: QuantState | None = None,
        absmax: Tensor | None = None,
        out: Tensor | None = None,
        blocksize: int | None = None,
    ) -> Tensor:
        return dequantize_4bit(A, quant_state, absmax, out, blocksize, quant_type)

    return dequantize


quantize_nf4, quantize_fp4 = _quantizer("nf4"), _quantizer("fp4")
dequantize_nf4, dequantize_fp4 = _dequantizer("nf4"), _dequantizer("fp4")


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    if state is None:
        raise ValueError("gemv_4bit: state must be the QuantState of B")
    return matmul_4bit(A, B, state, out)


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    q = fb.quantize(
        A, "dynamic8", blocksize=blocksize, nested=bool(nested), table=code, check_finite=False
    )
    parts, offset, inner = q._parts, None, None
    if nested:
        offset, table = parts["nested_offset"].view(()), parts["nested_table"]
        inner = QuantState(parts["nested_scales"], None, table, blocksize, None, torch.float32)
    scales = into(absmax, parts["scales"])
    state = QuantState(scales, None, parts["table"], blocksize, None, A.dtype, offset, inner)
    return into(out, parts["codes"]), state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    state = quant_state
    if state is None:
        if absmax is None:
            raise ValueError("dequantize_blockwise: pass quant_state or absmax")
        state = QuantState(absmax, None, code, blocksize)
    if A.dtype != torch.uint8:
        raise TypeError(f"dequantize_blockwise: A is {A.dtype} but must be uint8")
    label = "dequantize_blockwise: blocksize"
    size, second = check_blocksize(label, "dynamic8", state.blocksize), 0
    table = name2qmap["dynamic"] if state.code is None else state.code
    parts: dict[str, Any] = {"codes": A, "scales": state.absmax, "table": table}
    if state.state2 is not None and state.absmax.dtype == torch.uint8:
        second = check_blocksize(label, "dynamic8", state.state2.blocksize)
        parts["nested_scales"], parts["nested_table"] = state.state2.absmax, state.state2.code
        parts["nested_offset"] = state.offset
    dtype = _dtypes.resolve("dequantize_blockwise: dtype", state.dtype or torch.float32)
    layout = Layout("dynamic8", tuple(A.shape), dtype, size, second)
    q = _tensor.from_parts(layout, {name: part.to(A.device) for name, part in parts.items()})
    values: Tensor = fb.dequantize(q, out=out)
    return values


def _columns(outliers: Tensor, threshold: float) -> Tensor | None:
    return outliers.nonzero()[:, 0] if threshold > 0 else None


def int8_vectorwise_quant(
    A: Tensor, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    codes, scales, outliers = int8.quantize_rows(A, threshold=outlier_threshold(threshold))
    return codes, scales.flatten(), _columns(outliers, threshold)


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    if A.dtype != torch.int8:
        raise TypeError(f"int8_vectorwise_dequant: A is {A.dtype} but must be int8")
    return _functions.dequantize(int8_parts(A, stats.float()), torch.float32)


def int8_double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    if col_stats is not None or row_stats is not None:
        raise ValueError("int8_double_quant: it finds col_stats and row_stats itself; pass None")
    by_row, row_scales, outliers = int8_vectorwise_quant(A, threshold)
    by_column, column_scales, _ = int8.quantize_columns(A, threshold=outlier_threshold(threshold))
    return into(out_row, by_row), into(out_col, by_column), row_scales, column_scales, outliers


def int8_linear_matmul(
    A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32
) -> Tensor:
    if dtype != torch.int32:
        raise ValueError(f"int8_linear_matmul: dtype is {dtype} but must be torch.int32")
    sums: Tensor = int8.matmul(A, B, out=out)
    return sums


def int8_mm_dequant(
    A: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    rows, dtype = row_stats.reshape(A.shape[:-1]), torch.float16 if out is None else None
    values: Tensor = int8.rescale(A, rows, col_stats.flatten(), bias, dtype=dtype, out=out)
    return values


def _oriented(tensor: Tensor, transposed: bool) -> Tensor:
    return tensor.mT if transposed else tensor


def check_matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None,
    transposed_A: bool,
    transposed_B: bool,
    expected_type: torch.dtype = torch.int8,
) -> tuple[int, ...]:
    """The shape of A @ B."""
    if A.dtype != expected_type or B.dtype != expected_type:
        raise TypeError(f"A and B are {A.dtype} and {B.dtype} but must be {expected_type}")
    a, b = _oriented(A, transposed_A).shape, _oriented(B, transposed_B).shape
    if not 2 <= len(b) <= len(a) <= 3 or a[-1] != b[-2] or b[:-2] not in ((), a[:-2]):
        raise ValueError(f"shapes {tuple(a)} and {tuple(b)} cannot be multiplied")
    return (*a[:-1], b[-1])


def igemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
) -> Tensor:
    """The int32 product A @ B of int8 matrices, or batches of them."""
    shape = check_matmul(A, B, out, transposed_A, transposed_B)
    a, b = _oriented(A, transposed_A), _oriented(B, not transposed_B)
    sums = A.new_empty(shape, dtype=torch.int32)
    for left, right, result in zip(a, b, sums, strict=True) if b.ndim == 3 else [(a, b, sums)]:
        int8.matmul(left, right, out=result)
    return into(out, sums)


batched_igemm = igemm


def is_on_gpu(tensors: Iterable[Tensor | None]) -> bool:
    """True, or a RuntimeError unless all are on one GPU."""
    devices = {t.device for t in tensors if t is not None and not getattr(t, "is_paged", False)}
    if len(devices) > 1 or any(device.type == "cpu" for device in devices):
        raise RuntimeError(f"the tensors must be on one GPU, not {sorted(map(str, devices))}")
    return True


def get_ptr(A: Tensor | None) -> ctypes.c_void_p | None:
    return None if A is None else ctypes.c_void_p(A.data_ptr())


def has_avx512bf16() -> bool:
    """Programs ask in order to learn whether weights get repacked, and here they never do."""
    return False


class CUBLAS_Context:
    """fewbits does not use cuBLAS, so there is no handle to give."""

    @classmethod
    def get_instance(cls) -> CUBLAS_Context:
        return cls()

    def initialize(self) -> None:
        """There is nothing to set up."""

    def get_context(self, device: object) -> NoReturn:
        raise NotImplementedError("fewbits is standing in for bitsandbytes, and has no cuBLAS")
