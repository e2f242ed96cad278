"""In a call with labels, has the head's layers return lazy logits, which the loss takes in chunks.

The model's own forward does all the rest, so this knows nothing of soft caps, scales or routers.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fewbits import _patches
from fewbits._arrays.torch_runner import is_observed
from fewbits.hf._inspection import has_global_hooks, is_skippable, package_of
from fewbits.hf._training import layers, lazy, loss
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._weights import product_of

_MARK = "_fewbits_keeps_logits"
_thread = threading.local()


def install(model: Any, keep_logits: bool) -> None:
    if not _layers_of(model):
        if keep_logits:
            return
        raise ValueError(
            "optimize: keep_logits=False needs a causal language model, or another whose head is a "
            f"linear layer over its vocabulary, not a {type(model).__name__}"
        )
    vars(model)[_MARK], kind = keep_logits, type(model)
    if package_of(own := kind.forward) != "fewbits":
        _patches.wrap(kind, "forward", _forward)
        if vars(model).get("_old_forward") == own.__get__(model):  # which accelerate calls
            model._old_forward = kind.forward.__get__(model)


def describe(model: Any) -> list[str]:
    keeps = vars(model).get(_MARK)
    if keeps is None:
        return []
    if reason := next(filter(None, (_obstacle(each, keeps) for each in _layers_of(model))), None):
        return [f"The loss needs all the logits: the head {reason}."]
    end = "the logits only if they are read" if keeps else "no logits are returned with it"
    return [f"The loss is computed in chunks, and {end}."]


def _layers_of(model: Any) -> list[Any]:
    """Those that end in the vocabulary: the head itself, or its base layer and its adapters."""
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # some composite models ask a part that has none
        return []
    modules = head.modules() if isinstance(head, nn.Module) else ()
    found = [each for each in modules if isinstance(each, nn.Linear)]
    return [each for each in found if each.out_features == found[0].out_features]


def _oddity(layer: Any) -> str | None:
    """Why a copy of it, called later on some of the tokens, might not compute what it does now."""
    own = vars(layer)
    if own.get("_is_fsdp_managed_module") or hasattr(own["_parameters"].get("weight"), "ds_id"):
        return "is sharded"
    if "_hf_hook" in own:  # one that only moves the input is harmless
        if getattr(own["_hf_hook"], "offload", True):
            return "is offloaded"
        layer = object.__new__(type(layer))
        vars(layer).update({n: v for n, v in own.items() if n not in ("_hf_hook", "forward")})
    is_quantized = isinstance(layer, QuantizedLinear)
    is_linear = is_quantized or type(layer).forward is nn.Linear.forward
    if has_global_hooks() or not is_skippable(layer) or not is_linear or layer._modules:
        return "has a hook, a parametrization or a forward of its own"
    if is_quantized and product_of(layer).threshold:
        return "looks for LLM.int8's outliers among all tokens"
    return None


def _obstacle(layer: Any, keeps: bool) -> str | None:
    """If no logits are returned, an odd layer can be called itself for each chunk."""
    is_trained = any(each.requires_grad for each in layer.parameters())
    return _oddity(layer) if keeps or is_trained else None


def _forward(own: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    keeps = vars(model).get(_MARK)
    if keeps is None or (keeps and is_observed()):
        return own(model, *arguments, **named)
    given = named
    if len(arguments) > 1:
        given = inspect.signature(own).bind_partial(model, *arguments).arguments | named
    # A subclass's forward may call its parent's, and then needs the logits.
    if given.get("labels") is None or getattr(_thread, "model", None) is model:
        return own(model, *arguments, **named)
    with contextlib.ExitStack() as hooks:
        hooks.callback(setattr, _thread, "model", getattr(_thread, "model", None))
        _thread.model = model
        if not is_observed():
            layers.note_step(model)
        for layer in _layers_of(model):
            if not is_observed() and not _obstacle(layer, keeps):
                _Deferral(layer, keeps, hooks)
        result = own(model, *arguments, **named)
    if keeps:
        return result
    if isinstance(result, tuple):
        return result[0], None, *result[2:]
    return type(result)(**{name: value for name, value in result.items() if name != "logits"})


class _Deferral:
    """Hooks, for this thread's calls of a layer. It runs on one token, which shows its dtype."""

    def __init__(self, layer: Any, keeps: bool, hooks: contextlib.ExitStack) -> None:
        self._keeps, self._is_plain = keeps, not _oddity(layer)
        self._thread = threading.get_ident()
        self._x: Tensor | None = None
        self._hooks = [
            hooks.enter_context(layer.register_forward_pre_hook(self._before, prepend=True)),
            hooks.enter_context(layer.register_forward_hook(self._after)),
        ]

    def _before(self, layer: Any, arguments: tuple[Any, ...]) -> Any:
        x: Any = arguments[0] if len(arguments) == 1 else None
        if threading.get_ident() != self._thread or type(x) is not Tensor or x.ndim < 2:
            return None
        fewest = loss.chunk_rows(layer.out_features, x.device)
        weight = layer._parameters.get("weight")
        if self._keeps and weight is not None and weight.requires_grad:
            fewest = max(fewest, layer.in_features)  # or its copy would outweigh the logits
        if math.prod(x.shape[:-1]) <= fewest or x.device.type not in ("cpu", "cuda", "xpu"):
            return None
        self._x = x
        return x.detach()[(slice(1),) * (x.ndim - 1)]

    def _after(self, layer: Any, _: Any, sample: Tensor) -> Any:
        if threading.get_ident() != self._thread or self._x is None:
            return None
        x, self._x = self._x, None
        for hook in () if self._is_plain else self._hooks:  # each chunk will call the layer itself
            hook.remove()
        return lazy.defer(layer, x, sample, self._is_plain, self._keeps)
