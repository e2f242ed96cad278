"""What fewbits_fetch.h specifies, in NumPy. With it, the CPU can stand in for a GPU."""

import ctypes

import numpy as np


def choose(offsets, slots, scores, room, has_cache=True):
    """The copies, as (expert, from slot, to slot). It updates `slots` and `scores`."""
    experts = len(slots)
    rows = np.ones(experts) if offsets is None else np.diff(offsets).astype(np.float32)
    active, before = np.flatnonzero(rows > 0)[:room], slots.copy()
    if not has_cache:
        return [(expert, -1, -1) for expert in active]
    taken = {}
    if offsets is not None:
        gain = np.float32(experts) / np.float32(max(rows.sum(), experts))
        scores[:] = scores * np.float32(63 / 64) + rows * gain
        misses = sorted(np.flatnonzero((rows > 0) & (slots < 0)), key=lambda e: -scores[e])
        idle = sorted(np.flatnonzero((rows <= 0) & (slots >= 0)), key=lambda e: scores[e])
        for miss, victim in zip(misses, idle, strict=False):
            if scores[miss] > scores[victim] and miss in active:
                taken[miss] = slots[miss] = slots[victim]
                slots[victim] = -1
    return [(expert, before[expert], taken.get(expert, -1)) for expert in active]


def fewer_offsets(offsets, copies, room):
    return [offsets[expert] for expert, _, _ in copies] + [offsets[-1]] * (room + 1 - len(copies))


def _at(address, count, dtype=np.int32):
    return np.frombuffer((ctypes.c_char * (4 * count)).from_address(address), dtype)


def fetch(backend, parts, stream, *, experts, room, offsets, out_offsets, state, loan, **_):
    """Stands in for `fewbits._calls.memory.fetch`, on the host's memory."""
    offsets = _at(offsets, experts + 1) if offsets else None
    slots, scores = _at(state + 4, experts), _at(state + 4 + 4 * experts, experts, np.float32)
    copies = choose(offsets, slots, scores, room)
    lent = int(_at(loan, 2, np.uint64)[0]) // 64 * 64 if offsets is not None else 0
    for stack, cache, out, size in parts:
        if lent:
            stack, lent = lent, lent + -(-experts * size // 64) * 64
        for place, (expert, source, to) in enumerate(copies):
            origin = stack + int(expert) * size if source < 0 else cache + int(source) * size
            ctypes.memmove(out + place * size, origin, size)
            if to >= 0:
                ctypes.memmove(cache + int(to) * size, origin, size)
    if offsets is not None:
        _at(out_offsets, room + 1)[:] = fewer_offsets(offsets, copies, room)
