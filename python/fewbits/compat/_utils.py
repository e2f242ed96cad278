"""`bitsandbytes.utils`."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from fewbits.torch._bitsandbytes.state import pack_dict_to_tensor, unpack_tensor_to_dict

__all__ = [
    "INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING",
    "LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING",
    "OutlierTracer",
    "execute_and_return",
    "find_outlier_dims",
    "outlier_hook",
    "pack_dict_to_tensor",
    "replace_linear",
    "sync_gpu",
    "unpack_tensor_to_dict",
]

INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = dict(
    enumerate(("row", "col32", "col_turing", "col_ampere"))
)
LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = {
    name: number for number, name in INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING.items()
}

_OUTLIER_MAGNITUDE = 6.0  # LLM.int8's usual threshold


def replace_linear(
    model: nn.Module,
    linear_replacement: Callable[[int, int, bool], nn.Module],
    skip_modules: Collection[str] = ("lm_head",),
    copy_weights: bool = False,
    post_processing_function: str | None = None,
) -> nn.Module:
    """Swaps each nn.Linear for `linear_replacement(inputs, outputs, has_bias)`.

    `post_processing_function` names a method of the old layers, which is called with the layer.
    """
    for parent in list(model.modules()):
        for name, old in list(parent.named_children()):
            if not isinstance(old, nn.Linear) or name in skip_modules:
                continue
            new = linear_replacement(old.in_features, old.out_features, old.bias is not None)
            if copy_weights:
                new.weight, new.bias = old.weight, old.bias
            setattr(parent, name, new)
            if post_processing_function and hasattr(old, post_processing_function):
                getattr(old, post_processing_function)(old)
    return model


def find_outlier_dims(
    weight: Tensor,
    reduction_dim: int = 0,
    zscore: float = 4.0,
    topk: int | None = None,
    rdm: bool = False,
) -> Tensor:
    """The indices whose spread along `reduction_dim` stands out; with `rdm`, random ones."""
    if rdm:
        return torch.randint(weight.shape[1], (topk or 0,), device=weight.device)
    spread = weight.std(reduction_dim)
    scores = (spread - spread.mean()) / spread.std()
    if topk is not None:
        return scores.abs().topk(topk).indices
    return (scores > zscore).nonzero()[:, 0]


class OutlierTracer:
    """Records which input columns of each nn.Linear held outliers in its first call."""

    _instance: OutlierTracer | None = None

    def __init__(self) -> None:
        self.initialized = False
        self._outliers: dict[int, Tensor] = {}

    @classmethod
    def get_instance(cls) -> OutlierTracer:
        cls._instance = cls._instance or cls()
        return cls._instance

    def initialize(self, model: nn.Module) -> None:
        self.initialized, self._outliers = True, {}
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(outlier_hook)

    def is_initialized(self) -> bool:
        return self.initialized

    def get_hvalue(self, weight: Tensor) -> int:
        return weight.untyped_storage().data_ptr()

    def get_outliers(self, weight: Tensor) -> Tensor | None:
        if not self.initialized:
            raise RuntimeError("call OutlierTracer.get_instance().initialize(model) first")
        return self._outliers.get(self.get_hvalue(weight))


def outlier_hook(module: nn.Linear, input: tuple[Tensor, ...]) -> None:
    tracer = OutlierTracer.get_instance()
    key = tracer.get_hvalue(module.weight)
    if key not in tracer._outliers:
        columns = input[0].detach().reshape(-1, module.in_features)
        tracer._outliers[key] = (columns.abs() >= _OUTLIER_MAGNITUDE).any(0).nonzero()[:, 0]


def sync_gpu(t: Tensor) -> None:
    if t.is_cuda:
        torch.cuda.synchronize(t.device)


def execute_and_return(command_string: str) -> tuple[str, str]:
    """Runs a command, without a shell, and gives its output and its errors."""
    done = subprocess.run(shlex.split(command_string), capture_output=True, text=True, check=False)
    return done.stdout.strip(), done.stderr.strip()
