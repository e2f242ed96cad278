"""bitsandbytes.optim: the optimizers of fewbits.torch.optim, under bitsandbytes' module names.

The Trainer of transformers looks for "bitsandbytes" in an optimizer's class before it keeps
embeddings' state in 32 bits.
"""

from __future__ import annotations

import re
import types
from collections.abc import Iterable
from typing import Any

import torch

from fewbits import _checks
from fewbits.compat.optim_functional import FAMILY_OF, rule_options
from fewbits.torch import optim as _optim
from fewbits.torch.optim._base import Group, Optimizer

_PACKAGE = "bitsandbytes.optim"
_TWO_STATES = ("adam", "adamw", "ademamix", "lamb")


class Optimizer8bit(Optimizer):
    """With the hooks that subclasses in other packages call from a `step` of their own.

    State is made, placed and fetched as a step needs it, so only `update_step` has work to do.
    """

    initialized = True

    def check_overrides(self) -> None: ...

    def to_gpu(self) -> None: ...

    def prefetch_state(self, p: torch.Tensor) -> None: ...

    def init_state(self, group: Group, p: torch.Tensor, gindex: int, pindex: int) -> None: ...

    def update_step(self, group: Group, p: torch.Tensor, gindex: int, pindex: int) -> None:
        """Steps one parameter."""
        self._step_groups([(group, [p])])

    def _init_by_name(self, optimizer_name: str, params: Iterable[Any], **given: Any) -> None:
        name = _checks.choice("optimizer_name", optimizer_name, FAMILY_OF)
        schedule = [given.pop(key, None) for key in ("alpha", "t_alpha", "t_beta3")]
        family, options = rule_options(
            name, given.pop("betas"), given.pop("eps"), schedule[0], given["max_unorm"]
        )
        if family == "ademamix":
            options |= {"t_alpha": schedule[1], "t_beta3": schedule[2]}
        Optimizer.__init__(self, family, params, **{**options, **given})


class Optimizer2State(Optimizer8bit):
    def __init__(
        self,
        optimizer_name: str,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, ...] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        alpha: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
    ) -> None:
        Optimizer8bit._init_by_name(**locals())


class Optimizer1State(Optimizer8bit):
    def __init__(
        self,
        optimizer_name: str,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, ...] = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
    ) -> None:
        Optimizer8bit._init_by_name(**locals())


SUBMODULES: dict[str, types.ModuleType] = {}
__all__ = list(_optim.__all__)


def _publish(submodule: str, value: type) -> None:
    if submodule not in SUBMODULES:
        SUBMODULES[submodule] = globals()[submodule] = types.ModuleType(f"{_PACKAGE}.{submodule}")
    setattr(SUBMODULES[submodule], value.__name__, value)
    globals()[value.__name__] = value


def _publish_all() -> None:
    for value in (_optim.GlobalOptimManager, Optimizer8bit, Optimizer1State, Optimizer2State):
        _publish("optimizer", value)
    for name in set(__all__) - {"GlobalOptimManager"}:
        ours = getattr(_optim, name)
        family = re.sub(r"^Paged|^Pytorch|\d+bit$", "", name).lower()
        base = Optimizer2State if family in _TWO_STATES else Optimizer1State
        body = {"__module__": f"{_PACKAGE}.{family}", "__doc__": ours.__doc__}
        _publish(family, type(name, (ours, base), body))


_publish_all()
