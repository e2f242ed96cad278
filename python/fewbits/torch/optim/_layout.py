"""A parameter's entry in `optimizer.state`, which has bitsandbytes' keys.

The nth state is `state<n>`, and in 8 bits also `absmax<n>` and `qmap<n>`. AdEMAMix stacks its two
averages in the first.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._dtypes import Shape
from fewbits._formats.levels import dynamic_map
from fewbits.optim._engine import Member, Moment, block_count
from fewbits.optim._pager import Pager
from fewbits.optim._rules import FAMILIES

Entry: TypeAlias = dict[str, Any]

_SLOTS_BY_NUMBER: dict[str, list[tuple[int, ...]]] = {
    "ademamix": [(0, 2), (1,)],
    "rmsprop": [(1,), (0,), (2,)],
    "adagrad": [(1,)],
}

_NUMBERED = re.compile(r"(state|absmax|qmap)\d+")
NORM = "unorm_vec"  # bitsandbytes' scratch, which it expects to find when it clips


def kind_of(key: object) -> str | None:
    """ "state", "absmax" or "qmap"; None for `step`, and for keys that others have added."""
    match = _NUMBERED.fullmatch(key) if isinstance(key, str) else None
    return match[1] if match else None


class Part(NamedTuple):
    """One numbered state."""

    number: int
    slots: tuple[int, ...]
    signed: bool
    optional: bool

    @property
    def values(self) -> str:
        return f"state{self.number}"

    @property
    def scales(self) -> str:
        return f"absmax{self.number}"

    @property
    def table(self) -> str:
        return f"qmap{self.number}"

    def shape(self, of_one: Sequence[int]) -> Shape:
        return (*of_one,) if len(self.slots) == 1 else (len(self.slots), *of_one)

    def split(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return [tensor] if len(self.slots) == 1 else tensor.unbind()

    def join(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[0] if len(self.slots) == 1 else torch.stack(list(tensors))


@functools.cache
def parts_of(family: str) -> Sequence[Part]:
    known = FAMILIES[family].slots
    numbered = _SLOTS_BY_NUMBER.get(family) or [(slot,) for slot in known]
    return [
        Part(number, slots, known[slots[0]].signed, known[slots[0]].option is not None)
        for number, slots in enumerate(numbered, 1)
    ]


def parts_in_use(family: str, slots: Sequence[int]) -> list[Part]:
    return [part for part in parts_of(family) if part.slots[0] in slots]


def parts_held(family: str, entry: Entry) -> Iterator[Part]:
    return (part for part in parts_of(family) if part.values in entry)


@functools.cache
def table_on(signed: bool, device: torch.device) -> torch.Tensor:
    """For saved state and for comparisons: the kernels have their own. Entries get copies."""
    with torch.inference_mode(False):
        return torch.tensor(dynamic_map(signed), device=device)


def table_of(entry: Entry, part: Part) -> torch.Tensor:
    """A new tensor. Programs reset a state by zeroing all its tensors, the table among them."""
    table = entry[part.table]
    return torch.where(table.any(), table, table_on(part.signed, table.device))


def place(
    tensor: torch.Tensor, param: torch.Tensor, pager: Pager | None, *, copy: bool
) -> torch.Tensor:
    """Where a kernel that updates `param` can reach it."""
    if pager and not param.is_cpu:
        if not copy and tensor.is_cpu and tensor.is_contiguous() and tensor.is_pinned():
            return tensor
        # PyTorch's own pinned memory is rounded up to powers of two.
        pinned = pager.empty(tuple(tensor.shape), ADAPTER.dtype(tensor), ADAPTER.device(param))
        if pinned is not None:
            result: torch.Tensor = ADAPTER.from_numpy(pinned, "cpu")
            return result.copy_(tensor)
    return tensor.to(param.device, memory_format=torch.contiguous_format, copy=copy).contiguous()


def zeros(
    shape: Sequence[int], dtype: torch.dtype, param: torch.Tensor, pager: Pager | None
) -> torch.Tensor:
    zero = torch.zeros((), dtype=dtype, device="cpu" if pager else param.device)
    return place(zero.expand(shape), param, pager, copy=True)


def add_part(
    entry: Entry, part: Part, param: torch.Tensor, is_8bit: bool, pager: Pager | None
) -> None:
    dtype = torch.uint8 if is_8bit else torch.float32
    entry[part.values] = zeros(part.shape(param.shape), dtype, param, pager)
    if is_8bit:
        blocks = part.shape([block_count(tuple(param.shape))])
        entry[part.scales] = param.new_zeros(blocks, dtype=torch.float32)
        entry[part.table] = table_on(part.signed, param.device).clone()


def require_fit(
    error: type[Exception], label: str, entry: Entry, part: Part, shape: Sequence[int]
) -> None:
    """Native code trusts these sizes."""

    def require(key: str, dtypes: Sequence[torch.dtype], wanted: Shape) -> None:
        tensor = entry.get(key)
        if not isinstance(tensor, torch.Tensor):
            raise error(f"{label}: {key} is missing")
        if tensor.dtype not in dtypes:
            raise error(f"{label}: {key} is {tensor.dtype} but must be {dtypes[0]}")
        if tensor.shape != wanted:
            raise error(f"{label}: {key} has shape {tuple(tensor.shape)} but must have {wanted}")

    require(part.values, (torch.float32, torch.uint8), part.shape(shape))
    if entry[part.values].dtype == torch.uint8:
        require(part.scales, (torch.float32,), part.shape([block_count(tuple(shape))]))
        require(part.table, (torch.float32,), (256,))


def member_of(entry: Entry, parts: Sequence[Part], shape: Sequence[int]) -> Member:
    """The tensors of `entry` have been checked, and are where they belong."""
    moments = {}
    for part in parts:
        values = part.split(entry[part.values])
        is_8bit = entry[part.values].dtype == torch.uint8
        scales = part.split(entry[part.scales]) if is_8bit else None
        for at, slot in enumerate(part.slots):
            moments[slot] = Moment(values[at], scales[at] if scales else None)
    step = entry.get("step")
    return Member(tuple(shape), moments, step if isinstance(step, torch.Tensor) else None)
