"""In this suite, memory that the package allocates starts out poisoned."""

import numpy as np
import pytest
from fewbits._arrays import DEVICE_ARRAY
from fewbits._calls import memory
from fewbits._site import Site


@pytest.fixture(autouse=True)
def _poison_new_memory(monkeypatch):
    plain_empty = Site.empty

    def empty(site, *arguments):
        buffer = plain_empty(site, *arguments)
        if buffer.adapter is DEVICE_ARRAY:
            ones = np.full(buffer.nbytes, 255, np.uint8)
            memory.copy(site.backend, buffer.address, ones.ctypes.data, ones.size, site.stream)
            memory.synchronize(site.backend, site.stream)
        elif buffer.size:
            buffer.adapter.view(buffer.array, (buffer.nbytes,), np.dtype(np.uint8))[...] = 255
        return buffer

    monkeypatch.setattr(Site, "empty", empty)
