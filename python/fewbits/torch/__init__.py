"""PyTorch layers over quantized weights. The optimizers are in `fewbits.torch.optim`."""

import importlib
from types import ModuleType, SimpleNamespace

from fewbits import _patches
from fewbits._arrays import torch_adapter
from fewbits.torch import (
    _distributed,
    _functions,
    _marks,
    _migrations,
    _offloading,
    _peft,
    _shortcuts,
)
from fewbits.torch._activations import set_activations
from fewbits.torch._bitsandbytes.embedding import (
    Embedding,
    Embedding4bit,
    Embedding8bit,
    EmbeddingFP4,
    EmbeddingNF4,
    StableEmbedding,
)
from fewbits.torch._bitsandbytes.linear import (
    Linear4bit,
    Linear8bitLt,
    LinearFP4,
    LinearNF4,
    MatmulLtState,
)
from fewbits.torch._bitsandbytes.parameters import Int8Params, Params4bit
from fewbits.torch._bitsandbytes.state import QuantState
from fewbits.torch._layers import QuantizedEmbedding, QuantizedLinear
from fewbits.torch._merging import merge_lora
from fewbits.torch._models import dequantize_model, quantize_model, quantize_parameter
from fewbits.torch._subclass import QuantizedWeight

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
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedWeight",
    "StableEmbedding",
    "dequantize_model",
    "merge_lora",
    "quantize_model",
    "quantize_parameter",
    "set_activations",
]

torch_adapter.ADAPTER.operations = SimpleNamespace(multiply=_functions.take_over)
_shortcuts.install()
_migrations.install()
_distributed.extend()
_offloading.extend()
_peft.extend()
_patches.patch(
    "transformers.modeling_utils", "PreTrainedModel.get_memory_footprint", _marks.memory_footprint
)
_patches.patch(
    "transformers.modeling_utils", "remove_tied_weights_from_state_dict", _marks.guard_codes
)
_patches.patch(
    "diffusers.models.modeling_utils", "ModelMixin.get_memory_footprint", _marks.memory_footprint
)


def __getattr__(name: str) -> ModuleType:
    if name == "optim":
        return importlib.import_module(f"{__name__}.optim")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
