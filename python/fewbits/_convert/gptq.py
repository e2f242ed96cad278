"""Rounds a weight column by column, letting later columns make up for the errors of earlier ones.

With H the mean of x xT over a layer's inputs and E the weight's error, the output's squared error
is the trace of E H ET. Write H = M MT with M upper triangular: it is then the squared norm of E M,
whose column j depends only on columns 0 to j of E. So each column in turn is rounded to make its
own term small, as in GPTQ. The scales are fixed first, so only codes change and any layout works.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fewbits import _tensor
from fewbits._formats.levels import four_bit_table
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor

_PANEL = 64  # columns whose errors reach the rest in one matrix product
# Correlations measured on few tokens are partly noise, so they are shrunk towards none.
_LEAST_SHRINKAGE = 0.05
_SHRINKAGE_PER_COLUMN_PER_TOKEN = 0.5
# No input counts for less than this share of the typical one: other text may excite it.
_FLOOR = 0.01


def floored(mean_squares: Tensor) -> Tensor:
    typical = float(mean_squares.median()) or float(mean_squares.mean()) or 1.0
    return mean_squares + _FLOOR * typical


def quantize(
    values: Tensor, moments: Tensor, tokens: int, format: str, **options: Any
) -> QuantizedTensor:
    """`moments` is H, as measured over `tokens` inputs."""
    cols = values.shape[1]
    diagonal = floored(moments.diagonal())
    order = diagonal.argsort(descending=True, stable=True)  # the weightiest get the most help
    # In reverse order, a Cholesky factor is M upside down.
    backwards = order.flip(0)
    norms = diagonal[backwards].sqrt()
    correlations = moments[backwards[:, None], backwards].div_(norms).div_(norms[:, None])
    correlations.fill_diagonal_(
        1 + _LEAST_SHRINKAGE + _SHRINKAGE_PER_COLUMN_PER_TOKEN * cols / tokens
    )
    factor = torch.linalg.cholesky(correlations).mul_(norms[:, None]).flip(0, 1)
    pivots = factor.diagonal().clone()
    importance = torch.empty_like(pivots).index_copy_(0, order, pivots.square())
    q = codec.quantize(values, format, method="search", importance=importance, **options)

    levels, code_of_rank = (
        torch.from_numpy(four_bit_table(format)).to(values.device).sort(stable=True)
    )
    scales = _decoded_with(q, int(code_of_rank[-1]))
    ranks = _round(values.t()[order].float(), scales.t()[order], factor.div_(pivots), levels)
    codes = code_of_rank.to(torch.uint8)[ranks[order.argsort()].t().reshape(-1).int()]
    packed = q._parts["codes"].view(-1)
    if len(codes) % 2:
        codes = torch.cat([codes, packed[-1:] & 15])
    return _with_codes(q, codes[0::2] << 4 | codes[1::2])


def _with_codes(q: QuantizedTensor, codes: Tensor) -> QuantizedTensor:
    return _tensor.from_parts(q._layout, q._parts | {"codes": codes})


def _decoded_with(q: QuantizedTensor, code_of_one: int) -> Tensor:
    """Each element's scale, as stored."""
    ones = torch.full_like(q._parts["codes"], code_of_one << 4 | code_of_one)
    scales: Tensor = codec.dequantize(_with_codes(q, ones), dtype=torch.float32)
    return scales


def _round(columns: Tensor, scales: Tensor, carry: Tensor, levels: Tensor) -> Tensor:
    """Each row here is a column of the weight. Column j aims off by carry[:j, j] @ errors[:j]."""
    bounds = (levels[1:] + levels[:-1]) / 2
    errors, ranks = torch.empty_like(columns), torch.empty_like(columns, dtype=torch.uint8)
    for first in range(0, len(columns), _PANEL):
        panel = slice(first, first + _PANEL)
        aims = torch.addmm(columns[panel], carry[:first, panel].t(), errors[:first])
        for j, aim in enumerate(aims, first):
            aim.addmv_(errors[first:j].t(), carry[first:j, j])
            rank = torch.bucketize(aim.div_(scales[j]), bounds)  # any rank suits a scale of zero
            ranks[j] = rank
            torch.addcmul(columns[j], levels[rank], scales[j], value=-1, out=errors[j])
    return ranks
