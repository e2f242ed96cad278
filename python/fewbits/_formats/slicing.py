"""Cutting and joining weights along their first axis. No decoded value ever changes.

Where a cut falls inside a block, the block is split and its scale repeated. Scales that are nested
as bitsandbytes' are become float32 instead, since an offset belongs to a whole tensor. Trellis
codes are rotated, so a block of them cannot be split.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fewbits import _arrays
from fewbits._arrays import Array, HostArray
from fewbits._dtypes import FLOAT32, Shape
from fewbits._formats import widening
from fewbits._formats.format import PLANES, TILE, Format
from fewbits._formats.layout import Layout

_PER_BLOCK = ("scales", "zero_points", "mins")
_PER_RUN = ("nested_scales", "nested_mins")


class Stored(NamedTuple):
    layout: Layout
    parts: dict[str, Array]

    def host(self, part: str) -> HostArray:
        return _arrays.to_numpy(self.parts[part])

    def placed(self, array: HostArray) -> Array:
        adapter, codes = _arrays.accept("the weight", self.parts["codes"])
        return _arrays.move(np.ascontiguousarray(array), adapter.device(codes), adapter)


def cut(weight: Stored, start: int, stop: int) -> Stored:
    """Shares the weight's memory, but for the parts that have to change."""
    if len(weight.layout.shape) == 1:
        weight = _flattened(weight)
    layout = weight.layout
    shape = (stop - start, *layout.shape[1:])
    if layout.spec.is_trellis:
        return _cut_trellis(weight, start, stop)
    if not math.prod(shape):
        start = 0
    if not layout.spec.flat:
        if len(shape) == 2:
            weight = _with_block_rows(weight, math.gcd(layout.spec.block_rows, start))
        return _window(weight, (start, *shape[1:]), shape)

    # First to the last boundary before the cut, so that the rest is proportional to the result.
    first, size = start * math.prod(shape[1:]), math.prod(shape)
    lead = first % math.lcm(_span(layout), 8 // layout.spec.bits)
    if not lead:
        return _window(weight, (first,), shape)
    weight = unnested(_window(weight, (first - lead,), (lead + size,)))
    block, span = math.gcd(layout.blocksize, lead), math.gcd(_span(weight.layout), lead)
    result = _window(_with_blocks(weight, block, span), (lead,), shape)
    if layout.spec.bits == 4 and lead % 2:
        result.parts["codes"] = _packed(result, _nibbles(weight)[lead:])
    return result


def reshaped(weight: Stored, shape: Shape) -> Stored:
    """With or without a first axis of one."""
    if weight.layout.spec.is_trellis:
        return _trellis_window(weight, Layout(weight.layout.spec, shape, weight.layout.dtype), {})
    return _window(weight, (0, 0), shape)


def in_blocks(weight: Stored, block: int) -> Stored:
    """With flat blocks of a size that divides its own."""
    return _with_blocks(unnested(weight), block, block)


def in_rows(weight: Stored) -> Stored:
    """With the scales that several rows of a matrix share repeated for each."""
    old = weight.layout
    picks = np.arange(old.matrix_rows) // old.spec.block_rows
    new = Layout(old.spec.variant(block_rows=1), old.shape, old.dtype)
    shared = (part for part in _PER_BLOCK if part in weight.parts)
    return Stored(
        new, weight.parts | {p: weight.placed(weight.host(p)[..., picks, :]) for p in shared}
    )


def join(weights: Sequence[Stored]) -> Stored:
    """The weights have one library, device and dtype, and differ in their first size only."""
    weights = [w for w in weights if w.layout.shape[0]] or weights[:1]
    if len(weights) == 1:
        return weights[0]
    shape = (sum(w.layout.shape[0] for w in weights), *weights[0].layout.shape[1:])
    if any(w.layout.spec.is_trellis for w in weights):
        spec = _joined_trellis([w.layout for w in weights])
    else:
        weights = _alike([unnested(_flattened(w) if len(shape) == 1 else w) for w in weights])
        spec = weights[0].layout.spec
    first = weights[0]
    layout = Layout(spec, shape, first.layout.dtype)
    is_ragged = layout.spec.bits == 4 and any(math.prod(w.layout.shape) % 2 for w in weights)
    parts = {}
    for part, (part_shape, _) in layout.parts().items():
        if _is_shared(layout, part):
            if any(w.host(part).tobytes() != first.host(part).tobytes() for w in weights[1:]):
                what = (
                    "order their columns differently"
                    if part == "positions"
                    else "have other tables"
                )
                raise ValueError(f"concatenate: the tensors {what}, so they must stay apart")
            parts[part] = first.parts[part]
        elif part == "codes" and is_ragged:
            parts[part] = _packed(
                Stored(layout, first.parts), np.concatenate([*map(_nibbles, weights)])
            )
        else:
            adapter = _arrays.accept("the weight", first.parts[part])[0]
            parts[part] = adapter.join([w.parts[part] for w in weights], part_shape)
    return Stored(layout, parts)


def _alike(weights: list[Stored]) -> list[Stored]:
    """In one format, in which each ends where a block does."""
    layouts = [w.layout for w in weights]
    if all(layout.spec.flat for layout in layouts):
        sizes = [math.prod(layout.shape) for layout in layouts[:-1]]
        block = math.gcd(*sizes, *(layout.blocksize for layout in layouts))
        span = math.gcd(*sizes, *map(_span, layouts))
        weights = [_with_blocks(w, block, span) for w in weights]
    elif len(layouts[0].shape) == 2:
        heights = [layout.spec.block_rows for layout in layouts]
        height = math.gcd(*heights, *(layout.rows for layout in layouts[:-1]))
        weights = [_with_block_rows(w, height) for w in weights]
    _require_one_format([weight.layout.spec for weight in weights])
    return weights


def _require_one_format(specs: Sequence[Format]) -> None:
    first = dataclasses.asdict(specs[0])
    for spec in dict.fromkeys(specs):
        for field, value in dataclasses.asdict(spec).items():
            if value != first[field]:
                raise ValueError(
                    f"concatenate: the tensors must have one format, but the {field} of one is "
                    f"{first[field]!r} and of another {value!r}. Quantize them alike"
                )


def _joined_trellis(layouts: Sequence[Layout]) -> Format:
    """Matrices become the sections of one, as each has its own input scales."""
    specs = [layout.spec for layout in layouts]
    if len(layouts[0].shape) > 2:
        _require_one_format(specs)
        return specs[0]
    _require_one_format([spec.variant(sections=1) for spec in specs])
    if len(heights := {layout.rows // layout.spec.sections for layout in layouts}) > 1:
        raise ValueError(
            f"concatenate: matrices of trellis codes must have one height, not {sorted(heights)}"
        )
    return specs[0].variant(sections=sum(spec.sections for spec in specs))


def _cut_trellis(weight: Stored, start: int, stop: int) -> Stored:
    old, spec = weight.layout, weight.layout.spec
    shape, sizes = (stop - start, *old.shape[1:]), {p: s for p, (s, _) in old.parts().items()}
    if len(shape) > 2:
        starts = {part: start * math.prod(size[1:]) for part, size in sizes.items()}
        return _trellis_window(weight, Layout(spec, shape, old.dtype), starts)
    height = old.rows // spec.sections
    section, lead = divmod(start, height)
    is_within = lead + shape[0] <= height and not lead % spec.block_rows
    if not is_within and (lead or stop % height):
        raise ValueError(
            f"trellis codes are rotated, so a slice must start at a multiple of {spec.block_rows} "
            f"within a section of {height} rows, or be whole sections; not {start}:{stop}. For "
            "other rows, use fewbits.embedding"
        )
    tile_rows, words = sizes["codes"]
    starts = {
        "codes": (section * tile_rows // spec.sections + lead // TILE) * words,
        "scales": start,
        "input_scales": section * old.cols,
    }
    spec = spec.variant(sections=1 if is_within else shape[0] // height)
    return _trellis_window(weight, Layout(spec, shape, old.dtype), starts)


def _trellis_window(weight: Stored, layout: Layout, starts: dict[str, int]) -> Stored:
    parts = {}
    for part, (shape, _) in layout.parts().items():
        adapter, array = _arrays.accept(f"the weight's {part}", weight.parts[part])
        parts[part] = adapter.window(array, starts.get(part, 0), shape)
    return Stored(layout, parts)


def _is_shared(layout: Layout, part: str) -> bool:
    """Whether all of the first axis has the same one."""
    if part == "positions":
        return len(layout.shape) <= 2
    return part not in (*PLANES, "input_scales", *_PER_BLOCK, *_PER_RUN)


def _span(layout: Layout) -> int:
    """Elements under one nested scale, or else in one block."""
    return layout.blocksize * (layout.nested_blocksize or 1)


def _window(weight: Stored, skipped: Shape, shape: Shape) -> Stored:
    """The weight of `shape` that follows one of shape `skipped`, which ends with its blocks."""
    spec, dtype = weight.layout.spec, weight.layout.dtype
    before, layout = Layout(spec, skipped, dtype).parts(), Layout(spec, shape, dtype)
    parts = {}
    for part, (part_shape, _) in layout.parts().items():
        start = 0 if _is_shared(weight.layout, part) else math.prod(before[part][0])
        if part == "codes" and spec.flat:
            start = math.prod(skipped) * spec.bits // 8
        adapter, array = _arrays.accept(f"the weight's {part}", weight.parts[part])
        parts[part] = adapter.window(array, start, part_shape)
    return Stored(layout, parts)


def _flattened(weight: Stored) -> Stored:
    """Of a single row, whose blocks may as well be flat. Narrow codes cannot be."""
    weight = Stored(*widening.widened(*weight))
    layout = weight.layout
    if layout.spec.flat:
        return weight
    if layout.spec.permuted:
        raise ValueError("a row with permuted columns cannot be cut or joined: dequantize it")
    spec = layout.spec.variant(
        flat=True,
        block_rows=1,
        blocksize=layout.blocksize or 1,
        nested_blocksize=layout.nested_blocksize,
    )
    return reshaped(Stored(Layout(spec, layout.shape, layout.dtype), weight.parts), layout.shape)


def unnested(weight: Stored) -> Stored:
    layout = weight.layout
    if layout.spec.scales != "table":
        return weight
    codes = weight.host("scales")
    runs = np.arange(codes.shape[-1]) // layout.nested_blocksize
    with np.errstate(all="ignore"):
        scales = weight.host("nested_table")[codes] * weight.host("nested_scales")[..., runs]
        scales += weight.host("nested_offset")
    spec = layout.spec.variant(scales=FLOAT32.name, nested=None, nested_blocksize=0)
    plain = Layout(spec, layout.shape, layout.dtype)
    parts = weight.parts | {"scales": weight.placed(scales)}
    return Stored(plain, {part: parts[part] for part in plain.parts()})


def _repeated(weight: Stored, layout: Layout, times: Callable[[str], int]) -> Stored:
    parts = dict(weight.parts)
    for part, (shape, _) in layout.parts().items():
        if part in (*_PER_BLOCK, *_PER_RUN) and times(part) > 1:
            picks = np.arange(shape[0]) // times(part)
            parts[part] = weight.placed(weight.host(part)[picks])
    return Stored(layout, parts)


def _with_blocks(weight: Stored, block: int, span: int) -> Stored:
    """For flat blocks. The new sizes divide the old."""
    old = weight.layout
    run = span // block if old.spec.nested else 0
    new = Layout(old.spec.variant(blocksize=block, nested_blocksize=run), old.shape, old.dtype)
    blocks, runs = old.blocksize // block, _span(old) // span
    return _repeated(weight, new, lambda part: runs if part in _PER_RUN else blocks)


def _with_block_rows(weight: Stored, height: int) -> Stored:
    old = weight.layout
    new = Layout(old.spec.variant(block_rows=height), old.shape, old.dtype)
    return _repeated(weight, new, lambda _: old.spec.block_rows // height)


def _shifts(layout: Layout) -> HostArray:
    return np.array([4, 0] if layout.spec.codes == "high_nibble_first" else [0, 4], np.uint8)


def _nibbles(weight: Stored) -> HostArray:
    pairs = weight.host("codes").reshape(-1, 1) >> _shifts(weight.layout) & 15
    return pairs.reshape(-1)[: math.prod(weight.layout.shape)]


def _packed(weight: Stored, nibbles: HostArray) -> Array:
    pairs = np.pad(nibbles, (0, len(nibbles) % 2)).reshape(-1, 2) << _shifts(weight.layout)
    return weight.placed(pairs[:, :1] | pairs[:, 1:])
