"""The fused optimizers as an optax transformation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fewbits import _dtypes
from fewbits._arrays import Array
from fewbits._calls.optimizers import PARAMETER, Call
from fewbits._dtypes import CODES, FLOAT16, FLOAT32, FLOATS, UINT8
from fewbits._loader import Backend
from fewbits.jax import _ffi
from fewbits.optim import _rules, _stored
from fewbits.optim._engine import block_count


class OptimizerState(NamedTuple):
    """The steps taken, and for each parameter a dict of arrays."""

    count: Array
    moments: Any


def optimizer(
    name: str,
    learning_rate: float | Callable[[Array], Array] | None = None,
    *,
    bits: int = 8,
    min_8bit_size: int = 0,
    **options: Any,
) -> Any:
    """One of `fewbits.optim`'s optimizers, for optax.

    Args:
        name: As `optimizer` in `fewbits.optim.init`.
        learning_rate: A number or an optax schedule.
        bits: 8 or 32.
        min_8bit_size: A parameter of fewer elements keeps 32-bit state.
        **options: Those of `fewbits.optim.step`.

    Returns:
        An optax.GradientTransformation. Its `update` needs `params`, and returns float32 updates.

    Raises:
        TypeError: The optimizer has no such option.
        ValueError: The name is unknown, or an option is out of range.

    Examples:
        >>> import jax.numpy as jnp
        >>> adamw, params = fb.jax.optimizer("adamw", 1e-3), jnp.ones(4)
        >>> updates, state = adamw.update(jnp.ones(4), adamw.init(params), params)
    """
    import optax

    if "lr" in options:
        raise TypeError("optimizer: the learning rate is the argument `learning_rate`, not `lr`")
    layout = _stored.checked_layout("optimizer", name, bits, min_8bit_size, False, ())
    is_dynamic = callable(learning_rate) or isinstance(learning_rate, jax.Array)
    if learning_rate is not None and not is_dynamic:
        options["lr"] = learning_rate
    settings = _rules.settings("optimizer", name, options)
    fields = tuple(settings.fields.items())

    def fresh(param: Array) -> dict[str, Array]:
        _dtypes.resolve("optimizer: a parameter", param.dtype)
        is_8bit = layout.is_8bit(param.shape)
        moments = {}
        for slot in settings.slots:
            moments[f"state{slot}"] = jnp.zeros(param.shape, UINT8 if is_8bit else FLOAT32)
            if is_8bit:
                moments[f"state_scales{slot}"] = jnp.zeros(block_count(param.shape), FLOAT32)
        return moments

    def init(params: Any) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), jax.tree.map(fresh, params))

    def update(gradients: Any, state: OptimizerState, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("optimizer: update needs `params`")
        lr = learning_rate(state.count) if callable(learning_rate) else learning_rate
        lr = jnp.asarray(lr, FLOAT32).reshape(1) if is_dynamic else None
        tree: Any
        leaves, tree = jax.tree.flatten(params)
        columns = leaves, tree.flatten_up_to(gradients), tree.flatten_up_to(state.moments)
        updates, moments = [], []
        for param, gradient, held in zip(*columns, strict=True):
            _check(param, gradient, held, jax.eval_shape(fresh, param), settings)
            where = _ffi.backends("optimizer", {"a parameter": param, "its gradient": gradient})
            change, held = _step(where, fields, param, gradient, held, state.count, lr)
            updates.append(change)
            moments.append(held)
        count = optax.safe_increment(state.count)
        return tree.unflatten(updates), OptimizerState(count, tree.unflatten(moments))

    return optax.GradientTransformation(init, update)


def _check(
    param: Array, gradient: Array, held: Any, needed: Any, settings: _rules.Settings
) -> None:
    def specs(arrays: Any) -> dict[str, tuple[Any, ...]]:
        return {role: (array.shape, array.dtype.name) for role, array in arrays.items()}

    if gradient.shape != param.shape or gradient.dtype not in FLOATS:
        raise ValueError(
            f"optimizer: a gradient is {gradient.dtype} of shape {gradient.shape}, but must be "
            f"{_dtypes.describe(FLOATS)} of its parameter's shape {param.shape}"
        )
    if specs(held) != specs(needed):
        raise ValueError(f"optimizer: a parameter's state is {specs(held)}, not {specs(needed)}")
    if settings.fields["stochastic_rounding"] and param.dtype == FLOAT16:
        raise ValueError("optimizer: stochastic_rounding is for bfloat16, not float16")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    where: _ffi.Backends,
    fields: tuple[tuple[str, float], ...],
    param: Array,
    gradient: Array,
    moments: dict[str, Array],
    count: Array,
    lr: Array | None,
) -> tuple[Array, dict[str, Array]]:
    options = dict(fields)

    def workspace(backend: Backend) -> int:
        table = np.zeros(1, PARAMETER)
        table["count"] = param.size
        return Call(backend, options, table).workspace_bytes()

    # Rounding to the parameter's type is left to apply_updates, unless it is to be stochastic.
    values = param if options["stochastic_rounding"] else param.astype(FLOAT32)
    # A little-endian int64, which JAX does not have by default.
    counter = jnp.stack([jnp.maximum(count, 0), 0]).astype(jnp.uint32)
    changed = {"y": values, "counter": counter, **moments}
    results = _ffi.call(
        where,
        "step",
        {
            "optimizer": options,
            "m": param.size,
            "dtype": CODES[values.dtype],
            "gradient_dtype": CODES[gradient.dtype],
        },
        {"x": gradient, "lr": lr, **changed},
        {role: (array.shape, array.dtype) for role, array in changed.items()},
        workspace,
    )
    update = results["y"].astype(FLOAT32) - param.astype(FLOAT32)
    return update, {role: results[role] for role in moments}
