"""The encoder's side of a decode step: a cache that does not grow, of any length, and its mask.

The attention kernel stores one position and then attends up to it. So each step gives it a position
that the cache already has, and cross-attention needs no kernel of its own.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import cache_utils

from fewbits._calls.layers import KV_CACHE_FIELDS
from fewbits._record.graph import Unsupported
from fewbits._record.past import CROSS, ENCODER_MASK, Entry
from fewbits._record.recorder import Recorder
from fewbits.hf._generation import kv_cache

_OUTPUTS = "encoder_outputs"
# For keys and values that were moved to a buffer with one more position: that buffer.
_longer: Any = WeakIdKeyDictionary()


def decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache


def hidden_states_name(model: Any) -> str:
    return "decoder_hidden_states" if model.config.is_encoder_decoder else "hidden_states"


class Renaming:
    """Between an encoder-decoder model's arguments, and the names that a decoder alone has."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        own = ["attention_mask", "position_ids", *["input_ids"] * ("decoder_input_ids" in given)]
        own *= bool(model.config.is_encoder_decoder)
        self._names = {f"decoder_{n}": n for n in own} | {n: f"encoder_{n}" for n in own}
        self.hidden = hidden_states_name(model)

    def for_decoder(self, given: dict[str, Any]) -> dict[str, Any]:
        return {self._names.get(name, name): value for name, value in given.items()}

    def for_model(self, given: dict[str, Any]) -> dict[str, Any]:
        names = {new: old for old, new in self._names.items()}
        return {names.get(name, name): value for name, value in given.items()}


class Cross:
    """That of one call, whose arguments have a decoder's names. It may have no layers."""

    def __init__(self, given: dict[str, Any], cache: Any, device: torch.device) -> None:
        self._layers: dict[int, Any] = {}
        self._device, self._outputs = device, given.get(_OUTPUTS) or ()
        self._mask: Tensor | None = None  # if any position is hidden
        self._given_mask: Tensor | None = None
        self.key: Any = None
        if decoder_cache(cache) is cache:
            return
        kv_cache.check(own := cache.cross_attention_cache)
        self._layers = kv_cache.kv_layers(own)
        shapes = {(len(x), x.shape[2]) for x in self._tensors()}
        if len(shapes) > 1 or not all(x.numel() and x.device == device for x in self._tensors()):
            raise Unsupported("its cross-attention's layers are empty, or differ in length")
        # An encoder that shortens its input may return the mask for what is left.
        masks = given.get(ENCODER_MASK), self._encoded().get("attention_mask")
        fits = [isinstance(each, Tensor) and each.shape in shapes for each in masks]
        mask = self._given_mask = masks[fits.index(True)] if any(fits) else None
        if mask is not None and not mask.all():
            self._mask = mask.to(device, torch.bool)
            if not self._mask.any(1).all():
                raise Unsupported("its attention_mask hides all of a sequence")
        self.key = (
            kv_cache.signature(own),
            *cache.is_updated.items(),
            *(length > 1 for _, length in shapes),  # an axis of one has any stride
            *((name, type(value)) for name, value in self._encoded().items()),
            *fits,
            self._mask is None,
        )

    def _tensors(self) -> list[Tensor]:
        return [x for layer in self._layers.values() for x in (layer.keys, layer.values)]

    def _encoded(self) -> dict[Any, Any]:
        outputs = self._outputs
        return dict(outputs if isinstance(outputs, dict) else enumerate(outputs))

    def passed_on(self, result: Any) -> dict[str, Any]:
        """For each field of a forward's result that is one of the encoder's outputs, which."""
        encoded = self._encoded().items()
        return {field: name for field in result for name, each in encoded if result[field] is each}

    def fields(self, passed_on: dict[str, Any]) -> dict[str, Any]:
        return {field: self._encoded()[name] for field, name in passed_on.items()}

    def buffers(self) -> dict[Hashable, Tensor]:
        """The inputs of a record: each layer's fb_kv_cache, and the position that it stores."""
        shape = len(self._layers), len(KV_CACHE_FIELDS)
        table = torch.zeros(shape, dtype=torch.int64, device=self._device)
        found: dict[Hashable, Tensor] = {CROSS: table}
        for (index, layer), row in zip(self._layers.items(), table, strict=True):
            found[CROSS, index] = row
            for name, x in (("keys", layer.keys), ("values", layer.values)):
                found[CROSS, index, name] = x.new_zeros(*x.shape[:2], 1, x.shape[3])
        return found

    def label(self, recorder: Recorder) -> None:
        """Before a step is recorded."""
        past, buffers = recorder.past, self.buffers()
        past.is_encoder_padded = self._mask is not None
        if self._given_mask is not None:
            past.hide(self._given_mask, ENCODER_MASK)
        for index, layer in self._layers.items():
            names = [(CROSS, index, name) for name in ("keys", "values")]
            for name in names:
                recorder.input(name, buffers[name])
            entry = Entry((CROSS, index), buffers[names[0]], buffers[names[1]], 0, is_cross=True)
            past.label_cache(layer.keys, layer.values, None, entry)

    def lend(self, buffers: dict[Hashable, Tensor]) -> list[Any]:
        """Fills a step's `buffers`. What it returns must live for as long as that step runs."""
        if not self._layers:
            return []
        mask, names = self._mask, [(i, name) for i in self._layers for name in ("keys", "values")]
        if mask is None or mask[:, -1].all():
            stored = [x.contiguous() for x in self._tensors()]
            repeated = [x[:, :, -1] for x in stored]
        else:  # the kernel never hides the last position, so one that is seen moves there
            stored = [_lengthened(self._layers[index], name) for index, name in names]
            rows, seen = torch.arange(len(mask), device=self._device), mask.byte().argmax(1)
            repeated = [x[rows, :, seen] for x in stored]
            mask = torch.cat([mask, mask[:, :1]], 1)
            mask[rows, seen] = False
        torch._foreach_copy_([buffers[(CROSS, *name)][:, :, 0] for name in names], repeated)
        length, mask = stored[0].shape[2], None if mask is None else mask.contiguous()
        rest = length, length - 1, 0 if mask is None else mask.data_ptr(), length
        pairs = zip(stored[::2], stored[1::2], strict=True)
        table = [(keys.data_ptr(), values.data_ptr(), *rest) for keys, values in pairs]
        buffers[CROSS].copy_(torch.tensor(table, device="cpu"))
        return [stored, mask]


def _lengthened(layer: Any, name: str) -> Tensor:
    stored = getattr(layer, name)
    if (longer := _longer.get(stored)) is None:
        longer = torch.nn.functional.pad(stored, (0, 0, 0, 1)).contiguous()
        if isinstance(layer, cache_utils.DynamicLayer):  # frees the original
            setattr(layer, name, longer[:, :, :-1])
            _longer[getattr(layer, name)] = longer
    return longer  # type: ignore[no-any-return]
