"""The config.json that a GGUF file's metadata stands for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fewbits import _checks
from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import Tensors, unserved
from fewbits._errors import FormatError

ROPE_FACTORS = "rope_freqs.weight"
MAX_LAYERS = 2**12

# transformers' model type and class. Mixtral is stored as a llama with experts.
_MODELS = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM"),
}
_MIXTRAL = ("mixtral", "MixtralForCausalLM")


def architecture(metadata: Mapping[str, Any]) -> str:
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in _MODELS:
        advice = f"It reads {', '.join(_MODELS)}; for others use a safetensors checkpoint"
        raise unserved(f"GGUF files of the architecture {name!r}", advice)
    if metadata.get("general.type") == "adapter":
        raise unserved("adapters in GGUF files", "Use the adapter's PEFT folder")
    return name


class _Options:
    """The metadata of one architecture. Without a default, an option is required."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata, self.family = metadata, architecture(metadata)

    def get(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.family}.{name}", default)

    def size(self, name: str, default: int | None = None, most: int = 2**31) -> int:
        return _checks.integer(f"{self.family}.{name}", self.get(name, default), 1, most)

    def real(self, name: str, default: float | None = None) -> float:
        """As the decimal that was rounded to float32."""
        value = _checks.real(f"{self.family}.{name}", self.get(name, default), 1e-30, 1e30)
        return float(str(np.float32(value)))


def config_of(metadata: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    """`tensors` are under GGUF's names."""
    try:
        return _config(_Options(metadata), tensors)
    except (TypeError, ValueError) as error:
        raise FormatError(f"the metadata's {str(error)[:200]}") from None


def _config(options: _Options, tensors: Tensors) -> dict[str, Any]:
    entries, metadata = tensors.entries, options.metadata
    if "token_embd.weight" not in entries:
        raise FormatError("'token_embd.weight' is missing")
    has_experts = options.family in ("qwen3moe", "gpt-oss") or bool(options.get("expert_count"))
    kind, name = _MIXTRAL if options.family == "llama" and has_experts else _MODELS[options.family]
    width, heads = options.size("embedding_length"), options.size("attention.head_count")
    head_size = options.size("attention.key_length", width // heads, 2**16)
    config = {
        "model_type": kind,
        "architectures": [name],
        "dtype": "float32",
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": options.size("feed_forward_length"),
        "num_hidden_layers": options.size("block_count", most=min(MAX_LAYERS, len(entries))),
        "num_attention_heads": heads,
        "num_key_value_heads": options.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": options.size("context_length"),
        "rms_norm_eps": options.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(options, tensors, head_size),
        "tie_word_embeddings": "output.weight" not in entries,
    }
    if options.family != "qwen2" and kind != "mixtral":
        config["attention_bias"] = "blk.0.attn_q.bias" in entries
    if kind == "llama":
        config["mlp_bias"] = "blk.0.ffn_up.bias" in entries
    if has_experts:
        config["num_local_experts"] = options.size("expert_count", most=2**16)
        config["num_experts_per_tok"] = options.size("expert_used_count")
    if kind == "gpt_oss":
        config["sliding_window"] = options.size("attention.sliding_window")
        config["rope_parameters"]["truncate"] = False  # as its config.json has it
    if kind == "qwen3_moe":
        config["moe_intermediate_size"] = options.size("expert_feed_forward_length")
        config["norm_topk_prob"] = True  # GGUF does not say, and llama.cpp always does it
        layers = range(config["num_hidden_layers"])
        config["mlp_only_layers"] = [n for n in layers if f"blk.{n}.ffn_up.weight" in entries]

    def tokens(*roles: str) -> list[int]:
        found = (metadata.get(f"tokenizer.ggml.{role}_token_id") for role in roles)
        return sorted({n for n in found if type(n) is int and 0 <= n < config["vocab_size"]})

    ends = tokens("eos", "eot", "eom")
    return config | {
        "bos_token_id": next(iter(tokens("bos")), None),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": None,  # or its row of the embedding would never be trained
    }


def _rope(options: _Options, tensors: Tensors, head_size: int) -> dict[str, Any]:
    if (rotated := options.size("rope.dimension_count", head_size)) != head_size:
        raise unserved(f"GGUF models that rotate {rotated} of a head's {head_size} values")
    theta, kind = options.real("rope.freq_base", 10000), options.get("rope.scaling.type", "none")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if ROPE_FACTORS in tensors.entries:
        entry = tensors.entries[ROPE_FACTORS]
        if (entry.dtype, entry.shape) != ("F32", (head_size // 2,)):
            raise FormatError(f"{ROPE_FACTORS!r} must hold {head_size // 2} float32")
        with np.errstate(all="ignore"):
            return rope | _llama3(tensors[ROPE_FACTORS].astype(np.float64), theta)
    if _checks.choice("rope.scaling.type", kind, ("none", "linear", "yarn")) != "none":
        rope |= {"rope_type": kind, "factor": options.real("rope.scaling.factor", 1)}
    elif options.get("rope.scale_linear"):
        rope |= {"rope_type": "linear", "factor": options.real("rope.scale_linear")}
    if kind == "yarn":
        original = options.size("rope.scaling.original_context_length")
        rope["original_max_position_embeddings"] = original
        for name in ("beta_fast", "beta_slow"):
            if options.get(f"rope.scaling.yarn_{name}"):
                rope[name] = options.real(f"rope.scaling.yarn_{name}")
    return rope


def _llama3(divisors: HostArray, theta: float) -> dict[str, Any]:
    """Settings of Llama 3's scaling that divide each frequency by just what the file says.

    Its share of the undivided frequency is a ramp in turns per position, clipped to 0 and 1.
    """
    if (divisors == 1).all():
        return {}
    turns = theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    factor = float(divisors.max())
    shares = (1 / divisors - 1 / factor) / (1 - 1 / factor)
    ramps = [(8192, 1.0, 4.0)]  # of every Llama 3
    # With fewer than two points on the ramp, its neighbours at the ends serve as well.
    (inside,) = np.nonzero((shares > 0) & (shares < 1))
    first = int(np.sum(shares >= 1)) - (len(inside) < 2)
    last = int(inside[-1]) if len(inside) else first + 1
    for a, b in ((first, last), (last, last + 1)):
        if 0 <= a < b < len(turns):
            slope = (shares[a] - shares[b]) / (turns[a] - turns[b])
            low = turns[b] - shares[b] / slope
            if 2**-31 < low < 1:
                length = round(1 / low)
                ramps.append((length, float(low * length), float((low + 1 / slope) * length)))
    for length, low, high in ramps:
        ramp = np.clip((length * turns - low) / (high - low), 0, 1)
        if np.allclose(1 / (ramp + (1 - ramp) / factor), divisors, rtol=1e-4):
            bounds = {"low_freq_factor": low, "high_freq_factor": high}
            scaling = {"factor": factor, "original_max_position_embeddings": length}
            return {"rope_type": "llama3"} | scaling | bounds
    raise unserved(f"a {ROPE_FACTORS!r} other than Llama 3's")
