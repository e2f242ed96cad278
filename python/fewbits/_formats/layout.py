"""A format at one shape: the parts that a quantized tensor has, and a text that says it all."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from typing import Any

from fewbits import _checks, _dtypes
from fewbits._dtypes import FLOAT16, FLOAT32, FLOAT_NAMES, INT8, INT32, UINT8, DType, Shape
from fewbits._errors import FormatError
from fewbits._formats.catalog import CATALOG, GGUF_BITS, NESTED_BLOCKSIZE, TRELLIS
from fewbits._formats.format import MAX_ELEMENTS, NUMBERS, RATES, ROTATIONS, ROW, TILE, Format

__all__ = ["MAX_ELEMENTS", "NESTED_BLOCKSIZE", "Layout"]

FORMATS = ("nf4", "fp4", "dynamic8", "int8", "int4", "mxfp4", "nvfp4", "fp8", "int2", "int3")
INTEGERS = ("int2", "int3", "int4")
GGUF_FORMATS = tuple(GGUF_BITS)  # which quantize() writes too
ON_THE_HOST = ("int2", "int3", *GGUF_FORMATS)  # no other library encodes them
FOUR_BIT = ("nf4", "fp4")  # of bitsandbytes
FOUR_BIT_BLOCKSIZES = tuple(2**power for power in range(5, 13))
BLOCK_STEP = 16  # divides the blocks that quantize() cuts along a row
TABLE_SIZE = 256
MAX_DIMENSIONS = 32
MAX_TEXT_BYTES = 2**16
_TEXT_VERSION = 1


@dataclasses.dataclass(frozen=True, init=False)
class Layout:
    """Rows are all dimensions but the last. A matrix is the last two: one expert of a stack."""

    spec: Format
    shape: Shape
    dtype: DType  # of the original

    def __init__(
        self,
        format: str | Format,
        shape: Shape,
        dtype: DType,
        blocksize: int | None = None,
        nested_blocksize: int = 0,
        **changes: Any,
    ) -> None:
        """`format` may be a key of the catalog. The arguments after `dtype` change its fields.

        A `nested_blocksize` for a format that is not nested nests it as bitsandbytes does.
        """
        spec = CATALOG[format] if isinstance(format, str) else format
        cols = shape[-1] if shape else 1
        if blocksize not in (None, spec.blocksize or cols):
            changes["blocksize"] = blocksize
        if nested_blocksize:
            if not changes.get("nested", spec.nested):
                changes |= {"scales": "table", "nested": "float32"}
            changes["nested_blocksize"] = nested_blocksize
        vars(self).update(spec=spec.variant(**changes), shape=tuple(shape), dtype=dtype)
        if self.spec.is_trellis:
            self._check_sections()
        elif not self.spec.flat:
            self._check_rows()

    def _check_sections(self) -> None:
        if len(self.shape) < 2 or 0 in self.shape:
            raise ValueError(
                f"trellis codes need a matrix or a stack that is not empty, not shape {self.shape}"
            )
        if self.matrix_rows % self.spec.sections:
            raise ValueError(f"{self.matrix_rows} rows are not {self.spec.sections} equal sections")

    def _check_rows(self) -> None:
        spec = self.spec
        step = spec.row_step
        if spec.nested_blocksize:
            step = math.lcm(step, self.blocksize * spec.nested_blocksize or 1)
        if self.cols % step:
            raise ValueError(
                f"{spec.name} needs rows of a multiple of {step} elements, not shape {self.shape}"
            )
        if spec.permuted and self.cols >= 2**31:
            raise ValueError(f"a permuted weight has fewer than 2**31 columns, not {self.cols}")

    @property
    def format(self) -> str:
        return self.spec.name

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def matrix_rows(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def blocksize(self) -> int:
        return self.spec.blocksize or self.cols

    @property
    def row_blocks(self) -> int:
        """Blocks along a row, unless they are flat."""
        return 1 if self.spec.blocksize == ROW else -(-self.cols // self.spec.blocksize)

    @property
    def nested_blocksize(self) -> int:
        """Blocks under one nested scale; 0 unless nested."""
        return (self.spec.nested_blocksize or max(self.row_blocks, 1)) if self.spec.nested else 0

    @property
    def is_llm_int8(self) -> bool:
        """Whether it is bitsandbytes' int8, whose `linear` quantizes x. Others share its name."""
        return self.spec == CATALOG["int8"]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.parts().values())

    def parts(self) -> dict[str, tuple[Shape, DType]]:
        """The shape and dtype of each part, in the order of fb_part.

        Unless blocks are flat, a weight (..., N, K) has codes (..., N, their bytes), scales, zero
        points and mins (..., N / block_rows, K / blocksize), nested scales and mins (..., N, runs),
        and positions (..., K). Trellis codes are (..., rows of tiles, their words), padded to whole
        blocks, with scales (..., N) and input scales (..., sections, K).
        """
        return dict(self._parts)

    @functools.cached_property
    def _parts(self) -> dict[str, tuple[Shape, DType]]:
        spec = self.spec
        if spec.is_trellis:
            return self._trellis_parts()
        codes, blocks = self._flat_shapes() if spec.flat else self._row_shapes()
        scales = (*blocks[:-1], blocks[-1] // 2) if spec.scales == "uint4" else blocks
        parts = {"codes": (codes, NUMBERS[spec.codes]), "scales": (scales, NUMBERS[spec.scales])}
        if spec.codes == "table":
            parts["table"] = (TABLE_SIZE,), FLOAT32
        if spec.nested:
            runs = -(-blocks[-1] // self.nested_blocksize)
            parts["nested_scales"] = (*blocks[:-1], runs), NUMBERS[spec.nested]
        if spec.scales == "table":
            parts["nested_table"] = (TABLE_SIZE,), FLOAT32
            parts["nested_offset"] = (1,), FLOAT32
        if spec.zero_points:
            parts["zero_points"] = blocks, INT8
        if spec.mins:
            parts["mins"] = parts["scales"]
        if spec.mins and spec.nested:
            parts["nested_mins"] = parts["nested_scales"]
        if spec.permuted:
            parts["positions"] = (*self.shape[:-2], self.cols), INT32
        return parts | {part: (self._packed(part), UINT8) for part in [*spec.packing][1:]}

    def _packed(self, part: str) -> Shape:
        elements, nbytes = self.spec.packing[part]
        return (*self.shape[:-1], self.cols // elements * nbytes) if self.shape else ()

    def _trellis_parts(self) -> dict[str, tuple[Shape, DType]]:
        spec, stack = self.spec, self.shape[:-2]
        bands = spec.sections * -(-self.matrix_rows // spec.sections // spec.block_rows)
        down, across = bands * spec.block_rows // TILE, self.row_blocks * spec.blocksize // TILE
        return {
            "codes": ((*stack, down, across * spec.tile_words), NUMBERS[spec.codes]),
            "scales": (self.shape[:-1], NUMBERS[spec.scales]),
            "input_scales": ((*stack, spec.sections, self.cols), NUMBERS[spec.scales]),
        }

    def _flat_shapes(self) -> tuple[Shape, Shape]:
        size = math.prod(self.shape)
        codes = ((size + 1) // 2, 1) if self.spec.bits == 4 else self.shape
        return codes, (-(-size // self.blocksize),)

    def _row_shapes(self) -> tuple[Shape, Shape]:
        if self.is_llm_int8:
            return self.shape, (self.rows,)
        bands = tuple(-(-rows // self.spec.block_rows) for rows in self.shape[-2:-1])
        return self._packed("codes"), (*self.shape[:-2], *bands, self.row_blocks)

    def native_fields(self) -> dict[str, Any]:
        """Those of fb_weight that are not addresses."""
        return {
            "format": self.spec.native_fields,
            "rows": self.rows,
            "cols": self.cols,
            "matrix_rows": self.matrix_rows,
            "blocksize": self.blocksize,
            "nested_blocksize": self.nested_blocksize,
        }

    def to_text(self) -> str:
        """JSON that needs no catalog to be read. Files, pickles and exported programs store it."""
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        fields = {"version": _TEXT_VERSION, "shape": self.shape, "dtype": self.dtype.name}
        return json.dumps(fields | self.spec.to_json(), separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(1024)
    def from_text(text: str) -> Layout:
        """The inverse of `to_text`. Anything else raises a FormatError."""
        try:
            if len(text) > MAX_TEXT_BYTES:
                raise ValueError(f"it is longer than {MAX_TEXT_BYTES} characters")
            fields = json.loads(text)
            if not isinstance(fields, dict):
                raise ValueError("it must be a JSON object")
            if (version := fields.pop("version")) != _TEXT_VERSION:
                raise ValueError(f"version is {version!r}, not {_TEXT_VERSION}: upgrade fewbits")
            shape = checked_shape(fields.pop("shape"))
            dtype = _dtypes.named(_checks.choice("dtype", fields.pop("dtype"), FLOAT_NAMES))
            return Layout(Format(**fields), shape, dtype)
        except KeyError as error:
            raise FormatError(f"the description of a weight lacks {error}") from None
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise FormatError(f"the description of a weight: {str(error)[:200]}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout.from_text, (self.to_text(),)


def checked_shape(sizes: object) -> Shape:
    """Of a shape read from JSON."""
    if not isinstance(sizes, list) or len(sizes) > MAX_DIMENSIONS:
        raise ValueError(f"shape must be a list of at most {MAX_DIMENSIONS} integers")
    shape = tuple(_checks.integer("shape", n, 0, MAX_ELEMENTS) for n in sizes)
    if math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {shape} is beyond the limit of 2**48 elements")
    return shape


def check_blocksize(label: str, format: str, blocksize: object) -> int:
    size = _checks.integer(label, blocksize, 1, MAX_ELEMENTS)
    if format in FOUR_BIT and size not in FOUR_BIT_BLOCKSIZES:
        raise ValueError(f"{label} is {size} but {format} needs a power of two from 32 to 4096")
    if format in ("mxfp4", "nvfp4", *GGUF_FORMATS) and size != (fixed := CATALOG[format].blocksize):
        raise ValueError(f"{label} is {size} but {format} has blocks of {fixed}: leave it out")
    if not CATALOG[format].flat and size % BLOCK_STEP:
        raise ValueError(f"{label} is {size} but {format} needs a multiple of {BLOCK_STEP}")
    return size


def check_options(
    caller: str, format: str, blocksize: object, nested: object, symmetric: object
) -> int | None:
    """Refuses options that the format lacks, and returns the block size, if one is given."""
    if _checks.flag(f"{caller}: nested", nested) and not CATALOG[format].flat:
        raise ValueError(f"{caller}: nested is for nf4, fp4 and dynamic8; {format} has no nested")
    if not _checks.flag(f"{caller}: symmetric", symmetric) and format not in INTEGERS:
        raise ValueError(
            f"{caller}: symmetric=False is for int4, int3 and int2; {format} has no zero points"
        )
    return None if blocksize is None else check_blocksize(f"{caller}: blocksize", format, blocksize)


def default_blocksize(format: str, cols: int) -> int:
    """The catalog's. Integers halve it until it divides a row, as the fastest kernels need."""
    size = CATALOG[format].blocksize
    return math.gcd(size, cols) if format in INTEGERS and cols % BLOCK_STEP == 0 else size


def check_rate(label: str, bits: Any) -> float:
    if (rate := TRELLIS.rate if bits is None else _checks.real(label, bits, 0)) not in RATES:
        raise ValueError(f"{label} is {rate:g} but must be from 1 to 8, in steps of a half")
    return rate


def of_trellis(rate: float, shape: Shape, dtype: DType) -> Layout:
    """Each side has the largest rotation that pads it by no more than a 64th."""
    height, width = (
        max((n for n in ROTATIONS if -size % n <= size // 64), default=TILE)
        for size in (1, 1, *shape)[-2:]
    )
    spec = TRELLIS.variant(rate=rate, scales="bfloat16", block_rows=height, blocksize=width)
    return Layout(spec, shape, dtype)


def choose(
    format: object,
    shape: Shape,
    dtype: DType,
    blocksize: object,
    nested: object,
    symmetric: object = True,
) -> Layout:
    """The layout that these arguments of quantize() ask for."""
    name = _checks.choice("quantize: format", format, FORMATS + GGUF_FORMATS)
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"quantize: w has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    cols = shape[-1] if shape else 1
    if CATALOG[name].blocksize == ROW and blocksize == cols:
        blocksize = None
    size = check_options("quantize", name, blocksize, nested, symmetric)
    if name in GGUF_FORMATS and cols % (span := CATALOG[name].span):
        raise ValueError(
            f"quantize: {name} needs rows of a multiple of {span} elements, but w has shape {shape}"
        )
    if name in INTEGERS or (name == "int8" and size):
        return Layout(
            CATALOG["block_int8" if name == "int8" else name].variant(
                blocksize=size or default_blocksize(name, cols),
                scales="float16" if dtype == FLOAT16 else "bfloat16",  # the weight's own range
                zero_points=not symmetric,
            ),
            shape,
            dtype,
        )
    second_level = NESTED_BLOCKSIZE if name in FOUR_BIT else size or CATALOG[name].blocksize
    return Layout(name, shape, dtype, size, second_level if nested else 0)
