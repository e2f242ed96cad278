"""Attention on transformers' paged cache, as one call of a record.

When each sequence has one new token, a kernel reads the pages in place.
Otherwise each replay calls the cache's `update` again, and then PyTorch's attention for packed
sequences, or the model's own function.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import eager_paged, sdpa_attention

from fewbits._calls.layers import KV_PAGES_FIELDS
from fewbits._record.graph import FLOATS, Unsupported, leaves, mapped
from fewbits._record.inputs import MASK
from fewbits._record.launches import Given
from fewbits._record.recorder import Recorder
from fewbits._record.replay import attention_serves
from fewbits.hf._generation.doors import without_cudnn
from fewbits.hf._generation.managers import window_of, with_masks

BATCH = "batch"  # the name of a replay's Given, which has the model's arguments
# The arguments that say where the sequences lie. Only the cache and attention may read them.
LAYOUT = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("read_index", "write_index", "logits_indices", "logits_processor_args"),
)

_SDPA, _EAGER = sdpa_attention.sdpa_attention_forward, eager_paged.eager_paged_attention_forward
_ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator")


def check(cache: Any) -> None:
    for allocator in cache.cache_allocators.values():
        name = type(allocator).__name__
        if name not in _ALLOCATORS or not hasattr(allocator, "_kv_token_views"):
            raise Unsupported(f"its paged cache has a {name}, and not keys and values by head")


def stand_in(batch: dict[str, Any], size: int) -> dict[str, Any]:
    """A batch of so many sequences of one token, whose keys go to the cache's spare page."""
    cache, starts = batch["cache"], batch["cu_seq_lens_q"]
    starts = torch.arange(size + 1, dtype=starts.dtype, device=starts.device)
    spare = (allocator.write_trash_index for allocator in cache.cache_allocators.values())

    layout = {
        MASK: None,
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": dict.fromkeys(cache.cache_allocators, starts),
        "max_length_q": 1,
        "max_length_k": dict.fromkeys(cache.cache_allocators, 1),
        "read_index": [rows.new_empty(0) for rows in batch["read_index"]],
        "write_index": [starts.new_full((size,), row, dtype=torch.int64) for row in spare],
        "logits_indices": starts[:-1].clone(),
        "logits_processor_args": batch["logits_processor_args"].clone(),
    }
    return with_masks(batch | layout)


class Table:
    """Each layer's fb_kv_pages, as inputs of a record."""

    def __init__(self, cache: Any) -> None:
        self._layers = list(cache.layer_to_allocator)
        shape = len(self._layers), len(KV_PAGES_FIELDS)
        self._table = torch.zeros(shape, dtype=torch.int64, device=cache.device)
        names = (("pages", index) for index in self._layers)
        self.inputs: dict[Hashable, Tensor] = dict(zip(names, self._table, strict=True))
        self._known: dict[Hashable, Tensor] = {}  # a manager takes turns with two sets of buffers
        self._shown: Hashable = None

    def point_at(self, batch: dict[str, Any]) -> None:
        cache, starts = batch["cache"], batch["cu_seq_lens_k"]
        lists = {
            kind: tuple(x.data_ptr() for x in (rows, starts[kind], new_rows))
            for kind, rows, new_rows in zip(
                cache.cache_allocators, batch["read_index"], batch["write_index"], strict=True
            )
        }
        if (shown := (cache.cache_tensor.data_ptr(), *lists.values())) not in self._known:
            allocators = ((index, cache.layer_to_allocator[index]) for index in self._layers)
            rows = [
                [
                    *map(Tensor.data_ptr, allocator._kv_token_views[index]),
                    *lists[allocator.layer_type],
                ]
                for index, allocator in allocators
            ]
            self._known[shown] = self._table.new_tensor(rows).view(self._table.shape)
        if self._shown != shown:
            self._table.copy_(self._known[shown])
            self._shown = shown


class _Update(NamedTuple):
    layer: int
    new: tuple[Tensor, Tensor]
    returned: tuple[Tensor, Tensor]
    changes: dict[str, Any]  # that it makes to the arguments for attention


