"""Which of a checkpoint's tensors make each parameter of a transformers model."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fewbits import _selection
from fewbits._containers.published import exl3
from fewbits._containers.published.recipe import unserved
from fewbits._errors import FormatError
from fewbits._files.models import INPUT_SCALE, Model


class Origin(NamedTuple):
    """How transformers makes one parameter."""

    converter: Any  # None if it is a stored tensor as it stands
    by_pattern: dict[str | None, list[str]]  # the stored tensors

    @property
    def keys(self) -> list[str]:
        return [name for same in self.by_pattern.values() for name in same]

    def only_joins(self, rank: int) -> bool:
        """Whether it stacks tensors of so many dimensions, or joins their outputs, and no more."""
        if self.converter is None:
            return True
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        stack, join = (loading.MergeModulelist, 0), loading.Concatenate
        known = ([stack], [stack, (join, 1)], [(join, 0)]) if rank == 2 else ([(join, 1)],)
        return len(self.converter.target_patterns) == 1 and steps in known

    @property
    def transposes_a_stack(self) -> bool:
        match getattr(self.converter, "operations", None):
            case [loading.Transpose(dim0=first, dim1=second)]:
                return {first % 3, second % 3} == {1, 2}
        return False


def origins(
    model: Any, stored: Iterable[str], key_mapping: dict[str, str] | None = None
) -> dict[str, Origin]:
    """By the model's names. A tensor that the model does not want has an entry too."""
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


class Matching:
    """A quantized checkpoint beside a model. It stacks the experts that transformers would not."""

    def __init__(self, model: Any, source: Model, key_mapping: dict[str, str] | None) -> None:
        self._model, self._source = model, source
        self._shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
        stacks = source.unstacked()
        samples = [name for experts in stacks.values() for name in experts[0]]
        found = origins(model, [*stacks, *samples], key_mapping)
        wanted = {key for name in found.keys() & self._shapes.keys() for key in found[name].keys}
        for name, experts in stacks.items():
            if name in wanted and wanted.isdisjoint(experts[0]):
                source.stack(name, experts)
        weights = (name for name in source if not name.endswith(INPUT_SCALE))
        self.origins = origins(model, weights, key_mapping)
        if source.method == exl3.METHOD:
            self._unpad()

    def _unpad(self) -> None:
        """A parameter's members share its outputs equally, in each of its experts."""
        source = self._source
        for target in self.origins.keys() & self._shapes.keys():
            members = [each for name in self.origins[target].keys for each in source.members[name]]
            shape = self._shapes[target]
            if not members or not (rank := len(source.shape(members[0]))):
                continue
            if len(shape) == 3 and rank == 2 and source.has_inputs_first:
                shape = shape[0], shape[2], shape[1]
            halves = len(members) // math.prod(shape[:-rank])
            if halves and len(shape) >= rank:
                rows, *rest = shape[-rank:]
                for member in members:
                    source.unpad(member, (rows // halves, *rest))

    def keep_transposed_stacks_packed(self) -> None:
        for target, origin in self.origins.items():
            if target in self._shapes and origin.transposes_a_stack:
                name, (step,) = origin.keys[0], origin.converter.operations
                is_as_needed = self._source.shape_of(name) == self._shapes[target]
                if (
                    self._source.is_regrouped(name)
                    or (step.check_dims and is_as_needed)
                    or self._source.flip(name)
                ):
                    self.origins[target] = Origin(None, {None: [name]})

    def require_complete(self) -> None:
        """transformers would fill a gap with random values. A new head may be missing."""
        self.require_understood()
        if missing := self._missing():
            raise self._disagreement(f"the model needs {missing[0]!r}, which is missing")

    def require_understood(self) -> None:
        """Refuses tensors that are there, but not as the model needs them."""
        source = self._source
        unused = [
            k for n, origin in self.origins.items() if n not in self._shapes for k in origin.keys
        ]
        if unused and (missing := self._missing()):
            layer = re.findall(r"\.\d+\.", missing[0])[:1]
            near = next(
                (key for key in unused if re.findall(r"\.\d+\.", key)[:1] == layer), unused[0]
            )
            raise unserved(
                f"{source.checkpoint.path} as a {type(self._model).__name__}: that needs "
                f"{missing[0]!r}, and has no use for {near!r}"
            )
        used = (k for n, origin in self.origins.items() if n in self._shapes for k in origin.keys)
        layers = {name.removesuffix(".weight") for name in used if source.is_packed(name)}
        for key in unused:
            if any(key[: dot.start()] in layers for dot in re.finditer(r"\.", key)):
                raise unserved(f"quantized layers with a further tensor, such as {key!r}")
        for target, origin in self.origins.items():
            is_plain = origin.converter is None and not source.is_packed(origin.keys[0])
            if is_plain and target in self._shapes and _selection.is_repeated(target):
                found, needed = source.shape_of(origin.keys[0]), self._shapes[target]
                if found != needed:
                    raise self._disagreement(
                        f"{target!r} has shape {found}, but the model needs {needed}"
                    )

    def _missing(self) -> list[str]:
        model, present = self._model, set(self.origins)
        ties = model.all_tied_weights_keys
        present |= {name for pair in ties.items() if present & set(pair) for name in pair}
        optional = model._keys_to_ignore_on_load_missing or ()
        body = {id(parameter) for parameter in model.base_model.parameters()}
        return [
            name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name not in present
            and id(parameter) in body
            and (
                _selection.is_repeated(name)
                or _selection.is_embedding(name.removesuffix(".weight"))
            )
            and not any(re.search(pattern, name) for pattern in optional)
        ]

    def _disagreement(self, detail: str) -> FormatError:
        path = self._source.checkpoint.path
        return FormatError(f"{path}: the config disagrees with the tensors: {detail}")
