"""A checkpoint's model without its weights, and the stored tensors that make each parameter."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fewbits import _arrays, _devices, _direct_reads, _selection
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._calibration import samples
from fewbits._calibration.fitting import Subject, Target
from fewbits._convert.source import Source
from fewbits._convert.weights import Weight
from fewbits._dtypes import FLOAT_NAMES
from fewbits._errors import FewbitsError
from fewbits._files.reader import DTYPE_NAMES
from fewbits.torch import _mixing


class Origin(NamedTuple):
    """How transformers makes one parameter."""

    converter: Any  # None if it is a stored tensor as it stands
    by_pattern: dict[str | None, list[str]]  # the stored tensors

    @property
    def keys(self) -> list[str]:
        return [name for same in self.by_pattern.values() for name in same]

    @property
    def only_joins(self) -> bool:
        """Whether it stacks experts, or joins outputs, and does nothing else."""
        if self.converter is None:
            return True
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        stack, join = (loading.MergeModulelist, 0), loading.Concatenate
        known = ([stack], [stack, (join, 1)], [(join, 0)])
        return len(self.converter.target_patterns) == 1 and steps in known


def origins(
    model: Any, stored: Iterable[str], key_mapping: dict[str, str] | None = None
) -> dict[str, Origin]:
    """By the model's names."""
    steps = get_model_conversion_mapping(model, key_mapping)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    converter_of = {pattern: step for step in converters for pattern in step.source_patterns}
    prefix, own = model.base_model_prefix, model.state_dict()
    found: dict[str, Origin] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, own)
        if target not in own and name in own:
            target, pattern = name, None
        step: Any = converter_of[pattern] if pattern else None
        origin = found.setdefault(target, Origin(step, collections.defaultdict(list)))
        origin.by_pattern[pattern].append(name)
        for other in step.target_patterns[1:] if step else ():
            found.setdefault(target.replace(step.target_patterns[0], other), Origin(step, {}))
    return found


class Skeleton:
    def __init__(self, source: Source) -> None:
        self._source = source
        library: Any = transformers
        listed = (source.config or {}).get("architectures") or ()
        kind = next((getattr(library, str(name), None) for name in listed), None)
        try:
            config = library.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
            with torch.device("meta"):
                self.model = (kind or library.AutoModel.from_config)(config)
        except Exception as error:  # of many kinds, depending on which file is at fault
            raise self._refusal(error) from error
        self._parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.origins = origins(self.model, source.tensors)
        plain = ((name, each) for name, each in self.origins.items() if each.converter is None)
        self._targets = {key: name for name, origin in plain for key in origin.keys}

    def _refusal(self, error: Exception) -> FewbitsError:
        return FewbitsError(f"transformers cannot load {self._source.folder}: {error}")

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
        device = _devices.resolve("--device", device)
        if device != _devices.CPU and not torch.cuda.is_available():
            raise ValueError(f"--device is {device}, but this PyTorch can use no GPU")
        place, entries = torch.device(device.replace("rocm", "cuda")), self._source.tensors.entries
        stored = DTYPE_NAMES[max(entries.values(), key=lambda entry: entry.nbytes).dtype]
        is_narrow = device != _devices.CPU and stored in FLOAT_NAMES
        dtype = getattr(torch, stored) if is_narrow else torch.float32
        large = list(self._large())
        state = {name: _stand_in(self.model.get_parameter(name), dtype, "cpu") for name in large}
        left_out = {key for name in large for key in self.origins[name].keys}
        state |= {key: self._stored(key) for key in entries if key not in left_out}
        library: Any = transformers
        library.utils.logging.disable_progress_bar()  # which would count the stand-ins
        try:
            folder = self._source.folder
            tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            model = type(self.model).from_pretrained(
                None, config=self.model.config, state_dict=state, dtype=dtype
            )
        except Exception as error:
            raise self._refusal(error) from error
        readers, stand_ins = {}, {}
        for name in large:
            parameter = model.get_parameter(name)
            readers[parameter] = self._reader(name, parameter.dtype, place)
            stand_ins[parameter] = _stand_in(self.model.get_parameter(name), parameter.dtype, place)
            parameter.data = parameter.new_empty(0)  # since a move would fill it in
        model.to(place).requires_grad_(False)
        for parameter, stand_in in stand_ins.items():
            parameter.data = stand_in
        absent = {
            module: own
            for module in model.modules()
            if (
                own := {
                    n: readers[p] for n, p in module.named_parameters("", False) if p in readers
                }
            )
        }
        return Subject(model, samples.windows(model, tokenizer, [text]), absent)

    def target(self, weight: Weight, is_fitted: bool, encode: Any) -> Target | None:
        """None unless the weight is a parameter of the model as it stands."""
        name = weight.name if len(weight.shape) == 3 else self._targets.get(weight.name, "")
        *stack, rows, cols = weight.shape
        shape = (*stack, cols, rows) if weight.is_flipped else weight.shape
        if name not in self._parameters or self._parameters[name].shape != shape:
            return None
        dtype = getattr(torch, weight.dtype.name)
        return Target(weight.name, name, weight.is_flipped, dtype, is_fitted, encode)

    def _reader(self, name: str, dtype: torch.dtype, place: torch.device) -> Callable[[], Tensor]:
        return lambda: self.read(name).to(place).to(dtype)

    def _large(self) -> Iterator[str]:
        """The matrices and stacks that only their own modules use."""
        patterns, read = _direct_reads.patterns_in(self.model), _direct_reads.suspected(self.model)
        shared = {getattr(module, "weight", None) for module in read}
        for path, module in self.model.named_modules():
            is_plain = _selection.is_linear(module) or isinstance(module, nn.Embedding)
            for attribute in ["weight"] if is_plain else _mixing.stacks_in(path, module):
                name = f"{path}.{attribute}"
                is_listed = any(_selection.matches(name, pattern) for pattern in patterns)
                is_read = is_listed or getattr(module, attribute) in shared
                if self.is_readable(name) and not is_read and not _selection.is_router(path):
                    yield name


def _stand_in(parameter: Tensor, dtype: torch.dtype, place: torch.device | str) -> Tensor:
    """It takes no memory, and spoils the result of whatever uses it by mistake."""
    return torch.full((), torch.nan, dtype=dtype, device=place).expand(parameter.shape)
