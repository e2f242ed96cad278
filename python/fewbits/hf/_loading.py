"""Loading a model through fewbits, whoever quantized it."""

from __future__ import annotations

import copy
import os
from typing import Any

import transformers

from fewbits.hf import _quantizer  # noqa: F401 (registers the quantizer)
from fewbits.hf._config import METHOD

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code"),
)
_NOT_OVERRIDES = ("quantization_config", "dtype", "torch_dtype")


def from_pretrained(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """`model_class.from_pretrained`, except that fewbits serves a checkpoint of bitsandbytes'.

    `model_class` defaults to the class that the checkpoint was saved from.
    """
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = copy.deepcopy(options.pop("config", None))
    if not isinstance(config, transformers.PreTrainedConfig):
        # As in from_pretrained, options that the config knows override it.
        own = {key: value for key, value in options.items() if key not in (*hub, *_NOT_OVERRIDES)}
        config, unused = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **own
        )
        options = {key: value for key, value in options.items() if key in unused or key not in own}
    saved = getattr(config, "quantization_config", None)
    if isinstance(saved, dict) and (saved.get("load_in_4bit") or saved.get("load_in_8bit")):
        config.quantization_config = _translated(saved)
    if model_class is None:
        named = (getattr(transformers, kind, None) for kind in config.architectures or ())
        model_class = next(named, None)
    if model_class is None:
        raise ValueError(
            f"from_pretrained: {name} names no class of transformers: pass model_class, such as "
            "AutoModelForCausalLM"
        )
    return model_class.from_pretrained(name, config=config, **options)


def _translated(saved: dict[str, Any]) -> dict[str, Any]:
    common = {"quant_method": METHOD, "exemptions": saved.get("llm_int8_skip_modules")}
    if saved.get("load_in_4bit"):
        return common | {
            "format": saved.get("bnb_4bit_quant_type", "fp4"),
            "storage": saved.get("bnb_4bit_quant_storage", "uint8"),
            "nested": saved.get("bnb_4bit_use_double_quant", False),
        }
    return common | {"format": "int8", "threshold": saved.get("llm_int8_threshold", 6.0)}
