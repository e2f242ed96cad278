"""Makes a published weight's parts, on the device that is to hold them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fewbits import _loader
from fewbits._arrays import NUMPY, Adapter, Array, HostArray
from fewbits._calls import repack
from fewbits._containers.published.recipe import Field, Gather, Part, Recipe, in_planes
from fewbits._context import CallContext
from fewbits._devices import CPU
from fewbits._dtypes import UINT8
from fewbits._formats.catalog import CATALOG
from fewbits._formats.layout import Layout
from fewbits._tensor import QuantizedTensor, from_parts, moved


def follow(
    recipe: Recipe, read: Callable[[str], HostArray], device: str, adapter: Adapter
) -> QuantizedTensor:
    """`read` gives a key's bytes. They go to the device as they are stored, and only once."""
    if device == CPU and recipe.layout.spec.is_narrow:
        return moved(_made(recipe, read, CPU, NUMPY, _gather_on_host), device, adapter)
    return _made(recipe, read, device, adapter, gather)


def narrowed(q: QuantizedTensor) -> QuantizedTensor:
    """On the host, from the wide codes that an encoder writes to those of the catalog's format."""
    wide, row = q._layout.spec, CATALOG.get(q.format)
    if row is None or not row.width or wide.is_narrow:
        return q
    scales = row.scales if row.nested else wide.scales
    spec = wide.variant(codes=row.codes, width=row.width, levels=row.levels, scales=scales)
    layout = Layout(spec, q.shape, q.dtype)
    parts = {name: Part(name) for name in q._parts}
    codes = Gather((math.prod(q.shape),), wide.bits, (Field(spec.bits, (wide.bits,)),))
    for name, step in in_planes(codes, spec, is_signed=wide.codes == "int8").items():
        parts[name] = Part("codes", (step,))
    for name in parts.keys() & {"scales", "mins"} if scales == "uint4" else ():
        count = math.prod(q._parts[name].shape)
        parts[name] = Part(name, (Gather((count,), 4, (Field(4, (8,)),)),))
    stored = {name: q._stored().host(name).reshape(-1).view(UINT8) for name in q._parts}
    return follow(Recipe(layout, parts, frozenset()), stored.__getitem__, CPU, q._adapter)


def _made(
    recipe: Recipe,
    read: Callable[[str], HostArray],
    device: str,
    adapter: Adapter,
    run: Callable[[Array, Gather], Array],
) -> QuantizedTensor:
    uploaded: dict[str, Array] = {}
    parts = {}
    for name, (shape, dtype) in recipe.layout.parts().items():
        source, steps = recipe.parts[name]
        if not isinstance(source, str):
            data = adapter.from_numpy(source.reshape(-1).view(UINT8), device)
        elif (data := uploaded.get(source)) is None:
            data = uploaded[source] = adapter.from_numpy(read(source), device)
        for step in steps:
            data = run(data, step)
        parts[name] = adapter.view(data, shape, dtype)
    return from_parts(recipe.layout, parts)


def _gather_on_host(data: HostArray, step: Gather) -> HostArray:
    backend, data = _loader.cpu_backend("repack"), np.ascontiguousarray(data)
    order = None if step.order is None else np.ascontiguousarray(step.order)
    out = np.empty(math.prod(step.shape) * step.bits // 8, UINT8)
    order_at = 0 if order is None else order.ctypes.data
    repack.repack(backend, step, data.ctypes.data, data.nbytes, order_at, out.ctypes.data, 0)
    return out


def gather(data: Array, step: Gather) -> Array:
    """From flat bytes to flat bytes."""
    with CallContext("repack", "the stored bytes", data) as context:
        source = context.input("the stored bytes", data, (UINT8,))
        order = 0 if step.order is None else context.upload(step.order).address
        out = context.empty((math.prod(step.shape) * step.bits // 8,), UINT8)
        backend, stream = context.backend, context.stream
        repack.repack(backend, step, source.address, source.nbytes, order, out.address, stream)
        return context.result(out)
