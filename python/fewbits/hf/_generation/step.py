"""The record of one decode step, and the buffers on which it is replayed.

A step is what transformers' loop does for each token: `prepare_inputs_for_generation`, and the
model's forward. Its inputs are the last position of each argument that grows.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer
from transformers.utils.generic import ModelOutput

from fewbits._calls.layers import KV_CACHE_FIELDS
from fewbits._record.graph import Kind, Unsupported, leaves
from fewbits._record.inputs import MASK, PADDING, SIZE
from fewbits._record.lengths import Affine, FreeSize
from fewbits._record.past import Entry
from fewbits._record.pieces import replay_of
from fewbits._record.recorder import Recorder
from fewbits.hf._generation import cross, kv_cache, records
from fewbits.hf._generation.doors import Doors, plain_sizes
from fewbits.hf._generation.int8_cache import Int8Layer
from fewbits.hf._generation.records import Observation, Record, Shelf

# What transformers' loop lengthens by one for each token.
GROWING = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")
POSITIONS = "position_ids"
DRAFT_STATES = "draft_states"  # (batch, features, positions), for a draft layer
GROWING += (DRAFT_STATES,)  # type: ignore[assignment]

_ALIGNMENT = 64  # elements
_LENGTH = KV_CACHE_FIELDS.index("length")
_TAKES_TOKENS = "takes several tokens in a step, or changes its cache in its own way"


def forward(model: Any, given: dict[str, Any]) -> Any:
    """transformers' own step."""
    inputs = model.prepare_inputs_for_generation(next_sequence_length=1, **given)
    return model(**inputs, return_dict=True)


class Situation:
    """All that decides which record serves a step, other than the model."""

    def __init__(
        self, model: Any, given: dict[str, Any], cache_name: str, device: torch.device
    ) -> None:
        """`given` has the tokens so far, and the model's other arguments."""
        self.renaming = cross.Renaming(model, given)
        self.given = given = self.renaming.for_decoder(given)
        self.whole_cache, self.device = given[cache_name], device
        self.cache = cross.decoder_cache(self.whole_cache)
        self.cache_name = cache_name
        kv_cache.check(self.cache)
        if torch.is_autocast_enabled(device.type):
            kv_cache.match_dtypes(self.cache)
        self.cross = cross.Cross(given, self.whole_cache, device)
        self.growing = {name: given[name] for name in GROWING if given.get(name) is not None}
        length = kv_cache.length_of(self.cache)
        self.size = given["input_ids"].shape[1] if length is None else length + 1
        mask, positions = given.get("attention_mask"), given.get(POSITIONS)
        if mask is not None and mask.shape != (len(given["input_ids"]), self.size):
            raise Unsupported("its attention_mask does not match its tokens and its cache")
        if given["input_ids"].ndim != 2 or (
            positions is not None and positions.dtype != torch.int64
        ):
            raise Unsupported("its tokens are not a matrix, or its positions not int64")
        self.mask = None if mask is None or mask.all() else mask.to(device)
        shapes = [
            (name, x.shape[:-1], x.dtype, x.shape[-1] == self.size, x.shape[-1] == 1)
            for name, x in self.growing.items()
        ]
        others = records.signature({k: v for k, v in given.items() if k not in self.growing})
        self.key = (
            *shapes,
            others,
            self.mask is None,
            kv_cache.signature(self.cache),
            self.cross.key,
            records.modes_of(device),
        )

    def last_positions(self) -> dict[Hashable, Tensor]:
        return {name: x[..., -1:] for name, x in self.growing.items()}


