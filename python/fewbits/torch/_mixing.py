"""What transformers' fused experts compute, with the products left to the caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# (name of the weight, rows sorted by expert, the E + 1 offsets of the experts' rows) -> rows
Projection = Callable[[str, Tensor, Tensor], Tensor]


def is_standard(module: nn.Module) -> bool:
    """Whether transformers declares that the module computes what `mix` does."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def dispatch(x: Tensor, choices: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows of x sorted by expert, their offsets, each choice's row, and each row's expert.

    A choice of no expert comes last, outside the offsets.
    """
    chosen = choices.reshape(-1)
    experts, order = chosen.masked_fill(chosen < 0, count).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count + 1, device=x.device), out_int32=True)
    rows = torch.arange(order.shape[0], dtype=torch.int32, device=x.device)
    places = torch.empty_like(rows).index_copy_(0, order, rows).view(choices.shape)
    return x[order // choices.shape[1]], offsets, places, experts.clamp(max=count - 1).int()


def combine(rows: Tensor, choices: Tensor, places: Tensor, weights: Tensor, count: int) -> Tensor:
    """Each token's sum of its sorted rows, by its routing weights."""
    weights = weights * ((choices >= 0) & (choices < count))
    picked = rows.index_select(0, places.view(-1)).view(*places.shape, rows.shape[1])
    return (picked * weights[..., None]).sum(1).to(rows.dtype)


def mix(module: Any, x: Tensor, choices: Tensor, weights: Tensor, project: Projection) -> Tensor:
    """Each token of x (T, K) goes to its `choices` (T, k) of experts. Nothing waits for the GPU."""
    rows, offsets, places, experts = dispatch(x, choices, module.num_experts)

    def affine(name: str, rows: Tensor) -> Tensor:
        y = project(name, rows, offsets)
        return y + getattr(module, f"{name}_bias")[experts].to(y.dtype) if module.has_bias else y

    up, down = weight_names(module)
    hidden = affine(up, rows)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    y = affine(down, hidden)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts.long())
    return combine(y, choices, places, weights, module.num_experts).to(x.dtype)


def multiply(module: Any, weights: Tensor, rows: Tensor, bounds: Sequence[int]) -> Tensor:
    """A projection by floats, which are laid out as the module's own."""
    weights = weights if module.is_transposed else weights.mT
    sizes = [end - begin for begin, end in zip([0, *bounds], [*bounds, len(rows)], strict=True)]
    before, *groups, after = torch.split(rows, sizes)
    products = [x @ weight for x, weight in zip(groups, weights, strict=True)]
    zeros = [x.new_zeros(len(x), weights.shape[2]) for x in (before, after)]
    return torch.cat([zeros[0], *products, zeros[1]])


def stacks_in(path: str, module: nn.Module) -> list[str]:
    """Those of a module's own parameters that are stacks of experts."""
    if not is_standard(module) and "experts" not in path.rpartition(".")[2]:
        return []
    own = module.named_parameters(recurse=False)
    return [name for name, parameter in own if parameter.ndim == 3 and "bias" not in name]
