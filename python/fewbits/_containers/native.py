"""fewbits' own checkpoint keys, which hold any format as it lies in memory."""

from __future__ import annotations

from collections.abc import Mapping

from fewbits._arrays import Array
from fewbits._containers.parts import STATE, PartReader, Parts, text_array
from fewbits._errors import FormatError
from fewbits._formats.layout import Layout

LAYOUT_SUFFIX = f"{STATE}fewbits__layout"
# Of every key that a weight may have beside its codes.
SUFFIXES = (
    *(".scales", ".table", ".nested_scales", ".nested_table", ".nested_offset", ".zero_points"),
    *(".mins", ".nested_mins", ".positions", ".input_scales", ".high_codes", ".top_codes"),
    LAYOUT_SUFFIX,
)


def _key(name: str, part: str) -> str:
    return name if part == "codes" else f"{name}.{part}"


def keys_of(name: str, layout: Layout) -> list[str]:
    return [*(_key(name, part) for part in layout.parts()), name + LAYOUT_SUFFIX]


def encode(name: str, layout: Layout, parts: Parts) -> dict[str, Array]:
    tensors = {_key(name, part): parts[part] for part in layout.parts()}
    return tensors | {name + LAYOUT_SUFFIX: text_array(layout.to_text(), like=parts["codes"])}


def decode(tensors: Mapping[str, Array], name: str) -> tuple[Layout, Parts]:
    reader, key = PartReader(tensors, name), name + LAYOUT_SUFFIX
    text = reader.text(key)
    try:
        layout = Layout.from_text(text.decode(errors="replace"))
    except FormatError as error:
        raise FormatError(f"{key!r}: {error}") from None
    specs = layout.parts()
    reader.drop_guard(specs["codes"][0])
    parts = {part: reader.part(_key(name, part), *spec) for part, spec in specs.items()}
    if "positions" in parts:
        reader.require_permutations(_key(name, "positions"))
    return layout, parts
