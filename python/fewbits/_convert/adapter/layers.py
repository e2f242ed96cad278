"""PEFT's own merging, done to one layer at a time of a model that has no weights."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from fewbits import _arrays
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._devices import CPU
from fewbits._errors import FewbitsError
from fewbits._files.reader import Checkpoint
from fewbits._files.text import read_json
from fewbits.torch import _merging, _peft

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
# What these add to a layer is all in their file. Others make part of it from the base's weights.
_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "HRA", "VERA")
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")
_ADVICE = "load it with PEFT, save what merge_and_unload() gives, and quantize that"


class Layers:
    """`changed` lists the parameters that the adapter changes, by the model's names."""

    def __init__(self, model: Any, folder: Path, file: Checkpoint) -> None:
        """`model` is on the meta device, and is left as it was."""
        self._folder, model = folder, copy.deepcopy(model)
        shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
        entries = {key: _arrays.move(file[key], CPU, ADAPTER) for key in file}
        entries = _peft.with_values(entries, model)
        # PEFT saves whole what was trained whole, and an embedding or a head that it adapted.
        self._replaced: dict[str, Tensor] = {}
        for key in list(entries):
            if (name := key.removeprefix(_PREFIX).replace(".base_layer.", ".")) in shapes:
                values = self._replaced[name] = entries.pop(key)
                if values.shape != shapes[name]:
                    found = f"{tuple(values.shape)}, but the model's is {tuple(shapes[name])}"
                    raise self._refusal(f"its {name} has shape {found}")
        paths = {module: path for path, module in model.named_modules()}
        self._wrappers = collections.defaultdict(list)
        for wrapper in self._injected(model, entries).modules():
            if "base_layer" in wrapper._modules:
                self._wrappers[paths[_merging.holder_of(wrapper).base_layer]].append(wrapper)
        adapted = [name for name in shapes if name.rpartition(".")[0] in self._wrappers]
        self.changed = list(dict.fromkeys([*adapted, *self._replaced]))
        self._latest: tuple[str, dict[str, Tensor]] = "", {}

    def _refusal(self, reason: object) -> FewbitsError:
        return FewbitsError(f"--adapter {self._folder} cannot be merged into the source: {reason}")

    def _config(self) -> Any:
        settings = read_json(str(self._folder / CONFIG))
        if (method := settings.get("peft_type")) not in _METHODS:
            raise self._refusal(f"it is {method}, not one of {', '.join(_METHODS)}: {_ADVICE}")
        kind: Any = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
        for key, value in settings.items():
            is_known = key in kind.__dataclass_fields__ and key != "layer_replication"
            if (value and not is_known) or (
                key == "init_lora_weights" and value not in _HARMLESS_INITS
            ):
                raise self._refusal(f"it has {key}={value!r}: {_ADVICE}")
        known = {key: value for key, value in settings.items() if key in kind.__dataclass_fields__}
        return kind(
            **known | dict.fromkeys(("task_type", "modules_to_save", "base_model_name_or_path"))
        )

    def _injected(self, model: Any, entries: dict[str, Tensor]) -> Any:
        config, stand_ins = self._config(), {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                # It takes no memory, and spoils whatever is made from it.
                nothing = torch.full((), torch.nan).expand(parameter.shape)
                stand_ins[module, name] = module._parameters[name] = nn.Parameter(nothing, False)
        try:
            tuned: Any = peft.get_peft_model(model, config).eval()
            result: Any = peft.set_peft_model_state_dict(tuned, entries)
            needed = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        except Exception as error:  # of many kinds, depending on what does not fit
            raise self._refusal(" ".join(str(error).split())[:400]) from error
        if result.unexpected_keys:
            raise self._refusal(f"the model has no place for {result.unexpected_keys[0]!r}")
        missing = (key for key in result.missing_keys if "default" in key.split("."))
        if absent := [key for key in missing if key.replace(".default", "") in needed]:
            raise self._refusal(f"it lacks {absent[0]!r}")
        if any(any(module._parameters[name].stride()) for module, name in stand_ins):
            raise self._refusal(f"loading it changes the base's weights: {_ADVICE}")
        return tuned

    @torch.no_grad()
    def merged(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """One of `changed`, in float32. `read` gives any parameter as it was."""
        path, _, attribute = name.rpartition(".")
        if path not in self._wrappers:
            return self._replaced[name].float()
        if self._latest[0] != path:
            self._latest = "", {}  # before the next is read
            self._latest = path, self._merge(path, read)
        return self._latest[1][attribute]

    def _merge(self, path: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        layer = _merging.holder_of(self._wrappers[path][0]).base_layer
        stand_ins = dict(layer.named_parameters(recurse=False))
        for attribute in stand_ins:
            name = f"{path}.{attribute}"
            values = self._replaced[name] if name in self._replaced else read(name)
            layer._parameters[attribute] = nn.Parameter(values.to(torch.float32, copy=True), False)
        try:
            for wrapper in self._wrappers[path]:
                wrapper.merge()
                wrapper.merged_adapters.clear()
            found = {name: each.data for name, each in layer.named_parameters(recurse=False)}
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"{path}: {error}") from error
        finally:
            layer._parameters.update(stand_ins)
        if not all(values.isfinite().all() for values in found.values()):
            raise self._refusal(f"{path} would hold NaN or infinity")
        return found
