"""Describing, encoding and decoding quantized weights."""

from __future__ import annotations

from typing import Any, Protocol

from fewbits._dtypes import CODES, DType, HostArray
from fewbits._loader import Backend

METHODS = ("absmax", "search")  # in the order of fb_method
NOT_FINITE, BEYOND_SCALES = 1, 2  # flags
ALIGNED_ADDRESS = 256  # stands for a buffer that does not exist yet
PARTS = (  # in the order of fb_part
    *("codes", "scales", "table", "nested_scales", "nested_table", "nested_offset"),
    *("zero_points", "mins", "nested_mins", "positions", "input_scales"),
    *("high_codes", "top_codes"),
)


class Layout(Protocol):
    def native_fields(self) -> dict[str, Any]: ...
    def parts(self) -> dict[str, Any]: ...


class Weight:
    """An fb_weight, together with whatever keeps its addresses valid."""

    __slots__ = ("addresses", "backend", "owner", "struct")

    def __init__(
        self, backend: Backend, layout: Layout, addresses: dict[str, int], owner: object
    ) -> None:
        self.backend, self.addresses, self.owner = backend, addresses, owner
        parts = [addresses.get(name, 0) for name in PARTS]
        fields = {"size": backend.ffi.sizeof("fb_weight"), "parts": parts}
        self.struct = backend.ffi.new("fb_weight*", layout.native_fields() | fields)

    @classmethod
    def stand_in(cls, backend: Backend, layout: Layout) -> Weight:
        """For planning only."""
        return cls(backend, layout, dict.fromkeys(layout.parts(), ALIGNED_ADDRESS), None)


class QuantizeOptions:
    """An fb_quantize_options. `levels` is contiguous float32; the rest are addresses or 0."""

    def __init__(
        self,
        backend: Backend,
        method: str,
        levels: HostArray | None = None,
        importance: int = 0,
        not_finite: int = 0,
        gguf_bits: tuple[int, int] = (0, 0),
    ) -> None:
        ffi = backend.ffi
        self._levels: Any = ffi.NULL if levels is None else ffi.from_buffer("float[]", levels)
        size = ffi.sizeof("fb_quantize_options")
        fields = (size, METHODS.index(method), self._levels, importance, not_finite, *gguf_bits)
        self.struct = ffi.new("fb_quantize_options*", fields)


def quantize_workspace(weight: Weight, options: QuantizeOptions) -> int:
    backend = weight.backend
    nbytes = backend.ffi.new("int64_t*")
    backend.check(backend.lib.fb_quantize_workspace(weight.struct, options.struct, nbytes))
    return int(nbytes[0])


def quantize(
    weight: Weight, options: QuantizeOptions, values: int, dtype: DType, workspace: int, stream: int
) -> None:
    backend = weight.backend
    backend.check(
        backend.lib.fb_quantize(
            weight.struct, options.struct, values, CODES[dtype], workspace, backend.target, stream
        )
    )


def search_trellis(
    backend: Backend,
    format: dict[str, Any],
    tiles: int,
    count: int,
    words: int,
    workspace: int = 0,
    workspace_bytes: int = 0,
    stream: int = 0,
) -> None:
    described = backend.ffi.new("fb_format*", format)
    backend.check(
        backend.lib.fb_search_trellis(
            described, tiles, count, words, workspace, workspace_bytes, backend.target, stream
        )
    )


def widen(weight: Weight, codes: int, scales: int) -> None:
    backend = weight.backend
    backend.check(backend.lib.fb_widen(weight.struct, codes, scales, backend.target))


def dequantize(weight: Weight, out: int, dtype: DType, stream: int) -> None:
    backend = weight.backend
    backend.check(
        backend.lib.fb_dequantize(weight.struct, out, CODES[dtype], backend.target, stream)
    )


def embedding(
    weight: Weight, indices: int, index_bytes: int, count: int, out: int, dtype: DType, stream: int
) -> None:
    backend = weight.backend
    backend.check(
        backend.lib.fb_embedding(
            weight.struct, indices, index_bytes, count, out, CODES[dtype], backend.target, stream
        )
    )
