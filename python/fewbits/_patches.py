"""Extending other packages where they have no hook for it, without importing them."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Extension = Callable[[ModuleType], None]

_waiting: dict[str, list[Extension]] = {}


def watch(name: str) -> None:
    """For a module whose own import may be what first calls `when_imported` for it."""
    _waiting.setdefault(name, [])
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


def when_imported(name: str, extend: Extension) -> None:
    """Calls `extend` with a module: now, or else as soon as the program has imported it."""
    module = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        extend(module)
    else:
        watch(name)
        _waiting[name].append(extend)


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _waiting:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec is not None and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(fullname, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for extend in _waiting.pop(self.name, ()):
            extend(module)


_WATCHER = _Watcher()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a method or function call `wrapper(the original, *its arguments)`.

    A function is replaced in every module that has imported it by name, the program's too.
    """
    original = getattr(owner, name, None)
    if original is None:  # that release of the package lacks the feature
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
