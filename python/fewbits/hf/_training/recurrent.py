"""Puts our recurrences and convolution where transformers would run its reference implementations.

Those cannot keep packed sequences apart, and transformers refuses to give them any. So a module's
wrapper takes the packing out of its arguments, and tells our functions of it directly.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits import _patches
from fewbits.hf._inspection import package_of
from fewbits.hf._training import convolution, delta_rule, state_space
from fewbits.hf._training.provenance import provenance_of
from fewbits.torch._kernels import has_kernels

RULE, SCAN, CONVOLUTION = "torch_chunk_gated_delta_rule", "mamba2_chunk_scan", "causal_conv1d_fn"
# By the name of what a module's forward calls, the function that this leads to.
_CALLED = {RULE: RULE, SCAN: SCAN, "mamba2_scan_forward": SCAN}
_CALLED |= {CONVOLUTION: CONVOLUTION, "causal_conv1d_forward": CONVOLUTION}
_MARK = "_fewbits_delta_rule"
_PARAMETERS = {
    RULE: """query key value g beta chunk_size initial_state output_final_state
        use_qk_l2norm_in_kernel kwargs""",
    SCAN: """hidden_states dt A B C chunk_size D dt_bias initial_states dt_softplus dt_limit
        return_final_states kwargs""",
    CONVOLUTION: "hidden_states weight bias activation dilation kwargs",
}


class Packing(NamedTuple):
    """transformers' two ways to say where sequences begin. Either is enough."""

    seq_idx: Any = None
    cu_seq_lens_q: Any = None

    def starts(self, batch: int, tokens: int, device: torch.device) -> Tensor | None:
        """True at each token that is the first of a later sequence of its row."""
        if self.seq_idx is not None:
            numbers = self.seq_idx.to(device)
            if numbers.ndim != 2 or len(numbers) != batch or numbers.shape[1] > tokens:
                raise ValueError(
                    f"seq_idx has shape {tuple(numbers.shape)} but must have {(batch, tokens)}: "
                    "give each token the number of its sequence"
                )
            changes = numbers[:, 1:] != numbers[:, :-1]
            # A cache puts its earlier tokens before those that the convolution is given.
            return torch.cat([changes.new_zeros(batch, tokens - changes.shape[1]), changes], 1)
        if self.cu_seq_lens_q is None:
            return None
        if batch != 1:
            raise ValueError(
                f"cu_seq_lens_q came with a batch of {batch} but needs one of 1: flatten the "
                "batch, or pass seq_idx"
            )
        bounds = self.cu_seq_lens_q.to(device)
        return torch.isin(torch.arange(-tokens, 0, device=device), bounds[1:] - bounds[-1])[None]


class _Thread(threading.local):
    packing: Packing | None = None  # while our functions serve


_thread = _Thread()


def present_packing() -> Packing | None:
    return _thread.packing


@contextlib.contextmanager
def serving(packing: Packing | None) -> Iterator[None]:
    before, _thread.packing = _thread.packing, packing
    try:
        yield
    finally:
        _thread.packing = before


def install(model: Any) -> None:
    for module in model.modules():
        forward = inspect.unwrap((kind := type(module)).forward)
        called = _functions_of(forward)
        if [name for name in called if _stand_in(vars(sys.modules[forward.__module__]), name)]:
            vars(module)[_MARK] = forward.__module__
            if package_of(kind.forward) != "fewbits":
                _patches.wrap(kind, "forward", _forward)


def _functions_of(forward: Any) -> set[str]:
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return {_CALLED[name] for name in names if name in _CALLED}


def _cells_of(function: Any) -> dict[str, Any]:
    names = function.__code__.co_freevars if inspect.isfunction(function) else ()
    return dict(zip(names, getattr(function, "__closure__", None) or (), strict=False))


