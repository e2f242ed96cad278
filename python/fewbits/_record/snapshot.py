"""All that a forward could read from Python, to tell whether its record is stale.

It is checked in every call, so it is compared in bulk: a level of containers at a time, by loops
that run in C. It refers weakly to whatever may hold memory.
"""

from __future__ import annotations

import collections
import enum
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fewbits._record.graph import Unsupported
from fewbits._record.tracer import Tracer, package_of

SCALARS = (bool, int, float, complex, str, bytes, type(None), range, enum.Enum, numpy.generic)
SCALARS += (torch.dtype, torch.device, torch.layout, torch.memory_format, type(...))  # type: ignore[assignment]
PLAIN = frozenset((bool, int, float, str, type(None)))  # the commonest scalars
_TABLES = {dict, collections.OrderedDict}
_SIZED = (dict, list, tuple, set, frozenset, collections.deque)
_WRAPPERS = (
    functools.partial,
    types.MethodType,
    types.CellType,
    staticmethod,
    classmethod,
    property,
)
_BUFFERS = (numpy.ndarray, bytearray)
# Values with no state, or none that code of an unknown kind could read without being seen to.
_INERT = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.CodeType, types.ModuleType),
    *(numpy.ufunc, slice, types.GenericAlias, types.UnionType),
)
_STRUCTURE = ("_modules", "_forward_hooks", "_forward_pre_hooks", "forward", "training")
IDLE = [name for name in vars(nn.Module()) if "hooks" in name and name not in _STRUCTURE]
IDLE.append("_non_persistent_buffers_set")
_MOST_ITEMS = 4096  # of a container or an array whose contents are compared
_MOST_LEVELS = 12
_ABSENT = "absent"

_BEHAVIOUR = ("__code__", "__closure__", "__defaults__", "__kwdefaults__")
_dereference: Callable[[Any], Any] = weakref.ref.__call__
_layout = operator.attrgetter("dtype", "shape")


class _Level:
    """What one pass over the values must find."""

    def __init__(self, values: list[Any], kinds: list[str]) -> None:
        self.count = len(values)
        self.scalars, self.weak, self.strong, self.containers, self.sized = (
            _picker([i for i, kind in enumerate(kinds) if kind in wanted])
            for wanted in (["scalar"], ["weak"], ["strong"], ["sized", "wrapper"], ["sized"])
        )
        self.values, self.held = self.scalars(values), self.strong(values)
        self.references = [*map(weakref.ref, self.weak(values))]
        self.types = [*map(type, self.containers(values))]
        self.lengths = [*map(len, self.sized(values))]

    def matches(self, values: list[Any]) -> bool:
        return (
            len(values) == self.count
            and all(map(operator.is_, self.weak(values), map(_dereference, self.references)))
            and all(map(operator.is_, self.strong(values), self.held))
            and [*map(type, self.containers(values))] == self.types
            and [*map(len, self.sized(values))] == self.lengths
            and self.scalars(values) == self.values
        )


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda values: [values[i] for i in indices]


