"""A QuantizedWeight under FSDP2. Each rank holds a slice of its codes and scales.

A part is cut as DTensor would cut it, whichever rows that leaves, so every format is served and the
state_dict is made of ordinary DTensors. Only the gathered weight has values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._errors import FormatError
from fewbits._formats.format import PLANES
from fewbits._formats.layout import Layout
from fewbits.torch._checkpoint import is_sharded
from fewbits.torch._parts import WeightParts
from fewbits.torch._read_only import aten
from fewbits.torch._subclass import Packed, QuantizedWeight, wrap

_LARGE_PARTS = (*PLANES, "scales", "zero_points", "mins")
# FSDP pads, flattens and trims its shard, whose parts are padded already.
_RESHAPES = {
    aten.view.default: lambda shard, shape: (
        torch.empty(shard.shape, device="meta").view(shape).shape
    ),
    aten.new_zeros.default: lambda shard, shape, **_: shape,
    aten.slice.Tensor: lambda shard, *cut: (
        aten.slice(shard.new_empty(shard.shape, device="meta"), *cut).shape
    ),
}


class Shard(Packed):
    """One rank's share of a weight. Its shape is that of the rows that FSDP believes it to have."""

    _facts = ("_layout", "_is_transposed", "_cut", "_rank", "_count")
    _layout: str
    _is_transposed: bool
    _cut: tuple[str, ...]  # the parts of which it has a slice. It has all of the others
    _rank: int
    _count: int
    pre_quant_scale: Tensor | None = None

    @classmethod
    def of(cls, weight: QuantizedWeight, rank: int, count: int, shape: Sequence[int]) -> Shard:
        parts = {name: getattr(weight, name) for name in weight._names}
        # A state_dict's DTensors are gathered as they are, and the backends lack 16-bit integers.
        sendable = (name for name, p in parts.items() if p.is_floating_point() or p.itemsize != 2)
        cut = tuple(name for name in sendable if name in _LARGE_PARTS)
        cut = cut if count > 1 else cut[:1]  # on a single rank, FSDP2 passes on only the first
        for name, whole in parts.items():
            if name in cut:
                size = -(-len(whole) // count)
                own = whole[rank * size : (rank + 1) * size]
                parts[name] = whole.new_zeros((size, *whole.shape[1:]))
                parts[name][: len(own)] = own
            else:
                parts[name] = whole.clone()
        facts = weight._layout, weight._is_transposed, cut, rank, count
        return cls._make(parts, facts, shape, weight.dtype)

    def _whole(self, gathered: Iterable[Tensor], dtype: torch.dtype) -> QuantizedWeight:
        """From the bytes of each part that was cut, joined over the ranks."""
        specs = Layout.from_text(self._layout).parts()
        parts = {name: getattr(self, name) for name in specs}
        for name, joined in zip(self._cut, gathered, strict=True):
            rows = joined.view(-1).view(parts[name].dtype).view(-1, *parts[name].shape[1:])
            parts[name] = rows[: specs[name][0][0]]
        stored = WeightParts(list(parts.values()), self._layout)
        return wrap(stored, dtype, self._is_transposed, self.pre_quant_scale)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], Shard]:
        return [getattr(self, name).view(-1).view(torch.uint8) for name in self._cut], self

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], shard: Shard, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        if out is None:
            return shard._whole(outputs, dtype), ()
        # Its large parts are views of the outputs. The others may have been loaded or moved since.
        others = (name for name in (*shard._names, "_layout") if name not in shard._cut)
        vars(out).update({name: getattr(shard, name) for name in others})
        return None

    def dequantize(self) -> Tensor:
        raise RuntimeError(
            "one rank's shard of a quantized weight has no values: use the parameter's "
            "full_tensor(), or read it while FSDP has it unsharded"
        )

    def _shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parts = {name: getattr(self, name) for name in self._names}
        if func in _RESHAPES:
            return self._make(
                parts, self._described(), _RESHAPES[func](*args, **kwargs), self.dtype
            )
        if func is aten.copy_.default and args[0].data_ptr() == args[1].data_ptr():
            return args[0]
        if func is aten.empty_like.default and kwargs.get("dtype", self.dtype) == self.dtype:
            return self._map(lambda part: torch.empty_like(part, device=kwargs.get("device")))
        if func is aten.constant_pad_nd.default:  # as full_tensor() does to a short shard
            shape = func(torch.empty(self.shape, device="meta"), *args[1:]).shape
            return self._make(parts, self._described(), shape, self.dtype)
        if func.name() == "_c10d_functional::all_gather_into_tensor":
            wait = torch.ops._c10d_functional.wait_tensor
            pieces = [wait(func(piece, *args[1:])) for piece in self.fsdp_pre_all_gather(None)[0]]
            values = self._whole(pieces, self.dtype).dequantize()
            padding = values.new_zeros((len(self) * self._count - len(values), *self.shape[1:]))
            return torch.cat([values, padding]) if len(padding) else values
        return super()._shortcut(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shard({self._rank} of {self._count}, shape={tuple(self.shape)})"


def shard_of(parameter: Any) -> Shard | None:
    local = getattr(parameter, "_local_tensor", None)
    return local if isinstance(local, Shard) else None


def start(initialize: Any, state: Any, parameter: Any, *arguments: Any, **options: Any) -> None:
    """In place of FSDPParam._init_sharded_param, which would copy decoded values into its shard."""
    if not isinstance(parameter, QuantizedWeight):
        initialize(state, parameter, *arguments, **options)
        return
    like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    initialize(state, nn.Parameter(like, requires_grad=False), *arguments, **options)
    if state.fsdp_placement.dim != 0 or state.post_forward_mesh_info not in (None, state.mesh_info):
        raise ValueError(
            "fully_shard: a quantized weight needs the placement Shard(0), and True or False for "
            "reshard_after_forward"
        )
    rank, count = (getattr(state.mesh_info, f"shard_mesh_{n}", v) for n, v in _UNSHARDED.items())
    shard = Shard.of(parameter, rank, count, state.sharded_size)
    if state.offload_to_cpu and not shard.is_meta:
        shard = shard._map(lambda part: part.cpu().pin_memory() if state.pin_memory else part.cpu())
    state._sharded_param_data = shard
    state.sharded_param = nn.Parameter(state.to_sharded_dtensor(shard), requires_grad=False)
    state._setattr_on_modules(state.sharded_param)


_UNSHARDED = {"rank": 0, "size": 1}


def _distributed(local: Tensor, like: Any, shape: Sequence[int]) -> Any:
    strides = torch.empty(shape, device="meta").stride()
    where = like.device_mesh, like.placements
    return type(like).from_local(local, *where, shape=torch.Size(shape), stride=strides)


def distributed_parts(parameter: Any) -> tuple[WeightParts, Tensor | None]:
    """With a DTensor for each that is cut, and then any factors of its columns."""
    shard, parts = parameter._local_tensor, []
    for name, (shape, _) in Layout.from_text(shard._layout).parts().items():
        part = getattr(shard, name)
        if name in shard._cut:
            part = _distributed(
                part[: max(shape[0] - shard._rank * len(part), 0)], parameter, shape
            )
        parts.append(part)
    return WeightParts(parts, shard._layout), shard.pre_quant_scale


def gathered(entries: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Every rank must call it."""
    whole = {key: entries[key].full_tensor() for key in sorted(keys) if is_sharded(entries[key])}
    return {**entries, **whole}


def load(module: nn.Module, name: str, weight: QuantizedWeight | None) -> None:
    parameter: Any = module._parameters[name]
    old: Shard = parameter._local_tensor
    if weight is not None and not _spec(old._layout).is_narrow:
        weight = weight._widened()
    is_alike = weight is not None and weight._names == old._names
    if weight is None or not is_alike or _spec(weight._layout) != _spec(old._layout):
        raise FormatError("it is not stored as the sharded layer is: load it, then shard")
    new = Shard.of(weight, old._rank, old._count, old.shape)
    if old.is_meta:
        local = _distributed(new, parameter, parameter.shape)
        module._parameters[name] = nn.Parameter(local, requires_grad=False)
        return
    old._layout = new._layout
    for part in old._names:
        getattr(old, part).copy_(getattr(new, part))


def _spec(layout: str) -> Any:
    return Layout.from_text(layout).spec
