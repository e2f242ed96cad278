"""The record of reading a prompt into an empty cache, for any number of tokens.

It is made from a run on a prime number of tokens, which then shows in every size that depends on
it. Attention and the cache's own methods are called again in each replay.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import torch
import transformers
from torch import Tensor

from fewbits._errors import BackendError
from fewbits._record.graph import Unsupported, leaves
from fewbits._record.launches import Given
from fewbits._record.lengths import FreeSize
from fewbits._record.recorder import Recorder
from fewbits._record.replay import Replay, bytes_of
from fewbits.hf._generation import kv_cache, records, step
from fewbits.hf._generation.doors import plain_sizes
from fewbits.hf._generation.records import Observation, Record, Shelf

_FEWEST_TOKENS = 37  # of the recorded run: above the small numbers that any forward is full of
_MOST_VARIANTS = 3  # records for one kind of call, each for a range of lengths
_MOST_BYTES, _MOST_KEPT_BYTES = 2 << 30, 64 << 20  # of a replay's temporaries
# Each gives back its first arguments when the cache is empty, as far as the model can tell.
_CACHE_METHODS = {"update": 2, "update_conv_state": 1, "update_recurrent_state": 1}


class Prompt:
    """A call's prompt. Unsupported if it is of a kind that has no record."""

    def __init__(
        self, model: Any, given: dict[str, Any], cache_name: str, device: torch.device
    ) -> None:
        self._model, self._cache_name, self._device = model, cache_name, device
        self._cache = given[cache_name]
        self._held: tuple[Record, Replay] | None = None
        names = [name for name in (*step.GROWING, "inputs_embeds") if given.get(name) is not None]
        self._inputs: dict[Hashable, Tensor] = {name: given[name] for name in names}
        self._others = {name: value for name, value in given.items() if name not in names}
        if "inputs_embeds" in names:
            self._others["input_ids"] = self._inputs.pop("input_ids")[:, :0]
        sizes = {tensor.shape[_axis_of(name)] for name, tensor in self._inputs.items()}
        has_more = any(x.numel() for x in leaves(Tensor, self._others))
        if (
            has_more
            or len(sizes) > 1
            or kv_cache.states_of(self._cache)
            or kv_cache.length_of(self._cache)
        ):
            raise Unsupported("it continues a cache, or has more than text")
        (self.size,) = sizes
        shapes = [(n, x.select(_axis_of(n), 0).shape, x.dtype) for n, x in self._inputs.items()]
        others = records.signature(self._others | {cache_name: None})
        self.key = *shapes, others, records.modes_of(device)

    def find(self, shelf: Shelf) -> tuple[Record | None, int]:
        """Its record, or else on how many tokens to make one: 0 if that would not help."""
        fewest, count = _FEWEST_TOKENS, 0
        for record in shelf.current(self.key):
            if record.free.admits(self.size) and self._passes(record):
                return shelf.put(record), 0
            count += 1 if self.size >= record.free.least else _MOST_VARIANTS
            if self.size > record.free.most:
                fewest = max(fewest, int(record.free.most) + 1)
        return None, fewest if count < _MOST_VARIANTS else 0

    def _passes(self, record: Record) -> bool:
        inputs = {name: self._placed(name) for name in record.checks.inputs}
        return record.checks.hold(self._device, inputs, self.size)

    def _placed(self, name: Hashable) -> Tensor:
        return self._inputs[name].to(self._device, copy=True, memory_format=torch.contiguous_format)

    def read(self, record: Record) -> Tensor:
        """The last token's logits, until `release`."""
        nbytes = bytes_of(record.schedule, self.size)[-1]
        if nbytes > _MOST_BYTES:
            raise Unsupported("it is so long that the host's time no longer counts")
        replay = record.take()
        if replay is None or replay.binding.size != self.size:
            del replay
            with torch.inference_mode(False):
                inputs = {
                    name: torch.empty(x.shape, dtype=x.dtype, device=self._device)
                    for name, x in self._inputs.items()
                }
                replay = Replay(record.schedule, self._device, inputs, self.size)
        for name, tensor in self._inputs.items():
            replay.binding.inputs[name].copy_(tensor)
        replay.binding.objects["cache"] = self._cache
        try:
            replay.run()
        finally:
            replay.binding.objects.clear()
        if nbytes <= _MOST_KEPT_BYTES:
            self._held = record, replay
        logits: Tensor = replay.outputs[0]
        return logits

    def release(self) -> None:
        """Once the device has finished with them, its buffers may serve another call."""
        if self._held:
            self._held[0].idle.append(self._held[1])

    def record(self, shelf: Shelf, fewest: int) -> Record:
        """From runs of its own, which leave the model and the call as they were."""
        model, size = self._model, _prime_for(self._model, fewest, self._inputs)
        with records.untouched(model):
            try:
                record = self._observe(shelf, size) or self._observe(shelf, size)
                if record and not record.refusal:
                    trial = Prompt(model, self._stand_in(size), self._cache_name, self._device)
                    trial.read(record)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except (
                Unsupported,
                BackendError,
                RuntimeError,
                ValueError,
                IndexError,
                TypeError,
            ) as error:
                return records.refusal(
                    model, self.key, shelf.tracer, f"it fails on another length: {error}"
                )
        return record or records.refusal(model, self.key, shelf.tracer, "it runs a hook or a patch")

    def _stand_in(self, size: int) -> dict[str, Any]:
        given = self._others | {
            self._cache_name: transformers.DynamicCache(config=self._model.config)
        }
        for name, tensor in self._inputs.items():
            places = torch.arange(size, device=tensor.device)
            tensor = tensor.index_select(_axis_of(name), places % self.size)
            if name == step.POSITIONS:
                tensor = places.to(tensor.dtype).expand_as(tensor)
            given[str(name)] = tensor.to(
                self._device, memory_format=torch.contiguous_format, copy=True
            )
        return given

    def _observe(self, shelf: Shelf, size: int) -> Record | None:
        model, given = self._model, self._stand_in(size)
        observation = Observation(model, shelf, FreeSize(size, True), self._device)
        for name in self._inputs:
            observation.recorder.input(name, given[str(name)])
        cache = given[self._cache_name]
        for method in _CACHE_METHODS:
            door = functools.partial(_change_cache, method)
            observation.doors.open(vars(cache), method, getattr(cache, method), door)

        def call() -> list[Tensor]:
            inputs = model.prepare_inputs_for_generation(is_first_iteration=True, **given)
            return [model(**inputs, return_dict=True).logits[:, -1]]

        observation.run(call)
        record = observation.conclude(self.key)
        if record:
            record.free.least = max(record.free.least, 2)  # an axis of one has any stride
        return record


