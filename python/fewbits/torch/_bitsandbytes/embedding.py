"""Embeddings: frozen ones stored in 4 or 8 bits, and trainable ones for 8-bit optimizers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fewbits.torch import _functions
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._bitsandbytes.linear import Device
from fewbits.torch._bitsandbytes.modules import Facade4bit, Facade8bit
from fewbits.torch._layers import QuantizedEmbedding
from fewbits.torch._parts import Conversion


class _FacadeEmbedding(Facade, QuantizedEmbedding):
    dtype: torch.dtype  # of the output; it follows the model's casts, as the codes cannot

    def _convert(self, fn: Conversion, recurse: bool) -> None:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        super()._convert(fn, recurse)

    def _compute(self, indices: Tensor) -> Tensor:
        return _functions.embedding(indices, self._parts(), self.dtype)


class Embedding4bit(Facade4bit, _FacadeEmbedding):
    """nn.Embedding with a frozen NF4 or FP4 table, quantized as Linear4bit's weight is."""

    __module__ = "fewbits.torch"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        nn.Embedding.__init__(self, num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self._configure(quant_type, False, quant_storage)


class _NamedEmbedding4bit(Embedding4bit):
    _format: str

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, self._format, quant_storage, device)


class EmbeddingNF4(_NamedEmbedding4bit):
    """Embedding4bit with quant_type="nf4"."""

    __module__ = "fewbits.torch"
    _format = "nf4"


class EmbeddingFP4(_NamedEmbedding4bit):
    """Embedding4bit with quant_type="fp4"."""

    __module__ = "fewbits.torch"
    _format = "fp4"


class Embedding8bit(Facade8bit, _FacadeEmbedding):
    """nn.Embedding with a frozen int8 table, quantized when it is sent to a device or called."""

    __module__ = "fewbits.torch"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Embedding.__init__(self, num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self._start()


class Embedding(nn.Embedding):
    """nn.Embedding with Xavier initialisation, whose optimizer state stays in 32 bits."""

    __module__ = "fewbits.torch"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        from fewbits.torch.optim import GlobalOptimManager

        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight)
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        manager = GlobalOptimManager.get_instance()
        manager.register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class StableEmbedding(Embedding):
    """Embedding followed by a layer norm in float32, which steadies training in 8 bits."""

    __module__ = "fewbits.torch"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight)
        super().__init__(num_embeddings, embedding_dim, *options, device, dtype)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input)
        normed: Tensor = self.norm(rows.to(self.norm.weight.dtype))
        return normed.to(rows.dtype)
