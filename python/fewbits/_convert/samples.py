"""The token ids of a calibration, and running a model on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._errors import FewbitsError

WINDOW = 512  # tokens
MAX_WINDOWS = 32
MIN_TOKENS = 32
MAX_TOKENS = 2**16  # of ids that are given as such. Memory holds one layer's work on them all

# Each batch has a thread, which on a GPU has a workspace of cuBLAS's.
_MAX_BATCHES = {"cpu": 32}
_MAX_GPU_BATCHES = 8

Samples = Sequence[Sequence[int]]


def windows(model: Any, tokenizer: Any, texts: Sequence[str]) -> Samples:
    """Token ids, spread evenly over the texts if there are too many."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or WINDOW
    length = min(WINDOW, tokenizer.model_max_length, longest if longest > 0 else WINDOW)
    found = tokenizer(
        list(texts), max_length=length, truncation=True, return_overflowing_tokens=True
    )["input_ids"]
    picked = thinned([ids for ids in found if ids], MAX_WINDOWS * WINDOW)
    tokens = sum(map(len, picked))
    if tokens < MIN_TOKENS:
        raise ValueError(
            f"the calibration text has {tokens} tokens but needs {MIN_TOKENS}; thousands are best"
        )
    return picked


def thinned(samples: Samples, tokens: int) -> Samples:
    """Evenly spaced ones, with about so many tokens in all."""
    count = min(len(samples), max(tokens * len(samples) // max(sum(map(len, samples)), 1), 1))
    return [samples[i * len(samples) // count] for i in range(count)]


def batches(samples: Samples, device: torch.device) -> list[Tensor]:
    """Samples shorter than the longest are joined and cut to its length, so none needs padding."""
    length = max(map(len, samples))
    in_turn = sorted(samples, key=lambda sample: len(sample) < length)
    ids = torch.tensor([token for sample in in_turn for token in sample], device=device)
    whole = len(ids) // length * length
    count = min(_MAX_BATCHES.get(device.type, _MAX_GPU_BATCHES), -(-whole // WINDOW))
    rest = [ids[None, whole:]] if whole < len(ids) else []
    return [*ids[:whole].view(-1, length).chunk(count), *rest]


def run(model: Any, ids: Tensor, with_head: bool) -> Any:
    inputs: dict[str, Any] = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.roll(1, 1)
    if getattr(model.config.get_text_config(), "use_cache", False):
        inputs["use_cache"] = False  # or every layer's keys and values would stay
    try:
        return (model if with_head else model.base_model)(**inputs)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise FewbitsError(
            f"calibration could not run {type(model).__name__} on text: {error}"
        ) from error
