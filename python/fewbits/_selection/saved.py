"""The quantization_config that is saved with a model: fewbits' own, or bitsandbytes'."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fewbits._formats.layout import FOUR_BIT
from fewbits._selection.names import HEADS
from fewbits._selection.recipe import Recipe

METHOD = "fewbits"
# Its `version` tells three kinds apart: one format throughout, weights that came in a published
# format, and any matrices, each in its own format.
VERSION, PACKED_VERSION, MIXED_VERSION = 1, 2, 3
# Each is saved only if it differs from this, as the oldest stored configs lack it.
LATER = {"symmetric": True, "embeddings": False, "experts": True, "layers": {}}
LATER |= {"activations": None, "bits": None}


def of_fewbits(
    recipe: Recipe,
    weights: Iterable[str] | None,
    is_mixed: bool = False,
    skip: Iterable[str] = (),
    **later: Any,
) -> dict[str, Any]:
    """`weights` are those that are quantized, if that is known yet. `later` has keys of LATER."""
    saved = {"quant_method": METHOD, "version": MIXED_VERSION if is_mixed else VERSION}
    saved |= recipe.to_choices() | {"method": recipe.method, "threshold": recipe.threshold}
    saved |= {"skip": list(skip)} | copy.deepcopy(later)
    saved = {key: value for key, value in saved.items() if (key, value) not in LATER.items()}
    return saved if weights is None else saved | {"weights": list(weights)}


def of_packed(source: str, bits: float, **lists: Iterable[str] | None) -> dict[str, Any]:
    """For weights that FewbitsConfig cannot make: another tool's, or in GGUF's types."""
    found = {"quant_method": METHOD, "version": PACKED_VERSION, "source": source, "bits": bits}
    return found | {key: list(names) for key, names in lists.items() if names}


def of_bitsandbytes(recipe: Recipe, dtype: str, floats: Iterable[str]) -> dict[str, Any]:
    """What transformers' BitsAndBytesConfig saves, for a model whose floats have `dtype`."""
    four_bit = recipe.format in FOUR_BIT
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": four_bit,
        "load_in_8bit": not four_bit,
        "bnb_4bit_quant_type": recipe.format if four_bit else "fp4",
        "bnb_4bit_use_double_quant": recipe.nested,
        "bnb_4bit_compute_dtype": recipe.compute_dtype or dtype,
        "bnb_4bit_quant_storage": recipe.storage,
        "llm_int8_threshold": recipe.threshold,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_enable_fp32_cpu_offload": False,
        "llm_int8_skip_modules": list(floats),
    }


def recipe_of_bitsandbytes(settings: object) -> Recipe | None:
    """The inverse, unchecked. None unless they are bitsandbytes'."""
    if not isinstance(settings, Mapping):
        return None
    if settings.get("load_in_4bit"):
        return Recipe(
            settings.get("bnb_4bit_quant_type", "fp4"),
            settings.get("bnb_4bit_use_double_quant", False),
            compute_dtype=settings.get("bnb_4bit_compute_dtype"),
            storage=settings.get("bnb_4bit_quant_storage", "uint8"),
        )
    if settings.get("load_in_8bit"):
        return Recipe("int8", threshold=settings.get("llm_int8_threshold", Recipe.threshold))
    return None


def exemptions(kept: Iterable[str], quantized: Collection[str]) -> list[str]:
    """`llm_int8_skip_modules` for these layers.

    transformers may add, drop or rename the start of a name, and compares both ends of it with
    each entry. So an entry is the shortest ending that no quantized layer's name contains. Heads
    are listed even if absent, since they may be tied, or be added for another task.
    """
    taken = "\n".join(quantized)
    entries = [head for head in HEADS if head not in taken]
    for layer in kept:
        entries.append(_ending(layer, taken) or rf"(\w+\.)?{re.escape(layer)}$")
    return sorted(set(entries))


def _ending(layer: str, taken: str) -> str | None:
    steps = layer.split(".")
    endings = (".".join(steps[i:]) for i in reversed(range(len(steps))))
    usable = (e for e in endings if re.fullmatch(r"[\w.]*[a-zA-Z][\w.]*", e) and e not in taken)
    return next(usable, None)
