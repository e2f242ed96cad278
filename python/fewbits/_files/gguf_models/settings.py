"""The settings that take more than a key's new name, each with its way there and its way back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fewbits import _checks
from fewbits._containers.published.recipe import unserved
from fewbits._errors import FormatError
from fewbits._files.gguf_models import rope
from fewbits._files.gguf_models.metadata import MAX_SIZE, Config, Options, Pairs, unwritable

_FULL, _SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_NEVER_TURNS = 1e30  # a divisor of a frequency
KV_HEADS = "attention.head_count_kv"
_PATTERN = "attention.sliding_window_pattern"


def layers_of(config: Config) -> range:
    return range(config["num_hidden_layers"])


def _kinds(options: Options, config: Config, key: str, period: int) -> list[bool]:
    """From a flag for each layer, or from a period whose last layer alone is unflagged."""
    if isinstance(options.get(key), np.ndarray):
        return [*map(bool, options.sizes(key, len(layers_of(config))))]
    period = options.size(key, period, 0)
    return [not period or (n + 1) % period != 0 for n in layers_of(config)]


def _period(flags: list[bool]) -> int | None:
    period = [*flags, False].index(False) + 1
    return period if flags == [(n + 1) % period != 0 for n in range(len(flags))] else None


def at_layer(config: Config, layer: int) -> Config:
    overrides = config.get("per_layer_config") or {}
    return config | next((own for key, own in overrides.items() if int(key) == layer), {})


class Heads(NamedTuple):
    by_layer: bool = False  # then another setting reads the counts of KV heads

    def read(self, options: Options, config: Config) -> Config:
        heads = config["num_attention_heads"]
        size = options.size("attention.key_length", config["hidden_size"] // heads, most=2**16)
        options.require("attention.value_length", size)
        if self.by_layer:
            return {"head_dim": size}
        return {"head_dim": size, "num_key_value_heads": options.size(KV_HEADS, heads)}

    def write(self, config: Config) -> Pairs:
        sizes = dict.fromkeys(
            ("attention.key_length", "attention.value_length"), config["head_dim"]
        )
        return sizes | {KV_HEADS: config["num_key_value_heads"]}


class IgnoredWindow:
    """llama.cpp has none for these. A context that ends with the window gives the same results."""

    def read(self, options: Options, config: Config) -> Config:
        return {}

    def write(self, config: Config) -> Pairs:
        length, window = config["max_position_embeddings"], config.get("sliding_window")
        is_used = window and _SLIDING in (config.get("layer_types") or [_SLIDING])
        return {"context_length": min(length, window or 0)} if is_used else {}


class NoWindow(IgnoredWindow):
    """For a model that cannot take one from a file either."""

    def read(self, options: Options, config: Config) -> Config:
        key = "attention.sliding_window"
        if 0 < options.size(key, 0, 0) < config["max_position_embeddings"]:
            raise options.refusal(key)
        return {}


class Windows(NamedTuple):
    period: int

    def read(self, options: Options, config: Config) -> Config:
        window = options.size("attention.sliding_window", 0, 0)
        flags = _kinds(options, config, _PATTERN, self.period)
        kinds = [_SLIDING if flag and window else _FULL for flag in flags]
        return {"layer_types": kinds} | ({"sliding_window": window} if window else {})

    def write(self, config: Config) -> Pairs:
        flags = [kind == _SLIDING for kind in config["layer_types"]]
        return {
            "attention.sliding_window": config["sliding_window"],
            _PATTERN: _period(flags) or flags,
        }


class GptOss:
    """Its sliding layers rotate as the others do, and it has no MLP but its experts."""

    def read(self, options: Options, config: Config) -> Config:
        options.require("rope.freq_base_swa", options.real("rope.freq_base", 10000))
        return {}

    def write(self, config: Config) -> Pairs:
        return {"expert_feed_forward_length": config["intermediate_size"]}


class DenseLayers:
    """Qwen's mixtures may have some, which llama.cpp cannot run."""

    def read(self, options: Options, config: Config) -> Config:
        dense = [n for n in layers_of(config) if options.has(f"blk.{n}.ffn_up.weight")]
        size = options.size("feed_forward_length", config["moe_intermediate_size"], 0)
        return {"mlp_only_layers": dense, "intermediate_size": size}

    def write(self, config: Config) -> Pairs:
        return {"feed_forward_length": config["intermediate_size"]}


