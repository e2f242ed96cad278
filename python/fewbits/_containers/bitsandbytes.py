"""A quantized tensor under bitsandbytes' checkpoint keys. docs/formats.md lists them."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fewbits import _arrays, _checks, _dtypes
from fewbits._arrays import Array
from fewbits._containers.parts import STATE, PartReader, Parts, text_array
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT16, FLOAT32, FLOAT_NAMES, INT8, UINT8, DType, Shape
from fewbits._errors import FormatError
from fewbits._formats import layout as layouts
from fewbits._formats.layout import FOUR_BIT, Layout
from fewbits._formats.levels import four_bit_table

VERSION = 1  # of the dynamic8 state

_STATE_SUFFIXES = {
    "nf4": f"{STATE}bitsandbytes__nf4",
    "fp4": f"{STATE}bitsandbytes__fp4",
    "dynamic8": f"{STATE}fewbits__dynamic8",
}
_PART_SUFFIXES = {
    "codes": "",
    "scales": ".absmax",
    "table": ".quant_map",
    "nested_scales": ".nested_absmax",
    "nested_table": ".nested_quant_map",
}
# The same, as a QuantState's dict has them.
PART_KEYS = {part: suffix[1:] for part, suffix in _PART_SUFFIXES.items() if suffix}
STATE_KEY = f"{STATE[1:]}bitsandbytes__"  # and then the format
# Twice the rounding of bfloat16, which a table may have been cast to.
_TABLE_TOLERANCE = 2.0**-7


def holds(layout: Layout) -> bool:
    """Whether these keys can say all that there is to say of the layout."""
    if layout.format not in _STATE_SUFFIXES:
        return layout.is_llm_int8
    size, nested = layout.blocksize, layout.nested_blocksize
    is_allowed = layout.format not in FOUR_BIT or (
        size in layouts.FOUR_BIT_BLOCKSIZES and nested in (0, layouts.NESTED_BLOCKSIZE)
    )
    return (
        is_allowed
        and layout.spec.flat
        and layout == Layout(layout.format, layout.shape, layout.dtype, size, nested)
    )


def int8_keys(name: str) -> tuple[str, str]:
    """The scales and the format marker belong to the layer, not to its weight."""
    prefix = name.removesuffix("weight") if f".{name}".endswith(".weight") else f"{name}."
    return f"{prefix}SCB", f"{prefix}weight_format"


def keys_of(name: str, format: str) -> list[str]:
    """Every key that may belong to this tensor."""
    if format == "int8":
        return [name, *int8_keys(name)]
    return [name + suffix for suffix in (*_PART_SUFFIXES.values(), *_STATE_SUFFIXES.values())]


def quantized_names(keys: Collection[str]) -> list[str]:
    """The tensors that these keys show to be quantized, even if parts of them are missing."""
    names = []
    for key in keys:
        name, marker, kind = key.rpartition(STATE)
        if marker and kind.startswith(("bitsandbytes__", "fewbits__")):
            names.append(name)
        elif f".{key}".endswith((".SCB", ".weight_format")):
            layer, dot, _ = key.rpartition(".")
            weight = f"{layer}{dot}weight"
            names.append(layer if weight not in keys and layer in keys else weight)
        elif key.endswith(".absmax") and f"{key.removesuffix('.absmax')}.quant_map" in keys:
            names.append(key.removesuffix(".absmax"))
    return list(dict.fromkeys(names))


def state_fields(
    format: str, blocksize: int, dtype: str, shape: Shape | None, nested: tuple[int, float] | None
) -> dict[str, Any]:
    """What a weight's JSON says. `nested` is the blocksize and the offset of nested scales."""
    state = {"quant_type": format, "blocksize": blocksize, "dtype": dtype, "shape": shape}
    if nested is None:
        return state
    size, offset = nested
    return state | {"nested_blocksize": size, "nested_dtype": "float32", "nested_offset": offset}


def encode(name: str, layout: Layout, parts: Parts) -> dict[str, Array]:
    adapter, codes = _arrays.accept(name, parts["codes"])
    if layout.format == "int8":
        scales, marker = int8_keys(name)
        row_major = _arrays.move(np.zeros((), UINT8), CPU, adapter)
        return {name: codes, scales: parts["scales"], marker: row_major}

    nested = None
    if layout.nested_blocksize:
        nested = layout.nested_blocksize, _arrays.to_numpy(parts["nested_offset"]).item()
    state = state_fields(layout.format, layout.blocksize, layout.dtype.name, layout.shape, nested)
    if layout.format in FOUR_BIT:
        table = _arrays.move(four_bit_table(layout.format), adapter.device(codes), adapter)
        parts = {**parts, "table": table}
    else:
        state["version"] = VERSION
    tensors = {name + end: parts[part] for part, end in _PART_SUFFIXES.items() if part in parts}
    tensors[name + _STATE_SUFFIXES[layout.format]] = text_array(json.dumps(state), like=codes)
    return tensors