def _slot_of(function: Any) -> tuple[Any, Any]:
    """The cell in which transformers would put FLA's kernel, and its reference function."""
    if isinstance(function, nn.Module):  # as it is if the package `kernels` is installed
        function = getattr(_cells_of(type(function).forward).get("func"), "cell_contents", None)
    cells = _cells_of(function)
    if not {"implementation", "torch_function"} <= cells.keys():
        return None, None
    return cells["implementation"], cells["torch_function"].cell_contents


def _stand_in(names: dict[str, Any], name: str) -> bool:
    """Takes that cell if it is free, so another package's kernel, or the Hub's, comes first."""
    slot, reference = _slot_of(names.get(name))
    if slot is None:
        return False
    is_known = {*inspect.signature(reference).parameters} <= {*_PARAMETERS[name].split()}
    if slot.cell_contents is reference and is_known:

        @functools.wraps(reference)
        def choose(*arguments: Any, **named: Any) -> Any:
            packing = None if torch.compiler.is_compiling() else _thread.packing
            if packing is None or provenance_of(reference).stranger:
                return reference(*arguments, **named)
            return _OURS[name](reference, packing, *arguments, **named)

        slot.cell_contents = choose
    return package_of(slot.cell_contents) == "fewbits"


def _apply_rule(
    reference: Any, packing: Packing, query: Tensor, *arguments: Any, **named: Any
) -> Any:
    if not query.numel():  # as when transformers checks a draft
        return reference(query, *arguments, **named)
    named["starts"] = packing.starts(query.shape[0], query.shape[1], query.device)
    return delta_rule.gated_delta_rule(query, *arguments, **named)


def _scan(
    reference: Any, packing: Packing, hidden_states: Tensor, *arguments: Any, **named: Any
) -> Any:
    x, out = hidden_states, None
    if x.numel():
        starts = packing.starts(x.shape[0], x.shape[1], x.device)
        out = state_space.scan(starts, x, *arguments, **named)
    return reference(x, *arguments, **named) if out is None else out


def _convolve(
    reference: Any, packing: Packing, hidden_states: Tensor, *arguments: Any, **named: Any
) -> Any:
    x = hidden_states
    starts = packing.starts(x.shape[0], x.shape[2], x.device)
    out = convolution.convolve(starts, x, *arguments, **named)
    return reference(x, *arguments, **named) if out is None else out


_OURS: dict[str, Callable[..., Any]] = {RULE: _apply_rule, SCAN: _scan, CONVOLUTION: _convolve}


def _are_both_ours(own: Callable[..., Any], module: Any) -> bool:
    """Its convolution and its recurrence. With none that is known, it may mix tokens otherwise."""
    names, called = vars(sys.modules[vars(module)[_MARK]]), _functions_of(inspect.unwrap(own))
    if called <= {CONVOLUTION}:
        return False
    functions = [_behind_door(names.get(name)) for name in called | {CONVOLUTION}]
    layers = [each for each in (*functions, *names.values()) if isinstance(each, nn.Module)]
    if any("_kernel_repo" in vars(each) or "forward" in vars(each) for each in layers):
        return False  # a kernel from the Hub
    return all(
        slot and package_of(slot.cell_contents) == "fewbits" and not provenance_of(own).stranger
        for slot, own in map(_slot_of, functions)
    )


def _behind_door(function: Any) -> Any:
    """While a layer is recorded, a door has the function's name."""
    is_door = package_of(function) == "fewbits" and "plain" in _cells_of(function)
    return _cells_of(function)["plain"].cell_contents if is_door else function


def _forward(own: Callable[..., Any], module: Any, *arguments: Any, **named: Any) -> Any:
    if torch.compiler.is_compiling() or _MARK not in vars(module):
        return own(module, *arguments, **named)
    packing: Packing | None = Packing()
    is_packed = any(named.get(name) is not None for name in Packing._fields)
    if is_packed and _are_both_ours(own, module):
        packing = Packing(*(named.pop(name, None) for name in Packing._fields))
    elif not torch.is_grad_enabled():
        x = arguments[0] if arguments else named.get("hidden_states")
        packing = packing if has_kernels(x) else None
    with serving(packing):
        return own(module, *arguments, **named)
