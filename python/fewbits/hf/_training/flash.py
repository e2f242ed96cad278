"""Windows, packing, sinks and soft caps, to which PyTorch's public attention gives no fast way.

A sink only adds to the softmax's divisor. So the output is that of plain attention, scaled, and
with that output and the larger divisor, the kernel's own backward pass is right.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fewbits.hf._training.bands import Band
from fewbits.hf._training.formulas import gradients
from fewbits.torch._kernels import in_vectors

aten = torch.ops.aten

_PADDING = 8  # a multiple of which the kernels want, of keys and of a head's elements


def serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """These are (batch, heads, tokens, size), and heads may share keys."""
    if not q.is_cuda or torch.version.hip or q.shape[2] != k.shape[2] or q.shape[3] % _PADDING:
        return False
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, True))


def in_band(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, band: Band, scale: float | None
) -> Tensor:
    return _apply(band, scale, sinks, q, k, v).transpose(1, 2)  # type: ignore[no-any-return]


def _arguments(band: Band, scale: float | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those that the forward and the backward kernel share."""
    if own := band.sequences:
        sizes = own.query_bounds, own.key_bounds, own.longest, own.longest, 0.0, False
        left, right = 0, min(band.window, own.longest) - 1
    else:
        sizes = None, None, band.tokens, band.tokens, 0.0, True  # type: ignore[assignment]
        left, right = (band.window - 1, 0) if band.window < band.tokens else (-1, -1)
    return sizes, {"scale": scale, "window_size_left": left, "window_size_right": right}


def _orders(band: Band) -> list[Tensor | None]:
    """Of q, k and v."""
    own = band.sequences
    return [own.queries, own.keys, own.keys] if own else [None] * 3


def _gathered(x: Tensor, order: Tensor | None) -> Tensor:
    """From (batch, heads, tokens, size) to what the kernels take."""
    if order is None:
        return in_vectors(x).transpose(1, 2)
    return x.transpose(1, 2).flatten(0, 1).index_select(0, order)


def _scattered(x: Tensor, order: Tensor | None, band: Band) -> Tensor:
    """From what the kernels give to (batch, tokens, heads, size)."""
    if order is None:
        return x
    found = x.new_zeros(band.batch, band.tokens, *x.shape[1:])
    found.flatten(0, 1).view(torch.int64).index_copy_(0, order, x.view(torch.int64))
    return found


class _InBand(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, band: Band, scale: Any, sinks: Any, *qkv: Tensor) -> Any:
        (sizes, options), orders = _arguments(band, scale), _orders(band)
        out, logs, *context.draws, _ = aten._flash_attention_forward.default(
            *map(_gathered, qkv, orders), *sizes, False, **options
        )
        if sinks is not None:
            own, logs = logs, torch.logaddexp(logs, sinks.unsqueeze(1))
            out.transpose(-3, -2).mul_(own.sub_(logs).exp_().unsqueeze(-1))
        context.band, context.scale, out = band, scale, _scattered(out, orders[0], band)
        context.save_for_backward(sinks, *qkv, out, logs)
        return out

    @staticmethod
    def backward(context: Any, *grad_out: Tensor) -> Any:
        (sinks, *qkv, out, logs), band = context.saved_tensors, context.band
        if torch.is_grad_enabled():
            given = [x.view_as(x) for x in (*qkv, sinks) if x is not None]
            found = gradients(_by_formulas(band, context.scale, *given), given, grad_out[0], True)
            return None, None, None if sinks is None else found[3], *found[:3]
        (sizes, options), orders = _arguments(band, context.scale), _orders(band)
        gradient, of_sinks = grad_out[0].contiguous(), None
        if orders[0] is not None:
            gradient, out = (x.flatten(0, 1).index_select(0, orders[0]) for x in (gradient, out))
        found = aten._flash_attention_backward.default(
            gradient, *map(_gathered, qkv, orders), out, logs, *sizes, *context.draws, **options
        )
        if context.needs_input_grad[2]:
            shares = (sinks - logs.mT).exp() * (gradient * out).sum(-1, dtype=torch.float32)
            of_sinks = -shares.flatten(0, -2).sum(0).to(sinks.dtype)
        pairs = zip(found, orders, strict=True)
        return None, None, of_sinks, *[_scattered(*pair, band).transpose(1, 2) for pair in pairs]


# Function.apply less its Python wrapper, which serves only torch.func and is slow.
_apply: Any = super(torch.autograd.Function, _InBand).apply


def _by_formulas(
    band: Band, scale: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any = None
) -> Tensor:
    """For second derivatives."""
    mask = band.visible(slice(0, band.tokens))[:, None]
    sinks = q.new_full(q.shape[1:2], -1e3) if sinks is None else sinks
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return with_sinks(scale or q.shape[3] ** -0.5, mask, q, k, v, sinks).transpose(1, 2)


def with_sinks(
    scale: float, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor
) -> Tensor:
    """For any mask. A sink is one more key, with no value, which meets two more elements of each
    query: they are 1, and the key's are the sink's leading and trailing bits."""
    size, heads, more = q.shape[3], q.shape[1], _PADDING
    wanted = sinks.float() / scale
    leading = wanted.to(k.dtype)
    key = torch.stack([leading, (wanted - leading).to(k.dtype)], 1)[:, None]
    key = functional.pad(key, (size, more - 2, 0, more - 1)).expand(len(k), -1, -1, -1)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    k = torch.cat([key, functional.pad(k, (0, more))], 2)
    q, v = functional.pad(q, (0, more), value=1), functional.pad(v, (0, more, more, 0))
    mask = functional.pad(mask if mask.dtype == torch.bool else mask == 0, (more, 0))
    mask[..., 0] = True
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)[..., :-more]


def with_cap(scale: float, cap: float, mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """No kernel of PyTorch has a soft cap. This passes over the scores three times, in their own
    dtype, where transformers does so eight times, some in float32."""
    mask = mask if mask.dtype == q.dtype else mask.clamp(torch.finfo(q.dtype).min).to(q.dtype)
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    shared = q.reshape(len(k), -1, q.shape[3])  # the queries of all the heads that have one key
    with torch._C._DisableAutocast():
        scores = torch.baddbmm(q.new_empty(()), shared, k.mT, beta=0, alpha=scale / cap).tanh_()
        weights = mask.add(scores.view(*q.shape[:3], -1), alpha=cap).softmax(3)
        return torch.bmm(weights.view(scores.shape), v).view(*q.shape[:3], -1)