def decode(
    tensors: Mapping[str, Array], name: str, int8_dtype: DType = FLOAT16
) -> tuple[Layout, Parts]:
    """Checks every length against the shape. The parts share memory with `tensors` if they can."""
    states = [name + suffix for suffix in _STATE_SUFFIXES.values() if name + suffix in tensors]
    if len(states) > 1:
        raise FormatError(f"{states[0]!r} and {states[1]!r} both describe {name!r}")
    if states:
        return _decode_blockwise(PartReader(tensors, name), states[0])
    if any(key in tensors for key in int8_keys(name)):
        return _decode_int8(PartReader(tensors, name), int8_dtype)
    expected = ", ".join(repr(name + suffix) for suffix in _STATE_SUFFIXES.values())
    raise FormatError(
        f"{name!r} is not a quantized tensor of a known kind: there is none of {expected} "
        f"and no {int8_keys(name)[0]!r}"
    )


def _decode_int8(reader: PartReader, dtype: DType) -> tuple[Layout, Parts]:
    scales, marker = int8_keys(reader.name)
    if marker in reader.tensors:
        value = reader.tensors[marker]
        if not (isinstance(value, str) and value == "row"):
            array = _arrays.to_numpy(reader.fetch(marker)[1])
            if array.size != 1 or array.item() != 0:
                raise FormatError(f"{marker!r} must be 0: only row-major int8 weights can be read")
    if reader.adapter.dtype(reader.codes) != INT8:
        found = reader.adapter.dtype(reader.codes)
        raise FormatError(f"{reader.name!r} is {found} but must be int8, as it has {scales!r}")
    shape = tuple(reader.codes.shape)
    if len(shape) > 2 and tuple(reader.fetch(scales)[1].shape) != (math.prod(shape[:-1]),):
        reader.drop_guard(shape[:-1])
        shape = tuple(reader.codes.shape)
    layout = Layout("int8", shape, dtype, shape[-1] if shape else 1)
    return layout, {"codes": reader.codes, "scales": reader.part(scales, *layout.parts()["scales"])}


def _decode_blockwise(reader: PartReader, key: str) -> tuple[Layout, Parts]:
    name = reader.name
    state = _read_state(reader, key)
    nested = "nested_offset" in state or name + _PART_SUFFIXES["nested_scales"] in reader.tensors
    try:
        layout = _layout_of(state, nested)
        offset = _checks.real("nested_offset", state["nested_offset"]) if nested else 0.0
    except KeyError as error:
        raise FormatError(f"{key!r} lacks {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{key!r}: {str(error)[:200]}") from None
    if abs(offset) > float(np.finfo(FLOAT32).max):
        raise FormatError(f"{key!r}: nested_offset is {offset}, beyond float32")

    parts = {}
    for part, (shape, dtype) in layout.parts().items():
        if part == "codes":
            parts[part] = _as_codes(reader, layout, shape)
        elif part == "nested_offset":
            parts[part] = reader.place(np.array([offset], dtype), dtype)
        else:
            parts[part] = reader.part(name + _PART_SUFFIXES[part], shape, dtype)
    if layout.format in FOUR_BIT:
        table_key, expected = name + _PART_SUFFIXES["table"], four_bit_table(layout.format)
        table = _arrays.to_numpy(reader.checked(table_key, expected.shape, FLOAT32))
        with np.errstate(all="ignore"):
            agrees = np.allclose(table.astype(FLOAT32), expected, _TABLE_TOLERANCE, 1e-4)
        if not agrees:
            raise FormatError(f"{table_key!r} is not the {layout.format} table")
    return layout, parts


def _as_codes(reader: PartReader, layout: Layout, shape: Shape) -> Array:
    """4-bit codes may be stored as any type: its bytes are the codes."""
    codes, dtype = reader.codes, reader.adapter.dtype(reader.codes)
    if dtype.hasobject or (layout.format not in FOUR_BIT and dtype != UINT8):
        raise FormatError(f"{reader.name!r} is {dtype} but must be uint8")
    found, needed = math.prod(codes.shape) * dtype.itemsize, math.prod(shape)
    if found != needed:
        raise FormatError(
            f"{reader.name!r} has {found} bytes but {layout.format} of shape {layout.shape} "
            f"needs {needed}"
        )
    return reader.adapter.view(codes, shape, UINT8)


def _read_state(reader: PartReader, key: str) -> dict[str, Any]:
    text = reader.text(key)
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{key!r} is not valid JSON: {error}") from None
    if not isinstance(state, dict):
        raise FormatError(f"{key!r} must be a JSON object")
    return state


def _layout_of(state: dict[str, Any], nested: bool) -> Layout:
    format = _checks.choice("quant_type", state["quant_type"], _STATE_SUFFIXES)
    if format == "dynamic8" and state["version"] != VERSION:
        raise ValueError(f"version is {state['version']!r}, not {VERSION}: upgrade fewbits")
    dtype = _checks.choice("dtype", state["dtype"], FLOAT_NAMES)
    shape = layouts.checked_shape(state["shape"])
    blocksize = layouts.check_blocksize("blocksize", format, state["blocksize"])
    second = 0
    if nested:
        second = layouts.check_blocksize("nested_blocksize", "dynamic8", state["nested_blocksize"])
        if format in FOUR_BIT and second != layouts.NESTED_BLOCKSIZE:
            raise ValueError(f"nested_blocksize is {second} but {format} needs 256")
    return Layout(format, shape, _dtypes.resolve("dtype", dtype), blocksize, second)
