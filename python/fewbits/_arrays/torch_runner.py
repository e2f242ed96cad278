"""The runner for PyTorch tensors. In decoding, its time is most of a layer's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from fewbits._arrays.runners import PlannedCall, Runner
from fewbits._calls import weights
from fewbits._loader import state

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A view of a freed storage reports its offset as its address, so only lower ones are in doubt.
SURE_ADDRESS = 2**40

_GUARDS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def is_observed() -> bool:
    """Whether a compiler, tracer or transform may have to see each operation."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _python_dispatch._is_in_torch_dispatch_mode  # also those that precede the dispatcher
        or _get_tracing_state() is not None
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage holds all its elements. FSDP and offloaders resize storages."""
    if not tensor.numel():
        return True
    if tensor.is_contiguous():
        count = tensor.numel()
    else:
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    storage = tensor.untyped_storage()
    needed = (tensor.storage_offset() + count) * tensor.element_size()
    return storage.nbytes() >= needed and storage.data_ptr() != 0


def allocator_of(device: torch.device) -> Any:
    """That of compiled graphs, which skips the dispatcher, but knows only the current device."""
    return getattr(_GUARDS, f"_empty_strided_{device.type}", None)


def dense_product(x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, transpose: bool) -> None:
    x, y, w = x.view(-1, x.shape[-1]), y.view(-1, y.shape[-1]), w.t() if transpose else w
    # With out=, autocast leaves the dtype alone.
    if bias is None:
        torch.mm(x, w, out=y)
    else:
        torch.addmm(bias, x, w, out=y)


def make(
    call: PlannedCall,
    device: torch.device,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    current_stream: Callable[[int], int],
) -> Runner:
    plan, epoch, shape = call.plan, call.epoch, call.shape
    multiply, struct, workspace_bytes = plan.by_address(), plan.struct, plan.workspace_bytes
    on_gpu, ordinal, use_dense = device.type != "cpu", device.index, plan.use_dense
    misaligned = (call.gpu_alignment if on_gpu else dtype.itemsize) - 1
    bias_shape, bias_misaligned = shape[-1:], call.gpu_alignment - 1
    weight_shape, numpy_dtype, uint8 = call.weight_shape, call.dtype, torch.uint8
    allocate = allocator_of(device)
    current_device: Any = getattr(torch._C, f"_{device.type}_getDevice", None)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def run(x: Any, bias: Any) -> Any:
        address = x.data_ptr()
        if address & misaligned or (address < SURE_ADDRESS and not has_memory(x)):
            return None
        if state.epoch is not epoch or x.device != device or not x.is_contiguous() or x.is_neg():
            return None
        added = 0
        if bias is not None:
            if type(bias) not in PLAIN_TYPES or bias.dtype is not bias_dtype:
                return None
            added = bias.data_ptr()
            if added & bias_misaligned or (added < SURE_ADDRESS and not has_memory(bias)):
                return None
            if bias.shape != bias_shape or bias.device != device:
                return None
            if not bias.is_contiguous() or bias.is_neg():
                return None
        if allocate is None or (on_gpu and current_device() != ordinal):
            y = x.new_empty(shape)
        else:
            y = allocate(shape, strides, dtype)
        stream = current_stream(ordinal) if on_gpu else 0
        if use_dense:
            w = x.new_empty(weight_shape)
            weights.dequantize(plan.weight, w.data_ptr(), numpy_dtype, stream)
            dense_product(x, w, None if bias is None else bias.to(dtype), y, not plan.backward)
            return y
        workspace = 0
        if workspace_bytes:
            scratch = x.new_empty(workspace_bytes, dtype=uint8)
            workspace = scratch.data_ptr()
        if status := multiply(struct, address, added, 0, y.data_ptr(), workspace, stream):
            plan.backend.check(status)
        return y

    return run if call.parts is None else _checking(run, call.parts)


def _checking(run: Runner, parts: list[Any]) -> Runner:
    """For the functional API, which leaves all that is PyTorch's to the runner."""
    watched = [(part.data_ptr, part.data_ptr()) for part in parts if isinstance(part, Tensor)]

    def check_and_run(x: Any, bias: Any) -> Any:
        if (x.requires_grad or (bias is not None and bias.requires_grad)) and is_grad_enabled():
            return None
        if is_observed():
            return None
        for now, before in watched:
            if now() != before:
                return None
        return run(x, bias)

    return check_and_run
