"""AWQ's GEMM layout: a word holds one input's codes for eight outputs, the even ones first."""

from __future__ import annotations

from collections.abc import Collection

from fewbits._containers.published import gptq, integers
from fewbits._containers.published.recipe import (
    Field,
    Gather,
    Layer,
    Recipe,
    Settings,
    layers_with,
    stated,
    transposed,
    unserved,
)
from fewbits._containers.published.settings import word


def check(settings: Settings) -> None:
    for option in ("version", "format", "checkpoint_format"):
        if (version := word(settings.get(option) or "gemm")) != "gemm":
            raise unserved(f"AWQ's {option} {version!r}", "Use the model's 'gemm' checkpoint")
    if settings.get("backend") == "llm-awq":
        raise unserved("AWQ's backend 'llm-awq'", "Use the model's 'gemm' checkpoint")
    gptq.check_keys("AWQ", settings, "version", "zero_point")
    for bits in stated(settings, settings.get("dynamic"), *gptq.WIDTH):
        if bits != 4 and bits < 16:  # which means unquantized
            raise unserved(f"AWQ of {bits} bits, only of 4")


def weights(keys: Collection[str]) -> dict[str, str]:
    return layers_with(keys, "qweight", "qzeros")


def recipe(layer: Layer, settings: Settings) -> Recipe:
    cols, width = layer.shape("qweight", "I32", ranks=(2,))
    groups, rows = layer.shape("scales", ranks=(2,))
    if rows != 8 * width:
        raise layer.disagreement("qweight", f"{width} words for {rows} outputs", ["AWQ of 4 bits"])
    layer.require("qzeros", (groups, width), "I32")
    sizes = stated(settings, settings.get("dynamic"), *gptq.GROUP)
    blocksize = integers.group_size(layer, "scales", cols, groups, sizes)
    format = integers.signed(4, blocksize, layer.number("scales"))

    def by_output(count: int, bits: int, addend: int = 0) -> tuple[Gather, Gather]:
        """Moving whole words first touches an eighth as many cache lines."""
        nibbles = Field(4, (32 * count, 4, 16, 32))
        return transposed(count, width, 32), Gather((width, 4, 2, count), bits, (nibbles,), addend)

    scale_bits = 32 if format.scales == "float32" else 16
    parts = {
        "codes": layer.part("qweight", *by_output(cols, 4)),
        "scales": layer.part("scales", transposed(groups, rows, scale_bits)),
    }
    if not integers.all_equal(layer.read("qzeros"), 4, 8):
        parts["zero_points"] = layer.part("qzeros", *by_output(groups, 8, -8))
    return layer.recipe(format, (rows, cols), parts)
