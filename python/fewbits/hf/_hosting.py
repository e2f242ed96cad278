"""Plans a model that its GPUs cannot hold, with experts and embedding tables in pinned memory.

A token reads only a few of those. The device_map still gives them to a GPU, where they count for
nothing, and each is pinned as it loads.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import compute_module_sizes, get_device, get_max_memory

from fewbits._errors import BackendError
from fewbits.torch import _fetching, _mixing, _pinned
from fewbits.torch._subclass import QuantizedWeight

_USABLE = 0.9  # of a GPU's free memory, without max_memory, as in transformers
_FLOAT_COPIES = 3  # of a stack, while transformers joins its experts and it is quantized


class Hosting:
    def __init__(self) -> None:
        self.devices: dict[str, Any] = {}  # the GPU of each weight that is to be pinned
        self.staged: list[str] = []  # those of them that transformers is to load on the host
        self.refusal: str | None = None  # the driver's, after which it is asked no more
        self._spare: dict[Any, int] = {}  # bytes of each GPU

    def plan(
        self, model: Any, quantizer: Any, max_memory: Any, usual: Callable[[Any], dict[str, Any]]
    ) -> dict[str, Any]:
        """The device_map. `usual` gives transformers' own, for some max_memory."""
        first = usual(max_memory)
        limits = get_max_memory(max_memory and dict(max_memory))
        scale = 1 if max_memory else _USABLE
        gpus = {key: int(size * scale) for key, size in limits.items() if _is_gpu(key) and size}
        if not gpus or all(map(_is_gpu, first.values())):
            return first
        sizes = compute_module_sizes(model, quantizer, only_modules=False)[0]
        lacking = sizes[""] - sum(gpus.values())
        host = (limits if "cpu" in limits else get_max_memory()).get("cpu", 0)
        if lacking <= 0 and len(gpus) == 1:  # transformers keeps room for an offloaded layer
            return dict.fromkeys([""], *gpus)
        tables, layers = _tables_of(model), _experts_of(model)
        if len(gpus) == 1 and lacking <= sum(sizes[name] for name in tables) <= host:
            layers = []
        room = 0
        for names in [*([name] for name in tables), *reversed(layers)]:
            if (size := sum(sizes[name] for name in names)) <= host:
                self.devices |= dict.fromkeys(names)
                host, lacking = host - size, lacking - size
                if names in layers and names[0] in quantizer.slots:
                    room = max(room, _fetching.LAYERS_AHEAD * size)
        if not self.devices:
            return first
        if lacking <= 0 and len(gpus) == 1:
            device_map = dict.fromkeys([""], *gpus)
        else:
            rest = {"cpu": int(host)} if "cpu" in limits else {}
            device_map = usual({gpu: max(int(n - room), 0) for gpu, n in gpus.items()} | rest)
            if not all(map(_is_gpu, device_map.values())):  # dense layers come before that room
                device_map = usual(gpus | rest)
        self._settle(model, quantizer, device_map, gpus)
        return device_map

    def _settle(
        self, model: Any, quantizer: Any, device_map: dict[str, Any], gpus: dict[Any, int]
    ) -> None:
        """Where each goes, and what is left of each GPU."""
        sizes = compute_module_sizes(model, quantizer, only_modules=False)[0]
        taken = dict.fromkeys(gpus, 0)
        for key, place in device_map.items():
            if _is_gpu(place):
                taken[place] += math.ceil(sizes[key])
        offloaded = (sizes[key] for key, place in device_map.items() if not _is_gpu(place))
        taken[next(iter(gpus))] += math.ceil(max(offloaded, default=0))  # for its call
        self._spare = {gpu: max(size - taken[gpu], 0) for gpu, size in gpus.items()}
        places = {name: get_device(device_map, name) for name in self.devices}
        self.devices = {name: place for name, place in places.items() if _is_gpu(place)}
        for name, gpu in self.devices.items():
            if quantizer.pre_quantized or name not in quantizer.slots:
                self.staged.append(name)  # transformers would read all of them ahead, to the GPU
                continue
            recipe, free = quantizer._recipe_for(name), _free_bytes(gpu)
            is_slow_on_the_host = recipe.rate or recipe.method == "search"
            needed = taken[gpu] + _FLOAT_COPIES * model.get_parameter(name).nbytes
            if needed > (free if is_slow_on_the_host else min(free, gpus[gpu])):
                self.staged.append(name)

    def take(self, name: str, weight: Tensor) -> Tensor:
        """Pins a weight that has just been read. If that is refused, it goes to the CPU."""
        device = _device_of(self.devices[name])
        if self.refusal is None:
            try:
                return _moved(weight, lambda part: _pinned.copy_of(part, device))
            except BackendError as error:
                self.refusal = str(error)
                warnings.warn(f"fewbits: {_refused(self.refusal)}", RuntimeWarning, stacklevel=1)
        return _moved(weight, Tensor.cpu)

    def take_the_rest(self, model: Any, device_map: dict[str, Any]) -> None:
        """Once all are loaded. What could not be pinned is left to accelerate, by `device_map`."""
        for name, gpu in self.devices.items():
            weight = model.get_parameter(name)
            if not isinstance(weight, QuantizedWeight) and not weight.is_meta:
                self.take(name, weight)
            if self.refusal is None or _is_pinned(weight) or weight.is_meta:
                continue
            if weight.ndim == 2 and weight.nbytes <= self._spare[gpu]:  # `model.device` is its
                self._spare[gpu] -= weight.nbytes
                _moved(weight, functools.partial(Tensor.to, device=_device_of(gpu)))
            else:
                _offload(model, name.rpartition(".")[0], device_map)
        for name in [*self.devices]:
            if self.refusal and get_device(device_map, name) == "cpu":
                _moved(model.get_parameter(name), lambda part: part.to("cpu", copy=True))
                del self.devices[name]

    def finish(self, model: Any) -> None:
        layers: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
        for name, _ in model.named_parameters():
            weight = model.get_parameter(name) if name in self.devices else None
            if isinstance(weight, QuantizedWeight) and weight.ndim == 3:
                layers[self.devices[name]][name.rpartition(".")[0]].append(weight._parts())
        for gpu, stacks in layers.items():
            _fetching.register([*stacks.values()], self._spare[gpu])
        self.devices = {}


