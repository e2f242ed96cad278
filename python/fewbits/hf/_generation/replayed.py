"""The decode step of a family with no fused layers: its own forward, with our attention.

A graph of transformers' attention would hold one cache's addresses and length, and its sliding
layers count positions on the host. So the forward runs on a twin of the model, whose cache only
labels the new keys, and whose attention function is our kernel. Anything else that looks at the
past, or at a mask, finds nothing there and is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from fewbits.hf._generation.program import Program
from fewbits.hf._generation.step import Step
from fewbits.hf._generation.survey import has_dynamic_rope
from fewbits.hf._inspection import Unserved, twin_of

_IMPLEMENTATION = "fewbits_decode"


class ReplayedStep(Step):
    def __init__(
        self, model: Any, program: Program, batch: int, windows: Sequence[int], cache_name: str
    ) -> None:
        if not model._supports_attention_backend or getattr(model, "_is_stateful", False):
            raise Unserved("its attention cannot be exchanged")
        if any(map(has_dynamic_rope, model.modules())):
            raise Unserved("its rotary embedding changes with the length")
        super().__init__(program, batch, len(windows))
        configs: dict[int, Any] = {}
        twin, cache = twin_of(model, configs), _LabellingCache(self, model.config, windows)
        for config in configs.values():
            config._attn_implementation_internal = _IMPLEMENTATION
        inputs = {"input_ids": self.tokens, "position_ids": self.positions, cache_name: cache}

        def body() -> Tensor:
            cache.attended = 0
            logits: Tensor = twin(**inputs, use_cache=True, return_dict=True).logits
            if cache.attended != len(windows):
                raise Unserved("some of its layers do not attend through transformers' interface")
            return logits[:, -1]

        self.body = body


class _LabellingCache(transformers.DynamicCache):
    def __init__(self, step: Step, config: Any, windows: Sequence[int]) -> None:
        super().__init__(config=config)
        self.program, self.caches, self.length = step.program, step.caches, step.length
        self.tokens, self.shapes = step.tokens, step.cache_shapes
        self.windows, self.attended = windows, 0
        # SDPA has no soft cap, and some versions of transformers then go on without it.
        self.caps_scores = config._attn_implementation != "sdpa"

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        vars(key_states)["_fewbits_label"] = (self, layer_idx, id(value_states))
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length

    def get_mask_sizes(self, *_: Any, **__: Any) -> NoReturn:
        raise Unserved("it makes a mask of its own")

    def attend(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        program, (batch, heads, _, size), window = self.program, q.shape, self.windows[index]
        shape = (len(self.tokens), self.shapes[index][0], 1, self.shapes[index][1])
        if index != self.attended or not k.shape == v.shape == shape == (
            batch,
            shape[1],
            *q.shape[2:],
        ):
            raise Unserved("its keys and values do not have one shape, or its layers share them")
        if {q.dtype, k.dtype, v.dtype} != {program.dtype}:
            raise Unserved(f"its attention is not in {program.dtype}")
        if options.get("sliding_window") not in (None, window):
            raise Unserved("its attention and its cache disagree about the sliding window")
        self.attended += 1
        q, k, v, sinks = q.contiguous(), k.contiguous(), v.contiguous(), options.get("s_aux")
        sinks = None if sinks is None else sinks.float().reshape(heads).contiguous()
        out = q.new_empty(batch, 1, heads, size)
        program.attend(
            batch=batch,
            heads=heads,
            kv_heads=k.shape[1],
            head_size=size,
            window=window,
            scale=options.get("scaling") or size**-0.5,
            softcap=(self.caps_scores and options.get("softcap")) or 0,
            q=q,
            k=k,
            v=v,
            sinks=sinks,
            cache=self.caches[index],
            out=out,
        )
        try:
            program.run()
        finally:
            program.calls.clear()  # these addresses are PyTorch's, and serve only this once
        return out


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    cache, index, values = vars(k).pop("_fewbits_label", (None, 0, 0))
    if cache is None or values != id(v):
        raise Unserved("it changes its keys or values after the cache")
    tensors = {name for name, value in options.items() if torch.is_tensor(value)}
    if attention_mask is not None or options.get("dropout") or tensors - {"position_ids", "s_aux"}:
        raise Unserved("its attention takes a mask or a bias of its own")
    return cache.attend(index, q, k, v, options), None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
