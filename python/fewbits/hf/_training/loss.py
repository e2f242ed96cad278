"""The language-model loss in chunks of tokens, so that all the logits never exist at once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fewbits import _patches
from fewbits.hf._inspection import package_of

_MARK = "_fewbits_chunks_loss"
_CHUNK_LOGITS = 2**26  # with their float32 copies and gradients, about 1 GB


def install(model: Any, chunks: bool) -> None:
    if not chunks:
        vars(model).pop(_MARK, None)
        return
    is_causal = getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
    if not is_causal or model.config.is_encoder_decoder or "lm_head" not in model._modules:
        raise ValueError(
            f"optimize: keep_logits=False needs a causal language model with an lm_head, not a "
            f"{type(model).__name__}"
        )
    vars(model)[_MARK], kind = True, type(model)
    if package_of(kind.forward) != "fewbits":
        _patches.wrap(kind, "forward", _forward)


def describe(model: Any) -> list[str]:
    state = vars(model).get(_MARK)
    if state is False:
        return ["The loss needs all the logits: the model changes them after its head."]
    return ["The loss is computed in chunks, and no logits are returned with it."] if state else []


class _ChangedLogits(Exception):
    pass


class _Head(nn.Module):
    """Stands in for the head, and passes its input on."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        vars(self)["weight"] = head.weight  # some models ask it for a dtype or a device

    def forward(self, x: Tensor) -> Tensor:
        self.passed = x
        return x


def _forward(own: Callable[..., Any], model: Any, *arguments: Any, **named: Any) -> Any:
    if not vars(model).get(_MARK):
        return own(model, *arguments, **named)
    if inspect.signature(own).bind(model, *arguments, **named).arguments.get("labels") is None:
        return own(model, *arguments, **named)
    # The model's own forward does the rest, such as adding a router's loss.
    twin, head = object.__new__(type(model)), _Head(model.lm_head)
    loss = functools.partial(_loss, model.lm_head, head)
    vars(twin).update(vars(model), _modules=model._modules | {"lm_head": head}, _loss_function=loss)
    try:
        result = own(twin, *arguments, **named)
    except _ChangedLogits:
        vars(model)[_MARK] = False
        return own(model, *arguments, **named)
    if isinstance(result, tuple):
        return tuple(None if each is head.passed else each for each in result)
    return type(result)(**{name: value for name, value in result.items() if name != "logits"})


def _loss(
    head: nn.Module,
    stand_in: _Head,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """It takes the arguments of transformers' ForCausalLMLoss, but the head's input as `logits`."""
    if logits is not stand_in.passed:
        raise _ChangedLogits
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, targets = logits.flatten(0, -2), shift_labels.flatten()

    def summed(x: Tensor, wanted: Tensor) -> Tensor:
        scores = head(x[None])[0].float()
        wanted = wanted.to(scores.device)
        return functional.cross_entropy(scores, wanted, ignore_index=ignore_index, reduction="sum")

    size = max(1, _CHUNK_LOGITS // vocab_size)
    chunks = zip(torch.split(rows, size), torch.split(targets, size), strict=True)
    total = torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
