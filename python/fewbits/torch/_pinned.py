"""Tensors in pinned host memory that PyTorch takes for a GPU's.

Kernels read them over the bus at the same address. So a model that has some still lies on one
device, for its records, its adapters and its trainer, and needs no hooks.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fewbits import _arrays, _devices
from fewbits._arrays import dlpack
from fewbits._dtypes import UINT8

_MOST_KEPT_BYTES = 1024  # a table of levels, which every block of a kernel reads

_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def copy_of(tensor: Tensor, device: torch.device) -> Tensor:
    """A BackendError if the driver refuses. Unlike `pin_memory`, it rounds no size up."""
    if tensor.nbytes <= _MOST_KEPT_BYTES:
        return tensor.to(device)
    on_host, seen = _allocate(tensor.nbytes, device)
    on_host.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    _storages.add(seen.untyped_storage())
    return seen.view(tensor.dtype).view(tensor.shape)


def holds(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _storages


def _allocate(nbytes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The same bytes, as the host's and as the device's."""
    place = _devices.resolve("device", device)
    array = _arrays.pinned_empty((nbytes,), UINT8, place)
    view = dlpack.View(array, array.ctypes.data, (nbytes,), UINT8, place, None, True)
    return torch.from_numpy(array), from_dlpack(dlpack.write(view, None))
