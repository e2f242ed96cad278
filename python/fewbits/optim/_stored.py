"""The stored form of an optimizer's state, which docs/optimizers.md defines."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fewbits import _arrays, _checks
from fewbits._arrays import Array, HostArray
from fewbits._dtypes import FLOAT32, INT64, UINT8, DType, Shape
from fewbits._errors import FormatError
from fewbits.optim._engine import Moment, block_count
from fewbits.optim._rules import FAMILIES

VERSION = 1
LARGEST_COUNT = 2**62
_LARGEST_CONFIG = 64 << 20


class Layout(NamedTuple):
    """What decides the arrays of a state, other than which optional ones it has."""

    optimizer: str
    bits: int
    min_8bit_size: int
    paged: bool
    shapes: Sequence[Shape]

    def is_8bit(self, shape: Shape) -> bool:
        return self.bits == 8 and math.prod(shape) >= self.min_8bit_size


class Contents(NamedTuple):
    steps: Array
    moments: dict[int, list[Moment]]  # by slot, then by parameter


def checked_layout(
    label: str, optimizer: Any, bits: Any, min_8bit_size: Any, paged: Any, shapes: Sequence[Shape]
) -> Layout:
    if _checks.integer(f"{label}: bits", bits, -LARGEST_COUNT, LARGEST_COUNT) not in (8, 32):
        raise ValueError(f"{label}: bits is {bits} but must be 8 or 32")
    return Layout(
        _checks.choice(f"{label}: optimizer", optimizer, FAMILIES),
        int(bits),
        _checks.integer(f"{label}: min_8bit_size", min_8bit_size, 0, LARGEST_COUNT),
        _checks.flag(f"{label}: paged", paged),
        shapes,
    )


def write(layout: Layout, contents: Contents, prefix: str) -> dict[str, HostArray]:
    """Copies every array to the host."""
    names = {slot: FAMILIES[layout.optimizer].slots[slot].name for slot in sorted(contents.moments)}
    config = {"version": VERSION, **layout._asdict(), "states": list(names.values())}
    # The steps come first: fetching them waits for the stream, which paged state needs.
    tensors = {
        f"{prefix}.steps": _host_copy(contents.steps),
        f"{prefix}.config": np.frombuffer(json.dumps(config).encode(), UINT8).copy(),
    }
    for slot, name in names.items():
        for index, moment in enumerate(contents.moments[slot]):
            tensors[f"{prefix}.{index}.{name}"] = _host_copy(moment.values)
            if moment.scales is not None:
                tensors[f"{prefix}.{index}.{name}.scales"] = _host_copy(moment.scales)
    return tensors


def read(tensors: Mapping[str, Array], prefix: str) -> tuple[Layout, Contents]:
    """The contents are checked copies on the host."""
    layout, slots = _read_config(tensors, f"{prefix}.config")
    key = f"{prefix}.steps"
    steps = _read_array(tensors, key, INT64, (len(layout.shapes),))
    if np.any((steps < 0) | (steps > LARGEST_COUNT)):
        raise FormatError(f"{key} holds a count that is negative or too large")
    moments: dict[int, list[Moment]] = {}
    for slot, name in slots.items():
        moments[slot] = [
            _read_moment(tensors, f"{prefix}.{index}.{name}", shape, layout.is_8bit(shape))
            for index, shape in enumerate(layout.shapes)
        ]
    return layout, Contents(steps, moments)


def require_sound_scales(key: str, scales: HostArray) -> None:
    if not np.all(np.isfinite(scales) & (scales >= 0)):
        raise FormatError(f"{key} holds a scale that is negative or not finite")


def _host_copy(array: Array) -> HostArray:
    adapter, plain = _arrays.accept("optimizer state", array)
    host = _arrays.to_numpy(plain)
    return host.copy() if adapter.device(plain) == "cpu" else host


def _read_array(
    tensors: Mapping[str, Array], key: str, dtype: DType, shape: Shape | None
) -> HostArray:
    if key not in tensors:
        raise FormatError(f"{key} is missing from the optimizer's state")
    try:
        adapter, plain = _arrays.accept(key, tensors[key])
        found = adapter.dtype(plain)
    except (TypeError, ValueError) as error:
        raise FormatError(str(error)) from None
    if found != dtype:
        raise FormatError(f"{key} is {found} but must be {dtype}")
    if shape is not None and tuple(plain.shape) != shape:
        raise FormatError(f"{key} has shape {tuple(plain.shape)} but must have {shape}")
    return _host_copy(plain)


def _read_moment(tensors: Mapping[str, Array], key: str, shape: Shape, is_8bit: bool) -> Moment:
    if not is_8bit:
        return Moment(_read_array(tensors, key, FLOAT32, shape))
    codes = _read_array(tensors, key, UINT8, shape)
    scales = _read_array(tensors, f"{key}.scales", FLOAT32, (block_count(shape),))
    require_sound_scales(f"{key}.scales", scales)
    return Moment(codes, scales)


def _read_config(tensors: Mapping[str, Array], key: str) -> tuple[Layout, dict[int, str]]:
    text = _read_array(tensors, key, UINT8, None)
    if text.size > _LARGEST_CONFIG:
        raise FormatError(f"{key} has {text.size} bytes, over the limit of {_LARGEST_CONFIG}")
    try:
        config = json.loads(text.tobytes())
        if config["version"] != VERSION:
            raise FormatError(
                f"{key} has version {config['version']!r}, but this fewbits reads {VERSION}: "
                "upgrade it"
            )
        shapes = [
            tuple(_checks.integer("a shape's length", n, 0, LARGEST_COUNT) for n in shape)
            for shape in config["shapes"]
        ]
        optimizer, bits, min_8bit_size, paged = (config[field] for field in Layout._fields[:-1])
        layout = checked_layout("its JSON", optimizer, bits, min_8bit_size, paged, shapes)
        names = set(config["states"])
    except FormatError:
        raise
    except KeyError as error:
        raise FormatError(f"{key} has no entry {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{key} is malformed: {error}") from None
    known = FAMILIES[layout.optimizer].slots
    slots = {at: slot.name for at, slot in known.items() if slot.name in names or not slot.option}
    if names != set(slots.values()):
        raise FormatError(f"{key} lists states that {layout.optimizer} cannot have: {list(names)}")
    return layout, slots
