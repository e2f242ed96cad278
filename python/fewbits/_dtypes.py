"""Inside the package every element type is a NumPy dtype, whichever framework it came from."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)

# The fb_dtype of each.
CODES = {dtype: code for code, dtype in enumerate(FLOATS)}


def resolve(label: str, dtype: object, allowed: Collection[DType] | None = FLOATS) -> DType:
    """Accepts any framework's dtype, or its name. `label` opens the error message."""
    name = dtype
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    try:
        resolved: DType = np.dtype(name).newbyteorder("=")  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{label} is {dtype!r}, which is not a dtype fewbits knows") from None
    if allowed is not None and resolved not in allowed:
        raise TypeError(f"{label} is {resolved} but must be {describe(allowed)}")
    return resolved


def describe(dtypes: Collection[DType]) -> str:
    """Such as "float32, float16 or bfloat16"."""
    *others, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last