def _is_gpu(place: Any) -> bool:
    return isinstance(place, int) and torch.cuda.is_available()


def _device_of(gpu: int) -> torch.device:
    return torch.device("cuda", gpu)


def _free_bytes(gpu: int) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached


def _tables_of(model: Any) -> list[str]:
    """Those that are only looked up."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    names = (f"{path}.weight" for path, m in model.named_modules() if isinstance(m, nn.Embedding))
    return [name for name in names if name not in tied]


def _experts_of(model: Any) -> list[list[str]]:
    """The stacks of each module that has some. Kernels read those of floats where they lie."""
    found = (
        [f"{path}.{name}" for name in _mixing.stacks_in(path, module)]
        for path, module in model.named_modules()
    )
    return [names for names in found if names]


def _moved(weight: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """In place."""
    weight.data = weight._map(move) if isinstance(weight, QuantizedWeight) else move(weight.data)
    return weight


def _is_pinned(weight: Tensor) -> bool:
    tensor = weight.codes if isinstance(weight, QuantizedWeight) else weight
    return type(tensor) in (Tensor, nn.Parameter) and _pinned.holds(tensor)


def _offload(model: Any, path: str, device_map: dict[str, Any]) -> None:
    """accelerate would move all that lies below an entry, so those above `path` are split up."""
    steps = path.split(".")
    for above in (".".join(steps[:count]) for count in range(len(steps))):
        if above in device_map:
            module, place = model.get_submodule(above), device_map.pop(above)
            own = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
            names = (name for name, _ in itertools.chain(module.named_children(), *own))
            device_map.update({f"{above}.{name}".lstrip("."): place for name in names})
    device_map[path] = "cpu"


def _refused(reason: str) -> str:
    return (
        f"pinned host memory was refused ({reason}), so accelerate copies the rest of the experts "
        "to the GPU whole, for each call. That is much slower"
    )


def describe(model: Any) -> list[str]:
    """What lies where, unless it all lies in one device's memory."""
    sizes: dict[str, int] = collections.Counter()
    stacks, tables, mixtures = [], [], set()
    for name, weight in model.named_parameters():
        place = "offloaded by accelerate" if weight.is_meta else f"on {weight.device}"
        if _is_pinned(weight):
            place = "in pinned host memory"
            is_packed = isinstance(weight, QuantizedWeight)
            if is_packed and (stack := _fetching.stack_of(weight._parts())):
                stacks.append(stack)
            if weight.ndim == 3:
                mixtures.add(name.rpartition(".")[0])
            else:
                tables.append(name.removesuffix(".weight"))
        sizes[place] += weight.nbytes
    if len(sizes) == 1 and not stacks:
        return []
    lines = [f"Of its weights, {', '.join(f'{_size(n)} are {at}' for at, n in sizes.items())}."]
    if layers := len(mixtures):
        tables.insert(0, f"the experts of {layers} layer{'s' * (layers > 1)}")
    if tables:
        lines.append(f"Pinned: {', '.join(tables)}.")
    if cached := sum(stack.cached_bytes for stack in stacks):
        share = cached / sum(stack.layout.nbytes for stack in stacks)
        lines.append(f"{share:.0%} of those experts are cached, in {_size(cached)}.")
    if not all(stack.pipeline for stack in stacks):
        lines.append("There is no room for a layer's experts, so prompts and training are slower.")
    hosting = getattr(getattr(model, "hf_quantizer", None), "hosting", None)
    if hosting and hosting.refusal:
        lines.append(f"While it loaded, {_refused(hosting.refusal)}.")
    return lines


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
