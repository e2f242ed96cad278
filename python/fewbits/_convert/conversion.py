"""Quantizing a whole model, from a source to a destination."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import fewbits
from fewbits import _arrays, _tensor
from fewbits._arrays import Array, HostArray
from fewbits._convert import compressed, destination, exl3, readers, searches, sizing
from fewbits._convert.journal import Journal
from fewbits._convert.progress import progress_bar, share_bar
from fewbits._convert.source import Source
from fewbits._convert.weights import SETTINGS, Survey, Weight
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT32, FLOAT_NAMES
from fewbits._files.text import read_text
from fewbits._formats.catalog import TRELLIS
from fewbits._ops import codec, repack
from fewbits._selection import Recipe, saved
from fewbits._tensor import QuantizedTensor

if TYPE_CHECKING:
    from fewbits._calibration.fitting import Subject, Target
    from fewbits._convert.skeleton import Skeleton

MAX_CALIBRATION_BYTES = 2**30
LEFT_OUT = "a GGUF file holds only the text model"  # among the reasons in `kept`

_SAMPLED_VALUES = 2**18  # of each weight, for its error

# Whose keys and config the result has. Tensors without a config have the keys of `save`.
Kind = Literal["bitsandbytes", "compressed-tensors", "exl3", "fewbits", "gguf", "tensors"]
_SPLITTERS = {"compressed-tensors": compressed.tensors, "exl3": exl3.tensors}


@dataclasses.dataclass(frozen=True)
class Request:
    recipe: Recipe
    skip: Sequence[str] = ()
    embeddings: bool = False
    experts: bool = False
    size: int | None = None  # of all the tensors. Then each weight gets its own recipe
    calibration: Path | None = None
    device: str = "cpu"  # of the calibration
    is_mixed: bool = False  # some weights will be given other recipes
    is_for_diffusers: bool = False  # as a pipeline's text encoder is, whose config does not say so


@dataclasses.dataclass
class Outcome:
    errors: dict[str, float]  # of each quantized weight, relative to its norm
    nbytes: int
    uncalibrated: list[str]


class Conversion:
    """Making one refuses all that can be known to fail without reading the weights."""

    def __init__(self, source: Source, request: Request) -> None:
        self._source, self._request = source, request
        survey = self._survey = Survey(source, request.skip, request.embeddings, request.experts)
        self.kind = self._kind(request.recipe)
        recipe = request.recipe.in_a_mix() if self.kind == "fewbits" else request.recipe
        for weight in list(survey.weights):
            if self.kind == "compressed-tensors" and survey.architecture.is_in_a_tower(weight.name):
                survey.keep(weight, compressed.TOWERS)
            elif not request.size and not compressed.fits(weight, recipe, self.kind != "fewbits"):
                survey.keep(weight, compressed.RAGGED)
        self.weights, self.kept = survey.weights, survey.kept
        if not self.weights:
            found = "; ".join(sorted(set(self.kept.values()))) or "no tensors"
            raise ValueError(f"the source has no linear weights to quantize, only: {found}")
        self._recipe = recipe
        self.kept_bytes = sum(source.tensors.entries[name].nbytes for name in self.kept)
        self._by_name = {weight.name: weight for weight in self.weights}
        if recipe.rate and self.is_for_diffusers:
            raise ValueError(
                "the command writes no trellis codes for diffusers: choose another --format"
            )
        if request.size:
            # Trellis codes are slow to make and to run, so they serve only where nothing else fits.
            if request.size < self._least_bytes() and not self.is_for_diffusers:
                self._recipe = Recipe(TRELLIS.name, rate=TRELLIS.rate)
                self.kind = self._kind(self._recipe)
            sizing.require_room(request.size, self._least_bytes())

    def _least_bytes(self) -> int:
        return self.kept_bytes + sum(min(self._choices(w).values()) for w in self.weights)

    @property
    def is_in_trellis(self) -> bool:
        return bool(self._recipe.rate)

    @functools.cached_property
    def _searches(self) -> searches.Searches:
        return searches.Searches(self._request.device)

    @property
    def _plan(self) -> searches.Plan:
        return [(weight, self.recipes[weight.name].rate) for weight in self.weights]

    def forecast(self) -> str:
        """How long the trellis codes will take."""
        tokens = sum(map(len, self._subject.samples)) if self._request.calibration else 0
        return self._searches.forecast(self._plan, tokens)

    def _inputs(self) -> Iterator[Any]:
        """All that decides the codes, as buffers. A file's name and time do not."""
        source, request = self._source, dataclasses.replace(self._request, calibration=None)
        samples = self._subject.samples if self._request.calibration else None
        yield ascii((fewbits.__version__, request, source.config, samples)).encode()
        for key in sorted(source.tensors.entries):
            dtype, shape, data = source.tensors.stored(key)
            yield from (ascii((key, dtype, shape)).encode(), data)

    @property
    def source(self) -> Source:
        return self._source

    @property
    def is_for_diffusers(self) -> bool:
        return self._request.is_for_diffusers or "diffusers" in self._survey.architecture.types

    def _kind(self, recipe: Recipe) -> Kind:
        weights = self._survey.weights
        if self._source.config is None:
            return "tensors"
        if recipe.rate:
            return "exl3" if exl3.has_rate(recipe.rate) and exl3.holds(self._survey) else "fewbits"
        is_diffusers = self.is_for_diffusers
        is_uniform = not self._request.size and not self._request.is_mixed
        if is_uniform and not any(weight.is_vocabulary for weight in weights):
            if recipe.is_bitsandbytes and all(len(weight.shape) == 2 for weight in weights):
                return "bitsandbytes"
            if (
                not is_diffusers
                and compressed.holds(recipe)
                and all(map(compressed.has_matrices, weights))
            ):
                return "compressed-tensors"
        return "fewbits"

    @functools.cached_property
    def recipes(self) -> dict[str, Recipe]:
        """Of each weight. For a size, this reads them all and may run the model."""
        request = self._request
        usual = {weight.name: self._usual(weight) for weight in self.weights}
        if not request.size:
            return usual
        measured: searches.Measured = {}
        if request.calibration:
            subject = self._subject
            from fewbits._calibration import sensitivity

            with share_bar("Measuring") as bar:
                arguments = subject, self._targets(usual), bar.update
                measured = self._searches.measured(lambda: sensitivity.measure(*arguments))
        room = request.size - self.kept_bytes
        with share_bar("Planning") as bar:
            return sizing.plan(self.weights, room, self._choices, measured, bar.update)

    def _usual(self, weight: Weight) -> Recipe:
        return self._recipe

    def _choices(self, weight: Weight) -> dict[Recipe, int]:
        if not self.is_in_trellis:
            return sizing.choices(weight, self._recipe)
        recipes = (r for r in sizing.TRELLISES if self.kind != "exl3" or exl3.has_rate(r.rate))
        return {recipe: self._nbytes_in(weight, recipe) for recipe in recipes}

    @property
    def _skeleton(self) -> Skeleton:
        return self._survey.skeleton

    def objections(self) -> dict[str, str | None]:
        """Of the programs that take compressed-tensors: why each could not load this one."""
        return readers.objections(self._survey, self._recipe)

    def nbytes_of(self, weight: Weight) -> int:
        return self._nbytes_in(weight, self.recipes[weight.name])

    def _nbytes_in(self, weight: Weight, recipe: Recipe) -> int:
        if self.kind == "exl3":
            return exl3.nbytes(weight, recipe.rate)
        blank = sizing.blank(weight, recipe)
        if self.kind == "compressed-tensors":
            return sum(array.nbytes for array in compressed.tensors(weight, blank).values())
        return sizing.nbytes(blank)

    @property
    def has_own_code(self) -> bool:
        """That is never run here, so nobody knows what it does with another reader's raw codes."""
        return "auto_map" in (self._source.config or {}) and self._survey.known is None

    def write(self, target: str, replace: bool, add_files: Callable[[Path], None]) -> Outcome:
        source, outcome = self._source, Outcome({}, 0, [])
        texts = [self._request.calibration] if self._request.calibration else []
        with contextlib.ExitStack() as stack:
            if self.is_in_trellis:
                self._searches.journal = Journal(target, self._inputs())
                stack.enter_context(self._searches.journal.until_done())
            writer = stack.enter_context(destination.writing(target, source, None, replace, texts))
            add_files(writer.folder)
            writer.guards_codes = self.kind == "fewbits"
            if source.config is not None:
                config = source.config | {SETTINGS: self._settings(source.config)}
                writer.write_config(config, exl3.GUARD if self.kind == "exl3" else None)
            if self.is_in_trellis:
                print(self.forecast(), flush=True)
                stack.enter_context(self._searches.progress(self._plan))
            progress = stack.enter_context(progress_bar(source.nbytes, not self.is_in_trellis))
            entries, split = source.tensors.entries, _SPLITTERS.get(self.kind)
            for name, q in self._quantized(outcome):
                weight = self._by_name[name]
                stored: Any = split(weight, q) if split else {name: q}
                for key, tensor in stored.items():
                    writer.add(key, tensor)
                progress.update(sum(entries[key].nbytes for key in weight.keys))
            for name in self.kept:
                writer.add(name, source.tensors.stored(name))
                progress.update(entries[name].nbytes)
        outcome.nbytes = writer.nbytes
        return outcome

    def _quantized(self, outcome: Outcome) -> Iterator[tuple[str, QuantizedTensor]]:
        if self._request.calibration:
            subject = self._subject
            from fewbits._calibration import fitting

            for name, q in fitting.quantized(subject, self._targets(self.recipes)):
                on_host = repack.narrowed(_tensor.moved(q, CPU, _arrays.NUMPY))
                outcome.errors[name] = _error(self._by_name[name].read(), on_host)
                yield name, on_host
        for weight in self.weights:
            if weight.name not in outcome.errors:
                if self._request.calibration:
                    outcome.uncalibrated.append(weight.name)
                values = weight.read()
                recipe = self.recipes[weight.name]
                if recipe.rate:
                    q = self._searches.encode(weight, recipe.rate, values, None)
                else:
                    q = self._encode(weight, recipe, values, None)
                outcome.errors[weight.name] = _error(values, q)
                del values  # before the next is read
                yield weight.name, q

    def _encode(
        self, weight: Weight, recipe: Recipe, values: Array, importance: Array | None
    ) -> QuantizedTensor:
        options = recipe.options(weight.shape[-1])
        options["importance"] = importance
        try:
            if recipe.format == "nvfp4" and self.kind != "fewbits":
                return compressed.nvfp4(weight, values, options, self._by_name)
            return codec.quantize(values, recipe.format, **options)
        except ValueError:
            weight.require_finite(weight.read())
            raise

    @functools.cached_property
    def _subject(self) -> Subject:
        path = self._request.calibration or Path()
        if path.stat().st_size > MAX_CALIBRATION_BYTES:
            raise ValueError(f"{path} is over 1 GiB: give --calibrate a sample of it, such as 1 MB")
        text = read_text(path, MAX_CALIBRATION_BYTES).strip()
        if not text:
            raise ValueError(f"{path} holds no text to calibrate on")
        return self._skeleton.subject(text, self._request.device)

    def _targets(self, recipes: Mapping[str, Recipe]) -> list[Target]:
        found = []
        for weight in self.weights:
            recipe = recipes[weight.name]
            encode = functools.partial(self._encode, weight, recipe)
            target = self._skeleton.target(weight, recipe.is_fitted, encode)
            search = functools.partial(self._searches.encode, weight, recipe.rate)
            found.append(target and target._replace(search=search if recipe.rate else None))
        return list(filter(None, found))

    def _settings(self, config: dict[str, Any]) -> dict[str, Any]:
        entries, aliases = self._source.tensors.entries, self._survey.aliases
        matrices = (n for n in self.kept if n.endswith(".weight") and len(entries[n].shape) == 2)
        floats = {layer for name in matrices for layer in aliases(name)}
        floats |= self._survey.linear_layers - {n for w in self.weights for n in aliases(w.keys[0])}
        if self.kind == "compressed-tensors":
            return compressed.settings(self.weights, floats, self._recipe, aliases)
        if self.kind == "exl3":
            return exl3.settings(self.weights, self.recipes)
        if self.kind == "fewbits":
            usual = collections.Counter(self.recipes.values()).most_common(1)[0][0]
            layers = {n: r.to_choices() for n, r in self.recipes.items() if r != usual}
            request = self._request
            later = {"embeddings": request.embeddings, "experts": request.experts, "layers": layers}
            return saved.of_fewbits(usual, self._by_name, True, request.skip, **later)
        dtype = config.get("dtype") or config.get("torch_dtype")
        if dtype not in FLOAT_NAMES:
            dtype = self.weights[0].dtype.name
        quantized = [layer for name in self._by_name for layer in aliases(name)]
        return saved.of_bitsandbytes(self._recipe, str(dtype), saved.exemptions(floats, quantized))


def _error(values: HostArray, q: QuantizedTensor) -> float:
    """Over evenly spaced rows, of a stack's first matrix: measuring all would cost more than
    quantizing them."""
    if values.ndim == 3:
        values, q = values[0], q[0]
    rows = np.arange(0, len(values), math.ceil(values.size / _SAMPLED_VALUES))
    original = values[rows].astype(FLOAT32)
    unit = float(np.abs(original).max()) or 1.0
    difference = (codec.embedding(rows, q, dtype=FLOAT32) - original) / unit
    return math.sqrt(np.square(difference).sum() / max(np.square(original / unit).sum(), 1))
