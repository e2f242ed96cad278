"""The keys of a quantization_config: each is honoured, known to be harmless, or refused by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from fewbits._containers.published.recipe import Settings, unserved

# Each layer's own keys say whether it is quantized.
_OF_THE_CHOICE_OF_LAYERS = """
    modules_to_not_convert modules_to_convert ignore ignored_layers ignored_modules exclude_modules
    lm_head block_name_to_quantize to_quant_block_names quant_block_list supported_types targets
    modules_in_block_to_quantize module_name_preceding_first_block regex_config
"""
# Activations and the KV cache stay in floats, which is what a runtime's rounding approximates.
OF_THE_KV_CACHE = """
    kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers static_kv_dtype
    static_attention_dtype attention_input_activations
"""
_OF_ACTIVATIONS = """
    activation activation_scheme activation_scale_ub input_activations output_activations act_bits
    act_data_type act_dynamic act_group_size act_sym static_kv_granularity kv_cache_schema_version
    static_attention_granularity kv_cache_deployment_supported
"""
# Which kernels another runtime is to use.
_OF_KERNELS = """
    backend use_exllama disable_exllama disable_exllamav2 exllama_config use_cuda_fp16 do_fuse
    max_input_length fuse_max_seq_len modules_to_fuse use_optimized_inference run_compressed
    dequantize device
"""
# The tensors' dtypes say the same.
_OF_DTYPES = "data_type scale_dtype zp_dtype scale_fmt expert_dtype store_dtype"
# How the codes were found, and by which program.
_OF_PROVENANCE = """
    quant_method method meta producer provider autoround_version model_name_or_path
    model_file_base_name quantization_status global_compression_ratio transformers_version
    dataset tokenizer pad_token_id batch_size model_seqlen seqlen nsamples n_samples train_bs
    damp_percent damp_auto_increment true_sequential act_group_aware static_groups mse hessian
    gptaq foem v2 v2_alpha failsafe fallback cache_block_outputs observer observer_kwargs
    amp iters lr minmax_lr gradient_accumulate_steps low_gpu_mem_usage low_cpu_mem_usage
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input
    enable_torch_compile enable_alg_ext disable_opt_rtn model_free
"""
_HARMLESS = frozenset(
    (
        _OF_THE_CHOICE_OF_LAYERS
        + OF_THE_KV_CACHE
        + _OF_ACTIVATIONS
        + _OF_KERNELS
        + _OF_DTYPES
        + _OF_PROVENANCE
    ).split()
)
_ROTATIONS = ("rotation", "rotation_config", "rotation_configs", "spinquant_config")


def is_set(value: object) -> bool:
    """Tools write null, false or an empty collection for a feature that is off."""
    if isinstance(value, Mapping):
        return any(map(is_set, value.values()))
    return value is not None and value is not False and value not in ("", [])


def require_known(tool: str, settings: Settings, honoured: Collection[str]) -> None:
    for key, value in settings.items():
        if key in honoured or key in _HARMLESS or not is_set(value):
            continue
        if key in (*_ROTATIONS, "transform_config"):
            raise unserved(f"{tool} with a {key}, which rotates the weights and their inputs")
        raise unserved(
            f"{tool} with the setting {key!r:.80} ({value!r:.80}), which may change the results",
            "Use another quantization of the model, or remove that key from the config if you "
            "know that it does not",
        )


def overrides_in(layers: object) -> list[Settings]:
    """The settings of single layers, whichever names or patterns key them."""
    values = layers.values() if isinstance(layers, Mapping) else ()
    return [value for value in values if isinstance(value, Mapping)]


def word(value: object) -> str:
    """As tools spell one choice: in either case, and perhaps after the name of its enum."""
    return str(value).rpartition(".")[2].lower()
