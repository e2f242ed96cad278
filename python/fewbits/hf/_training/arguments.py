"""A decoder layer's arguments: what of them a record depends on, and stand-ins to record it on."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import output_capturing

from fewbits._record.graph import Unsupported, leaves
from fewbits._record.joint import Passed
from fewbits.hf._training.masks import LazyMask

Path = tuple[Any, ...]

ROUTERS = "router_logits"  # of what transformers collects inside a layer, a record gives only these

# These change with each batch, and only the calls that a record leaves out may read them.
_OF_THE_BATCH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_OF_THE_BATCH += ("num_items_in_batch",)  # type: ignore[assignment]
_SCALARS = (bool, int, float, str, type(None))
_MAPPINGS = (dict, collections.UserDict)
_TOKENS = -1


class Opaque:
    """Stands in for what can only be handed on."""

    def __init__(self, name: object, is_cache: bool) -> None:
        self._name, self.is_cache = "cache" if is_cache else name, is_cache

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        advice = ": pass use_cache=False" * self.is_cache
        raise Unsupported(f"the layer uses {self._name}.{name}{advice}")


class Arguments:
    """Unsupported if they are of a kind that has no record."""

    def __init__(self, arguments: Sequence[Any], named: dict[str, Any]) -> None:
        x = arguments[0] if arguments else named.get("hidden_states")
        if type(x) is Tensor and x.ndim == 4:  # several residual streams, along one axis or another
            x = next(leaves(Tensor, named.get("position_embeddings", arguments[1:])), None)
        if type(x) is not Tensor or x.ndim != 3 or x.shape[1] < 2 or not x.numel():
            raise Unsupported("its input is not a batch of several tokens")
        self.tree, self.size, self.device = (arguments, named), x.shape[1], x.device
        self._batch, self.leader = len(x), x
        self.leaves: dict[Path, Any] = {}  # all but the scalars
        self.has_cache = False
        with torch._C.DisableTorchFunctionSubclass():
            self.key = self._describe(self.tree, ()), *collected()

    def _describe(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if value is not None and len(path) == 2 and path[1] in _OF_THE_BATCH:
            self.leaves[path] = value
            return Opaque
        if kind in _SCALARS:
            return kind, value
        if kind in (Tensor, nn.Parameter, LazyMask):
            is_by_pair = value.shape[-2:] == (self.size, self.size) and self.size != self._batch
            if is_by_pair and value.dtype in (torch.int32, torch.int64):
                raise Unsupported("it is given a distance for each pair of tokens")
            self.leaves[path] = value
            return value.dtype, value.device, value.requires_grad, self._form(value.shape)
        if kind in (tuple, list):
            return kind, *[self._describe(each, (*path, i)) for i, each in enumerate(value)]
        if isinstance(value, _MAPPINGS):
            return kind, *[(n, self._describe(each, (*path, n))) for n, each in value.items()]
        if kind is not transformers.DynamicCache:
            raise Unsupported(f"it is given a {kind.__name__}")
        self.leaves[path], self.has_cache = value, True
        return kind

    def _form(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A guess at the axes of tokens. It is part of the key, so a wrong one costs only speed."""
        form, size = [*shape], self.size
        if len(form) == 4 and form[1] == 1 and form[2] == form[3] == size:
            form[2:] = _TOKENS, _TOKENS
        elif size in form[len(form) > 1 :]:
            form[form.index(size, len(form) > 1)] = _TOKENS
        return tuple(form)

    def fixed_sizes(self) -> set[int]:
        tensors = (x for path, x in self.leaves.items() if _is_tensor(path, x))
        return {n for x in tensors for n in self._form(x.shape) if n > 0}

    def skeleton(self) -> Any:
        """The tree with a Passed for each leaf, and whether routers' logits are collected."""
        places = {path: Passed(place) for place, path in enumerate(self.leaves)}
        tree = _rebuilt(self.tree, (), lambda path, value: places.get(path, value))
        return *tree, ROUTERS in collected()

    def stand_ins(self, size: int) -> list[Any]:
        """For the leaves, with another number of tokens."""
        return [self._stand_in(path, value, size) for path, value in self.leaves.items()]

    def _stand_in(self, path: Path, value: Any, size: int) -> Any:
        if not _is_tensor(path, value):
            return Opaque(path[-1], type(value) is transformers.DynamicCache)
        form = self._form(value.shape)
        shape = [size if n == _TOKENS else n for n in form]
        if form.count(_TOKENS) == 2 or type(value) is LazyMask:  # it hides nothing
            found = torch.full(shape, not value.dtype.is_floating_point, device=value.device)
        elif _TOKENS in form:
            places = torch.arange(size, device=value.device) % self.size
            found = value.detach().index_select(form.index(_TOKENS), places)
        else:
            found = value.detach()
        found = found.to(value.dtype, memory_format=torch.contiguous_format, copy=True)
        return found.requires_grad_(value.requires_grad)


def _is_tensor(path: Path, value: Any) -> bool:
    return isinstance(value, Tensor) and not (len(path) == 2 and path[1] in _OF_THE_BATCH)


def _rebuilt(value: Any, path: Path, change: Callable[[Path, Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_rebuilt(each, (*path, i), change) for i, each in enumerate(value))
    if isinstance(value, _MAPPINGS):
        return type(value)({n: _rebuilt(each, (*path, n), change) for n, each in value.items()})
    return change(path, value)


def collected() -> dict[str, Any]:
    """The lists of outputs that transformers' hooks are filling."""
    return output_capturing._active_collector.get() or {}  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def collecting(lists: dict[str, Any]) -> Iterator[dict[str, Any]]:
    collector: Any = output_capturing._active_collector
    token = collector.set(lists)
    try:
        yield lists
    finally:
        collector.reset(token)


def outcome(forward: Callable[..., Any], skeleton: Any, given: Sequence[Any]) -> Any:
    """What it returns; by their paths, what it puts into mappings; and its routers' logits."""
    *tree, has_routers = _rebuilt(
        skeleton, (), lambda _, x: given[x.place] if type(x) is Passed else x
    )
    containers = [*_containers(tree, ())]
    before = [_entries(each) for _, each in containers]
    with collecting({ROUTERS: []} if has_routers else {}) as routers:
        result, added = forward(*tree[0], **tree[1]), {}
    for (path, container), old in zip(containers, before, strict=True):
        new = _entries(container)
        changes = {n: each for n, each in new.items() if n not in old or old[n] is not each}
        if old.keys() - new.keys() or (changes and type(container) is list):
            raise Unsupported("the layer edits one of its arguments")
        if changes:
            added[path] = changes
    return result, added, routers.get(ROUTERS, [])


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, _MAPPINGS) else enumerate(container))


def _containers(value: Any, path: Path) -> Any:
    if type(value) in (tuple, list) or isinstance(value, _MAPPINGS):
        yield path, value
        for name, each in _entries(value).items():
            yield from _containers(each, (*path, name))
