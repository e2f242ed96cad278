"""A quantized weight as loose tensors, which is how layers hold it and how a graph sees it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits import _tensor
from fewbits._dtypes import FLOAT32
from fewbits._formats.layout import FOUR_BIT, NESTED_BLOCKSIZE, Layout, check_blocksize
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor

MAX_VIEWS = 2**15  # enough for the layers of a large mixture of experts

_views: dict[tuple[Any, ...], QuantizedTensor] = {}


class Packed(NamedTuple):
    codes: Tensor
    scales: Tensor
    nested_scales: Tensor | None
    nested_table: Tensor | None
    nested_offset: Tensor | None
    format: str
    shape: tuple[int, ...]
    blocksize: int


def int8(codes: Tensor, scales: Tensor) -> Packed:
    shape = codes.shape
    return Packed(codes, scales, None, None, None, "int8", shape, shape[-1])


def quantize(values: Tensor, format: str, **options: Any) -> Packed:
    q = codec.quantize(values, format, **options)
    parts = (q._parts.get(name) for name in Packed._fields[: Packed._fields.index("format")])
    return Packed._make((*parts, format, q.shape, q.blocksize))


def layout(weight: Packed) -> list[object]:
    """All but the values."""
    return [(part.shape, part.dtype) if isinstance(part, Tensor) else part for part in weight]


def view(weight: Packed) -> QuantizedTensor:
    """The weight for one operation. It may not own its memory: do not keep it.

    A QuantizedTensor carries checked plans, which make a repeated product cheap. But offloading and
    FSDP swap or free a parameter's memory unannounced, so one that a layer kept would go stale and
    hold that memory. These are found by address instead, and hold nothing.
    """
    codes, scales, nested_scales, nested_table, nested_offset, format, shape, blocksize = weight
    key: tuple[Any, ...] = (
        codes.data_ptr(),
        codes.nbytes,
        codes.is_contiguous(),
        codes.get_device(),
        scales.data_ptr(),
        scales.nbytes,
        format,
        shape,
        blocksize,
    )
    if nested_scales is not None and nested_table is not None and nested_offset is not None:
        key += (nested_scales.data_ptr(), nested_table.data_ptr(), nested_offset.data_ptr())
    return _views.get(key) or _add_view(key, weight)


def _add_view(key: tuple[Any, ...], weight: Packed) -> QuantizedTensor:
    if weight.format in FOUR_BIT:
        check_blocksize("the weight's blocksize", weight.format, weight.blocksize)
    nested = 0 if weight.nested_scales is None else NESTED_BLOCKSIZE
    form = Layout(weight.format, tuple(weight.shape), FLOAT32, weight.blocksize, nested)
    given = {name: getattr(weight, name) for name in form.parts()}
    # A module that knows nothing of scales moves the codes without them.
    here = {name: part.to(weight.codes.device) for name, part in given.items()}
    q = _tensor.from_parts(form, here)
    addresses = [(part.data_ptr(), given[name].data_ptr()) for name, part in q._parts.items()]
    if all(used == stored != 0 for used, stored in addresses):
        if len(_views) >= MAX_VIEWS:
            _views.clear()
        _views[key] = _tensor.assemble(form, {n: _borrow(p) for n, p in q._parts.items()})
    return q


def _borrow(tensor: Tensor) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