class DeltaNets(NamedTuple):
    attention: str = _FULL

    def read(self, options: Options, config: Config) -> Config:
        flags = _kinds(options, config, "full_attention_interval", 4)
        if options.get("attention.recurrent_layers") is not None:
            flags = [*map(bool, options.sizes("attention.recurrent_layers", len(flags)))]
        keys, values = options.size("ssm.group_count"), options.size("ssm.time_step_rank")
        size, rest = divmod(options.size("ssm.inner_size"), values)
        if rest or values % keys:
            raise options.refusal("ssm.time_step_rank")
        return {
            "layer_types": [LINEAR if flag else self.attention for flag in flags],
            "linear_conv_kernel_dim": options.size("ssm.conv_kernel"),
            "linear_key_head_dim": options.size("ssm.state_size"),
            "linear_num_key_heads": keys,
            "linear_num_value_heads": values,
            "linear_value_head_dim": size,
        }

    def write(self, config: Config) -> Pairs:
        flags = [kind == LINEAR for kind in config["layer_types"]]
        values, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        if size != config["linear_key_head_dim"]:
            raise unwritable("linear_value_head_dim", size)
        return {
            "full_attention_interval": _period(flags) or 4,
            "attention.recurrent_layers": flags,
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": size,
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": values,
            "ssm.inner_size": values * size,
        }


class Indexer:
    """Qwen4's sparse attention. Some converters write ratios of zero, where every model has 4."""

    def read(self, options: Options, config: Config) -> Config:
        key = "attention.compress_ratios"
        ratios = zip(
            options.sizes(key, len(layers_of(config)), 0), config["layer_types"], strict=True
        )
        ratio = options.only(key, [n or 4 for n, kind in ratios if kind != LINEAR], 4)
        return {"indexer_kv_heads": 1, "indexer_compress_ratio": ratio}

    def write(self, config: Config) -> Pairs:
        ratio, kinds = config["indexer_compress_ratio"] or 0, config["layer_types"]
        return {"attention.compress_ratios": [ratio * (kind != LINEAR) for kind in kinds]}


class NGrams:
    """Qwen4's hashed table. The constants of its hashes are among the architecture's `buffers`."""

    def read(self, options: Options, config: Config) -> Config:
        if options.get("ple.layers") is None:
            return {"ple_layer_ids": []}
        options.get("ple.image_token_id")  # stands in for images, which this model does not take
        layer = options.sizes("ple.layers", 1)[0]
        options.require("ple.layers", layer)
        size = options.size("ple.ngram_size", least=2, most=16)
        each = options.size("ple.heads_per_ngram", most=256)
        counts = options.sizes("ple.head_vocab_sizes", (size - 1) * each)
        table = options.tensors.entries.get("per_layer_token_embd.weight")
        if table is None or table.shape[0] < sum(counts) or layer not in layers_of(config):
            raise FormatError("'per_layer_token_embd.weight' is missing, or disagrees with ple.*")
        options.require("embedding_length_per_layer_input", table.shape[-1])
        # transformers restarts n-grams at the first of the tokens that end a text.
        restart = options.size("ple.eos_token_id", least=0, most=config["vocab_size"] - 1)
        return {
            "ple_layer_ids": [layer + 1],
            "ple_embed_dim": table.shape[-1] * len(counts),
            "ple_conv_kernel_size": options.size("ple.conv_kernel"),
            "ngram_size": size,
            "heads_per_ngram": each,
            "ngram_vocab_size_base": _checks.integer(
                "ple.head_vocab_sizes", counts[0], 1, MAX_SIZE
            ),
            "make_ngram_vocab_size_divisible_by": table.shape[0],
            "eos_token_id": [restart, *(n for n in config["eos_token_id"] if n != restart)],
        }

    def write(self, config: Config) -> Pairs:
        if not (layers := config["ple_layer_ids"]):
            return {}
        if len(layers) > 1:
            raise unwritable("ple_layer_ids", layers)
        if config["ple_embed_dim"] != config["hidden_size"]:
            raise unwritable("ple_embed_dim", config["ple_embed_dim"])
        heads = (config["ngram_size"] - 1) * config["heads_per_ngram"]
        return {
            "ple.layers": [layers[0] - 1],
            "ple.ngram_size": config["ngram_size"],
            "ple.heads_per_ngram": config["heads_per_ngram"],
            "ple.conv_kernel": config["ple_conv_kernel_size"],
            "ple.eos_token_id": int(np.ravel(config["eos_token_id"])[0]),
            "embedding_length_per_layer_input": config["ple_embed_dim"] // heads,
        }


