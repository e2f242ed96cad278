"""The doors of the functions that transformers marks for kernels: convolutions and recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fewbits._calls import layers
from fewbits._record import operations
from fewbits._record.recorder import Recorder

_SHORT_NAMES = {"hidden_states": "x", "query": "q", "key": "k", "value": "v"}
_SHORT_NAMES |= {"delta_bias": "dt_bias", "delta_softplus": "dt_softplus"}


def _whole(
    serves: Callable[..., bool], record: Callable[..., Any], names: str
) -> Callable[..., Any]:
    """A door for a marked function, whose arguments have these names in this order."""

    def door(recorder: Recorder, plain: Any, *arguments: Any, **named: Any) -> Any:
        given = dict.fromkeys(names.split()) | dict(zip(names.split(), arguments, strict=False))
        given |= {_SHORT_NAMES.get(name, name): value for name, value in named.items()}
        is_packed = any(given.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
        if is_packed or not serves(**given):
            return plain(*arguments, **named)
        with recorder.paused():
            result = plain(*arguments, **named)
        return record(recorder, result, **given)

    return door


def _convolution(names: str) -> Callable[..., Any]:
    def operands(x: Tensor, weight: Tensor, bias: Any, activation: Any, **more: Any) -> Any:
        return x, weight, bias, more.get("conv_state"), activation

    def serves(**given: Any) -> bool:
        return given.get("dilation") in (None, 1) and operations.convolution_serves(
            *operands(**given)
        )

    def record(recorder: Recorder, out: Tensor, **given: Any) -> Tensor:
        return operations.convolve(recorder, out, *operands(**given))

    return _whole(serves, record, names)


def _delta_rule(names: str) -> Callable[..., Any]:
    def serves(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **more: Any) -> bool:
        is_usual = more["output_final_state"] and g.ndim == beta.ndim == 3 and "scale" not in more
        return bool(is_usual) and operations.recurrence_serves(
            q, k, v, g, beta, more["initial_state"]
        )

    def record(
        recorder: Recorder, result: Any, q: Tensor, k: Tensor, v: Tensor, **more: Any
    ) -> Any:
        named = {"step": more["g"], "beta": more["beta"], "first_state": more["initial_state"]}
        named |= {
            "normalizes": bool(more["use_qk_l2norm_in_kernel"]),
            "q_scale": q.shape[-1] ** -0.5,
        }
        return operations.recur(recorder, *result, q=q, k=k, v=v, **named)

    return _whole(
        serves, record, f"q k v g beta {names} output_final_state use_qk_l2norm_in_kernel"
    )


def _scan_serves(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **more: Any) -> bool:
    """Mamba-2's step has a value for each head, which its caller spreads over the head."""
    by_head = [each for each in (A, more["D"], more["dt_bias"]) if each is not None]
    is_step, state = "state" in more, more.get("state", more.get("initial_states"))
    if is_step and (dt.ndim != 3 or dt.stride(2) or B.ndim != 3 or x.ndim != 3):
        return False
    if any(any(each.stride()[1:]) for each in by_head) or more.get("z") is not None:
        return False
    keeps_state = is_step or more["return_final_states"]
    return bool(keeps_state) and operations.recurrence_serves(C, B, x, dt, *by_head, state)


def _scan(
    recorder: Recorder,
    result: Any,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    **more: Any,
) -> Any:
    by_head = {"rate": A, "skip": more["D"], "step_bias": more["dt_bias"]}
    named: dict[str, Any] = {
        name: each if each is None else each[(slice(None), *[0] * (each.ndim - 1))]
        for name, each in by_head.items()
    }
    named["step_function"] = "softplus" if more["dt_softplus"] else "identity"
    if "state" in more:
        state = named["first_state"] = more["state"].mT
        named |= {"q": C[:, None], "k": B[:, None], "v": x[:, None], "step": dt[:, None, :, 0]}
        return operations.recur(recorder, result[:, None], state, in_place=True, **named)[0][:, 0]
    if more["initial_states"] is not None:
        named["first_state"] = more["initial_states"].mT
    if more["dt_limit"]:
        named["least_step"], named["most_step"] = more["dt_limit"]
    out, state = operations.recur(
        recorder, result[0], result[1].mT, q=C, k=B, v=x, step=dt, **named
    )
    return out.to(result[0].dtype), state.mT


