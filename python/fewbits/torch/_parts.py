"""A quantized weight as loose tensors, which is how layers hold it and how a graph sees it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import DisableTorchFunctionSubclass

from fewbits import _arrays, _tensor
from fewbits._arrays.torch_adapter import ADAPTER, torch_dtype
from fewbits._containers import bitsandbytes
from fewbits._errors import FormatError
from fewbits._formats import widening
from fewbits._formats.layout import INTEGERS, Layout
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor

Conversion = Callable[[Tensor], Tensor]

MAX_LOCATED = 2**15  # enough for the layers of a large mixture of experts

_data_ptr = Tensor.data_ptr


class WeightParts(NamedTuple):
    parts: Sequence[Tensor]  # in the order of Layout.parts(); codes may pose as any dtype and shape
    layout: str  # as text, which is cheap to hash and which a graph can hold

    @property
    def shape(self) -> tuple[int, ...]:
        return Layout.from_text(self.layout).shape

    @property
    def dtype(self) -> torch.dtype:
        """The original's. bitsandbytes' int8 does not record one."""
        layout = Layout.from_text(self.layout)
        return torch.float32 if layout.is_llm_int8 else torch_dtype(layout.dtype)


# The same as a plain tuple, which takes a tenth of the time to make.
Pair = tuple[Sequence[Tensor], str]


def ordinary(tensor: Tensor) -> Tensor:
    """The same memory, but not an inference tensor, which counts no edits and allows few."""
    if not tensor.is_inference() or type(tensor) not in (Tensor, torch.nn.Parameter):
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return alias.set_(tensor.untyped_storage(), *place)


def stationary(tensor: Tensor) -> Tensor:
    """Marks a tensor as parameters are, or compiled CUDA graphs would copy it at every replay.

    This is torch._dynamo.mark_static_address, less the seconds that importing it takes.
    """
    tensor = ordinary(tensor)
    vars(tensor)["_dynamo_static_input_type"] = "unguarded"
    return tensor


def keep_bits(convert: Conversion, tensor: Tensor) -> Tensor:
    """Moves a tensor as `convert` would, but never casts it: that would destroy codes or scales."""
    probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    moved = convert(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)
    return moved if tensor.is_inference() else ordinary(moved)


def from_tensor(q: QuantizedTensor) -> WeightParts:
    """It shares the memory of `q`, if that is PyTorch's or writable memory of the host."""
    if not isinstance(q._parts["codes"], Tensor):
        if not ADAPTER.serves(q.device):
            raise ValueError(f"PyTorch cannot hold a weight on {q.device}; use q.to('cpu')")
        q = _tensor.moved(q, q.device, ADAPTER)
    return WeightParts(
        [ordinary(q._parts[name].detach()) for name in q._layout.parts()], q._layout.to_text()
    )


def widened(weight: WeightParts) -> WeightParts:
    if weight.parts[0].is_meta:
        return empty(widening.wide_layout(Layout.from_text(weight.layout)))
    return from_tensor(_tensor.widened(_checked(weight)))


def _options_of(weight: WeightParts) -> dict[str, Any] | None:
    """Those of `quantize` that give its format. None if fewbits only reads that."""
    layout = Layout.from_text(weight.layout)
    spec = layout.spec
    if bitsandbytes.holds(layout):
        return {"blocksize": layout.blocksize, "nested": bool(layout.nested_blocksize)}
    if spec.name in (*INTEGERS, "int8") and spec.blocksize:
        return {"blocksize": spec.blocksize, "symmetric": not spec.zero_points}
    return {} if spec.name in ("mxfp4", "nvfp4", "fp8") else None


def can_quantize_like(weight: WeightParts) -> bool:
    return _options_of(weight) is not None


def quantize_like(values: Tensor, weight: WeightParts) -> WeightParts:
    """Floats in the format of another weight. A FormatError if fewbits only reads that format."""
    format, options = Layout.from_text(weight.layout).format, _options_of(weight)
    if not values.is_floating_point():
        raise FormatError(f"it is {values.dtype}, and has no scales beside it")
    if options is None:
        raise FormatError(f"this {format} can be read, but floats cannot be quantized to it")
    return from_tensor(codec.quantize(values, format, **options))


def empty(layout: Layout) -> WeightParts:
    """On the meta device."""
    specs = layout.parts().values()
    parts = [torch.empty(shape, dtype=torch_dtype(dtype), device="meta") for shape, dtype in specs]
    return WeightParts(parts, layout.to_text())


def to_tensor(weight: WeightParts) -> QuantizedTensor:
    """Checked, and keeping its memory alive. Only parts that are out of place are copied."""
    found, storages = locate(weight)
    if not storages:
        return found.q
    parts = {}
    with DisableTorchFunctionSubclass():
        for (name, shape, dtype), part in zip(found.forms, weight.parts, strict=True):
            if part.dtype is not dtype:
                part = part.view(-1).view(dtype)
            parts[name] = part.detach() if part.shape == shape else part.view(*shape)
    return _tensor.assemble(found.q._layout, parts)


