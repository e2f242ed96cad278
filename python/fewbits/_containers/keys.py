"""The keys that fewbits writes: bitsandbytes' wherever they can hold the weight, else its own."""

from __future__ import annotations

from collections.abc import Mapping

from fewbits._arrays import Array
from fewbits._containers import bitsandbytes, native
from fewbits._containers.bitsandbytes import int8_keys, quantized_names
from fewbits._containers.parts import Parts, guarded
from fewbits._dtypes import FLOAT16, DType
from fewbits._formats.layout import Layout

__all__ = ["Parts", "decode", "encode", "guarded", "int8_keys", "keys_of", "quantized_names"]


def keys_of(name: str, layout: Layout) -> list[str]:
    """Every key that may belong to this tensor."""
    if bitsandbytes.holds(layout):
        return [*bitsandbytes.keys_of(name, layout.format), name + native.LAYOUT_SUFFIX]
    return native.keys_of(name, layout)


def encode(name: str, layout: Layout, parts: Parts) -> dict[str, Array]:
    write = bitsandbytes.encode if bitsandbytes.holds(layout) else native.encode
    return write(name, layout, parts)


def decode(
    tensors: Mapping[str, Array], name: str, int8_dtype: DType = FLOAT16
) -> tuple[Layout, Parts]:
    """Checks every length against the shape. The parts share memory with `tensors` if they can."""
    if name + native.LAYOUT_SUFFIX in tensors:
        return native.decode(tensors, name)
    return bitsandbytes.decode(tensors, name, int8_dtype)
