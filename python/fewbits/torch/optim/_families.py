"""One class for each rule, with bitsandbytes' arguments in its order and its defaults.

Each also takes, by keyword, `is_paged`, `capturable` and the other options of fb.optim.step.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fewbits.torch.optim._base import Optimizer


def _arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's own, from its locals()."""
    named = {key: value for key, value in scope.items() if key != "self"}
    return {**named.pop("options"), **named}


class Adam(Optimizer):
    """Adam. Its weight decay is AdamW's, unless `decoupled_weight_decay=False`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "adam", **_arguments(locals()))


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "adamw", **_arguments(locals()))


class AdEMAMix(Optimizer):
    """AdamW plus `alpha` times a slow average. `t_alpha` and `t_beta3` are warm-ups, in steps."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "ademamix", **_arguments(locals()))


class Lion(Optimizer):
    """Steps by the sign of an average of gradients."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "lion", **_arguments(locals()))


class SGD(Optimizer):
    """Gradient descent. A group's `betas` are its momentum and dampening."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "sgd", **_arguments(locals()))


class RMSprop(Optimizer):
    """RMSprop. A group's `betas` are its alpha and momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "rmsprop", **_arguments(locals()))


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "adagrad", **_arguments(locals()))


class LAMB(Optimizer):
    """Adam, clipped to `max_unorm` times each tensor's norm. None gives the paper's trust ratio."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        max_unorm: float | None = 1.0,
        **options: Any,
    ) -> None:
        arguments = _arguments(locals())
        arguments.setdefault("decoupled_weight_decay", arguments.pop("adam_w_mode"))
        Optimizer.__init__(self, "lamb", **arguments)


class LARS(Optimizer):
    """SGD, clipped to `max_unorm` times each tensor's norm. None gives the paper's trust ratio."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        max_unorm: float | None = 0.02,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "lars", **_arguments(locals()))


class PytorchLARS(Optimizer):
    """LARS with 32-bit state, under bitsandbytes' other name for it."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-2,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float | None = 0.02,
        **options: Any,
    ) -> None:
        Optimizer.__init__(self, "lars", **_arguments(locals()))
