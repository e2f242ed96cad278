"""Reads every tensor of a checkpoint, and collects all that is wrong with it."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers import keys
from fewbits._convert.source import Source
from fewbits._convert.weights import SETTINGS
from fewbits._dtypes import FLOAT16, Shape
from fewbits._errors import FormatError
from fewbits._files.folder import CONFIG
from fewbits._files.models import Model
from fewbits._files.reader import DTYPE_NAMES
from fewbits._files.tensors import recorded_dtypes
from fewbits._formats.layout import FOUR_BIT
from fewbits._ops.products import linear
from fewbits._selection import saved
from fewbits._tensor import QuantizedTensor


class Listing(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    nbytes: int
    format: str | None = None
    blocksize: int | None = None
    nested: bool = False


def examine(source: Source) -> tuple[list[Listing], list[str]]:
    try:
        model, refusals = source.published(), []
    except FormatError as error:  # its tensors can still be listed as they are stored
        model, refusals = None, [str(error)]
    tensors, problems = _examine_own(source) if model is None else _examine_published(model)
    tensors.sort(key=lambda tensor: re.sub(r"\d+", lambda n: n[0].zfill(12), tensor.name))
    return tensors, refusals + problems


def _examine_published(model: Model) -> tuple[list[Listing], list[str]]:
    """Sizes are those in the file."""
    tensors, problems, entries = [], [], model.checkpoint.entries
    for name, members in model.members.items():
        try:
            value = model.read(name)
        except FormatError as error:
            problems.append(str(error))
            continue
        keys = [k for m in members for k in (model.recipes[m].keys if m in model.recipes else [m])]
        listing = Listing(name, value.shape, value.dtype.name, sum(entries[k].nbytes for k in keys))
        if isinstance(value, QuantizedTensor):
            listing = listing._replace(format=value.format, blocksize=value.blocksize)
            if not _is_finite(value):
                problems.append(f"{name!r} has scales or codes that are NaN or infinite")
        elif _has_nan(value):
            problems.append(f"{name!r} holds NaN")
        tensors.append(listing)
    return tensors, problems


def _is_finite(q: QuantizedTensor) -> bool:
    """By its product with ones, which meets every value and needs no room for them."""
    matrices = q if q.ndim == 3 else [q]
    ones = np.ones((1, q.shape[-1]), np.float32)
    return all(np.isfinite(linear(ones, matrix, exact=True)).all() for matrix in matrices)


def _examine_own(source: Source) -> tuple[list[Listing], list[str]]:
    checkpoint, entries = source.tensors, source.tensors.entries
    int8_dtypes = recorded_dtypes(checkpoint)
    tensors, problems, plain = [], [], dict(entries)
    for name in keys.quantized_names(entries):
        try:
            layout, parts = keys.decode(checkpoint, name, int8_dtypes.get(name, FLOAT16))
        except FormatError as error:
            problems.append(str(error))
            own = (f"{name}.", *keys.int8_keys(name))
            plain = {k: entry for k, entry in plain.items() if not f"{k}.".startswith(own)}
            continue
        nbytes = sum(plain.pop(key).nbytes for key in keys.keys_of(name, layout) if key in plain)
        if not all(np.isfinite(part).all() for part in parts.values() if part.dtype.kind == "f"):
            problems.append(f"{name!r} has scales that are NaN or infinite")
        form = (layout.format, layout.blocksize, bool(layout.nested_blocksize))
        tensors.append(Listing(name, layout.shape, layout.dtype.name, nbytes, *form))
    for name, entry in plain.items():
        try:
            if _has_nan(checkpoint[name]):  # infinity is at home in a mask
                problems.append(f"{name!r} holds NaN")
        except FormatError as error:
            problems.append(str(error))
        tensors.append(
            Listing(name, entry.shape, DTYPE_NAMES.get(entry.dtype, entry.dtype), entry.nbytes)
        )
    formats = {tensor.format for tensor in tensors if tensor.format}
    return tensors, problems + _disagreements(source, formats)


def _has_nan(values: HostArray) -> bool:
    return values.dtype.kind not in "biu" and bool(np.isnan(values).any())


def _disagreements(source: Source, formats: set[str]) -> list[str]:
    if source.config is None:
        return []
    settings = source.config.get(SETTINGS)
    if not isinstance(settings, dict):
        return [f"{CONFIG} has no {SETTINGS}, but tensors are quantized"] if formats else []
    recipe = saved.recipe_of_bitsandbytes(settings)
    if recipe is None:
        return []
    # Each weight's own state decides between the 4-bit formats.
    expected = {"int8"} if recipe.format == "int8" else set(FOUR_BIT)
    if formats and formats <= expected:
        return []
    found = " and ".join(sorted(formats)) or "not quantized"
    return [f"{CONFIG} asks for {' or '.join(sorted(expected))}, but the tensors are {found}"]
