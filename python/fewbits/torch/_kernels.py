"""Native calls on tensors. The caller has seen that the shapes, dtypes and devices agree."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fewbits._arrays.torch_adapter import ADAPTER, CODES
from fewbits._arrays.torch_runner import is_observed
from fewbits._calls import layers
from fewbits._loader import backend_for

_ALIGNMENT = 16


def ready(tensor: Tensor) -> Tensor:
    """For a tensor that comes from elsewhere."""
    if tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def strided(tensor: Tensor | None) -> tuple[Any, ...]:
    """An fb_strided."""
    if tensor is None:
        return ()
    strides = [0] * layers.AXES + [
        s * (n > 1) for n, s in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.data_ptr(), CODES[tensor.dtype], strides[-layers.AXES :]


def has_kernels(*tensors: object) -> bool:
    """Whether a library can be handed these. Any but the first may be None."""
    given: list[Any] = [each for each in tensors if each is not None]
    if is_observed() or not isinstance(leader := tensors[0], Tensor):
        return False
    are_plain = all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.device == leader.device
        and x.dtype in CODES
        and x.numel()
        and max(x.stride(), default=0) < 1 << 31
        for x in given
    )
    if not are_plain or leader.device.type not in ("cpu", "cuda"):
        return False
    return backend_for(place := ADAPTER.device(leader)).device == place


def in_vectors(x: Tensor, axis: int = -1) -> Tensor:
    """It, or a copy, that a GPU can read 16 bytes at a time along an axis."""
    strides = [*x.stride()]
    if x.is_cpu or (strides.pop(axis) == 1 and not math.gcd(*strides, x.data_ptr() // 2) % 8):
        return x
    return x.transpose(axis, -1).clone(memory_format=torch.contiguous_format).transpose(axis, -1)


class Kernels:
    """On the current stream of one tensor's device."""

    def __init__(self, leader: Tensor) -> None:
        place = ADAPTER.device(leader)
        self._backend, self._device = backend_for(place), leader.device
        self._stream = 0 if leader.is_cpu else ADAPTER.stream(place)

    def launch(self, name: str, **fields: Any) -> None:
        if status := layers.bind(self._backend, name, fields)(self._stream):
            self._backend.check(status)

    def workspace_bytes(self, name: str, **fields: Any) -> int:
        """A BackendError if the request is not served."""
        return layers.workspace_bytes(self._backend, name, fields)

    def launch_with_workspace(self, name: str, **fields: Any) -> None:
        nbytes = self.workspace_bytes(name.removesuffix("_backward"), **fields)
        workspace = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        self.launch(name, **fields, workspace=workspace.data_ptr())
