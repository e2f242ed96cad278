"""The architectures of GGUF files. Each is one entry here, which serves reading and writing.

metadata    a file's keys, and the kinds of setting that only rename one
settings    those that do more, as do `rope` and `deepseek`
tensors     where each tensor lies in transformers' model
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fewbits._files.gguf_models import deepseek, settings, tensors
from fewbits._files.gguf_models.metadata import (
    Config,
    Fixed,
    Has,
    Optional,
    Options,
    Real,
    Setting,
    Size,
)
from fewbits._files.gguf_models.rope import Rope
from fewbits._files.gguf_models.tensors import Places


class Architecture(NamedTuple):
    name: str  # GGUF's. Of the entries that share one, a file is the first whose `test` it passes
    model_type: str
    model_class: str
    settings: Sequence[Setting]  # read in order. In writing, a later one's key prevails
    layer: Places
    outer: Places = tensors.OUTER
    test: Callable[[Options], object] = lambda _: True
    also: Sequence[str] = ()  # model types that compute the same, and are written as this one
    ties: bool = True  # llama.cpp can take the embedding for the head
    buffers: Mapping[str, str] = {}  # keys that hold an array of int64 which the model needs

    def places_in(self, layer: int, config: Config) -> Places:
        """In a hybrid's attention layers, `attn_qkv` is q, k and v, and not the delta net's."""
        if "ssm_a" in self.layer and config["layer_types"][layer] != settings.LINEAR:
            return {name: p for name, p in self.layer.items() if "linear_attn" not in p.parameter}
        return self.layer

    def located(self, name: str, config: Config) -> str:
        """A file does not name the layer of the n-gram table along with it."""
        return name.format(ple=(config.get("ple_layer_ids") or [0])[0] - 1)


_EPSILON = "attention.layer_norm_rms_epsilon"
_NORM, _WIDTH = Real("rms_norm_eps", _EPSILON), Size("intermediate_size", "feed_forward_length")
_SILU = Fixed({"hidden_act": "silu"}, {"hidden_activation": "silu"})
_DENSE = (settings.Heads(), settings.NoWindow(), _NORM, _WIDTH, _SILU)
_BIAS = Has("attention_bias", "attn_*.bias")
_USED = Size("num_experts_per_tok", "expert_used_count")
_EXPERT_WIDTH = Size("moe_intermediate_size", "expert_feed_forward_length")
_LOCAL_EXPERTS = (Size("num_local_experts", "expert_count"), _USED)
_SOFTMAX = {"expert_weights_norm": True, "expert_gating_func": 1}
_NORMALISED = Fixed({"norm_topk_prob": True}, _SOFTMAX)
_NO_WINDOW = Fixed({"sliding_window": None})

_HYBRID = (settings.Heads(), _NORM, _SILU)
_QWEN35 = (*_HYBRID, Rope(partial=True, sections=True))
_QWEN_EXPERTS = (
    *(Size("num_experts", "expert_count"), _USED, _EXPERT_WIDTH, _NORMALISED),
    Size("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
)
_QWEN4 = (
    *(*_QWEN35, *_QWEN_EXPERTS, settings.DeltaNets("indexed_attention")),
    *(settings.Indexer(), settings.NGrams(), Fixed({"output_gate_type": "sigmoid"})),
    Size("hc_count", "hyper_connection.count", least=2),
    Size("hc_lowrank", "hyper_connection.low_rank"),
    Size("indexer_n_heads", "attention.indexer.head_count"),
    Size("indexer_head_dim", "attention.indexer.key_length"),
    Size("indexer_budget", "attention.indexer.top_k"),
)
_HASHES = {
    f"ple.{key}": f"model.layers.{{ple}}.ple.ple_embedding.{name}"
    for key, name in (
        ("layer_multipliers", "layer_multipliers"),
        ("head_offsets", "ngram_heads_offsets"),
        ("head_vocab_sizes", "ngram_heads_vocab_sizes"),
    )
}

_CAP = Optional(Real("final_logit_softcapping", "final_logit_softcapping"))
_GEMMA4 = (
    *(_NORM, _CAP, settings.Windows(6), settings.Gemma4()),
    Size("hidden_size_per_layer_input", "embedding_length_per_layer_input", 0, least=0),
)
_GEMMA4_EXPERTS = (
    *(Size("num_experts", "expert_count"), Size("top_k_experts", "expert_used_count")),
    *(_EXPERT_WIDTH, Fixed({"enable_moe_block": True})),
)

_ROUTED = (
    *(_NORM, _WIDTH, _SILU, Size("n_routed_experts", "expert_count"), _USED, _EXPERT_WIDTH),
    Size("n_shared_experts", "expert_shared_count"),
)
_LATENT = (
    *(*_ROUTED, deepseek.LatentAttention(), Rope(log_unit=0.1)),
    Optional(Size("q_lora_rank", "attention.q_lora_rank")),
)
_MISTRAL3 = (*_DENSE, _NO_WINDOW, Rope(factors=True, log_unit=1, temperature=True))


def _has_experts(options: Options) -> int:
    return options.size("expert_count", 0, 0)


def _is_glm(options: Options) -> bool:
    """It computes what DeepSeek-V3 does, so only its tokenizer tells."""
    is_its_own = str(options.metadata.get("tokenizer.ggml.pre")).startswith("glm")
    return is_its_own and deepseek.routes_by_sigmoid(options)


# fmt: off
ARCHITECTURES = (
    Architecture(
        "llama", "mixtral", "MixtralForCausalLM",
        (*_DENSE, *_LOCAL_EXPERTS, Fixed({}, _SOFTMAX), Rope(factors=True)), tensors.MIXTRAL,
        test=_has_experts,
    ),
    Architecture(
        "llama", "llama", "LlamaForCausalLM",
        (*_DENSE, _BIAS, Has("mlp_bias", "ffn_*.bias"), Rope(factors=True)), tensors.LLAMA,
        also=["mistral"],
    ),
    Architecture("qwen2", "qwen2", "Qwen2ForCausalLM", (*_DENSE, Rope()), tensors.QWEN2),
    Architecture("qwen3", "qwen3", "Qwen3ForCausalLM", (*_DENSE, _BIAS, Rope()), tensors.QWEN3),
    Architecture(
        "qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM",
        (
            *_HYBRID, settings.NoWindow(), _BIAS, *_LOCAL_EXPERTS, _EXPERT_WIDTH, _NORMALISED,
            settings.DenseLayers(), Rope(),
        ),
        tensors.QWEN3_MOE,
    ),
    Architecture(
        "qwen3next", "qwen3_next", "Qwen3NextForCausalLM",
        (
            *_HYBRID, *_QWEN_EXPERTS, settings.DeltaNets(), settings.DenseLayers(),
            Rope(partial=True),
        ),
        tensors.QWEN3_NEXT, tensors.shifted(tensors.OUTER),
    ),
    Architecture(
        "qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM",
        (*_QWEN35, _WIDTH, settings.DeltaNets()), tensors.QWEN35, tensors.shifted(tensors.OUTER),
    ),
    Architecture(
        "qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM",
        (*_QWEN35, *_QWEN_EXPERTS, settings.DeltaNets()),
        tensors.QWEN35_MOE, tensors.shifted(tensors.OUTER),
    ),
    Architecture(
        "qwen4exp", "qwen4_exp_text", "Qwen4ExpForCausalLM",
        _QWEN4, tensors.QWEN4, tensors.QWEN4_OUTER, also=["qwen4_moe_text"], buffers=_HASHES,
    ),
    Architecture(
        "gemma3", "gemma3_text", "Gemma3ForCausalLM",
        (settings.Heads(), _NORM, _WIDTH, _CAP, settings.Windows(6), settings.Gemma3()),
        tensors.GEMMA3, tensors.shifted(tensors.OUTER),
    ),
    Architecture(
        "gemma4", "gemma4_text", "Gemma4ForCausalLM",
        (*_GEMMA4, *_GEMMA4_EXPERTS), tensors.GEMMA4, tensors.GEMMA4_OUTER, test=_has_experts,
    ),
    Architecture(
        "gemma4", "gemma4_text", "Gemma4ForCausalLM",
        _GEMMA4, tensors.GEMMA4, tensors.GEMMA4_OUTER, also=["gemma4_unified_text"],
    ),
    Architecture(
        "gpt-oss", "gpt_oss", "GptOssForCausalLM",
        (
            settings.Heads(), _NORM, _WIDTH, _BIAS, *_LOCAL_EXPERTS, settings.Windows(2),
            settings.GptOss(), Rope(truncate=False),
        ),
        tensors.GPT_OSS, ties=False,
    ),
    Architecture(
        "deepseek2", "glm4_moe_lite", "Glm4MoeLiteForCausalLM",
        (*_LATENT, deepseek.Routing(True)), tensors.DEEPSEEK_V3, test=_is_glm,
    ),
    Architecture(
        "deepseek2", "deepseek_v3", "DeepseekV3ForCausalLM",
        (*_LATENT, deepseek.Routing(True)), tensors.DEEPSEEK_V3, test=deepseek.routes_by_sigmoid,
    ),
    Architecture(
        "deepseek2", "deepseek_v2", "DeepseekV2ForCausalLM",
        (*_LATENT, deepseek.Routing(False)), tensors.DEEPSEEK_V2,
    ),
    Architecture(
        "glm4moe", "glm4_moe", "Glm4MoeForCausalLM",
        (
            settings.Heads(), *_ROUTED, deepseek.Routing(True), _BIAS,
            Has("use_qk_norm", "attn_?_norm.weight"), Rope(partial=True),
        ),
        tensors.GLM4_MOE,
    ),
    Architecture(
        "mistral3", "ministral3", "Ministral3ForCausalLM", _MISTRAL3, tensors.MISTRAL,
        test=lambda options: options.real("attention.temperature_scale", 0, 0),
    ),
    Architecture("mistral3", "mistral", "MistralForCausalLM", _MISTRAL3, tensors.MISTRAL),
    Architecture(
        "phi3", "phi3", "Phi3ForCausalLM",
        (
            settings.Heads(), _NORM, _WIDTH, _SILU, settings.Phi3(),
            Optional(Size("sliding_window", "attention.sliding_window")), settings.IgnoredWindow(),
            Rope(partial=True, factors=True),
        ),
        tensors.PHI3,
    ),
    Architecture(
        "lfm2", "lfm2", "Lfm2ForCausalLM",
        (
            settings.Heads(by_layer=True), settings.Convolutions(), settings.NoWindow(),
            Real("norm_eps", _EPSILON), Size("conv_L_cache", "shortconv.l_cache"), Rope(),
        ),
        tensors.LFM2, tensors.LFM2_OUTER,
    ),
)
# fmt: on

NAMES = tuple(dict.fromkeys(each.name for each in ARCHITECTURES))
