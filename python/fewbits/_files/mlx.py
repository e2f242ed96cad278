"""Undoes what mlx-lm and mlx-vlm do to a model's names, axes and norms as they convert it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import unserved
from fewbits._dtypes import FLOAT32, Shape

# Their converters fold constants or gates into the weights.
_REFUSED = ("falcon_h1", "muse_spark", "step3p7", "minicpmv4_6")
# Their norms multiply by 1 + weight, and MLX stores the sum.
_SHIFTED_MODELS = ("qwen3_next", "qwen3_5")
_SHIFTED = re.compile(
    r"model\.(language_model\.)?"
    r"(norm|layers\.\d+\.(input_layernorm|post_attention_layernorm|self_attn\.[qk]_norm))\.weight"
)
_RENAMINGS = {
    r"\.(switch_mlp|experts\.switch_glu)\.": ".experts.",
    r"\.experts\.fc1\.": ".experts.up_proj.",
    r"\.experts\.fc2\.": ".experts.down_proj.",
    r"\.self_attn\.(embed_q|unembed_out)\.": ".self_attn.kv_b_proj.",
}
_BY_MODEL = {
    "lfm2_moe": {
        rf"\.feed_forward\.{theirs}_proj\.": f".feed_forward.{ours}."
        for theirs, ours in (("gate", "w1"), ("down", "w2"), ("up", "w3"))
    },
    "granitemoehybrid": {
        r"\.mlp\.(gate|up)_proj\.": ".shared_mlp.input_linear.",
        r"\.mlp\.down_proj\.": ".shared_mlp.output_linear.",
    },
    "gptj": {r"^model\.": "transformer."},
    "laguna": {r"\.mlp\.gate\.proj\.": ".mlp.gate."},
    "qwen": {r"^vision_tower\.": "model.visual."},
}
_LANGUAGE_MODEL = re.compile(r"language_model\.model\.|model\.language_model\.")
_HEAD = re.compile(r"(language_model\.)?lm_head\.")
# On text alone their three position ids are equal, which is the plain model's RoPE.
_ON_TEXT = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}
_ON_TEXT |= {"qwen3_vl_moe": "qwen3_moe"}
_CARRIED_OVER = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


class Undoing:
    """`config` is the language model's if the towers were left out, and else the one given."""

    def __init__(self, config: Mapping[str, Any], stored: Collection[str]) -> None:
        kind = self._kind = str(config.get("model_type"))
        if kind.startswith(_REFUSED):
            raise unserved(f"MLX's {kind}, whose converter changes the values of its weights")
        self.config, self._renamings = config, dict(_RENAMINGS)
        for start, renamings in _BY_MODEL.items():
            self._renamings |= renamings if kind.startswith(start) else {}
        inner = [name for name in stored if not _HEAD.match(name)]
        if inner and all(map(_LANGUAGE_MODEL.match, inner)):
            self.config = _text_config(config, is_tied=len(inner) == len(stored))
            self._renamings |= {f"^({_LANGUAGE_MODEL.pattern})": "model."}
        elif kind != "llama4":  # which has MLX's names
            self._renamings |= {r"^language_model\.model\.": "model.language_model."}
        if kind != "llama4" or self.config is not config:
            self._renamings |= {f"^{_HEAD.pattern}": "lm_head."}

    def name(self, stored: str) -> str:
        """transformers' name. Weights that MLX splits in two share theirs."""
        for pattern, replacement in self._renamings.items():
            stored = re.sub(pattern, replacement, stored)
        return stored

    def is_shifted(self, name: str) -> bool:
        return self._kind.startswith(_SHIFTED_MODELS) and bool(_SHIFTED.fullmatch(name))

    def shape(self, name: str, stored: Shape) -> Shape:
        """Of floats. A convolution has its input channels last."""
        if len(stored) > 2 and name.endswith(".weight") and ".experts." not in name:
            return stored[0], stored[-1], *stored[1:-1]
        return (1,) if name.endswith((".alpha_p", ".alpha_n")) and not stored else stored

    def floats(self, name: str, values: HostArray) -> HostArray:
        if self.is_shifted(name):
            values = values.astype(FLOAT32) - np.float32(1)
        if values.ndim > 2 and name.endswith(".weight") and ".experts." not in name:
            return np.ascontiguousarray(np.moveaxis(values, -1, 1))
        return values.reshape(self.shape(name, values.shape))


def is_by_head(members: Collection[str]) -> bool:
    """Whether they are the two stacks, with a matrix for each head, of MLA's kv_b_proj."""
    return any(name.endswith((".embed_q.weight", ".unembed_out.weight")) for name in members)


def by_head_shape(name: str, shapes: list[Shape]) -> Shape:
    match shapes:
        case [(heads, rank, keys), (same_heads, values, same_rank)]:
            if (heads, rank) == (same_heads, same_rank):
                return heads * (keys + values), rank
    raise unserved(f"{name!r} from stacks of the shapes {shapes}")


def joined_by_head(for_keys: HostArray, for_values: HostArray) -> HostArray:
    """Floats, as the first has its blocks across what are the weight's rows."""
    whole = np.concatenate([for_keys.swapaxes(1, 2), for_values], 1)
    return whole.reshape(-1, whole.shape[-1])


def _text_config(config: Mapping[str, Any], is_tied: bool) -> Mapping[str, Any]:
    kind, inner = str(config.get("model_type")).removesuffix("_text"), config.get("text_config")
    if not isinstance(inner, Mapping) and kind not in _ON_TEXT:
        return config
    text = dict(inner if isinstance(inner, Mapping) else config)
    text |= {key: config[key] for key in _CARRIED_OVER if text.get(key) is None and key in config}
    text["model_type"] = _ON_TEXT.get(kind) or text.get("model_type") or f"{kind}_text"
    for key in ("rope_parameters", "rope_scaling") if kind in _ON_TEXT else ():
        if isinstance(rope := text.get(key), Mapping):
            kept = {name: value for name, value in rope.items() if not name.startswith("mrope")}
            text[key] = {name: "default" if v == "mrope" else v for name, v in kept.items()}
    text |= {"norm_topk_prob": True} if kind == "qwen3_vl_moe" else {}
    for key in ("architectures", "vision_config"):
        text.pop(key, None)
    return text | {"tie_word_embeddings": is_tied}
