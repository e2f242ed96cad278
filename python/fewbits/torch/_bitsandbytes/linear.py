"""Linear layers over 4-bit and int8 weights. Their arguments are those of bitsandbytes."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fewbits import _checks
from fewbits.torch._bitsandbytes.modules import Facade4bit, Facade8bit
from fewbits.torch._bitsandbytes.parameters import Int8Params, Params4bit
from fewbits.torch._functions import LINEAR, autocast_dtype, is_any_autocast_enabled, multiply
from fewbits.torch._layers import QuantizedLinear, checked_compute_dtype
from fewbits.torch._operators import trainable_int8
from fewbits.torch._parts import WeightParts

Device = torch.device | str | int | None

_FLOAT64 = torch.float64


class Linear4bit(Facade4bit, QuantizedLinear):
    """nn.Linear with a frozen NF4 or FP4 weight.

    The weight is quantized when the layer is sent to a device, or else at its first call. The input
    is cast to `compute_dtype` if that has 16 bits, and the output has the dtype of the input.
    """

    __module__ = "fewbits.torch"

    compute_type_is_set = False
    support_avx512bf16_for_cpu = False  # which would repack the weight

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        nn.Linear.__init__(self, input_features, output_features, bias, device)
        self.compute_dtype = checked_compute_dtype(compute_dtype)
        self.compute_type_is_set = compute_dtype is not None
        self._configure(quant_type, compress_statistics, quant_storage)

    def set_compute_type(self, x: Tensor) -> None:
        """Computes in the dtype of x from now on, if that is float32 or bfloat16."""
        if x.dtype in (torch.float32, torch.bfloat16):
            self.compute_dtype = x.dtype

    def _compute(self, x: Tensor) -> Tensor:
        given, wanted, own = x.dtype, self.compute_dtype, self._parameters
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if wanted is not given or given is _FLOAT64:
            wanted = self._compute_dtype(given)
        if is_any_autocast_enabled():
            wanted = autocast_dtype(x) or wanted
        codes: Any = own.get("weight")
        state = codes.quant_state if type(codes) is Params4bit else None
        weight = self._parts() if state is None else state._pair(codes)
        product = self._product(False) if self._fewbits_activations else LINEAR
        if wanted is given:
            return multiply(x, weight, bias, product)
        return multiply(x.to(wanted), weight, bias, product).to(given)


class _NamedLinear4bit(Linear4bit):
    _format: str

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        options = (compute_dtype, compress_statistics, self._format, quant_storage, device)
        super().__init__(input_features, output_features, bias, *options)


class LinearNF4(_NamedLinear4bit):
    """Linear4bit with quant_type="nf4"."""

    __module__ = "fewbits.torch"
    _format = "nf4"


class LinearFP4(_NamedLinear4bit):
    """Linear4bit with quant_type="fp4"."""

    __module__ = "fewbits.torch"
    _format = "fp4"


class _Codes:
    """`MatmulLtState.CB`. A layer's is its weight, which a reference would keep from offloading."""

    def __get__(self, state: Any, kind: object = None) -> Tensor | None:
        layer = state and state._layer()
        codes: Tensor | None = None if state is None else vars(state).get("CB")
        if layer is not None and not layer.weight.is_floating_point():
            codes = layer.weight.data
        return codes

    def __set__(self, state: Any, codes: Tensor | None) -> None:
        layer = state._layer()
        if layer is None:
            vars(state)["CB"] = codes
        elif codes is not None:
            layer.weight.CB = codes


@dataclasses.dataclass(eq=False)
class MatmulLtState:
    """The options of an LLM.int8 product, and where PEFT and transformers look for its scales."""

    force_no_igemmlt: bool = False
    CB: _Codes = _Codes()
    SB: Any = None
    SCB: Tensor | None = None
    SBt: Any = None
    CBt: Tensor | None = None
    subB: Tensor | None = None
    outlier_pool: Any = None
    idx: Tensor | None = None
    threshold: float = dataclasses.field(default=0.0, init=False)
    has_fp16_weights: bool = dataclasses.field(default=True, init=False)
    is_training: bool = dataclasses.field(default=True, init=False)
    use_pool: bool = dataclasses.field(default=False, init=False)

    has_accumulated_gradients = False
    CxB = CxBt = formatB = _tile_indices = None  # of layouts that bitsandbytes has retired

    def _layer(self) -> Any:
        reference = vars(self).get("_owner")
        return reference and reference()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_owner"}

    def reset_grads(self) -> None:
        self.CB = self.SB = self.SCB = self.SBt = self.CBt = None


MatmulLtState.__module__ = "fewbits.torch"


def outlier_threshold(value: Any) -> float:
    """As bitsandbytes takes it: any number, even in a tensor, and none unless it is positive."""
    if type(value) is float and value >= 0:
        return value
    return max(_checks.real("threshold", value.item() if isinstance(value, Tensor) else value), 0.0)


class Linear8bitLt(Facade8bit, QuantizedLinear):
    """nn.Linear by LLM.int8. Input columns that reach `threshold` are multiplied as floats.

    With `has_fp16_weights=False` the weight is frozen and stored as int8 once the layer is sent to
    a device or called. Otherwise it stays trainable floats, and each call quantizes it.
    """

    __module__ = "fewbits.torch"

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: object = None,
        device: Device = None,
    ) -> None:
        nn.Linear.__init__(self, input_features, output_features, bias, device)
        self.index = index
        self.state = MatmulLtState()
        self.state.threshold = outlier_threshold(threshold)
        self.state.has_fp16_weights = has_fp16_weights
        self._keeps_floats = has_fp16_weights
        self._start()

    @property
    def _threshold(self) -> float:  # type: ignore[override]
        return outlier_threshold(self.state.threshold)

    def _remember(self, scales: Tensor | None) -> None:
        super()._remember(scales)
        self.state.SCB = scales
        vars(self.state)["_owner"] = weakref.ref(self)

    def _scales(self) -> Tensor | None:
        """Programs edit the scales in either place. The state's count if they are new."""
        edited, weight = self.state.SCB, self.weight
        if edited is not None and edited is not self._remembered and isinstance(weight, Int8Params):
            weight.SCB = self.__dict__["_remembered"] = edited
        return super()._scales()

    def _parts(self) -> WeightParts:
        return Facade8bit._parts(self) if self.state.SCB is self._remembered else self._recover()

    def init_8bit_state(self) -> None:
        """Shows the weight's codes and scales in `state`. They stay in the weight too."""
        self._remember(self._scales())

    def _compute(self, x: Tensor) -> Tensor:
        if self._keeps_floats and self.weight.is_floating_point():
            x = x.to(autocast_dtype(x) or x.dtype)
            return trainable_int8(x, self.weight, self.bias, self._threshold)
        own = self._parameters
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if is_any_autocast_enabled():
            x = x.to(autocast_dtype(x) or x.dtype)
        return multiply(x, self._parts(), bias, self._product(True))
