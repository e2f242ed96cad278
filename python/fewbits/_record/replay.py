"""Binds a schedule to memory and runs it: as a list of calls, or on a GPU as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits import _devices
from fewbits._arrays.torch_adapter import ADAPTER, CODES
from fewbits._calls import layers
from fewbits._calls.products import Plan
from fewbits._errors import BackendError
from fewbits._loader import Backend, backend_for
from fewbits._record.graph import Buffer, Check, Ints, Kind, Unsupported, View
from fewbits._record.launches import Call
from fewbits._record.lengths import FreeSize
from fewbits._record.schedule import Schedule

_ALIGNMENT = 256
_ELEMENTS = CODES | {
    torch.int32: layers.INT32,
    torch.int64: layers.INT64,
    torch.bool: layers.BYTE,
    torch.uint8: layers.BYTE,
}


def backend_of(device: torch.device) -> Backend:
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"fewbits has no kernels for a model's layers on {device}")
    place = _devices.resolve("the model's device", device)
    backend = backend_for(place)
    if backend.device != place:
        raise Unsupported(f"FEWBITS_BACKEND sends the model's work to {backend.name}")
    return backend


@functools.cache
def attention_serves(device: torch.device, **fields: Any) -> bool:
    """Whether the device has a kernel for these fields of fb_attention."""
    sizes = {"batch": 1, "heads": 1, "kv_heads": 1, "head_size": 64, "value_size": 64}
    try:
        layers.workspace_bytes(backend_of(device), "attend", sizes | fields)
    except BackendError:
        return False
    return True


def autocast_of(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def stream_of(backend: Backend) -> int:
    return 0 if backend.device == "cpu" else ADAPTER.stream(backend.device)


def bytes_of(schedule: Schedule, size: int) -> list[int]:
    """Where each of its places starts, and last, where they end."""
    sizes = (schedule.free.scaled(nbytes, size) for nbytes in schedule.place_bytes)
    return [0, *itertools.accumulate(-(-n // _ALIGNMENT) * _ALIGNMENT for n in sizes)]


class Binding:
    """Memory for a schedule at one size. Inputs have the layouts that were recorded."""

    def __init__(
        self, schedule: Schedule, device: torch.device, inputs: Mapping[Hashable, Tensor], size: int
    ) -> None:
        self.device, self.inputs, self.size, self.backend = device, inputs, size, backend_of(device)
        self.objects: dict[str, Any] = {}  # for each Given
        self.plans: list[Plan] = []
        self._places, self._free = schedule.places, schedule.free
        *self._starts, total = bytes_of(schedule, size)
        self._memory = torch.empty(max(total, _ALIGNMENT), dtype=torch.uint8, device=device)
        self._base = self._memory.data_ptr()
        self._workspaces: list[Tensor] = []
        self._others: dict[Any, Tensor] = {}
        self.scaled: Callable[[Ints], Ints] = functools.cache(
            functools.partial(_scaled, self._free, size)
        )

    def _offset(self, view: View) -> int:
        """Its index along each axis of its buffer is the same at every size."""
        whole, rest, offset = view.buffer.whole, view.offset, 0
        if not rest or not self._free.divides(whole.numel) or view.dtype != whole.dtype:
            return rest
        for stride in sorted(
            (s for n, s in zip(whole.shape, whole.strides, strict=True) if n > 1), reverse=True
        ):
            index, rest = divmod(rest, stride)
            offset += self._free.scaled(index * stride, self.size)
        return offset

    def _tensor_of(self, buffer: Buffer) -> Tensor:
        if buffer.kind is Kind.INPUT:
            return self.inputs[buffer.held]
        if buffer not in self._others:
            self._others[buffer] = buffer.held if self.device.type != "cpu" else buffer.held.cpu()
        return self._others[buffer]

    def address(self, view: View | None) -> int:
        if view is None:
            return 0
        buffer = view.buffer
        if buffer.kind is Kind.TEMPORARY:
            base = self._base + self._starts[self._places[buffer]]
        else:
            base = buffer.held if buffer.kind is Kind.WEIGHT else self._tensor_of(buffer).data_ptr()
        return base + self._offset(view) * view.dtype.itemsize

    def strided(self, view: View | None) -> tuple[Any, ...]:
        """An fb_strided."""
        if view is None:
            return ()
        pairs = zip(view.shape, self.scaled(view.strides), strict=True)
        strides = [0] * layers.AXES + [stride * (size > 1) for size, stride in pairs]
        return self.address(view), _ELEMENTS[view.dtype], strides[-layers.AXES :]

    def tensor(self, view: View) -> Tensor:
        """One over a weight does not keep it alive."""
        buffer, offset, device = view.buffer, self._offset(view), self.device
        if buffer.kind is Kind.WEIGHT:
            nbytes = buffer.whole.numel * buffer.whole.dtype.itemsize
            storage: Any = torch._C._construct_storage_from_data_pointer(
                buffer.held, device, nbytes
            )
        elif buffer.kind is Kind.TEMPORARY:
            storage = self._memory.untyped_storage()
            offset += self._starts[self._places[buffer]] // view.dtype.itemsize
        else:
            own = self._tensor_of(buffer)
            storage, device = own.untyped_storage(), own.device
            offset += int(own.storage_offset()) * own.element_size() // view.dtype.itemsize
        empty: Any = torch.empty(0, dtype=view.dtype, device=device)
        tensor: Tensor = empty.set_(
            storage, offset, self.scaled(view.shape), self.scaled(view.strides)
        )
        return tensor

    def workspace(self, nbytes: int) -> int:
        """For one call. It at least doubles when it grows, so that few are held."""
        held = len(self._workspaces[-1]) if self._workspaces else 0
        if nbytes > held:
            self._workspaces.append(self._memory.new_empty(max(nbytes, 2 * held)))
        return self._workspaces[-1].data_ptr() if nbytes else 0

    def zeroed_workspace(self, key: Hashable, nbytes: int) -> int:
        if key not in self._others:
            self._others[key] = self._memory.new_zeros(nbytes)
        return self._others[key].data_ptr()


def _scaled(free: FreeSize, size: int, numbers: Ints) -> Ints:
    return tuple(free.scaled(number, size) for number in numbers)


class Replay:
    """`outputs` are overwritten by each run."""

    def __init__(
        self,
        schedule: Schedule,
        device: torch.device,
        inputs: Mapping[Hashable, Tensor],
        size: int = 0,
        binding: Binding | None = None,
    ) -> None:
        """A `binding` is that of a schedule of which this one is a piece."""
        self.binding = binding or Binding(schedule, device, inputs, size)
        self.outputs = [self.binding.tensor(view) for view in schedule.outputs]
        self.last: Callable[[], object] | None = None  # more work for the end of each run
        self.graph: torch.cuda.CUDAGraph | None = None
        self._unbound = iter(schedule.launches)
        self._calls: list[Call] = []

    def run(self) -> None:
        """The first binds each launch as it goes, so that a GPU works meanwhile."""
        if self.graph:
            self.graph.replay()
        else:
            self._launch()

    def bind_all(self) -> None:
        list(self._bind())

    def _launch(self) -> None:
        device, backend = self.binding.device, self.binding.backend
        stream = stream_of(backend)
        with torch.autocast(device.type, enabled=False):
            for call in itertools.chain(self._calls[:], self._bind()):
                if status := call(stream):
                    backend.check(status)
            if self.last:
                self.last()

    def _bind(self) -> Any:
        for launch in self._unbound:
            calls = launch.bind(self.binding)
            self._calls += calls
            yield from calls

    def capture(self) -> None:
        """Makes it a CUDA graph if that can be done. It must have run before.

        Not by torch.cuda.graph, which first collects garbage and empties PyTorch's cache.
        """
        device, graph = self.binding.device, torch.cuda.CUDAGraph()
        with torch.cuda.stream(_side_stream(device)):
            try:
                _capture(graph, self.run)
            except (RuntimeError, MemoryError):
                # The failure leaves the random generators as if a capture were still under way.
                with contextlib.suppress(RuntimeError):
                    _capture(torch.cuda.CUDAGraph(), self.last or (lambda: None))
            else:
                self.graph = graph


def _capture(graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
    """cuBLAS's workspace is then from the graph's own pool, so no other graph's end frees it."""
    torch._C._cuda_clearCublasWorkspaces()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        try:
            graph.capture_end()
        finally:
            torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch deals 32 streams of each priority out in turn, and a capture would swallow the work
    of any thread that had the same one. So it is of the highest, which programs seldom ask for.
    """
    return torch.cuda.Stream(device, priority=-100)  # type: ignore[no-untyped-call]


class Checks:
    """What Python read on the host while the record was made, computed again for other inputs."""

    def __init__(self, checks: Sequence[Check], free: FreeSize) -> None:
        nodes = list(dict.fromkeys(node for check in checks for node in check.nodes))
        views = [view for node in nodes for view in node.reads] + [check.view for check in checks]
        self.inputs = {view.buffer.held for view in views if view.buffer.kind is Kind.INPUT}
        self._schedule = Schedule.plain(nodes, [check.view for check in checks], free)
        self._expected = [check.expected for check in checks]

    def hold(self, device: torch.device, inputs: Mapping[Hashable, Tensor], size: int = 0) -> bool:
        return self.bound(device, inputs, size)()

    def bound(
        self, device: torch.device, inputs: Mapping[Hashable, Tensor], size: int = 0
    ) -> Callable[[], bool]:
        """For inputs that change in place."""
        if not self._expected:
            return lambda: True
        replay = Replay(self._schedule, device, inputs, size)

        def hold() -> bool:
            replay.run()
            return [output.item() for output in replay.outputs] == self._expected

        return hold
