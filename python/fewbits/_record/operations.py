"""Calls that are recorded whole, for a kernel of their own. The caller has made the real call.

Each `*_serves` says whether the kernel takes these arguments. It may be given Lengths, and then
narrows the record's range to the sizes for which the answer holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits._calls import layers
from fewbits._record.graph import FLOATS
from fewbits._record.recorder import Recorder

_RECURRENCE = {
    **dict.fromkeys(("beta", "step_bias", "rate", "skip", "first_state")),
    **dict.fromkeys(("step_function", "beta_function"), "identity"),
    **{"least_step": -math.inf, "most_step": math.inf, "q_scale": 1.0},
    **{"normalizes": False, "rate_is_log": False},
}


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def convolution_serves(x: Tensor, weight: Tensor, bias: Any, state: Any, function: Any) -> bool:
    dtypes = {each.dtype for each in (x, weight, bias, state) if each is not None}
    taps = weight.shape[-1]
    fits = state is None or (x.shape[2] == 1 and taps - 1 <= state.shape[2] <= layers.MOST_TAPS)
    is_known = function in (None, "silu", "swish") and dtypes == {x.dtype} and x.dtype in FLOATS
    return is_known and fits and weight.ndim == 2 and taps <= layers.MOST_TAPS


def convolve(
    recorder: Recorder, out: Tensor, x: Tensor, weight: Tensor, bias: Any, state: Any, function: Any
) -> Tensor:
    """The result is (batch, channels, tokens), and lies with its channels last."""
    with recorder.paused():
        out = _fresh(out.mT).mT
    named = {"x": x, "weight": weight, "bias": bias, "state": state}
    named["function"] = "silu" if function else "identity"
    recorder.add("convolve", (), named, [out], [state] * (state is not None))
    return out


def recurrence_serves(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> bool:
    size, dtypes = k.shape[-1], {each.dtype for each in (v, *others) if each is not None}
    fits = size % 8 == 0 and size <= layers.MOST_KEY_SIZE and v.shape[-2] % k.shape[-2] == 0
    return fits and q.shape == k.shape and q.dtype == k.dtype == v.dtype and dtypes <= set(FLOATS)


def recur(
    recorder: Recorder, out: Tensor, state: Tensor, in_place: bool = False, **named: Any
) -> tuple[Tensor, Tensor]:
    """`named` are fields of fb_recurrence. Gives the output in v's dtype, and the last state."""
    with recorder.paused():
        out, state = _fresh(out).to(named["v"].dtype), state if in_place else state.clone()
    recorder.add(
        "recur", (), _RECURRENCE | named, [out, *[state] * (not in_place)], [state] * in_place
    )
    return out, state


def mixture_serves(rows: Tensor, choices: Tensor, count: int) -> bool:
    is_known = rows.dtype in FLOATS and choices.dtype == torch.int64 and rows.shape[1] % 8 == 0
    return is_known and count <= layers.MOST_EXPERTS and 0 < choices.numel() <= layers.MOST_PAIRS


def dispatch(
    recorder: Recorder, plain: Callable[..., Any], x: Tensor, choices: Tensor, count: int
) -> Any:
    """Stands in for `fewbits.torch._mixing.dispatch`, which is `plain`."""
    if not mixture_serves(x, choices, count):
        return plain(x, choices, count)
    with recorder.paused():
        results = plain(x, choices, count)
    recorder.add("dispatch", (), {"tokens_rows": x, "choices": choices, "experts": count}, results)
    return results


def combine(
    recorder: Recorder,
    plain: Callable[..., Tensor],
    rows: Tensor,
    choices: Tensor,
    places: Tensor,
    weights: Tensor,
    count: int,
) -> Tensor:
    if not mixture_serves(rows, choices, count) or weights.dtype not in FLOATS:
        return plain(rows, choices, places, weights, count)
    with recorder.paused():
        out = plain(rows, choices, places, weights, count)
    named = {"sorted_rows": rows, "choices": choices, "places": places, "weights": weights}
    recorder.add("combine", (), named | {"experts": count}, [out])
    return out
