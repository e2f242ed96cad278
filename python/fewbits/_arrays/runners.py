"""Runners: products that have been checked and planned, ready to be repeated.

A runner is a function of (x, bias), for one type, shape and dtype of x. It tests only what can
still differ, and returns None to send anything unusual through the general path. It must not
refer to its QuantizedTensor, or a cycle would delay freeing the weight.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fewbits._calls.products import Plan
from fewbits._dtypes import UINT8, DType, Shape
from fewbits._loader import state

Runner = Callable[[Any, Any], Any]

_READY = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED


class PlannedCall(NamedTuple):
    plan: Plan
    epoch: object  # the loader's, when the plan was made
    shape: Shape  # of the result
    dtype: DType
    bias_dtype: DType | None
    weight_shape: Shape
    gpu_alignment: int
    # The weight's, or None if the caller checks them, and autograd and tracing, at each call.
    parts: list[Any] | None


def for_numpy(call: PlannedCall) -> Runner:
    plan, epoch, shape, dtype = call.plan, call.epoch, call.shape, call.dtype
    multiply, pointer, null = plan.by_buffer()
    struct, workspace_bytes = plan.struct, plan.workspace_bytes
    empty, ndarray = np.empty, np.ndarray
    bias_shape, bias_dtype = shape[-1:], call.bias_dtype

    def run(x: Any, bias: Any) -> Any:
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


def for_cupy(call: PlannedCall) -> Runner:
    import cupy

    plan, epoch, shape, dtype = call.plan, call.epoch, call.shape, call.dtype
    ordinal, workspace_bytes = plan.backend.target, plan.workspace_bytes
    bias_shape, bias_dtype, alignment = shape[-1:], call.bias_dtype, call.gpu_alignment

    def is_ready(array: Any) -> bool:
        here = array.data.device_id == ordinal and array.flags.c_contiguous
        return bool(here and not array.data.ptr % alignment)

    def run(x: Any, bias: Any) -> Any:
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
