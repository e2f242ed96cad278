"""The layers whose `weight` a model reads itself, instead of only calling them.

Such code would get packed bytes, or cast its inputs to their dtype, so these layers stay floats.
transformers' models are listed, since a checkpoint has no code to look at. Others are inspected.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Collection, Iterator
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
# Their classes are listed above, or know about quantized layers.
_LIBRARIES = ("torch.", "transformers.", "peft.", "fewbits.", "builtins.")
_HARMLESS = ("device", "is_cuda", "requires_grad")  # what a packed weight still tells truly
# Many models copy Llama's code, whose reads lie in branches that a quantized model never takes.
_GUARDS = {"pretraining_tp", "_pre_quantization_dtype", "slow_but_exact"}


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


def inspected(model: Any, trusted: tuple[str, ...] = _LIBRARIES) -> set[Any]:
    """The modules of an nn.Module whose weight is read by a `forward` of no trusted library."""
    kinds = set(map(type, model.modules()))
    found, read = set(), {kind: _read_by(kind, trusted) for kind in kinds}
    for parent in model.modules():
        if names := read[type(parent)]:
            for path, module in parent.named_modules():
                # A list of layers goes by its own name.
                last = next((step for step in reversed(path.split(".")) if not step.isdigit()), "")
                if last in names:
                    found.add(module)
            for getter in names & {"get_input_embeddings", "get_output_embeddings"}:
                found.add(getattr(parent, getter, lambda: None)())
    return found


def suspected(model: Any) -> set[Any]:
    """Also those that transformers' code may read, since the list has no embeddings or heads."""
    return inspected(model, tuple(name for name in _LIBRARIES if name != "transformers."))


def _read_by(kind: type, trusted: tuple[str, ...]) -> frozenset[str]:
    """The names that come just before `.weight`, in `forward` and in the methods that it uses."""
    names, waiting, seen = set(), ["forward"], set()
    while waiting:
        seen.add(method := waiting.pop())
        for code in _code_of(kind, method, trusted):
            loads = list(_attribute_loads(code))
            waiting += {name for name in loads if name and name not in seen}
            if not _GUARDS.isdisjoint(loads):
                continue
            for before, name, after in zip(loads, loads[1:], [*loads[2:], ""], strict=False):
                if name == "weight" and before and after not in _HARMLESS:
                    names.add(before)
    return frozenset(names)


def _code_of(kind: type, method: str, trusted: tuple[str, ...]) -> Iterator[types.CodeType]:
    """Of every base that defines it, with the functions and comprehensions inside."""
    for base in kind.__mro__:
        function = vars(base).get(method)
        function = getattr(function, "fget", function)
        if inspect.isfunction(function) and not f"{base.__module__}.".startswith(trusted):
            codes = [getattr(inspect.unwrap(function), "__code__", function.__code__)]
            for code in codes:
                codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
                yield code


def _attribute_loads(code: types.CodeType) -> Iterator[str]:
    """In order. "" stands for `self`, whose own weight is no layer's."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            yield instruction.argval
        elif instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")):
            loaded = instruction.argval
            if (loaded[-1] if isinstance(loaded, tuple) else loaded) == "self":
                yield ""