def observe(
    model: Any, shelf: Shelf, now: Situation, direct: Callable[..., Any] | None = None
) -> tuple[Any, Record | None]:
    """Takes transformers' own step, and gives its outputs with its record.

    `direct` stands in for that step, and takes only the new token.
    """
    observation = Observation(model, shelf, FreeSize(now.size, False), now.device)
    recorder, given, outputs = observation.recorder, dict(now.given), []
    past, states = recorder.past, kv_cache.states_of(now.cache)
    recorder.devices |= records.devices_of(model)
    past.is_padded = now.mask is not None
    kept = [
        x for layer in kv_cache.kv_layers(now.cache).values() for x in (layer.keys, layer.values)
    ]
    for tensor in leaves(Tensor, [kept, [v for k, v in given.items() if k not in now.growing]]):
        past.hide(tensor)
    del kept
    now.cross.label(recorder)
    for name, tensor in now.growing.items():
        given[name] = tensor.to(now.device, copy=True, memory_format=torch.contiguous_format)
        form = Affine(1, 0) if tensor.shape[-1] == now.size else None
        if direct and tensor.shape[-1] == 1:
            recorder.input(name, given[name])
        else:
            past.label_input(name, given[name], form)
    for key, state in states.items():
        recorder.input(key, state)
    updated = _watch_cache(observation.doors, recorder, now.cache)
    attributes = set(vars(now.cache))
    if kv_cache.is_compressed(now.cache):
        recorder.refuse("keeps compressed keys beside its cache")

    def call() -> list[Tensor]:
        named = now.renaming.for_model(given)
        outputs.append(result := direct(**named) if direct else forward(model, named))
        if direct and not _is_usual(result, now):
            recorder.refuse("returns more than its logits, hidden states and cache")
            return []
        return [result.logits[:, -1], *leaves(Tensor, getattr(result, now.renaming.hidden, None))]

    observation.run(call)
    after = kv_cache.states_of(now.cache)
    is_kept = after.keys() == states.keys() and all(
        map(operator.is_, after.values(), states.values())
    )
    is_whole = sorted(updated) == list(kv_cache.kv_layers(now.cache))
    if not (is_kept and is_whole and attributes == set(vars(now.cache))):
        recorder.refuse(_TAKES_TOKENS)
    if {name for name in past.attended if name[0] == "cache"} != {("cache", i) for i in updated}:
        recorder.refuse("keeps keys and values that its attention does not use")
    if any(_reads_tokens(check) for check in recorder.checks):
        recorder.checks.clear()
        recorder.refuse("reads a tensor's value in Python")
    record = observation.conclude(now.key)
    if direct and record and not record.refusal:
        field = _field_of(outputs[0], now.whole_cache)
        record.returns = type(outputs[0]), field, now.cross.passed_on(outputs[0])
    return outputs[0], record


def _field_of(result: Any, cache: Any) -> str | None:
    return next((name for name, value in result.items() if value is cache), None)


def _is_usual(result: Any, now: Situation) -> bool:
    fields = dict(result) if isinstance(result, ModelOutput) else {}
    if "logits" not in fields or fields["logits"].shape[1] != 1:
        return False
    field, hidden = _field_of(result, now.whole_cache), fields.get(now.renaming.hidden, ())
    is_flat = type(hidden) is tuple and all(isinstance(each, Tensor) for each in hidden)
    known = {"logits", now.renaming.hidden, field, *now.cross.passed_on(result)}
    return bool(field) and is_flat and set(result) <= known


def _reads_tokens(check: Any) -> bool:
    """The host knows the positions ahead of time, and nothing else."""
    views = [check.view, *(view for node in check.nodes for view in node.reads)]
    return any(v.buffer.kind is Kind.INPUT and v.buffer.held != POSITIONS for v in views)


def _watch_cache(doors: Doors, recorder: Recorder, cache: Any) -> list[int]:
    """The result gains the index of each layer that is updated."""
    updated: list[int] = []

    def update(
        index: int, _: Any, plain: Any, k: Tensor, v: Tensor, *more: Any, **named: Any
    ) -> Any:
        layer = cache.layers[index]
        with recorder.paused():
            keys, values = plain(k, v, *more, **named)
            is_usual = k.ndim == 4 and k.shape[:3] == v.shape[:3] == (*keys.shape[:2], 1)
        is_alike = keys.dtype == values.dtype and keys.dtype in (torch.float32, k.dtype, v.dtype)
        if not is_usual or index in updated or not is_alike:
            recorder.refuse(_TAKES_TOKENS)
            return keys, values
        is_int8, window = isinstance(layer, Int8Layer), kv_cache.window_of(layer)
        updated.append(index)
        k, v = (x.to(keys.dtype).clone() for x in (k, v))
        entry = Entry(("cache", index), k, v, window, is_int8=is_int8)
        form = Affine(1, 0) if type(layer) in (DynamicLayer, Int8Layer) else None
        recorder.past.label_cache(keys, values, form, entry)
        return keys, values

    def length(_: Any, plain: Any) -> Any:
        with recorder.paused():
            value = int(plain())
        return recorder.length(value, Affine(1, value - recorder.free.value))

    def mask_sizes(_: Any, plain: Any, *arguments: Any) -> Any:
        with recorder.paused():
            return tuple(recorder.length(int(n), None) for n in plain(*plain_sizes(arguments)))

    for index, layer in enumerate(cache.layers):
        own, counts = vars(layer), vars(layer).get("keys") is not None
        if kv_cache.COUNTER in own:
            recorder.ignored.add(recorder.new(own[kv_cache.COUNTER], Kind.CONSTANT).buffer)
        if counts or kv_cache.COUNTER in own:
            doors.open(own, "get_seq_length", layer.get_seq_length, length)
        if counts:
            doors.open(own, "update", layer.update, functools.partial(update, index))
            doors.open(own, "get_mask_sizes", layer.get_mask_sizes, mask_sizes)
    return updated


def changes_model(record: Record) -> bool:
    written = (view.buffer for launch in record.schedule.launches for view in launch.writes)
    return any(buffer.kind is Kind.WEIGHT for buffer in written)