def _selective_serves(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **more: Any) -> bool:
    by_channel = [each for each in (more["D"], more["dt_bias"]) if each is not None]
    if B.ndim != x.ndim or A.ndim != 2 or any(each.ndim != 1 for each in by_channel):
        return False
    keeps_state = more.get("state") is not None or more["return_last_state"]
    q, k, v = _as_heads(x, B, C)
    serves = operations.recurrence_serves(q, k, v, dt, A, *by_channel, more.get("state"))
    return bool(keeps_state) and serves and A.shape[1] <= layers.MOST_SELECTIVE_KEYS


def _tokens_first(array: Tensor) -> Tensor:
    return array.mT if array.ndim == 3 else array[:, None]


def _as_heads(x: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, with a head for each channel."""
    return _tokens_first(C)[:, :, None], _tokens_first(B)[:, :, None], _tokens_first(x)[..., None]


def _selective(
    recorder: Recorder,
    result: Any,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    **more: Any,
) -> Any:
    named: dict[str, Any] = dict(zip("qkv", _as_heads(x, B, C), strict=True))
    named |= {"step": _tokens_first(dt), "step_bias": more["dt_bias"], "selective": True}
    named |= {"rate": A, "skip": more["D"]}
    named["step_function"] = "softplus" if more["dt_softplus"] else "identity"
    if "state" in more:
        state = named["first_state"] = more["state"][..., None]
        out, _ = operations.recur(recorder, result[:, None, :, None], state, in_place=True, **named)
        return out[:, 0, :, 0]
    out, state = operations.recur(recorder, result[0].mT[..., None], result[1][..., None], **named)
    return out[..., 0].mT.to(result[0].dtype), state[..., 0]


def _mamba_1(names: str) -> Callable[..., Any]:
    """Its gate is recorded apart, so that the product which follows may take it in."""
    ungated = _whole(_selective_serves, _selective, names)
    place = names.split().index("z")

    def door(recorder: Recorder, plain: Any, *arguments: Any, **named: Any) -> Any:
        if len(arguments) > place or (z := named.pop("z", None)) is None:
            return plain(*arguments, **named)
        result = ungated(recorder, plain, *arguments, **named)
        if isinstance(result, tuple):
            return result[0] * F.silu(z), *result[1:]
        return result * F.silu(z)

    return door


_STEP = "state x dt A B C D dt_bias dt_softplus z"
_MAMBA_1_STEP, _MAMBA_2_STEP = _mamba_1(_STEP), _whole(_scan_serves, _scan, _STEP)


def _state_update(recorder: Recorder, plain: Any, state: Tensor, *rest: Any, **named: Any) -> Any:
    """Both Mambas have this mark, and only the second has heads."""
    door = _MAMBA_1_STEP if state.ndim == 3 else _MAMBA_2_STEP
    return door(recorder, plain, state, *rest, **named)


DOORS: dict[str | None, Callable[..., Any]] = {
    "causal_conv1d_update": _convolution("x conv_state weight bias activation"),
    "causal_conv1d_fn": _convolution("x weight bias activation dilation"),
    "fused_recurrent_gated_delta_rule": _delta_rule("initial_state"),
    "chunk_gated_delta_rule": _delta_rule("chunk_size initial_state"),
    "selective_state_update": _state_update,
    "selective_scan_fn": _mamba_1("x dt A B C D z dt_bias dt_softplus return_last_state"),
    "mamba_chunk_scan_combined": _whole(
        _scan_serves,
        _scan,
        "x dt A B C chunk_size D dt_bias initial_states dt_softplus dt_limit return_final_states",
    ),
}
