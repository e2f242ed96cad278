"""A decode step on fixed buffers: one token for each sequence in, and the next one's logits out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fewbits._calls.layers import KV_CACHE_FIELDS
from fewbits.hf._generation.program import Program

_LENGTH = KV_CACHE_FIELDS.index("length")


class Step:
    """Whoever builds one sets `body` and `cache_shapes`."""

    body: Callable[[], Tensor]

    def __init__(self, program: Program, batch: int, layers: int) -> None:
        self.program, self.device, self.dtype = program, program.device, program.dtype
        self.cache_shapes: list[tuple[int, int]] = []  # each layer's KV heads, and their size
        self.before: Callable[[], object] | None = None  # work that a graph cannot hold
        self.is_captured = False
        self.tokens = program.buffer("tokens", batch, 1, dtype=torch.int64)
        # All that a step counts up is in one tensor, so that one kernel advances it.
        table = layers * len(KV_CACHE_FIELDS)
        self._state = program.buffer("state", table + 1 + batch, dtype=torch.int64)
        self.caches = self._state[:table].view(layers, -1)  # an fb_kv_cache for each
        self.length, self.positions = self._state[table], self._state[table + 1 :, None]
        self._increments = torch.ones_like(self._state)
        self._increments[:table] = torch.arange(table) % len(KV_CACHE_FIELDS) == _LENGTH

    def point_at(self, caches: Sequence[Sequence[int]], length: int) -> None:
        if len(caches) != len(self.caches):
            raise ValueError(f"the cache has {len(caches)} layers, not {len(self.caches)}")
        fields = [field for cache in caches for field in cache]
        self._state[: len(fields) + 1].copy_(torch.tensor([*fields, length]))

    def run(self, tokens: Tensor) -> Tensor:
        """Logits of shape (batch, vocabulary), which the next run overwrites."""
        self.tokens.copy_(tokens)
        if self.before:
            self.before()
        return self.body() if self.is_captured else self.advance()

    def advance(self) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            logits = self.body()
        self._state += self._increments
        return logits

    def capture(self) -> None:
        """Makes it a CUDA graph, and lets go of the modules that `body` calls.

        Not by torch.cuda.graph, which first collects garbage and empties PyTorch's cache.
        """
        # The trial run needs somewhere to put its keys and values.
        size = len(self.tokens) * max(heads * size for heads, size in self.cache_shapes)
        keys, values = torch.empty(2, size, dtype=self.dtype, device=self.device)
        self.point_at([(keys.data_ptr(), values.data_ptr(), 1, 0, 0, 0)] * len(self.caches), 0)
        self.positions.zero_()
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(stream):
                self.advance()  # cuBLAS sets itself up for a stream at its first use
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    logits = self.advance()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream(self.device).wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return logits

        self.body, self.is_captured = replay, True


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all steps, since cuBLAS keeps 32 MB for each stream that it has seen."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
