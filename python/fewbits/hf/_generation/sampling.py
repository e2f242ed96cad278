"""Draws tokens as transformers would under the same seed, and after a draft."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fewbits._calls import layers
from fewbits._record.replay import backend_of, stream_of

_TINY = 1e-20  # two distributions that differ only by rounding may leave no residual
# In transformers' order, with each one's field of fb_sampling.
_CUTS = {
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


class Draft(NamedTuple):
    token: int
    odds: Tensor | None = None  # (1, vocabulary): what it was drawn from, if it was drawn


class Check(NamedTuple):
    """How far the loop is in the logits of a step that checks a draft."""

    logits: Tensor
    row: int
    draft: Draft | None  # for the token that this row chooses


class Cuts:
    """The last of some processors, as far as one kernel can apply them while it draws."""

    def __init__(self, processors: Sequence[Any]) -> None:
        self._fields: dict[str, Any] = {"top_p": 1.0}
        self.first = len(processors)
        for kind, field in reversed(_CUTS.items()):
            last = processors[self.first - 1] if self.first else None
            if type(last) is kind and _is_usual(last):
                self._fields[field] = getattr(last, field)
                self.first -= 1

    def draw(self, scores: Tensor) -> Tensor:
        """-1 for a row that is no distribution. The noise is what torch.multinomial draws."""
        scores, backend = scores.float().contiguous(), backend_of(scores.device)
        tokens = scores.new_empty(len(scores), 1, dtype=torch.int64)
        noise, (rows, cols) = torch.empty_like(scores).exponential_(), scores.shape
        fields = self._fields | {"rows": rows, "cols": cols, "tokens": tokens.data_ptr()}
        fields |= {"scores": scores.data_ptr(), "noise": noise.data_ptr()}
        fields["top_k"] = min(fields.get("top_k", 0), cols)
        backend.check(layers.bind(backend, "sample", fields)(stream_of(backend)))
        return tokens


def _is_usual(cut: Any) -> bool:
    is_stock = type(cut).__call__.__globals__["__name__"].startswith("transformers.")
    return bool(is_stock and cut.filter_value == -math.inf and cut.min_tokens_to_keep == 1)


def given(odds: Tensor, draft: Draft | None) -> Tensor:
    """Speculative sampling: odds that favour the draft, and that average to `odds` over drafts."""
    if draft is None or draft.odds is None:
        return odds
    kept = (odds[:, draft.token] / draft.odds[:, draft.token]).clamp(max=1)
    rest = (odds - draft.odds).clamp(min=0) + odds * _TINY
    rest *= (1 - kept) / rest.sum()
    rest[:, draft.token] += kept
    return rest
