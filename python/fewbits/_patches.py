"""Extending other packages where they have no hook for it, without importing them."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

Extension = Callable[[ModuleType], None]
Wrapper = Callable[..., Any]

_half_imported: dict[str, list[Extension]] = {}


def when_imported(name: str, extend: Extension) -> None:
    """Calls `extend` with a module: now, or else as soon as the program has imported it."""
    if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
        _half_imported.setdefault(name, []).append(extend)
    else:
        importlib.import_module("wrapt").register_post_import_hook(extend, name)


def watch(name: str) -> None:
    """For a module whose own import may be what first calls `when_imported` for it."""

    def finish(module: ModuleType) -> None:
        for extend in _half_imported.pop(name, ()):
            extend(module)

    when_imported(name, finish)


def patch(module: str, path: str, wrapper: Wrapper) -> None:
    """`wrap` for a function or a "Class.method" of a module, once that is imported."""
    when_imported(module, lambda imported: wrap(imported, path, wrapper))


def wrap(owner: Any, path: str, wrapper: Wrapper) -> None:
    """Makes a method or function call `wrapper(the original, *its arguments)`.

    A function is replaced in every module that has imported it by name, the program's too. If it
    has gone, a user's import must still succeed, so this warns. The tests make that an error.
    """
    label, (*steps, name) = f"{owner.__name__}.{path}", path.split(".")
    owner = functools.reduce(lambda found, step: getattr(found, step, None), steps, owner)
    original = getattr(owner, name, None)
    if original is None:
        warnings.warn(
            f"fewbits cannot extend {label}, which this release lacks: upgrade both packages",
            RuntimeWarning,
            stacklevel=1,
        )
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)
    if isinstance(owner, ModuleType):
        for module in list(sys.modules.values()):
            # Not by getattr, which makes a lazy module import things.
            is_module = issubclass(type(module), ModuleType)
            names = object.__getattribute__(module, "__dict__") if is_module else {}
            if names.get(name) is original:
                names[name] = wrapped
