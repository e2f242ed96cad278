"""The shortest way through a 4-bit layer: an eager call like one that has already been made.

In decoding, the host's time is most of a layer's. So this goes from the layer's attributes straight
to the product's shortcut, which checks x and the bias, in one function and one lookup. Like
`_packed.view`, it finds the weight by its addresses and keeps no memory alive.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from fewbits._ops.shortcuts import MISSES, Shortcut
from fewbits.torch._functions import is_traced
from fewbits.torch._packed import MAX_VIEWS, view

_shortcuts: dict[tuple[Any, ...], Shortcut] = {}


def repeat(x: Tensor, codes: Any, bias: Tensor | None) -> Tensor | None:
    """None if the call needs the general path."""
    if is_traced(x) or (x.requires_grad and is_grad_enabled()):
        return None
    try:
        state = codes.quant_state
        scales, inner, call = state.absmax, state.state2, (x.shape, x.dtype, bias is None)
        key = (
            call,
            codes.data_ptr(),
            codes.nbytes,
            scales.data_ptr(),
            scales.nbytes,
            state.quant_type,
            state.shape,
            state.blocksize,
            inner and (inner.absmax.data_ptr(), inner.code.data_ptr(), state.offset.data_ptr()),
        )
        shortcut = _shortcuts.get(key)
        y: Tensor | None = None if shortcut is None else shortcut(x, bias)
        if y is None:
            _learn(key, view(state._pack(codes))._shortcuts[(Tensor, *call, False, 0.0)])
    except MISSES:
        return None
    return y


def _learn(key: tuple[Any, ...], shortcut: Shortcut) -> None:
    if len(_shortcuts) >= MAX_VIEWS:
        _shortcuts.clear()
    _shortcuts[key] = shortcut
