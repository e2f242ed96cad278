"""Where each of a GGUF file's tensors lies in transformers' model.

A layer's tensors are named without `blk.N.` here, and its parameters without `model.layers.N.`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fewbits._arrays import HostArray
from fewbits._dtypes import Shape
from fewbits._files.gguf_models.metadata import Config
from fewbits._files.gguf_models.settings import gemma3_scalar


class Run(NamedTuple):
    """Indices as a strided view has them. They can be counted before any memory is taken."""

    start: int
    shape: Shape
    strides: Shape


# From a layer's config and the length of the parameter's axis: its indices, in the file's order.
Order = Callable[[Config, int], Sequence[Run]]


def count(runs: Sequence[Run]) -> int:
    return sum(math.prod(run.shape) for run in runs)


def indices(runs: Sequence[Run]) -> HostArray:
    views = (run.start + np.tensordot(run.strides, np.indices(run.shape), 1) for run in runs)
    return np.concatenate([view.reshape(-1) for view in views])


class Values(NamedTuple):
    """A change of a small tensor's floats."""

    to_file: Callable[[HostArray, Config], HostArray]
    to_model: Callable[[HostArray], HostArray]


class Place(NamedTuple):
    """Several tensors may make one parameter, each giving some of its rows."""

    parameter: str
    rows: Order | None = None
    cols: Order | None = None
    values: Values | None = None
    unit_axis: int | None = None  # which the parameter has, and the tensor may lack
    is_stack: bool = False  # its rows are its second axis
    is_flipped: bool = False  # as floats, the stack has its inputs first
    by_head: str = ""  # latent attention's: a matrix for each head, as "rows" or as "columns"
    is_float: bool = False  # llama.cpp needs it in float32, or it is too sensitive to round
    is_written: bool = True  # else it is another way to store the parameter, which is only read


Places = dict[str, Place]

_PLUS_ONE = Values(lambda w, _: w + 1, lambda w: w - 1)  # of norms that multiply by 1 + weight
_DECAY = Values(lambda w, _: -np.exp(w), lambda w: np.log(-w))
# llama.cpp's scale of the scores is fixed, so the queries' norm makes up for any other.
_GEMMA3_QUERIES = Values(
    lambda w, c: (w + 1) * math.sqrt(gemma3_scalar(c) / c["query_pre_attn_scalar"]),
    _PLUS_ONE.to_model,
)


def _named(names: dict[str, str], ending: str = "weight", **more: object) -> Places:
    return {
        f"{tensor}.{ending}": Place(f"{module}.{ending}", **more)  # type: ignore[arg-type]
        for tensor, module in names.items()
    }


def shifted(places: Places) -> Places:
    """With the one added to the weights of norms, but for the delta net's."""
    return places | {
        name: place._replace(values=place.values or _PLUS_ONE)
        for name, place in places.items()
        if "norm" in name and name != "ssm_norm.weight"
    }


def with_biases(places: Places, *names: str, is_written: bool = True) -> Places:
    biases = {}
    for name in names:
        place = places[f"{name}.weight"]
        bias = place.parameter.replace(".weight", ".bias") if not place.is_stack else ""
        biases[f"{name}.bias"] = place._replace(
            parameter=bias or f"{place.parameter}_bias", is_written=is_written
        )
    return places | biases


def _span(length: Callable[[Config], int], start: Callable[[Config], int] = lambda _: 0) -> Order:
    return lambda c, _: [Run(start(c), (length(c),), (1,))]


def _heads(heads: str, times: int = 1) -> Order:
    return lambda c, _: [Run(0, (c[heads], c["head_dim"] * times), (c["head_dim"] * times, 1))]


