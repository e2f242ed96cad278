"""The `quantization_config` of a model that fewbits quantizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits import _checks
from fewbits._errors import FormatError
from fewbits._formats.layout import FOUR_BIT, check_options
from fewbits._selection import MODEL_FORMATS, Recipe

METHOD = "fewbits"
VERSION = 1  # of the saved config
PACKED_VERSION = 2  # of one whose weights came in a published format

_OPTIONS = ("format", "blocksize", "nested", "symmetric", "method", "threshold", "skip")

Calibration = list[str] | list[list[int]]


class FewbitsConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` to quantize a model's linear layers and experts as they load.

    Args:
        format: "nf4", "fp4", "int4", "mxfp4", "nvfp4", "int8" or "fp8".
        blocksize: As in `fewbits.quantize`.
        nested: As in `fewbits.quantize`.
        symmetric: As in `fewbits.quantize`.
        method: As in `fewbits.quantize`. It defaults to "search" with calibration.
        calibration: Text to fit nf4 or fp4 to: a string, a list of strings, or a list of lists
            of token ids. The model is then loaded as floats first. The text is never saved.
        threshold: For int8, the size from which an input counts as an outlier.
        skip: Further layers to keep as floats, as parts of their names: "down_proj", "layers.0".
    """

    __module__ = "fewbits.hf"

    # Of a model that another tool quantized. Each weight then has its own format.
    _source: str | None = None  # that tool's quant_method
    _bits = 0.0  # of a weight in memory, on average
    _scaled: Sequence[str] = ()  # the weights whose inputs are scaled first
    _reader: Any = None  # only while it loads from that tool's checkpoint

    def __init__(
        self,
        format: str = "nf4",
        *,
        blocksize: int | None = None,
        nested: bool = False,
        symmetric: bool = True,
        method: str | None = None,
        calibration: str | Iterable[str] | Iterable[Sequence[int]] | None = None,
        threshold: float = 6.0,
        skip: str | Iterable[str] = (),
    ) -> None:
        self.quant_method: Any = METHOD
        self.format = _checks.choice("FewbitsConfig: format", format, MODEL_FORMATS)
        self.blocksize = check_options("FewbitsConfig", format, blocksize, nested, symmetric)
        self.nested, self.symmetric = bool(nested), bool(symmetric)
        if method is None:
            method = "absmax" if calibration is None else "search"
        self.method = _checks.choice("FewbitsConfig: method", method, ("absmax", "search"))
        self.threshold = _checks.real("FewbitsConfig: threshold", threshold, 0)
        self.skip = _strings("FewbitsConfig: skip", skip)
        if calibration is not None and method != "search":
            raise ValueError("FewbitsConfig: calibration searches, so method cannot be 'absmax'")
        if calibration is not None and format not in FOUR_BIT:
            raise ValueError(f"FewbitsConfig: calibration is for nf4 and fp4, not {format}")
        if method == "search" and format in ("int8", "fp8"):
            raise ValueError(f"FewbitsConfig: method 'search' is for 4-bit formats, not {format}")
        self._calibration = None if calibration is None else _samples(calibration)
        # What is quantized, once that is known. A checkpoint of bitsandbytes' says what is not.
        self._weights: list[str] | None = None
        self._exemptions: list[str] | None = None
        self._storage = "uint8"  # the dtype that the checkpoint's 4-bit codes pose as

    @classmethod
    def _of_published(cls, source: str, bits: object, reader: Any = None) -> FewbitsConfig:
        config = cls()
        config.format = config._source = source
        config._bits, config._reader = _checks.real("quantization_config: bits", bits, 0), reader
        return config

    @property
    def _recipe(self) -> Recipe:
        options = self.format, self.nested, self.method, self.blocksize, self.threshold
        return Recipe(*options, symmetric=self.symmetric)

    def to_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"quant_method": METHOD, "version": VERSION}
        if self._source is None:
            saved |= {name: getattr(self, name) for name in _OPTIONS}
            if self.symmetric:
                del saved["symmetric"]
        else:
            saved |= {"version": PACKED_VERSION, "source": self._source, "bits": self._bits}
            saved |= {"scaled": list(self._scaled)} if self._scaled else {}
        return saved if self._weights is None else saved | {"weights": list(self._weights)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"symmetric": True} | state)  # which pickles of version 0.1 lack

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    # The base class is a dataclass without fields, whose instances are all equal.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, FewbitsConfig) and vars(self) == vars(other)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        source = config_dict.get("source")
        if config_dict.get("version", VERSION) != (PACKED_VERSION if source else VERSION):
            raise FormatError(
                f"the quantization_config has version {config_dict.get('version')!r}, not "
                f"{VERSION}: upgrade fewbits"
            )
        fields = config_dict | kwargs
        if source:
            config = cls._of_published(str(source), fields.get("bits"))
        else:
            config = cls(**{name: fields[name] for name in _OPTIONS if name in fields})
        for name in ("weights", "exemptions", "scaled"):
            if fields.get(name) is not None:
                setattr(config, f"_{name}", _strings(f"quantization_config: {name}", fields[name]))
        config._storage = str(fields.get("storage", config._storage))
        unused = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
        return (config, unused) if return_unused_kwargs else config


register_quantization_config(METHOD)(FewbitsConfig)


def _strings(label: str, given: Any) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    items: list[Any] = list(given) if is_list else [given]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{label} must be a string or a list of strings, not {given!r}")
    return items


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
