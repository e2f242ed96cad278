"""Each weight keeps the products that have been planned for it, as runners.

So a repeated product is a dictionary look-up, an allocation and one native call. The key is the
caller's: it holds the shape and dtype of x, whether there is a bias, and the options.
"""

from __future__ import annotations

from collections.abc import Hashable

from fewbits import _arrays
from fewbits._arrays import Adapter, Array
from fewbits._arrays.runners import PlannedCall
from fewbits._tensor import QuantizedTensor

MAX_PLANS = 32  # for each weight

# What an unseen call, or an argument of the wrong kind, raises in a look-up or a runner.
MISSES = (KeyError, AttributeError, TypeError, RuntimeError)


def remember(
    q: QuantizedTensor, key: Hashable, adapter: Adapter, x: Array, call: PlannedCall
) -> None:
    # JAX can free a weight's memory and PyTorch can move it. Only its own runner watches that.
    holder = _arrays.accept("the weight", q._parts["codes"])[0]
    if holder.name == "jax" or (holder.name == "torch" and adapter is not holder):
        return
    runner = None if holder.frees_at_once else adapter.runner(x, call)
    if runner is not None:
        if len(q._plans) >= MAX_PLANS:
            q._plans = {}
        q._plans[key] = runner
