"""`optimize` and `explain`.

An optimized model only carries marks: its modules and its state_dict stay as they are, so whatever
copies, saves, compiles or offloads a model finds nothing new. The marks are honoured by wrappers on
transformers' classes, which leave every other model alone.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable
from types import EllipsisType
from typing import Any, TypeVar

import transformers
from torch import nn
from transformers.generation.continuous_batching.continuous_api import (
    BackgroundThreadStatus,
    ContinuousBatchingManager,
    ContinuousMixin,
)
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.utils import GenerationMixin

from fewbits import _checks, _patches
from fewbits._devices import CPU
from fewbits._errors import BackendError
from fewbits._loader import backend_for
from fewbits._record.graph import Unsupported
from fewbits.hf import _blocks, _hosting, _splitting
from fewbits.hf._generation import (
    batching,
    beams,
    direct,
    drafters,
    int8_cache,
    loop,
    managers,
    report,
    unpaged,
)
from fewbits.hf._generation.chooser import Call
from fewbits.hf._generation.run import drawing_freely
from fewbits.hf._generation.session import Session
from fewbits.hf._generation.speculation import Speculation
from fewbits.hf._inspection import LastCall
from fewbits.hf._training import attention, head, layers, recurrent
from fewbits.torch import _activations

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_fewbits_optimized"
_last_calls: weakref.WeakKeyDictionary[nn.Module, LastCall] = weakref.WeakKeyDictionary()
_wrapped: weakref.WeakSet[type] = weakref.WeakSet()


def optimize(
    model: Model, *, keep_logits: bool = True, activations: str | EllipsisType | None = ...
) -> Model:
    """Makes a model generate from a record of its own forward, and train with fused layers.

    Models that fewbits quantizes or loads in `from_pretrained` get this by themselves, unless
    FEWBITS_OPTIMIZE is 0. It may be called again, on a PEFT model too.

    A model of diffusers gets it only by this call, and then runs its blocks from records.

    Args:
        model: A model of transformers or diffusers, or a wrapper around one. It changes in place.
        keep_logits: A call with labels computes its loss in chunks, and its logits only if they are
            read. If False, it returns None for them.
        activations: "int8" or "fp8" rounds the inputs of its quantized layers, as
            `fewbits.torch.set_activations` does, and None stops that. Left out, it changes nothing.

    Returns:
        The same model.

    Raises:
        TypeError: If there is no such model in `model`.

    Examples:
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> model = fb.hf.optimize(model, keep_logits=False)
    """
    keep_logits = _checks.flag("optimize: keep_logits", keep_logits)
    inner = _inner_model("optimize", model)
    if activations is not ...:
        _activations.assign("optimize", inner, activations)
    vars(inner)[_MARK] = True
    if _blocks.is_of_diffusers(inner):
        _blocks.install(inner)
        return model
    layers.install(inner)
    attention.install(inner)
    recurrent.install(inner)
    head.install(inner, keep_logits)
    if inner.can_generate() and type(inner) not in _wrapped:
        _wrapped.add(type(inner))
        _patches.wrap(type(inner), "forward", _forward)
    _splitting.tidy_hooks(inner)
    return model


def optimize_by_default(model: nn.Module) -> None:
    """For a model that fewbits has just quantized or loaded."""
    setting = os.environ.get("FEWBITS_OPTIMIZE") or "1"
    if _checks.choice("FEWBITS_OPTIMIZE", setting, ("0", "1")) == "1":
        _leave_cores(optimize(model))


def explain(model: nn.Module) -> str:
    """Says what a call of a model will do, and why. It may run the model on a few tokens.

    Args:
        model: A model of transformers or diffusers, or a wrapper around one.

    Returns:
        A few lines of text for people to read. The last says how the latest call ran.

    Raises:
        TypeError: If there is no such model in `model`.

    Examples:
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> report = fb.hf.explain(model)
    """
    inner = _inner_model("explain", model)
    title = type(inner).__name__
    if not vars(inner).get(_MARK):
        return f"{title} is not optimized: call fewbits.hf.optimize(model)."
    if _blocks.is_of_diffusers(inner):
        replays, lines = _blocks.describe(inner)
        verdict = "is optimized" if replays else "runs no faster"
        return "\n".join([f"{title} {verdict}.", *_activations.describe(inner), *lines])
    decodes, lines = report.predict(inner)
    trains, training = layers.predict(inner)
    verdict = "is optimized" if decodes or trains else "runs no faster: nothing of it can be fused"
    calls = sorted(filter(None, (_last_calls.get(inner), layers.last_step(inner))))
    ends = [call.text for call in calls] or ["It has not generated or trained yet."]
    lines = [*_hosting.describe(inner), *_activations.describe(inner), *lines]
    return "\n".join([f"{title} {verdict}.", *lines, training, *head.describe(inner), *ends])


def _inner_model(operation: str, model: object) -> Any:
    """Of a wrapper that holds both kinds, such as a language model beside a VAE, transformers'."""
    modules = [*model.modules()] if isinstance(model, nn.Module) else []
    own = [each for each in modules if isinstance(each, transformers.PreTrainedModel)]
    others = [*filter(_blocks.is_of_diffusers, modules)]
    if own or others:
        return model if model in others else (own or others)[0]
    raise TypeError(
        f"{operation}: model is a {type(model).__name__} but must be a model of transformers or "
        "diffusers, or hold one. Of a pipeline, pass its `transformer`"
    )


