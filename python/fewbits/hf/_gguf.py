"""What is particular to GGUF files in transformers' `from_pretrained` methods."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from fewbits._files import gguf_file
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.pinned import PinnedFile

_SPREAD = ("auto", "balanced", "balanced_low_0", "sequential")  # device maps that use any GPU


def tokenizer(path: str, **options: Any) -> Any:
    from fewbits.hf._gguf_tokenizer import tokenizer_of  # which loads several models' modules

    with contextlib.closing(PinnedFile(path)) as file:
        metadata = gguf_file.read_header(file, with_tensors=False)[1]
    return tokenizer_of(path, metadata, **options)


def add_defaults(file: GgufCheckpoint, config: Any, options: dict[str, Any]) -> None:
    """A file has no dtype to compute in, and may have settings for generation."""
    is_asked = (options.get("dtype") or options.get("torch_dtype") or "auto") != "auto"
    if not is_asked and config.dtype in (None, "float32", torch.float32):
        config.dtype = default_dtype(options.get("device_map"))
    if file.generation and not options.get("generation_config"):
        options["generation_config"] = transformers.GenerationConfig.from_model_config(config)
        options["generation_config"].update(**file.generation)


def default_dtype(device_map: Any) -> torch.dtype:
    """float32 on the CPU, and else bfloat16, or float16 if one of the GPUs is older than sm_80."""
    places = [*device_map.values()] if isinstance(device_map, Mapping) else [device_map]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = []
    for place in places:
        if place is None:
            devices.append(torch.get_default_device())
        elif place in _SPREAD or isinstance(place, int):
            numbers = range(torch.accelerator.device_count()) if place in _SPREAD else [place]
            devices += (torch.device(accelerator.type, n) for n in numbers if accelerator)
        elif place != "disk":
            devices.append(torch.device(place))
    if not (gpus := [device for device in devices if device.type in ("cuda", "xpu")]):
        return torch.float32
    is_old = (gpu.type == "cuda" and torch.cuda.get_device_capability(gpu) < (8, 0) for gpu in gpus)
    return torch.float16 if any(is_old) else torch.bfloat16
