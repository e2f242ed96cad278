"""PyTorch tensors. This module is imported when the first one arrives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fewbits import _devices, _dtypes
from fewbits._arrays import torch_runner
from fewbits._arrays.adapter import Adapter, Array, HostArray
from fewbits._arrays.runners import PlannedCall, Runner
from fewbits._arrays.torch_runner import PLAIN_TYPES, SURE_ADDRESS, has_memory
from fewbits._dtypes import UINT8, DType, Shape


def _cuda_stream(ordinal: int) -> int:
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def _xpu_stream(ordinal: int) -> int:
    return int(torch.xpu.current_stream(ordinal).sycl_queue)


def _xpu_stream_at(queue: int, device: torch.device) -> torch.xpu.Stream:
    if queue <= 2:
        raise ValueError(
            "PyTorch cannot use fewbits' default XPU queue: give a torch.xpu.Stream as stream="
        )
    return torch.xpu.get_stream_from_external(queue, device)


@functools.cache
def stream_finder(kind: str) -> Callable[[int], int]:
    """The function from a GPU's ordinal to its current stream, for a torch.device's type."""
    # The private forms are some fifty times faster.
    if kind == "xpu":
        return getattr(torch._C, "_xpu_getCurrentRawStream", _xpu_stream)
    return getattr(torch._C, "_cuda_getCurrentRawStream", _cuda_stream)


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch {torch.__version__} has no {dtype}")
    return found


@functools.cache
def torch_device(device: str) -> torch.device:
    return torch.device(device.replace("rocm", "cuda"))


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> DType:
    return _dtypes.resolve("a tensor's dtype", dtype, None)


@functools.cache
def _device_name(device: torch.device) -> str:
    return _devices.resolve("a tensor's device", device)


CODES = {getattr(torch, name): code for code, name in enumerate(_dtypes.FLOAT_NAMES)}


def _refuse_tracing() -> None:
    """A tracer cannot see a kernel write, so its graph would return uninitialised memory."""
    if torch.compiler.is_dynamo_compiling() or not torch_runner.is_observed():
        return
    proxy = torch._C._TorchDispatchModeKey.PROXY
    ops: Any = torch._ops
    modes = torch._C._get_dispatch_mode(proxy), ops._get_dispatch_mode_pre_dispatch(proxy)
    if torch._C._get_tracing_state() or modes != (None, None):
        raise TypeError(
            "this operation cannot be traced: only the layers of fewbits.torch can, and products "
            "with a weight of PyTorch tensors that have neither `out` nor `stream`"
        )


class TorchAdapter(Adapter):
    name = "torch"
    extension = "fewbits.torch"

    def unwrap(self, label: str, array: Array) -> Array:
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            raise TypeError(f"{label} is a sparse, nested or quantized tensor; it must be dense")
        if array.is_meta:
            raise ValueError(f"{label} is on the meta device, so it has no values")
        if type(array) is torch.Tensor:
            plain = array.detach() if array.requires_grad else array
        elif type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            plain = torch.Tensor.as_subclass(torch.Tensor.detach(array), torch.Tensor)
        else:
            raise TypeError(f"{label} is a {type(array).__name__}; it must be a plain tensor")
        try:
            is_whole = (plain.data_ptr() or not plain.numel()) and has_memory(plain)
        except RuntimeError:
            is_whole = False
        if not is_whole:
            raise TypeError(f"{label} has no memory of its own: it is being traced, or was freed")
        return plain

    def device(self, array: Array) -> str:
        return _device_name(array.device)

    def dtype(self, array: Array) -> DType:
        return _numpy_dtype(array.dtype)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def strides(self, array: Array) -> Shape:
        return tuple(stride * array.element_size() for stride in array.stride())

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.is_contiguous() and not array.is_neg())

    def mark_written(self, array: Array) -> None:
        _refuse_tracing()
        # So that autograd notices if it had saved the old values.
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def describe_all(
        self, arrays: Sequence[Array], device: str, writable: bool
    ) -> tuple[list[int], list[Shape], list[int]] | None:
        if not set(map(type, arrays)) <= set(PLAIN_TYPES):
            return None
        try:
            addresses = list(map(torch.Tensor.data_ptr, arrays))
            codes = [CODES[array.dtype] for array in arrays]
            shapes = [array.shape for array in arrays]
        except (RuntimeError, KeyError):  # sparse, traced, or not floats
            return None
        if (
            {array.device for array in arrays} != {torch_device(device)}
            or not all(map(torch.Tensor.is_contiguous, arrays))
            or any(map(torch.Tensor.is_neg, arrays))
            or (min(addresses) < SURE_ADDRESS and not all(map(has_memory, arrays)))
        ):
            return None
        return addresses, shapes, codes

    def mark_all_written(self, arrays: Sequence[Array]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        _refuse_tracing()
        return torch.empty(shape, dtype=torch_dtype(dtype), device=torch_device(device))

    def copy(self, array: Array, dtype: DType) -> Array:
        return array.new_empty(array.shape, dtype=torch_dtype(dtype)).copy_(array)

    def assign(self, to: Array, source: Array) -> None:
        with torch.inference_mode(to.is_inference()):
            to.copy_(source)

    def view(self, array: Array, shape: Shape, dtype: DType) -> Array:
        if not array.numel():
            return array.new_empty(shape, dtype=torch_dtype(dtype))
        return array.as_strided((array.numel(),), (1,)).view(torch_dtype(dtype)).view(shape)

    def alias(self, array: Array) -> Array:
        return array.detach()

    def to_numpy(self, array: Array) -> HostArray:
        host, dtype = array.resolve_neg().cpu(), self.dtype(array)
        if dtype.isbuiltin == 1:
            return np.asarray(host.numpy())
        # PyTorch does not know the types of ml_dtypes, so they cross as integers.
        return np.asarray(
            host.view(torch_dtype(np.dtype(f"i{dtype.itemsize}"))).numpy().view(dtype)
        )

    def from_numpy(self, array: HostArray, device: str) -> Array:
        if not array.size:
            return self.empty(array.shape, array.dtype, device)
        data = (array if array.flags.writeable else array.copy()).reshape(-1).view(UINT8)
        tensor = torch.from_numpy(data).view(torch_dtype(array.dtype)).view(array.shape)
        return tensor.to(torch_device(device))

    def serves(self, device: str) -> bool:
        if device == _devices.CPU:
            return True
        if _devices.family(device) == "xpu":
            return bool(torch.xpu.is_available())
        family = "rocm" if torch.version.hip else "cuda"
        return _devices.family(device) == family and torch.cuda.is_available()

    def stream(self, device: str) -> int:
        return stream_finder(_devices.family(device))(_devices.ordinal(device))

    @contextlib.contextmanager
    def use_stream(self, device: str, stream: int) -> Iterator[None]:
        where = torch_device(device)
        if where.type == "xpu":
            with torch.xpu.stream(_xpu_stream_at(stream, where)):
                yield
            return
        # 1 is CUDA's other name for the default stream.
        if stream in (0, 1):
            wrapped = torch.cuda.default_stream(where)
        else:
            wrapped = torch.cuda.ExternalStream(stream, where)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(wrapped):
            yield

    def lend(self, array: Array, stream: int) -> bool:
        # The allocator will use the stream when the tensor is freed, and only PyTorch's own streams
        # are sure to exist by then.
        owner = getattr(stream, "owner", None)
        if array.is_cpu or type(owner) not in (torch.cuda.Stream, torch.xpu.Stream):
            return bool(array.is_cpu)
        array.record_stream(owner)
        return True

    def tracks_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad) and torch.is_grad_enabled()

    def is_observed(self) -> bool:
        return torch_runner.is_observed()

    def runner(self, x: Array, call: PlannedCall) -> Runner | None:
        if type(x) not in PLAIN_TYPES:
            return None
        bias_dtype = None if call.bias_dtype is None else torch_dtype(call.bias_dtype)
        return torch_runner.make(call, x.device, x.dtype, bias_dtype, stream_finder(x.device.type))

    def has_dense(self, device: str) -> bool:
        # In float32 it follows the user's TF32 setting, as nn.Linear does.
        return device != _devices.CPU

    def dense_product(
        self, x: Array, w: Array, bias: Array | None, y: Array, *, transpose: bool
    ) -> None:
        torch_runner.dense_product(x, w, bias, y, transpose)


ADAPTER = TorchAdapter()
