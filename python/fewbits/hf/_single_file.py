"""diffusers' `from_single_file`, for GGUF and FP8 files and for FewbitsConfig.

diffusers still finds the config, and renames and splits the tensors. It is given packed ones.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from diffusers.loaders import single_file_utils
from torch import Tensor

from fewbits import _arrays
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._devices import CPU
from fewbits._files.single import SCALES, SingleFile, denoiser_keys
from fewbits._tensor import QuantizedTensor, concatenate
from fewbits.hf import _takeover
from fewbits.hf._config import FewbitsConfig
from fewbits.hf._diffusers import Method
from fewbits.torch._subclass import QuantizedWeight

_SOURCE = "pretrained_model_link_or_path_or_dict"
_TESTED = re.compile(r"(Flux|Wan|QwenImage)Transformer[23]DModel")
_OF_THE_HUB = ("force_download", "cache_dir", "proxies", "local_files_only", "token", "revision")
_CUTS = (torch.chunk, torch.functional.split, Tensor.chunk, Tensor.split, Tensor.__getitem__)


class _Rows(QuantizedWeight):
    """Stays packed when it is cut or joined along its rows."""

    _whole: QuantizedTensor | None = None

    @classmethod
    def of(cls, q: QuantizedTensor) -> _Rows:
        weight = QuantizedWeight(q)
        parts = {name: getattr(weight, name) for name in weight._names}
        rows = cls._make(parts, weight._described(), weight.shape, weight.dtype)
        rows._whole = q
        return rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, *rest = args or [None]
        if func is torch.cat and [*rest, *(kwargs or {}).values()] in ([], [0]):
            wholes: list[Any] = [getattr(each, "_whole", None) for each in first]
            with contextlib.suppress(TypeError, ValueError):  # they are not all of one format
                return cls.of(concatenate(wholes))
        elif func in _CUTS and (q := getattr(first, "_whole", None)) is not None:
            numbers = torch.arange(len(q))[:, None].expand(q.shape)
            found = func(numbers, *rest, **(kwargs or {}))
            pieces = [found] if isinstance(found, Tensor) else found
            if all(p.shape[1:] == q.shape[1:] and p.stride() == (1, 0) and len(p) for p in pieces):
                cut = tuple(cls.of(q[int(p[0, 0]) : int(p[-1, 0]) + 1]) for p in pieces)
                return cut[0] if isinstance(found, Tensor) else cut
        return super().__torch_function__(func, types, args, kwargs)


def load(original: Callable[..., Any], cls: Any, *arguments: Any, **given: Any) -> Any:
    options = dict(given)
    source = arguments[0] if arguments else options.pop(_SOURCE, None)
    asked = options.pop("quantization_config", None)
    is_ours = isinstance(asked, FewbitsConfig)
    is_for_gguf = getattr(asked, "quant_method", None) == "gguf"
    is_named = _takeover.is_asked_for() and "Transformer" in cls.__name__
    is_served = is_named or (_takeover.is_active() and _TESTED.match(cls.__name__))
    packed = None
    if is_ours or (is_served and (asked is None or is_for_gguf)):
        packed = _read(source, options)
    if packed is None and not is_ours:
        return original(*arguments, **given)
    if packed is None:
        config = copy.copy(asked)
    elif is_ours and not asked._only_rounds:
        raise ValueError(
            f"from_single_file: {source} is already quantized, and would lose more if it were "
            "quantized again: leave quantization_config out, and call fewbits.hf.install() first"
        )
    else:
        source, config = packed
        config.activations = asked.activations if is_ours else None
        if is_for_gguf and not (options.get("dtype") or options.get("torch_dtype")):
            options["torch_dtype"] = asked.compute_dtype
    config.quant_method, config._is_single_file = Method.FEWBITS, True
    return original(source, quantization_config=config, **options)


def _read(source: Any, options: dict[str, Any]) -> tuple[dict[str, Tensor], FewbitsConfig] | None:
    """The tensors and their config. None for a file that diffusers needs no help with."""
    if not isinstance(source, (str, os.PathLike)):  # a state_dict, as a pipeline passes on
        names = denoiser_keys(source or ())
        if scales := [name for name in names if name.rpartition(".")[2] in SCALES]:
            raise ValueError(
                f"from_single_file: diffusers would ignore {scales[0]!r}. Give the file's path to "
                "the transformer's class, and that model to the pipeline as `transformer`"
            )
        return None
    path, tools = os.fspath(source), vars(single_file_utils)
    if not os.path.isfile(path):
        name, file = tools["_extract_repo_id_and_weights_name"](path)
        hub = {key: options[key] for key in _OF_THE_HUB if key in options}
        path = str(tools["_get_model_file"](name, weights_name=file, **hub))
    if not path.lower().endswith((".gguf", ".safetensors", ".sft")):
        return None
    with contextlib.closing(SingleFile(path)) as stored:
        if not stored.is_quantized:
            return None
        values = dict(stored.tensors())
    packed = [each for each in values.values() if isinstance(each, QuantizedTensor)]
    size = sum(q.shape[0] * q.shape[1] for q in packed)
    bits = round(8 * sum(q.nbytes for q in packed) / size, 3) if size else 16
    config = FewbitsConfig._of_published("gguf" if stored.is_gguf else "fp8", bits)
    return {name: _tensor(each) for name, each in values.items()}, config


def _tensor(value: Any) -> Tensor:
    if isinstance(value, QuantizedTensor):
        return _Rows.of(value)
    if value.dtype.name.startswith("float8"):  # which diffusers would leave uncast
        value = value.astype("bfloat16")
    tensor: Tensor = _arrays.move(value, CPU, ADAPTER)
    return tensor
