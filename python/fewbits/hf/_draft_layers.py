"""The draft layers (MTP) of a model that fewbits loaded, for `generate(use_mtp=True)`.

transformers reads them from the checkpoint in each call, and takes whatever it finds for floats.
"""

from __future__ import annotations

import copy
import functools
import os
import weakref
from typing import Any

import torch
from transformers import core_model_loading, modeling_layers, modeling_utils
from transformers.utils.generic import ContextManagers

from fewbits import _patches
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._convert.decoded import as_floats
from fewbits._convert.source import Source
from fewbits._devices import CPU
from fewbits._errors import FormatError
from fewbits.hf import _hub
from fewbits.hf._published import Lazy
from fewbits.hf._quantizer import Quantizer

_kept: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


def _from_pretrained(own: Any, main_model: Any, device_map: Any = None, **options: Any) -> Any:
    if not isinstance(getattr(main_model, "hf_quantizer", None), Quantizer):
        return own(main_model, device_map, **options)
    place = device_map, main_model.dtype
    if main_model not in _kept or _kept[main_model][0] != place:
        _kept[main_model] = place, _load(main_model, device_map)
    layers = _kept[main_model][1]
    layers.tie_with_main_model(main_model)
    return layers


def _load(model: Any, device_map: Any) -> Any:
    """As floats."""
    kind: Any = modeling_layers.MtpModel
    with ContextManagers(kind.get_init_context(model.dtype, False, False, None)):
        layers = kind(model, model.config.get_text_config().num_mtp_layers)
    source = Source(os.path.dirname(_hub.weights(model.name_or_path, {}, None, None)))
    floats, wanted = (as_floats(source) or source).tensors, kind.get_mtp_weights_regex(model)

    def read(name: str) -> Any:
        return ADAPTER.from_numpy(floats[name], CPU)

    stored = {
        name: Lazy(functools.partial(read, name), entry.shape)
        for name, entry in floats.entries.items()
        if wanted.search(name)
    }
    # Loading dropped the conversions of what it quantized, and without any they are looked up.
    unconverted = copy.copy(model)
    unconverted._weight_conversions = None
    config = modeling_utils.LoadStateDictConfig(
        weight_mapping=layers.get_weight_conversions(unconverted),
        device_map=device_map,
        dtype=model.dtype,
    )
    with torch.inference_mode(False):  # as they outlive this call
        report, _ = core_model_loading.convert_and_load_state_dict_in_model(layers, stored, config)
    layers._adjust_missing_and_unexpected_keys(report)
    if faults := {*report.missing_keys, *(name for name, *_ in report.mismatched_keys)}:
        raise FormatError(
            f"use_mtp: {model.name_or_path} lacks the weights of its draft layers, such as "
            f"{min(faults)!r}. `save_pretrained` drops them, and `fewbits quantize` keeps them"
        )
    return layers


_patches.wrap(modeling_layers.MtpModel, "from_pretrained", _from_pretrained)