def _paired(heads: str) -> Order:
    """llama.cpp rotates adjacent values in these models, and transformers the two halves."""
    return lambda c, _: [Run(0, (c[heads], (size := c["head_dim"]) // 2, 2), (size, 1, size // 2))]


def _half(which: int, alternate: bool) -> Order:
    return lambda _, n: [Run(which if alternate else which * n // 2, (n // 2,), (1 + alternate,))]


def _keys(c: Config) -> int:
    return int(c["linear_num_key_heads"] * c["linear_key_head_dim"])


def _tiled(per_value: bool = True, after_keys: bool = False) -> Order:
    """Value head r of key head k is number r * keys + k in the file, not k * ratio + r."""

    def order(c: Config, _: int) -> list[Run]:
        keys, size = c["linear_num_key_heads"], c["linear_value_head_dim"] if per_value else 1
        ratio, start = c["linear_num_value_heads"] // keys, 2 * _keys(c) * after_keys
        return [Run(0, (start,), (1,)), Run(start, (ratio, keys, size), (size, ratio * size, 1))]

    return order


def _of_qkvz(which: slice) -> Order:
    """Qwen3-Next has q, k, v and z of one key head together."""

    def order(c: Config, _: int) -> list[Run]:
        keys, key = c["linear_num_key_heads"], c["linear_key_head_dim"]
        sizes = [key] * 2 + [c["linear_num_value_heads"] // keys * c["linear_value_head_dim"]] * 2
        return [Run(sum(sizes[:n]), (keys, sizes[n]), (sum(sizes), 1)) for n in range(4)][which]

    return order


def _of_kv_b(is_values: bool) -> Order:
    def order(c: Config, _: int) -> list[Run]:
        key, value = c["qk_nope_head_dim"], c["v_head_dim"]
        shape = c["num_attention_heads"], value if is_values else key
        return [Run(key * is_values, shape, (key + value, 1))]

    return order


def _mlp(module: str, ending: str = "") -> Places:
    return _named({f"ffn_{p}{ending}": f"{module}.{p}_proj" for p in ("gate", "up", "down")})


def _experts(module: str, is_gpt_oss: bool = False) -> Places:
    """gpt-oss alternates the rows of gate and up."""
    both = Place(f"{module}.gate_up_proj", is_stack=True, is_flipped=is_gpt_oss)
    return {
        "ffn_gate_exps.weight": both._replace(rows=_half(0, is_gpt_oss)),
        "ffn_up_exps.weight": both._replace(rows=_half(1, is_gpt_oss)),
        "ffn_down_exps.weight": both._replace(parameter=f"{module}.down_proj"),
    } | ({} if is_gpt_oss else {"ffn_gate_up_exps.weight": both._replace(is_written=False)})


def _attention(queries: Order, keys: Order) -> Places:
    return {
        "attn_q.weight": Place("self_attn.q_proj.weight", queries),
        "attn_k.weight": Place("self_attn.k_proj.weight", keys),
    } | _named({"attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj"})


def _streams(stem: str, module: str) -> Places:
    """Qwen4 mixes its residual streams through a bottleneck."""
    ways = {f"{stem}_{way}": f"{module}.input_mix_weight_{way}" for way in ("down", "up")}
    return _named(ways | {f"{stem}_norm": f"{module}.hc_norm"})


# Tensors that newer converters join, with the one that gives the first rows first.
JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{s}_down_inject": (f"hc_{s}_down", f"hc_{s}_inject") for s in ("attn", "ffn")},
}

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_ENDS = _named({"token_embd": "model.embed_tokens", "output": "lm_head"})
OUTER = _ENDS | _named({"output_norm": "model.norm"})
LFM2_OUTER = _ENDS | _named({"token_embd_norm": "model.embedding_norm"})
QWEN4_OUTER = shifted(_ENDS | _streams("output_hc", "model.hyper_connection_mixer"))
QWEN4_OUTER |= _named(
    {"per_layer_token_embd": "model.layers.{ple}.ple.ple_embedding.ngram_embedding"}
)
GEMMA4_OUTER = OUTER | _named(
    {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
)

_Q, _KV = "num_attention_heads", "num_key_value_heads"
_QKV, _QKVO = ("attn_q", "attn_k", "attn_v"), ("attn_q", "attn_k", "attn_v", "attn_output")
_ATTENTION = _attention(_heads(_Q), _heads(_KV))
_HEAD_NORMS = _named({f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"})
_NORMS = _named({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
_LATER_NORMS = _named(
    {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
)
_MLP = _mlp("mlp")
_MIXTURE = _experts("mlp.experts") | _named({"ffn_gate_inp": "mlp.gate"}, is_float=True)
_READ_MLP = {name: place._replace(is_written=False) for name, place in _MLP.items()}

MISTRAL = _NORMS | _attention(_paired(_Q), _paired(_KV)) | _MLP
LLAMA = with_biases(MISTRAL | _MIXTURE, *_QKVO, "ffn_gate", "ffn_up", "ffn_down")
MIXTRAL = MISTRAL | _MIXTURE
QWEN2 = with_biases(_NORMS | _ATTENTION | _MLP, *_QKV)
_QWEN3 = with_biases(_NORMS | _ATTENTION | _HEAD_NORMS, *_QKVO, is_written=False)
QWEN3, QWEN3_MOE = _QWEN3 | _MLP, _QWEN3 | _MIXTURE | _READ_MLP
GPT_OSS = with_biases(
    _LATER_NORMS
    | _ATTENTION
    | _experts("mlp.experts", is_gpt_oss=True)
    | _named({"ffn_gate_inp": "mlp.router"}, is_float=True)
    | {"attn_sinks.weight": Place("self_attn.sinks")},
    *(*_QKVO, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
)

_GATED_ATTENTION = _attention(_heads(_Q, 2), _heads(_KV)) | _HEAD_NORMS
_SHARED_EXPERT = _mlp("mlp.shared_expert", "_shexp") | _named(
    {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}, unit_axis=0, is_float=True
)
_GROUPED_NET = _named({"ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj"}) | {
    "ssm_conv1d.weight": Place("linear_attn.conv1d.weight", unit_axis=1),
    "ssm_a": Place("linear_attn.A_log", values=_DECAY),
    "ssm_dt.bias": Place("linear_attn.dt_bias"),
}
_TILED_NET = _GROUPED_NET | {
    "attn_qkv.weight": Place("linear_attn.in_proj_qkv.weight", _tiled(after_keys=True)),
    "attn_gate.weight": Place("linear_attn.in_proj_z.weight", _tiled()),
    "ssm_alpha.weight": Place("linear_attn.in_proj_a.weight", _tiled(False), is_float=True),
    "ssm_beta.weight": Place("linear_attn.in_proj_b.weight", _tiled(False), is_float=True),
    "ssm_out.weight": _GROUPED_NET["ssm_out.weight"]._replace(cols=_tiled()),
    "ssm_conv1d.weight": _GROUPED_NET["ssm_conv1d.weight"]._replace(rows=_tiled(after_keys=True)),
    **{name: _GROUPED_NET[name]._replace(rows=_tiled(False)) for name in ("ssm_a", "ssm_dt.bias")},
}
_QKVZ = "linear_attn.in_proj_qkvz.weight"
QWEN3_NEXT = shifted(_LATER_NORMS | _GATED_ATTENTION | _GROUPED_NET | _MIXTURE | _SHARED_EXPERT) | {
    "attn_qkv.weight": Place(_QKVZ, _of_qkvz(slice(3))),
    "attn_gate.weight": Place(_QKVZ, _of_qkvz(slice(3, 4))),
    "ssm_in.weight": Place(_QKVZ, is_written=False),
    "ssm_ba.weight": Place("linear_attn.in_proj_ba.weight", is_float=True),
}
QWEN35 = shifted(_LATER_NORMS | _GATED_ATTENTION | _TILED_NET | _MLP)
QWEN35_MOE = shifted(_LATER_NORMS | _GATED_ATTENTION | _TILED_NET | _MIXTURE | _SHARED_EXPERT)


def _index_queries(c: Config) -> int:
    return int(c["indexer_n_heads"] * c["indexer_head_dim"])


_INDEX = "self_attn.indexer.index_qk_proj.weight"
_QWEN4 = _GATED_ATTENTION | _TILED_NET | _MIXTURE | _SHARED_EXPERT
for _stem, _module in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
    _QWEN4 |= _streams(_stem, _module)
    _QWEN4 |= _named({f"{_stem}_inject": f"{_module}.block_inject_weight"}, is_float=True)
    _QWEN4 |= _named(
        {f"{_stem}_down": f"{_module}.input_mix_weight_down"}, rows=_span(lambda c: c["hc_lowrank"])
    )
QWEN4 = shifted(
    _QWEN4
    | _named({f"indexer.{p}_norm": f"self_attn.indexer.{p}_layernorm" for p in "qk"})
    | _named({f"ple_{p}": f"ple.{p}_proj" for p in ("key", "value")})
    | _named({f"ple_norm_{p}": f"ple.norm_{p}" for p in ("key", "query", "conv")})
    | _named({"ple_conv1d": "ple.conv1d"}, unit_axis=1)
    | {
        "indexer.q_proj.weight": Place(_INDEX, _span(_index_queries)),
        "indexer.k_proj.weight": Place(
            _INDEX, _span(lambda c: c["indexer_head_dim"], _index_queries)
        ),
    }
)

_GEMMA = _LATER_NORMS | _ATTENTION | _HEAD_NORMS | _MLP
_GEMMA |= _named(
    {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
)
GEMMA3 = shifted(_GEMMA | _named({"attn_q_norm": "self_attn.q_norm"}, values=_GEMMA3_QUERIES))
GEMMA4 = (
    _GEMMA
    | _experts("experts")
    | _named({"ffn_gate_inp": "router.proj"}, is_float=True)
    | _named({f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)})
    | _named({"pre_ffw_norm_2": "pre_feedforward_layernorm_2", "inp_gate": "per_layer_input_gate"})
    | _named({"proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"})
    | {
        "layer_output_scale.weight": Place("layer_scalar"),
        "ffn_gate_inp.scale": Place("router.scale"),
        "ffn_down_exps.scale": Place("router.per_expert_scale"),
    }
)

_ROUTED = _MLP | _MIXTURE | _mlp("mlp.shared_experts", "_shexp")
_ROUTER_BIAS = {"exp_probs_b.bias": Place("mlp.gate.e_score_correction_bias")}
_KV_B = "self_attn.kv_b_proj.weight"
DEEPSEEK_V2 = (
    _NORMS
    | _ROUTED
    | _named({f"attn_{p}": f"self_attn.{p}_proj" for p in ("q", "q_a", "q_b")})
    | _named({f"attn_{p}_a_norm": f"self_attn.{p}_a_layernorm" for p in ("q", "kv")})
    | _named({"attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa", "attn_output": "self_attn.o_proj"})
    | {
        "attn_k_b.weight": Place(_KV_B, _of_kv_b(False), by_head="columns"),
        "attn_v_b.weight": Place(_KV_B, _of_kv_b(True), by_head="rows"),
        "attn_kv_b.weight": Place(_KV_B, is_written=False),
    }
)
DEEPSEEK_V3 = DEEPSEEK_V2 | _ROUTER_BIAS
GLM4_MOE = with_biases(_LATER_NORMS | _ATTENTION | _HEAD_NORMS | _ROUTED | _ROUTER_BIAS, *_QKV)

PHI3 = _NORMS | _named(
    {
        "attn_qkv": "self_attn.qkv_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_up": "mlp.gate_up_proj",
        "ffn_down": "mlp.down_proj",
    }
)
LFM2 = (
    _ATTENTION
    | _named({"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
    | _named({"attn_output": "self_attn.out_proj"})
    | _named({f"attn_{p}_norm": f"self_attn.{p}_layernorm" for p in "qk"})
    | _named({f"ffn_{p}": f"feed_forward.w{n}" for n, p in enumerate(("gate", "down", "up"), 1)})
    | _named({f"shortconv.{p}_proj": f"conv.{p}_proj" for p in ("in", "out")})
    | _named({"shortconv.conv": "conv.conv"}, unit_axis=1)
)
