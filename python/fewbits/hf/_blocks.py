"""Runs the repeated blocks of a diffusers model from records of their own forward.

A block has two numbers of tokens, of the text and of the image, and both stay for all of a
pipeline's steps. So a record leaves no size free, and is made by watching a real call. It holds no
address, so it serves every block that is alike, wherever an offloader has put the weights.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn

from fewbits import _patches
from fewbits._arrays.torch_runner import is_observed
from fewbits._record.graph import Unsupported, leaves, mapped
from fewbits._record.lengths import FreeSize
from fewbits._record.likeness import Likeness, SharedSchedule
from fewbits._record.recorder import Recorder
from fewbits._record.replay import backend_of
from fewbits.hf._generation import records
from fewbits.hf._generation.records import Observation, Record, Shelf
from fewbits.hf._inspection import has_global_hooks

_MARK = "_fewbits_block"
# What wraps a block's forward, and so runs as it did.
_OUTSIDE = {_MARK, "forward", "_diffusers_hook"}
_OUTSIDE.update(name for name in vars(nn.Module()) if "hooks" in name)
_ATTENTION = "dispatch_attention_fn"
_MOST_RECORDS = 256  # since each block may have its own
# A block that changes between calls is recorded only this often in so many.
_MOST_MISSES, _PERIOD = 4, 512
_OWN = "took diffusers' own path"
_SCALARS = (bool, int, float, str, type(None))


@dataclasses.dataclass
class _History:
    misses: int = 0  # calls in a row that found no record
    last: str = ""


class _Records:
    """Of all the blocks of one model, which hold it in a list. A copy of them starts afresh."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, tuple[Record, nn.Module]] = {}  # with what that watches
        self.shelf_for = functools.lru_cache(_MOST_RECORDS)(lambda key: Shelf())
        self.made = 0

    def __reduce__(self) -> Any:
        return bool, ()


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
_wrapped: weakref.WeakSet[type] = weakref.WeakSet()


def is_of_diffusers(module: nn.Module) -> bool:
    source = sys.modules.get("diffusers.models.modeling_utils")
    return source is not None and isinstance(module, source.ModelMixin)


def install(model: nn.Module) -> None:
    shared = [_Records()]
    for block in _blocks_of(model):
        vars(block).setdefault(_MARK, shared)
        if (kind := type(block)) not in _wrapped:
            _wrapped.add(kind)
            _patches.wrap(kind, "forward", _forward)
        # A hook of diffusers calls the forward that it found, and leaves that when it is removed.
        hooked = getattr(vars(block).get("_diffusers_hook"), "_fn_refs", ())
        tables: list[Any] = [vars(block), *map(vars, hooked)]
        for table in tables:
            for name in ("forward", "original_forward"):
                if getattr(table.get(name), "__func__", None) is kind.forward.__wrapped__:  # type: ignore[attr-defined]
                    table[name] = kind.forward.__get__(block)


def _blocks_of(model: Any) -> list[nn.Module]:
    """Those that it declares for compiling, or else the blocks of its outermost lists."""
    names = getattr(model, "_repeated_blocks", None) or ()
    if declared := [each for each in model.modules() if type(each).__name__ in names]:
        return declared
    lists = (each for each in model.children() if isinstance(each, nn.ModuleList))
    return [each for members in lists for each in members if "Block" in type(each).__name__]


def describe(model: nn.Module) -> tuple[bool, list[str]]:
    """Whether any block can run from a record, and the lines of `explain`."""
    blocks = [each for each in model.modules() if _MARK in vars(each)]
    if not blocks:
        return False, ["It has no repeated blocks, so each call takes diffusers' own path."]
    made = (vars(blocks[0])[_MARK][0] or _Records()).made
    count = len(blocks)
    plan = f"Its {count} blocks run from records when no gradient is needed. Records made: {made}."
    if any(each._compiled_call_impl for each in (model, *blocks)):
        return False, ["It is compiled, so each call takes diffusers' own path."]
    ways = collections.Counter(_histories[each].last for each in blocks if each in _histories)
    shares = "; ".join(f"{number} of {count} blocks {way}" for way, number in ways.items())
    return True, [plan, f"In the last call, {shares}." if ways else "It has not been called yet."]


def _forward(own: Callable[..., Any], block: nn.Module, *arguments: Any, **named: Any) -> Any:
    if is_observed() or _MARK not in vars(block):
        return own(block, *arguments, **named)
    history = _histories.get(block) or _histories.setdefault(block, _History())
    try:
        result, history.last = _Call(own, block, history, arguments, named).run()
    except Unsupported as reason:
        history.last = f"{_OWN}: {reason}"
    else:
        return result
    return own(block, *arguments, **named)


def _check_block(block: nn.Module) -> None:
    records.check_model(block)
    for name, module in [*block.named_modules()][1:]:
        if hooks := getattr(vars(module).get("_diffusers_hook"), "hooks", None):
            raise Unsupported(f"{name} has the hook {next(iter(hooks))}")


