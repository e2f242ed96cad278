"""A transformer's layers, as calls that are bound to their addresses and may be repeated."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fewbits._loader import Backend

# Takes a stream, and returns a status for `Backend.check`.
Call = Callable[[int], int]

KV_CACHE_FIELDS = ("keys", "values", "capacity", "length", "mask", "mask_stride")  # fb_kv_cache
KV_PAGES_FIELDS = ("keys", "values", "rows", "starts", "new_rows")  # fb_kv_pages

# These repeat fewbits_layers.h, so that a record can be planned before any library is loaded.
AXES, INT32, INT64, BYTE = 4, 3, 4, 5
MOST_PROGRAMS, MOST_INSTRUCTIONS, MOST_SLOTS, MOST_ROW = 12, 64, 8, 8192
MOST_PREPARED_SIZE, MOST_KEY_SIZE, MOST_SELECTIVE_KEYS, MOST_TAPS = 256, 256, 128, 4
MOST_EXPERTS, MOST_PAIRS, MOST_SIBLINGS, MOST_BANNED = 1024, 1 << 24, 3, 1024
STATE_INTERVAL, MOST_RANK, MOST_THIN = 256, 64, 8  # of fewbits_training.h
THIN_KINDS = ("narrow", "widen", "correlate")
SIGMOIDAL = ("sigmoid", "silu", "gelu_tanh")
FUNCTIONS = (
    *("identity", *SIGMOIDAL, "gelu", "softplus", "tanh", "exp", "log", "sqrt", "rsqrt"),
    *("sin", "cos", "abs"),
)
OPCODES = (
    *("load", "add", "sub", "sub_from", "mul", "div", "div_into", "max", "min", "store"),
    *("gather", "sum", "amax", "center", "norm", "turn"),
)
PLACES = ("zero", "array", "slot", "accumulator")
SCORINGS = ("as_given", "by_sigmoid", "by_softmax", "by_sum")

_STRUCTS = {
    "attend": "fb_attention*",
    "multiply_dense": "fb_dense*",
    "interpret": "fb_programs*",
    "convolve": "fb_convolution*",
    "recur": "fb_recurrence*",
    "short_convolve": "fb_short_convolution*",
    "short_convolve_backward": "fb_short_convolution*",
    "apply_delta_rule": "fb_delta_rule*",
    "apply_delta_rule_backward": "fb_delta_rule*",
    "multiply_thin": "fb_thin_products*",
    "pack_factors": "fb_packing*",
    "merge": "fb_merger*",
    "combine_backward": "fb_mixture_gradient*",
    "cross_entropy": "fb_logits*",
    "route": "fb_router*",
    "dispatch": "fb_mixture*",
    "combine": "fb_mixture*",
    "pick": "fb_greedy*",
    "sample": "fb_sampling*",
}


def bind(backend: Backend, name: str, fields: dict[str, Any] | tuple[Any, ...]) -> Call:
    """`fb_<name>`, with these fields in its struct."""
    struct = backend.ffi.new(_STRUCTS[name], fields)
    return functools.partial(getattr(backend.lib, f"fb_{name}"), struct, backend.target)


def workspace_bytes(backend: Backend, name: str, fields: dict[str, Any]) -> int:
    """Of `fb_<name>`."""
    struct, nbytes = backend.ffi.new(_STRUCTS[name], fields), backend.ffi.new("int64_t*")
    backend.check(getattr(backend.lib, f"fb_{name}_workspace")(struct, backend.target, nbytes))
    return int(nbytes[0])
