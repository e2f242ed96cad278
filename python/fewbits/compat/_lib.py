"""`bitsandbytes.cextension`: the few C entry points that other packages call with raw pointers.

As in C, nothing can check that a pointer has the memory that the sizes imply. The memory is the
current GPU's, or the host's in a process that has used no GPU.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fewbits import _dtypes, _tensor
from fewbits._arrays.torch_adapter import torch_dtype
from fewbits._formats.layout import Layout, check_blocksize
from fewbits._ops import codec, products
from fewbits._tensor import QuantizedTensor
from fewbits.torch._parts import tensor_at

__all__ = ["BNB_BACKEND", "HIP_ENVIRONMENT", "lib"]

HIP_ENVIRONMENT = torch.version.hip is not None
BNB_BACKEND = "ROCm" if HIP_ENVIRONMENT else "CUDA" if torch.cuda.is_available() else "CPU"

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _integer(value: Any) -> int:
    """Arguments come as ctypes' values or as plain ones. A null pointer is None."""
    return operator.index(getattr(value, "value", value) or 0)


def _at(label: str, pointer: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not _integer(pointer) or min(shape) < 0:
        raise ValueError(f"bitsandbytes' lib: {label} is null, or has a negative size")
    on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return tensor_at(_integer(pointer), shape, dtype, device)


def _weight(layout: Layout, **pointers: Any) -> QuantizedTensor:
    specs = layout.parts().items()
    parts = {n: _at(n, pointers[n], shape, torch_dtype(dtype)) for n, (shape, dtype) in specs}
    return _tensor.assemble(layout, parts)


def _stream(out: Tensor, stream: Any) -> int | None:
    return _integer(stream) if out.is_cuda else None


def _dequantize(
    dtype: torch.dtype,
    format: str,
    code: Any,
    A: Any,
    absmax: Any,
    out: Any,
    blocksize: Any,
    n: Any,
    stream: Any = None,
) -> None:
    size = check_blocksize("bitsandbytes' lib: blocksize", format, _integer(blocksize))
    values = _at("out", out, (_integer(n),), dtype)
    layout = Layout(format, (_integer(n),), _dtypes.FLOAT32, size)
    q = _weight(layout, codes=A, scales=absmax, table=code)
    codec.dequantize(q, out=values, stream=_stream(values, stream))


@functools.lru_cache(256)
def _layout_with(levels: tuple[float, ...], shape: tuple[int, int], blocksize: int) -> Layout:
    return Layout("nf4", shape, _dtypes.FLOAT32, blocksize, levels=levels)


def _multiply(
    dtype: torch.dtype,
    m: Any,
    n: Any,
    k: Any,
    A: Any,
    B: Any,
    absmax: Any,
    code: Any,
    out: Any,
    lda: Any,
    ldb: Any,
    ldc: Any,
    blocksize: Any,
    stream: Any = None,
) -> None:
    """One row A (k,) times the weight B (m, k). Reading the 16 levels waits for the GPU."""
    rows, cols = _integer(m), _integer(k)
    if _integer(n) != 1 or _integer(ldb) != (cols + 1) // 2:
        raise ValueError("bitsandbytes' lib: this product needs n = 1, and ldb = (k + 1) // 2")
    size = check_blocksize("bitsandbytes' lib: blocksize", "nf4", _integer(blocksize))
    levels = tuple(_at("code", code, (16,), torch.float32).tolist())
    q = _weight(_layout_with(levels, (rows, cols), size), codes=B, scales=absmax)
    y = _at("out", out, (rows,), dtype)
    products.linear(_at("A", A, (cols,), dtype), q, out=y, stream=_stream(y, stream))


def _absent(name: str, *_: object) -> NoReturn:
    raise NotImplementedError(
        f"bitsandbytes' lib.{name} is not available: fewbits is standing in, and has only its "
        "cdequantize_blockwise_* and cgemm_4bit_inference_naive_* for GPUs"
    )


class _Library:
    compiled_with_cuda = torch.cuda.is_available()

    def __init__(self) -> None:
        for name, dtype in _DTYPES.items():
            vars(self)[f"cgemm_4bit_inference_naive_{name}"] = functools.partial(_multiply, dtype)
            for ending, format in {"": "dynamic8", "_nf4": "nf4", "_fp4": "fp4"}.items():
                function = functools.partial(_dequantize, dtype, format)
                vars(self)[f"cdequantize_blockwise_{name}{ending}"] = function

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        """Packages bind symbols as they are imported, so an absent one fails only when called."""
        if name.startswith("__"):
            raise AttributeError(name)
        return functools.partial(_absent, name)


lib = _Library()