Storages = tuple[UntypedStorage, ...]


class Located(NamedTuple):
    """A weight at known addresses. If it has any, it owns neither its codes nor its scales."""

    q: QuantizedTensor  # which has the plan cache
    addresses: tuple[int, ...] = ()
    watched: Any = None  # weak references to the storages of those two, then their addresses
    others: tuple[Any, ...] = ()  # other parts' storages, kept until one of those two goes
    offsets: Sequence[int] = ()  # of each part in its storage
    forms: Sequence[tuple[str, torch.Size, torch.dtype]] = ()

    def recall(self, weight: WeightParts, storages: Storages) -> WeightParts:
        """The weight that was located, even if its tensors have been given other `.data` since."""
        with DisableTorchFunctionSubclass():
            if tuple(map(_data_ptr, weight.parts)) == self.addresses:
                return weight
        parts = []
        others = [storages[other] if type(other) is int else other for other in self.others]
        places = zip(self.q._parts.values(), (*storages, *others), self.offsets, strict=True)
        for like, storage, offset in places:
            if storage.nbytes() < offset * like.element_size() + like.nbytes:
                raise RuntimeError("a quantized weight that a gradient needs has been freed")
            parts.append(like.new_empty(0).set_(storage, offset, like.shape))
        return WeightParts(parts, weight.layout)


_located: dict[tuple[Any, ...], Located] = {}


def locate(weight: Pair) -> tuple[Located, Storages]:
    """The weight with its plan cache, and the storages to hold for as long as it is used.

    Offloading and FSDP swap or free a parameter's memory unannounced, so a QuantizedTensor that a
    layer kept would go stale and hold that memory. These are found by address instead. The
    storages are the caller's guard against another thread's freeing them under a kernel.
    """
    parts, layout = weight
    try:
        with DisableTorchFunctionSubclass():
            codes, scales = parts[0], parts[1]
            addresses: tuple[int, ...]
            if len(parts) == 2:
                addresses = _data_ptr(codes), _data_ptr(scales)
            else:
                addresses = tuple(map(_data_ptr, parts))
            key = addresses, layout, codes.nbytes, scales.nbytes, codes.is_contiguous()
    except (RuntimeError, TypeError, AttributeError, IndexError):  # not plain tensors
        return Located(_checked(weight)), ()
    found = _located.get(key)
    if found is not None:
        of_codes, of_scales, places = found.watched
        storages = of_codes(), of_scales()
        # A storage that was freed in place may be back elsewhere, with another at its address.
        try:
            if (storages[0].data_ptr(), storages[1].data_ptr()) == places:
                return found, storages
        except (AttributeError, RuntimeError):  # it has gone, or only its Python object is left
            del storages
    return _learn(key, weight)


def _checked(weight: Pair) -> QuantizedTensor:
    tensors, layout = weight[0], Layout.from_text(weight[1])
    specs = layout.parts()
    if len(tensors) != len(specs) or not all(isinstance(part, Tensor) for part in tensors):
        raise TypeError(f"a weight in {layout.format} needs a tensor for each of {list(specs)}")
    parts: dict[str, Tensor] = {}
    for (name, (_, dtype)), given in zip(specs.items(), tensors, strict=True):
        part = _arrays.accept(f"the weight's {name}", given)[1]
        # A module that knows nothing of scales moves the codes without them, or casts them.
        if parts:
            widens = part.is_floating_point() and dtype.name == "float32"
            part = part.to(parts["codes"].device, torch_dtype(dtype) if widens else part.dtype)
        parts[name] = part.detach()
    return _tensor.from_parts(layout, parts)


def _learn(key: tuple[Any, ...], weight: Pair) -> tuple[Located, Storages]:
    q = _checked(weight)
    parts = q._parts.values()
    addresses = tuple(map(_data_ptr, parts))
    if addresses != key[0] or not all(addresses):
        return Located(q), ()

    def forget(_: object, located: dict[Any, Any] = _located) -> None:
        located.pop(key, None)

    codes, scales, *others = (part.untyped_storage() for part in parts)
    # A part that lies in the same storage as one of those two must not keep it alive.
    kept = tuple(0 if other is codes else 1 if other is scales else other for other in others)
    if len(_located) >= MAX_LOCATED:
        _located.clear()
    places = codes.data_ptr(), scales.data_ptr()
    found = _located[key] = Located(
        _tensor.assemble(q._layout, {name: _borrow(part) for name, part in q._parts.items()}),
        addresses,
        (weakref.ref(codes, forget), weakref.ref(scales, forget), places),
        kept,
        [int(part.storage_offset()) for part in parts],
        [(name, part.shape, part.dtype) for name, part in q._parts.items()],
    )
    return found, (codes, scales)


def _borrow(tensor: Tensor) -> Tensor:
    return tensor_at(tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.device)


def tensor_at(address: int, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    """A contiguous tensor over memory that someone else owns."""
    nbytes = math.prod(shape) * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    empty: Any = torch.empty(0, dtype=dtype, device=device)
    tensor: Tensor = empty.set_(storage, 0, shape)
    return tensor
