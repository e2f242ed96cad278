"""`generate_batch` for a model that transformers has no paged cache for, as calls of `generate`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.generation.continuous_batching import cache
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from fewbits.hf._generation import report

_MOST_REQUESTS, _MOST_TOKENS = 64, 1 << 15  # of a call; the tokens are its padded prompts'


def is_needed(model: Any) -> bool:
    config = model.config.get_text_config()
    try:
        cache.group_layers_by_attn_type(config)
    except ValueError:
        return True
    return bool(getattr(config, "num_kv_shared_layers", 0))


class Clock:
    """A streamer that notes when the prompts came, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_batch(
    model: Any,
    inputs: Sequence[Sequence[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    *_: Any,
    max_new_tokens: int | None = None,
    **__: Any,
) -> dict[str, GenerationOutput]:
    """The arguments that are left out are for a manager, and there is none."""
    config, settings = generation_config or model.generation_config, continuous_batching_config
    if getattr(settings, "return_logprobs", False) or getattr(settings, "seed", None) is not None:
        raise ValueError(
            "generate_batch: this model has no paged cache, and so no return_logprobs or seed. "
            "Call generate with output_scores=True, or torch.manual_seed."
        )
    if not all(map(len, inputs)):
        raise ValueError("generate_batch: a prompt has no tokens")
    eos = [] if config.eos_token_id is None else config.eos_token_id
    ends = [token for token in torch.as_tensor(eos).flatten().tolist() if token >= 0]
    suffixes = [*(f"__child#{n}" for n in range((config.num_return_sequences or 1) - 1)), ""]
    results = [
        GenerationOutput(f"req_{index}{suffix}", list(prompt))
        for index, prompt in enumerate(inputs)
        for suffix in suffixes
    ]
    most = getattr(settings, "max_requests_per_batch", None) or _MOST_REQUESTS
    # A model that keeps its state in its own way may let padding into it.
    for batch in _batches(results, most, may_pad=report.predict(model)[0]):
        ids, mask = _padded([each.prompt_ids for each in batch], model.device)
        count = max_new_tokens or config.max_new_tokens
        count = count or model.config.get_text_config().max_position_embeddings - ids.shape[1]
        rows = model.generate(
            ids,
            generation_config=config,
            attention_mask=mask,
            max_new_tokens=count,
            eos_token_id=ends or None,
            pad_token_id=0,
            num_return_sequences=1,
            return_dict_in_generate=False,
            streamer=(clock := Clock()),
        )
        for result, row in zip(batch, rows[:, ids.shape[1] :].tolist(), strict=True):
            length = next((n + 1 for n, token in enumerate(row) if token in ends), len(row))
            result.generated_tokens, result.status = row[:length], RequestStatus.FINISHED
            result.lifespan = clock.times[0], clock.times[length]
            result.timestamps = clock.times[1 : length + 1] if record_timestamps else None
    return {result.request_id: result for result in results}


def _batches(
    results: list[GenerationOutput], most: int, may_pad: bool
) -> Iterator[list[GenerationOutput]]:
    """Prompts of like lengths go together."""
    left = sorted(results, key=lambda each: -len(each.prompt_ids))
    while left:
        width = len(left[0].prompt_ids)
        count = min(most, max(_MOST_TOKENS // width, 1))
        count = sum(may_pad or len(each.prompt_ids) == width for each in left[:count])
        yield left[:count]
        del left[:count]


def _padded(prompts: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """On the left, with its first token, which a repetition penalty has to count anyway."""
    width = max(map(len, prompts))
    ids = [each[:1] * (width - len(each)) + each for each in prompts]
    mask = [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
