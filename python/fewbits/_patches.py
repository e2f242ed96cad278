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


def when_imported(name: str, extend: Extension) -> None:
    """Calls `extend` with a module: now, or else as soon as the program has imported it."""
    if sys.modules.get(name) is not None:
        extend(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, extend))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, extend: Extension) -> None:
        self.name, self.extend = name, extend

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self.name:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec is not None and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(fullname, spec.origin, self.extend)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, extend: Extension) -> None:
        super().__init__(name, path)
        self._extend = extend

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._extend(module)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a method or function call `wrapper(the original, *its arguments)`.

    A function is replaced in every module that has imported it by name, the program's too.
    """
    original = getattr(owner, name)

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