def gemma3_scalar(config: Config) -> int:
    """No key holds query_pre_attn_scalar. llama.cpp tells the 27B, where it differs, by depth."""
    is_27b = config["num_hidden_layers"] == 62
    return int(
        config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    )


def _sliding_rope(options: Options) -> Config:
    return {"rope_type": "default", "rope_theta": options.real("rope.freq_base_swa", 10000)}


def _sliding_base(config: Config) -> Pairs:
    own = config["rope_parameters"].get(_SLIDING) or {"rope_type": "default", "rope_theta": 10000}
    if own["rope_type"] != "default":
        raise unwritable("rope_parameters", config["rope_parameters"])
    return {"rope.freq_base_swa": float(own["rope_theta"])}


class Gemma3:
    """Only its global layers scale their positions."""

    def read(self, options: Options, config: Config) -> Config:
        full = rope.Rope().read(options, config)["rope_parameters"]
        return {
            "rope_parameters": {_FULL: full, _SLIDING: _sliding_rope(options)},
            "query_pre_attn_scalar": gemma3_scalar(config),
        }

    def write(self, config: Config) -> Pairs:
        full = config | {"rope_parameters": config["rope_parameters"][_FULL]}
        return rope.Rope().write(full) | _sliding_base(config)


class Gemma4:
    """Its two kinds of layer differ in their heads. Its last layers may share keys and values."""

    def read(self, options: Options, config: Config) -> Config:
        count, kinds = len(layers_of(config)), config["layer_types"]
        if kinds[-1] != _FULL:  # transformers would make it so
            raise options.refusal(_PATTERN)
        full = [n for n in range(count) if kinds[n] == _FULL]
        sizes = {
            end: options.size(f"attention.key_length{end}", most=2**16) for end in ("", "_swa")
        }
        for end, size in sizes.items():
            options.require(f"attention.value_length{end}", size)
            options.require(f"rope.dimension_count{end}", size)
        heads = options.sizes(KV_HEADS, count)
        usual = options.only(KV_HEADS, [heads[n] for n in range(count) if n not in full], heads[0])
        own = {"head_dim": sizes[""]}
        if (fewer := options.only(KV_HEADS, [heads[n] for n in full], usual)) != usual:
            own["num_key_value_heads"] = fewer
        shared = options.size("attention.shared_kv_layers", 0, 0, count - 1)
        widths, first = options.sizes("feed_forward_length", count), count - shared
        width = options.only("feed_forward_length", widths[:first], 0)
        if (later := options.only("feed_forward_length", widths[first:], width)) / width not in (
            1,
            2,
        ):
            raise options.refusal("feed_forward_length")
        divisors = options.factors(rope.FACTORS, sizes[""] // 2)
        turning = int((divisors == 1).sum())
        if not (divisors[turning:] > _NEVER_TURNS / 2).all() or not turning:
            raise unserved(f"a {rope.FACTORS!r} other than Gemma 4's")
        turns = {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}
        turns["rope_theta"] = options.real("rope.freq_base", 10000)
        table = options.tensors.entries.get("per_layer_token_embd.weight")
        has_values = any(options.has(f"blk.{full[0]}.attn_{v}.weight") for v in ("v", "qkv"))
        return {
            "head_dim": sizes["_swa"],
            "num_key_value_heads": usual,
            "per_layer_config": {str(n): own for n in full},
            "num_kv_shared_layers": shared,
            "intermediate_size": width,
            "use_double_wide_mlp": later != width,
            "attention_k_eq_v": not has_values,
            "vocab_size_per_layer_input": table.shape[0] if table else config["vocab_size"],
            "rope_parameters": {_FULL: turns, _SLIDING: _sliding_rope(options)},
        }

    def write(self, config: Config) -> Pairs:
        kinds, layers = config["layer_types"], [at_layer(config, n) for n in layers_of(config)]
        first = len(kinds) - config["num_kv_shared_layers"]
        if first < len(kinds) and kinds[max(first - 2, 0) : first] != [_SLIDING, _FULL]:
            raise unwritable("num_kv_shared_layers", config["num_kv_shared_layers"])
        turns, size = config["rope_parameters"][_FULL], layers[-1]["head_dim"]
        if turns["rope_type"] not in ("proportional", "default") or turns.get("factor", 1) != 1:
            raise unwritable("rope_parameters", turns)
        share = turns.get("partial_rotary_factor", 1) if turns["rope_type"] != "default" else 1
        width, is_wider = config["intermediate_size"], config["use_double_wide_mlp"]
        pairs = {
            _PATTERN: [kind == _SLIDING for kind in kinds],
            KV_HEADS: [layer["num_key_value_heads"] for layer in layers],
            "attention.shared_kv_layers": len(kinds) - first,
            "feed_forward_length": [width << (is_wider and n >= first) for n in layers_of(config)],
            "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
            "rope.freq_base": float(turns["rope_theta"]),
            rope.FACTORS: np.where(np.arange(size // 2) < share * size // 2, 1, _NEVER_TURNS),
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            pairs |= {key: size, f"{key}_swa": config["head_dim"]}
        return pairs | _sliding_base(config)


class Phi3:
    """Its config repeats RoPE's original length, and prefers its own."""

    def read(self, options: Options, config: Config) -> Config:
        length = config["max_position_embeddings"]
        original = options.size("rope.scaling.original_context_length", length, 0) or length
        return {"original_max_position_embeddings": original}

    def write(self, config: Config) -> Pairs:
        return {"rope.scaling.original_context_length": config["original_max_position_embeddings"]}


class Convolutions:
    """LFM2's layers that have no heads. The file has the MLP's final width."""

    def read(self, options: Options, config: Config) -> Config:
        heads = options.sizes(KV_HEADS, len(layers_of(config)))
        return {
            "layer_types": [_FULL if count else "conv" for count in heads],
            "num_key_value_heads": options.only(KV_HEADS, [*filter(None, heads)], 1),
            "intermediate_size": options.size("feed_forward_length"),
            "block_auto_adjust_ff_dim": False,
        }

    def write(self, config: Config) -> Pairs:
        width, heads = config["intermediate_size"], config["num_key_value_heads"]
        if config["block_auto_adjust_ff_dim"]:
            width = int(2 * width / 3)
            if (multiplier := config["block_ffn_dim_multiplier"]) is not None:
                width = int(multiplier * width)
                width += -width % config["block_multiple_of"]
        counts = [heads * (kind != "conv") for kind in config["layer_types"]]
        return {"feed_forward_length": width, KV_HEADS: counts}
