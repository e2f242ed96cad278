"""The paged tensors of `bitsandbytes.functional`. Here they are pinned host memory."""

from __future__ import annotations

import torch
from torch import Tensor

from fewbits import _checks
from fewbits.optim._pager import Pager
from fewbits.torch.optim import _layout

FIRST_CUDA_DEVICE = torch.device("cuda", 0)


def get_paged(
    *shape: int, dtype: torch.dtype = torch.float32, device: torch.device = FIRST_CUDA_DEVICE
) -> Tensor:
    tensor = torch.zeros(*shape, dtype=dtype, device="cpu")
    if torch.cuda.is_available():
        tensor = _layout.place(tensor, torch.empty(0, device=device), Pager(), copy=False)
    vars(tensor).update(is_paged=True, page_deviceid=torch.device(device).index)
    return tensor


def prefetch_tensor(A: Tensor, to_cpu: bool = False) -> None:
    """Pinned memory never migrates, so there is nothing to fetch."""
    if not getattr(A, "is_paged", False):
        raise ValueError("prefetch_tensor: A must come from get_paged")


def elementwise_func(
    func_name: str, A: Tensor, B: Tensor | None, value: float, prefetch: bool = True
) -> None:
    _checks.choice("elementwise_func: func_name", func_name, ("fill", "arange", "_mul"))
    if func_name == "fill":
        A.fill_(value)
    elif func_name == "arange":
        A.copy_(torch.arange(A.numel()).view(A.shape))
    elif B is None:
        raise ValueError("elementwise_func: _mul needs B")
    else:
        A.mul_(B.to(A.device))


def fill(A: Tensor, value: float, device: object = None, prefetch: bool = True) -> None:
    A.fill_(value)


class GlobalPageManager:
    """A list for programs to keep their paged tensors in."""

    _instance: GlobalPageManager | None = None

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        self.paged_tensors: list[Tensor] = []

    @classmethod
    def get_instance(cls) -> GlobalPageManager:
        cls._instance = cls._instance or cls()
        return cls._instance

    def prefetch_all(self, to_cpu: bool = False) -> None:
        for tensor in self.paged_tensors:
            prefetch_tensor(tensor, to_cpu)
