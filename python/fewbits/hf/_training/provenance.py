"""Whether a forward, with every function that it calls by name, is still its library's own.

A fused layer calls none of those, so it would not notice that one has been replaced.
"""

from __future__ import annotations

import contextlib
import functools
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from fewbits.hf._inspection import STOCK_PACKAGES, package_of

_MODELING = ("transformers.models.", "transformers.activations")  # whose names are followed


class Provenance:
    """`stranger` names a function that comes from elsewhere, if there is one."""

    def __init__(self, forward: Any) -> None:
        self.stranger: str | None = None
        self._bindings: list[tuple[dict[str, Any], str, object]] = []
        self._seen: set[object] = set()
        self._visit(forward, "forward")

    def is_current(self) -> bool:
        return all(names.get(name) is value for names, name, value in self._bindings)

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, nn.Module):  # a function that a kernel from the Hub may replace
            value = vars(value).get("forward", type(value).forward)
        value = getattr(value, "__func__", value)
        if not callable(value) or isinstance(value, type) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) is not FunctionType:
            if type(value).__module__.partition(".")[0] not in ("builtins", *STOCK_PACKAGES):
                self.stranger = name
        elif package_of(value) not in STOCK_PACKAGES:
            self.stranger = name
        else:
            for cell in value.__closure__ or ():  # where a decorator keeps what it wraps
                with contextlib.suppress(ValueError):  # it is empty
                    if type(cell.cell_contents) is FunctionType:
                        self._visit(cell.cell_contents, name)
            if value.__globals__["__name__"].startswith(_MODELING):
                self._follow(value.__globals__, value.__code__.co_names)

    def _follow(self, names: dict[str, Any], used: tuple[str, ...]) -> None:
        """Into modules too, as for nn.functional.silu."""
        if (id(names), used) in self._seen:
            return
        self._seen.add((id(names), used))
        for name in filter(names.__contains__, used):
            self._bindings.append((names, name, value := names[name]))
            if isinstance(value, ModuleType):
                self._follow(vars(value), used)
            else:
                self._visit(value, name)


@functools.lru_cache(256)
def _latest(forward: Any) -> list[Provenance]:
    return [Provenance(forward)]


def provenance_of(forward: Any) -> Provenance:
    """The same object, for as long as nothing has been replaced."""
    if not (latest := _latest(forward))[0].is_current():
        latest[0] = Provenance(forward)
    return latest[0]
