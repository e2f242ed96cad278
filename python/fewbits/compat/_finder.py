"""An import hook that supplies the package `bitsandbytes`, and its metadata, from memory."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import pathlib
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "bitsandbytes"
VERSION = "0.50.2"  # the release whose names and formats these follow

_OPTIM = f"{NAME}.optim"
# Each module gets the __all__ of one of ours, and imports these submodules of its own.
_MODULES = {
    NAME: ("_top", ("autograd", "cextension", "functional", "nn", "optim", "utils")),
    f"{NAME}.autograd": (None, ("_functions",)),
    f"{NAME}.autograd._functions": ("_matmul", ()),
    f"{NAME}.cextension": ("_lib", ()),
    f"{NAME}.functional": ("_functional", ()),
    f"{NAME}.nn": ("_nn", ("modules", "parametrize")),
    f"{NAME}.nn.modules": ("_nn", ()),
    f"{NAME}.nn.parametrize": ("_parametrize", ()),
    _OPTIM: ("optim", ()),
    f"{NAME}.utils": ("_utils", ()),
}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = (
            f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n"
            "Summary: fewbits, standing in for bitsandbytes\n"
        )
        return {"METADATA": metadata, "top_level.txt": f"{NAME}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return pathlib.Path(__file__).parent / path


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _MODULES:
            return None
        is_package = fullname == _OPTIM or bool(_MODULES[fullname][1])
        return ModuleSpec(fullname, self, origin="fewbits.compat", is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        source, children = _MODULES[module.__name__]
        if source is not None:
            ours = importlib.import_module(f"fewbits.compat.{source}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})
            for name, ready in getattr(ours, "SUBMODULES", {}).items():
                sys.modules[f"{module.__name__}.{name}"] = vars(module)[name] = ready
        for child in children:
            importlib.import_module(f"{module.__name__}.{child}")
        if module.__name__ == NAME:
            vars(module).update(modules=module.nn.modules, adam=module.optim.adam)

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        return [_Distribution()] if wanted is None or wanted.lower() == NAME else []


FINDER = _Finder()


def is_installed() -> bool:
    return FINDER in sys.meta_path


def real_one_exists() -> bool:
    return sys.modules.get(NAME) is not None or importlib.util.find_spec(NAME) is not None
