"""The short way through a product that has been checked and planned before.

A shortcut is a function of (x, bias), found by x's type, shape and dtype. It tests only what can
still differ, and returns None to send anything unusual through the general path. It must not
refer to its QuantizedTensor, or a cycle would delay freeing the weight.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._arrays import Array, accept
from fewbits._calls import weights
from fewbits._calls.products import Plan
from fewbits._context import GPU_ALIGNMENT, Buffer
from fewbits._dtypes import UINT8, Shape
from fewbits._loader import state

Shortcut = Callable[[Array, "Array | None"], "Array | None"]

# What an unseen call, or an argument of the wrong kind, raises on the short way.
MISSES = (KeyError, AttributeError, TypeError, RuntimeError)

_READY = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED


class Call(NamedTuple):
    plan: Plan
    epoch: object
    parts: dict[str, Array]
    shape: Shape  # of the result
    x: Buffer
    bias: Buffer | None
    weight_shape: Shape


def make(x: Array, call: Call) -> Shortcut | None:
    library = call.x.adapter.name
    if not call.x.size or 0 in call.shape:
        return None
    # JAX can free a weight's memory and PyTorch can move it. Only its own shortcut watches that.
    holder = accept("the weight", call.parts["codes"])[0]
    if holder.name == "jax" or (holder.name == "torch" and library != "torch"):
        return None
    if holder.frees_at_once:
        return None
    if library == "torch":
        return _for_torch(call) if _is_plain_tensor(x) else None
    if type(x) is np.ndarray and x.dtype.isnative:
        return _for_numpy(call)
    return _for_cupy(call) if library == "cupy" else None


def _for_numpy(call: Call) -> Shortcut:
    plan, epoch, shape, dtype = call.plan, call.epoch, call.shape, call.x.dtype
    multiply, pointer, null = plan.by_buffer()
    struct, workspace_bytes, empty, ndarray = (
        plan.struct,
        plan.workspace_bytes,
        np.empty,
        np.ndarray,
    )
    bias_shape, bias_dtype = shape[-1:], call.bias and call.bias.dtype

    def run(x: Array, bias: Array | None) -> Array | None:
        if state.epoch is not epoch or x.flags.num & _READY != _READY:
            return None
        added = null
        if bias is not None:
            if type(bias) is not ndarray or bias.dtype != bias_dtype or bias.shape != bias_shape:
                return None
            if bias.flags.num & _READY != _READY:
                return None
            added = pointer(bias)
        y = empty(shape, dtype)
        workspace = pointer(empty(workspace_bytes, UINT8)) if workspace_bytes else null
        if status := multiply(struct, pointer(x), added, 0, pointer(y), workspace, 0):
            plan.backend.check(status)
        return y

    return run


def _is_plain_tensor(x: Array) -> bool:
    torch = sys.modules["torch"]
    return type(x) in (torch.Tensor, torch.nn.Parameter)


def _for_torch(call: Call) -> Shortcut:
    import torch

    from fewbits._arrays.torch_adapter import ADAPTER, stream_finder, torch_dtype

    plan, epoch, shape, device = call.plan, call.epoch, call.shape, call.x.array.device
    multiply, struct, workspace_bytes = plan.by_address(), plan.struct, plan.workspace_bytes
    on_gpu, ordinal, dtype = device.type != "cpu", device.index, call.x.dtype
    current_stream = stream_finder(device.type)
    misaligned = (GPU_ALIGNMENT if on_gpu else dtype.itemsize) - 1
    bias_shape, bias_dtype = shape[-1:], call.bias and torch_dtype(call.bias.dtype)
    use_dense, weight_shape = plan.use_dense, call.weight_shape
    plain, grad_enabled, uint8 = (
        (torch.Tensor, torch.nn.Parameter),
        torch.is_grad_enabled,
        torch.uint8,
    )
    watched = [
        (p.data_ptr, p.data_ptr()) for p in call.parts.values() if isinstance(p, torch.Tensor)
    ]

    def run(x: Array, bias: Array | None) -> Array | None:
        address = x.data_ptr()
        if address & misaligned or not address or not x.is_contiguous() or x.device != device:
            return None
        if state.epoch is not epoch or x.is_neg() or (x.requires_grad and grad_enabled()):
            return None
        for now, before in watched:
            if now() != before:
                return None
        added = 0
        if bias is not None:
            if type(bias) not in plain or bias.dtype is not bias_dtype or bias.shape != bias_shape:
                return None
            added = bias.data_ptr()
            if added & (GPU_ALIGNMENT - 1) or not added or bias.device != device or bias.is_neg():
                return None
            if not bias.is_contiguous() or (bias.requires_grad and grad_enabled()):
                return None
        y = x.new_empty(*shape)  # PyTorch parses loose integers faster than a tuple
        stream = current_stream(ordinal) if on_gpu else 0
        if use_dense:
            w = x.new_empty(weight_shape)
            weights.dequantize(plan.weight, w.data_ptr(), dtype, stream)
            bias = None if bias is None else bias.to(x.dtype)
            ADAPTER.dense_product(x, w, bias, y, transpose=not plan.backward)
            return y
        workspace = 0
        if workspace_bytes:
            scratch = x.new_empty(workspace_bytes, dtype=uint8)
            workspace = scratch.data_ptr()
        if status := multiply(struct, address, added, 0, y.data_ptr(), workspace, stream):
            plan.backend.check(status)
        return y

    return run


def _for_cupy(call: Call) -> Shortcut:
    import cupy

    plan, epoch, shape, dtype = call.plan, call.epoch, call.shape, call.x.dtype
    ordinal, workspace_bytes = plan.backend.target, plan.workspace_bytes
    bias_shape, bias_dtype = shape[-1:], call.bias and call.bias.dtype

    def is_ready(array: Array) -> bool:
        here = array.data.device_id == ordinal and array.flags.c_contiguous
        return bool(here and not array.data.ptr % GPU_ALIGNMENT)

    def run(x: Array, bias: Array | None) -> Array | None:
        if state.epoch is not epoch or not is_ready(x) or cupy.cuda.runtime.getDevice() != ordinal:
            return None
        if bias is not None and not (
            type(bias) is cupy.ndarray
            and (bias.dtype, bias.shape) == (bias_dtype, bias_shape)
            and is_ready(bias)
        ):
            return None
        y = cupy.empty(shape, dtype)
        scratch = cupy.cuda.alloc(workspace_bytes)
        added, stream = 0 if bias is None else bias.data.ptr, cupy.cuda.get_current_stream().ptr
        plan.run(x.data.ptr, added, 0, y.data.ptr, scratch.ptr, stream)
        return y

    return run
