"""How a weight's parts are made from a checkpoint's tensors. A recipe only describes the work."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import DType, Shape
from fewbits._errors import FormatError, UnsupportedError
from fewbits._formats.format import Format
from fewbits._formats.layout import Layout

Settings = Mapping[str, Any]  # a quantization_config, as its file has it

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # by safetensors' names


class Field(NamedTuple):
    """As fb_bit_field. Strides and the start are in bits."""

    bits: int
    strides: Shape
    start: int = 0
    shift: int = 0


class Gather(NamedTuple):
    """As fb_repacking: an array of `shape` whose elements are sums of the source's bit fields."""

    shape: Shape
    bits: int
    fields: tuple[Field, ...]
    addend: int = 0
    order: HostArray | None = None


class Part(NamedTuple):
    """The bytes of a key or of an array, after each of the steps."""

    source: str | HostArray
    steps: tuple[Gather, ...] = ()


class Recipe(NamedTuple):
    layout: Layout
    parts: dict[str, Part]  # none if the keys describe themselves, and `keys.decode` reads them
    keys: frozenset[str]  # all that it accounts for, read or not


def with_part(recipe: Recipe, part: str) -> Recipe:
    """With "zero_points" or "positions", which change nothing if it had none."""
    if part in recipe.parts:
        return recipe
    old, option = recipe.layout, "permuted" if part == "positions" else part
    layout = Layout(old.spec.variant(**{option: True}), old.shape, old.dtype)
    shape, dtype = layout.parts()[part]
    values = np.arange(shape[-1], dtype=dtype) if part == "positions" else np.zeros(1, dtype)
    return Recipe(layout, recipe.parts | {part: Part(np.resize(values, shape))}, recipe.keys)


def transposed(rows: int, cols: int, bits: int) -> Gather:
    """Of a source (rows, cols)."""
    return Gather((cols, rows), bits, (Field(bits, (bits, cols * bits)),))


def in_planes(codes: Gather, format: Format, is_signed: bool = False) -> dict[str, Gather]:
    """For each plane, its share of a gather of one field, which may be in two's complement."""
    (field,), found = codes.fields, {}
    for part, (bits, shift) in format.planes.items():
        sign = 2 ** (bits - 1) * (is_signed and shift + bits == field.bits)
        share = field._replace(bits=bits, start=field.start + shift)
        found[part] = codes._replace(bits=bits, fields=(share,), addend=sign)
    return found


def flipped(recipe: Recipe) -> Recipe | None:
    """Each matrix of a stack transposed, which only bytes in blocks of several rows allow."""
    spec, (*stack, rows, cols) = recipe.layout.spec, recipe.layout.shape
    if len(stack) != 1 or spec.bits != 8 or spec.block_rows == 1 or len(recipe.parts) != 2:
        return None
    parts = {}
    for name, ((count, height, width), dtype) in recipe.layout.parts().items():
        bits, (source, steps) = 8 * dtype.itemsize, recipe.parts[name]
        field = Field(bits, (height * width * bits, bits, width * bits))
        parts[name] = Part(source, (*steps, Gather((count, width, height), bits, (field,))))
    spec = spec.variant(block_rows=recipe.layout.blocksize, blocksize=spec.block_rows)
    return Recipe(Layout(spec, (*stack, cols, rows), recipe.layout.dtype), parts, recipe.keys)


class Tensors(Protocol):
    """A checkpoint. Each entry has a `shape`, and a `dtype` as its file names it."""

    @property
    def entries(self) -> Mapping[str, Any]: ...

    def __getitem__(self, key: str) -> HostArray: ...


def layers_with(keys: Iterable[str], *endings: str) -> dict[str, str]:
    """For each layer with a key of such an ending: its weight's name, and its keys' stem."""
    stems = (key[: -len(end)] for key in keys for end in endings if f".{key}".endswith(f".{end}"))
    return {f"{stem}weight": stem for stem in stems}


class Layer:
    """The keys that start with one stem, each checked as it is asked for."""

    def __init__(self, tensors: Tensors, stem: str, dtype: DType) -> None:
        self.tensors, self._stem, self.floats = tensors, stem, dtype
        self._used: set[str] = set()

    def key(self, ending: str) -> str:
        return self._stem + ending

    def has(self, ending: str) -> bool:
        return self.key(ending) in self.tensors.entries

    def dtype(self, ending: str, *allowed: str) -> str:
        dtype: str = self._entry(ending).dtype
        if allowed and dtype not in allowed:
            raise FormatError(f"{self.key(ending)!r} is {dtype} but must be {' or '.join(allowed)}")
        return dtype

    def shape(self, ending: str, *dtypes: str, ranks: tuple[int, ...] = ()) -> Shape:
        self.dtype(ending, *dtypes)
        shape: Shape = self._entry(ending).shape
        if 0 in shape or (ranks and len(shape) not in ranks):
            expected = " or ".join(map(str, ranks)) or "its"
            raise FormatError(
                f"{self.key(ending)!r} has shape {shape} but must have {expected} dimensions, "
                "none of them empty"
            )
        return shape

    def require(self, ending: str, shape: Shape, *dtypes: str) -> None:
        if (found := self.shape(ending, *dtypes)) != shape:
            raise FormatError(f"{self.key(ending)!r} has shape {found} but must have {shape}")

    def number(self, ending: str) -> str:
        """How a format names the type of these floats."""
        return FLOAT_TYPES[self.dtype(ending, *FLOAT_TYPES)]

    def read(self, ending: str) -> HostArray:
        """For small tensors whose values decide the layout. Check their shape first."""
        self._entry(ending)
        return self.tensors[self.key(ending)]

    def part(self, ending: str, *steps: Gather) -> Part:
        self._entry(ending)
        return Part(self.key(ending), steps)

    def recipe(self, format: Format, shape: Shape, parts: dict[str, Part]) -> Recipe:
        optional = {"zero_points": "zero_points" in parts, "permuted": "positions" in parts}
        layout = Layout(format.variant(**optional), shape, self.floats)
        return Recipe(layout, parts, frozenset(self._used))

    def disagreement(self, ending: str, found: str, stated: Iterable[object]) -> FormatError:
        said = " or ".join(dict.fromkeys(map(str, stated)))[:200] or "nothing of the kind"
        return FormatError(
            f"the config disagrees with the tensors: {self.key(ending)!r} has {found}, but the "
            f"config says {said}. Restore the config that came with the weights"
        )

    def _entry(self, ending: str) -> Any:
        if not self.has(ending):
            raise FormatError(f"{self.key(ending)!r} is missing")
        self._used.add(self.key(ending))
        return self.tensors.entries[self.key(ending)]


def unserved(what: str, advice: str = "") -> FormatError:
    advice = advice or "Use another quantization of the model, or quantize the original"
    return UnsupportedError(f"fewbits does not read {what[:400]}. {advice}")


def stated(settings: Settings, overrides: object, *names: str) -> list[int]:
    """Each value that the settings give an option, for all layers or for some.

    A layer's shapes choose among them, so the patterns that key the overrides are never run.
    """
    groups = [settings, *(overrides.values() if isinstance(overrides, dict) else ())]
    values = [g[name] for g in groups if isinstance(g, Mapping) for name in names if name in g]
    if wrong := [value for value in values if type(value) is not int]:
        raise FormatError(f"the config's {names[0]} must be an integer, not {wrong[0]!r:.40}")
    if not values:
        raise FormatError(f"the config lacks {names[0]!r}")
    return list(dict.fromkeys(values))
