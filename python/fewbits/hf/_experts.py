"""Runs fused experts straight from their codes, with one grouped product for each projection.

The weights are stored as `fewbits.torch.quantize_parameter` stores any parameter, so whatever else
reads them gets floats. They keep transformers' layout, whether (E, N, K) or (E, K, N). Only
codes from a published format are always (E, N, K).
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor

from fewbits.torch import _functions, _mixing, _parametrize


def install(module: Any) -> None:
    # A partial of a plain function, so that a deep copy's acts on the copy.
    module.forward = functools.partial(_forward, module)


def _forward(module: Any, *arguments: Any, **named: Any) -> Any:
    original = type(module).forward
    if _holds_codes(module):
        given = arguments
        if named:  # models name the tokens, their choices and their shares differently
            given = inspect.signature(original).bind(module, *arguments, **named).args[1:]
        if len(given) == len(arguments) + len(named) == 3:
            return _grouped(module, *given)
    return original(module, *arguments, **named)


def _holds_codes(module: Any) -> bool:
    """Not once it is decoded, nor if another parametrization changes the decoded weights."""
    return all(_parametrize.is_plain(module, name) for name in _mixing.weight_names(module))


def _grouped(module: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    def project(name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        rows = rows.to(_functions.autocast_dtype(rows) or rows.dtype)
        return _parametrize.multiply_grouped(module, name, rows, offsets, not module.is_transposed)

    return _mixing.mix(module, x, choices, shares, project)
