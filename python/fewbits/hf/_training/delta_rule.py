"""The gated delta rule over whole sequences, packed or not, forward and backward.

transformers' reference indexes five whole tensors for each chunk, so its backward pass is quadratic
in the length. Where no kernel serves, a chunk is one affine map of the state, S -> M S + B.
All the Ms and Bs are made at once, the scan is one product a chunk, and all the outputs are then
read from the states at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fewbits._calls import layers
from fewbits._errors import BackendError
from fewbits.torch._functions import autocast_dtype
from fewbits.torch._kernels import Kernels, address_of, has_kernels, in_vectors, strided

_CHUNK = 64
_INPUTS = ("q", "k", "v", "step", "beta", "first_state")  # as fb_recurrence names them


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = _CHUNK,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """It takes transformers' arguments. `chunk_size` changes nothing but the rounding there.

    `starts` is True at each token before which the state is forgotten.
    """
    inputs = query, key, value, g, beta, initial_state
    given = for_kernels(*inputs)
    rule = by_kernels if given else by_formulas
    out, last = rule(use_qk_l2norm_in_kernel, starts, *(given or inputs))
    return out.to(query.dtype), last if output_final_state else None


def for_kernels(*inputs: Any) -> Sequence[Any] | None:
    """A GPU multiplies in bfloat16, as the reference does under that autocast. For one token
    that rounds less, having nothing to multiply, so the kernels leave it alone."""
    q, k, v, g, beta, state = inputs
    if not (has_kernels(*inputs) and _fits(*inputs)):
        return None
    if v.is_cpu:
        return inputs
    is_rounded = (autocast_dtype(v) or v.dtype) == torch.bfloat16
    if not is_rounded or v.shape[1] == 1 or not _device_serves(v.device, k.shape[3], v.shape[3]):
        return None
    return *(x.bfloat16() for x in (q, k, v)), g, beta, state if state is None else state.float()


@functools.cache
def _device_serves(device: torch.device, key_size: int, value_size: int) -> bool:
    k, v = (
        torch.empty(1, 1, 1, n, dtype=torch.bfloat16, device=device) for n in (key_size, value_size)
    )
    gate = torch.empty(1, 1, 1, dtype=torch.float32, device=device)
    fields = _recurrence(False, (k, k, v, gate, gate, None), v, gate)
    try:
        Kernels(v).workspace_bytes("apply_delta_rule", recurrence=fields)
    except BackendError:
        return False
    return True


def _fits(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> bool:
    if q.ndim != 4 or v.ndim != 4 or q.shape != k.shape or not q.dtype == k.dtype == v.dtype:
        return False
    (batch, tokens, key_heads, size), (heads, cols) = k.shape, v.shape[2:]
    alike = g.shape == beta.shape == v.shape[:3] == (batch, tokens, heads)
    alike = alike and (state is None or state.shape == (batch, heads, size, cols))
    return alike and not heads % key_heads and size <= layers.MOST_KEY_SIZE


def _recurrence(
    normalizes: bool, inputs: Sequence[Any], out: Tensor, last: Tensor
) -> dict[str, Any]:
    fields = dict(zip(("batch", "tokens", "heads", "value_size"), inputs[2].shape, strict=True))
    fields["key_heads"], fields["key_size"] = inputs[1].shape[2:]
    fields |= {"normalizes": bool(normalizes), "q_scale": fields["key_size"] ** -0.5}
    fields |= {"least_step": -math.inf, "most_step": math.inf}
    arrays = map(strided, (*inputs, out, last))
    return fields | dict(zip((*_INPUTS, "out", "last_state"), arrays, strict=True))


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, normalizes: bool, starts: Any, *inputs: Any) -> Any:
        given = [*map(in_vectors, inputs[:3]), *inputs[3:]]
        _, k, v, *_ = given
        (batch, tokens, heads, cols), size = v.shape, k.shape[3]
        out, last = v.new_empty(v.shape), v.new_empty(batch, heads, size, cols, dtype=torch.float32)
        states = None
        if any(context.needs_input_grad) and v.is_cpu:
            states = last.new_empty(batch, heads, -(-tokens // layers.STATE_INTERVAL), size, cols)
        Kernels(v).launch_with_workspace(
            "apply_delta_rule",
            recurrence=_recurrence(normalizes, given, out, last),
            starts=address_of(starts),
            states=address_of(states),
        )
        context.normalizes = normalizes
        context.save_for_backward(starts, states, *inputs)
        return out, last

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        starts, states, *inputs = context.saved_tensors
        wanted = context.needs_input_grad[2:]
        if torch.is_grad_enabled():
            inputs = [each if each is None else each.view_as(each) for each in inputs]
            outputs = by_formulas(context.normalizes, starts, *inputs)
            trained = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
            graphed = iter(torch.autograd.grad(outputs, trained, gradients, create_graph=True))
            return None, None, *(next(graphed) if is_wanted else None for is_wanted in wanted)
        inputs[:3], grad_out = map(in_vectors, inputs[:3]), in_vectors(gradients[0])
        _, k, v, *rest = inputs
        is_shared = k.shape[2] != v.shape[2]
        of_keys = k.new_empty(
            2, *v.shape[:3], k.shape[3], dtype=torch.float32 if is_shared and k.is_cpu else None
        )
        found = [each if each is None else each.new_empty(each.shape) for each in (v, *rest)]
        arrays = map(strided, (*of_keys, *found))
        starts, states = (x if x is None else x.contiguous() for x in (starts, states))
        Kernels(v).launch_with_workspace(
            "apply_delta_rule_backward",
            recurrence=_recurrence(context.normalizes, inputs, grad_out, gradients[1]),
            starts=address_of(starts),
            states=address_of(states),
            **{f"grad_{name}": array for name, array in zip(_INPUTS, arrays, strict=True)},
        )
        if is_shared:
            of_keys = of_keys.unflatten(3, (k.shape[2], -1)).sum(4)
        return None, None, *of_keys, *found


by_kernels: Any = _Rule.apply


def _in_chunks(x: Tensor, heads: int) -> Tensor:
    """From (batch, tokens, heads, size) to (chunks, batch, heads, tokens, size), in float32."""
    if x.shape[2] != heads:
        x = x.repeat_interleave(heads // x.shape[2], 2)
    if short := -x.shape[1] % _CHUNK:  # a token of zeros neither decays the state nor writes to it
        x = functional.pad(x, (0, 0, 0, 0, 0, short))
    x = torch.unflatten(x, 1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)
    return x.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def by_formulas(normalizes: bool, starts: Tensor | None, *inputs: Any) -> tuple[Tensor, Tensor]:
    query, key, value, g, beta, initial_state = inputs
    batch, tokens, heads, _size = value.shape
    q, k, v, g, beta = (
        _in_chunks(x, heads) for x in (query, key, value, g[..., None], beta[..., None])
    )
    if normalizes:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, size = q * q.shape[-1] ** -0.5, k.shape[-1]
    logs = g.cumsum(-2)  # of the decay since the chunk began
    future = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=g.device).triu(1)
    between, since = (logs - logs.mT).masked_fill(future, -torch.inf).exp(), logs.exp()
    until = (logs[..., -1:, :] - logs).exp()
    if starts is not None:  # nothing reaches a token from an earlier sequence
        numbers = _in_chunks(starts[..., None, None], 1).cumsum(-2)
        between, since = between * (numbers == numbers.mT), since * (numbers == 0)
        until = until * (numbers == numbers[..., -1:, :])

    # The tokens of a chunk write u - w S, if it began with the state S.
    weighted = k * beta
    solved = torch.linalg.solve_triangular(
        (weighted @ k.mT) * between,
        torch.cat([weighted * since, v * beta], -1),
        upper=False,
        unitriangular=True,
    )
    w, u = torch.split(solved, [size, v.shape[-1]], -1)
    written = (k * until).mT @ solved
    erased, added = torch.split(written, [size, v.shape[-1]], -1)
    kept = since[..., -1:, :] * torch.eye(size, dtype=torch.float32, device=g.device) - erased

    first = v.new_zeros(batch, heads, size, v.shape[-1]) if initial_state is None else initial_state
    states = [first.to(v).flatten(0, 1)]
    with torch.autocast(g.device.type, enabled=False):  # 16 bits would round a slow decay away
        for m, b in zip(
            kept.flatten(1, 2).unbind(), added.float().flatten(1, 2).unbind(), strict=True
        ):
            states.append(torch.baddbmm(b, m, states[-1]))
    last, firsts = states.pop(), torch.unflatten(torch.stack(states), 1, (batch, heads))

    of_keys, of_queries = (torch.cat([w, q * since], -2) @ firsts).chunk(2, -2)
    out = of_queries + ((q @ k.mT) * between) @ (u - of_keys)
    out = out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens].to(query.dtype).contiguous()
    return out, torch.unflatten(last, 0, (batch, heads))
