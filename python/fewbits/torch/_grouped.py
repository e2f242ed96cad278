"""Products of floats in which each expert meets only its own rows.

They are operators so that a record holds them whole, whichever experts a batch chooses.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from fewbits._arrays.torch_adapter import CODES
from fewbits._calls import layers
from fewbits._errors import BackendError
from fewbits.torch._kernels import Kernels, ready, strided

_library: Any = torch.library.Library("fewbits", "FRAGMENT")  # type: ignore[no-untyped-call]


@functools.cache
def never_waits(device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    """Whether a GPU has kernels for these two sides. Otherwise the offsets are read on the host."""
    if device.type != "cuda" or dtype not in CODES:
        return False
    product = {"rank": min(sizes), "cols": max(sizes)}
    try:
        kernels = Kernels(torch.empty(0, device=device))
        kernels.workspace_bytes(
            "multiply_thin", dtype=CODES[dtype], m=1, count=1, products=[product]
        )
    except BackendError:
        return False
    return True


def _launch(kind: str, wide: Tensor, thin: Tensor, factor: Tensor, offsets: Tensor) -> None:
    wide, thin, offsets = ready(wide), ready(thin), offsets.int().contiguous()
    product = {"rank": thin.shape[1], "cols": wide.shape[1], "scale": 1, "factor": strided(factor)}
    Kernels(wide).launch_with_workspace(
        "multiply_thin",
        dtype=CODES[wide.dtype],
        kind=layers.THIN_KINDS.index(kind),
        m=len(wide),
        groups=len(factor),
        offsets=offsets.data_ptr(),
        count=1,
        products=[product | {"wide": wide.data_ptr(), "thin": thin.data_ptr()}],
    )


def _spans(offsets: Tensor) -> list[tuple[int, slice]]:
    pairs = enumerate(itertools.pairwise(offsets.tolist()))
    return [(expert, slice(begin, end)) for expert, (begin, end) in pairs if begin < end]


def _multiply(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """(M, K) by (E, K, N). A row of no expert gives zeros."""
    if len(rows) and never_waits(rows.device, rows.dtype, *weights.shape[1:]):
        out = rows.new_empty(len(rows), weights.shape[2])
        if out.shape[1] < rows.shape[1]:
            _launch("narrow", rows, out, weights.mT, offsets)
        else:
            _launch("widen", out, rows, weights, offsets)
        return out
    out = rows.new_zeros(len(rows), weights.shape[2])
    for expert, span in _spans(offsets):
        torch.mm(rows[span], weights[expert], out=out[span])
    return out


def _correlate(rows: Tensor, others: Tensor, offsets: Tensor) -> Tensor:
    """(E, K, N) from (M, K) and (M, N)."""
    out = rows.new_zeros(len(offsets) - 1, rows.shape[1], others.shape[1])
    if len(rows) and never_waits(rows.device, rows.dtype, *out.shape[1:]):
        is_thin = rows.shape[1] <= others.shape[1]
        _launch("correlate", *((others, rows, out) if is_thin else (rows, others, out.mT)), offsets)
        return out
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
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_autograd(f"fewbits::{name}", backward, setup_context=save, lib=_library)
    return getattr(torch.ops.fewbits, name)


multiply = _operator("multiply_by_expert", _multiply, _multiply_backward)
correlate = _operator("correlate_by_expert", _correlate, _correlate_backward)
