"""bitsandbytes.optim: the optimizers of fewbits.torch.optim, under bitsandbytes' module names.

The Trainer of transformers looks for "bitsandbytes" in an optimizer's class before it keeps
embeddings' state in 32 bits.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fewbits import _checks
from fewbits.compat._paged import GlobalPageManager
from fewbits.compat.optim_functional import FAMILY_OF, rule_options
from fewbits.torch import optim as _optim
from fewbits.torch.optim import _groups, _layout, _saved, _sharding
from fewbits.torch.optim._base import Group, Optimizer, _Loaded

_PACKAGE = "bitsandbytes.optim"
_TWO_STATES = ("adam", "adamw", "ademamix", "lamb")
_RULE_NAMES = {"adamw": "adam", "sgd": "momentum"}
_OWN_RULE = ""  # the family of a subclass that brings its own init_state and update_step


class MockArgs:
    """An optimizer's `args`, made from a dict."""

    def __init__(self, initial_data: Mapping[str, Any]) -> None:
        vars(self).update(initial_data)


class Optimizer8bit(Optimizer):
    """With the hooks that subclasses in other packages call, or override.

    If one overrides `init_state` or `update_step`, a step calls them for each parameter in turn.
    """

    _FSDP_WRAPPED_QUANT_STATE_KEY = _saved.NESTED_KEY
    initialized = True

    def __init__(
        self, params: Iterable[Any], defaults: Group, optim_bits: int = 32, is_paged: bool = False
    ) -> None:
        self._set_up(_OWN_RULE, MockArgs({"optim_bits": optim_bits}), is_paged, False)
        torch.optim.Optimizer.__init__(self, params, defaults)

    @functools.cached_property
    def optimizer_name(self) -> str:
        return _RULE_NAMES.get(self._family, self._family)

    @functools.cached_property
    def mng(self) -> _optim.GlobalOptimManager:
        return _optim.GlobalOptimManager.get_instance()

    @functools.cached_property
    def page_mng(self) -> GlobalPageManager:
        return GlobalPageManager.get_instance()

    @functools.cached_property
    def non_castable_tensor_keys(self) -> set[str]:
        """No tensor is cast as it is loaded, whether it is listed here or not."""
        kinds = ("state", "absmax", "qmap", "max", "new_max")
        return {"gnorm_vec", _layout.NORM, *(f"{kind}{n}" for kind in kinds for n in (1, 2))}

    @functools.cached_property
    def name2qmap(self) -> dict[str, torch.Tensor]:
        return _maps() if self._shared_options()["optim_bits"] == 8 else {}

    def fill_qmap(self) -> None:
        self.name2qmap.update(_maps())

    # A step finds overrides, and places and fetches state, by itself.
    def check_overrides(self) -> None: ...

    def to_gpu(self) -> None: ...

    def prefetch_state(self, p: torch.Tensor) -> None: ...

    def get_config(self, gindex: int, pindex: int, group: Group) -> dict[str, Any]:
        """The options of one parameter."""
        override = self.mng._configs().get(id(self.param_groups[gindex]["params"][pindex]), {})
        options = {"alpha": 0.0, "t_alpha": None, "t_beta3": None, **self._with_betas(group)}
        keys = ("betas", "eps", "weight_decay", "lr", "alpha", "t_alpha", "t_beta3")
        return {key: options[key] for key in keys} | self._shared_options() | override

    def get_state_buffer(self, p: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Zeros, on the device even if paged: a subclass may hand them to PyTorch's operations."""
        return torch.zeros_like(p, dtype=dtype, memory_format=torch.contiguous_format)

    def init_state(self, group: Group, p: torch.Tensor, gindex: int, pindex: int) -> None:
        """Makes whatever the parameter's state lacks."""
        self._require_rule("init_state")
        config = self._configure(group, self.mng._configs().get(id(p), {}))
        self._complete(self.state[p], p, _sharding.local(p), config)
        if config.settings.measures:
            self.state[p].setdefault(_layout.NORM, torch.zeros(1, device=p.device))

    def update_step(self, group: Group, p: torch.Tensor, gindex: int, pindex: int) -> None:
        """Steps one parameter."""
        self._require_rule("update_step")
        self._step_groups([(group, [p])])

    def _require_rule(self, method: str) -> None:
        if self._family == _OWN_RULE:
            raise NotImplementedError(f"a direct subclass of Optimizer8bit must define {method}")

    @torch.no_grad()
    def _step_all(self) -> None:
        hooks = (getattr(hook, "__func__", hook) for hook in (self.init_state, self.update_step))
        if tuple(hooks) == (Optimizer8bit.init_state, Optimizer8bit.update_step):
            self._require_rule("update_step")
            return super()._step_all()
        for gindex, group in enumerate(self.param_groups):
            for pindex, p in enumerate(group["params"]):
                if p.grad is not None:
                    if not self.state[p]:
                        self.init_state(group, p, gindex, pindex)
                    self.prefetch_state(p)
                    self.update_step(group, p, gindex, pindex)

    def _with_betas(self, group: Group) -> Group:
        return group if self._family == _OWN_RULE else super()._with_betas(group)

    def _export(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved if self._family == _OWN_RULE else super()._export(saved)

    def _import(self, saved: dict[str, Any], move_to_device: bool) -> dict[str, Any]:
        if self._family != _OWN_RULE:
            return super()._import(saved, move_to_device)
        state = dict(saved["state"])
        for key, param, _ in self._indexed(saved["param_groups"]):
            if key in state:
                entry = _saved.flatten(f"the state of parameter {key}", state[key])
                state[key] = _Loaded(_saved.copied(entry, param.device if move_to_device else None))
        return {**saved, "state": state}

    def _init_by_name(self, optimizer_name: str, params: Iterable[Any], **given: Any) -> None:
        name = _checks.choice("optimizer_name", optimizer_name, FAMILY_OF)
        schedule = [given.pop(key, None) for key in ("alpha", "t_alpha", "t_beta3")]
        betas, eps = _groups.parsed_betas(given.pop("betas")), given.pop("eps")
        family, options = rule_options(name, betas, eps, schedule[0], given["max_unorm"])
        if family == "ademamix":
            options |= {"t_alpha": schedule[1], "t_beta3": schedule[2]}
        Optimizer.__init__(self, family, params, **{**options, **given})
        self.optimizer_name = name
        if "eps" not in options:  # unused, but a part of bitsandbytes' groups
            for group in (self.defaults, *self.param_groups):
                group["eps"] = eps


def _maps() -> dict[str, torch.Tensor]:
    signs = {"dynamic": True, "udynamic": False}
    return {name: _layout.table_on(s, torch.device("cpu")).clone() for name, s in signs.items()}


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
    setattr(SUBMODULES["optimizer"], MockArgs.__name__, MockArgs)
    for name in set(__all__) - {"GlobalOptimManager"}:
        ours = getattr(_optim, name)
        family = re.sub(r"^Paged|^Pytorch|\d+bit$", "", name).lower()
        base = Optimizer2State if family in _TWO_STATES else Optimizer1State
        body = {"__module__": f"{_PACKAGE}.{family}", "__doc__": ours.__doc__}
        _publish(family, type(name, (ours, base), body))
        _publish(family, base)


_publish_all()
