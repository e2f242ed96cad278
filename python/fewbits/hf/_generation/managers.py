"""How transformers' continuous batching is set up for a model that a record will serve.

Left alone, it either turns to FlashAttention in CUDA graphs of its own, or builds a mask of all the
tokens by all the positions on each step. A record needs neither.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import cache, utils

from fewbits._record.graph import Unsupported
from fewbits._record.inputs import MASK
from fewbits._record.replay import backend_of
from fewbits.hf._generation import records

_WITHOUT_MASKS = "_fewbits_without_masks"
# By any of these, the user asks for transformers' graphs or for compiling.
_OWN_WAYS = (
    *("q_padding_interval_size", "kv_padding_interval_size", "max_blocks_per_request"),
    *("default_compile_level", "varlen_compile_config", "decode_compile_config"),
)


def settings_for(model: Any, settings: Any) -> Any:
    """A manager's ContinuousBatchingConfig."""
    if any(settings.cuda_graph_booleans) or any(getattr(settings, n, None) for n in _OWN_WAYS):
        return settings
    if not _may_be_served(model):
        return settings
    settings = copy.copy(settings)
    settings.auto_switch_to_flash = False
    if settings.use_async_batching is None:
        settings.use_async_batching = model.device.type == "cuda"
    setattr(settings, _WITHOUT_MASKS, True)
    return settings


def _may_be_served(model: Any) -> bool:
    try:
        backend_of(model.device)
        records.check_model(model)
    except Unsupported:
        return False
    config = model.config.get_text_config()
    is_usual = config._attn_implementation in ("sdpa", "eager", "paged|eager")
    is_usual &= not any(getattr(config, n, None) for n in ("kv_lora_rank", "compile_config"))
    updates_first = hasattr(cache, "hook_cached_tensor_meta")  # and does not leave it to attention
    return is_usual and updates_first and not records.is_sharded(model)


def make_buffers(own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """For ContinuousBatchingIOs, which has masks if it knows the attention to need them."""
    given = inspect.signature(own).bind(*arguments, **named).arguments
    if hasattr(given.get("continuous_batching_config"), _WITHOUT_MASKS):
        given["config"] = copy.copy(given["config"])
        vars(given["config"])["_attn_implementation_internal"] = None
    return own(**given)


def with_masks(batch: dict[str, Any]) -> dict[str, Any]:
    """A step's arguments, as they would be if no masks had been left out."""
    pages, starts = batch["cache"], batch["cu_seq_lens_q"]
    if batch[MASK] is not None or not utils.attn_mask_is_needed(pages.config):
        return batch
    queries, masks = starts.tolist(), {}
    for kind, allocator in pages.cache_allocators.items():
        keys = batch["cu_seq_lens_k"][kind].tolist()
        new, read = (len(batch[name][allocator.index]) for name in ("write_index", "read_index"))
        lowest = torch.finfo(pages.dtype).min
        masks[kind] = starts.new_full((1, 1, new, read or new), lowest, dtype=pages.dtype)
        utils.build_attention_mask(masks[kind], queries, keys, window_of(allocator) or 1)
    return batch | {MASK: masks if len(masks) > 1 else masks[kind], "is_causal": False}


def window_of(allocator: Any) -> int:
    return int(getattr(allocator, "sliding_window", 0))
