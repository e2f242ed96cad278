"""The optimizer steps of bitsandbytes.functional, on state that the caller holds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fewbits import _checks
from fewbits._context import CallContext
from fewbits.optim import _rules
from fewbits.optim._engine import Team
from fewbits.optim._pager import Pager
from fewbits.optim._stored import LARGEST_COUNT
from fewbits.torch.optim import _layout, _saved
from fewbits.torch.optim._layout import Entry, Part

FAMILY_OF = {
    "adam": "lamb",
    "lamb": "lamb",
    "momentum": "lars",
    "lars": "lars",
    "ademamix": "ademamix",
    "lion": "lion",
    "rmsprop": "rmsprop",
    "adagrad": "adagrad",
}

# What is known of each table, as looking at one on a GPU waits for it.
_verdicts: Any = WeakIdKeyDictionary()


def rule_options(
    name: str, betas: Sequence[float], eps: float, alpha: float | None, max_unorm: float
) -> tuple[str, dict[str, Any]]:
    """The family and options that one of bitsandbytes' rule names stands for."""
    family = FAMILY_OF[name]
    options: dict[str, dict[str, Any]] = {
        "lamb": {"betas": betas[:2], "eps": eps, "max_unorm": max_unorm},
        "lars": {"momentum": betas[0], "max_unorm": max_unorm},
        "ademamix": {"betas": betas, "eps": eps, "alpha": alpha},
        "lion": {"betas": betas[:2]},
        "rmsprop": {"alpha": betas[0], "eps": eps},
        "adagrad": {"eps": eps},
    }
    # A rule with no clipping then refuses it.
    return family, options[family] | ({"max_unorm": max_unorm} if max_unorm else {})


def _is_native(entry: Entry, part: Part) -> bool:
    if entry[part.values].dtype != torch.uint8:
        return True
    table = entry[part.table]
    question = (part.signed, None if table.is_inference() else table._version)
    asked, verdict = _verdicts.get(table, (None, False))
    if asked != question:
        verdict = _saved.is_dynamic_map(table, part.signed)
        _verdicts[table] = question, verdict
    return bool(verdict)


def _report_norm(unorm_vec: torch.Tensor, sums: torch.Tensor) -> None:
    unorm_vec.copy_(sums[0, 1].sqrt())


@torch.no_grad()
def _update(label: str, dtype: torch.dtype, given: dict[str, Any]) -> None:
    name = _checks.choice(f"{label}: optimizer_name", given["optimizer_name"], FAMILY_OF)
    betas, param = [given[f"beta{number}"] for number in (1, 2, 3)], given["p"]
    family, options = rule_options(
        name, betas, given["eps"], given["alpha"], given.get("max_unorm", 0)
    )
    options |= {key: given[key] for key in ("lr", "weight_decay", "skip_zeros")}
    options["gradient_scale"] = given["gnorm_scale"]
    settings = _rules.settings(label, family, options, scheduled=True)
    step = _checks.integer(f"{label}: step", given["step"], 1, LARGEST_COUNT)
    parts = _layout.parts_in_use(family, settings.slots)
    with CallContext(label, "p", param) as context:
        entry = {}
        for part in parts:
            _layout.require_fit(ValueError, label, given, part, param.shape)
            if given[part.values].dtype != dtype:
                raise TypeError(f"{label}: {part.values} must be {dtype}")
            for key in (part.values, part.scales)[: 1 + (dtype == torch.uint8)]:
                pager = Pager() if key == part.values and given[key].is_cpu else None
                entry[key] = _layout.place(given[key], param, pager, copy=False)
        # The kernels know only the dynamic maps. With any other, the step is taken in 32 bits.
        native = all(_is_native(given, part) for part in parts)
        if not native:
            entry = {
                part.values: _saved.decode(given, part).to(param.device).contiguous()
                for part in parts
            }
        unorm_vec = given.get("unorm_vec")
        report = None if unorm_vec is None else functools.partial(_report_norm, unorm_vec)
        team = Team([_layout.member_of(entry, parts, param.shape)])
        team.step(context, settings, [param], [given["g"]], steps=[step], share_norms=report)
    for part in () if native else parts:
        entry |= _saved.encode(entry[part.values], part, given[part.table])
    for key, tensor in entry.items():
        if tensor is not given[key]:
            if tensor.is_cpu and param.is_cuda:
                torch.cuda.current_stream(param.device).synchronize()
            given[key].copy_(tensor)


def optimizer_update_32bit(
    optimizer_name: str,
    g: torch.Tensor,
    p: torch.Tensor,
    state1: torch.Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float,
    state2: torch.Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: torch.Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:
    """One step, in place, with float32 states."""
    _update("optimizer_update_32bit", torch.float32, locals())


def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: torch.Tensor,
    p: torch.Tensor,
    state1: torch.Tensor,
    state2: torch.Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: torch.Tensor,
    qmap2: torch.Tensor | None,
    absmax1: torch.Tensor,
    absmax2: torch.Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
) -> None:
    """One step, in place, with 8-bit states in blocks of 256."""
    _update("optimizer_update_8bit_blockwise", torch.uint8, locals())
