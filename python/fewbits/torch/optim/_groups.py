"""Parameter groups, which have bitsandbytes' keys, as the options of fb.optim."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fewbits import _checks
from fewbits.optim import _rules
from fewbits.optim._rules import FAMILIES, Rule, Settings
from fewbits.optim._stored import LARGEST_COUNT

# What bitsandbytes keeps in `betas` for the rules that have none. The name wins if both are there.
_BETAS = {
    Rule.SGD: ("momentum", "dampening"),
    Rule.RMSPROP: ("alpha", "momentum"),
    Rule.ADAGRAD: (),
}
# `is_sparse` describes a gradient, and asks for nothing.
_NOT_OF_THE_RULE = {"optim_bits", "min_8bit_size", "is_sparse"}

Groups = Iterable[Mapping[str, Any]]


class Width(NamedTuple):
    bits: int
    min_8bit_size: int

    def is_8bit(self, count: int) -> bool:
        return self.bits == 8 and count >= self.min_8bit_size


class Config(NamedTuple):
    settings: Settings
    width: Width


def parsed_betas(betas: Any) -> Any:
    """bitsandbytes takes them as text too, such as "(0.9, 0.999)" from a command line."""
    return tuple(map(float, betas.strip("() ").split(","))) if isinstance(betas, str) else betas


def with_names(family: str, group: Mapping[str, Any]) -> dict[str, Any]:
    names = _BETAS.get(FAMILIES[family].rule)
    if names is None or "betas" not in group:
        return dict(group)
    if not isinstance(group["betas"], (tuple, list)) or len(group["betas"]) != 2:
        raise ValueError(f"betas must be 2 numbers, not {group['betas']!r}")
    rest = {key: value for key, value in group.items() if key != "betas"}
    return {**dict(zip(names, group["betas"], strict=False)), **rest}


def with_betas(family: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """With every key that bitsandbytes reads."""
    rule, named = FAMILIES[family].rule, with_names(family, group)
    if rule in _BETAS:
        defaults = FAMILIES[family].defaults
        named["betas"] = tuple(named.pop(key, defaults[key]) for key in _BETAS[rule]) or (0.0, 0.0)
    if rule is Rule.ADAM:
        named = {"alpha": 0.0, "t_alpha": None, "t_beta3": None, **named}
    return {"eps": 0.0, **named}


def for_schedulers(family: str, defaults: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    """Schedulers cycle betas[0] if the defaults have `betas`, and `momentum` otherwise."""
    is_named = FAMILIES[family].rule is Rule.RMSPROP or any("momentum" in g for g in groups)
    return with_names(family, defaults) if is_named else dict(defaults)


def for_torch(family: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """With every key that torch.optim reads."""
    switches = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
    return {**FAMILIES[family].defaults, **switches, **with_names(family, group)}


def configure(
    label: str,
    family: str,
    args: Mapping[str, Any],
    group: Mapping[str, Any],
    override: Mapping[str, Any],
    *,
    scheduled: bool = True,
) -> Config:
    """A group may hold anything, as schedulers write there. An override holds only options."""
    known = FAMILIES[family].defaults
    merged = {**args, **with_names(family, group)}
    options = {key: value for key, value in merged.items() if key in known}
    for key, value in with_names(family, override).items():
        (merged if key in _NOT_OF_THE_RULE else options)[key] = value
    if "max_unorm" not in known and merged.get("max_unorm"):
        raise ValueError(f"{label}: max_unorm is an option of LAMB and LARS only")
    return Config(
        _rules.settings(label, family, options, scheduled=scheduled), width(label, merged)
    )


def width(label: str, options: Mapping[str, Any]) -> Width:
    if options["optim_bits"] not in (8, 32):
        raise ValueError(f"{label}: optim_bits is {options['optim_bits']!r} but must be 8 or 32")
    smallest = _checks.real(f"{label}: min_8bit_size", options["min_8bit_size"], 0)
    return Width(options["optim_bits"], int(min(smallest, LARGEST_COUNT)))
