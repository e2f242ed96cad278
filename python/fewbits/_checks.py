"""Checks of scalar arguments. Each takes a label such as "quantize: blocksize" for its error."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection

import numpy as np


def integer(label: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{label} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{label} is {value} but must be from {low} to {high}")
    return int(value)


def real(label: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{label} must be a number, not {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{label} is {value} but must be from {low:g} to {high:g}")
    return float(value)


def flag(label: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{label} must be True or False, not {value!r}")
    return bool(value)


def choice(label: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{label} is {value!r} but must be one of {', '.join(map(repr, choices))}")
    return value


class OwnedStream(int):
    """A stream's handle that keeps the stream's object, and so the stream, alive."""

    owner: object

    def __new__(cls, handle: int, owner: object) -> OwnedStream:
        self = super().__new__(cls, handle)
        self.owner = owner
        return self


def stream_handle(label: str, stream: object) -> int:
    """Takes an integer, any object with __cuda_stream__, or a stream of PyTorch, CuPy or dpctl."""
    handle = stream
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"{label} speaks version {version} of __cuda_stream__, not 0")
    elif type(stream).__module__.startswith("dpctl") and hasattr(stream, "submit_barrier"):
        handle = getattr(stream, "addressof_ref")()  # noqa: B009
    elif type(stream).__module__.startswith("torch") and hasattr(stream, "sycl_queue"):
        handle = stream.sycl_queue
    elif type(stream).__module__.startswith(("torch", "cupy")):
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
    if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
        raise TypeError(f"{label} must be an integer or have __cuda_stream__, not {stream!r}")
    # 0, 1 and 2 are the default streams. Any other handle is an address.
    if not (0 <= int(handle) <= 2 or 4096 <= int(handle) < 2**64):
        raise ValueError(f"{label} is {handle}, which is not the handle of a stream")
    return int(handle) if handle is stream else OwnedStream(int(handle), stream)