def _in_slabs(like: dict[Hashable, Tensor]) -> tuple[dict[Hashable, Tensor], list[Tensor]]:
    """Empty twins of some tensors. Those of one layout are the rows of one slab."""
    groups = collections.defaultdict(list)
    for name, x in like.items():
        groups[x.shape, torch.empty_like(x, device="meta").stride(), x.dtype, x.device].append(name)
    twins: dict[Hashable, Tensor] = {}
    slabs = []
    for (shape, strides, *_), names in groups.items():
        apart = -(-shape.numel() // _ALIGNMENT) * _ALIGNMENT
        slabs.append(like[names[0]].new_empty_strided((len(names), *shape), (apart, *strides)))
        twins.update(zip(names, slabs[-1], strict=True))
    return {name: twins[name] for name in like}, slabs


class Step:
    """A record on fixed buffers: one token for each sequence in, and the next one's logits out."""

    def __init__(self, record: Record, now: Situation) -> None:
        last, device = now.last_positions(), now.device
        layers = list(kv_cache.kv_layers(now.cache))
        self.states, self._slabs = _in_slabs(kv_cache.states_of(now.cache))
        self.state_bytes = sum(x.nbytes for x in self.states.values())
        self.inputs = {
            name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in last.items()
        }
        # All that a step counts up is in one tensor, so that one kernel advances it.
        table, positions = len(layers) * len(KV_CACHE_FIELDS), last.get(POSITIONS)
        size = table + 1 + (0 if positions is None else positions.numel())
        increments = [int(i >= table or i % len(KV_CACHE_FIELDS) == _LENGTH) for i in range(size)]
        self._counters = counters = torch.zeros(size, dtype=torch.int64, device=device)
        self._increments = counters.new_tensor(increments)
        self._table = counters[:table].view(len(layers), len(KV_CACHE_FIELDS))
        self.caches = {("cache", i): row for i, row in zip(layers, self._table, strict=True)}
        self.inputs[SIZE] = counters[table]
        if positions is not None:
            self.inputs[POSITIONS] = counters[table + 1 :].view(positions.shape)
        read = (view.buffer for launch in record.schedule.launches for view in launch.reads)
        if any(buffer.kind is Kind.INPUT and buffer.held == PADDING for buffer in read):
            self.inputs[PADDING] = counters.new_zeros(len(last["input_ids"]), 1)
        self.cross = now.cross.buffers()
        inputs = self.inputs | self.states | self.caches | self.cross
        self.replay = replay_of(record.schedule, device, inputs)
        self.replay.last = functools.partial(counters.add_, self._increments)
        self.verifiers: dict[int, Any] = {}  # by their rows
        self.changes_model = changes_model(record)
        self.has_run = self.is_halfway = self.tried_capture = False
        self.stream: torch.cuda.Stream | None = None  # on which it may still be running

    def skip(self, steps: int, states: Sequence[Tensor]) -> None:
        """Goes on, or back, by so many steps, to where the recurrent layers have these states."""
        self._counters.add_(self._increments, alpha=steps)
        if states:
            torch._foreach_copy_([*self.states.values()], [*states])

    def reorder(self, order: Tensor) -> None:
        """Each sequence takes the recurrent states of the one that `order` names."""
        for slab in self._slabs:
            slab.copy_(slab[:, order.to(slab.device)])

    def start(self, now: Situation) -> None:
        for name, last in now.last_positions().items():
            self.inputs[name].copy_(last)
        self.inputs[SIZE].fill_(now.size)
        if PADDING in self.inputs and MASK in now.growing:
            self.inputs[PADDING].copy_(now.size - now.growing[MASK].long().sum(1, keepdim=True))

    def point_at(self, caches: Sequence[Sequence[int]]) -> None:
        """It does not wait for the last step. Pageable memory has been read when it returns."""
        rows = torch.tensor(caches, device="cpu").view(self._table.shape)
        self._table.copy_(rows, non_blocking=True)

    def run(self, tokens: Tensor) -> Tensor:
        """Logits of shape (batch, vocabulary), which the next run overwrites."""
        torch.add(tokens, 0, out=self.inputs["input_ids"])  # a kernel starts sooner than a copy
        self.is_halfway = True
        self.replay.run()
        self.has_run, self.is_halfway = True, False
        return self.replay.outputs[0]


def position_checks(record: Record, now: Situation) -> tuple[Callable[[], bool], Tensor | None]:
    """Whether what Python read of the positions still holds, and those positions on the host."""
    if not record.checks.inputs:
        return (lambda: True), None
    positions = now.last_positions()[POSITIONS].to(
        "cpu", copy=True, memory_format=torch.contiguous_format
    )
    return record.checks.bound(positions.device, {POSITIONS: positions}), positions
