"""Joins packed matrices into one weight, or into a stack of experts, and changes no value."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np

from fewbits import _tensor
from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import Field, Gather
from fewbits._dtypes import FLOAT32, UINT8
from fewbits._formats import slicing
from fewbits._formats.catalog import CATALOG
from fewbits._formats.format import Format
from fewbits._formats.layout import Layout
from fewbits._formats.widening import wide_format, wide_layout
from fewbits._ops import codec, repack
from fewbits._tensor import QuantizedTensor, assemble, concatenate, from_parts


def stacked(experts: Iterable[list[QuantizedTensor]], alternate: bool) -> QuantizedTensor:
    """From each expert's matrices, which are joined as `of_halves` joins stacks."""
    if alternate:
        return concatenate([of_halves([*map(_as_stack, halves)], True) for halves in experts])
    return concatenate([_as_stack(concatenate(halves)) for halves in experts])


def _as_stack(q: QuantizedTensor) -> QuantizedTensor:
    layout = q._layout
    if layout.is_llm_int8:  # whose products would quantize x, and take no stack
        layout = Layout(layout.spec.variant(blocksize=layout.cols), layout.shape, layout.dtype)
    return assemble(*slicing.reshaped(slicing.Stored(layout, q._parts), (1, *q.shape)))


def of_halves(halves: list[QuantizedTensor], alternate: bool) -> QuantizedTensor:
    """Joins whole stacks along their outputs, a row or an expert of each in turn."""
    if len(halves) == 1:
        return halves[0]
    if halves[0]._layout.spec.is_trellis:
        if alternate:
            raise ValueError("the rows of trellis codes cannot alternate")
        return stacked(map(list, zip(*halves, strict=True)), False)
    (count, rows, cols), joined = halves[0].shape, concatenate(halves)
    halves.clear()
    spec, turns = joined._layout.spec, count * rows if alternate else count
    if spec.flat and cols % spec.blocksize:
        joined = assemble(*slicing.in_blocks(joined._stored(), math.gcd(cols, spec.blocksize)))
        spec = joined._layout.spec
    if spec.block_rows > 1 and (alternate or rows % spec.block_rows):
        joined = assemble(*slicing.in_rows(joined._stored()))
        spec = joined._layout.spec
    layout, parts = Layout(spec, (count, 2 * rows, cols), joined.dtype), {}
    for part, (shape, dtype) in layout.parts().items():
        if part == "positions":
            first, second = np.split(joined._stored().host(part), 2)
            if not np.array_equal(first, second):
                raise ValueError("the tensors order their columns differently")
            parts[part] = joined._stored().placed(first)
            continue
        nbytes = math.prod(shape) * dtype.itemsize
        run = nbytes // (2 * turns)
        data = joined._adapter.view(joined._parts[part], (nbytes,), UINT8)
        step = Gather((turns, 2, run), 8, (Field(8, (8 * run, 4 * nbytes, 8)),))
        parts[part] = joined._adapter.view(repack.gather(data, step), shape, dtype)
    return assemble(layout, parts)


def _levels(spec: Format) -> HostArray:
    """Of each code, as integers: E2M1's halves are doubled."""
    every_byte, spec = np.arange(256, dtype=UINT8), wide_format(spec)
    if spec.codes in ("int8", "uint8"):
        return every_byte.view(spec.codes).astype(np.int16)
    levels = np.array(spec.levels)
    levels = levels * 2 if (levels % 1).any() else levels
    if not levels.size or (levels % 1).any() or np.ptp(levels) > 255:
        raise ValueError(f"they differ in format, and the levels of {spec.name} are not integers")
    return levels.astype(np.int16)


def common_format(layouts: Collection[Layout]) -> Format | None:
    """One that holds weights of different integer formats. None if they can be joined as they are.

    It has the smallest of their blocks, and float32 scales and mins.
    """
    if len(layouts) == 1 or all(layout.spec.flat for layout in layouts):
        return None
    if any(layout.spec.is_trellis for layout in layouts):
        raise ValueError("they differ in the rate or the codebook of their trellis codes")
    if any(layout.spec.flat or layout.spec.permuted for layout in layouts):
        raise ValueError("they differ in format, and have act-order or blocks that span rows")
    bits = 4 if all(np.ptp(_levels(layout.spec)) < 16 for layout in layouts) else 8
    block = math.gcd(*(wide_layout(layout).blocksize for layout in layouts))
    return CATALOG[f"uint{bits}"].variant(blocksize=block, scales="float32")


def widening(spec: Format) -> Callable[[QuantizedTensor], QuantizedTensor]:
    """To a `common_format`, on the host. A value changes by no more than float32's rounding."""
    bits, block = spec.bits, spec.blocksize

    def widened(q: QuantizedTensor) -> QuantizedTensor:
        q = _tensor.widened(q)
        levels, codes = _levels(q._layout.spec), q._parts["codes"]
        is_nibbles = len(levels) == 16

        def level(code: int) -> HostArray:
            """What the code stands for in each of the new blocks."""
            filled = np.full(codes.shape, code * 17 if is_nibbles else code, UINT8).view(
                codes.dtype
            )
            probe = from_parts(q._layout, q._parts | {"codes": filled})
            return np.array(codec.dequantize(probe, dtype=FLOAT32)[..., ::block])

        mins = level(int(levels.argmin()))
        scales = (level(int(levels.argmax())) - mins) / np.float32(np.ptp(levels))
        old = codes.view(UINT8)
        if is_nibbles:
            old = np.stack([old & 15, old >> 4], -1).reshape(q.shape)
        new = (levels - levels.min()).astype(UINT8)[old]
        if bits == 4:
            new = new[..., ::2] | new[..., 1::2] << 4
        parts = {"codes": new, "scales": scales, "mins": mins}
        return assemble(Layout(spec, q.shape, q.dtype), parts)

    return widened
