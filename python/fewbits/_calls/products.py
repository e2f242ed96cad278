"""Planning and running products with a quantized weight."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fewbits._calls.weights import Weight
from fewbits._dtypes import CODES, DType
from fewbits._errors import BackendError
from fewbits._loader import Backend, cuda

_MOST_ROWS_WITHOUT_TENSOR_CORES = 8  # up to here, a product waits for memory instead
ACTIVATIONS = {"int8": 1, "fp8": 2}  # fb_activations


class UnsupportedError(BackendError):
    """No kernel, or not the one that was forced, can compute a product."""


class Request(NamedTuple):
    backward: bool  # x @ W instead of x @ W.T
    m: int
    groups: int
    dtype: DType
    bias_dtype: DType
    exact: bool
    threshold: float
    has_dense: bool
    kernel: str | None  # a row of the kernel table to force
    activations: str | None = None
    input_scale: float = 0.0

    def fields(self) -> dict[str, float]:
        """Those of fb_plan that say what to compute."""
        return {
            "product": int(self.backward),
            "m": self.m,
            "groups": self.groups,
            "dtype": CODES[self.dtype],
            "bias_dtype": CODES[self.bias_dtype],
            "exact": self.exact,
            "threshold": self.threshold,
            "activations": ACTIVATIONS[self.activations] if self.activations else 0,
        }


class Sibling(NamedTuple):
    """A further weight that meets the same x, with the addresses of its bias and its result."""

    weight: Weight
    bias: int
    y: int


def kernel_names(backend: Backend) -> list[str]:
    """The rows of the library's kernel table, including those of other targets."""
    pointers = itertools.takewhile(bool, map(backend.lib.fb_kernel_name, itertools.count()))
    return [backend.ffi.string(pointer).decode() for pointer in pointers]


def _warn_of_idle_tensor_cores(backend: Backend, request: Request) -> None:
    if (
        backend.name.startswith("cuda")
        and request.m > _MOST_ROWS_WITHOUT_TENSOR_CORES
        and request.dtype.name == "bfloat16"
        and not request.exact
        and cuda.multiplies_only_float16(backend.target)
    ):
        warnings.warn(
            f"fewbits: the tensor cores of {backend.device} take float16 but not bfloat16, so this "
            "product runs without them. Use float16 for the model or for x",
            RuntimeWarning,
            stacklevel=1,
        )


class Plan:
    """An fb_plan, made. It keeps its weight alive."""

    __slots__ = (
        "backend",
        "backward",
        "siblings",
        "struct",
        "use_dense",
        "weight",
        "workspace_bytes",
    )

    def __init__(self, weight: Weight, request: Request, siblings: Sequence[Sibling] = ()) -> None:
        self.weight, self.backward, self.siblings = weight, request.backward, siblings
        self.backend = backend = weight.backend
        lib = backend.lib
        kernel = lib.FB_ANY_KERNEL
        if request.kernel is not None:
            kernel = kernel_names(backend).index(request.kernel)
        fields = {
            "size": backend.ffi.sizeof("fb_plan"),
            **request.fields(),
            "weight": weight.struct,
            "input_scale": request.input_scale,
            "has_dense": request.has_dense,
            "target": backend.target,
            "kernel": kernel,
            "sibling_count": len(siblings),
            "siblings": [(each.weight.struct, each.bias, each.y) for each in siblings],
        }
        self.struct = backend.ffi.new("fb_plan*", fields)
        status = lib.fb_make_plan(self.struct)
        if status == lib.FB_UNSUPPORTED and request.activations and request.kernel is None:
            raise UnsupportedError(
                f"activations is {request.activations!r}, but {backend.device} has no kernel for "
                "that type. int8 needs a CPU or an NVIDIA GPU of compute capability 7.5, and FP8 "
                "a CPU or 8.9. Use activations=None there"
            )
        if status == lib.FB_UNSUPPORTED:
            raise UnsupportedError(f"{backend.name}: {backend.last_error()}")
        backend.check(status)
        _warn_of_idle_tensor_cores(backend, request)
        self.use_dense = bool(self.struct.use_dense)
        self.workspace_bytes: int = self.struct.workspace_bytes

    @property
    def kernel(self) -> str | None:
        """None if the result is empty."""
        return kernel_names(self.backend)[self.struct.kernel] if self.struct.kernel >= 0 else None

    @property
    def microseconds(self) -> float:
        """A rough estimate, for comparing plans."""
        return float(self.struct.microseconds)

    def run(self, x: int, bias: int, offsets: int, y: int, workspace: int, stream: int) -> None:
        status = self.backend.lib.fb_multiply(self.struct, x, bias, offsets, y, workspace, stream)
        self.backend.check(status)

    def by_address(self) -> Callable[..., int]:
        """fb_multiply itself, for callers to whom one more Python frame matters."""
        multiply: Callable[..., int] = self.backend.lib.fb_multiply
        return multiply

    def by_buffer(self) -> tuple[Callable[..., int], Callable[[Any], Any], Any]:
        """fb_multiply taking pointers, what makes one from a contiguous buffer, and null.

        NumPy takes five times longer to tell an array's address than to lend its buffer.
        """
        ffi = self.backend.ffi
        signature = "int(*)(fb_plan*, void*, void*, uintptr_t, void*, void*, uintptr_t)"
        return ffi.cast(signature, self.backend.lib.fb_multiply), ffi.from_buffer, ffi.NULL
