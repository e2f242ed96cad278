"""Linear and embedding layers over a frozen weight in any format."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fewbits import _arrays, _tensor
from fewbits._arrays import Array
from fewbits._arrays.torch_adapter import ADAPTER, CODES
from fewbits._errors import FormatError
from fewbits._formats.layout import Layout
from fewbits._ops.activations import checked
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor
from fewbits.torch import _holding
from fewbits.torch._functions import LINEAR, autocast_dtype, is_any_autocast_enabled, multiply
from fewbits.torch._guard import Guard, undisturbed
from fewbits.torch._parts import Conversion, WeightParts
from fewbits.torch._subclass import QuantizedWeight, pair_of, rows_of

ACTIVATIONS = "_fewbits_activations"  # an attribute of linear layers, and of experts


def _matrix(label: str, q: QuantizedTensor) -> Any:
    if len(_tensor.require(f"{label}: q", q).shape) != 2:
        raise ValueError(f"{label}: q has shape {q.shape} but must be a matrix")
    return QuantizedWeight(q)


def checked_compute_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, *CODES, torch.float64):
        raise TypeError(
            f"compute_dtype is {dtype!r} but must be None, torch.float32, torch.float16 or "
            "torch.bfloat16"
        )
    return dtype


class QuantizedModule(nn.Module):
    """What the layers share. One whose weight has been replaced by floats computes with those."""

    weight: Any
    _guard: Guard
    source_cls: Any = None  # the class of the layer that it replaced, as transformers has it

    def _shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _held(self) -> WeightParts | None:
        """None while the weight is floats."""
        weight = self._parameters.get("weight")
        return weight._parts() if isinstance(weight, QuantizedWeight) else None

    def _is_conv1d(self) -> bool:
        """Whether it replaced one of GPT-2's layers, whose floats have their inputs first."""
        return getattr(self.source_cls, "__name__", "") == "Conv1D"

    def _describe(self, description: str) -> str:
        if (weight := self._held()) is None:
            return description
        return f"{description}, format={Layout.from_text(weight.layout).format!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        from fewbits.torch import _migrations

        restore: Any = super().__setstate__
        restore({"_guard": Guard()} | state)
        _migrations.update_layer(self)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        with self._guard:
            self._convert(fn, recurse)
        return self

    def _convert(self, fn: Conversion, recurse: bool) -> None:
        _holding.convert(self, super()._apply, fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self._guard.lock:
            self._save(super()._save_to_state_dict, destination, prefix, keep_vars)

    def _save(self, inherited: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        _holding.save(self, inherited, destination, prefix, keep_vars)
        if self._is_conv1d() and not keep_vars and not _holding.names_in(self):
            destination[f"{prefix}weight"] = self.weight.detach().t().contiguous()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with self._guard:
            names = ["weight"] if "weight" in self._parameters else []
            inherited = super()._load_from_state_dict
            _holding.load_with(self._load_weight, names, self, inherited, *arguments)

    def _load_weight(self, name: str, entries: _holding.Entries, assign: bool) -> list[str]:
        given = entries[name]
        is_floats = given.is_floating_point() and not isinstance(given, QuantizedWeight)
        if self._is_conv1d() and is_floats and given.shape == self._shape()[::-1]:
            entries = {**entries, name: given.t()}
        return _holding.load_weight(self, name, entries, assign)


class QuantizedLinear(QuantizedModule, nn.Linear):
    """nn.Linear with a frozen weight in any format, which it multiplies by without decoding it.

    The output has the dtype of the input, or that of autocast. Gradients reach the input and the
    bias. Its `weight` is a QuantizedWeight, so casting the layer leaves the codes as they are.

    Args:
        q: The weight, of shape (out_features, in_features). The layer shares its memory if that is
            PyTorch's or NumPy's, so loading a state_dict into the layer changes `q` too.
        bias: out_features floats. A Parameter is kept as it is, and any other array becomes one.
        activations: As in `fewbits.linear`, for its inputs and their gradients.

    Raises:
        TypeError: `q` is not a QuantizedTensor, or the bias is not floats.
        ValueError: `q` is not a matrix, or the bias has another length.
    """

    __module__ = "fewbits.torch"

    _threshold = 0.0  # of LLM.int8
    _input_scale = 0.0  # of a checkpoint that was made for static 8-bit activations
    _fewbits_activations: str | None = None
    compute_dtype: torch.dtype | None = None

    def __init__(
        self, q: QuantizedTensor, bias: Array | None = None, *, activations: str | None = None
    ) -> None:
        weight = _matrix("QuantizedLinear", q)
        nn.Module.__init__(self)
        self.out_features, self.in_features = q.shape
        self._guard, self.weight = Guard(), weight
        self._parameters["bias"] = None if bias is None else self._as_bias(bias, q.device)
        self.activations = activations

    @property
    def activations(self) -> str | None:
        """The type that it rounds its inputs to: "int8", "fp8" or None."""
        return self._fewbits_activations

    @activations.setter
    def activations(self, value: str | None) -> None:
        self._fewbits_activations = checked(type(self).__name__, value)

    def _product(self, is_llm_int8: bool) -> Product:
        """It may have loaded another format since it was given a threshold."""
        activations = self._fewbits_activations
        threshold = self._threshold if is_llm_int8 and activations != "fp8" else 0.0
        return Product(
            False, False, threshold, False, activations, self._input_scale if activations else 0.0
        )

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

    def _compute_dtype(self, given: torch.dtype) -> torch.dtype:
        # A 16-bit product sums in float32 already, and only it runs on tensor cores.
        wanted = self.compute_dtype
        if wanted is None:
            return given
        if wanted is torch.float32 or wanted is torch.float64:
            return given if given in CODES else torch.float32
        return wanted

    def _compute(self, x: Tensor) -> Tensor:
        own = self._parameters
        # self.bias takes a microsecond, but a parametrization or FSDP may have taken it over.
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        weight: Any = own.get("weight")
        if type(weight) is not QuantizedWeight or weight._is_transposed:
            return self._by_floats(x, bias)
        if weight.pre_quant_scale is not None:
            x = (x * weight.pre_quant_scale).to(x.dtype)
        product = LINEAR
        if self._threshold or self._fewbits_activations:
            product = self._product(weight._is_llm_int8)
        if is_any_autocast_enabled() and (dtype := autocast_dtype(x)) is not None:
            return multiply(x.to(dtype), pair_of(weight), bias, product)
        if self.compute_dtype is None or (dtype := self._compute_dtype(x.dtype)) is x.dtype:
            return multiply(x, pair_of(weight), bias, product)
        return multiply(x.to(dtype), pair_of(weight), bias, product).to(x.dtype)

    def _by_floats(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not (weight := self.weight).is_floating_point():
            raise FormatError("QuantizedLinear: the weight has codes but no scales")
        dtype = x.dtype if x.is_floating_point() else weight.dtype
        return functional.linear(x, weight.to(dtype), None if bias is None else bias.to(dtype))

    def reset_parameters(self) -> None:
        """Codes have no initial values, so only a weight that is still floats is reset."""
        if "_guard" not in vars(self) or self._held() is None:
            super().reset_parameters()

    def extra_repr(self) -> str:
        rounding = f", activations={self.activations!r}" if self.activations else ""
        return self._describe(super().extra_repr()) + rounding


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

    def __init__(self, q: QuantizedTensor) -> None:
        weight = _matrix("QuantizedEmbedding", q)
        rows, cols = q.shape
        nn.Embedding.__init__(self, rows, cols, _weight=torch.empty(q.shape, device="meta"))
        self._guard, self.weight = Guard(), weight

    def _shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: Tensor) -> Tensor:
        return undisturbed(self, input)

    def _compute(self, indices: Tensor) -> Tensor:
        weight: Any = self._parameters.get("weight")
        if type(weight) is QuantizedWeight and not weight._is_transposed:
            return rows_of(weight, indices)
        return nn.Embedding.forward(self, indices)

    def reset_parameters(self) -> None:
        """Codes have no initial values, so only a table that is still floats is reset."""
        if "_guard" not in vars(self) or self._held() is None:
            super().reset_parameters()

    def extra_repr(self) -> str:
        return self._describe(super().extra_repr())
