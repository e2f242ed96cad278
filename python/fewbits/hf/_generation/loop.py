"""Greedy search and sampling, in place of transformers' loop.

The GPU never waits for the host. As soon as a token is chosen, the step that reads it is queued,
and only then does the host wait to learn whether that token was the last. If it was, one step is
wasted, but no processor, criterion, streamer or random draw ever sees a token past the stop.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import transformers
from transformers.generation import utils

from fewbits._arrays.torch_runner import is_observed
from fewbits._record.graph import Unsupported
from fewbits.hf._generation import cross, kv_cache
from fewbits.hf._generation.chooser import Call, Chooser
from fewbits.hf._generation.records import LOCK
from fewbits.hf._generation.run import drawing_freely
from fewbits.hf._generation.session import Session, cache_name, check_model
from fewbits.hf._generation.speculation import Speculation

_ASYNCHRONOUS = ("cuda",)  # the devices that a step is queued on ahead of time
# These of transformers' callbacks call the user's code, or the model.
_CALL_OUT = (
    transformers.PrefixConstrainedLogitsProcessor,
    transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor,
)


def prepare(model: Any, call: Call) -> Session:
    """All that refuses a whole call, before any of it has been done."""
    config, given = call.generation_config, call.model_kwargs
    for option in ("output_attentions", "is_assistant"):
        if getattr(config, option, False):
            raise Unsupported(f"{option} is set")
    if call.synced_gpus:
        raise Unsupported("synced_gpus is set")
    check_model(model)
    if given.get(cache_name(model)) is None or not given.get("use_cache"):
        raise Unsupported("it uses no cache, or one of the model's own")
    if is_observed() or (model.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        raise Unsupported("it is being compiled, traced or captured")
    kv_cache.check(own := cross.decoder_cache(cache := given[cache_name(model)]))
    has_callbacks = may_change(call) or _is_users(call.streamer)
    if own is not cache and getattr(cache, "_is_user_defined", False) and has_callbacks:
        raise Unsupported("a callback could change the cache of an encoder's positions")
    return Session(model, given, call.limit - call.input_ids.shape[1] - 1)


def _is_users(callback: Any) -> bool:
    """Whether it may look at the cache or change the model."""
    is_theirs = type(callback).__module__.startswith(("transformers.", "fewbits."))
    return callback is not None and (not is_theirs or isinstance(callback, _CALL_OUT))


def may_change(call: Call) -> bool:
    """Whether choosing a token runs the user's code."""
    return any(map(_is_users, (*call.logits_processor, *call.stopping_criteria)))


def generate(model: Any, session: Session, call: Call, drafts: Speculation | None = None) -> Any:
    config, limit, chooser = call.generation_config, call.limit, Chooser(call)
    is_passed = getattr(session.cache, "_is_user_defined", False)
    keeps_cache = is_passed or config.return_dict_in_generate
    chooser_may, streamer_may = may_change(call), _is_users(call.streamer)
    is_watched = is_passed and (chooser_may or streamer_may)
    runs_ahead = model.device.type in _ASYNCHRONOUS
    choosing: Any = contextlib.nullcontext() if chooser_may else LOCK
    with contextlib.ExitStack() as held:
        if chooser_may or streamer_may:
            held.enter_context(drawing_freely())
        held.callback(session.close, keeps_cache)
        if drafts:
            held.callback(drafts.close)
        logits = session.read_prompt(call.input_ids, config)
        while True:
            if is_watched:
                session.show_cache()
            with choosing:
                chooser.choose(logits, drafts.check if drafts else None)
            if chooser_may and not session.is_current():
                session.release()
            ahead = None
            is_plain = runs_ahead and (drafts is None or drafts.rests())
            may_go_on = is_plain and chooser.ids.shape[1] < limit
            if may_go_on and session.may_discard(needs_states=keeps_cache or streamer_may):
                ahead = session.replay(chooser.ids)
            if chooser.is_finished():
                break
            if drafts:
                drafts.note(chooser.last_token())
            if streamer_may and not session.is_current():
                ahead = None
                session.release()
            if ahead is None:
                logits = (drafts or session).advance(chooser.ids)
            else:
                logits = ahead
                session.confirm()
    if call.streamer is not None:
        call.streamer.end()
    if not config.return_dict_in_generate:
        return chooser.ids
    name = "cache" if cache_name(model) == "cache" else "past_key_values"
    hidden = tuple(session.hidden_states) if config.output_hidden_states else None
    fields: dict[str, Any] = {
        "sequences": chooser.ids,
        "scores": chooser.scores,
        "logits": chooser.logits,
        cross.hidden_states_name(model): hidden,
        name: session.cache,
    }
    if not model.config.is_encoder_decoder:
        return utils.GenerateDecoderOnlyOutput(**fields)
    encoded = hidden and session.given["encoder_outputs"].get("hidden_states")
    return utils.GenerateEncoderDecoderOutput(encoder_hidden_states=encoded, **fields)
