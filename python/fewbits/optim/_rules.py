"""Each optimizer's options, and what they mean to the native rules."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fewbits import _arrays, _checks


class Rule(enum.IntEnum):
    """fb_rule."""

    ADAM = 0
    ADEMAMIX = 1
    LION = 2
    SGD = 3
    RMSPROP = 4
    ADAGRAD = 5


class Trust(enum.IntEnum):
    """fb_trust."""

    NONE = 0
    RATIO = 1
    CLIP = 2


class Slot(NamedTuple):
    """One of a parameter's states."""

    name: str  # in stored state, so it never changes
    signed: bool = True
    option: str | None = None  # which must be set for the state to exist


class Family(NamedTuple):
    rule: Rule
    slots: Mapping[int, Slot]  # by their place in fb_parameter
    defaults: Mapping[str, Any]


_COMMON = {
    "weight_decay": 0.0,
    "maximize": False,
    "gradient_scale": 1.0,
    "skip_zeros": False,
    "stochastic_rounding": False,
    "seed": 0,
}


def _family(rule: Rule, slots: Mapping[int, Slot], **defaults: Any) -> Family:
    return Family(rule, slots, {**defaults, **_COMMON, **defaults})


_AVERAGE, _SQUARE = Slot("average"), Slot("square", signed=False)
_MOMENTUM = Slot("momentum", option="momentum")
_ADAM_SLOTS = {0: _AVERAGE, 1: _SQUARE, 2: Slot("max_square", signed=False, option="amsgrad")}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "amsgrad": False}
_SGD = {"lr": 1e-3, "dampening": 0.0, "nesterov": False}

FAMILIES = {
    "adam": _family(Rule.ADAM, _ADAM_SLOTS, **_ADAM, eps=1e-8, decoupled_weight_decay=False),
    "adamw": _family(
        Rule.ADAM, _ADAM_SLOTS, **_ADAM, eps=1e-8, decoupled_weight_decay=True, weight_decay=1e-2
    ),
    "ademamix": _family(
        Rule.ADEMAMIX,
        {0: _AVERAGE, 1: _SQUARE, 2: Slot("slow_average")},
        lr=1e-3,
        betas=(0.9, 0.999, 0.9999),
        alpha=5.0,
        t_alpha=None,
        t_beta3=None,
        eps=1e-8,
    ),
    "lion": _family(Rule.LION, {0: _AVERAGE}, lr=1e-4, betas=(0.9, 0.99)),
    "sgd": _family(Rule.SGD, {0: _MOMENTUM}, **_SGD, momentum=0.0),
    "rmsprop": _family(
        Rule.RMSPROP,
        {0: _MOMENTUM, 1: _SQUARE, 2: Slot("average", option="centered")},
        lr=1e-2,
        alpha=0.99,
        eps=1e-8,
        momentum=0.0,
        centered=False,
    ),
    "adagrad": _family(
        Rule.ADAGRAD, {1: _SQUARE}, lr=1e-2, lr_decay=0.0, initial_accumulator_value=0.0, eps=1e-10
    ),
    "lamb": _family(
        Rule.ADAM,
        _ADAM_SLOTS,
        **_ADAM,
        eps=1e-6,
        decoupled_weight_decay=True,
        bias_correction=True,
        max_unorm=None,
    ),
    "lars": _family(
        Rule.SGD, {0: _MOMENTUM}, **_SGD, momentum=0.9, trust_coefficient=1e-3, max_unorm=None
    ),
}

_LARGEST = 3e38  # coefficients are float32


def _size(label: str, value: object) -> float:
    return _checks.real(label, _as_number(value), 0, _LARGEST)


def _optional_size(label: str, value: object) -> float | None:
    return None if value is None else _size(label, value)


def _as_number(value: Any) -> Any:
    """Schedulers may leave an array of one element where a number was."""
    if isinstance(value, (int, float, list, tuple)) or _arrays.adapter_of(value) is None:
        return value
    host = _arrays.to_numpy(value)
    return host.item() if host.size == 1 else value


def _signed(label: str, value: object) -> float:
    return _checks.real(label, _as_number(value), -_LARGEST, _LARGEST)


def _betas(label: str, value: Any, count: int, scheduled: bool) -> tuple[float, ...]:
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != count:
        raise ValueError(f"{label} must be {count} numbers, not {value!r}")
    if scheduled:
        betas = (_signed(label, value[0]), *_betas(label, value[1:], count - 1, False))
    else:
        betas = tuple(_checks.real(label, _as_number(beta), 0, 1) for beta in value)
    if 1 in betas:
        raise ValueError(f"{label} is {value!r} but each must be below 1")
    return betas


