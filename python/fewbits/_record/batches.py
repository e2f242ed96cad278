"""Native calls on tensors that are new in each run, at the least cost to the host.

A short step of training waits for Python. So consecutive calls form a batch, which asks each tensor
for its address once, and makes one allocation for all that only the batch touches.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fewbits._record.graph import Buffer, Kind
from fewbits._record.launches import Call

if TYPE_CHECKING:
    from fewbits._record.relocatable import Memory, Sized, Step

Field = tuple[Any, Buffer, int]  # points to where an address goes: a buffer's, and so many bytes on

# That a batch allocates, since it frees nothing until its end. On the CPU, a call dwarfs its cost.
_MOST_BYTES = {"cpu": 1 << 20, "cuda": 160 << 20}
_ALIGNMENT = 256


class Bound(NamedTuple):
    call: Call | None
    fields: Sequence[Field]
    moves: Sequence[tuple[Buffer, Buffer]] = ()  # the second of each takes the first's memory

    def buffers(self) -> list[Buffer]:
        return [field[1] for field in self.fields] + [each for pair in self.moves for each in pair]


class Part(NamedTuple):
    work: Any  # a Bound, or a Step
    buffers: Sequence[Buffer]  # all that it touches

    @classmethod
    def of(cls, work: Bound) -> Part:
        return cls(work, work.buffers())


def steps_of(
    sized: Sized, parts: Sequence[Part], given: Collection[Buffer], kept: Collection[Buffer]
) -> Iterator[tuple[Step, list[Buffer]]]:
    """Each with the buffers that are dead after it. Those that are `given` have memory at first."""
    last = {buffer: index for index, part in enumerate(parts) for buffer in part.buffers}
    held, start = set(given), 0
    while start < len(parts):
        stop = _end_of_batch(sized, parts, start, held)
        touched = dict.fromkeys(buffer for part in parts[start:stop] for buffer in part.buffers)
        own = (b for b in touched if b.kind in (Kind.TEMPORARY, Kind.INPUT) and b not in kept)
        dead = [buffer for buffer in own if last[buffer] < stop]
        if type(parts[start].work) is Bound:
            yield _batch(sized, [part.work for part in parts[start:stop]], held, dead), dead
        else:
            yield parts[start].work, dead
        held.update(touched)
        start = stop


def step_of(sized: Sized, work: Bound) -> Step:
    """For a native call alone, which frees nothing."""
    return _batch(sized, [work], set(), [])


def _end_of_batch(sized: Sized, parts: Sequence[Part], start: int, held: set[Buffer]) -> int:
    new: set[Buffer] = set()
    moved: set[Buffer] = set()
    for index, (work, buffers) in enumerate(parts[start:], start):
        if type(work) is not Bound:
            return max(index, start + 1)
        moved.update(pair[1] for pair in work.moves)
        new.update(b for b in buffers if b.kind is Kind.TEMPORARY and b not in held)
        if index > start and sum(map(sized.bytes_of, new - moved)) > _MOST_BYTES[sized.device.type]:
            return index
    return len(parts)


def _batch(sized: Sized, works: Sequence[Bound], held: set[Buffer], dead: list[Buffer]) -> Step:
    names: dict[Buffer, Buffer] = {}  # the last that each one's memory comes to be
    for old, new in reversed([pair for work in works for pair in work.moves]):
        names[old] = names.get(new, new)
    moves: list[Callable[..., None]] = [
        sized.mover(*pair) for pair in names.items() if pair[0] in held
    ]
    taken = held | {new for old, new in names.items() if old in held}
    fields = [(to, names.get(b, b), skip) for work in works for to, b, skip in work.fields]
    buffers, starts, size = dict.fromkeys(field[1] for field in fields), {}, 0
    for buffer in buffers:
        if buffer in dead and buffer not in taken and buffer.kind is Kind.TEMPORARY:
            starts[buffer] = size
            size += -(-sized.bytes_of(buffer) // _ALIGNMENT) * _ALIGNMENT
    scratch = sized.scratch((size,), (1,), torch.uint8)
    tensors = [*(buffer for buffer in buffers if buffer not in starts), *[scratch] * bool(starts)]
    dead[:] = [buffer for buffer in dead if buffer not in starts] + [scratch] * bool(starts)
    places = [
        (to, tensors.index(scratch if b in starts else b), starts.get(b, 0) + skip)
        for to, b, skip in fields
    ]
    calls, check = [work.call for work in works if work.call], sized.backend.check

    def step(memory: Memory, stream: int) -> None:
        for move in moves:
            move(memory)
        addresses = [memory[buffer].data_ptr() for buffer in tensors]
        for to, index, skip in places:
            to[0] = addresses[index] + skip
        for call in calls:
            if status := call(stream):
                check(status)

    return step
