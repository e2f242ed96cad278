"""Linear and embedding layers over a frozen weight in any format."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fewbits import _arrays, _tensor
from fewbits._arrays import Array
from fewbits._arrays.torch_adapter import ADAPTER, torch_dtype
from fewbits._formats.layout import Layout
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor
from fewbits.torch import _functions, _parts
from fewbits.torch._functions import LINEAR, autocast_dtype, is_any_autocast_enabled, multiply
from fewbits.torch._guard import undisturbed
from fewbits.torch._module import QuantizedModule
from fewbits.torch._parts import Conversion, WeightParts


def _matrix(label: str, q: QuantizedTensor) -> WeightParts:
    if len(_tensor.require(f"{label}: q", q).shape) != 2:
        raise ValueError(f"{label}: q has shape {q.shape} but must be a matrix")
    return _parts.from_tensor(q)


def _with_format(description: str, layer: QuantizedModule) -> str:
    weight = layer._held()
    if weight is None:
        return description
    return f"{description}, format={Layout.from_text(weight.layout).format!r}"


class QuantizedLinear(QuantizedModule, nn.Linear):
    """nn.Linear with a frozen weight in any format, which it multiplies by without decoding it.

    The output has the dtype of the input, or that of autocast. Gradients reach the input and the
    bias. Casting the layer casts only the bias.

    Args:
        q: The weight, of shape (out_features, in_features). The layer shares its memory if that is
            PyTorch's or NumPy's, so loading a state_dict into the layer changes `q` too.
        bias: out_features floats. A Parameter is kept as it is, and any other array becomes one.

    Raises:
        TypeError: `q` is not a QuantizedTensor, or the bias is not floats.
        ValueError: `q` is not a matrix, or the bias has another length.
    """

    __module__ = "fewbits.torch"

    _threshold = 0.0  # of LLM.int8

    def __init__(self, q: QuantizedTensor, bias: Array | None = None) -> None:
        weight = _matrix("QuantizedLinear", q)
        nn.Module.__init__(self)
        self.out_features, self.in_features = q.shape
        self._start(weight)
        self._parameters["bias"] = None if bias is None else self._as_bias(bias, q.device)

    def _as_bias(self, bias: Array, device: str) -> nn.Parameter:
        label = "QuantizedLinear: bias"
        if not isinstance(bias, Tensor):
            bias = _arrays.move(bias, device, ADAPTER, label)
        if not bias.is_floating_point():
            raise TypeError(f"{label} is {bias.dtype} but must be floats")
        if bias.shape != (self.out_features,):
            raise ValueError(
                f"{label} has shape {tuple(bias.shape)} but must have {(self.out_features,)}"
            )
        return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.to(self.weight.device))

    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    forward = undisturbed  # type: ignore[assignment]

    def _compute(self, x: Tensor) -> Tensor:
        own, threshold = self._parameters, self._threshold
        # self.bias takes a microsecond, but a parametrization or FSDP may have taken it over.
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if is_any_autocast_enabled():
            x = x.to(autocast_dtype(x) or x.dtype)
        product = Product(False, False, threshold, False) if threshold else LINEAR
        return multiply(x, self._parts(), bias, product)

    def reset_parameters(self) -> None:
        """Codes have no initial values, so only a weight that is still floats is reset."""
        if "_guard" not in vars(self) or self._scales() is None:
            super().reset_parameters()

    def extra_repr(self) -> str:
        return _with_format(super().extra_repr(), self)


class QuantizedEmbedding(QuantizedModule, nn.Embedding):
    """nn.Embedding with a frozen table in any format. Only the rows asked for are decoded.

    They have the dtype that the table was quantized from, until the layer is cast to another.

    Args:
        q: The table, of shape (num_embeddings, embedding_dim), shared as QuantizedLinear's weight.

    Raises:
        TypeError: `q` is not a QuantizedTensor.
        ValueError: `q` is not a matrix.
    """

    __module__ = "fewbits.torch"

    dtype: torch.dtype  # of the output; it follows the model's casts, as the codes cannot

    def __init__(self, q: QuantizedTensor) -> None:
        weight = _matrix("QuantizedEmbedding", q)
        rows, cols = q.shape
        nn.Embedding.__init__(self, rows, cols, _weight=torch.empty(q.shape, device="meta"))
        self.dtype = torch_dtype(q.dtype)
        self._start(weight)

    def _shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        return undisturbed(self, input)

    def _compute(self, indices: Tensor) -> Tensor:
        return _functions.embedding(indices, self._parts(), self.dtype)

    def reset_parameters(self) -> None:
        """Codes have no initial values, so only a table that is still floats is reset."""
        if "_guard" not in vars(self) or self._scales() is None:
            super().reset_parameters()

    def extra_repr(self) -> str:
        return _with_format(super().extra_repr(), self)
