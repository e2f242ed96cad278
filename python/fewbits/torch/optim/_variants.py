"""The classes whose names fix the width of the state, or page it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from fewbits.torch.optim._families import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    Lion,
    RMSprop,
)

_Class = TypeVar("_Class", bound=type)


def _fixing(*dropped: str, **fixed: Any) -> Callable[[_Class], _Class]:
    """Gives a class its base's constructor with some arguments fixed.

    Those in `dropped` lose their position too, where bitsandbytes' signature has none for them.
    """

    def decorate(cls: _Class) -> _Class:
        inherited = cls.__mro__[1].__init__  # type: ignore[misc]
        full = inspect.signature(inherited)
        kept = [each for each in full.parameters.values() if each.name not in dropped]
        signature = full.replace(parameters=kept)

        def construct(*positional: Any, **named: Any) -> None:
            arguments = signature.bind(*positional, **named).arguments
            arguments.update(arguments.pop("options", {}))
            for key, value in fixed.items():
                if arguments.get(key, value) not in (value, full.parameters[key].default):
                    raise ValueError(f"{cls.__name__} has {key}={value}, not {arguments[key]!r}")
            inherited(**{**arguments, **fixed})

        construct.__signature__ = signature  # type: ignore[attr-defined]
        construct.__name__, construct.__qualname__ = "__init__", f"{cls.__name__}.__init__"
        cls.__init__ = construct  # type: ignore[misc]
        return cls

    return decorate


@_fixing(optim_bits=8)
class Adam8bit(Adam):
    """Adam with 8-bit state."""


@_fixing(optim_bits=32)
class Adam32bit(Adam):
    """Adam with 32-bit state."""


@_fixing(is_paged=True)
class PagedAdam(Adam):
    """Adam with its state in pinned host memory."""


@_fixing(optim_bits=8, is_paged=True)
class PagedAdam8bit(Adam):
    """Adam with 8-bit state in pinned host memory."""


@_fixing(optim_bits=32, is_paged=True)
class PagedAdam32bit(Adam):
    """Adam with 32-bit state in pinned host memory."""


@_fixing(optim_bits=8)
class AdamW8bit(AdamW):
    """AdamW with 8-bit state."""


@_fixing(optim_bits=32)
class AdamW32bit(AdamW):
    """AdamW with 32-bit state."""


@_fixing("is_paged", is_paged=True)
class PagedAdamW(AdamW):
    """AdamW with its state in pinned host memory."""


@_fixing("is_paged", optim_bits=8, is_paged=True)
class PagedAdamW8bit(AdamW):
    """AdamW with 8-bit state in pinned host memory."""


@_fixing("is_paged", optim_bits=32, is_paged=True)
class PagedAdamW32bit(AdamW):
    """AdamW with 32-bit state in pinned host memory."""


@_fixing("optim_bits", optim_bits=8)
class AdEMAMix8bit(AdEMAMix):
    """AdEMAMix with 8-bit state."""


@_fixing("optim_bits", optim_bits=32)
class AdEMAMix32bit(AdEMAMix):
    """AdEMAMix with 32-bit state."""


@_fixing("is_paged", is_paged=True)
class PagedAdEMAMix(AdEMAMix):
    """AdEMAMix with its state in pinned host memory."""


@_fixing("optim_bits", "is_paged", optim_bits=8, is_paged=True)
class PagedAdEMAMix8bit(AdEMAMix):
    """AdEMAMix with 8-bit state in pinned host memory."""


@_fixing("optim_bits", "is_paged", optim_bits=32, is_paged=True)
class PagedAdEMAMix32bit(AdEMAMix):
    """AdEMAMix with 32-bit state in pinned host memory."""


@_fixing("optim_bits", optim_bits=8)
class Lion8bit(Lion):
    """Lion with 8-bit state."""


@_fixing("optim_bits", optim_bits=32)
class Lion32bit(Lion):
    """Lion with 32-bit state."""


@_fixing("is_paged", is_paged=True)
class PagedLion(Lion):
    """Lion with its state in pinned host memory."""


@_fixing("optim_bits", "is_paged", optim_bits=8, is_paged=True)
class PagedLion8bit(Lion):
    """Lion with 8-bit state in pinned host memory."""


@_fixing("optim_bits", "is_paged", optim_bits=32, is_paged=True)
class PagedLion32bit(Lion):
    """Lion with 32-bit state in pinned host memory."""


@_fixing("optim_bits", optim_bits=8)
class SGD8bit(SGD):
    """SGD with 8-bit state."""


@_fixing("optim_bits", optim_bits=32)
class SGD32bit(SGD):
    """SGD with 32-bit state."""


@_fixing("optim_bits", optim_bits=8)
class RMSprop8bit(RMSprop):
    """RMSprop with 8-bit state."""


@_fixing("optim_bits", optim_bits=32)
class RMSprop32bit(RMSprop):
    """RMSprop with 32-bit state."""


@_fixing(optim_bits=8)
class Adagrad8bit(Adagrad):
    """Adagrad with 8-bit state."""


@_fixing(optim_bits=32)
class Adagrad32bit(Adagrad):
    """Adagrad with 32-bit state."""


@_fixing("optim_bits", optim_bits=8)
class LAMB8bit(LAMB):
    """LAMB with 8-bit state."""


@_fixing("optim_bits", optim_bits=32)
class LAMB32bit(LAMB):
    """LAMB with 32-bit state."""


@_fixing("optim_bits", optim_bits=8)
class LARS8bit(LARS):
    """LARS with 8-bit state."""


@_fixing("optim_bits", optim_bits=32)
class LARS32bit(LARS):
    """LARS with 32-bit state."""
