"""What the containers of integer weights share: streams of codes, groups, and act-order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import Field, Gather, Layer, Part, in_planes
from fewbits._dtypes import INT32, Shape
from fewbits._errors import FormatError
from fewbits._formats import catalog, widening
from fewbits._formats.format import ROW, Format


def signed(bits: int, blocksize: int, scales: str, cols: int = 0) -> Format:
    """Of levels around zero. A zero point is then held less 2**(bits - 1) too."""
    format = catalog.signed(f"int{bits}", bits, blocksize).variant(scales=scales)
    return widening.wide_format(format) if cols % format.row_step else format


def unpacked(
    stream: Part, shape: Shape, bits: int, format: Format, order: HostArray | None = None
) -> dict[str, Part]:
    """From rows that are streams of unsigned codes, each in whole 32-bit words."""
    rows, cols = math.prod(shape[:-1]), shape[-1]
    row_bits = 32 * words(cols, bits)
    addend = -(2 ** (bits - 1)) if format.codes == "int8" else 0
    is_as_stored = row_bits == cols * bits and format.planes == {"codes": (bits, 0)}
    if is_as_stored and not addend and order is None:
        return {"codes": stream}
    codes = Gather((rows, cols), format.bits, (Field(bits, (row_bits, bits)),), addend, order)
    steps = in_planes(codes, format) if format.width else {"codes": codes}
    return {part: stream._replace(steps=(*stream.steps, step)) for part, step in steps.items()}


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def group_size(layer: Layer, ending: str, cols: int, groups: int, stated: Sequence[int]) -> int:
    """The stated size that cuts a row into so many groups. The last one may be short."""
    sizes = [cols if size == -1 else size for size in stated]
    fitting = [size for size in sizes if size > 0 and -(-cols // size) == groups]
    if not fitting:
        found = f"{groups} groups to a row of {cols}"
        raise layer.disagreement(ending, found, (f"groups of {size}" for size in stated))
    return ROW if groups == 1 else min(fitting, key=lambda size: cols % size > 0)


def act_order(
    layer: Layer, ending: str, cols: int, blocksize: int
) -> tuple[HostArray | None, dict[str, Part]]:
    """The order of columns that makes each group contiguous, and the part that undoes it."""
    if not layer.has(ending):
        return None, {}
    layer.require(ending, (cols,), "I32", "I64")
    groups, plain = layer.read(ending), np.arange(cols) // (blocksize or cols)
    if np.array_equal(groups, plain):
        return None, {}
    if groups.min() < 0 or groups.max() > plain[-1]:
        raise FormatError(
            f"{layer.key(ending)!r} runs from {groups.min()} to {groups.max()}, but the groups "
            f"are 0 to {plain[-1]}"
        )
    order = np.argsort(groups, kind="stable").astype(INT32)
    if not np.array_equal(groups[order], plain):
        raise FormatError(f"{layer.key(ending)!r} must give each group {blocksize} columns")
    return order, {"positions": Part(np.argsort(order).astype(INT32))}


def all_equal(stream: HostArray, bits: int, value: int) -> bool:
    """Whether each field in rows of 32-bit words has this value."""
    period = sum(value << bits * i for i in range(32)).to_bytes(4 * bits, "little")
    return bool((stream == np.resize(np.frombuffer(period, "<i4"), stream.shape[-1])).all())
