"""The record of reading a prompt into an empty cache, for any number of tokens.

Attention and the cache's own methods are called again in each replay.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
import transformers
from torch import Tensor

from fewbits._record.graph import Unsupported, leaves
from fewbits._record.launches import Given
from fewbits._record.lengths import FreeSize
from fewbits._record.pieces import replay_of
from fewbits._record.recorder import Recorder
from fewbits._record.replay import Replay, bytes_of
from fewbits.hf._generation import kv_cache, records, step
from fewbits.hf._generation.any_length import MOST_BYTES, TOO_LONG, AnyLength, axis_of
from fewbits.hf._generation.doors import plain_sizes
from fewbits.hf._generation.records import Observation, Record, Shelf

_MOST_KEPT_BYTES = 64 << 20  # of a replay's temporaries
# Each gives back its first arguments when the cache is empty, as far as the model can tell.
_CACHE_METHODS = {"update": 2, "update_conv_state": 1, "update_recurrent_state": 1}


class Prompt(AnyLength):
    """A call's prompt. Unsupported if it is of a kind that has no record."""

    def __init__(
        self, model: Any, given: dict[str, Any], cache_name: str, device: torch.device
    ) -> None:
        self._cache_name, self._cache = cache_name, given[cache_name]
        self._held: tuple[Record, Replay] | None = None
        names = [name for name in (*step.GROWING, "inputs_embeds") if given.get(name) is not None]
        inputs: dict[Hashable, Tensor] = {name: given[name] for name in names}
        self._others = {name: value for name, value in given.items() if name not in names}
        if "inputs_embeds" in names:
            self._others["input_ids"] = inputs.pop("input_ids")[:, :0]
        sizes = {tensor.shape[axis_of(name)] for name, tensor in inputs.items()}
        has_more = any(x.numel() for x in leaves(Tensor, self._others))
        if (
            has_more
            or len(sizes) > 1
            or kv_cache.states_of(self._cache)
            or kv_cache.length_of(self._cache)
        ):
            raise Unsupported("it continues a cache, or has more than text")
        if kv_cache.is_compressed(self._cache):
            raise Unsupported("it keeps compressed keys beside its cache")
        kind = records.signature(self._others | {cache_name: None})
        super().__init__(model, inputs, sizes.pop(), kind, device)

    def read(self, record: Record) -> Tensor:
        """The last token's logits, until `release`."""
        nbytes = bytes_of(record.schedule, self.size)[-1]
        if nbytes > MOST_BYTES:
            raise Unsupported(TOO_LONG)
        replay = record.take()
        if replay is None or replay.binding.size != self.size:
            del replay
            with torch.inference_mode(False):
                inputs = {
                    name: torch.empty(x.shape, dtype=x.dtype, device=self._device)
                    for name, x in self._inputs.items()
                }
                replay = replay_of(record.schedule, self._device, inputs, self.size)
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

    def _try(self, record: Record, size: int) -> None:
        Prompt(self._model, self._stand_in(size), self._cache_name, self._device).read(record)

    def _stand_in(self, size: int) -> dict[str, Any]:
        cache = transformers.DynamicCache(config=self._model.config)
        return self._others | {self._cache_name: cache} | self._stretched(size)

    def _observe(self, shelf: Shelf, size: int) -> Record | None:
        model, given = self._model, self._stand_in(size)
        observation = Observation(model, shelf, FreeSize(size, True), self._device)
        observation.recorder.devices |= records.devices_of(model)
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
        return observation.conclude(self.key)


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
