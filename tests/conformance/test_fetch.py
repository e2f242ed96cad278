"""fb_fetch, against a model of its contract."""

import fetch_model
import numpy as np
import pytest
from fewbits import _arrays
from fewbits._calls import memory
from layer_bench import Bench

SIZES = (40000, 16384, 272, 6)  # bytes of an expert in each part


class Fetcher:
    def __init__(self, place, experts, slots):
        if not place.on_gpu:
            pytest.skip("only a GPU fetches")
        self.bench = bench = Bench(place, "float32")
        self.experts, self.count = experts, slots
        self.stacks = [
            _arrays.pinned_empty((experts, size), np.dtype(np.uint8), place.device)
            for size in SIZES
        ]
        for stack in self.stacks:
            stack[...] = bench.random.integers(0, 256, stack.shape, np.uint8)
        self.caches = [bench.put(stack[: max(slots, 1)], np.uint8) for stack in self.stacks]
        self.slots = np.array([*range(slots), *[-1] * (experts - slots)], np.int32)
        self.scores = np.zeros(experts, np.float32)
        self.state, self.loan = self.put_state(0), 0

    def put_state(self, lock):
        return self.bench.put([lock, *self.slots, *self.scores.view(np.int32)], np.int32)

    def draw(self, rows):
        """Some experts are much more likely than others."""
        odds = 1 / np.arange(self.experts, 0, -1)
        return np.cumsum([3, *self.bench.random.multinomial(rows, odds / odds.sum())])

    def run(self, offsets, room):
        bench = self.bench
        outs = [bench.put(np.zeros((room, size)), np.uint8) for size in SIZES]
        fewer, workspace = (bench.blank(n, dtype=np.int32) for n in (room + 1, 6 + 3 * room))
        arrays = zip(self.stacks, self.caches, outs, SIZES, strict=True)
        memory.fetch(
            bench.backend,
            [(s.ctypes.data, bench.at(cache), bench.at(out), n) for s, cache, out, n in arrays],
            0,
            experts=self.experts,
            slots=self.count,
            room=room,
            offsets=0 if offsets is None else bench.at(bench.put(offsets, np.int32)),
            out_offsets=bench.at(fewer),
            state=bench.at(self.state),
            loan=self.loan,
            workspace=bench.at(workspace),
        )
        memory.synchronize(bench.backend, 0)
        return [bench.place.get(out) for out in outs], bench.place.get(fewer)

    def check(self, offsets, room, lock=0):
        outs, fewer = self.run(offsets, room)
        has_cache = self.count and not lock
        copies = fetch_model.choose(offsets, self.slots, self.scores, room, has_cache)
        for out, stack in zip(outs, self.stacks, strict=True):
            assert np.array_equal(out[: len(copies)], stack[[expert for expert, _, _ in copies]])
            assert not out[len(copies) :].any()
        if offsets is not None:
            assert fewer.tolist() == fetch_model.fewer_offsets(offsets, copies, room)
        state = self.bench.place.get(self.state)
        scores = state[1 + self.experts :].view(np.float32)
        np.testing.assert_allclose(scores, self.scores, rtol=1e-6)
        self.scores[:] = scores  # a fused multiply-add rounds once
        assert state[: 1 + self.experts].tolist() == [lock, *self.slots]
        return copies

    def check_cache(self):
        held = np.flatnonzero(self.slots >= 0)
        for cache, stack in zip(self.caches, self.stacks, strict=True):
            assert np.array_equal(self.bench.place.get(cache)[self.slots[held]], stack[held])
        for _, is_intact in self.bench._fences:
            is_intact()


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("experts", "slots"), [(1, 0), (5, 2), (8, 8), (70, 0), (256, 40), (1024, 9)]
)
def test_active_experts_come_and_the_cache_learns(backend, experts, slots):
    fetcher, copies = Fetcher(backend, experts, slots), []
    for rows in (8, 8, 0, 1, 8, 4 * experts, 8, 30, 8):
        copies += fetcher.check(fetcher.draw(rows), min(max(rows, 1), experts))
    fetcher.check(None, experts)
    fetcher.check_cache()
    assert any(to >= 0 for _, _, to in copies) == (0 < slots < experts)
    assert any(source >= 0 for _, source, _ in copies) == (slots > 0)


def test_a_cache_in_use_is_left_alone(backend):
    fetcher = Fetcher(backend, 16, 4)
    fetcher.state = fetcher.put_state(1)
    fetcher.caches = [fetcher.bench.put(np.zeros((4, size)), np.uint8) for size in SIZES]
    fetcher.check(fetcher.draw(200), 16, lock=1)
    assert not any(backend.get(cache).any() for cache in fetcher.caches)


@pytest.mark.sanitizer
def test_a_lent_copy_is_read_in_place_of_the_stack(backend):
    fetcher = Fetcher(backend, 21, 4)
    bench, tags = fetcher.bench, memory.LOAN_TAGS
    others = [255 - stack for stack in fetcher.stacks]
    whole = np.concatenate([np.pad(each.ravel(), (0, -each.size % tags)) for each in others])
    lent = bench.put(whole, np.uint8)
    word = bench.put(np.array([bench.at(lent) + 5], np.uint64).view(np.int32), np.int32)
    fetcher.loan = bench.at(word)
    fetcher.check(None, 21)
    outs, _ = fetcher.run(np.arange(22), 21)
    for out, stack, other in zip(outs, fetcher.stacks, others, strict=True):
        assert np.array_equal(out, np.concatenate([stack[:4], other[4:]]))


def test_wrong_offsets_touch_no_other_memory(backend):
    fetcher = Fetcher(backend, 64, 8)
    fetcher.check(fetcher.draw(500), 3)
    fetcher.run(fetcher.bench.random.integers(-(2**31), 2**31, 65), 3)
    fetcher.slots[:] = backend.get(fetcher.state)[1:65]
    fetcher.check_cache()
