"""Windows, sinks and soft caps, to which PyTorch's public function of attention gives no way.

A sink only adds to the softmax's divisor. So the output is that of plain attention, scaled, and
with that output and the larger divisor, the kernel's own backward pass is right.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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


def in_window(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int, scale: float | None
) -> Tensor:
    """Each query sees the latest `window` keys, its own among them."""
    return _apply(window, scale, sinks, q, k, v).transpose(1, 2)  # type: ignore[no-any-return]


def _tokens_first(qkv: Sequence[Tensor]) -> list[Tensor]:
    return [in_vectors(x).transpose(1, 2) for x in qkv]


class _Window(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, window: int, scale: Any, sinks: Any, *qkv: Tensor) -> Any:
        tokens = qkv[0].shape[2]
        context.options = {"scale": scale}
        if window < tokens:
            context.options |= {"window_size_left": window - 1, "window_size_right": 0}
        context.sizes = None, None, tokens, tokens, 0.0, True
        out, logs, *context.draws, _ = aten._flash_attention_forward.default(
            *_tokens_first(qkv), *context.sizes, False, **context.options
        )
        if sinks is not None:
            own, logs = logs, torch.logaddexp(logs, sinks.unsqueeze(1))
            out.transpose(1, 2).mul_(own.sub_(logs).exp_().unsqueeze(3))
        context.save_for_backward(sinks, *qkv, out, logs)
        return out

    @staticmethod
    def backward(context: Any, *grad_out: Tensor) -> Any:
        sinks, *qkv, out, logs = context.saved_tensors
        if torch.is_grad_enabled():
            given = [x.view_as(x) for x in (*qkv, sinks) if x is not None]
            found = gradients(_by_formulas(context.options, *given), given, grad_out[0], True)
            return None, None, None if sinks is None else found[3], *found[:3]
        gradient, of_sinks = grad_out[0].contiguous(), None
        found = aten._flash_attention_backward.default(
            gradient,
            *_tokens_first(qkv),
            out,
            logs,
            *context.sizes,
            *context.draws,
            **context.options,
        )
        if context.needs_input_grad[2]:
            along = (gradient * out).sum(3, dtype=torch.float32).mT
            of_sinks = -((sinks[:, None] - logs).exp() * along).sum((0, 2)).to(sinks.dtype)
        return None, None, of_sinks, *[each.transpose(1, 2) for each in found]


# Function.apply less its Python wrapper, which serves only torch.func and is slow.
_apply: Any = super(torch.autograd.Function, _Window).apply


def _by_formulas(options: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any = None) -> Tensor:
    """For second derivatives."""
    heads, tokens = q.shape[1:3]
    mask = q.new_ones(1, 1, tokens, tokens, dtype=torch.bool).tril()
    mask = mask.triu(-options.get("window_size_left", tokens))
    sinks = q.new_full((heads,), -1e4) if sinks is None else sinks
    scale = options["scale"] or q.shape[3] ** -0.5
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return with_sinks(scale, mask, q, k, v, sinks).transpose(1, 2)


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
