"""Quantizing and decoding a whole model, from a source to a destination."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewbits import _files, _selection
from fewbits._arrays import HostArray
from fewbits._containers import bitsandbytes, keys
from fewbits._convert import compressed, destination
from fewbits._convert.progress import progress_bar
from fewbits._convert.source import Source
from fewbits._dtypes import FLOAT32, FLOAT_NAMES, FLOATS, named
from fewbits._errors import FewbitsError
from fewbits._files.models import INPUT_SCALE, SETTINGS_KEYS, input_scale_of
from fewbits._files.reader import DTYPE_NAMES
from fewbits._files.text import read_text
from fewbits._ops import codec
from fewbits._tensor import QuantizedTensor

SETTINGS = "quantization_config"
MAX_CALIBRATION_BYTES = 2**20

_SAMPLED_VALUES = 2**18  # of each weight, for its error


@dataclasses.dataclass(frozen=True)
class Recipe(_selection.Recipe):
    skip: Sequence[str] = ()
    calibration: Path | None = None
    device: str = "cpu"  # of the calibration


@dataclasses.dataclass
class Outcome:
    errors: dict[str, float]  # of each quantized weight, relative to its norm
    kept: dict[str, str]  # the reason for each other tensor
    nbytes: int
    uncalibrated: list[str]


def writes_compressed_tensors(source: Source, recipe: Recipe) -> bool:
    """Its keys mean nothing without a config, so a file by itself gets fewbits' own."""
    return recipe.format in compressed.FORMATS and source.config is not None


def quantize(source: Source, target: str, recipe: Recipe, replace: bool) -> Outcome:
    architecture = _selection.Architecture(source.config)
    architecture.require_loadable()
    kept = _kept(source, architecture, recipe)
    chosen = [name for name in source.tensors if name not in kept]
    config, is_compressed = source.config, writes_compressed_tensors(source, recipe)
    if is_compressed and any(map(architecture.is_transposed, chosen)):
        raise ValueError(
            f"{recipe.format} is written as compressed-tensors, which has no Conv1D layers. "
            "fewbits.hf can quantize this model as it loads"
        )
    if config is not None and is_compressed:
        config = config | {SETTINGS: compressed.settings(source.tensors.entries, chosen, recipe)}
    elif config is not None:
        config = config | {SETTINGS: _settings(source, recipe, kept, chosen)}
    outcome = Outcome({}, kept, 0, [])
    texts = [recipe.calibration] if recipe.calibration else []
    with destination.writing(target, source, config, replace, texts) as writer:
        encode = _encoder(source, recipe, chosen, outcome)
        with progress_bar(source.nbytes) as progress:
            for name, entry in source.tensors.entries.items():
                if name in kept:
                    writer.add(name, source.tensors.stored(name))
                else:
                    values = source.tensors[name]
                    if architecture.is_transposed(name):
                        values = np.ascontiguousarray(values.T)
                    q = _naming_faults(encode, name, values)
                    outcome.errors[name] = _error(values, q)
                    stored: Any = compressed.tensors(name, q) if is_compressed else {name: q}
                    for key, tensor in stored.items():
                        writer.add(key, tensor)
                    del values  # before the next is read
                progress.update(entry.nbytes)
    outcome.nbytes = writer.nbytes
    return outcome


def _kept(source: Source, architecture: _selection.Architecture, recipe: Recipe) -> dict[str, str]:
    entries, skip = source.tensors.entries, recipe.skip
    if (source.config or {}).get(SETTINGS) or keys.quantized_names(entries) or source.published():
        raise ValueError(
            "the source is already quantized, or is a GGUF file. Start from the original, or "
            "from the output of `fewbits dequantize`"
        )
    if source.is_adapter:
        raise ValueError(
            "the source is a LoRA adapter, not a model. Quantize its base model and load the "
            "adapter on that, or merge the two first"
        )
    if (pattern := _selection.unmatched(skip, entries)) is not None:
        raise ValueError(f"--skip {pattern!r} matches no tensor; `fewbits inspect` lists them")
    reasons = {name: architecture.reason_to_keep(name, entries[name], skip) for name in entries}
    kept = {name: reason for name, reason in reasons.items() if reason}
    if recipe.format in compressed.FORMATS:
        others = (name for name in reasons if not reasons[name])
        kept |= {
            n: compressed.RAGGED for n in others if not compressed.layout_of(entries[n], recipe)
        }
    if len(kept) == len(entries):
        found = "; ".join(sorted(set(kept.values()))) or "no tensors"
        raise ValueError(f"the source has no linear weights to quantize, only: {found}")
    return kept


def _settings(
    source: Source, recipe: Recipe, kept: dict[str, str], chosen: list[str]
) -> dict[str, Any]:
    """What transformers' BitsAndBytesConfig saves."""
    entries = source.tensors.entries
    floats = [
        name.removesuffix(".weight")
        for name in kept
        if name.endswith(".weight") and len(entries[name].shape) == 2
    ]
    config = source.config or {}
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype not in FLOAT_NAMES:
        dtype = DTYPE_NAMES[entries[chosen[0]].dtype]
    quantized = [name.removesuffix(".weight") for name in chosen]
    return recipe.to_settings(str(dtype), _selection.exemptions(floats, quantized))


Encoder = Callable[[str, HostArray], QuantizedTensor]