def _change_cache(
    method: str, recorder: Recorder, plain: Any, *arguments: Any, **named: Any
) -> Any:
    named.pop("kwargs", None)  # the forward's, which these caches do not read
    given, options = plain_sizes((arguments, named))
    with recorder.paused():
        plain(*given, **options)
    recorder.add(_call_method, (Given("cache"), method, *arguments), named, [])
    return arguments[:2] if _CACHE_METHODS[method] == 2 else arguments[0]


def _call_method(cache: Any, method: str, *arguments: Any, **named: Any) -> None:
    getattr(cache, method)(*arguments, **named)


def _axis_of(name: Hashable) -> int:
    return 1 if name == "inputs_embeds" else -1


def _prime_for(model: Any, fewest: int, inputs: dict[Hashable, Tensor]) -> int:
    """One that divides none of the model's sizes."""
    sizes = {n for x in (*model.parameters(), *model.buffers()) for n in x.shape}
    sizes.update(n for name, x in inputs.items() for n in x.select(_axis_of(name), 0).shape)
    sizes.update(
        n
        for module in model.modules()
        for n in vars(module).values()
        if type(n) is int and n > 1000
    )
    sizes.discard(0)
    return next(
        n
        for n in itertools.count(fewest)
        if all(n % k for k in range(2, math.isqrt(n) + 1)) and all(size % n for size in sizes)
    )
