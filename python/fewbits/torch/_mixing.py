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


def mix(module: Any, x: Tensor, choices: Tensor, shares: Tensor, project: Projection) -> Tensor:
    """Each token of x (T, K) goes to its `choices` (T, k) of experts. Nothing waits for the GPU."""
    count, (tokens, top) = module.num_experts, choices.shape
    experts, order = choices.reshape(-1).sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count + 1, device=x.device), out_int32=True)
    # A choice of no expert lies outside the offsets, and so gives zeros.
    known = experts.clamp(0, count - 1)

    def affine(name: str, rows: Tensor) -> Tensor:
        y = project(name, rows, offsets)
        if module.has_bias:
            y = y + getattr(module, f"{name}_bias")[known].to(y.dtype) * (known == experts)[:, None]
        return y

    up, down = weight_names(module)
    hidden = affine(up, x[order // top])
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    y = affine(down, hidden)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, known)
    y = torch.empty_like(y).index_copy(0, order, y).view(tokens, top, y.shape[-1])
    return (y * shares[..., None]).sum(1).to(x.dtype)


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
