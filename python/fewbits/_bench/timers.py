"""Microseconds per call, of a list of calls that differ only in which copy of the data they use."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

Calls = Sequence[Callable[[], object]]

_REPLAYS = 7
_LEAST_CALLS_PER_GRAPH = 8
_GPU_WARMUP_MILLISECONDS = 5.0
# After this much work a GPU is at its power limit, and stays slow for whatever is timed next.
_TIRING_MILLISECONDS = 15.0
_REST_SECONDS = 0.1
_SLOW_PASS_SECONDS = 0.15


def by_clock(calls: Calls, finish: Callable[[], object], seconds: float, each_pass: float) -> float:
    """The best of several passes by the host's clock. `finish` waits for a device."""

    def one_pass(chosen: Calls) -> float:
        start = time.perf_counter()
        for call in chosen:
            call()
        finish()
        return (time.perf_counter() - start) / len(chosen)

    collecting = gc.isenabled()
    gc.disable()
    try:
        each = min(one_pass(calls[:1]), one_pass(calls[-1:]))
        if each * len(calls) > _SLOW_PASS_SECONDS:
            # So slow that shorter passes will do; they still take the copies in turn.
            length = max(1, int(_SLOW_PASS_SECONDS / each))
        else:
            one_pass(calls)
            length = len(calls) * max(1, int(each_pass / each / len(calls)))
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < deadline:
            first = len(times) * length
            times.append(one_pass([calls[(first + i) % len(calls)] for i in range(length)]))
        return min(times) * 1e6
    finally:
        if collecting:
            gc.enable()


class GraphTimer:
    """The median of several replays of a CUDA graph, which leaves the host's time out."""

    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graph = None  # keeps the pool alive from one capture to the next

    def __call__(self, calls: Calls) -> float:
        calls = list(calls) * -(-_LEAST_CALLS_PER_GRAPH // len(calls))
        graph = self._cuda.CUDAGraph()
        self._cuda.synchronize()
        with self._cuda.stream(self._stream):
            calls[0]()  # libraries set a stream up on its first use
            graph.capture_begin(self._pool)
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
            self._graph = graph
            warmups = 1 + int(_GPU_WARMUP_MILLISECONDS / self._replay(graph, 1, 1)[0])
            milliseconds = statistics.median(self._replay(graph, warmups, _REPLAYS))
        if milliseconds * (warmups + _REPLAYS) > _TIRING_MILLISECONDS:
            time.sleep(_REST_SECONDS)
        return milliseconds * 1e3 / len(calls)

    def _replay(self, graph: Any, warmups: int, count: int) -> list[float]:
        events = [self._cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for _ in range(warmups):
            graph.replay()
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return [events[i].elapsed_time(events[i + 1]) for i in range(count)]
