"""Operands that several operations share: the weight, and arrays of indices."""

from __future__ import annotations

import numpy as np

from fewbits import _arrays, _tensor
from fewbits._arrays import Array, HostArray
from fewbits._calls.weights import Weight
from fewbits._context import CallContext
from fewbits._devices import CPU
from fewbits._dtypes import INT64
from fewbits._tensor import QuantizedTensor

PYTHON_VALUES = (list, tuple, range, int, np.generic)


def weight_at(context: CallContext, q: QuantizedTensor) -> Weight:
    """The descriptor of `q` for the context's backend. It is cached unless `q` had to be copied."""
    adapter, codes = _arrays.accept(f"{context.operation}: q", q._parts["codes"])
    context.require_device("the weight", adapter.device(codes))
    context.use(adapter, q._parts.values())
    if context.staged:
        _tensor.check_parts(q._layout, q._parts)
        buffers = {name: context.input(name, part, None) for name, part in q._parts.items()}
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        return Weight(context.backend, q._layout, addresses, buffers)
    weight: Weight | None = q._weight
    if weight is None:
        _tensor.check_parts(q._layout, q._parts)
    # PyTorch can move or free a tensor's memory, as share_memory_() and FSDP do.
    addresses = {name: adapter.address(part) for name, part in q._parts.items()}
    if weight is None or weight.backend is not context.backend or weight.addresses != addresses:
        if weight is not None:
            _tensor.check_parts(q._layout, q._parts)
        weight = q._weight = Weight(context.backend, q._layout, addresses, q._parts)
        q._plans = {}
    return weight


def protect(context: CallContext, q: QuantizedTensor) -> None:
    """Keeps an `out` that overlaps the weight from being written while the weight is read."""
    for part in q._parts.values():
        context.occupy(part)


def integers(label: str, values: Array) -> tuple[Array, HostArray | None]:
    """An array of any integer type, and its values too if they are on the host."""
    adapter, array = _arrays.accept(label, values)
    if isinstance(values, PYTHON_VALUES) and not array.size:
        array = array.astype(INT64)
    dtype = adapter.dtype(array)
    if dtype.kind not in "iu":
        raise TypeError(f"{label} is {dtype} but must be of an integer type")
    return array, adapter.to_numpy(array) if adapter.device(array) == CPU else None