class Paging:
    """The doors for one run on a stand-in `batch`. `given` is that as the model is to see it."""

    def __init__(self, recorder: Recorder, batch: dict[str, Any], in_place: bool) -> None:
        self._batch, self._in_place = batch, in_place
        self.pending: _Update | None = None
        layout = {name: batch[name] for name in (MASK, *LAYOUT)}
        for tensor in leaves(Tensor, layout):
            recorder.past.hide(tensor)
        self.given = batch | mapped(lambda n: recorder.length(n, None), int, layout)

    def update(
        self, recorder: Recorder, plain: Any, k: Tensor, v: Tensor, layer_idx: int, kwargs: Any
    ) -> Any:
        """It is recorded with the attention that follows."""
        if self.pending or not self._is_unchanged(kwargs):
            recorder.refuse("changes its paged cache in its own way")
        new, changes = (k.clone(), v.clone()), {name: self._batch[name] for name in LAYOUT}
        with recorder.paused():
            keys, values = (x.clone() for x in plain(k, v, layer_idx, changes))
        recorder.past.hide(keys)
        recorder.past.hide(values)
        self.pending = _Update(layer_idx, new, (keys, values), changes)
        return keys, values

    def _is_unchanged(self, named: dict[str, Any]) -> bool:
        return all(named.get(name) is self.given[name] for name in LAYOUT)

    def attention(self, recorder: Recorder, plain: Any, *arguments: Any) -> Any:
        function = plain(*arguments)
        return lambda *arguments, **named: self._attend(recorder, function, *arguments, **named)

    def _attend(
        self,
        recorder: Recorder,
        function: Any,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **named: Any,
    ) -> Any:
        update, self.pending = self.pending, None
        if not (update and update.returned[0] is key and update.returned[1] is value):
            recorder.refuse("attends to something other than what its paged cache returned")
        if not update or recorder.refusal:
            raise Unsupported(recorder.refusal)
        with recorder.paused():
            out = function(module, query, key, value, attention_mask, **named | update.changes)[0]
            out = out.clone(memory_format=torch.contiguous_format)
        allocator = self._batch["cache"].layer_to_allocator[update.layer]
        options = {name: value for name, value in named.items() if name not in LAYOUT}
        kinds = (Tensor, bool, int, float, str, type(None))
        if attention_mask is not _mask_of(self.given, allocator):
            recorder.refuse("attends with a mask of its own")
        elif not self._is_unchanged(named) or not all(
            isinstance(x, kinds) for x in options.values()
        ):
            recorder.refuse("passes an object or a layout of its own to its attention")
        elif self._in_place and _kernel_serves(function, query, key, options):
            sinks = getattr(module, "sinks", None) if function is _EAGER else None
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            fields = {"scale": scale, "sinks": sinks, "cache": ("pages", update.layer)}
            fields |= {"paged": True, "latent": False, "window": 0, "softcap": 0.0, "bias": None}
            rows = [x[0].transpose(0, 1) for x in (query, *update.new)]
            with recorder.paused():
                out = out[0].clone()
            recorder.add("attend", rows, fields, [out])
            return out[None], None
        else:
            operands = Given(BATCH), function, module, update.layer, query, *update.new
            recorder.add(recorder.with_autocast(attend_to_pages), operands, options, [out])
        return out, None


def _mask_of(batch: dict[str, Any], allocator: Any) -> Any:
    mask = batch[MASK]
    return mask[allocator.layer_type] if type(mask) is dict else mask


def _sees_only_its_mask(function: Any, options: dict[str, Any]) -> bool:
    """Whether it is softmax(scale q K^T + mask) V, with any sinks of its module."""
    has_more = options.get("dropout") or options.get("position_bias") is not None
    return function in (_SDPA, _EAGER) and not has_more


def _kernel_serves(function: Any, q: Tensor, k: Tensor, options: dict[str, Any]) -> bool:
    sizes = dict.fromkeys(("head_size", "value_size"), q.shape[-1])
    fits = q.dtype == k.dtype in FLOATS and attention_serves(q.device, **sizes)
    has_scale = not isinstance(options.get("scaling"), Tensor) and options.get("scaling") != 0
    return fits and has_scale and _sees_only_its_mask(function, options)


def attend_to_pages(
    batch: dict[str, Any],
    function: Any,
    module: nn.Module,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    **options: Any,
) -> Any:
    cache, layout = batch["cache"], {name: batch[name] for name in LAYOUT}
    k, v = cache.update(k, v, layer, layout)
    allocator = cache.layer_to_allocator[layer]
    if function is _SDPA and _sees_only_its_mask(function, options) and _has_flash(q, k, v):
        return _attend_packed(q, k, v, layout, window_of(allocator), options.get("scaling"))
    batch.update(with_masks(batch))
    mask = _mask_of(batch, allocator)
    if not (q.is_cpu and _sees_only_its_mask(function, options)):
        with without_cudnn(q.shape[2]):
            return function(module, q, k, v, mask, **options, **layout)[0]
    # The mask hides the sequences from each other, so most of one product would be wasted.
    queries, keys = (
        itertools.starmap(slice, itertools.pairwise(layout[name].tolist()))
        for name in ("cu_seq_lens_q", "cu_seq_lens_k")
    )
    parts = (
        function(module, q[:, :, i], k[:, :, j], v[:, :, j], mask[:, :, i, j], **options)[0]
        for i, j in zip(queries, keys, strict=True)
    )
    return torch.cat([*parts], 1)


def _has_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    flags: Any = torch.backends.cuda
    return q.is_cuda and flags.can_use_flash_attention(
        flags.SDPAParams(q, k, v, None, 0, False, True)
    )


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, layout: dict[str, Any], window: int, scale: float | None
) -> Any:
    """Its causal mask ends at each sequence's last query and last key."""
    rows = (x[0].transpose(0, 1) for x in (q, k, v))
    sizes = (layout[name] for name in LAYOUT[:4])
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    flash = torch.ops.aten._flash_attention_forward
    return flash(*rows, *sizes, 0.0, True, False, scale=scale, **sides)[0][None]
