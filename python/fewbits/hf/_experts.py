"""Runs fused experts straight from their codes, with one grouped product for each projection.

The weights are stored as `fewbits.torch.quantize_parameter` stores any parameter, so whatever else
reads them gets floats. They keep transformers' layout, whether (E, N, K) or (E, K, N). Only
codes from a published format are always (E, N, K).
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.torch import _functions, _parametrize

# (name of the weight, rows sorted by expert, the E + 1 offsets of the experts' rows) -> rows
Projection = Callable[[str, Tensor, Tensor], Tensor]


def is_standard(module: nn.Module) -> bool:
    """Whether transformers declares that the module computes what `mix` does."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def _weight_names(module: Any) -> tuple[str, str]:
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

    up, down = _weight_names(module)
    hidden = affine(up, x[order // top])
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    y = affine(down, hidden)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, known)
    y = torch.empty_like(y).index_copy(0, order, y).view(tokens, top, y.shape[-1])
    return (y * shares[..., None]).sum(1).to(x.dtype)


def install(module: Any) -> None:
    # A partial of a plain function, so that a deep copy's acts on the copy.
    module.forward = functools.partial(_forward, module)


def _forward(module: Any, *arguments: Any, **named: Any) -> Any:
    original = type(module).forward
    if _holds_codes(module):
        given = arguments
        if named:  # models name the tokens, their choices and their shares differently
            given = inspect.signature(original).bind(module, *arguments, **named).args[1:]
        if len(given) == len(arguments) + len(named) == 3:
            return _grouped(module, *given)
    return original(module, *arguments, **named)


def _holds_codes(module: Any) -> bool:
    """Not once it is decoded, nor if another parametrization changes the decoded weights."""
    return all(_parametrize.is_plain(module, name) for name in _weight_names(module))


def _grouped(module: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    def project(name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        rows = rows.to(_functions.autocast_dtype(rows) or rows.dtype)
        return _parametrize.multiply_grouped(module, name, rows, offsets, not module.is_transposed)

    return mix(module, x, choices, shares, project)


def watcher(module: Any, squares: dict[str, Tensor]) -> Callable[..., None]:
    """A hook for the module as floats, which adds up the squares of each weight's inputs."""

    def project(name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        squares[name] = rows.float().square().sum(0) + squares.get(name, 0)
        weights, bounds = getattr(module, name), offsets.tolist()
        y = rows.new_zeros(len(rows), weights.shape[1])
        for weight, begin, end in zip(weights, bounds, bounds[1:], strict=False):
            y[begin:end] = rows[begin:end] @ weight.t()
        return y

    def watch(x: Tensor, choices: Tensor, shares: Tensor, *_: object) -> None:
        mix(module, x, choices, shares, project)

    return watch