class Snapshot:
    def __init__(
        self,
        root: nn.Module,
        tracer: Tracer,
        has_notes: Callable[[object], bool] = lambda _: False,
        only_structure: bool = False,
    ) -> None:
        """Of a module that `has_notes`, only the attributes that the traced code names count.

        With `only_structure`, it holds for as long as the same code would run.
        """
        self._whole: list[Any] = []  # objects, with all their attributes
        self._named: list[tuple[Any, str]] = []  # one attribute of an object or a class
        self._slots: list[tuple[Any, str]] = []  # likewise of a function, or a DTensor's share
        self._counted: list[Any] = []  # those again, for attributes that are added
        self._tensors: list[Any] = []
        self._arrays: list[tuple[Any, bytes]] = []
        walk = _Walk(self, tracer, has_notes, only_structure)
        walk.visit(root, False)
        for code, names in tracer.code.items():
            walk.read_globals(code, names)
        self.is_foreign = walk.met_foreign

        self._types = [*map(type, self._whole + self._counted)]
        self._names = [name for _, name in self._named]
        self._owners = [owner for owner, _ in self._named]
        for objects in (self._whole, self._owners, self._counted, self._tensors):
            objects[:] = map(weakref.ref, objects)
        self._named.clear()
        self._facts = self._read_facts()
        self._levels: list[_Level] = []
        values = self._first_level()
        while values:
            is_deep = len(self._levels) == _MOST_LEVELS
            kinds = ["idle" if id(v) in walk.idle else _kind_of(v, is_deep) for v in values]
            self._levels.append(_Level(values, kinds))
            values = gc.get_referents(*self._levels[-1].containers(values))

    def _first_level(self) -> list[Any]:
        values = gc.get_referents(*map(vars, map(_dereference, self._whole)))
        tables = map(vars, map(_dereference, self._owners))
        values += map(operator.getitem, tables, self._names)
        values += [getattr(owner(), name, _ABSENT) for owner, name in self._slots]
        return values

    def _read_facts(self) -> list[Any]:
        tensors, counted = self.tensors(), [*map(_dereference, self._counted)]
        with torch._C.DisableTorchFunction():
            return [
                [*map(Tensor.data_ptr, tensors)],
                [*map(_layout, tensors)],
                [*map(Tensor.stride, tensors)],
                [*map(len, map(vars, counted))],
                [*map(type, map(_dereference, self._whole)), *map(type, counted)] == self._types,
            ]

    def tensors(self) -> list[Tensor]:
        return [*map(_dereference, self._tensors)]

    def holds(self) -> bool:
        try:
            values = self._first_level()
            for level in self._levels:
                if not level.matches(values):
                    return False
                values = gc.get_referents(*level.containers(values))
            is_same = all(bytes(memoryview(array)) == was for array, was in self._arrays)
            return is_same and self._read_facts() == self._facts
        except (TypeError, ValueError, AttributeError, RuntimeError, KeyError):
            return False  # something has gone, or is of another kind


def _kind_of(value: Any, is_deep: bool = False) -> str:
    if isinstance(value, SCALARS):
        return "scalar"
    if isinstance(value, _SIZED):
        return "sized" if len(value) <= _MOST_ITEMS and not is_deep else "strong"
    if isinstance(value, _WRAPPERS) and not is_deep:
        return "wrapper"
    return "weak" if type(value).__weakrefoffset__ else "strong"


