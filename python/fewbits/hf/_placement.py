"""Weights that transformers would cut up or write to disk as if they were floats.

It is made to hand each one over whole and on the host, where a file's tensor is only a mapping of
its pages. This rank's share is then taken from it, or its parts are written out.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device, offload_weight

from fewbits._arrays import HostArray
from fewbits._containers import keys
from fewbits._convert.matching import origins
from fewbits._errors import FormatError
from fewbits._files.reader import Checkpoint
from fewbits._formats import cuts
from fewbits._formats.layout import Layout
from fewbits.hf._weights import Slot
from fewbits.torch import _cutting, _holding, _sharding
from fewbits.torch._checkpoint import is_sharded, keys_beside
from fewbits.torch._subclass import Packed, QuantizedWeight


class Placement:
    """`load_config` is what transformers is to load with."""

    def __init__(
        self, model: Any, slots: Mapping[str, Slot], load_config: Any, index: Any, staged: list[str]
    ) -> None:
        """`staged` are further weights that must come on the host."""
        self._model, self._slots, self._index = model, slots, index
        self._device_map, self._folder = load_config.device_map, load_config.disk_offload_folder
        self._is_fsdp = any(type(each).__name__.startswith("FSDP") for each in model.modules())
        self.sharded: dict[str, Any] = {}  # the empty parameter that transformers made for each
        self.picks: dict[str, cuts.Picks] = {}  # this rank's, by the axes of the codes
        on_host = [name for name in slots if self.is_on_disk(name)]
        if on_host and self._folder is None:
            raise ValueError(
                f"device_map puts {on_host[0]} on the disk, so fewbits needs an offload_folder to "
                "write its codes to"
            )
        self._require_one_kind()
        on_host += staged
        for name, slot in slots.items():
            if is_sharded(empty := slot.module._parameters[slot.attribute]):
                self.sharded[name] = empty.requires_grad_(False)
                whole = torch.empty(empty.shape, dtype=empty.dtype, device="meta")
                slot.module._parameters[slot.attribute] = nn.Parameter(whole)
                on_host += [name] * (self.device_of(name).type != "cpu")
                if not self._is_fsdp:
                    self.picks[name] = _cutting.turned(
                        _picks(empty), empty.ndim, slot.is_transposed
                    )
        self.load_config = load_config
        if on_host:
            # A key also covers the names that start with it, such as a stack's bias.
            longer = (n for n, _ in model.named_parameters() if n.startswith(tuple(on_host)))
            places = {name: get_device(self._device_map, name) for name in longer}
            device_map = self._device_map | places | dict.fromkeys(on_host, "cpu")
            self.load_config = dataclasses.replace(load_config, device_map=device_map)

    def require_cuts(self, require: Callable[[Slot, cuts.Picks], None]) -> None:
        """`require` raises a ValueError if a weight's format does not allow its cut."""
        for name, picks in self.picks.items():
            slot = self._slots[name]
            try:
                require(slot, picks)
            except ValueError as error:
                share = cuts.shape_after(slot.shape, picks)
                raise ValueError(
                    f"tensor parallelism would give this rank {share} "
                    f"of {name}, which has shape {slot.shape}, but {error}. Use fewer ranks, "
                    "smaller blocks, or FSDP"
                ) from None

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

    def device_of(self, name: str) -> torch.device:
        return torch.device(get_device(self._device_map, name, valid_torch_device=True))

    def share_of(self, name: str, weight: Tensor, picks: cuts.Picks) -> Tensor:
        """This rank's, which transformers then puts in the parameter that it had made."""
        slot, empty, device = self._slots[name], self.sharded[name], self.device_of(name)
        slot.module._parameters[slot.attribute] = empty
        if self._is_fsdp and isinstance(weight, QuantizedWeight):
            mesh = empty.device_mesh
            rank, count = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
            weight = _sharding.Shard.of(weight, rank, count, empty._local_tensor.shape)
        elif self._is_fsdp:
            weight = _cutting.take(weight, _picks(empty))
        else:
            weight = _cutting.take(weight, _cutting.turned(picks, weight.ndim, slot.is_transposed))
        if isinstance(weight, Packed):
            return weight._map(lambda part: part.to(device))
        return weight.to(device)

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


def _picks(parameter: Any) -> cuts.Picks:
    """The entries that this rank holds."""
    axes = {each.dim for each in parameter.placements if hasattr(each, "dim")}
    return {axis % parameter.ndim: _entries(parameter, axis) for axis in axes}


def _entries(parameter: Any, axis: int) -> HostArray:
    from torch.distributed.tensor import Replicate, distribute_tensor

    shape = [size if at == axis else 1 for at, size in enumerate(parameter.shape)]
    places = [p if getattr(p, "dim", None) == axis else Replicate() for p in parameter.placements]
    numbers = torch.arange(shape[axis]).view(shape)
    cut = distribute_tensor(numbers, parameter.device_mesh, places, src_data_rank=None)
    entries: HostArray = cut.to_local().flatten().cpu().numpy()
    return entries


def stored_layouts(model: Any, stored: Mapping[str, Any]) -> dict[str, Layout]:
    """Of the weights that have fewbits' keys or bitsandbytes', by the model's names."""
    found = {}
    for name, origin in origins(model, keys.quantized_names(stored)).items():
        for key in (key for key in origin.keys if key in stored):
            entries = {each: stored[each][...] for each in (key, *keys_beside(key, stored))}
            with contextlib.suppress(FormatError):  # which loading it will report
                found[name] = keys.decode(entries, key)[0]
    return found


def stored_bytes(model: Any, files: Sequence[str]) -> dict[str, int]:
    """Of those same weights, from the headers of their files."""
    sizes: dict[str, int] = {}
    for path in (each for each in files if each.endswith(".safetensors")):
        with Checkpoint(path) as file:
            sizes |= {key: entry.nbytes for key, entry in file.entries.items()}
    return {
        name: sum(
            sizes.get(each, 0) for key in found.keys for each in (key, *keys_beside(key, sizes))
        )
        for name, found in origins(model, keys.quantized_names(sizes)).items()
    }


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
