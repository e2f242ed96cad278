"""Which Python runs during a call, and whether code from outside the known packages has effects."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

# Their code reads no state that a user changes, or is ours.
_NEUTRAL: tuple[str, ...] = ("fewbits", "torch", "numpy", "ml_dtypes", "cffi", "pycparser", "wrapt")
_NEUTRAL += ("typing_extensions", "packaging", "einops", "triton")
# These hold kernels for the functions that transformers lets a kernel replace.
_NEUTRAL += (
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "fla",
    "causal_conv1d",
    "mamba_ssm",
)
_HUB_KERNELS = "--kernels-community--"  # in the path of each of their files
# What these call, such as a module's body or a log's handler, is not part of the forward.
_INSULATING = ("importlib", "_frozen_importlib", "logging", "warnings")
# What foreign code may call: modules, and the types whose methods a snapshot would see at work.
_PURE_MODULES = (
    *("torch", "math", "operator", "_operator", "functools", "_functools", "itertools", "abc"),
    *("_abc", "contextlib", "typing", "collections", "enum", "dataclasses", "inspect", "types"),
)
_PURE_TYPES = (dict, list, tuple, set, frozenset, str, int, float, slice)
_IMPURE_BUILTINS = ("print", "input", "open", "next", "exec", "eval", "id", "breakpoint")


def package_of(names: dict[str, Any]) -> str:
    """Of a function's globals. `__module__` would not tell, since functools.wraps copies that."""
    return str(names.get("__name__")).partition(".")[0]


class Tracer:
    def __init__(self, known: Collection[str]) -> None:
        """The code of the `known` packages is trusted to have no effect outside the model."""
        self.known = known
        self.code: dict[types.CodeType, dict[str, Any]] = {}  # with its globals
        self.foreign: set[types.CodeType] = set()
        self.effect: str | None = None
        self.on_foreign: Callable[[], object] = lambda: None
        self._dull: dict[int, types.CodeType] = {}  # by id, since hashing code reads all of it

    def is_foreign(self, names: dict[str, Any]) -> bool:
        package = package_of(names)
        is_known = package in _NEUTRAL or package in self.known or _is_standard(package)
        return not (is_known or _HUB_KERNELS in str(names.get("__file__")))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        trace, profile, collects = sys.gettrace(), sys.getprofile(), gc.isenabled()
        gc.disable()  # finalizers are not the model's code
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(trace)
            if self.foreign:
                sys.setprofile(profile)
            if collects:
                gc.enable()

    def _called(self, frame: Any, event: str, _: Any) -> None:
        code = frame.f_code
        if id(code) in self._dull and not self.foreign:
            return
        names = frame.f_globals
        package = package_of(names)
        if self.is_foreign(names):
            if code not in self.foreign and _is_insulated(frame):
                return
            self.code[code] = names
            self.foreign.add(code)
            self.on_foreign()
            sys.setprofile(self._profiled)
            return
        self._dull[id(code)] = code
        if package in self.known or str(names.get("__name__")).startswith("torch.nn."):
            self.code[code] = names
        elif frame.f_back.f_code in self.foreign and _is_standard(package):
            self._check(frame.f_back, package, code.co_name)

    def _profiled(self, frame: Any, event: str, function: Any) -> None:
        if event != "c_call" or frame.f_code not in self.foreign:
            return
        owner = function.__self__
        if isinstance(owner, _PURE_TYPES) or hasattr(owner, "__torch_function__"):
            return
        kind = owner if isinstance(owner, type) else type(owner)
        module = function.__module__ or kind.__module__
        if module != "builtins" or function.__name__ in _IMPURE_BUILTINS:
            self._check(frame, module.partition(".")[0], function.__name__)

    def _check(self, caller: Any, package: str, name: str) -> None:
        if not (package in _PURE_MODULES or package.startswith("namedtuple_") or self.effect):
            self.effect = f"{caller.f_code.co_name} calls {name}, which a replay would leave out"


def _is_insulated(frame: Any) -> bool:
    while frame and frame.f_code.co_name != "_call_impl":
        if package_of(frame.f_globals) in _INSULATING:
            return True
        frame = frame.f_back
    return False


@functools.cache
def _is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names or package.startswith("namedtuple_")
