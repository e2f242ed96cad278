"""A tiny model of each GGUF architecture, whose matrices Q8_0 holds exactly.

tests/stored/gguf has what llama.cpp's converter made of them, and their own logits. To make those
again: python tests/support/gguf_models.py FOLDER_OF_LLAMA_CPP
"""

import pathlib
import sys
import tempfile

import numpy as np
import published_models as pm

STORED = pathlib.Path(__file__).parents[1] / "stored" / "gguf"
TOKENS = np.arange(100, 140)[None]  # the logits are those of the last four
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"

SIZES = {"vocab_size": 262, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
SIZES |= {"max_position_embeddings": 256, "tie_word_embeddings": True, "rms_norm_eps": 1e-6}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}

ORIGINAL = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0} | ORIGINAL
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
SHARED = DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}
MROPE = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
MROPE = {"rope_parameters": MROPE | {"rope_type": "default", "mrope_interleaved": True}}
QWEN4 = SHARED | MROPE | {"hc_count": 2, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
QWEN4 |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
QWEN4 |= {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "heads_per_ngram": 1}
QWEN4 |= {"ngram_size": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": 262}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT = ROUTED | {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "long_factor": [1.0, 2.0, 3.0, 5.0, 7.0, 9.0]}
LONG |= {"short_factor": [1.0] * 6, "partial_rotary_factor": 0.75, "rope_theta": 100.0}

# By the name of its file: the model type, and what differs from SIZES.
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 100.0} | ORIGINAL}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": False}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3next": ("qwen3_next", SHARED),
    "qwen35": ("qwen3_5_text", DELTA | MROPE),
    "qwen35moe": ("qwen3_5_moe_text", SHARED | MROPE),
    "qwen4exp": ("qwen4_exp_text", QWEN4),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4_e": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "final_logit_softcapping": 3.0},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "attention_k_eq_v": True, "num_key_value_heads": 2}
        | {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss": (
        "gpt_oss",
        WINDOWS
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False}
        | {"rope_parameters": YARN | {"truncate": True}},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "scoring_func": "sigmoid"}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm_flash": ("glm4_moe_lite", LATENT),
    "glm4moe": ("glm4_moe", ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "mistral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
        },
    ),
    "phi3": ("phi3", {"rope_parameters": LONG} | ORIGINAL),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"],
            "intermediate_size": 80,
            "block_multiple_of": 32,
        },
    ),
}


def contents(name):
    """The metadata and tensors of a stored file or a path, as pm.gguf_bytes takes them."""
    from fewbits._files import gguf_file
    from fewbits._files.pinned import PinnedFile

    file = PinnedFile(str(STORED / f"{name}.gguf" if isinstance(name, str) else name))
    entries, metadata = gguf_file.read_header(file)
    ids = {"F32": 0, "F16": 1, "BF16": 30} | {n: kind[0] for n, kind in pm.GGUF_TYPES.items()}
    tensors = {n: (ids[e.dtype], e.shape, file.read(e.start, e.nbytes)) for n, e in entries.items()}
    file.close()
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in metadata.items()}, tensors


def tokenizer():
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ids = {token: n for n, token in enumerate(["<s>", "</s>", *letters, "th", "the"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("t", "h"), ("th", "e")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def model(name, **changes):
    """Every eighth weight of a row or column is the largest, so that any block's scale is exact."""
    import copy

    import torch
    import transformers

    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | options | changes))
    made, rng = transformers.AutoModelForCausalLM.from_config(config), np.random.default_rng(0)
    for key, tensor in made.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim == 1 or key.endswith("bias"):
            usual = 0 if key.endswith("A_log") else tensor.numpy().round()  # which starts at random
            values = usual + rng.integers(-32, 33, tensor.shape) / 128
        else:
            places = np.indices(tensor.shape[-2:]).sum(0)
            sizes = np.where(places % 8, rng.integers(64, size=tensor.shape), 127)
            values = sizes * rng.choice([-1, 1], tensor.shape) / (512 if "emb" not in key else 256)
        tensor.copy_(torch.tensor(values))
    return made.eval()


def save(name, folder, **changes):
    made = model(name, **changes)
    made.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return made


def logits(model, count=4):
    import torch

    with torch.no_grad():
        return model(torch.tensor(TOKENS, device=model.device)).logits[0, -count:].cpu().numpy()


def convert(llama_cpp, folder, target, *options):
    """The converter knows tokenizers by their hashes, so it is told what this one is."""
    import json
    import runpy

    sys.path[:0] = [f"{llama_cpp}/gguf-py", str(llama_cpp)]
    import conversion

    config = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    for each in (kind, getattr(kind, "Ministral3Model", kind)):
        each.get_vocab_base_pre = lambda *_: "glm4" if "glm" in target.name else "gpt-2"
        each.set_vocab = lambda self: self._set_vocab_gpt2()
    options += ("--no-mtp",) * getattr(kind, "supports_mtp_export", False)
    sys.argv = ["convert", str(folder), "--model-name", "tiny", "--outfile", str(target), *options]
    runpy.run_path(f"{llama_cpp}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    llama_cpp, expected = sys.argv[1], {}
    for name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = pathlib.Path(scratch) / name
            expected[name] = logits(save(name, folder))
            convert(llama_cpp, folder, STORED / f"{name}.gguf", "--outtype", "q8_0")
    np.savez(STORED / "logits.npz", **expected)
