"""The weights of a checkpoint that the command quantizes, and why it keeps each other tensor."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fewbits import _arrays, _selection
from fewbits._arrays import HostArray
from fewbits._convert import frameworks
from fewbits._convert.source import Source
from fewbits._dtypes import DType, Shape, named
from fewbits._errors import FewbitsError
from fewbits._files.reader import DTYPE_NAMES

if TYPE_CHECKING:
    from fewbits._convert.skeleton import Skeleton

SETTINGS = "quantization_config"


@dataclasses.dataclass(frozen=True)
class Weight:
    """A matrix or a stack of experts, with outputs before inputs."""

    name: str
    shape: Shape
    dtype: DType
    keys: Sequence[str]  # the stored tensors that it replaces
    fetch: Callable[[], HostArray]
    is_flipped: bool = False  # the model has it the other way round
    is_vocabulary: bool = False
    # Of a stack that is stored as matrices: for each expert, those that make up its outputs.
    members: Sequence[Sequence[str]] = ()

    def read(self) -> HostArray:
        values = self.fetch()
        return np.ascontiguousarray(values.swapaxes(-1, -2) if self.is_flipped else values)

    def require_finite(self, values: HostArray) -> None:
        if not np.isfinite(values).all():
            raise ValueError(f"{self.name!r} holds NaN or infinity: repair it, or --skip it")


class Survey:
    """Every tensor is among the keys of one of `weights`, or has a reason in `kept`."""

    def __init__(
        self, source: Source, skip: Sequence[str], embeddings: bool, experts: bool
    ) -> None:
        self._source = source
        self.architecture = _selection.Architecture(source.config)
        self.architecture.require_loadable()
        _require_floats(source)
        entries = source.tensors.entries
        if (pattern := _selection.unmatched(skip, entries)) is not None:
            raise ValueError(f"--skip {pattern!r} matches no tensor; `fewbits inspect` lists them")
        model = frameworks.skeleton_of(source.config)
        self.known = None if model is None else _skeleton(source, model)  # if transformers knows it
        rules = self.architecture.rules(skip, embeddings, experts)
        self._reason = functools.partial(
            self.architecture.reason_to_keep, rules=rules, stacks=experts
        )
        self.kept = {name: why for name in entries if (why := self._reason(name, entries[name]))}
        self.weights: list[Weight] = []
        is_mixture = any(map(_selection.is_expert, entries)) or "_experts" in str(source.config)
        if experts and is_mixture and self.architecture.types:
            self.weights += self._stacks()
        taken = {key for weight in self.weights for key in weight.keys} | set(self.kept)
        self.weights += (self._stored(name) for name in entries if name not in taken)
        self._merge_ties()
        for weight in [weight for weight in self.weights if len(weight.shape) == 2]:
            if self.known and (why := self.known.reason_to_keep(weight.name, weight.is_vocabulary)):
                self.keep(weight, why)

    def keep(self, weight: Weight, reason: str) -> None:
        self.weights.remove(weight)
        self.kept |= dict.fromkeys(weight.keys, reason)

    def aliases(self, key: str) -> set[str]:
        """A stored weight's layer, and transformers' name for it if that is a layer too."""
        name = self.known.name_of(key) if self.known else key
        return {each.removesuffix(".weight") for each in (key, name) if each.endswith(".weight")}

    @property
    def keeps_a_table(self) -> bool:
        entries = self._source.tensors.entries
        return any(self.architecture.is_vocabulary(name, entries[name]) for name in self.kept)

    @property
    def linear_layers(self) -> set[str]:
        """Those of transformers' model, if it is known."""
        modules = self.known.model.named_modules() if self.known else ()
        return {path for path, module in modules if _selection.is_linear(module)}

    @functools.cached_property
    def skeleton(self) -> Skeleton:
        """For work that cannot do without it."""
        if self.known is not None:
            return self.known
        if self._source.config is None:
            raise ValueError("--calibrate runs the model, so it needs a folder with a config.json")
        try:
            return _skeleton(self._source, frameworks.build(self._source.config))
        except ImportError as error:
            raise FewbitsError(
                f"--calibrate, and quantizing experts, need {error.name}: pip install 'fewbits[hf]'"
            ) from None

    def _stored(self, name: str) -> Weight:
        entry, is_flipped = (
            self._source.tensors.entries[name],
            self.architecture.is_transposed(name),
        )
        return Weight(
            name,
            entry.shape[::-1] if is_flipped else entry.shape,
            named(DTYPE_NAMES[entry.dtype]),
            [name],
            functools.partial(self._source.tensors.__getitem__, name),
            is_flipped,
            self.architecture.is_vocabulary(name, entry),
        )

    def _stacks(self) -> Iterator[Weight]:
        """Only transformers knows how it stacks a model's experts. A stack is all or nothing."""
        skeleton, entries = self.skeleton, self._source.tensors.entries
        for name, (count, rows, cols), is_flipped in skeleton.stacks():
            origin = skeleton.origins[name]
            first = entries[origin.keys[0]]
            reasons = [self._reason(name, first._replace(shape=(count, rows, cols)))]
            reasons += (self.kept.pop(key, None) for key in origin.keys)
            if why := next((r for r in reasons if r and r != _selection.NOT_MATRICES), reasons[0]):
                self.kept |= dict.fromkeys(origin.keys, why)
                continue
            members: list[Any] = []
            if (
                origin.converter
                and len(first.shape) == 2
                and origin.only_joins(2)
                and not is_flipped
            ):
                lists = [origin.by_pattern[each] for each in origin.converter.source_patterns]
                members = list(zip(*lists, strict=False))
            yield Weight(
                name,
                (count, cols, rows) if is_flipped else (count, rows, cols),
                named(DTYPE_NAMES[first.dtype]),
                origin.keys,
                functools.partial(_read, skeleton, name),
                is_flipped,
                members=members,
            )

    def _merge_ties(self) -> None:
        """Some checkpoints store a tied head too, which transformers does not need."""
        if (self._source.config or {}).get("tie_word_embeddings") is not True:
            return
        ends = [weight for weight in self.weights if weight.is_vocabulary]
        ends.sort(key=lambda weight: _selection.is_head(weight.name.removesuffix(".weight")))
        if len(ends) == 2 and np.array_equal(ends[0].fetch(), ends[1].fetch()):
            both = dataclasses.replace(ends[0], keys=[weight.name for weight in ends])
            self.weights = [both, *(weight for weight in self.weights if weight not in ends)]


def _read(skeleton: Skeleton, name: str) -> HostArray:
    return _arrays.to_numpy(skeleton.read(name))


def _skeleton(source: Source, model: Any) -> Skeleton:
    from fewbits._convert.skeleton import Skeleton

    return Skeleton(source, model)


def _require_floats(source: Source) -> None:
    if (source.config or {}).get(SETTINGS):
        raise ValueError(
            f"the config has a {SETTINGS}, but no tensor is quantized: remove it, or restore the "
            "weights that came with it"
        )
    if source.is_adapter:
        raise ValueError(
            "the source is a LoRA adapter, not a model. Quantize its base model and load the "
            "adapter on that, or merge the two first"
        )
