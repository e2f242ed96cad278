"""What `explain` says of generation: what a call will do, and what the last one did."""

from __future__ import annotations

import collections
from typing import Any

import torch

from fewbits._record.graph import Unsupported
from fewbits._record.launches import Torch
from fewbits._record.snapshot import Snapshot
from fewbits.hf._generation import direct, records, step
from fewbits.hf._generation.records import Record
from fewbits.hf._generation.session import Session, cache_name, check_model, first_arguments

_OWN = "transformers' own path"
_RECORD = "from a record of its forward"


def stepped_aside(reason: str) -> str:
    return f"The last call of generate took {_OWN}: {reason}."


def of_forward(reason: str | None, call: str = "forward") -> str:
    return f"The last call of {call} {f'took {_OWN}: {reason}' if reason else f'ran {_RECORD}'}."


def of_session(session: Session) -> str:
    refusal = session.refusal
    if session.record is None:  # it may have had no step to take
        refusal = refusal or session.doubt or session.prompt_refusal
    if refusal:
        return stepped_aside(refusal)
    is_captured = session.record and session.was_captured
    text = f"The last call of generate ran {_RECORD}{', as a CUDA graph' * bool(is_captured)}"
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
        records.check_model(model)
        with records.LOCK, direct.bypassed():
            record = _record_of(model)
        if record and record.refusal:
            raise Unsupported(record.refusal)
    except Unsupported as reason:
        return False, [f"Decoding takes {_OWN}: {reason}."]
    if record is None:
        doubt = "its hooks and patches only compute"
        if _needs_a_call(model):
            doubt = "its forward allows one, as the first call will show"
        return True, [f"Decoding will run {_RECORD}, if {doubt}."]
    launches = record.schedule.launches
    lines = [f"Decoding runs {_RECORD}, in {len(launches)} launches."]
    if left := collections.Counter(each.name for each in launches if isinstance(each, Torch)):
        lines.append(f"Left to PyTorch: {', '.join(f'{n} ({c})' for n, c in left.most_common())}.")
    return True, lines


def _needs_a_call(model: Any) -> bool:
    """With an encoder's input, or on every rank."""
    return bool(model.config.is_encoder_decoder) or records.is_sharded(model)


def _record_of(model: Any) -> Record | None:
    """The latest that holds, or one of a few tokens. None if those take more than tokens to run."""
    if latest := records.of(model).steps.latest():
        return latest
    if _needs_a_call(model) or Snapshot(model, records.new_tracer()).is_foreign:
        return None
    name, ids = cache_name(model), torch.ones(1, 4, dtype=torch.int64, device=model.device)
    given = first_arguments(model, ids[:, :2])
    shelf, found = records.Shelf(), None
    with records.untouched(model):
        inputs = model.prepare_inputs_for_generation(ids[:, :2], is_first_iteration=True, **given)
        outputs = model(**inputs, return_dict=True)
        for length in (3, 4):
            if found is None:
                given = model._update_model_kwargs_for_generation(outputs, given)
                given["input_ids"] = ids[:, :length]
                now = step.Situation(model, given, name, model.device)
                outputs, found = step.observe(model, shelf, now)
    return found
