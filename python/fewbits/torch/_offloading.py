"""accelerate offloads a model's state_dict, and fetches each parameter from it by one key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from fewbits import _patches
from fewbits.torch import _holding
from fewbits.torch._subclass import QuantizedWeight


def extend() -> None:
    _patches.patch("accelerate.hooks", "AlignDevicesHook.init_hook", _start)


class _Assembling(Mapping[str, Any]):
    """Gives a quantized weight whole, from its codes and the entries beside them."""

    def __init__(self, stored: Mapping[str, Any], weights: Mapping[str, QuantizedWeight]) -> None:
        self.stored, self.weights = stored, weights
        self.keys_of = {name: list(_holding.entries_of(name, w)) for name, w in weights.items()}

    def __getitem__(self, key: str) -> Any:
        value = self.stored[key]
        if key not in self.weights or isinstance(value, QuantizedWeight):
            return value
        entries = {each: self.stored[each] for each in self.keys_of[key][1:]}
        return _holding.read({key: value, **entries}, key, self.weights[key])[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def dataset(self) -> Any:
        """Of the mapping that it stands for, where PEFT looks."""
        return self.stored.dataset  # type: ignore[attr-defined]


def _start(start: Any, hook: Any, module: nn.Module) -> Any:
    result = start(hook, module)
    if hook.offload:
        own = module.named_parameters(recurse=hook.place_submodules, remove_duplicate=False)
        if weights := {name: each for name, each in own if isinstance(each, QuantizedWeight)}:
            stored = getattr(hook.weights_map, "stored", hook.weights_map)
            hook.weights_map = _Assembling(stored, weights)
    return result
