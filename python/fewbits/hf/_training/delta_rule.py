"""The gated delta rule in training, where transformers would run its reference implementation.

That one indexes five whole tensors for each chunk, so its backward pass is quadratic in the length.
Here a chunk is one affine map of the state, S -> M S + B. All the Ms and Bs are made at once, the
scan is one product a chunk, and all the outputs are then read from the states at once.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fewbits import _patches
from fewbits.hf._inspection import package_of
from fewbits.hf._training.provenance import provenance_of

_NAME, _MARK = "torch_chunk_gated_delta_rule", "_fewbits_delta_rule"
_CHUNK = 64
_SERVED = {"query", "key", "value", "g", "beta", "chunk_size", "initial_state", "kwargs"}
_SERVED |= {"output_final_state", "use_qk_l2norm_in_kernel"}
_thread = threading.local()


def install(model: Any) -> None:
    for module in model.modules():
        forward = inspect.unwrap((kind := type(module)).forward)
        calls_it = _NAME in getattr(getattr(forward, "__code__", None), "co_names", ())
        if calls_it and _stand_in(getattr(sys.modules[forward.__module__], _NAME, None)):
            vars(module)[_MARK] = True
            if package_of(kind.forward) != "fewbits":
                _patches.wrap(kind, "forward", _forward)


def _cells_of(function: Any) -> dict[str, Any]:
    names = function.__code__.co_freevars if inspect.isfunction(function) else ()
    return dict(zip(names, getattr(function, "__closure__", None) or (), strict=False))


def _stand_in(function: Any) -> bool:
    """Takes the place where transformers would put FLA's kernel, unless that is there.

    So a kernel from the Hub still comes first, and transformers still checks the arguments.
    """
    if isinstance(function, nn.Module):  # as it is if the package `kernels` is installed
        function = getattr(_cells_of(type(function).forward).get("func"), "cell_contents", None)
    cells = _cells_of(function)
    if not {"implementation", "torch_function"} <= cells.keys():
        return False
    slot, reference = cells["implementation"], cells["torch_function"].cell_contents
    if slot.cell_contents is reference and {*inspect.signature(reference).parameters} == _SERVED:

        @functools.wraps(reference)
        def choose(*arguments: Any, **named: Any) -> Any:
            is_ours = not torch.compiler.is_compiling() and getattr(_thread, "is_training", False)
            is_ours = is_ours and not provenance_of(reference).stranger
            return (gated_delta_rule if is_ours else reference)(*arguments, **named)

        slot.cell_contents = choose
    return package_of(slot.cell_contents) == "fewbits"


def _forward(own: Callable[..., Any], module: Any, *arguments: Any, **named: Any) -> Any:
    if torch.compiler.is_compiling() or _MARK not in vars(module) or not torch.is_grad_enabled():
        return own(module, *arguments, **named)
    _thread.is_training = True
    try:
        return own(module, *arguments, **named)
    finally:
        _thread.is_training = False


def _in_chunks(x: Tensor, heads: int) -> Tensor:
    """From (batch, tokens, heads, size) to (chunks, batch, heads, tokens, size), in float32."""
    if x.shape[2] != heads:
        x = x.repeat_interleave(heads // x.shape[2], 2)
    if short := -x.shape[1] % _CHUNK:  # a token of zeros neither decays the state nor writes to it
        x = functional.pad(x, (0, 0, 0, 0, 0, short))
    x = torch.unflatten(x, 1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)
    return x.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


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
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """It takes transformers' arguments. `chunk_size` changes nothing but the rounding there."""
    batch, tokens, heads, _size = value.shape
    q, k, v, g, beta = (
        _in_chunks(x, heads) for x in (query, key, value, g[..., None], beta[..., None])
    )
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, size = q * q.shape[-1] ** -0.5, k.shape[-1]
    logs = g.cumsum(-2)  # of the decay since the chunk began
    future = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=g.device).triu(1)
    between, since = (logs - logs.mT).masked_fill(future, -torch.inf).exp(), logs.exp()

    # The tokens of a chunk write u - w S, if it began with the state S.
    weighted = k * beta
    solved = torch.linalg.solve_triangular(
        (weighted @ k.mT) * between,
        torch.cat([weighted * since, v * beta], -1),
        upper=False,
        unitriangular=True,
    )
    w, u = torch.split(solved, [size, v.shape[-1]], -1)
    written = (k * (logs[..., -1:, :] - logs).exp()).mT @ solved
    erased, added = torch.split(written, [size, v.shape[-1]], -1)
    kept = since[..., -1:, :] * torch.eye(size, dtype=torch.float32, device=g.device) - erased

    first = v.new_zeros(batch, heads, size, v.shape[-1]) if initial_state is None else initial_state
    states = [first.to(v).flatten(0, 1)]
    with torch.autocast(g.device.type, enabled=False):  # 16 bits would round a slow decay away
        for m, b in zip(
            kept.flatten(1, 2).unbind(), added.float().flatten(1, 2).unbind(), strict=True
        ):
            states.append(torch.baddbmm(b, m, states[-1]))
    last, starts = states.pop(), torch.unflatten(torch.stack(states), 1, (batch, heads))

    of_keys, of_queries = (torch.cat([w, q * since], -2) @ starts).chunk(2, -2)
    out = of_queries + ((q @ k.mT) * between) @ (u - of_keys)
    out = out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens].to(query.dtype).contiguous()
    return out, torch.unflatten(last, 0, (batch, heads)) if output_final_state else None
