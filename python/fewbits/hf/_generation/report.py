"""What `explain` says of generation: what a call will do, and what the last one did."""

from __future__ import annotations

import collections
from typing import Any

import torch

from fewbits._record.graph import Unsupported
from fewbits._record.launches import Torch
from fewbits._record.snapshot import Snapshot
from fewbits._record.sources import WithSource
from fewbits.hf._generation import direct, fixed, records, step
from fewbits.hf._generation.records import Record
from fewbits.hf._generation.session import Session, cache_name, check_model, first_arguments

_OWN = "transformers' own path"
_RECORD = "from a record of its forward"


def stepped_aside(reason: str) -> str:
    return f"The last call of generate took {_OWN}: {reason}."


def of_forward(reason: str | None, call: str = "forward") -> str:
    return f"The last call of {call} {f'took {_OWN}: {reason}' if reason else f'ran {_RECORD}'}."


def _where(record: Record | None) -> str:
    return " on a cache of fixed size" * isinstance(record, fixed.FixedRecord)


def of_session(session: Session) -> str:
    refusal = session.refusal
    if session.record is None:  # it may have had no step to take
        refusal = refusal or session.doubt or session.prompt_refusal
    if refusal:
        return stepped_aside(refusal)
    is_captured = session.record and session.was_captured
    text = f"The last call of generate ran {_RECORD}{_where(session.record)}"
    text += ", as a CUDA graph" * bool(is_captured)
    if session.draft_refusal:
        text += f". It checked no more drafts: {session.draft_refusal}"
    elif session.drafts:
        text += ". Of {} drafted tokens, {} were right".format(*session.drafts)
    if session.prompt_refusal:
        return f"{text}. transformers read the prompt: {session.prompt_refusal}."
    return f"{text}."


def predict(model: Any) -> tuple[bool, list[str]]:
    """Whether a plain call will decode from a record, and lines that say how."""
    try:
        if not model.can_generate():
            raise Unsupported("it does not generate")
        check_model(model)
        records.check_model(model, may_be_split=True)
        with records.LOCK, direct.bypassed():
            record = _record_of(model)
        if record and record.refusal:
            raise Unsupported(record.refusal)
    except Unsupported as reason:
        return False, [f"Decoding takes {_OWN}: {reason}."]
    if record is None:
        doubt = "its forward allows one, as the first call will show"
        if _has_foreign_code(model):
            doubt = "its hooks and patches only compute"
        return True, [f"Decoding will run {_RECORD}, if {doubt}."]
    launches = record.schedule.launches
    # A product may take in its source, but only if that is a gate.
    count = sum(1 + (type(each) is WithSource and each.source is not None) for each in launches)
    lines = [f"Decoding runs {_RECORD}{_where(record)}, in at most {count} launches."]
    if left := collections.Counter(each.name for each in launches if isinstance(each, Torch)):
        lines.append(f"Left to PyTorch: {', '.join(f'{n} ({c})' for n, c in left.most_common())}.")
    return True, lines


def _has_foreign_code(model: Any) -> bool:
    return Snapshot(model, records.new_tracer()).is_foreign


def _record_of(model: Any) -> Record | None:
    """The latest that holds, or one of a few tokens. None if those take more than tokens to run."""
    if latest := records.of(model).steps.latest():
        return (fixed.latest(model) if latest.refusal and latest.is_stock else None) or latest
    if model.config.is_encoder_decoder or records.is_sharded(model) or _has_foreign_code(model):
        return None
    ids, shelf = torch.ones(1, 5, dtype=torch.int64, device=model.device), records.Shelf()
    given = first_arguments(model, ids[:, :2])

    def situation(outputs: Any, length: int) -> step.Situation:
        given.update(model._update_model_kwargs_for_generation(outputs, given))
        named = given | {"input_ids": ids[:, :length]}
        return step.Situation(model, named, cache_name(model), model.device)

    with records.untouched(model):
        try:
            named = model.prepare_inputs_for_generation(
                ids[:, :2], is_first_iteration=True, **given
            )
            outputs = model(**named, return_dict=True)
        except (ValueError, TypeError):  # it needs an image, say
            return None
        for length in (3, 4):
            outputs, found = step.observe(model, shelf, now := situation(outputs, length))
            if found and found.refusal and fixed.may_serve(model, found, now):
                return fixed.record_for(model, situation(outputs, length + 1)) or found
            if found:
                break
    return found