class _Walk:
    """Finds the objects whose attributes are to be watched."""

    def __init__(
        self, into: Snapshot, tracer: Tracer, has_notes: Callable[[object], bool], shallow: bool
    ) -> None:
        self._into, self._tracer, self._has_notes, self._shallow = into, tracer, has_notes, shallow
        self._seen: set[Any] = set()
        self._names = {
            name
            for code in tracer.code
            for name in (*code.co_names, *code.co_consts)
            if isinstance(name, str)
        } | {*vars(nn.Module()), "forward", "__call__", "__getattr__", "__getattribute__"}
        self.met_foreign = False
        self.idle: set[int] = set()  # most of a module's containers, which no forward reads

    def read_globals(self, code: types.CodeType, names: dict[str, Any]) -> None:
        """Those that the code names, and the attributes that it names of modules among them."""
        is_foreign = code in self._tracer.foreign
        modules: list[Any] = [_Globals.of(names)]
        while modules:
            module = modules.pop()
            for name in vars(module).keys() & code.co_names:
                value = vars(module)[name]
                if isinstance(value, types.ModuleType) and self._is_new((id(code), id(value))):
                    modules.append(value)
                is_code = callable(value) and not isinstance(value, nn.Module)
                if (is_code or not self._shallow) and self._is_new((id(module), name)):
                    self._into._named.append((module, name))
                    self.visit(value, is_foreign)

    def _is_new(self, key: Any) -> bool:
        return key not in self._seen and not self._seen.add(key)  # type: ignore[func-returns-value]

    def visit(self, value: Any, is_foreign: bool) -> None:
        """`is_foreign` says that code of an unknown kind can reach it."""
        if isinstance(value, (SCALARS, _INERT)) or not self._is_new(id(value)):
            return
        into, kind, is_foreign = self._into, type(value), is_foreign and not self._shallow
        if isinstance(value, (*_SIZED, *_WRAPPERS)):
            if _kind_of(value) == "strong" and is_foreign:
                raise Unsupported(
                    f"a hook or a patch reads a {kind.__name__} that is too long to watch"
                )
            self._visit_all(
                gc.get_referents(value) if _kind_of(value) != "strong" else (), is_foreign
            )
        elif isinstance(value, Tensor):
            if not hasattr(value, "__tensor_flatten__"):
                into._tensors.append(value)
            if kind not in (Tensor, nn.Parameter):
                into._whole.append(value)
                self._visit_all(vars(value).values(), False)
                for name in vars(kind).get("__slots__", ()):
                    into._slots.append((weakref.ref(value), name))
                    self.visit(getattr(value, name, None), False)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for base in value.__mro__[:-1]:
                if base is value or self._is_new(id(base)):
                    self._watch(base, self._names, is_foreign and self._is_foreign(base))
        elif isinstance(value, _BUFFERS) and memoryview(value).nbytes <= 8 * _MOST_ITEMS:  # type: ignore[arg-type]
            into._arrays.append((value, bytes(memoryview(value))))  # type: ignore[arg-type]
        elif hasattr(value, "__dict__") and kind.__weakrefoffset__ and type(vars(value)) is dict:
            self._visit_object(value, is_foreign)
        elif is_foreign and self._is_foreign(kind) | (kind.__module__ not in ("builtins", "torch")):
            raise Unsupported(
                f"a hook or a patch reads a {kind.__name__}, whose changes cannot be seen"
            )

    def _is_foreign(self, kind: type) -> bool:
        return self._tracer.is_foreign({"__name__": kind.__module__})

    def _visit_all(self, values: Any, is_foreign: bool) -> None:
        for value in [*values]:
            kind = type(value)  # most values are these, and a call costs more than the test
            if kind not in PLAIN and (kind not in _TABLES or value):
                self.visit(value, is_foreign)

    def _visit_function(self, function: types.FunctionType) -> None:
        is_foreign = self._tracer.is_foreign(function.__globals__)
        self.met_foreign |= is_foreign
        if function.__code__ in self._tracer.code and not self._shallow:
            # Each read is audited, which is slow. A call that had no defaults would take none.
            held = {name: getattr(function, name) for name in _BEHAVIOUR}
            self._into._slots += [(weakref.ref(function), name) for name in held if held[name]]
            self._visit_all(held.values(), is_foreign)

    def _visit_object(self, value: Any, is_foreign: bool) -> None:
        kind = type(value)
        package = package_of({"__name__": kind.__module__})
        if isinstance(value, nn.Module) and self._shallow:
            self._watch(value, _STRUCTURE, False)
        elif self._shallow:
            return
        elif self._has_notes(value) or not (
            isinstance(value, nn.Module)
            or is_foreign
            or package == "fewbits"
            or self._is_foreign(kind)
            or hasattr(value, "to_dict")  # a config, whose attributes are read by computed names
        ):
            self._watch(value, self._names, False)
        else:
            own = dict(vars(value))
            self.idle.update(id(own.pop(name)) for name in IDLE if name in own)
            self._into._whole.append(value)
            self._visit_all(own.values(), is_foreign and not isinstance(value, nn.Module))
        self.visit(kind, is_foreign)

    def _watch(self, owner: Any, names: Any, is_foreign: bool) -> None:
        self._into._counted.append(owner)
        for name in vars(owner).keys() & names:
            self._into._named.append((owner, name))
            self.visit(vars(owner)[name], is_foreign)


class _Globals:
    """A function's globals, as an object whose attributes they are."""

    _all: dict[int, _Globals] = {}  # noqa: RUF012

    @classmethod
    def of(cls, names: dict[str, Any]) -> _Globals:
        if id(names) not in cls._all:
            cls._all[id(names)] = cls()
            cls._all[id(names)].__dict__ = names
        return cls._all[id(names)]
