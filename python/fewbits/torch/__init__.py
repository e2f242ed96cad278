"""PyTorch layers over quantized weights. The optimizers are in `fewbits.torch.optim`."""

import importlib
from types import ModuleType

from fewbits.torch._embedding import (
    Embedding,
    Embedding4bit,
    Embedding8bit,
    EmbeddingFP4,
    EmbeddingNF4,
    StableEmbedding,
)
from fewbits.torch._linear import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4, MatmulLtState
from fewbits.torch._models import dequantize_model, merge_lora, quantize_model
from fewbits.torch._parameters import Int8Params, Params4bit
from fewbits.torch._parametrize import quantize_parameter
from fewbits.torch._state import QuantState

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
    "MatmulLtState",
    "Params4bit",
    "QuantState",
    "StableEmbedding",
    "dequantize_model",
    "merge_lora",
    "quantize_model",
    "quantize_parameter",
]


def __getattr__(name: str) -> ModuleType:
    if name == "optim":
        return importlib.import_module(f"{__name__}.optim")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
