"""Attention by blocks of queries, so that training makes no tokens x tokens matrix.

Each block is a call of the model's own function, with its sinks or its soft cap, on just the keys
that the mask lets it see. The backward pass computes it again. Soft caps, and on a GPU windows,
padding, packing and sinks, take faster functions instead.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from transformers.integrations import sdpa_attention

from fewbits import _patches
from fewbits.hf._generation.doors import without_cudnn
from fewbits.hf._inspection import package_of
from fewbits.hf._training import flash, masks
from fewbits.hf._training.formulas import autocast_as, gradients, own_graph, with_parameters
from fewbits.hf._training.masks import Later, LazyMask, Parts
from fewbits.hf._training.provenance import provenance_of
from fewbits.torch._functions import autocast_dtype

_EAGER = "eager_attention_forward"
# A function that uses only these names cannot know a position, but through its mask.
_BLIND_TO_POSITIONS = {
    *("torch", "nn", "functional", "F", "float32", "float", "dtype", "type", "to", "training"),
    *("matmul", "softmax", "dropout", "tanh", "sigmoid", "logsumexp", "max", "values", "cat"),
    *("transpose", "contiguous", "reshape", "view", "expand", "unsqueeze", "shape", "size"),
    *("repeat_kv", "num_key_value_groups", "head_dim", "sinks"),
}
_OF_SINKS = {"sinks", "sigmoid", "logsumexp", "max", "cat"}
_FEWEST_FOR_CUDNN, _MOST_SHAPES = 256, 4

Attend = Callable[..., Tensor]  # takes the mask, q, k, v and parameters; gives queries along dim 2

_with_cudnn: dict[tuple[int, int], set[torch.Size]] = {}
_signature_of = functools.lru_cache(64)(inspect.signature)


def install(model: Any) -> None:
    masks.install(model)
    if package_of(sdpa_attention.use_gqa_in_sdpa) != "fewbits":
        _patches.wrap(sdpa_attention, "use_gqa_in_sdpa", _shares_keys)
    for name in {type(each).__module__ for each in model.modules()}:
        function = getattr(sys.modules.get(name), _EAGER, None)
        if package_of(function) == "transformers" and _is_blind(function):
            _patches.wrap(sys.modules[name], _EAGER, _eager)


def _shares_keys(own: Any, mask: Any, *rest: Any, **named: Any) -> Any:
    """Under a mask, transformers would copy the keys for each head. A band needs no copy."""
    return type(mask) is LazyMask or own(mask, *rest, **named)


def choosing_kernels(q: object) -> contextlib.AbstractContextManager[None]:
    """cuDNN takes 90 ms to set up for each new shape, so only the first few get it. The answer
    for a shape never changes, since a layer must be recomputed as it ran."""
    if type(q) is not Tensor or not q.is_cuda or q.ndim != 4:
        return contextlib.nullcontext()
    _, heads, tokens, size = q.shape
    known = _with_cudnn.setdefault((heads, size), set())
    if tokens >= _FEWEST_FOR_CUDNN and len(known) < _MOST_SHAPES:
        known.add(q.shape)
    return contextlib.nullcontext() if q.shape in known else without_cudnn(tokens)


def _is_blind(function: Any) -> bool:
    code, rest = function.__code__, inspect.getfullargspec(function).varkw
    reads_rest = rest and any(rest in each.argrepr for each in dis.get_instructions(code))
    return not reads_rest and _BLIND_TO_POSITIONS.issuperset(code.co_names)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, attend: Attend, parts: Parts, *inputs: Tensor) -> Any:
        context.attend, context.parts = attend, parts
        context.autocast = inputs[0].device.type, autocast_dtype(inputs[0])
        context.save_for_backward(*inputs)
        return torch.cat([attend(parts.part(b), *_cut(inputs, b)) for b in parts.blocks], 2)

    @staticmethod
    def backward(context: Any, *grad_result: Tensor) -> Any:
        inputs, parts, is_graphed = context.saved_tensors, context.parts, torch.is_grad_enabled()
        wide = functools.partial(torch.promote_types, torch.float32)
        totals = [torch.zeros_like(x, dtype=wide(x.dtype)) for x in inputs]
        for block in parts.blocks:
            with own_graph(), autocast_as(*context.autocast):
                given = _cut(inputs, block)
                result = context.attend(parts.part(block), *given)
            found = gradients(result, given, grad_result[0][:, :, block.queries], is_graphed)
            for total, gradient in zip(_cut(totals, block), found, strict=True):
                if gradient is not None:
                    total += gradient
        return None, None, *(total.to(x.dtype) for total, x in zip(totals, inputs, strict=True))


def _cut(tensors: Sequence[Tensor], block: masks.Block) -> list[Tensor]:
    q, k, v, *rest = tensors
    views = [q[:, :, block.queries], k[:, :, block.keys], v[:, :, block.keys]]
    return views + [each.view_as(each) for each in rest]


def _fits(mask: object, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """Dropout would draw other numbers in blocks."""
    if type(mask) is not LazyMask or dropout or mask.parts.is_edited():
        return False
    with torch._C.DisableTorchFunctionSubclass():
        device, (*_, queries, keys) = mask.device, mask.shape
    are_plain = all(type(x) is Tensor and x.ndim == 4 and x.device == device for x in (q, k, v))
    return are_plain and (q.shape[2], k.shape[2], v.shape[2]) == (queries, keys, keys)


def _cast(*qkv: Tensor) -> list[Tensor]:
    dtype = autocast_dtype(qkv[0])
    return [x if dtype in (None, x.dtype) else x.to(dtype) for x in qkv]


def _in_band(mask: Any, qkv: Sequence[Tensor], sinks: Any, scale: Any) -> Tensor | None:
    q, k, v = _cast(*qkv) if qkv[0].is_cuda else qkv
    if not flash.serves(q, k, v) or not (band := mask.parts.band) or band.batch != len(q):
        return None
    return flash.in_band(q, k, v, sinks, band, scale)


def _with_sinks(mask: Any, qkv: Sequence[Tensor], sinks: Tensor, scale: float) -> Tensor:
    found = _in_band(mask, qkv, sinks, scale)
    if found is None:
        attend = functools.partial(flash.with_sinks, scale)
        found = _Blocks.apply(attend, mask.parts, *_cast(*qkv), sinks)  # type: ignore[no-untyped-call]
    return found


def _with_cap(mask: Any, qkv: Sequence[Tensor], cap: float, scale: float) -> Tensor:
    attend = functools.partial(flash.with_cap, scale, cap)
    if mask.parts.is_small:
        return attend(mask.values(), *_cast(*qkv))
    return _Blocks.apply(attend, mask.parts, *_cast(*qkv))  # type: ignore[no-any-return,no-untyped-call]


def _cap_of(own: Any, arguments: dict[str, Any]) -> float | None:
    """If that is all that sets the function apart, as for `_sinks_of`."""
    names = own.__code__.co_names
    is_declared = "tanh" in names and _OF_SINKS.isdisjoint(names)
    return arguments.get("softcap") if is_declared else None


def _sinks_of(own: Any, module: Any, options: dict[str, Any]) -> Tensor | None:
    """If those are all that sets the function apart, as transformers tells its other kernels."""
    sinks, names = getattr(module, "sinks", None), own.__code__.co_names
    is_declared = options.get("s_aux") is not None and "sinks" in names and "tanh" not in names
    is_plain = type(sinks) in (Tensor, torch.nn.Parameter) and is_declared
    return sinks if is_plain and sinks.is_cuda and sinks.ndim == 1 else None  # type: ignore[union-attr]


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any
) -> Tensor | None:
    """Takes the arguments of PyTorch's function. None if that should take them as they are."""
    if rest or type(attn_mask) is not LazyMask:
        return None
    fits = _fits(attn_mask, query, key, value, options.get("dropout_p", 0))
    fits = fits and not options.get("is_causal")
    found = _in_band(attn_mask, (query, key, value), None, options.get("scale")) if fits else None
    if found is not None:
        return found
    if options.pop("enable_gqa", False):  # with a mask, it would rule out the fused kernels
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))

    def attend(mask: Tensor, *qkv: Any) -> Tensor:
        return functional.scaled_dot_product_attention(*qkv, attn_mask=mask, **options)  # type: ignore[misc]

    if not fits or attn_mask.parts.is_small:
        return attend(attn_mask.values(), query, key, value)
    return _Blocks.apply(attend, attn_mask.parts, query, key, value)  # type: ignore[no-any-return,no-untyped-call]


