"""A checkpoint's model without its weights, and the stored tensors that make each parameter."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewbits import _arrays, _devices, _direct_reads, _selection
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._calibration import samples
from fewbits._calibration.fitting import Absentee, Subject, Target
from fewbits._convert.matching import origins
from fewbits._convert.source import Source
from fewbits._convert.weights import Weight
from fewbits._dtypes import FLOAT_NAMES
from fewbits._errors import FewbitsError
from fewbits._files.reader import DTYPE_NAMES
from fewbits.torch import _mixing


class Skeleton:
    def __init__(self, source: Source, model: Any) -> None:
        """`model` is on the meta device."""
        self._source, self.model = source, model
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self.origins = origins(model, source.tensors)
        self._targets = {key: name for name, each in self.origins.items() for key in each.keys}

    def _refusal(self, error: Exception) -> FewbitsError:
        return FewbitsError(f"transformers cannot load {self._source.tensors.path}: {error}")

    def name_of(self, key: str) -> str:
        """The model's name for a stored tensor, or for the parameter that it is part of."""
        return self._targets[key]

    def reason_to_keep(self, key: str, is_vocabulary: bool) -> str | None:
        """Why a stored matrix could not be loaded as codes, whatever its name suggests."""
        if (name := self._targets[key]) not in self._parameters:
            return None
        if self.origins[name].converter is not None:
            return "weights that transformers rearranges as it loads"
        if not is_vocabulary and not _selection.is_linear(self._module_of(name)):
            return "matrices that are not a linear layer's"
        if any(_selection.matches(name, each) for each in _selection.needed_as_floats(self.model)):
            return "layers that transformers needs as floats"
        return None

    def starts_without(self, keys: Iterable[str]) -> bool:
        """Whether the model can be initialized while these layers have no `weight`."""
        model = copy.deepcopy(self.model)
        for name in {self._targets[key] for key in keys} & self._parameters.keys():
            if name.endswith(".weight"):
                del model.get_submodule(name.removesuffix(".weight")).weight
        for module in model.modules():
            module._is_hf_initialized = False
        try:
            model.initialize_weights()
        except AttributeError:
            return False
        return True

    def _module_of(self, name: str) -> Any:
        return self.model.get_submodule(name.rpartition(".")[0])

    def stacks(self) -> Iterator[tuple[str, tuple[int, ...], bool]]:
        """The name and shape of each stack of experts, and whether its inputs come first."""
        for path, module in self.model.named_modules():
            for attribute in _mixing.stacks_in(path, module):
                if self.is_readable(name := f"{path}.{attribute}"):
                    is_flipped = _mixing.is_standard(module) and bool(module.is_transposed)
                    yield name, tuple(getattr(module, attribute).shape), is_flipped

    def is_readable(self, name: str) -> bool:
        """Whether the parameter can be made without any other."""
        if (origin := self.origins.get(name)) is None:
            return False
        return origin.converter is None or len(origin.converter.target_patterns) == 1

    def read(self, name: str) -> Tensor:
        """A parameter as transformers would load it, in its stored dtype."""
        origin = self.origins[name]
        if origin.converter is None:
            values = self._stored(origin.keys[0])
        else:
            converter = copy.deepcopy(origin.converter)
            for pattern, keys in origin.by_pattern.items():
                for key in keys:
                    converter.add_tensor(name, key, pattern, functools.partial(self._stored, key))
            try:
                made = converter.convert(name, model=self.model, config=self.model.config)[name]
            except Exception as error:
                raise self._refusal(error) from error
            values = made[0] if isinstance(made, list) else made
        if values.shape != (needed := self.model.get_parameter(name).shape):
            found = f"{name!r} has shape {tuple(values.shape)}, but needs {tuple(needed)}"
            raise self._refusal(ValueError(found))
        return values

    def _stored(self, key: str) -> Tensor:
        values: Tensor = _arrays.move(self._source.tensors[key], _devices.CPU, ADAPTER)
        return values

    def subject(self, text: str, device: str) -> Subject:
        """The model on a device, less its large weights, which are read when they are needed."""
        samples.require_text(self.model, "--calibrate")
        device = _devices.resolve("--device", device)
        if device != _devices.CPU and not torch.cuda.is_available():
            raise ValueError(f"--device is {device}, but this PyTorch can use no GPU")
        place, entries = torch.device(device.replace("rocm", "cuda")), self._source.tensors.entries
        stored = DTYPE_NAMES[max(entries.values(), key=lambda entry: entry.nbytes).dtype]
        is_narrow = device != _devices.CPU and stored in FLOAT_NAMES
        dtype = getattr(torch, stored) if is_narrow else torch.float32
        large = list(self._large())
        state = {name: _stand_in(self.model.get_parameter(name), dtype) for name in large}
        left_out = {key for name in large for key in self.origins[name].keys}
        state |= {key: self._stored(key) for key in entries if key not in left_out}
        library: Any = transformers
        library.utils.logging.disable_progress_bar()  # which would count the stand-ins
        try:
            folder, inner = self._source.folder, self._source.tokenizer
            load = functools.partial(library.AutoTokenizer.from_pretrained, trust_remote_code=False)
            tokenizer = inner() if inner else load(folder)
            model = type(self.model).from_pretrained(
                None, config=self.model.config, state_dict=state, dtype=dtype
            )
        except Exception as error:
            raise self._refusal(error) from error
        absentees = {}
        for name in large:
            parameter, shape = model.get_parameter(name), self.model.get_parameter(name).shape
            read = self._reader(name, parameter.dtype, place)
            absentees[parameter] = Absentee.of(read, shape, parameter.dtype, place)
            parameter.data = parameter.new_empty(0)  # since a move would fill it in
        model.to(place).requires_grad_(False)
        absent: dict[nn.Module, dict[str, Callable[[], Tensor]]] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters("", False):
                if parameter in absentees:
                    module._parameters[name] = absentees[parameter]
                    absent.setdefault(module, {})[name] = absentees[parameter].read
        return Subject(model, samples.windows(model, tokenizer, [text]), absent)

    def target(self, weight: Weight, is_fitted: bool, encode: Any) -> Target | None:
        """None unless the weight is a parameter of the model as it stands."""
        name = weight.name if len(weight.shape) == 3 else self._targets[weight.name]
        *stack, rows, cols = weight.shape
        shape = (*stack, cols, rows) if weight.is_flipped else weight.shape
        if name not in self._parameters or self._parameters[name].shape != shape:
            return None
        dtype = getattr(torch, weight.dtype.name)
        return Target(weight.name, name, weight.is_flipped, dtype, is_fitted, encode)

    def _reader(self, name: str, dtype: torch.dtype, place: torch.device) -> Callable[[], Tensor]:
        return lambda: self.read(name).to(place).to(dtype)

    def _large(self) -> Iterator[str]:
        """The matrices and stacks, less those that the model is known to read or edit itself."""
        patterns = _direct_reads.patterns_in(self.model)
        for path, module in self.model.named_modules():
            is_plain = _selection.is_linear(module) or isinstance(module, nn.Embedding)
            for attribute in ["weight"] if is_plain else _mixing.stacks_in(path, module):
                name = f"{path}.{attribute}"
                is_listed = any(_selection.matches(name, pattern) for pattern in patterns)
                if self.is_readable(name) and not is_listed and not _selection.is_router(path):
                    yield name


def _stand_in(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes no memory, and spoils the result of whatever uses it by mistake."""
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(parameter.shape)