class _Call:
    """It raises Unsupported only before the block's forward has run."""

    def __init__(
        self, own: Callable[..., Any], block: nn.Module, history: _History, *tree: Any
    ) -> None:
        if torch.is_grad_enabled():
            raise Unsupported("gradients are enabled")
        if history.misses or has_global_hooks():  # an offloader's hook leads to all of the model
            _check_block(block)
        first = next(leaves(Tensor, tree), None)
        if first is None:
            raise Unsupported("it is given no tensor")
        backend_of(first.device)
        self._own, self._block, self._tree, self._device = own, block, tree, first.device
        self._history, self._likeness = history, Likeness(block, tree, _OUTSIDE)
        mark = vars(block)[_MARK]
        mark[0] = mark[0] or _Records()
        self._kept: _Records = mark[0]

    def run(self) -> tuple[Any, str]:
        """The result, and how it came about."""
        modes = records.modes_of(self._device), torch.get_default_dtype()
        key = self._own, modes, self._likeness.key
        record, history = self._kept.by_key.get(key, (None,))[0], self._history
        if record is None or not record.snapshot.holds():
            history.misses += 1
            _check_block(self._block)
            if (history.misses - 1) % _PERIOD >= _MOST_MISSES:
                raise Unsupported("it, or the shape of its input, changes with each call")
            with records.LOCK:
                result, refusal = self._observe(key)
            return result, f"{_OWN}: {refusal}" if refusal else "made a record"
        history.misses = 0
        if record.refusal:
            raise Unsupported(record.refusal)
        try:
            outputs = record.schedule.run(self._likeness.tensors + record.snapshot.tensors())
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # it has changed nothing, so a fault of ours costs only speed
            record.refusal = f"its record failed ({error!r})"
            raise Unsupported(record.refusal) from error
        return mapped(lambda _: outputs.pop(0), EllipsisType, record.returns), "ran from a record"

    def _observe(self, key: Hashable) -> tuple[Any, str | None]:
        """The forward's own result, and why that gave no record, if it did not."""
        block, kept, tensors, results = self._block, self._kept, self._likeness.tensors, []
        watched = nn.Module()
        vars(watched)["shared"] = shared = [*{id(x): x for x in self._likeness.shared}.values()]
        shelf, free = kept.shelf_for(key), FreeSize(1, False)
        observation = Observation(watched, shelf, free, self._device, block)

        def call() -> list[Tensor]:
            for names in _sources_in(shared):
                observation.doors.open(names, _ATTENTION, names[_ATTENTION], _attend)
            results.append(self._own(block, *self._tree[0], **self._tree[1]))
            return [*leaves(Tensor, results)]

        observation.run(call)
        (result,), refuse = results, observation.recorder.refuse
        if not _is_plain(returns := mapped(lambda _: ..., Tensor, result)):
            refuse("returns more than tensors and numbers, in tuples and lists")
        if not self._likeness.holds():
            refuse("changes something in Python, which a replay would leave out")
        record = observation.conclude(key, SharedSchedule, tensors)
        if record is None:
            return result, "its hooks and patches have not yet been seen to only compute"
        record.returns = returns
        if not (record.refusal or record.schedule.locate(tensors, record.snapshot.tensors())):
            reason = "a hook or a patch reaches its tensors by another way"
            record = records.refusal(watched, key, records.new_tracer(), reason)
        kept.by_key = dict([*kept.by_key.items()][1 - _MOST_RECORDS :]) | {key: (record, watched)}
        kept.made += not record.refusal
        return result, record.refusal


def _is_plain(tree: Any) -> bool:
    if type(tree) in (tuple, list):
        return all(map(_is_plain, tree))
    return tree is ... or type(tree) in _SCALARS


def _sources_in(shared: Any) -> list[dict[str, Any]]:
    """The globals of those classes' files that call diffusers' attention."""
    files = {each.__module__ for each in shared if isinstance(each, type)}
    tables = (vars(sys.modules[name]) for name in files if name.startswith("diffusers."))
    return [names for names in tables if _ATTENTION in names]


def _attend(recorder: Recorder, plain: Any, *arguments: Any, **named: Any) -> Any:
    """It is called again in each replay, so the backend that the user has chosen runs."""

    def attend(*arguments: Any, **named: Any) -> Any:
        out = plain(*arguments, **named)
        return out.contiguous() if isinstance(out, Tensor) else out

    with recorder.paused():
        out = attend(*arguments, **named)
    if all(isinstance(each, (Tensor, *_SCALARS)) for each in (out, *arguments, *named.values())):
        recorder.add(recorder.with_autocast(attend), arguments, named, [out])
    else:
        recorder.refuse("passes an object to its attention, as context parallelism does")
    return out
