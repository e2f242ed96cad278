"""Converts a parameter's state from and to the forms that bitsandbytes and torch.optim save."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

import fewbits
from fewbits._calls.optimizers import BLOCKSIZE
from fewbits._errors import FormatError
from fewbits.optim._rules import FAMILIES, Rule
from fewbits.optim._stored import LARGEST_COUNT
from fewbits.torch.optim import _layout, _sharding
from fewbits.torch.optim._layout import Entry, Part

# bitsandbytes keeps its tensors one level down, where FSDP does not try to reshape them.
NESTED_KEY = "__bnb_optimizer_quant_state__"

# torch.optim's name for each numbered state.
_TORCH_KEYS = {
    Rule.ADAM: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    Rule.LION: ("exp_avg",),
    Rule.SGD: ("momentum_buffer",),
    Rule.RMSPROP: ("square_avg", "momentum_buffer", "grad_avg"),
    Rule.ADAGRAD: ("sum",),
}
# The state of any rule of torch.optim, which only a subclass would add as a key of its own.
_ANY_TORCH_KEY = {
    *(key for keys in _TORCH_KEYS.values() for key in keys),
    *("exp_inf", "mu_product", "acc_delta", "ax", "step_size", "func_evals"),
    *("row_var", "col_var", "variance"),
}


def torch_keys(family: str) -> dict[str, Part]:
    keys = _TORCH_KEYS.get(FAMILIES[family].rule, ())
    return dict(zip(keys, _layout.parts_of(family), strict=False))


def is_dynamic_map(table: torch.Tensor, signed: bool) -> bool:
    """bitsandbytes' maps differ in their last bits from one machine to another."""
    return torch.allclose(table, _layout.table_on(signed, table.device), rtol=1e-5, atol=0)


def decode(entry: Entry, part: Part) -> torch.Tensor:
    """A new float32 tensor."""
    codes: torch.Tensor = entry[part.values]
    if codes.dtype != torch.uint8:
        return codes.clone()
    table, decoded = _layout.table_of(entry, part).to(codes.device), []
    for one, scales in zip(part.split(codes), part.split(entry[part.scales]), strict=True):
        spread = scales.to(codes.device).repeat_interleave(BLOCKSIZE)[: one.numel()]
        decoded.append((table[one.flatten().int()] * spread).view(one.shape))
    return part.join(decoded)


def encode(values: torch.Tensor, part: Part, table: torch.Tensor) -> Entry:
    """To the nearest level of any table."""
    codes, scales, levels = [], [], table.cpu()
    for one in part.split(values):
        q = fewbits.quantize(one.flatten(), "dynamic8", blocksize=BLOCKSIZE, table=levels)
        nearest = q.codes.view(one.shape)
        if not part.signed and levels.max() > 0:
            # A step divides by the root of this state, so it must not round down to zero.
            smallest = int(levels.where(levels > 0, torch.inf).argmin())
            lost = (one > 0) & (table.to(one.device)[nearest.int()] <= 0)
            nearest = nearest.masked_fill(lost, smallest)
        codes.append(nearest)
        scales.append(q.to_dict("state")["state.absmax"])
    return {part.values: part.join(codes), part.scales: part.join(scales), part.table: table}


def nested(family: str, entry: Entry) -> Entry:
    """In bitsandbytes' form."""
    inner = {
        key: value
        for key, value in entry.items()
        if _layout.kind_of(key) or key in (_layout.NORM, _sharding.SHARD_SHAPE)
    }
    outer = {key: value for key, value in entry.items() if key not in inner}
    for part in _layout.parts_held(family, entry):
        if part.table in entry:
            inner[part.table] = _layout.table_of(entry, part)
    return {**outer, NESTED_KEY: inner}


def flatten(label: str, saved: object) -> Entry:
    if not isinstance(saved, Mapping) or not isinstance(saved.get(NESTED_KEY, {}), Mapping):
        raise FormatError(f"{label} is not a dict")
    both = {**saved, **saved.get(NESTED_KEY, {})}
    return {key: value for key, value in both.items() if key != NESTED_KEY}


