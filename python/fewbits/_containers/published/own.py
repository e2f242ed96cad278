"""bitsandbytes' keys and fewbits' own, which describe themselves and need no repacking."""

from __future__ import annotations

import collections
from collections.abc import Collection
from typing import Any

import numpy as np

from fewbits._containers import keys
from fewbits._containers.published.recipe import Layer, Recipe, Settings
from fewbits._containers.published.settings import require_known

_OF_BITSANDBYTES = """
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit llm_int8_threshold llm_int8_skip_modules
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight bnb_4bit_compute_dtype
    bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage
"""
_OF_FEWBITS = """
    version format blocksize nested symmetric threshold skip embeddings experts layers weights
    source bits scaled transposed exemptions storage activations input_scales
"""

# 4-bit codes may pose as any of these.
_DTYPES = {"U8": "u1", "I8": "i1", "I32": "i4", "F16": "f2", "BF16": "f2", "F32": "f4", "F64": "f8"}


def check(settings: Settings) -> None:
    method = settings["quant_method"]
    known = _OF_BITSANDBYTES if method == "bitsandbytes" else _OF_FEWBITS
    require_known(f"checkpoints of {method}", settings, known.split())


def weights(stored: Collection[str]) -> dict[str, str]:
    return {name: name for name in keys.quantized_names(stored)}


def recipe(layer: Layer, settings: Settings) -> Recipe:
    name, entries = layer.key(""), layer.tensors.entries
    dtype = _DTYPES.get(layer.dtype(""), "u2")
    # Zeros stand in for the codes, which need not be read yet, and take no memory.
    blank = np.zeros(entries[name].shape, dtype)
    stored: Any = layer.tensors
    layout = keys.decode(collections.ChainMap({name: blank}, stored), name, layer.floats)[0]
    return Recipe(
        layout, {}, frozenset(key for key in keys.keys_of(name, layout) if key in entries)
    )