def _is_on_gpu(label: str, value: Any) -> bool:
    adapter = None if isinstance(value, float) else _arrays.adapter_of(value)
    return adapter is not None and adapter.device(adapter.unwrap(label, value)) != "cpu"


_SCHEDULED = ("lr", "momentum", "weight_decay")
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "gradient_scale": _signed,
    "seed": lambda label, value: _checks.integer(label, value, 0, 2**64 - 1),
    "dampening": lambda label, value: _checks.real(label, value, 0, 1),
    "t_alpha": _optional_size,
    "t_beta3": _optional_size,
    "max_unorm": _optional_size,
}


class Settings(NamedTuple):
    """One step's options, checked."""

    slots: Sequence[int]  # those in use
    fields: Mapping[str, float]  # of fb_optimizer
    device_lr: Any  # an array on a GPU, or None

    @property
    def measures(self) -> bool:
        return bool(self.fields["trust"])


def _checked(
    operation: str, name: str, given: Mapping[str, Any], scheduled: bool
) -> dict[str, Any]:
    defaults = FAMILIES[name].defaults
    options = dict(defaults)
    for key, value in given.items():
        label = f"{operation}: {key}"
        if key not in defaults:
            raise TypeError(f"{label} is not an option of {name}, which has {', '.join(defaults)}")
        if key == "betas":
            options[key] = _betas(label, value, len(defaults[key]), scheduled)
        elif key == "lr" and _is_on_gpu(label, value):
            options[key] = value  # read there, when the step runs
        elif key in _SCHEDULED and scheduled:
            options[key] = _signed(label, value)
        elif isinstance(defaults[key], bool):
            options[key] = _checks.flag(label, value)
        else:
            options[key] = _CHECKS.get(key, _size)(label, value)
    if name == "rmsprop":
        options["momentum"] = max(options["momentum"], 0)
    if scheduled and options.get("momentum") == 0 and "nesterov" in options:
        options["nesterov"] = False
    if options.get("nesterov") and (not options["momentum"] or options["dampening"]):
        raise ValueError(f"{operation}: nesterov needs a momentum above 0 and no dampening")
    if name == "rmsprop" and options["alpha"] > 1:
        raise ValueError(f"{operation}: alpha is {options['alpha']} but must be from 0 to 1")
    if "trust_coefficient" in given and options["max_unorm"] is not None:
        raise ValueError(f"{operation}: max_unorm replaces the trust ratio; drop trust_coefficient")
    return options


def _trust(options: Mapping[str, Any]) -> tuple[Trust, float]:
    limit = options.get("max_unorm", 0)
    if limit is None:
        return Trust.RATIO, options.get("trust_coefficient", 1)
    return Trust.CLIP if limit else Trust.NONE, limit


def settings(
    operation: str, name: str, given: Mapping[str, Any], *, scheduled: bool = False
) -> Settings:
    """Options that are not given take the optimizer's defaults.

    What is `scheduled` may leave its range, as in torch.optim: a ramp to zero can end at -1e-20.
    """
    family = FAMILIES[name]
    options = _checked(operation, name, given, scheduled)
    get = options.get
    slots = [at for at, slot in family.slots.items() if not slot.option or options[slot.option]]
    beta1, beta2, *beta3 = get("betas") or (get("momentum", 0), get("alpha", 0))
    trust, trust_coefficient = _trust(options)
    on_device = not isinstance(options["lr"], float)
    fields = {
        "rule": family.rule,
        "trust": trust,
        "slots": sum(1 << at for at in slots),
        "decoupled_decay": get("decoupled_weight_decay", "betas" in options),
        "bias_correction": get("bias_correction", True),
        "nesterov": get("nesterov", False),
        "skip_zeros": options["skip_zeros"],
        "stochastic_rounding": options["stochastic_rounding"],
        "seed": options["seed"],
        "lr": 0 if on_device else options["lr"],
        "gradient_scale": options["gradient_scale"] * (-1 if options["maximize"] else 1),
        "weight_decay": options["weight_decay"],
        "eps": get("eps", 0),
        "beta1": beta1,
        "beta2": beta2,
        "beta3": beta3[0] if beta3 else 0,
        "alpha": get("alpha", 0),
        "alpha_warmup": get("t_alpha") or 0,
        "beta3_warmup": get("t_beta3") or 0,
        "dampening": get("dampening", 0),
        "lr_decay": get("lr_decay", 0),
        "initial_accumulator": get("initial_accumulator_value", 0),
        "trust_coefficient": trust_coefficient,
    }
    return Settings(slots, fields, options["lr"] if on_device else None)