def _eager(own: Any, *arguments: Any, **named: Any) -> Any:
    if is_dynamo_compiling() or not any(
        type(each) is LazyMask for each in (*arguments, *named.values())
    ):
        return own(*arguments, **named)
    bound = _signature_of(own).bind(*arguments, **named)
    bound.apply_defaults()
    # What the backward pass keeps must not hold q, k or v, which checkpointing wants to free.
    (module, q, k, v, mask, *settings), options = bound.args, bound.kwargs
    is_plain = not any(isinstance(each, Tensor) for each in [*bound.arguments.values()][5:])
    dropout = bound.arguments.get("dropout", 0) if module.training else 0
    if not is_plain or not _fits(mask, q, k, v, dropout) or provenance_of(own).stranger:
        return own(*arguments, **named)
    sinks = cap = None
    if scale := bound.arguments.get("scaling", 0):
        sinks, cap = _sinks_of(own, module, options), _cap_of(own, bound.arguments)
    if sinks is None and not cap and mask.parts.is_small:
        return own(*arguments, **named)
    trained = {n: p for n, p in module._parameters.items() if p is not None and p.requires_grad}
    state = with_parameters(module, dict(module._parameters))
    samples = [v.new_empty(0)]  # for the dtype of the weights

    def attend(mask: Tensor, q: Tensor, k: Tensor, v: Tensor, *parameters: Tensor) -> Tensor:
        twin = with_parameters(
            state, state._parameters | dict(zip(trained, parameters, strict=True))
        )
        result, weights = own(twin, q, k, v, mask, *settings, **options)
        samples[:] = [weights.new_empty(0)]
        return result.transpose(1, 2)  # type: ignore[no-any-return]

    dtype, has_graph = autocast_dtype(q), torch.is_grad_enabled()

    def weights() -> Any:
        with autocast_as(q.device.type, dtype), torch.set_grad_enabled(has_graph):
            return own(state, q, k, v, mask.values(), *settings, **options)[1]

    if sinks is not None:
        result = _with_sinks(mask, (q, k, v), sinks, scale)
    elif cap:
        result, samples[:] = _with_cap(mask, (q, k, v), cap, scale), [q.new_empty(0)]
    else:
        result = _Blocks.apply(attend, mask.parts, q, k, v, *trained.values())  # type: ignore[no-untyped-call]
    return result.transpose(1, 2).contiguous(), Later.of(
        weights, (*q.shape[:3], k.shape[2]), *samples
    )


LazyMask.attend = staticmethod(sdpa)
