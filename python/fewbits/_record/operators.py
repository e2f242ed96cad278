"""What the recorder needs to know of an operator of PyTorch, mostly from its schema."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

HOST_READ = "reads a tensor's value in Python"
VARYING_SHAPE = "makes a tensor whose shape depends on values"
EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

_FACTORIES = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_CUTS = (
    "slice",
    "select",
    "split",
    "split_with_sizes",
    "unbind",
    "unfold",
    "diagonal",
    "as_strided",
)
# They are tagged as random for a dropout that is given, and is checked, as an argument.
_ATTENTION = "_scaled_dot_product"


class Facts(NamedTuple):
    name: str
    fault: str | None  # why it can never be replayed
    is_composite: bool
    is_view: bool
    cuts: bool  # it is a view of a part
    is_factory: bool  # it reads only the shapes of its arguments
    takes_sizes: bool
    written: list[tuple[int, str]]  # the arguments that it changes
    functional: Any  # the operator that returns what it would write


@functools.cache
def facts_of(function: Any) -> Facts:
    name, schema, tags = function.overloadpacket.__name__, function._schema, function.tags
    written = [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    fault = functional = None
    if torch.Tag.nondeterministic_seeded in tags and not name.startswith(_ATTENTION):
        fault = "draws random numbers, as dropout does in training mode"
    elif torch.Tag.dynamic_output_shape in tags and name != "index":
        fault = VARYING_SHAPE
    elif name in ("set_", "resize_", "resize_as_"):
        fault = "gives a tensor other memory"
    if name == "copy_":
        functional = torch.ops.aten.clone.default
    elif torch.Tag.pointwise in tags and name.endswith("_"):
        functional = getattr(getattr(torch.ops.aten, name[:-1], None), function._overloadname, None)
    is_view = function.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in tags
    return Facts(
        name,
        fault,
        function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        and not function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU),
        is_view and not fault and name != "lift_fresh",
        name in _CUTS,
        name in _FACTORIES,
        any("[int]" in str(argument.type) for argument in schema.arguments),
        written,
        functional,
    )
