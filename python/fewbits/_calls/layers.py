"""A transformer's layers, as calls that are bound to their addresses and may be repeated."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fewbits._loader import Backend

# Takes a stream, and returns a status for `Backend.check`.
Call = Callable[[int], int]

KV_CACHE_FIELDS = ("keys", "values", "capacity", "length", "mask", "mask_stride")  # fb_kv_cache

_STRUCTS = {
    "add_norm": "fb_norm*",
    "norm_backward": "fb_norm_gradient*",
    "swiglu": "fb_gate*",
    "swiglu_backward": "fb_gate*",
    "rotate": "fb_rotation*",
    "attend": "fb_attention*",
    "multiply_dense": "fb_dense*",
    "adapt": "fb_adapters*",
    "adapt_backward": "fb_adapters*",
    "route": "fb_routing*",
    "combine": "fb_routing*",
}


def bind(backend: Backend, name: str, fields: dict[str, Any]) -> Call:
    """`fb_<name>`, with these fields in its struct."""
    struct = backend.ffi.new(_STRUCTS[name], fields)
    return functools.partial(getattr(backend.lib, f"fb_{name}"), struct, backend.target)


def workspace_bytes(backend: Backend, name: str, fields: dict[str, Any]) -> int:
    """Of `fb_<name>`."""
    struct, nbytes = backend.ffi.new(_STRUCTS[name], fields), backend.ffi.new("int64_t*")
    backend.check(getattr(backend.lib, f"fb_{name}_workspace")(struct, backend.target, nbytes))
    return int(nbytes[0])
