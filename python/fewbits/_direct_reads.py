"""The layers whose `weight` a model of transformers reads itself, instead of only calling them.

They stay floats. bitsandbytes may load the checkpoint, and would give that code packed bytes.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

# Patterns of layers' names, by model type.
_LISTED = {
    "wo": (
        *("t5", "mt5", "umt5", "longt5", "udop", "pop2piano", "switch_transformers"),
        *("pix2struct_text_model", "pix2struct_vision_model", "kosmos_2_5_vision_model"),
    ),
    "dt_proj": ("mamba", "falcon_mamba", "jamba"),
    "x_proj": ("mamba",),
    "out_proj": (
        *("mamba", "mamba2", "bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"),
    ),
    "attention": ("wavlm",),
    "tdnn": ("wav2vec2", "wav2vec2-bert", "wavlm", "data2vec-audio", "unispeech-sat"),
    "attention.output": ("rwkv",),
    "feed_forward.value": ("rwkv",),
    "in_proj": ("deberta",),
    "self_attention.query_key": ("reformer",),
    "self_attention.value": ("reformer",),
    "predictions": ("mobilebert",),
    "rel_pos*_bias": ("layoutlmv2", "layoutlmv3"),
    "bbox_attention": ("detr", "conditional_detr", "dab-detr"),
    "altup.*_coefs": ("gemma3n_text",),
    "router.classifier": ("longcat_flash",),
    "weights_proj": (
        *("axk2", "deepseek_v32", "dots3_note_text", "glm5_next_text", "glm_moe_dsa", "hy_v4"),
        *("hy_v4_vl_text", "mistral_large4_text"),
    ),
    "patch_embed*": ("dots3_note_vision_encoder", "muse_glimmer_vision", "muse_spark_vision"),
    "input_linear": ("granite_speech5_encoder",),
    "project_q": ("wav2vec2", "wav2vec2-conformer", "unispeech"),
    "text_projection": ("blip-2",),
    "vision_projection": ("blip-2",),
    "audio_*_proj": ("pocket_tts", "gradium_phonon_tts"),
    "quantizer_out_proj": ("liquid_codec_decoder",),
}
# Read only by mamba_ssm's fused kernels of training, and by DeBERTa's pretraining decoder.
_SELDOM_READ = ("x_proj", "out_proj", "in_proj")


def listed(model_types: Collection[str]) -> list[str]:
    """Patterns for a model whose config, with its parts, names these types."""
    return [pattern for pattern, kinds in _LISTED.items() if not set(kinds).isdisjoint(model_types)]


def patterns_in(model: Any) -> list[str]:
    """Patterns for an nn.Module."""
    configs = (vars(module).get("config") for module in model.modules())
    return listed({str(getattr(config, "model_type", "")) for config in configs})


def patterns_to_keep(model: Any, llm_int8: bool) -> list[str]:
    """Less the layers that usually run quantized, as stored state dicts have them.

    T5 casts its input to the dtype of `wo`, unless that is int8.
    """
    running = (*_SELDOM_READ, "wo") if llm_int8 else _SELDOM_READ
    return [pattern for pattern in patterns_in(model) if pattern not in running]