def _encoder(source: Source, recipe: Recipe, chosen: list[str], outcome: Outcome) -> Encoder:
    def plain(name: str, values: HostArray) -> QuantizedTensor:
        if recipe.format in compressed.FORMATS:
            return compressed.quantize(name, values, recipe, source.tensors, chosen)
        return codec.quantize(values, recipe.format, **recipe.options(values.shape[-1]))

    if recipe.calibration is None:
        return plain
    text = read_text(recipe.calibration, MAX_CALIBRATION_BYTES).strip()
    if not text:
        raise ValueError(f"{recipe.calibration} holds no text to calibrate on")
    if source.folder is None or source.config is None:
        raise ValueError("--calibrate runs the model, so it needs a folder with a config.json")
    try:
        from fewbits._convert import calibration
    except ImportError as error:
        raise FewbitsError(f"--calibrate needs {error.name}: pip install 'fewbits[hf]'") from None
    calibrator = calibration.for_checkpoint(
        source.folder, source.config, text, chosen, recipe.device
    )

    def calibrated(name: str, values: HostArray) -> QuantizedTensor:
        options = {"blocksize": recipe.blocksize, "nested": recipe.nested}
        q = calibrator.quantize(name, values, recipe.format, **options)
        if q is None:
            outcome.uncalibrated.append(name)
        return q or plain(name, values)

    return calibrated


def _naming_faults(encode: Encoder, name: str, values: HostArray) -> QuantizedTensor:
    try:
        return encode(name, values)
    except ValueError:
        if np.isfinite(values).all():
            raise
        raise ValueError(f"{name!r} holds NaN or infinity: repair it, or --skip it") from None


def _error(values: HostArray, q: QuantizedTensor) -> float:
    """Over evenly spaced rows: measuring all would cost more than quantizing them."""
    rows = np.arange(0, len(values), math.ceil(values.size / _SAMPLED_VALUES))
    original = values[rows].astype(FLOAT32)
    unit = float(np.abs(original).max()) or 1.0
    difference = (codec.embedding(rows, q, dtype=FLOAT32) - original) / unit
    return math.sqrt(np.square(difference).sum() / max(np.square(original / unit).sum(), 1))


def dequantize(
    source: Source,
    target: str,
    dtype: str | None,
    replace: bool,
    add_files: Callable[[Path], None] = lambda folder: None,
) -> tuple[int, int]:
    """Returns how many tensors were decoded, and the bytes written."""
    model = source.published()
    count = sum(map(model.is_packed, model)) if model else len(keys.quantized_names(source.tensors))
    if not count and not model:
        raise ValueError("the source has no tensors in a quantized format that fewbits knows")
    architecture = _selection.Architecture(source.config)
    config = source.config and _without_settings(source.config)
    # Packed, gpt-oss's experts have their outputs first. transformers' floats have them last.
    flips_experts = (config or {}).get("model_type") == "gpt_oss"
    names, read = (
        (model.members, model.read) if model else (source.tensors, source.tensors.__getitem__)
    )
    stored = ((n, model.read(n)) for n in model) if model else _files.read_tensors(source.tensors)
    if config and dtype:
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    with (
        destination.writing(target, source, config, replace) as writer,
        progress_bar(source.nbytes) as progress,
    ):
        add_files(writer.folder)
        for name, tensor in stored:
            if name.endswith(f".{INPUT_SCALE}"):
                continue
            values = _as_floats(name, tensor, dtype)
            if isinstance(tensor, QuantizedTensor) and values.ndim > 1:
                if (scale := input_scale_of(name)) in names:
                    exact = codec.dequantize(tensor, dtype=FLOAT32) * np.asarray(
                        read(scale), FLOAT32
                    )
                    values = _as_floats(name, exact, values.dtype.name)
                is_stack = values.ndim == 3 and not bitsandbytes.holds(tensor._layout)
                if architecture.is_transposed(name) or (flips_experts and is_stack):
                    values = np.ascontiguousarray(values.swapaxes(-1, -2))
            writer.add(name, values)
            progress.update(min(tensor.nbytes, source.nbytes - progress.n))
        progress.update(source.nbytes - progress.n)  # the keys that only describe a tensor
    return count, writer.nbytes


def _without_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_settings(item) if key == "text_config" and isinstance(item, dict) else item
        for key, item in config.items()
        if key not in SETTINGS_KEYS
    }


def _as_floats(name: str, tensor: QuantizedTensor | HostArray, dtype: str | None) -> HostArray:
    """Refuses to turn a finite value into infinity."""
    values: HostArray
    if isinstance(tensor, QuantizedTensor):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # an error follows
            values = codec.dequantize(tensor, dtype=dtype)
    elif dtype and tensor.dtype in FLOATS:
        with np.errstate(over="ignore"):
            values = tensor.astype(named(dtype), copy=False)
    else:
        return tensor
    lost = np.isinf(values)
    if lost.any() and not isinstance(tensor, QuantizedTensor):
        lost &= np.isfinite(tensor)  # infinity is at home in a mask
    if lost.any():
        wider = "bfloat16 or float32" if values.dtype.name == "float16" else "float32"
        advice = "its scales are damaged" if values.dtype == FLOAT32 else f"pass --dtype {wider}"
        raise ValueError(
            f"{name!r} has {lost.sum()} values that would be infinite in {values.dtype}: {advice}"
        )
    return values