def _forward(own: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    given = direct.decode_step_of(arguments, named)
    if given is None or not vars(model).get(_MARK):
        return own(model, *arguments, **named)
    outputs, reason = direct.forward(own, model, given)
    _last_calls[model] = LastCall.now(report.of_forward(reason))
    return outputs


def _generate(own: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    if vars(model).get(_MARK):
        _last_calls[model] = LastCall.now(report.stepped_aside("it has a loop of its own"))
        _drop_repeated_hooks(model)
    return own(model, *arguments, **named)


def _drop_repeated_hooks(model: Any) -> None:
    """Each enabling of checkpointing, as after each of TRL's rollouts, leaves one more hook that
    makes embeddings require a gradient. One does as much, and lets a record hold."""
    for handle in vars(model).get("_require_grads_hooks") or ():
        hooks = handle.hooks_dict_ref() or {}
        if code := getattr(hooks.get(handle.id), "__code__", None):
            alike = [key for key, hook in hooks.items() if getattr(hook, "__code__", None) is code]
            for key in alike[1:]:
                del hooks[key]


def _sample(own_loop: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    def start() -> tuple[Session, Callable[[], Any]]:
        session = loop.prepare(model, call := Call(*arguments, **named))
        return session, lambda: loop.generate(model, session, call)

    return _decode(model, start, lambda: own_loop(model, *arguments, **named))


def _assisted(own_loop: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    def start() -> tuple[Session, Callable[[], Any]]:
        rest = dict(named)
        sources = {name: rest.pop(name, None) for name in drafters.SOURCES}
        session = loop.prepare(model, call := Call(*arguments, **rest))
        drafter = drafters.drafter_for(model, session, call, sources)
        drafts = Speculation(session, drafter, call.input_ids, call.limit)
        return session, lambda: loop.generate(model, session, call, drafts)

    return _decode(model, start, lambda: own_loop(model, *arguments, **named))


def _beam_search(own_loop: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    def start() -> tuple[Session, Callable[[], Any]]:
        session = beams.prepare(model, call := Call(*arguments, **named))
        return session, lambda: beams.search(own_loop, model, session, call)

    return _decode(model, start, lambda: own_loop(model, *arguments, **named))


def _decode(
    model: Any, start: Callable[[], tuple[Session, Callable[[], Any]]], own_loop: Callable[[], Any]
) -> Any:
    """`start` gives a call's session and its loop, unless that has to be transformers' own."""
    with direct.bypassed():
        if vars(model).get(_MARK):
            try:
                session, run = start()
            except Unsupported as reason:
                _last_calls[model] = LastCall.now(report.stepped_aside(str(reason)))
            else:
                try:
                    return run()
                finally:
                    _last_calls[model] = LastCall.now(report.of_session(session))
        with drawing_freely():
            return own_loop()


def _compute_batch(own: Callable[..., Any], runner: Any, model: Any, batch_data: Any) -> Any:
    if not vars(model).get(_MARK):
        return own(runner, model, batch_data)
    served = batching.Served(model, runner)
    with drawing_freely():
        own(runner, model if served.refusal else served, batch_data)
    text = report.of_forward(served.refusal, "continuous batching")
    if model not in _last_calls or _last_calls[model].text != text:  # a server has no `explain`
        transformers.logging.get_logger("transformers.fewbits").info("fewbits: %s", text)
    _last_calls[model] = LastCall.now(text)
    return None


def _forward_batch(own: Callable[..., Any], runner: Any, model: Any, batch: Any, *more: Any) -> Any:
    """transformers also calls this by itself, to measure a step's memory."""
    needs_masks = getattr(model, _MARK, False)
    return own(runner, model, managers.with_masks(batch) if needs_masks else batch, *more)


def _generate_batch(own: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    is_ours = vars(model).get(_MARK) and unpaged.is_needed(model)
    return (unpaged.generate_batch if is_ours else own)(model, *arguments, **named)


def _make_manager(own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    given = inspect.signature(own).bind(*arguments, **named).arguments
    if vars(model := given["model"]).get(_MARK):
        name = "continuous_batching_config"
        given[name] = managers.settings_for(model, given[name])
    return own(**given)


def _pause(own: Callable[..., Any], status: Any) -> Any:
    batching.note_pause()
    return own(status)


def _start(own: Callable[..., Any], manager: Any) -> Any:
    if vars(manager.model).get(_MARK):
        _leave_cores(manager.model)
    return own(manager)


def _leave_cores(model: Any) -> None:
    """To another thread, as a server or a streamer has for the model."""
    if model.device.type == "cpu":
        with contextlib.suppress(BackendError):  # the first product will say so
            backend_for(CPU).lib.fb_release_team()


_patches.wrap(ContinuousMixin, "generate_batch", _generate_batch)
_patches.wrap(ContinuousBatchingManager, "__init__", _make_manager)
_patches.wrap(ContinuousBatchingIOs, "__init__", managers.make_buffers)
_patches.wrap(ModelRunner, "_forward_process_and_sample", _forward_batch)
_patches.wrap(ContinuousBatchingManager, "start", _start)
_patches.wrap(BackgroundThreadStatus, "pause_and_wait", _pause)
_patches.wrap(ModelRunner, "compute_batch", _compute_batch)
_patches.wrap(GenerationMixin, "generate", _generate)
_patches.wrap(GenerationMixin, "_sample", _sample)
_patches.wrap(GenerationMixin, "_assisted_decoding", _assisted)
_patches.wrap(GenerationMixin, "_prepare_cache_for_generation", int8_cache.prepare_cache)
_patches.wrap(GenerationMixin, "_beam_search", _beam_search)
