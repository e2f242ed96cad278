"""The `quantization_config` of a model that fewbits quantizes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits import _checks
from fewbits._containers.published import own
from fewbits._errors import FormatError
from fewbits._formats.catalog import TRELLIS
from fewbits._ops.activations import checked
from fewbits._selection import LAYER_CHOICES, Recipe, checked_recipe, recipe_for, saved
from fewbits._selection.saved import LATER, MIXED_VERSION, PACKED_VERSION, VERSION

METHOD = saved.METHOD

_OPTIONS = ("format", "blocksize", "nested", "method", "threshold", "skip", *LATER)

Calibration = list[str] | list[list[int]]


class FewbitsConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` to quantize a model's linear layers and experts as they load.

    Args:
        format: "nf4", "fp4", "int4", "mxfp4", "nvfp4", "int8", "fp8", "dynamic8", "int3" or
            "int2".
        blocksize: As in `fewbits.quantize`.
        bits: With the format "trellis", as in `fewbits.quantize`. Its codes take minutes for each
            hundred million weights, on the CPU.
        nested: As in `fewbits.quantize`.
        symmetric: As in `fewbits.quantize`.
        method: As in `fewbits.quantize`. It defaults to "search" with calibration.
        calibration: Text to fit 2 to 4 bits to: a string, a list of strings, or a list of lists
            of token ids. The model is then loaded as floats first. The text is never saved.
        threshold: For int8, the size from which an input counts as an outlier.
        skip: Further layers to keep as floats, as parts of their names: "down_proj", "layers.0".
        embeddings: Quantize the token embeddings and the output head too.
        experts: False keeps the experts of a mixture as floats.
        layers: Other choices for some layers. A key is a pattern as in `skip`, and its value a
            format, or a dict of "format" and any of "blocksize", "nested", "symmetric" and
            "bits". The last pattern that matches decides.
        activations: "int8" or "fp8" rounds the layers' inputs, as in `fewbits.hf.optimize`. It is
            saved with the model. It is also the one option that a quantized checkpoint takes.
    """

    __module__ = "fewbits.hf"

    # Of a model that another tool quantized. Each weight then has its own format.
    _source: str | None = None  # that tool's quant_method
    _bits = 0.0  # of a weight in memory, on average
    _scaled: Sequence[str] = ()  # the weights whose inputs are scaled first
    _transposed: Sequence[str] = ()  # the stacks whose codes lie otherwise than their floats
    _input_scales: Mapping[str, float] = {}  # static ones, for 8-bit activations, by weight
    _was_mixed = False  # when it was saved, as all that the command writes for fewbits.hf is
    _reader: Any = None  # only while it loads from that tool's checkpoint

    def __init__(
        self,
        format: str = "nf4",
        *,
        blocksize: int | None = None,
        bits: float | None = None,
        nested: bool = False,
        symmetric: bool = True,
        method: str | None = None,
        calibration: str | Iterable[str] | Iterable[Sequence[int]] | None = None,
        threshold: float = 6.0,
        skip: str | Iterable[str] = (),
        embeddings: bool = False,
        experts: bool = True,
        layers: Mapping[str, str | Mapping[str, Any]] | None = None,
        activations: str | None = None,
    ) -> None:
        self.quant_method: Any = METHOD
        usual = checked_recipe("FewbitsConfig", format, blocksize, nested, symmetric, bits)
        self.format = usual.format
        self.blocksize = usual.blocksize
        self.bits = usual.rate or None
        self.nested = usual.nested
        self.symmetric = usual.symmetric
        if method is None:
            method = "absmax" if calibration is None else "search"
        self.method = _checks.choice("FewbitsConfig: method", method, ("absmax", "search"))
        self.threshold = _checks.real("FewbitsConfig: threshold", threshold, 0)
        self.skip = _strings("FewbitsConfig: skip", skip)
        if calibration is not None and method != "search":
            raise ValueError("FewbitsConfig: calibration searches, so method cannot be 'absmax'")
        self.embeddings = _checks.flag("FewbitsConfig: embeddings", embeddings)
        self.experts = _checks.flag("FewbitsConfig: experts", experts)
        self.layers = _layers({} if layers is None else layers, usual)
        self.activations = checked("FewbitsConfig", activations)
        formats = [format, *(choices["format"] for choices in self.layers.values())]
        if (
            method == "search"
            and TRELLIS.name not in formats
            and all(Recipe(each).bits > 4 for each in formats)
        ):
            asked = "method 'search'" if calibration is None else "calibration"
            raise ValueError(f"FewbitsConfig: {asked} is for 4-bit formats, not {format}")
        self._calibration = None if calibration is None else _samples(calibration)
        # What is quantized, once that is known. A checkpoint of bitsandbytes' says what is not.
        self._weights: list[str] | None = None
        self._exemptions: list[str] | None = None
        self._storage = "uint8"  # the dtype that the checkpoint's 4-bit codes pose as

    @classmethod
    def _of_published(
        cls, source: str, bits: object, reader: Any = None, activations: Any = None
    ) -> FewbitsConfig:
        config = cls(activations=activations)
        config.format = config._source = source
        config._bits, config._reader = _checks.real("quantization_config: bits", bits, 0), reader
        return config

    @property
    def _only_rounds(self) -> bool:
        """Whether it asks for activations and nothing else, and so suits any quantized model."""
        return self.activations is not None and self == FewbitsConfig(activations=self.activations)

    @property
    def _recipe(self) -> Recipe:
        options = self.format, self.nested, self.method, self.blocksize, self.threshold
        recipe = Recipe(*options, symmetric=self.symmetric, rate=self.bits or 0)
        return recipe.in_a_mix() if self._is_mixed else recipe

    def _recipe_for(self, names: Collection[str]) -> Recipe:
        """Of one weight, which has several names if it is tied."""
        if not self._is_mixed:
            return self._recipe
        usual = dataclasses.replace(self._recipe, method=self.method)
        return recipe_for(names, usual, self.layers)

    @property
    def _is_mixed(self) -> bool:
        return self._was_mixed or self.embeddings or bool(self.layers)

    @property
    def _is_packed(self) -> bool:
        """Whether its layers are QuantizedLinear, and not bitsandbytes' classes."""
        return bool(self._source) or self._is_mixed or not self._recipe.is_bitsandbytes

    def to_dict(self) -> dict[str, Any]:
        if self._source is None:
            options = self.format, self.nested, self.method, self.blocksize, self.threshold
            later = {name: getattr(self, name) for name in LATER}
            return saved.of_fewbits(
                Recipe(*options), self._weights, self._is_mixed, self.skip, **later
            )
        lists = {"scaled": self._scaled, "transposed": self._transposed, "weights": self._weights}
        rounding = {"activations": self.activations, "input_scales": dict(self._input_scales)}
        return saved.of_packed(self._source, self._bits, **lists) | {
            key: value for key, value in rounding.items() if value
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(LATER) | state)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    # The base class is a dataclass without fields, whose instances are all equal.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, FewbitsConfig) and vars(self) == vars(other)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        source, version = config_dict.get("source"), config_dict.get("version", VERSION)
        if version not in ([PACKED_VERSION] if source else [VERSION, MIXED_VERSION]):
            raise FormatError(
                f"the quantization_config has version {version!r}, not {VERSION} or "
                f"{MIXED_VERSION}: upgrade fewbits"
            )
        own.check(config_dict | {"quant_method": METHOD})
        fields = config_dict | kwargs
        if source:
            config = cls._of_published(
                str(source), fields.get("bits"), None, fields.get("activations")
            )
        else:
            config = cls(**{name: fields[name] for name in _OPTIONS if name in fields})
            if version == MIXED_VERSION and not config._is_mixed:
                config._was_mixed = True
        for name in ("weights", "exemptions", "scaled", "transposed"):
            if fields.get(name) is not None:
                setattr(config, f"_{name}", _strings(f"quantization_config: {name}", fields[name]))
        if scales := fields.get("input_scales"):
            label = "quantization_config: input_scales"
            if not isinstance(scales, Mapping):
                raise FormatError(f"{label} must map weights to numbers, not {scales!r:.40}")
            config._input_scales = {n: _checks.real(label, s, 0, 3e38) for n, s in scales.items()}
        config._storage = str(fields.get("storage", config._storage))
        unused = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
        return (config, unused) if return_unused_kwargs else config


