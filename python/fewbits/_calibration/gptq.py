"""Rounds a weight column by column, letting later columns make up for the errors of earlier ones.

With H the Hessian (the sum of x xT over a layer's inputs) and E the weight's error, the output's
squared error is the trace of E H ET. Write H = M MT with M upper triangular: it is then the squared
norm of E M, whose column j depends only on columns 0 to j of E. So each column in turn is rounded
to make its own term small, as in GPTQ. The scales are fixed first, so only codes change and any
layout works.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fewbits import _tensor
from fewbits._formats.catalog import codes_of
from fewbits._ops import codec, repack
from fewbits._tensor import QuantizedTensor

_PANEL = 64  # columns whose errors reach the rest in one matrix product
_CHUNK = 2**26  # elements that are rounded together, each in several float32 copies
# Correlations measured on few tokens are partly noise, so they are shrunk towards none.
_LEAST_SHRINKAGE = 0.05
_SHRINKAGE_PER_COLUMN_PER_TOKEN = 0.5
# No input counts for less than this share of the typical one: other text may excite it.
_FLOOR = 0.01


class Feedback(NamedTuple):
    """M for each of B matrices, as `carry * pivots`, with its columns in `order`."""

    order: Tensor  # (B, K)
    carry: Tensor  # (B, K, K), with ones on the diagonal
    pivots: Tensor  # (B, K)

    @property
    def importance(self) -> Tensor:
        """What is left of each column's weight in the error, once the others have helped it."""
        return torch.empty_like(self.pivots).scatter_(1, self.order, self.pivots.square())


def floored(squares: Tensor) -> Tensor:
    typical = squares.median(-1, keepdim=True).values
    typical = typical.where(typical > 0, squares.mean(-1, keepdim=True))
    return squares + _FLOOR * typical.where(typical > 0, 1)


def feedback(hessians: Tensor, tokens: Tensor) -> Feedback:
    """`hessians` (B, K, K) is each H, as measured over `tokens` (B,) inputs."""
    diagonal = floored(hessians.diagonal(0, 1, 2))
    order = diagonal.argsort(dim=1, descending=True, stable=True)  # the weightiest get most help
    # In reverse order, a Cholesky factor is M upside down.
    backwards = order.flip(1)
    norms = diagonal.gather(1, backwards).sqrt()
    factor = hessians.gather(1, backwards[:, :, None].expand_as(hessians))
    factor = factor.gather(2, backwards[:, None].expand_as(hessians))
    factor.div_(norms[:, None]).div_(norms[:, :, None])
    noise = _SHRINKAGE_PER_COLUMN_PER_TOKEN * order.shape[1] / tokens.clamp(min=1)
    factor.diagonal(0, 1, 2).copy_(1 + _LEAST_SHRINKAGE + noise[:, None])
    factor = torch.linalg.cholesky(factor)
    factor = factor.mul_(norms[:, :, None]).flip(1, 2)
    pivots = factor.diagonal(0, 1, 2).clone()
    return Feedback(order, factor.div_(pivots[:, None]), pivots)


def rounded(
    q: QuantizedTensor,
    values: Tensor,
    feedback_of: Callable[[slice], Feedback],
    inputs_first: bool = False,
) -> QuantizedTensor:
    """`q`, which holds `values` in up to 4 bits or one of GGUF's types, with better codes.

    Args:
        values: A matrix (N, K) or a stack (E, N, K). With `inputs_first`, a stack (E, K, N).
        feedback_of: For a range of a stack's matrices. A lone matrix has one for all its rows.
    """
    if q._layout.spec.is_narrow:
        return repack.narrowed(rounded(_tensor.widened(q), values, feedback_of, inputs_first))
    spec, is_stack = q._layout.spec, values.ndim == 3
    code_of = {level: code % 256 for level, code in sorted(codes_of(spec).items())}
    levels = torch.tensor([*code_of], dtype=torch.float32, device=values.device)
    code_of_rank = torch.tensor([*code_of.values()], device=values.device)
    top, zero = (_filled(q, code_of.get(level, 0)) for level in (max(code_of), 0))
    codes = torch.empty_like(values, dtype=torch.uint8, memory_format=torch.contiguous_format)
    width = values.shape[1 if inputs_first else -1]
    step = max(_CHUNK // max(values[0].numel(), is_stack * width**2), 1)

    def columns(part: Tensor) -> Tensor:
        return part if inputs_first else part.mT if is_stack else part.mT[None]

    for first in range(0, len(values), step):
        part = slice(first, first + step)
        order, carry, _ = feedback_of(part)
        at = torch.arange(len(order), device=order.device)[:, None], order
        aims = columns(values[part])[at].float().contiguous()
        scales = columns(codec.dequantize(top[part], dtype=torch.float32))[at].contiguous()
        if spec.zero_points or spec.mins:
            offsets = columns(codec.dequantize(zero[part], dtype=torch.float32))[at]
            aims, scales = aims.sub_(offsets), scales.sub_(offsets)
        ranks = _round(aims, scales.div_(levels[-1]), carry, levels)
        columns(codes[part])[at] = code_of_rank.to(torch.uint8)[ranks.int()]
    if spec.permuted:
        codes = codes[:, q._parts["positions"].argsort()].contiguous()
    if spec.bits == 8:
        return _with_codes(q, codes.view(q._parts["codes"].dtype))
    codes = codes.view(-1)
    if len(codes) % 2:
        codes = torch.cat([codes, q._parts["codes"].view(-1)[-1:] & 15])
    high, low = (0, 1) if spec.codes == "high_nibble_first" else (1, 0)
    return _with_codes(q, codes[high::2] << 4 | codes[low::2])


def _with_codes(q: QuantizedTensor, codes: Tensor) -> QuantizedTensor:
    return _tensor.from_parts(q._layout, q._parts | {"codes": codes})


def _filled(q: QuantizedTensor, code: int) -> QuantizedTensor:
    """Decoding it shows each element's scale, as stored."""
    return _with_codes(
        q,
        torch.full_like(q._parts["codes"], code << 4 | code if q._layout.spec.bits == 4 else code),
    )


def _round(columns: Tensor, scales: Tensor, carry: Tensor, levels: Tensor) -> Tensor:
    """Of (B, K, N). Column j aims off by carry[:j, j] @ errors[:j], and replaces itself with its
    error. That takes five launches, and nothing waits for a GPU."""
    bounds = (levels[1:] + levels[:-1]) / 2
    ranks = torch.empty_like(columns, dtype=torch.uint8)
    for first in range(0, columns.shape[1], _PANEL):
        panel = slice(first, first + _PANEL)
        aims = torch.baddbmm(columns[:, panel], carry[:, :first, panel].mT, columns[:, :first])
        each = (torch.split(t, 1, 1) for t in (aims, columns[:, panel], scales[:, panel]))
        shares, found = carry[:, panel, panel, None].unbind(1), []
        for aim, column, scale, share in zip(*each, shares, strict=True):
            found.append(torch.bucketize(aim / scale, bounds))  # any rank suits a scale of zero
            aims.addcmul_(share, column.addcmul_(levels.take(found[-1]), scale, value=-1))
        ranks[:, panel] = torch.cat(found, 1)
    return ranks
