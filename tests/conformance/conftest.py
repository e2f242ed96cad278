"""In this suite, memory that the package allocates starts out poisoned."""

import numpy as np
import pytest
from fewbits._arrays import DEVICE_ARRAY
from fewbits._calls import memory
from fewbits._context import CallContext
from layer_bench import ROUNDING, Bench


@pytest.fixture(autouse=True)
def _poison_new_memory(monkeypatch):
    plain_empty = CallContext.empty

    def empty(context, *arguments):
        buffer = plain_empty(context, *arguments)
        if buffer.adapter is DEVICE_ARRAY:
            ones = np.full(buffer.nbytes, 255, np.uint8)
            memory.copy(
                context.backend, buffer.address, ones.ctypes.data, ones.size, context.stream
            )
            memory.synchronize(context.backend, context.stream)
        elif buffer.size:
            buffer.adapter.view(buffer.array, (buffer.nbytes,), np.dtype(np.uint8))[...] = 255
        return buffer

    monkeypatch.setattr(CallContext, "empty", empty)


@pytest.fixture(params=ROUNDING)
def bench(request, backend):
    return Bench(backend, request.param)
