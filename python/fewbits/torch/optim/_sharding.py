"""DTensor parameters, as FSDP2 and tensor parallelism make them.

A rank keeps plain state for its own shard. Saved state is wrapped as DTensors again, or a
distributed checkpoint would take it for a replica and keep only one rank's.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from fewbits._calls.optimizers import BLOCKSIZE
from fewbits._errors import FormatError
from fewbits.optim._engine import block_count
from fewbits.torch.optim import _layout
from fewbits.torch.optim._layout import Entry

# Saved beside 8-bit state whose shards do not have the blocks that the whole tensor would.
SHARD_SHAPE = "shard_shape"


def is_distributed(tensor: object) -> bool:
    # Its module is costly to import.
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_distributed(tensor) else tensor


def local_gradient(param: Any) -> Any:
    grad = param.grad
    if grad.placements != param.placements:
        grad = grad.redistribute(param.device_mesh, param.placements)
    return grad.to_local()


def _split_axes(param: Any) -> list[int]:
    return [axis for axis, placement in enumerate(param.placements) if hasattr(placement, "dim")]


def groups_of(param: Any) -> tuple[Any, ...]:
    """The process groups across which the parameter is split."""
    return tuple(param.device_mesh.get_group(axis) for axis in _split_axes(param))


def add_up(groups: tuple[Any, ...], sums: torch.Tensor) -> None:
    for group in groups:
        torch.distributed.all_reduce(sums, group=group)


def _largest_shard(param: Any) -> list[int]:
    shape = list(param.shape)
    for axis in _split_axes(param):
        dim = param.placements[axis].dim
        shape[dim] = -(-shape[dim] // param.device_mesh.size(axis))
    return shape


def _own_blocks(param: Any) -> str | None:
    """The shards' shape, unless they are equal runs of whole blocks."""
    if not is_distributed(param):
        return None
    shard, whole = _largest_shard(param), list(param.shape)
    even = shard[1:] == whole[1:] and math.prod(shard) * _shard_count(param) == param.numel()
    if shard == whole or (even and math.prod(shard) % BLOCKSIZE == 0):
        return None
    return "x".join(map(str, shard))


def _shard_count(param: Any) -> int:
    return math.prod(int(param.device_mesh.size(axis)) for axis in _split_axes(param))


def _distribute(tensor: torch.Tensor, param: Any, placements: Any, shape: Any) -> Any:
    stride = torch.empty(shape, device="meta").stride()
    return type(param).from_local(
        tensor,
        param.device_mesh,
        placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=stride,
    )


def _shifted(placement: Any, dim: int) -> Any:
    if dim == placement.dim:
        return placement
    if hasattr(placement, "split_factor"):
        return type(placement)(dim, split_factor=placement.split_factor)
    return type(placement)(dim)


def wrap_values(values: torch.Tensor, param: Any) -> Any:
    """`values` has the shape of the local shard, perhaps after a stacking dimension."""
    stacked = values.dim() - param.dim()
    placements = [
        _shifted(each, each.dim + stacked) if hasattr(each, "dim") else each
        for each in param.placements
    ]
    return _distribute(values, param, placements, (*values.shape[:stacked], *param.shape))


def wrap(family: str, entry: Entry, param: Any) -> Entry:
    """Every shard's scales are padded to the length of the largest's, and laid end to end."""
    wrapped, shard = dict(entry), _largest_shard(param)
    blocks = block_count(tuple(shard))
    shards = _shard_count(param)
    for part in _layout.parts_held(family, entry):
        wrapped[part.values] = wrap_values(entry[part.values], param)
        if part.scales not in entry:
            continue
        scales = entry[part.scales]
        scales = torch.nn.functional.pad(scales, (0, blocks - scales.shape[-1]))
        placements = [
            _shifted(each, scales.dim() - 1) if hasattr(each, "dim") else each
            for each in param.placements
        ]
        wrapped[part.scales] = _distribute(scales, param, placements, part.shape([shards * blocks]))
        if own := _own_blocks(param):
            wrapped[SHARD_SHAPE] = own
    return wrapped


def unwrap(label: str, saved: Entry, param: Any) -> Entry:
    """This rank's part of saved state, whether or not `param` is distributed."""
    entry = {key: local(value) for key, value in saved.items() if key != SHARD_SHAPE}
    scales = [key for key in entry if _layout.kind_of(key) == "absmax"]
    written, own = saved.get(SHARD_SHAPE), _own_blocks(param)
    if scales and written != own:
        cut = f"shards of shape {written}" if written else "the whole tensor"
        raise FormatError(
            f"{label} is in 8-bit blocks that were cut for {cut}, and do not fit how it is split "
            "now: resume on as many ranks as saved it"
        )
    for key in scales if own else ():
        if isinstance(entry[key], torch.Tensor) and entry[key].dim():
            entry[key] = entry[key][..., : block_count(tuple(local(param).shape))]
    return entry
