"""Native calls on tensors, recorded once and then run many times with no further checks.

A program owns its buffers and nothing else, so that it never keeps a model's memory alive.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits import _devices
from fewbits._arrays.torch_adapter import ADAPTER, CODES
from fewbits._calls import layers
from fewbits._calls.products import Plan, Request, Sibling, UnsupportedError
from fewbits._calls.weights import Weight
from fewbits._loader import backend_for
from fewbits._tensor import QuantizedTensor
from fewbits.hf._inspection import Unserved


class Product(NamedTuple):
    """y = x @ q.T + bias, or x @ q if `transposed`."""

    q: QuantizedTensor
    y: Tensor
    bias: Tensor | None = None
    threshold: float = 0.0
    transposed: bool = False


class DenseProduct(NamedTuple):
    """y = scale * x @ weight.T, for a weight of floats."""

    x: Tensor
    weight: Tensor
    y: Tensor
    scale: float = 1.0


class Program:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._place = _devices.resolve("the model's device", device)
        self.backend = backend_for(self._place)
        if self.backend.device != self._place:
            raise Unserved(f"FEWBITS_BACKEND sends the model's work to {self.backend.name}")
        self.calls: list[Callable[[int], int | None]] = []
        self.plans: list[Plan] = []
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def run(self, calls: slice = slice(None)) -> None:
        stream = 0 if self.device.type == "cpu" else ADAPTER.stream(self._place)
        for call in self.calls[calls]:
            if status := call(stream):
                self.backend.check(status)

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros at first. Asking again gives the same memory, so layers share their buffers."""
        key = (name, shape, dtype or self.dtype)
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
        return self._buffers[key]

    def python(self, function: Callable[[], object]) -> None:
        """Work that is left to PyTorch."""

        def call(stream: int) -> None:
            function()

        self.calls.append(call)

    def native(self, name: str, **fields: Any) -> None:
        """A call of `_calls.layers` on the program's dtype. Tensors stand for their addresses."""
        self.calls.append(layers.bind(self.backend, name, self._fields(fields)))

    def attend(self, **fields: Any) -> None:
        sizes = [fields[name] for name in ("batch", "heads", "kv_heads", "head_size")]
        nbytes = layers.workspace_bytes(self.backend, "attend", self._fields(fields))
        workspace = self.buffer(f"attention {sizes}", nbytes, dtype=torch.uint8)
        self.native("attend", **fields, workspace=workspace)

    def dense(self, products: Sequence[DenseProduct], accumulate: bool = False) -> None:
        """Up to three in one launch. They agree in their dtypes and their rows."""
        x, weight, y, _ = products[0]
        each = [
            (*p.weight.shape, p.scale, _address(p.x), _address(p.weight), _address(p.y))
            for p in products
        ]
        dtypes = {
            "x_dtype": CODES[x.dtype],
            "weight_dtype": CODES[weight.dtype],
            "y_dtype": CODES[y.dtype],
        }
        fields = {"m": len(x), "accumulate": accumulate, "count": len(each), "products": each}
        self.calls.append(layers.bind(self.backend, "multiply_dense", dtypes | fields))

    def multiply(
        self, x: Tensor, products: Sequence[Product], offsets: Tensor | None = None
    ) -> None:
        """Up to three quantized products of one x: in one launch, if that can be and is faster."""
        plans = [self._plan(x, product) for product in products]
        alike = len({getattr(product.bias, "dtype", None) for product in products}) == 1
        if len(products) > 1 and alike:
            siblings = [
                Sibling(plan.weight, _address(product.bias), _address(product.y))
                for plan, product in zip(plans[1:], products[1:], strict=True)
            ]
            try:
                joint = self._plan(x, products[0], siblings)
                if joint.microseconds < sum(plan.microseconds for plan in plans):
                    plans = [joint]
            except UnsupportedError:
                pass
        for plan, product in zip(plans, products, strict=False):
            workspace = self.buffer("workspace", plan.workspace_bytes, dtype=torch.uint8)
            addresses = map(_address, (x, product.bias, offsets, product.y, workspace))
            self.calls.append(functools.partial(plan.by_address(), plan.struct, *addresses))
            self.plans.append(plan)

    def _plan(self, x: Tensor, product: Product, siblings: Sequence[Sibling] = ()) -> Plan:
        q, y, bias = product.q, product.y, product.bias
        outputs, inputs = q.shape[-2:][:: -1 if product.transposed else 1]
        fits = x.shape[1] == inputs and y.shape == (len(x), outputs)
        if not fits or (bias is not None and bias.shape != (outputs,)):
            raise Unserved(f"a weight of shape {q.shape} does not fit its place")
        request = Request(
            backward=product.transposed,
            m=len(x),
            groups=q.shape[0] if len(q.shape) == 3 else 0,
            dtype=ADAPTER.dtype(x),
            bias_dtype=ADAPTER.dtype(x if bias is None else bias),
            exact=False,
            threshold=product.threshold,
            has_dense=False,
            kernel=None,
        )
        addresses = {name: part.data_ptr() for name, part in q._parts.items()}
        return Plan(Weight(self.backend, q._layout, addresses, None), request, siblings)

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        plain = {
            name: _address(value) if value is None or isinstance(value, Tensor) else value
            for name, value in fields.items()
        }
        return plain | {"dtype": CODES[self.dtype]}


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_contiguous():
        raise Unserved(f"a tensor of shape {tuple(tensor.shape)} is not contiguous")
    return tensor.data_ptr()
