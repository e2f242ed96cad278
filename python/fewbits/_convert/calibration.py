"""Runs a transformers model on sample text, to learn what its linear layers' inputs are like."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewbits import _arrays, _devices, _tensor
from fewbits._arrays import Array
from fewbits._convert import gptq
from fewbits._errors import FewbitsError
from fewbits._tensor import QuantizedTensor

WINDOW = 512  # tokens
MAX_WINDOWS = 32
MIN_TOKENS = 32

# One run measures as many layers as fit in this much memory, or in half the model's if more.
_MOMENT_BYTES = 2**30


def windows(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Token ids, spread evenly over the texts if there are too many."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or WINDOW
    length = min(WINDOW, tokenizer.model_max_length, longest if longest > 0 else WINDOW)
    found = tokenizer(
        list(texts), max_length=length, truncation=True, return_overflowing_tokens=True
    )["input_ids"]
    found = [ids for ids in found if ids]
    count = min(len(found), MAX_WINDOWS * WINDOW * len(found) // max(sum(map(len, found)), 1))
    picked = [found[i * len(found) // count] for i in range(count)]
    tokens = sum(map(len, picked))
    if tokens < MIN_TOKENS:
        raise ValueError(
            f"the calibration text has {tokens} tokens but needs {MIN_TOKENS}; thousands are best"
        )
    return picked


@torch.no_grad()
def observe(
    model: Any, samples: Sequence[Sequence[int]], hooks: Mapping[nn.Module, Callable[..., None]]
) -> None:
    """Runs the model, showing each hook the arguments of its module."""
    handles = [
        module.register_forward_pre_hook(
            lambda module, given, named: hooks[module](*given, *named.values()), with_kwargs=True
        )
        for module in hooks
    ]
    try:
        for sample in samples:
            inputs = {"input_ids": torch.tensor([sample], device=model.device)}
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = inputs["input_ids"].roll(1, 1)
            model.base_model(**inputs)
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise FewbitsError(
            f"calibration could not run {type(model).__name__} on text: {error}"
        ) from error
    finally:
        for handle in handles:
            handle.remove()


class Calibrator:
    """Quantizes the weights of `layers`, which are best asked for in their order."""

    def __init__(
        self, model: Any, samples: Sequence[Sequence[int]], layers: Mapping[str, nn.Module]
    ) -> None:
        self._model, self._samples, self._waiting = model, samples, dict(layers)
        self._sums: dict[str, Tensor] = {}
        self._tokens: collections.Counter[str] = collections.Counter()

    @torch.no_grad()
    def quantize(
        self, name: str, values: Array, format: str, **options: Any
    ) -> QuantizedTensor | None:
        """None for a weight (N, K) that the text never reached."""
        while name in self._waiting:
            self._measure_more()
        sums = self._sums.pop(name, None)
        if sums is None or len(sums) != values.shape[1]:
            return None
        if not sums.isfinite().all():
            raise FewbitsError(f"during calibration, the inputs of {name!r} were not finite")
        holder, adapter = _arrays.accept(name, values)[0], _arrays.accept(name, sums)[0]
        here = _arrays.move(values, adapter.device(sums), adapter)
        tokens = self._tokens[name]
        q = gptq.quantize(here, sums.div_(tokens), tokens, format, **options)
        return _tensor.moved(q, holder.device(values), holder)

    def _measure_more(self) -> None:
        room = max(_MOMENT_BYTES, self._model.get_memory_footprint() // 2)
        hooks: dict[nn.Module, Callable[..., None]] = {}
        while self._waiting and room > 0:
            name = next(iter(self._waiting))
            layer: Any = self._waiting.pop(name)
            hooks[layer] = functools.partial(self._add, name)
            room -= 4 * getattr(layer, "in_features", len(layer.weight)) ** 2
        observe(self._model, self._samples, hooks)

    def _add(self, name: str, x: Tensor, *_: object) -> None:
        x = x.reshape(-1, x.shape[-1]).float()
        if len(x):
            if name not in self._sums:
                self._sums[name] = x.new_zeros(x.shape[1], x.shape[1])
            self._sums[name].addmm_(x.t(), x)
            self._tokens[name] += len(x)


def for_checkpoint(
    folder: Path, config: Mapping[str, Any], text: str, names: Iterable[str], device: str
) -> Calibrator:
    device = _devices.resolve("--device", device)
    if device != _devices.CPU and not torch.cuda.is_available():
        raise ValueError(f"--device is {device}, but this PyTorch can use no GPU")
    library: Any = transformers
    named = (getattr(library, str(name), None) for name in config.get("architectures") or ())
    kind = next(named, None) or library.AutoModel
    dtype = torch.float32 if device == _devices.CPU else "auto"
    try:
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = kind.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        ).to(device.replace("rocm", "cuda"))
    except Exception as error:  # of many kinds, depending on which file is at fault
        raise FewbitsError(f"--calibrate: transformers cannot load {folder}: {error}") from error
    return Calibrator(model, windows(model, tokenizer, [text]), _layers_of(model, names))


def _layers_of(model: nn.Module, names: Iterable[str]) -> dict[str, nn.Module]:
    """transformers may change how a name starts, so each goes by its longest unique ending."""
    by_ending = collections.defaultdict(list)
    for path, module in model.named_modules():
        if isinstance(getattr(module, "weight", None), Tensor):
            for ending in _endings(path):
                by_ending[ending].append(module)
    layers = {}
    for name in names:
        endings = _endings(name.removesuffix(".weight"))
        found = next((by_ending[ending] for ending in endings if ending in by_ending), [])
        if len(found) == 1:
            layers[name] = found[0]
    claims = collections.Counter(layers.values())
    return {name: layer for name, layer in layers.items() if claims[layer] == 1}


def _endings(path: str) -> list[str]:
    steps = path.split(".")
    return [".".join(steps[i:]) for i in range(len(steps))]
