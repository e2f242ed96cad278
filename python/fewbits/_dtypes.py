"""Inside the package every element type is a NumPy dtype, whichever framework it came from.

ml_dtypes is imported only once a bfloat16 is needed, since its version 0.7 takes a second to load.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]
HostArray: TypeAlias = "np.ndarray[Any, Any]"

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

FLOAT_NAMES = ("float32", "float16", "bfloat16")  # in the order of fb_dtype


def named(name: str) -> DType:
    """NumPy knows the names of ml_dtypes' types only after that has been imported."""
    if name.startswith(("bfloat", "float4_", "float6_", "float8_")):
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


class _Codes(dict[DType, int]):
    def __missing__(self, dtype: DType) -> int:
        if not is_bfloat16(dtype):
            raise KeyError(dtype)
        return self.setdefault(dtype, FLOAT_NAMES.index("bfloat16"))


class _Floats(Collection[DType]):
    """Testing for a member imports nothing. Listing them does."""

    def __contains__(self, dtype: object) -> bool:
        return dtype in CODES or (isinstance(dtype, np.dtype) and is_bfloat16(dtype))

    def __iter__(self) -> Iterator[DType]:
        return map(named, FLOAT_NAMES)

    def __len__(self) -> int:
        return len(FLOAT_NAMES)


FLOATS = _Floats()

# The fb_dtype of each of FLOATS. Only look things up: bfloat16 joins when first asked for.
CODES = _Codes({FLOAT32: 0, FLOAT16: 1})


def resolve(label: str, dtype: object, allowed: Collection[DType] | None = FLOATS) -> DType:
    """Accepts any framework's dtype, or its name. `label` opens the error message."""
    name: Any = dtype
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    try:
        found = named(name) if isinstance(name, str) else np.dtype(name)
        resolved: DType = found.newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{label} is {dtype!r}, which is not a dtype fewbits knows") from None
    if allowed is not None and resolved not in allowed:
        raise TypeError(f"{label} is {resolved} but must be {describe(allowed)}")
    return resolved


def describe(dtypes: Collection[DType]) -> str:
    """Such as "float32, float16 or bfloat16"."""
    *others, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last
