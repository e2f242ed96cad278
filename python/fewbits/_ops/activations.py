"""The option `activations`: its values, and whether a backend has kernels for one."""

from __future__ import annotations

from fewbits import _checks
from fewbits._calls.products import ACTIVATIONS, Plan, Request, UnsupportedError
from fewbits._calls.weights import Weight
from fewbits._dtypes import FLOAT16
from fewbits._formats import layout as layouts
from fewbits._loader import Backend

_SIDE = 256  # of a product that any kernel for many rows takes


def checked(operation: str, activations: object) -> str | None:
    if activations is None:
        return None
    return _checks.choice(f"{operation}: activations", activations, ACTIVATIONS)


def require(operation: str, backend: Backend, activations: str | None) -> None:
    """Asks the kernel table, by planning a product."""
    layout = layouts.choose("nf4", (_SIDE, _SIDE), FLOAT16, None, False, True)
    request = Request(False, _SIDE, 0, FLOAT16, FLOAT16, False, 0.0, False, None, activations)
    try:
        Plan(Weight.stand_in(backend, layout), request)
    except UnsupportedError as error:
        raise UnsupportedError(f"{operation}: {error}") from None
