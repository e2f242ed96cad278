"""How the chosen layers are quantized."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fewbits import _checks
from fewbits._dtypes import DType, Shape
from fewbits._formats import layout as layouts
from fewbits._formats.catalog import CATALOG, GGUF_BITS, TRELLIS
from fewbits._formats.layout import BLOCK_STEP, FORMATS, FOUR_BIT, default_blocksize
from fewbits._selection.names import matches

LAYER_CHOICES = ("format", "blocksize", "nested", "symmetric", "bits")

_MIXED_INT8_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the chosen layers are quantized and run. Dtypes are named."""

    format: str = "nf4"
    nested: bool = False
    method: str = "absmax"
    blocksize: int | None = None
    threshold: float = 6.0
    compute_dtype: str | None = None
    storage: str = "uint8"  # the dtype that 4-bit codes pose as
    symmetric: bool = True
    rate: float = 0  # the bits of trellis codes

    @property
    def is_bitsandbytes(self) -> bool:
        """Whether bitsandbytes' config and keys can describe it."""
        return self.format in FOUR_BIT or self.is_llm_int8

    @property
    def is_llm_int8(self) -> bool:
        return self.format == "int8" and not self.blocksize

    @property
    def bits(self) -> int:
        return (TRELLIS if self.rate else CATALOG[self.format]).bits

    @property
    def is_fitted(self) -> bool:
        """Whether calibration chooses its codes. In 8 bits there is too little to gain."""
        return bool(self.rate) or GGUF_BITS.get(self.format, [self.bits])[0] < 8

    def in_a_mix(self) -> Recipe:
        """For a model that is not bitsandbytes'. It has no LLM.int8, and searches where it can."""
        size = self.blocksize or (_MIXED_INT8_BLOCK if self.format == "int8" else None)
        method = self.method if self.bits <= 4 else "absmax"
        return dataclasses.replace(self, blocksize=size, method=method)

    def to_choices(self) -> dict[str, Any]:
        """The arguments of FewbitsConfig that decide a weight's layout."""
        choices = {name: getattr(self, name) for name in LAYER_CHOICES if name != "bits"}
        return choices | {"bits": self.rate} if self.rate else choices

    def with_choices(self, choices: Mapping[str, Any]) -> Recipe:
        """The inverse."""
        others = {name: value for name, value in choices.items() if name != "bits"}
        return dataclasses.replace(self, **others, rate=choices.get("bits") or 0)

    def layout(self, shape: Shape, dtype: DType) -> layouts.Layout:
        if self.rate:
            return layouts.of_trellis(self.rate, shape, dtype)
        size = self.options(shape[-1])["blocksize"]
        return layouts.choose(self.format, shape, dtype, size, self.nested, self.symmetric)

    def options(self, cols: int) -> dict[str, Any]:
        """Those of `quantize` that follow the format, for a weight of so many columns."""
        if self.rate:
            return {"bits": self.rate}
        size = self.blocksize
        if self.format == "int8" and size == cols and cols % (2 * BLOCK_STEP) == 0:
            size = cols // 2  # a whole row would mean LLM.int8, which quantizes x too
        same = ("nested", "method", "symmetric")
        return {"blocksize": size} | {name: getattr(self, name) for name in same}

    def announce_blocks(self, widths: Iterable[int]) -> None:
        """Warns once if the default block does not divide the rows of some weights."""
        if self.rate:
            return
        usual = CATALOG[self.format].blocksize
        sizes = {cols: default_blocksize(self.format, cols) for cols in sorted(set(widths))}
        changes = [f"{size} where K is {cols}" for cols, size in sizes.items() if size != usual]
        if changes and not self.blocksize:
            warnings.warn(
                f"fewbits: {self.format}'s block of {usual} does not divide every layer's K, so "
                f"blocksize is {', and '.join(changes)}",
                stacklevel=3,
            )


def checked_recipe(
    label: str,
    format: Any,
    blocksize: Any = None,
    nested: Any = False,
    symmetric: Any = True,
    bits: Any = None,
    formats: Sequence[str] = FORMATS,
) -> Recipe:
    if _checks.choice(f"{label}: format", format, (*formats, TRELLIS.name)) == TRELLIS.name:
        if blocksize is not None or nested or not symmetric:
            raise ValueError(f"{label}: trellis has only bits, not blocksize, nested or symmetric")
        return Recipe(format, rate=layouts.check_rate(f"{label}: bits", bits))
    if bits is not None:
        raise ValueError(f"{label}: bits is for trellis; {format} has its own")
    size = layouts.check_options(label, format, blocksize, nested, symmetric)
    return Recipe(format, bool(nested), blocksize=size, symmetric=bool(symmetric))


def recipe_for(
    names: Collection[str], usual: Recipe, layers: Mapping[str, Mapping[str, Any]]
) -> Recipe:
    """For a weight in a mix. The last pattern of `layers` that matches any of its names decides."""
    for pattern in reversed(list(layers)):
        if any(matches(name, pattern) for name in names):
            return usual.with_choices(layers[pattern]).in_a_mix()
    return usual.in_a_mix()
