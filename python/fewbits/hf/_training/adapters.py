"""The LoRA adapters of projections that read one x, forward and backward, in the dtype of x.

PEFT's own forward copies x to float32, and makes three more passes over the result. Here one native
call serves all the siblings, or PyTorch's matmul where the backend has none for these sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._arrays.torch_adapter import CODES
from fewbits._arrays.torch_runner import SURE_ADDRESS, has_memory
from fewbits._calls import layers
from fewbits._errors import BackendError
from fewbits._loader import Backend
from fewbits.hf._inspection import Adapter, Unserved
from fewbits.hf._training.kernels import Kernels
from fewbits.torch._functions import versions_of

_drop = torch.ops.aten.native_dropout_backward.default


class LowRank:
    """One projection's adapter in one call. Without one, its rank is 0."""

    rank, scale, dropout, gain = 0, 0.0, 0.0, 1.0

    def __init__(self, adapter: Adapter | None, outputs: int, inputs: int) -> None:
        self.outputs = outputs
        if adapter is None:
            return
        self.a, self.b = a, b = adapter.weights
        if not type(a) is type(b) is nn.Parameter:
            raise Unserved("an adapter is sharded")
        self.shapes = a_shape, b_shape = a.shape, b.shape
        self.rank, self.scale, dropout = a_shape[0], adapter.scale, adapter.dropout
        if a_shape != (self.rank, inputs) or b_shape != (outputs, self.rank):
            raise Unserved("an adapter does not fit its layer")
        if type(dropout) is nn.Dropout and dropout.p < 1:
            self.dropout = dropout.p if dropout.training else 0.0
            self.gain = 1 / (1 - self.dropout)
        elif type(dropout) is not nn.Identity:
            raise Unserved("an adapter has a dropout of its own kind")
        # Saving them for backward would cost more under checkpointing than all the rest.
        self.versions = versions_of((a, b))

    def dropped(self, x: Tensor, mask: Tensor | None) -> Any:
        return x if mask is None else _drop(x, mask, self.gain)


def forward(
    kernels: Kernels, group: Sequence[LowRank], x: Tensor, masks: Sequence[Any], ys: list[Tensor]
) -> None:
    """Adds to each of `ys`."""
    if _run_natively(kernels, "adapt", group, x, masks, [(y.data_ptr(),) for y in ys]):
        return
    for each, mask, y in zip(group, masks, ys, strict=True):
        if each.rank:
            inner = each.dropped(x, mask).mm(each.a.to(x.dtype).t())
            y.addmm_(inner, each.b.to(x.dtype).t(), alpha=each.scale)


def backward(
    kernels: Kernels,
    group: Sequence[LowRank],
    x: Tensor,
    masks: Sequence[Any],
    grad_ys: Sequence[Tensor],
    grad_xs: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of each a and b. The first of `grad_xs` becomes the whole gradient of x."""
    found: list[Tensor] = []
    arrays = []
    for each, grad_y, grad_x in zip(group, grad_ys, grad_xs, strict=True):
        if each.rank and versions_of((each.a, each.b)) != each.versions:
            raise RuntimeError(
                "an adapter that is needed for a gradient has been modified by an inplace "
                "operation since the forward pass"
            )
        pair = (torch.empty_like(each.a), torch.empty_like(each.b)) if each.rank else ()
        found += pair
        arrays.append((grad_y.data_ptr(), grad_x.data_ptr(), *map(Tensor.data_ptr, pair)))
    if _run_natively(kernels, "adapt_backward", group, x, masks, arrays):
        return found
    results, total = iter(found), grad_xs[0]
    for grad_x in grad_xs[1:]:
        total.add_(grad_x)
    for each, mask, grad_y in zip(group, masks, grad_ys, strict=True):
        if each.rank:
            a, dropped = each.a.to(x.dtype), each.dropped(x, mask)
            grad_inner = grad_y.mm(each.b.to(x.dtype)).mul_(each.scale)
            next(results).copy_(grad_inner.t().mm(dropped))
            next(results).copy_(grad_y.t().mm(dropped.mm(a.t()))).mul_(each.scale)
            if mask is None:
                total.addmm_(grad_inner, a)
            else:
                total.addcmul_(grad_inner.mm(a), mask, value=each.gain)
    return found


def _run_natively(
    kernels: Kernels,
    name: str,
    group: Sequence[LowRank],
    x: Tensor,
    masks: Sequence[Any],
    arrays: Sequence[tuple[int, ...]],
) -> bool:
    """`arrays` has the fields of each fb_adapter from y on."""
    (m, inputs), device, dtype = x.shape, x.device, None
    sizes = tuple([(each.outputs, each.rank) for each in group])
    nbytes = _workspace_bytes(kernels.backend, kernels.code, m, inputs, sizes)
    if not nbytes:
        return False
    entries = []
    for each, mask, rest in zip(group, masks, arrays, strict=True):
        addresses = [0, 0, 0 if mask is None else mask.data_ptr()]
        if each.rank:
            for index, factor in enumerate((each.a, each.b)):
                dtype, address = dtype or factor.dtype, factor.data_ptr()
                alike = factor.dtype is dtype and factor.device == device and dtype in CODES
                if not (alike and factor.shape == each.shapes[index] and factor.is_contiguous()):
                    return False
                if address < SURE_ADDRESS and not has_memory(factor):
                    raise RuntimeError("the memory of an adapter has been freed")
                addresses[index] = address
        entries.append((each.outputs, each.rank, each.scale, each.gain, *addresses, *rest))
    assert dtype is not None
    workspace = x.new_empty(nbytes, dtype=torch.uint8)
    kernels.launch(
        name,
        dtype=kernels.code,
        weight_dtype=CODES[dtype],
        m=m,
        inputs=inputs,
        x=x.data_ptr(),
        workspace=workspace.data_ptr(),
        count=len(entries),
        adapters=entries,
    )
    return True


@functools.lru_cache(4096)
def _workspace_bytes(
    backend: Backend, dtype: int, m: int, inputs: int, sizes: tuple[tuple[int, int], ...]
) -> int:
    """0 if the backend has no kernels for these."""
    fields = {"dtype": dtype, "m": m, "inputs": inputs, "count": len(sizes), "adapters": sizes}
    try:
        return layers.workspace_bytes(backend, "adapt", fields)
    except BackendError:
        return 0
