"""Keeps large checkpoints in pinned host memory between the forward and the backward pass.

A side stream copies each while its layer computes, and brings it back while the layer after it is
differentiated. The latest never leaves the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewbits._arrays.torch_runner import is_observed

FUNCTION = "_gradient_checkpointing_func"  # by which transformers checkpoints a layer

_FEWEST_BYTES = 2**29  # of all the layers' checkpoints. With fewer, a step waits for the host
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_thread = threading.local()


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@functools.cache
def _most_bytes() -> int:
    """Half of this process's share of the memory that the host, or its container, can spare."""
    import psutil  # type: ignore[import-untyped]

    spare = psutil.virtual_memory().available
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            spare = min(spare, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return int(spare) // 2 // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


class _Parked:
    def __init__(self, x: Tensor, host: Tensor, earlier: _Parked | None) -> None:
        self._resident: Tensor | None = x.detach()
        self._host, self._device = host, x.device
        self._earlier = earlier and weakref.ref(earlier)
        self.total: int = _pinned_bytes(x) + (earlier.total if earlier else 0)
        self._copy(host, x.detach())
        if earlier:
            earlier.leave()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        side, self._stream = _side_stream(self._device), torch.cuda.current_stream(self._device)
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        self._copied = side.record_event()

    def leave(self) -> None:
        """The memory returns to its stream, which must not write there during a copy."""
        if self._resident is not None:
            self._stream.wait_event(self._copied)
            self._resident = None

    __del__ = leave

    def _come_back(self) -> None:
        if self._resident is None:
            found = torch.empty_like(self._host, device=self._device, pin_memory=False)
            self._copy(found, self._host)
            self._resident = found

    def take(self) -> Any:
        self._come_back()
        torch.cuda.current_stream(self._device).wait_event(self._copied)
        if earlier := self._earlier and self._earlier():
            earlier._come_back()
        return self._resident


def _pinned_bytes(x: Tensor) -> int:
    return 1 << (x.nbytes - 1).bit_length()  # as PyTorch rounds them


def _park(x: Tensor) -> _Parked | Tensor:
    earlier = getattr(_thread, "latest", lambda: None)()
    if _pinned_bytes(x) + (earlier.total if earlier else 0) > _most_bytes():
        return x.detach()
    try:
        host = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
    except RuntimeError:  # the system allows no more to be pinned
        return x.detach()
    parked = _Parked(x, host, earlier)
    _thread.latest = weakref.ref(parked)
    return parked


def _unpack(saved: Any) -> Any:
    return saved.take() if type(saved) is _Parked else saved


def checkpoint(
    own: Callable[..., Any], layers: int, run: Any, *arguments: Any, **named: Any
) -> Any:
    """`own` is transformers' function, which saves the first of `arguments`."""
    x = arguments[0] if arguments else None
    is_large = type(x) is Tensor and x.is_cuda and x.nbytes * layers >= _FEWEST_BYTES
    if not is_large or is_observed() or torch.cuda.is_current_stream_capturing():
        return own(run, *arguments, **named)
    if not x.is_contiguous() or torch._C._autograd._top_saved_tensors_default_hooks(False):  # type: ignore[union-attr]
        return own(run, *arguments, **named)  # another's hooks may offload it
    wanted = id(x)  # the graph keeps these hooks, so they must not keep x

    def pack(tensor: Tensor) -> Any:
        return _park(tensor) if id(tensor) == wanted else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        return own(run, *arguments, **named)
