"""A step of several tokens of one sequence, which gives the logits after each token of a draft.

It is recorded as a step for a batch, so a token gets just what the step of one token would give it.
Rolling back is not counting the rows that were rejected: the cache ends before their keys, and each
row has its own copy of any recurrent state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._record import sequence
from fewbits._record.graph import Unsupported
from fewbits._record.inputs import SIZE
from fewbits._record.replay import Replay
from fewbits.hf._generation import kv_cache, records, step
from fewbits.hf._generation.records import Record, Shelf
from fewbits.hf._generation.step import POSITIONS, Situation, Step

_STAND_IN_LENGTH = 7  # of the cache that it is recorded on


def record(model: Any, now: Situation, rows: int) -> Record:
    """From a run of its own, which leaves the model and the call as they were."""
    length, shelf = min(_STAND_IN_LENGTH, now.size - 1), Shelf()

    def observe() -> Record | None:
        given = now.given | {now.cache_name: kv_cache.stand_in(now.cache, rows, length)}
        given |= {name: _spread(x[..., -length - 1 :], rows) for name, x in now.growing.items()}
        return step.observe(model, shelf, Situation(model, given, now.cache_name, now.device))[1]

    with records.untouched(model):
        try:
            records.check_model(model)
            found = observe() or observe() or observe()
            if found is None or found.refusal:
                raise Unsupported(found.refusal if found else "it runs a hook or a patch")
            states = kv_cache.states_of(now.cache)
            found.schedule = sequence.in_turn(found.schedule, states)
        except torch.OutOfMemoryError:
            raise
        except records.FAILURES as error:
            return records.refusal(model, None, shelf.tracer, str(error))
    return found


def _spread(tensor: Tensor, rows: int) -> Tensor:
    """A copy for each row. The batch's axis is the last but one."""
    return tensor.repeat_interleave(rows, -2)


class Verifier:
    """It starts from where a step of one token stands, and leaves that step as it is."""

    def __init__(self, record: Record, base: Step, rows: int, device: torch.device) -> None:
        self.record, self._base = record, base
        self.states = {name: x.new_empty(rows, *x.shape[1:]) for name, x in base.states.items()}
        self._inputs = {name: _spread(x, rows) for name, x in base.inputs.items() if name != SIZE}
        self._rows = torch.arange(rows, device=device)[:, None]
        self.replay = Replay(record.schedule, device, self._inputs | self.states | base.caches)
        self.has_run = self.tried_capture = False

    def run(self, tokens: Sequence[int]) -> Tensor:
        """Logits of shape (rows, vocabulary), which the next run overwrites."""
        base, inputs = self._base, self._inputs
        padded = [*tokens, *[tokens[-1]] * (len(self._rows) - len(tokens))]
        for name, spread in inputs.items():
            if name == POSITIONS:
                torch.add(base.inputs[name], self._rows, out=spread)
            elif name == "input_ids":
                spread.copy_(torch.tensor(padded, device="cpu")[:, None])
            else:
                spread.copy_(base.inputs[name])
        if self.states:
            torch._foreach_copy_(self.states_at(0), [*base.states.values()])
        self.replay.run()
        self.has_run = True
        return self.replay.outputs[0]

    def states_at(self, row: int) -> list[Tensor]:
        return [state[row : row + 1] for state in self.states.values()]
