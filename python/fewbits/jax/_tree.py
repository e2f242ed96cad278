"""QuantizedTensor as a pytree: its parts are the leaves, and its layout is static."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from fewbits import _tensor
from fewbits._formats.layout import Layout
from fewbits._tensor import QuantizedTensor


def _flatten(q: QuantizedTensor) -> tuple[list[tuple[Any, Any]], Layout]:
    names = q._layout.parts()
    return [(jax.tree_util.GetAttrKey(name), q._parts[name]) for name in names], q._layout


def _unflatten(layout: Layout, leaves: Iterable[Any]) -> QuantizedTensor:
    # JAX puts anything in the leaves, so it is the operations that check them.
    return _tensor.assemble(layout, dict(zip(layout.parts(), leaves, strict=True)))


def register() -> None:
    jax.tree_util.register_pytree_with_keys(QuantizedTensor, _flatten, _unflatten)
