"""GPTQ: the words down a column of `qweight` are a stream of one output's codes."""

from __future__ import annotations

from collections.abc import Collection

from fewbits._containers.published import integers
from fewbits._containers.published.recipe import (
    Field,
    Gather,
    Layer,
    Part,
    Recipe,
    Settings,
    layers_with,
    stated,
    transposed,
    unserved,
)
from fewbits._containers.published.settings import overrides_in, require_known, word

_BITS = (2, 3, 4, 8)
WIDTH, GROUP = ("bits", "w_bit", "wbits"), ("group_size", "q_group_size", "groupsize")
_OF_A_LAYER = (*WIDTH, *GROUP, "sym", "desc_act")
_OF_THE_MODEL: tuple[str, ...] = (
    "checkpoint_format",
    "format",
    "is_marlin_format",
    "pack_dtype",
    "dynamic",
)
# AutoRound leaves these in a plain export, where the keys above say the same.
_OF_THE_MODEL += ("packing_format", "extra_config")


def _version(settings: Settings) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return word(settings.get("checkpoint_format") or settings.get("format") or "gptq")


def check_keys(tool: str, settings: Settings, *more: str) -> None:
    """Of GPTQ or AWQ, which GPTQModel and transformers describe alike."""
    require_known(tool, settings, (*_OF_A_LAYER, *_OF_THE_MODEL, *more))
    for group in (
        *overrides_in(settings.get("dynamic")),
        *overrides_in(settings.get("extra_config")),
    ):
        require_known(tool, group, _OF_A_LAYER)
    if word(settings.get("pack_dtype") or "int32") != "int32":
        raise unserved(f"{tool} with the pack_dtype {settings['pack_dtype']!r}, only with int32")


def check(settings: Settings) -> None:
    if _version(settings) not in ("gptq", "gptq_v2"):
        advice = "Use the model's plain GPTQ checkpoint ('gptq' or 'gptq_v2')"
        raise unserved(f"GPTQ's checkpoint_format {_version(settings)!r}", advice)
    check_keys("GPTQ", settings)
    for bits in stated(settings, settings.get("dynamic"), *WIDTH):
        if bits not in _BITS and bits < 16:  # which means unquantized
            raise unserved(f"GPTQ of {bits} bits, only of 2, 3, 4 and 8")


def weights(keys: Collection[str]) -> dict[str, str]:
    return layers_with(keys, "qweight", "qzeros")


def recipe(layer: Layer, settings: Settings) -> Recipe:
    height, rows = layer.shape("qweight", "I32", ranks=(2,))
    groups, width = layer.shape("qzeros", "I32", ranks=(2,))
    layer.require("scales", (groups, rows))
    overrides = settings.get("dynamic")
    widths = stated(settings, overrides, *WIDTH)
    bits = next((b for b in widths if b in _BITS and integers.words(rows, b) == width), 0)
    if not bits or 32 * height % bits:
        found = f"{32 * width / rows:g} bits for each output"
        raise layer.disagreement("qzeros", found, (f"{b} bits" for b in widths))
    cols = 32 * height // bits
    sizes = stated({"group_size": -1, **settings}, overrides, *GROUP)
    blocksize = integers.group_size(layer, "scales", cols, groups, sizes)
    format = integers.signed(bits, blocksize, layer.number("scales"))
    if (
        settings.get("desc_act")
        and not settings.get("static_groups")
        and not overrides
        and blocksize
    ):
        layer.require("g_idx", (cols,))  # without it the groups are unknown

    order, parts = integers.act_order(layer, "g_idx", cols, blocksize)
    stream = layer.part("qweight", transposed(height, rows, 32))
    parts |= integers.unpacked(stream, (rows, cols), bits, format, order)
    scale_bits = 32 if format.scales == "float32" else 16
    parts["scales"] = layer.part("scales", transposed(groups, rows, scale_bits))
    is_v1 = _version(settings) == "gptq"
    # `sym` means the middle, even in a file that stores it as the other version does.
    lessened = (0, 1) if settings.get("sym") is True else (is_v1,)
    zeros = layer.read("qzeros")
    if not any(integers.all_equal(zeros, bits, 2 ** (bits - 1) - less) for less in lessened):
        parts["zero_points"] = _zero_points(layer, (groups, rows), bits, is_v1)
    return layer.recipe(format, (rows, cols), parts)


def _zero_points(layer: Layer, shape: tuple[int, int], bits: int, is_v1: bool) -> Part:
    """Version 1 stores each less one: field by field at 3 bits, else word by word, borrowing."""
    groups, rows = shape
    width = integers.words(rows, bits)
    field, steps = Field(bits, (bits, 32 * width)), []
    if is_v1 and bits == 3:  # at the top of a byte, the sum wraps round
        steps = [Gather(shape, 8, (Field(3, (32 * width, 3), shift=5),), 1 << 5)]
        field = Field(3, (8, 8 * rows), start=5)
    elif is_v1:
        ones = (2**32 - 1) // (2**bits - 1)
        steps = [Gather((groups * width,), 32, (Field(32, (32,)),), ones)]
    return layer.part("qzeros", *steps, Gather((rows, groups), 8, (field,), -(2 ** (bits - 1))))
