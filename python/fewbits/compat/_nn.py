"""`bitsandbytes.nn`: the very classes of fewbits.torch, and one base class for research."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fewbits.compat._utils import OutlierTracer
from fewbits.torch import (
    Embedding,
    Embedding4bit,
    Embedding8bit,
    EmbeddingFP4,
    EmbeddingNF4,
    Int8Params,
    Linear4bit,
    Linear8bitLt,
    LinearFP4,
    LinearNF4,
    Params4bit,
    QuantState,
    StableEmbedding,
)

__all__ = [
    "Embedding",
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Int8Params",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "OutlierAwareLinear",
    "Params4bit",
    "QuantState",
    "StableEmbedding",
    "fix_4bit_weight_quant_state_from_module",
]


def fix_4bit_weight_quant_state_from_module(module: Linear4bit | Embedding4bit) -> None:
    """Gives the layer a Params4bit again, after something replaced it with a plain parameter."""
    if not isinstance(module.weight, Params4bit) and module.quant_state is not None:
        module.weight = module._parameter(module.weight.data, module.quant_state)


class OutlierAwareLinear(nn.Linear):
    """A base for layers that treat outlier columns apart. OutlierTracer must be initialised."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.outlier_dim: Tensor | None = None
        self.is_quantized = False

    def quantize_weight(self, w: Tensor, outlier_idx: Tensor | None) -> Tensor:
        raise NotImplementedError("a subclass of OutlierAwareLinear must define quantize_weight")

    def forward_with_outliers(self, x: Tensor, outlier_idx: Tensor | None) -> Tensor:
        raise NotImplementedError(
            "a subclass of OutlierAwareLinear must define forward_with_outliers"
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.outlier_dim is None:
            self.outlier_dim = OutlierTracer.get_instance().get_outliers(self.weight)
        if not self.is_quantized:
            self.weight.data.copy_(self.quantize_weight(self.weight, self.outlier_dim))
            self.is_quantized = True
        return self.forward_with_outliers(x, self.outlier_dim)
