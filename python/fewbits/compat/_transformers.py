"""Optimizes the models that transformers loads on the stand-in, once transformers is imported."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_MODULE = "transformers.quantizers.base"


def install() -> None:
    if _MODULE in sys.modules:
        _extend(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Watcher())


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target) if fullname == _MODULE else None
        if spec is not None and spec.origin:
            spec.loader = _Loader(fullname, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _extend(module)


def _extend(module: ModuleType) -> None:
    own = module.HfQuantizer.postprocess_model

    @functools.wraps(own)
    def postprocess_model(self: Any, model: Any, **options: Any) -> Any:
        result = own(self, model, **options)
        if self.quantization_config.quant_method == "bitsandbytes":
            try:
                from fewbits.hf._optimize import optimize_by_default
            except ImportError:  # an older transformers keeps its own loop
                return result
            optimize_by_default(model)
        return result

    module.HfQuantizer.postprocess_model = postprocess_model
