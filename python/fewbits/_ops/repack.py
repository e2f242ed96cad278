"""Makes a published weight's parts, on the device that is to hold them."""

from __future__ import annotations

import math
from collections.abc import Callable

from fewbits._arrays import Adapter, Array, HostArray
from fewbits._calls import repack
from fewbits._containers.published.recipe import Gather, Recipe
from fewbits._context import CallContext
from fewbits._dtypes import UINT8
from fewbits._tensor import QuantizedTensor, from_parts


def follow(
    recipe: Recipe, read: Callable[[str], HostArray], device: str, adapter: Adapter
) -> QuantizedTensor:
    """`read` gives a key's bytes. They go to the device as they are stored, and only once."""
    uploaded: dict[str, Array] = {}
    parts = {}
    for name, (shape, dtype) in recipe.layout.parts().items():
        source, steps = recipe.parts[name]
        if not isinstance(source, str):
            data = adapter.from_numpy(source.reshape(-1).view(UINT8), device)
        elif (data := uploaded.get(source)) is None:
            data = uploaded[source] = adapter.from_numpy(read(source), device)
        for step in steps:
            data = gather(data, step)
        parts[name] = adapter.view(data, shape, dtype)
    return from_parts(recipe.layout, parts)


def gather(data: Array, step: Gather) -> Array:
    """From flat bytes to flat bytes."""
    with CallContext("repack", "the stored bytes", data) as context:
        source = context.input("the stored bytes", data, (UINT8,))
        order = 0 if step.order is None else context.upload(step.order).address
        out = context.empty((math.prod(step.shape) * step.bits // 8,), UINT8)
        backend, stream = context.backend, context.stream
        repack.repack(backend, step, source.address, source.nbytes, order, out.address, stream)
        return context.result(out)
