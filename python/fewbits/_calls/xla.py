"""The descriptions of calls that XLA makes to the libraries on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewbits._calls.weights import PARTS
from fewbits._dtypes import UINT8, HostArray
from fewbits._loader import Backend


def handler_address(backend: Backend) -> int:
    ffi = backend.ffi
    return int(ffi.cast("uintptr_t", ffi.addressof(backend.lib, "fb_xla_handler")))


def _role_number(lib: Any, role: str) -> int:
    """A role such as "state1" is one past FB_XLA_STATE."""
    if role in PARTS:
        return int(lib.FB_XLA_PART) + PARTS.index(role)
    slot = int(role[-1]) if role[-1].isdigit() else 0
    return int(getattr(lib, f"FB_XLA_{role.rstrip('012').upper()}")) + slot


def pack(
    backend: Backend, operation: str, roles: Sequence[str], fields: Mapping[str, Any]
) -> HostArray:
    """An fb_xla_call as bytes."""
    ffi, lib = backend.ffi, backend.lib
    numbers = [_role_number(lib, role) for role in roles]
    call = ffi.new("fb_xla_call*", dict(fields))
    call.operation, call.roles = getattr(lib, f"FB_XLA_{operation.upper()}"), numbers
    call.weight.size, call.optimizer.size = ffi.sizeof("fb_weight"), ffi.sizeof("fb_optimizer")
    return np.frombuffer(bytes(ffi.buffer(call)), UINT8)
