"""`fewbits run --all-formats`: calls `fewbits.hf.install` once the program imports transformers.

No sooner, since a program may first set variables that PyTorch and the Hub read on import.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VARIABLE = "_FEWBITS_ALL_FORMATS"  # by which the program's own processes follow suit

_NAME = "transformers"


def _install() -> None:
    importlib.import_module("fewbits.hf._takeover").install()


class _Watcher(importlib.abc.MetaPathFinder):
    is_searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != _NAME or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(_NAME)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            _install()

        spec.loader.exec_module = execute_and_install
        found: ModuleSpec = spec
        return found


def install_if_asked() -> None:
    if not os.environ.get(VARIABLE) or any(isinstance(f, _Watcher) for f in sys.meta_path):
        return
    if _NAME in sys.modules:
        _install()
    else:
        sys.meta_path.insert(0, _Watcher())
