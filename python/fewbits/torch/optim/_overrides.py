"""Options for single parameters, whichever optimizer they end up in."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakIdKeyDictionary


class GlobalOptimManager:
    """Overrides options such as `optim_bits` or `lr` for some parameters.

    It holds parameters and modules weakly, so an override ends with what it was made for.
    """

    _instance: ClassVar[GlobalOptimManager]

    def __init__(self) -> None:
        raise RuntimeError("there is one GlobalOptimManager: call get_instance()")

    @classmethod
    def get_instance(cls) -> GlobalOptimManager:
        return cls._instance

    def initialize(self) -> None:
        """Forgets every override."""
        self._by_parameter: Any = WeakIdKeyDictionary()
        self._by_module: dict[tuple[weakref.ref[torch.nn.Module], str], dict[str, Any]] = {}

    @property
    def pid2config(self) -> dict[int, dict[str, Any]]:
        """A copy of the overrides, by the id of the parameter."""
        return self._configs()

    @property
    def module_weight_config_triple(self) -> list[tuple[Any, str, dict[str, Any]]]:
        """What `register_module_override` was given."""
        found = [(module(), name, config) for (module, name), config in self._by_module.items()]
        return [each for each in found if each[0] is not None]

    @property
    def uses_config_override(self) -> bool:
        return bool(self._by_parameter)

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Not needed here: an override follows its parameter from device to device."""

    def override_config(
        self,
        parameters: torch.Tensor | Iterable[torch.Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Sets `key` to `value`, or all of `key_value_dict`, for one parameter or several."""
        if (key is None) == (key_value_dict is None):
            raise ValueError("override_config: give either key and value, or key_value_dict")
        config = {key: value} if key is not None else dict(key_value_dict or {})
        params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for param in params:
            if not isinstance(param, torch.Tensor):
                raise TypeError(f"override_config: a {type(param).__name__} is not a parameter")
        for param in params:
            self._by_parameter[param] = {**self._by_parameter.get(param, {}), **config}

    def register_module_override(
        self, module: torch.nn.Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """Applies to whichever parameter `module` holds under that name when a step is taken."""
        if not hasattr(module, param_name):
            raise ValueError(f"register_module_override: the module has no {param_name!r}")
        self._by_module.setdefault((weakref.ref(module), param_name), {}).update(config)

    def _configs(self) -> dict[int, dict[str, Any]]:
        """By the id of the parameter."""
        configs: dict[int, dict[str, Any]] = {}
        for key, config in list(self._by_module.items()):
            module = key[0]()
            if module is None:
                self._by_module.pop(key, None)
            elif (param := module._parameters.get(key[1])) is not None:
                configs.setdefault(id(param), {}).update(config)
        for param, config in self._by_parameter.items():
            configs.setdefault(id(param), {}).update(config)
        return configs


GlobalOptimManager._instance = GlobalOptimManager.__new__(GlobalOptimManager)
GlobalOptimManager._instance.initialize()
