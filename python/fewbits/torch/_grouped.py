"""Products of floats in which each expert meets only its own rows. They read offsets on the host.

They are operators so that a record holds them whole, whichever experts a batch chooses.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

_library: Any = torch.library.Library("fewbits", "FRAGMENT")  # type: ignore[no-untyped-call]


def _spans(offsets: Tensor) -> list[tuple[int, slice]]:
    pairs = enumerate(itertools.pairwise(offsets.tolist()))
    return [(expert, slice(begin, end)) for expert, (begin, end) in pairs if begin < end]


def _multiply(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """(M, K) by (E, K, N). A row of no expert gives zeros."""
    out = rows.new_zeros(len(rows), weights.shape[2])
    for expert, span in _spans(offsets):
        torch.mm(rows[span], weights[expert], out=out[span])
    return out


def _correlate(rows: Tensor, others: Tensor, offsets: Tensor) -> Tensor:
    """(E, K, N) from (M, K) and (M, N)."""
    out = rows.new_zeros(len(offsets) - 1, rows.shape[1], others.shape[1])
    for expert, span in _spans(offsets):
        torch.mm(rows[span].T, others[span], out=out[expert])
    return out


def _multiply_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weights, offsets), wanted = context.saved_tensors, context.needs_input_grad
    of_rows = multiply(gradient, weights.mT, offsets) if wanted[0] else None
    return of_rows, correlate(rows, gradient, offsets) if wanted[1] else None, None


def _correlate_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, others, offsets = context.saved_tensors
    return multiply(others, gradient.mT, offsets), multiply(rows, gradient, offsets), None


def _operator(name: str, run: Any, backward: Any) -> Any:
    def save(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    _library.define(f"{name}(Tensor rows, Tensor other, Tensor offsets) -> Tensor")
    _library.impl(name, run, "CPU")
    torch.library.register_autograd(f"fewbits::{name}", backward, setup_context=save, lib=_library)
    return getattr(torch.ops.fewbits, name)


multiply = _operator("multiply_by_expert", _multiply, _multiply_backward)
correlate = _operator("correlate_by_expert", _correlate, _correlate_backward)
