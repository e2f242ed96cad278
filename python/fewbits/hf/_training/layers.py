"""Decides at each call how a decoder layer trains, and recomputes it in the same way."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary
from transformers.modeling_layers import GradientCheckpointingLayer

from fewbits import _patches
from fewbits._arrays.torch_runner import is_observed
from fewbits._record.graph import Unsupported, leaves
from fewbits.hf._inspection import LastCall
from fewbits.hf._training import parking, recorded
from fewbits.hf._training.recording import Recorded

_MARK = "_fewbits_layer"  # its value is the number of the model's layers
_FUSED, _OWN = "fused layers", "transformers' own path"


class _History:
    def __init__(self) -> None:
        # For each wrapped forward, the way of each call, by a tensor that it will be given again.
        self.ways: dict[Any, Any] = collections.defaultdict(WeakIdKeyDictionary)
        self.last_call = LastCall(0, "")

    def note(self, path: str) -> None:
        if torch.is_grad_enabled():  # generating in training mode is no step of training
            self.last_call = LastCall.now(path)


_wrapped: set[type] = set()
_originals: dict[Any, Any] = {}  # of the forwards that are wrapped, by their wrappers
_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


def _history_of(module: nn.Module) -> _History:
    return _histories.get(module) or _histories.setdefault(module, _History())


def install(model: Any) -> None:
    for layer in (layers := _layers_of(model)):
        vars(layer)[_MARK], kind = len(layers), type(layer)
        if kind not in _wrapped:
            _wrapped.add(kind)
            own = kind.forward
            _patches.wrap(kind, "forward", _forward)
            _originals[kind.forward] = own
            setattr(kind, parking.FUNCTION, property(_checkpointing, _set_checkpointing))
            # Newer transformers checkpoint in a wrapper, which acts only if it is the outermost.
            kind.__init_subclass__()


def _checkpointing(layer: Any) -> Any:
    """A property, since checkpointing may be enabled at any time."""
    if (own := vars(layer).get(parking.FUNCTION)) is None:
        raise AttributeError(parking.FUNCTION)
    if is_dynamo_compiling() or _MARK not in vars(layer):
        return own
    is_usual = type(own) is functools.partial and own.func is checkpoint and not own.args
    if is_usual and own.keywords == {"use_reentrant": False}:
        own = functools.partial(_checkpoint, own)
    return functools.partial(parking.checkpoint, own, vars(layer)[_MARK])


def _checkpoint(function: Any, run: Any, *arguments: Any, **options: Any) -> Any:
    """A record checkpoints itself, where transformers would give just its forward to `function`."""
    own = _originals.get(run.func) if type(run) is functools.partial else None
    if own is None or options or len(run.args) != 1 or not torch.is_grad_enabled() or is_observed():
        return function(run, *arguments, **options)
    (layer,), named = run.args, run.keywords
    if any(isinstance(each, transformers.Cache) for each in (*arguments, *named.values())):
        return function(run, *arguments)
    way = _choose(own, layer, arguments, named)
    if type(way) is Recorded:
        return way(own, layer, arguments, named, is_checkpointed=True)
    if way is None:
        return function(functools.partial(own, layer, **named), *arguments)
    return function(lambda *given: way(own, layer, given, named), *arguments)


def _set_checkpointing(layer: Any, function: Any) -> None:
    vars(layer)[parking.FUNCTION] = function


def predict(model: Any) -> tuple[bool, str]:
    if _marked(model) and model.device.type in ("cpu", "cuda"):
        return True, f"Training will run {_FUSED} where it can."
    return False, f"Training takes transformers' own path: it has no {_FUSED} on this device."


def note_step(model: Any) -> None:
    """For a model that has no layers to do so."""
    _history_of(model).note("In the last training step, the layers took transformers' own path.")


def last_step(model: Any) -> LastCall | None:
    layers = _marked(model)
    if not layers:
        call = _histories[model].last_call if model in _histories else None
        return call if call and call.text else None
    calls = [_histories[layer].last_call for layer in layers if layer in _histories]
    calls = [call for call in calls if call.text]
    paths = [call.text for call in calls]
    shares = [
        f"{paths.count(path)} of {len(layers)} layers ran {path}" for path in dict.fromkeys(paths)
    ]
    text = f"In the last training step, {'; '.join(shares)}."
    return LastCall(max(calls).order, text) if calls else None


def _marked(model: Any) -> list[Any]:
    return [each for each in model.modules() if _MARK in vars(each)]


def _layers_of(model: Any) -> list[Any]:
    """Those of its language model, but not of an encoder of images or audio."""
    own = {*model.get_decoder().modules()}
    return [
        each
        for each in model.modules()
        if type(each).__name__.endswith("DecoderLayer")
        or (each in own and isinstance(each, GradientCheckpointingLayer))
    ]


def _forward(own: Callable[..., Any], layer: Any, *arguments: Any, **named: Any) -> Any:
    if is_dynamo_compiling() or _MARK not in vars(layer):
        return own(layer, *arguments, **named)
    # Reentrant checkpointing makes its first pass with no gradient.
    if torch.is_grad_enabled():
        way = _as_before(own, layer, arguments, named)
    else:
        way = _choose(own, layer, arguments, named) if layer.training else None
    return own(layer, *arguments, **named) if way is None else way(own, layer, arguments, named)


def _as_before(own: Callable[..., Any], layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
    """Checkpointing must recompute a call as it ran, whatever has changed since.

    It gives the layer the same rotary embedding again, or else the same input.
    """
    ways = _history_of(layer).ways[own]
    sign = next(leaves(Tensor, (named.get("position_embeddings"), arguments[:1])), None)
    if type(sign) is not Tensor:
        return _choose(own, layer, arguments, named)
    if torch._C._current_graph_task_id() == -1 or sign not in ways:
        ways[sign] = _choose(own, layer, arguments, named)
    return ways[sign]


def _choose(own: Callable[..., Any], layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
    if is_observed():
        return None
    try:
        way = recorded.find(own, layer, arguments, named)
    except Unsupported as error:
        way, reason = None, str(error)
    else:
        reason = getattr(way, "reason", "")
    _history_of(layer).note(f"{_OWN}: {reason}" if reason else _FUSED)
    return way
