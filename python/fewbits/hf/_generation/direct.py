"""One token through a model's forward, from a record, for a user's own loop.

Nothing is held between calls but the room behind the cache, so the caller may do anything with it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fewbits._arrays.torch_runner import is_observed
from fewbits._errors import BackendError
from fewbits._record.graph import Unsupported, leaves
from fewbits._record.replay import backend_of
from fewbits.hf._generation import cross, kv_cache, records, step
from fewbits.hf._generation.records import LOCK, Record, Records
from fewbits.hf._generation.run import NO_MEMORY, OUT_OF_MEMORY, Run, note_loop, record_for
from fewbits.hf._generation.step import Situation

# A model that changes between calls is recorded only this often in so many.
_MOST_MISSES, _PERIOD = 4, 512
_EXPECTED_STEPS = 1 << 20


class _Thread(threading.local):
    is_busy = False


_thread = _Thread()


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """For code that has its own records, or makes one."""
    before, _thread.is_busy = _thread.is_busy, True
    try:
        yield
    finally:
        _thread.is_busy = before


def decode_step_of(arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by name, if the call gives one token to a cache that has some."""
    if torch.is_grad_enabled() or is_observed() or _thread.is_busy or len(arguments) > 1:
        return None
    given = dict(zip(["input_ids"], arguments, strict=False), **named)
    ids = given.get("decoder_input_ids", given.get("input_ids"))
    cache = cross.decoder_cache(given.get(_cache_name(given)))
    if type(ids) is not Tensor or ids.shape[1:] != (1,) or not hasattr(cache, "layers"):
        return None
    is_captured = ids.is_cuda and torch.cuda.is_current_stream_capturing()
    return given if not is_captured and kv_cache.length_of(cache) else None


def _cache_name(given: dict[str, Any]) -> str:
    return next((name for name in kv_cache.NAMES if given.get(name) is not None), "")


def forward(own: Callable[..., Any], model: Any, given: dict[str, Any]) -> tuple[Any, str | None]:
    """The forward's result, and why it did not come from a record, if it did not."""
    kept = records.of(model)
    note_loop()
    with bypassed():
        try:
            now = _situation(model, given)
            with LOCK:
                if (record := record_for(kept.forwards, now)) is None:
                    return _observe(functools.partial(own, model), model, kept, now)
            if record.refusal:
                raise Unsupported(record.refusal)
            kept.misses = 0
            return _replay(record, now), None
        except Unsupported as error:
            reason = str(error)
        return own(model, **given), reason


def _situation(model: Any, given: dict[str, Any]) -> Situation:
    backend_of(device := model.device)
    now = Situation(model, given, _cache_name(given), device)
    others = (x for name, x in now.given.items() if not name.startswith((*step.GROWING, "encoder")))
    if [*leaves(Tensor, [*others])]:
        raise Unsupported("it is given more than tokens, their positions and a mask")
    for name, tensor in now.growing.items():
        if tensor.device != device or (name != "attention_mask" and tensor.shape[-1] != 1):
            raise Unsupported(f"its {name} are on another device, or not of one token")
    return now


def _observe(
    own: Callable[..., Any], model: Any, kept: Records, now: Situation
) -> tuple[Any, str | None]:
    kept.misses += 1
    if (kept.misses - 1) % _PERIOD >= _MOST_MISSES:
        raise Unsupported("the model changes between one call and the next, or cannot be recorded")
    records.check_model(model, may_be_split=True)
    outputs, record = step.observe(model, kept.forwards, now, own)
    if record is None:
        return outputs, "its hooks and patches have not yet been seen to only compute"
    return outputs, kept.forwards.put(record).refusal


def _replay(record: Record, now: Situation) -> Any:
    try:
        run = Run(record, now, _EXPECTED_STEPS)
        logits = run.replay(now.given["input_ids"])
    except OUT_OF_MEMORY as error:
        raise Unsupported(NO_MEMORY) from error
    except BackendError as error:  # the cache has not gained the token
        record.refusal = str(error)
        raise Unsupported(record.refusal) from error
    assert logits is not None
    run.confirm()
    run.loan.leave()
    kind, field, passed_on = record.returns
    fields = {now.renaming.hidden: run.hidden_states(), field: now.whole_cache}
    outputs = kind(logits=logits[:, None].clone(), **fields, **now.cross.fields(passed_on))
    run.step.stream = torch.cuda.current_stream(now.device) if logits.is_cuda else None
    record.idle.append(run.step)
    return outputs
