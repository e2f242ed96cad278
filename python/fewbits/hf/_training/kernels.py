"""Native calls on tensors. The norm, the rotation and the gate take a row to a token.

Nothing is checked here: the caller has seen that the shapes, dtypes and devices agree.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._arrays.torch_adapter import ADAPTER, CODES
from fewbits._arrays.torch_runner import is_observed
from fewbits._calls import layers
from fewbits._loader import backend_for

_ALIGNMENT = 16


class Norm(NamedTuple):
    weight: Tensor  # frozen, and of the dtype of what it normalises
    eps: float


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


def has_recurrent_kernels(*tensors: object) -> bool:
    """Whether the calls of fewbits_training.h serve these. Any but the first may be None."""
    if is_observed() or tensors[0] is None or backend_for("cpu").device != "cpu":
        return False
    given: list[Any] = [each for each in tensors if each is not None]
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.dtype in CODES
        and x.numel()
        and max(x.stride(), default=0) < 1 << 31
        for x in given
    )


class Kernels:
    """On the current stream of one tensor's device. `dtype` is that of a layer's inner results."""

    def __init__(self, leader: Tensor, dtype: torch.dtype) -> None:
        place = ADAPTER.device(leader)
        self.backend = backend_for(place)
        self._stream = 0 if leader.is_cpu else ADAPTER.stream(place)
        self._dtype, self.code = dtype, CODES[dtype]

    def launch(self, name: str, **fields: Any) -> None:
        if status := layers.bind(self.backend, name, fields)(self._stream):
            self.backend.check(status)

    def _sizes(self, x: Tensor, norm: Norm) -> dict[str, Any]:
        cols = norm.weight.numel()
        sizes = {"rows": x.numel() // cols, "cols": cols, "eps": norm.eps}
        dtypes = {"dtype": CODES[x.dtype], "inner_dtype": self.code}
        return sizes | dtypes | {"weight": norm.weight.data_ptr()}

    def add_norm(self, x: Tensor, delta: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """x + delta, and its norm. A row that is longer than the weight is taken as heads."""
        total = x if delta is None else torch.empty_like(x)
        out = torch.empty_like(x, dtype=self._dtype)
        self.launch(
            "add_norm",
            **self._sizes(x, norm),
            residual=x.data_ptr(),
            delta=0 if delta is None else delta.data_ptr(),
            total=total.data_ptr(),
            out=out.data_ptr(),
        )
        return total, out

    def norm_backward(
        self, total: Tensor, norm: Norm, grad_out: Tensor, grad_total: Tensor | None = None
    ) -> Tensor:
        gradient = torch.empty_like(total)
        self.launch(
            "norm_backward",
            **self._sizes(total, norm),
            total=total.data_ptr(),
            grad_out=grad_out.data_ptr(),
            grad_total=0 if grad_total is None else grad_total.data_ptr(),
            gradient=gradient.data_ptr(),
        )
        return gradient

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
        out, size = torch.empty_like(x), cos.shape[-1]
        self.launch(
            "rotate",
            dtype=self.code,
            angle_dtype=CODES[cos.dtype],
            backward=backward,
            heads=x.shape[1] // size,
            head_size=size,
            tokens=x.shape[0],
            angles=cos.numel() // size,
            x=x.data_ptr(),
            out=out.data_ptr(),
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
        )
        return out

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = torch.empty_like(gate)
        self.launch("swiglu", **self._halves(gate, up), out=out.data_ptr())
        return out

    def swiglu_backward(self, gate: Tensor, up: Tensor, gradient: Tensor) -> list[Tensor]:
        """The first result overwrites `gradient`."""
        grad_up, given = torch.empty_like(up), gradient.data_ptr()
        results = {"grad_gate": given, "grad_up": grad_up.data_ptr()}
        self.launch("swiglu_backward", **self._halves(gate, up), out=given, **results)
        return [gradient, grad_up]

    def _halves(self, gate: Tensor, up: Tensor) -> dict[str, int]:
        rows, cols = gate.shape
        sizes = {"dtype": self.code, "rows": rows, "cols": cols, "stride": cols}
        return sizes | {"gate": gate.data_ptr(), "up": up.data_ptr()}