def merged(merge: Any, stored: Any, asked: Any) -> Any:
    """Wraps a library's `merge_quantization_configs`, which would ignore what was asked for."""
    if not isinstance(asked, FewbitsConfig):
        return merge(stored, asked)
    is_silent = asked == FewbitsConfig(activations=asked.activations)
    config = merge(stored, None)
    if not isinstance(config, FewbitsConfig):
        if asked.activations:
            raise ValueError(
                "FewbitsConfig: activations needs fewbits to load this checkpoint, which another "
                "tool quantized: call fewbits.hf.install() first"
            )
        return merge(stored, asked)
    config = copy.copy(config if is_silent else merge(stored, asked))
    config.activations = asked.activations
    return config


register_quantization_config(METHOD)(FewbitsConfig)


def _strings(label: str, given: Any) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    items: list[Any] = list(given) if is_list else [given]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{label} must be a string or a list of strings, not {given!r}")
    return items


def _layers(given: object, usual: Recipe) -> dict[str, dict[str, Any]]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"FewbitsConfig: layers must map patterns to formats, not {given!r}")
    found = {}
    for pattern, value in given.items():
        label = f"FewbitsConfig: layers[{pattern!r}]"
        choices = {"format": usual.format} | (
            dict(value) if isinstance(value, Mapping) else {"format": value}
        )
        for key in choices:
            _checks.choice(f"{label}: a key", key, LAYER_CHOICES)
        found[pattern] = checked_recipe(label, **choices).to_choices()
    return found


def _samples(given: Any) -> Calibration:
    label = "FewbitsConfig: calibration"
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{label} must be text or lists of token ids, not {type(given).__name__}")
    items: list[Any] = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(item, str) for item in items):
        rows = [item.tolist() if hasattr(item, "tolist") else item for item in items]
        if any(isinstance(row, str) or not isinstance(row, Sequence) for row in rows):
            raise TypeError(f"{label} must be a list of strings, or a list of lists of token ids")
        items = [[_checks.integer(f"{label}: an id", i, 0, 2**31) for i in row] for row in rows]
    items = [item for item in items if len(item)]
    if not items:
        raise ValueError(f"{label} is empty")
    return items
