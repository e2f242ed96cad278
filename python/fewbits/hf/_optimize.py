"""`optimize` and `explain`.

An optimized model only carries marks: its modules and its state_dict stay as they are, so whatever
copies, saves, compiles or offloads a model finds nothing new. The marks are honoured by wrappers on
transformers' classes, which leave every other model alone.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import transformers
from torch import nn
from transformers.generation.utils import GenerationMixin

from fewbits import _checks, _patches
from fewbits.hf._generation import loop
from fewbits.hf._generation.decoder import FUSED, OUT_OF_MEMORY, Calls, Decoder
from fewbits.hf._generation.step import Step
from fewbits.hf._inspection import Unserved
from fewbits.hf._training import layers, loss

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_fewbits_optimized"
_decoders: weakref.WeakKeyDictionary[nn.Module, Decoder] = weakref.WeakKeyDictionary()


def optimize(model: Model, *, keep_logits: bool = True) -> Model:
    """Makes a model generate and train with fused layers and a replayed decode step, where it can.

    Models that fewbits quantizes or loads in `from_pretrained` get this by themselves, unless
    FEWBITS_OPTIMIZE is 0. It may be called again, on a PEFT model too.

    Args:
        model: A transformers model, or a wrapper around one. It is changed in place.
        keep_logits: If False, a call with labels computes its loss in chunks, in far less memory,
            and returns None for its logits.

    Returns:
        The same model.

    Raises:
        TypeError: If there is no transformers model in `model`.

    Examples:
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> model = fb.hf.optimize(model, keep_logits=False)
    """
    keep_logits = _checks.flag("optimize: keep_logits", keep_logits)
    inner = _inner_model("optimize", model)
    vars(inner)[_MARK] = True
    layers.install(inner)
    loss.install(inner, not keep_logits)
    return model


def optimize_by_default(model: nn.Module) -> None:
    """For a model that fewbits has just quantized or loaded."""
    setting = os.environ.get("FEWBITS_OPTIMIZE") or "1"
    if _checks.choice("FEWBITS_OPTIMIZE", setting, ("0", "1")) == "1":
        optimize(model)


def explain(model: nn.Module) -> str:
    """Says what of a model runs fused, what does not, and why.

    Args:
        model: A transformers model, or a wrapper around one.

    Returns:
        A few lines of text for people to read. The last says how the latest call ran.

    Raises:
        TypeError: If there is no transformers model in `model`.

    Examples:
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> report = fb.hf.explain(model)
    """
    inner = _inner_model("explain", model)
    title = type(inner).__name__
    if not vars(inner).get(_MARK):
        return f"{title} is not optimized: call fewbits.hf.optimize(model)."
    decoder = _decoders.setdefault(inner, Decoder())
    lines = [f"{title} is optimized.", *_describe_generation(inner, decoder)]
    lines += [*layers.describe(inner), *loss.describe(inner)]
    if decoder.last_call:
        lines.append(f"The last greedy or sampling call ran {decoder.last_call}.")
    return "\n".join(lines)


def _describe_generation(model: Any, decoder: Decoder) -> list[str]:
    try:
        if not model.can_generate():
            raise Unserved("it does not generate")
        loop.check_model(model)
        with decoder.turn():
            device = decoder.examine(model).device
    except Unserved as reason:
        return [f"Decoding takes transformers' own path: {reason}."]
    lines = [f"Not by {kind}: {reason}." for kind, reason in decoder.refusals.items()]
    if decoder.kind is None:
        return ["Decoding takes transformers' own path.", *lines]
    graph = ", replayed as a CUDA graph" if device.type == "cuda" else ""
    if decoder.kind == FUSED and decoder.left_to_pytorch:
        lines.append(f"Left to their own forward: {', '.join(decoder.left_to_pytorch)}.")
    return [f"Decoding runs {decoder.kind}{graph}.", *lines]


def _inner_model(operation: str, model: object) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise TypeError(
        f"{operation}: model is a {type(model).__name__} but must be a transformers model, or "
        "hold one"
    )


def _sample(own_loop: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    with Calls.one_more(), contextlib.ExitStack() as held:
        if vars(model).get(_MARK):
            call = loop.Call(*arguments, **named)
            if step := _step_for(model, call, held):
                return loop.generate(model, step, call)
        return own_loop(model, *arguments, **named)


def _step_for(model: Any, call: loop.Call, held: contextlib.ExitStack) -> Step | None:
    """Until `held` closes, the step is this call's alone and the weights cannot be freed."""
    decoder = _decoders.setdefault(model, Decoder())
    try:
        held.enter_context(decoder.turn())
        survey, step = loop.prepare(model, decoder, call)
    except (Unserved, *OUT_OF_MEMORY) as error:
        reason = error if isinstance(error, Unserved) else "memory ran out while it was set up"
        decoder.last_call = f"transformers' own path: {reason}"
        return None
    held.callback(survey.held.clear)
    decoder.last_call = f"{decoder.kind}{', replayed as a CUDA graph' * step.is_captured}"
    return step


_patches.wrap(GenerationMixin, "_sample", _sample)
