"""Weights that transformers would cut up or write to disk as if they were floats.

It is made to hand each one over whole and in memory. Once that is quantized, this rank's share of
it is taken, or its parts are written out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight

from fewbits.torch import _cutting, _holding, _sharding
from fewbits.torch._checkpoint import is_sharded
from fewbits.torch._subclass import QuantizedWeight


class Placement:
    """`load_config` is what transformers is to load with."""

    def __init__(self, model: Any, names: Iterable[str], load_config: Any, index: Any) -> None:
        self._model, self._index = model, index
        self._device_map, self._folder = load_config.device_map, load_config.disk_offload_folder
        self._is_fsdp = any(type(each).__name__.startswith("FSDP") for each in model.modules())
        self.sharded: dict[str, Any] = {}  # the empty parameter that transformers made for each
        on_disk = {name: "cpu" for name in names if self.is_on_disk(name)}
        if on_disk and self._folder is None:
            raise ValueError(
                f"device_map puts {next(iter(on_disk))} on the disk, so fewbits needs an "
                "offload_folder to write its codes to"
            )
        self.load_config = load_config
        if on_disk:
            self.load_config = dataclasses.replace(
                load_config, device_map=self._device_map | on_disk
            )
        for name in names:
            module, attribute = self._owner(name)
            if is_sharded(empty := module._parameters[attribute]):
                self.sharded[name] = empty.requires_grad_(False)
                whole = torch.empty(empty.shape, dtype=empty.dtype, device="meta")
                module._parameters[attribute] = nn.Parameter(whole)
        self._require_one_kind()

    def _require_one_kind(self) -> None:
        config = getattr(self._model.config, "distributed_config", None)
        sizes = {kind: getattr(config, f"{kind}_size", None) or 1 for kind in ("tp", "ep", "pp")}
        if sizes["pp"] > 1 or (self._is_fsdp and max(sizes.values()) > 1):
            raise ValueError(
                "distributed_config: fewbits serves FSDP, or tensor and expert parallelism, but "
                "not both at once, nor pipeline parallelism"
            )

    def _owner(self, name: str) -> tuple[Any, str]:
        path, _, attribute = name.rpartition(".")
        return self._model.get_submodule(path), attribute

    def is_on_disk(self, name: str) -> bool:
        return bool(self._device_map and get_device(self._device_map, name) == "disk")

    def share_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's, which transformers then puts in the parameter that it had made."""
        (module, attribute), empty = self._owner(name), self.sharded[name]
        module._parameters[attribute] = empty
        if self._is_fsdp and isinstance(whole, QuantizedWeight):
            mesh = empty.device_mesh
            rank, count = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
            return _sharding.Shard.of(whole, rank, count, empty._local_tensor.shape)
        for axis in {each.dim for each in empty.placements if hasattr(each, "dim")}:
            picks = _picks(empty, axis)
            if not isinstance(whole, QuantizedWeight):
                whole = whole.index_select(axis, picks.to(whole.device))
                continue
            try:
                whole = _cutting.take(whole, axis, picks)
            except ValueError as error:
                raise ValueError(
                    f"tensor parallelism would give this rank {len(picks)} of the "
                    f"{empty.shape[axis]} entries of axis {axis}, but {error}. Use fewer ranks, "
                    "smaller blocks, or FSDP"
                ) from None
        return whole

    def write(self, name: str) -> None:
        """A parameter for the disk. accelerate's hook reads it from there."""
        module, attribute = self._owner(name)
        if (weight := module._parameters[attribute]).is_meta:
            return
        is_quantized = isinstance(weight, QuantizedWeight)
        entries = _holding.entries_of(name, weight) if is_quantized else {name: weight.data}
        for key, value in entries.items():
            offload_weight(value, key, self._folder, self._index)
        module._parameters[attribute] = nn.Parameter(weight.to("meta"), requires_grad=False)


def _picks(parameter: Any, axis: int) -> Tensor:
    """The entries of an axis that this rank holds."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    shape = [size if at == axis else 1 for at, size in enumerate(parameter.shape)]
    places = [p if getattr(p, "dim", None) == axis else Replicate() for p in parameter.placements]
    numbers = torch.arange(shape[axis]).view(shape)
    cut = distribute_tensor(numbers, parameter.device_mesh, places, src_data_rank=None)
    return cut.to_local().flatten()


def with_offloaded(model: Any) -> dict[str, Tensor] | None:
    """The state_dict, with the quantized weights that are offloaded read back. None if none is."""
    entries, ignored = {}, model._keys_to_ignore_on_save or ()
    for path, module in model.named_modules():
        offloaded: Any = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        for name in getattr(offloaded, "weights", ()):
            entries[f"{path}.{name}"] = _holding.entries_of(f"{path}.{name}", offloaded[name])
    if not entries:
        return None
    state: dict[str, Tensor] = model.state_dict()
    for name, own in entries.items():
        state |= own
        if any(key in ignored for key in own):  # it is tied to another
            del state[name]
    return state
