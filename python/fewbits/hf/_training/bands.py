"""A causal mask with a window, padding or packing, as the sequences that flash attention takes.

Padding after a sequence is no key, but its queries still see the sequence. Flash attention aligns
the ends of unequal queries and keys, and here their starts must align. So both are reversed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Sequences(NamedTuple):
    """Last token first, and with no query that sees nothing."""

    queries: Tensor  # these two are indices into the flattened batch
    keys: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    longest: int


class Band:
    """A query sees those of its sequence's latest `window` tokens that are keys."""

    def __init__(self, batch: int, tokens: int, window: int, device: torch.device) -> None:
        self.window, self.batch, self.tokens = window, batch, tokens
        self.sequences: Sequences | None = None  # if any row is not just one
        # Of each token: whether it is a key, and whether it sees the one before.
        self._facts = torch.zeros(2, batch, tokens, dtype=torch.bool, device=device)

    def visible(self, queries: slice) -> Tensor:
        """(batch, queries, keys)"""
        is_key, continues = self._facts
        numbers = (is_key > continues).cumsum(1, dtype=torch.int32)
        seen: Tensor = (numbers[:, queries, None] == numbers[:, None]).logical_and_(is_key[:, None])
        return seen.tril_(queries.start).triu_(queries.start - self.window + 1)

    def take_in(self, parts: Iterable[tuple[slice, Tensor]]) -> bool:
        """Whether a mask, given by blocks of queries in order, is one. It waits for the device."""
        matches = []
        for span, part in parts:
            part, later = part[:, 0], slice(max(span.start, 1), span.stop)
            self._facts[0, :, span] = part.diagonal(span.start, 1, 2)
            self._facts[1, :, later] = part.diagonal(span.start - 1, 1, 2)
            matches.append((part == self.visible(span)).all())
        if not torch.stack(matches).all():
            return False
        is_key, continues = self._facts.cpu()
        if is_key.all() and continues[:, 1:].all():
            return True
        if is_key.any():
            self.sequences = self._sequences(is_key.flatten(), (is_key > continues).flatten())
        return self.sequences is not None

    def _sequences(self, is_key: Tensor, starts: Tensor) -> Sequences:
        places = torch.arange(len(is_key), device="cpu")
        latest = places.where(is_key, -1).cummax(0).values
        sees = (places - latest < self.window) & (places - latest <= places % self.tokens)
        numbers = starts.sum() - starts.cumsum(0)
        orders = [places[each].flip(0) for each in (sees, is_key)]
        sizes = [numbers[order].bincount() for order in orders]
        bounds = [functional.pad(each.cumsum(0), (1, 0)).int() for each in sizes]
        queries, keys, *ends = (each.to(self._facts.device) for each in (*orders, *bounds))
        return Sequences(queries, keys, ends[0], ends[1], int(sizes[0].max()))
