"""What containers share: fetching and checking a weight's parts, and text kept as an array."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from fewbits import _arrays
from fewbits._arrays import Array
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT32, FLOATS, UINT8, DType, Shape
from fewbits._errors import FormatError
from fewbits._formats.layout import MAX_TEXT_BYTES

Parts = dict[str, Array]

STATE = ".quant_state."  # in the key of a weight's description


def text_array(text: str, like: Array) -> Array:
    """On the host, in the library of `like` if that can hold it there."""
    adapter = _arrays.accept("the weight's codes", like)[0]
    return _arrays.move(np.frombuffer(bytearray(text.encode()), UINT8), CPU, adapter)


def guarded(codes: Array, weight: Shape) -> Array:
    """For a model's files: codes that are as many as the weight's values get a last axis of one.

    transformers skips a quant_method that it does not know, and would take them for the values.
    """
    return codes[..., None] if math.prod(codes.shape) == math.prod(weight) else codes


class PartReader:
    """Fetches the parts of one tensor into the library and device of its codes."""

    def __init__(self, tensors: Mapping[str, Array], name: str) -> None:
        self.tensors, self.name = tensors, name
        self.adapter, codes = self.fetch(name)
        self.device = self.adapter.device(codes)
        self.codes = self.place(codes, self.adapter.dtype(codes))

    def drop_guard(self, shape: Shape) -> None:
        """Gives the codes this shape, if they have it before the axis that `guarded` adds."""
        if tuple(self.codes.shape) == (*shape, 1):
            self.codes = self.adapter.view(self.codes, shape, self.adapter.dtype(self.codes))
            self.tensors = ChainMap({self.name: self.codes}, cast(Any, self.tensors))

    def fetch(self, key: str) -> tuple[_arrays.Adapter, Array]:
        if key not in self.tensors:
            raise FormatError(f"{key!r} is missing")
        try:
            return _arrays.accept(repr(key), self.tensors[key])
        except (TypeError, ValueError) as error:
            raise FormatError(str(error)) from None

    def place(self, array: Array, dtype: DType) -> Array:
        array = _arrays.move(array, self.device, self.adapter)
        if self.adapter.dtype(array) != dtype or not self.adapter.is_contiguous(array):
            return self.adapter.copy(array, dtype)
        return array

    def checked(self, key: str, shape: Shape, dtype: DType) -> Array:
        adapter, array = self.fetch(key)
        allowed = FLOATS if dtype == FLOAT32 else (dtype,)
        if adapter.dtype(array) not in allowed:
            raise FormatError(f"{key!r} is {adapter.dtype(array)} but must be {dtype}")
        if tuple(array.shape) != shape:
            raise FormatError(f"{key!r} has shape {tuple(array.shape)} but must have {shape}")
        return array

    def part(self, key: str, shape: Shape, dtype: DType) -> Array:
        return self.place(self.checked(key, shape, dtype), dtype)

    def text(self, key: str) -> bytes:
        adapter, array = self.fetch(key)
        if adapter.dtype(array) != UINT8 or math.prod(array.shape) > MAX_TEXT_BYTES:
            raise FormatError(
                f"{key!r} must be JSON text as uint8, of at most {MAX_TEXT_BYTES} bytes"
            )
        return _arrays.to_numpy(array).tobytes()

    def require_permutations(self, key: str) -> None:
        positions = _arrays.to_numpy(self.fetch(key)[1])
        if positions.size and (np.sort(positions) != np.arange(positions.shape[-1])).any():
            raise FormatError(f"{key!r} must name each column once")
