"""The token ids of a calibration, and running a model on them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence, Sized
from typing import Any, TypeVar

import torch
from torch import Tensor

from fewbits._errors import FewbitsError

WINDOW = 512  # tokens
MAX_WINDOWS = 32
MIN_TOKENS = 32
MAX_TOKENS = 2**16  # of ids that are given as such. Memory holds one layer's work on them all

_MAX_CHARACTERS = 2**20  # that are tokenized. A longer text is sampled first
_EXCERPT = 2**12

# Each batch has a thread, which on a GPU has a workspace of cuBLAS's.
_MAX_BATCHES = {"cpu": 32}
_MAX_GPU_BATCHES = 8

Samples = Sequence[Sequence[int]]
Run = TypeVar("Run", bound=Sized)


def require_text(model: Any, asker: str) -> None:
    if "input_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError(
            f"{asker} runs the model on text, but {type(model).__name__} takes no text: its input "
            f"is {model.main_input_name}"
        )


def windows(model: Any, tokenizer: Any, texts: Sequence[str]) -> Samples:
    """Token ids, spread evenly over the texts if there are too many."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or WINDOW
    length = min(WINDOW, tokenizer.model_max_length, longest if longest > 0 else WINDOW)
    if sum(map(len, texts)) > _MAX_CHARACTERS:
        excerpts = [text[i : i + _EXCERPT] for text in texts for i in range(0, len(text), _EXCERPT)]
        texts = thinned(excerpts, _MAX_CHARACTERS)
    before, after = special_tokens(tokenizer)
    step = max(length - len(before) - len(after), 1)
    found = [
        [*before, *ids[first : first + step], *after]
        for ids in tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        for first in range(0, len(ids), step)
    ]
    picked = thinned(found, MAX_WINDOWS * WINDOW)
    tokens = sum(map(len, picked))
    if tokens < MIN_TOKENS:
        raise ValueError(
            f"the calibration text has {tokens} tokens but needs {MIN_TOKENS}; thousands are best"
        )
    return picked


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that it puts before a text, and after it."""
    whole, bare = (tokenizer("a", add_special_tokens=each)["input_ids"] for each in (True, False))
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def thinned(samples: Sequence[Run], size: int) -> list[Run]:
    """Evenly spaced ones, of about that length in all."""
    count = min(len(samples), max(size * len(samples) // max(sum(map(len, samples)), 1), 1))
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