def separate(family: str, entry: Entry, *, is_stock: bool) -> tuple[Entry, Entry]:
    """The rule's own keys, and those that a subclass or a user has added."""
    is_numbered = any(map(_layout.kind_of, entry))
    of_torch = _ANY_TORCH_KEY if is_stock else torch_keys(family)
    own, added = {}, {}
    for key, value in entry.items():
        is_torchs = not is_numbered and key in of_torch
        if not (is_torchs or _layout.kind_of(key) or key in ("step", _sharding.SHARD_SHAPE)):
            added[key] = value
        elif value is not None:
            own[key] = value
    return own, added


def copied(value: Any, device: torch.device | None = None) -> Any:
    """Shares nothing with `value`. Its tensors keep their dtypes."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().to(device or leaf.device, copy=True)
        return copy.deepcopy(leaf)

    return tree_map(copy_leaf, value)


def _read_step(label: str, step: Any) -> int:
    count = step.item() if isinstance(step, torch.Tensor) and step.numel() == 1 else step
    if not isinstance(count, numbers.Real) or not 0 <= float(count) <= LARGEST_COUNT or count % 1:
        raise FormatError(f"{label}: step is {step!r} but must be a count")
    return int(count)  # type: ignore[call-overload,no-any-return]


def _rename_torch_keys(label: str, family: str, saved: Entry) -> Entry:
    parts = torch_keys(family)
    renamed = {}
    for key, value in saved.items():
        if key == "step":
            continue
        if key not in parts or not isinstance(value, torch.Tensor):
            raise FormatError(f"{label}: {key} is not a state of {family}")
        renamed[parts[key].values] = value.float()
    return renamed


def read(
    label: str, family: str, saved: Entry, param: torch.Tensor, is_8bit: bool, *, any_shape: bool
) -> Entry:
    """The result may share memory with `saved`.

    bitsandbytes' states keep their width. torch.optim's take the one that `is_8bit` asks for. With
    `any_shape`, the moments need only agree with each other: GaLore's are of a lower rank.
    """
    if not saved:
        return {}
    from_torch = not any(map(_layout.kind_of, saved))
    step = _read_step(label, saved.get("step", 1 if from_torch else None))
    if from_torch:
        saved = _rename_torch_keys(label, family, saved)
    if from_torch and (not step or (any_shape and not saved)):
        return {"step": step}  # Adagrad's sum starts afresh at step 1
    parts = [part for part in _layout.parts_of(family) if part.values in saved or not part.optional]
    for key in saved.keys() - {part.values for part in parts}:
        if _layout.kind_of(key) == "state":
            raise FormatError(f"{label}: {key} is not a state of {family}")
    shape, last = param.shape, saved.get(parts[-1].values) if parts else None
    if any_shape and isinstance(last, torch.Tensor):
        shape = last.shape
    for part in parts:
        _layout.require_fit(FormatError, label, saved, part, shape)
    if len({saved[part.values].dtype for part in parts}) > 1:
        raise FormatError(f"{label} mixes 8-bit and 32-bit states")
    if from_torch and family == "rmsprop" and "state3" in saved:
        saved["state1"] = (saved["state1"] - saved["state3"].square()).clamp_(min=0)

    entry: Entry = {"step": step}
    for part in parts:
        entry |= _read_part(label, saved, part, param.device, from_torch and is_8bit)
    return entry


def _read_part(label: str, saved: Entry, part: Part, device: torch.device, narrow: bool) -> Entry:
    values, table = saved[part.values].detach(), _layout.table_on(part.signed, device).clone()
    if values.dtype == torch.uint8:
        scales = saved[part.scales].detach()
        if not (scales.isfinite() & (scales >= 0)).all():
            raise FormatError(
                f"{label}: {part.scales} holds a scale that is negative or not finite"
            )
        if is_dynamic_map(_layout.table_of(saved, part), part.signed):
            return {part.values: values, part.scales: scales, part.table: table}
        values, narrow = decode(saved, part), True
    if not values.isfinite().all():
        raise FormatError(f"{label}: {part.values} holds NaN or infinity")
    return encode(values, part, table) if narrow else {part.values: values}


def to_torch_keys(family: str, entry: Entry) -> Entry:
    """In float32, as the optimizer of torch.optim with the same rule keeps it."""
    keys = torch_keys(family)
    saved = {key: decode(entry, part) for key, part in keys.items() if part.values in entry}
    if "grad_avg" in saved:
        saved["square_avg"] += saved["grad_avg"].square()
    return saved
