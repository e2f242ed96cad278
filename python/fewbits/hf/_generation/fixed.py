"""A step on a cache of fixed size, for attention that the recorder cannot follow as it grows.

Its terms are those on which transformers compiles a model: the cache is static, the masks are made
before each forward, and every tensor is then an input of one shape. Only transformers' own code is
known to give the same result on such a cache, so nothing else is served.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from fewbits._record import masked
from fewbits._record.graph import Unsupported, leaves
from fewbits._record.lengths import FreeSize
from fewbits._record.replay import Replay
from fewbits.hf._generation import fixed_cache, kv_cache, records
from fewbits.hf._generation.fixed_cache import Twin
from fewbits.hf._generation.records import Observation, Record, Shelf
from fewbits.hf._generation.step import Situation

# By device: the least capacity, and the capacities in each doubling. Each costs a recording, and
# the spare positions are attended to. The first is dear on a GPU, and the second on the CPU.
_CAPACITIES = {"cpu": (128, 4), "cuda": (1024, 1)}
_MOST_POSITIONS = 16384  # from here on, attention itself is most of a step


@dataclasses.dataclass(eq=False)
class FixedRecord(Record):
    capacity: int = 0
    groups: dict[Hashable, int] = dataclasses.field(default_factory=dict)  # as Twin takes them
    arguments: Any = None  # their signature


def may_serve(model: Any, refused: Record, now: Situation) -> bool:
    """In place of a step's record that is a refusal."""
    config = model.config.get_text_config(decoder=True)
    is_masked = config._attn_implementation in ("eager", "sdpa")
    is_declared = model._can_compile_fullgraph and not model.config.is_encoder_decoder
    is_declared &= len(records.devices_of(model)) == 1
    return is_masked and is_declared and refused.is_stock and now.size <= _MOST_POSITIONS


def latest(model: Any) -> Record | None:
    """Its latest record, if that holds and is no refusal."""
    record = records.of(model).fixed.latest()
    return None if record is None or record.refusal else record


def _capacity_for(size: int, device: torch.device) -> int:
    least, count = _CAPACITIES[device.type]
    step = max(least, (1 << (size - 1).bit_length()) // (2 * count))
    return -(-size // step) * step


def record_for(model: Any, now: Situation) -> FixedRecord | None:
    """Finds it, or makes it by runs of its own. None if it is refused. The caller holds LOCK."""
    shelf, capacity = records.of(model).fixed, _capacity_for(now.size, now.device)
    key = now.key, capacity, fixed_cache.full_windows(now.cache, now.size - 1)
    record = shelf.put(next(shelf.current(key), None) or _record(model, shelf, now, key, capacity))
    return record if isinstance(record, FixedRecord) and not record.refusal else None


def _record(model: Any, shelf: Shelf, now: Situation, key: Hashable, capacity: int) -> Record:
    try:
        with records.untouched(model):
            twin = _warm_twin(model, now, capacity)
            observe = functools.partial(_observe, model, shelf, now, key, twin)
            found = observe() or observe()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user asked for no static cache, so its faults are not theirs
        return records.refusal(model, key, shelf.tracer, repr(error))
    if found is None or not found.is_stock:
        return records.refusal(model, key, shelf.tracer, "it runs a hook or a patch")
    return found


def _warm_twin(model: Any, now: Situation, capacity: int) -> Twin:
    """One that has all its tensors. Only a forward tells how many tokens a compressed state has."""
    groups: dict[Hashable, int] = {}
    twin = Twin(now.cache, now.size - 1, capacity, groups)

    def note(index: int, plain: Any, *arguments: Any, **named: Any) -> Any:
        call = inspect.signature(plain).bind(*arguments, **named)
        call.apply_defaults()
        groups["compressed_states", index, call.arguments["name"]] = call.arguments["group_size"]
        return plain(*arguments, **named)

    layers = twin.cache.layers
    for index, layer in enumerate(layers):
        if plain := getattr(layer, "update_compressed_states", None):
            layer.update_compressed_states = functools.partial(note, index, plain)
    if any("update_compressed_states" in vars(layer) for layer in layers):
        twin.load(now.cache, now.size - 1)
        Arguments(model, now.given, now.cache_name, twin).forward()
        twin = Twin(now.cache, now.size - 1, capacity, groups)
    return twin


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Arguments:
    """Those of one forward, as transformers prepares them."""

    def __init__(self, model: Any, given: dict[str, Any], cache_name: str, twin: Twin) -> None:
        given = given | {cache_name: twin.cache}
        named = model.prepare_inputs_for_generation(next_sequence_length=1, **given)
        if named.pop(cache_name, None) is not twin.cache:
            raise Unsupported("it prepares its cache in its own way")
        self._call = functools.partial(model, **{cache_name: twin.cache}, return_dict=True)
        self._leaves, self._tree = _pytree.tree_flatten(named)
        self.tensors: dict[Hashable, Tensor] = {
            at: x for at, x in enumerate(self._leaves) if isinstance(x, Tensor)
        }
        self.signature = [
            Form(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else records.signature(x)
            for x in self._leaves
        ]

    def forward(self) -> Any:
        given = [self.tensors.get(at, leaf) for at, leaf in enumerate(self._leaves)]
        return self._call(**_pytree.tree_unflatten(given, self._tree))


def _observe(model: Any, shelf: Shelf, now: Situation, key: Hashable, twin: Twin) -> Record | None:
    twin.load(now.cache, now.size - 1)
    arguments = Arguments(model, now.given, now.cache_name, twin)
    observation = Observation(model, shelf, FreeSize(1, False), now.device)
    recorder = observation.recorder
    for at, tensor in arguments.tensors.items():
        arguments.tensors[at] = tensor.clone(memory_format=torch.contiguous_format)
    for name, tensor in (arguments.tensors | twin.tensors()).items():
        recorder.input(name, tensor)

    def mask_sizes(_: Any, plain: Any, *given: Any) -> Any:
        recorder.refuse("makes a mask of its own")
        return plain(*given)

    def contents() -> list[Any]:
        return [*kv_cache.contents(twin.cache), *twin.tensors().values()]

    def call() -> list[Tensor]:
        before, result = contents(), arguments.forward()
        if len(before) != len(contents()) or not all(map(operator.is_, before, contents())):
            recorder.refuse("changes its cache in its own way")
        if recorder.checks:
            recorder.checks.clear()
            recorder.refuse("reads a tensor's value in Python")
        return [result.logits[:, -1], *leaves(Tensor, result.get(now.renaming.hidden))]

    for layer in twin.cache.layers:
        if getattr(layer, "is_full", False):  # then those sizes follow the length
            observation.doors.open(vars(layer), "get_mask_sizes", layer.get_mask_sizes, mask_sizes)
    observation.run(call)
    found = observation.conclude(key)
    if found and not found.refusal:  # so that it cannot fail first on the user's cache
        found.schedule.launches = masked.on_the_kernel(found.schedule.launches)
        twin.load(now.cache, now.size - 1)
        Replay(found.schedule, now.device, arguments.tensors | twin.tensors()).run()
    return found and FixedRecord(
        **vars(found), capacity=twin.capacity, groups=twin.groups, arguments=arguments.signature
    )
