"""Mamba-2's scan over whole sequences, packed or not, by the delta rule's kernels.

The rule adds beta k (v - S k) to its state S. With a beta so small that S k is lost beside v, it
erases nothing, and that is Mamba-2 with a state as many times smaller. A power of two scales it
back, which is exact in bfloat16 and in float32.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from fewbits.hf._training import delta_rule

_SMALL = 2.0**-48


def scan(
    starts: Tensor | None,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """After `starts` come transformers' arguments. None if its own function serves as well."""
    x = hidden_states
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    first = None if initial_states is None else initial_states.mT.float() * _SMALL
    vectors = [each.float() if x.is_cpu else each for each in (C, B, x)]
    gates = dt * A.float(), dt * _SMALL, first
    if given := delta_rule.for_kernels(*vectors, *gates):
        out, last = delta_rule.by_kernels(False, starts, *given)
    elif starts is None:
        return None
    else:
        with torch.autocast(x.device.type, enabled=False):  # float16 lacks the range
            out, last = delta_rule.by_formulas(False, starts, *map(Tensor.float, vectors), *gates)
    scale = math.sqrt(B.shape[3]) / _SMALL  # the rule also divides by the first
    out = out.float() * scale if D is None else (x * D.float()[:, None]).add_(out, alpha=scale)
    return (out.contiguous(), last.mT / _SMALL) if return_final_states else out.contiguous()
