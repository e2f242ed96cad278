"""What converts must run: tiny random models, through each of the three ways to quantize."""

import copy

import pytest
import small_models
from fewbits._cli import main
from fewbits._containers.keys import quantized_names

# Each config takes those of these that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embedding_size"), 64),
    **dict.fromkeys(("attention_hidden_size", "word_embed_proj_dim", "pooler_hidden_size"), 64),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "n_inner"), 128),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 16),
    "num_key_value_heads": 4,
    "num_experts_per_tok": 4,  # all, so that no rounding changes the choice
    "vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_AUDIO = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_AUDIO |= {"num_conv_pos_embeddings": 16, "mask_time_prob": 0.0}
_IMAGE = {"image_size": 32, "patch_size": 8}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
_PLAIN_DECODERS = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gpt_bigcode opt bloom
    olmo2 granite cohere starcoder2 stablelm mixtral qwen2_moe qwen3_moe olmoe rwkv mamba
    falcon_mamba
"""
ARCHITECTURES = {
    **{kind: ("CausalLM", {}) for kind in _PLAIN_DECODERS.split()},
    "gptj": ("CausalLM", {"rotary_dim": 8}),
    "falcon": ("CausalLM", {}),
    "mamba2": ("CausalLM", {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 8}),
    "bamba": ("CausalLM", _MAMBA2 | {"attn_layer_indices": [1]}),
    "jamba": ("CausalLM", {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 8}),
    **{kind: ("MaskedLM", {}) for kind in ("bert", "roberta", "distilbert", "albert", "electra")},
    **{kind: ("", {}) for kind in ("deberta", "deberta-v2")},
    "mobilebert": ("MaskedLM", {"embedding_size": 32, "intra_bottleneck_size": 32}),
    **{kind: ("Seq2SeqLM", {}) for kind in ("t5", "longt5", "bart", "m2m_100")},
    **dict.fromkeys(("wav2vec2", "wavlm", "hubert"), ("", _AUDIO)),
    **dict.fromkeys(("vit", "dinov2"), ("", _IMAGE)),
}
REFUSED_BY_THE_COMMAND = {"falcon"}


def build(torch, transformers, kind):
    head, options = ARCHITECTURES[kind]
    known = transformers.AutoConfig.for_model(kind).to_dict()
    config = transformers.AutoConfig.for_model(
        kind, **{key: value for key, value in SIZES.items() if key in known} | options
    )
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModel{'For' * bool(head)}{head}")
    ids = torch.arange(3, 19)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if head == "Seq2SeqLM" else {})
    if options is _AUDIO:
        inputs = {"input_values": torch.randn(1, 400)}
    elif options is _IMAGE:
        inputs = {"pixel_values": torch.randn(1, 3, 32, 32)}
    return auto.from_config(config).eval(), inputs


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_what_converts_runs(torch, transformers, ft, need, error, tmp_path, kind):
    hf = need("fewbits.hf")
    model, inputs = build(torch, transformers, kind)
    model.save_pretrained(tmp_path / "floats")
    models = {
        "FewbitsConfig": type(model).from_pretrained(
            tmp_path / "floats", quantization_config=hf.FewbitsConfig()
        ),
        "quantize_model": ft.quantize_model(copy.deepcopy(model)),
    }
    status = main(["quantize", str(tmp_path / "floats"), str(tmp_path / "q")])
    assert bool(status) == (kind in REFUSED_BY_THE_COMMAND) != (tmp_path / "q").exists()
    if not status:
        models["the command"] = hf.from_pretrained(tmp_path / "q", type(model))
        models["quantize_model"].save_pretrained(tmp_path / "saved")
        models["saved"] = hf.from_pretrained(tmp_path / "saved", type(model))
        sizing = ["--size", f"{(tmp_path / 'q' / 'model.safetensors').stat().st_size}B"]
        if "input_ids" in inputs:
            small_models.save_tokenizer(tmp_path / "floats", SIZES["vocab_size"])
            (tmp_path / "text").write_text(small_models.TEXT[:60].upper())
            sizing += ["--calibrate", str(tmp_path / "text")]
            everything = hf.FewbitsConfig(embeddings=True, calibration=inputs["input_ids"])
            load = type(model).from_pretrained
            load(tmp_path / "floats", quantization_config=everything).save_pretrained(
                tmp_path / "e"
            )
            models["embeddings"] = load(tmp_path / "e")
        assert main(["quantize", str(tmp_path / "floats"), str(tmp_path / "sized"), *sizing]) == 0
        models["--size"] = hf.from_pretrained(tmp_path / "sized", type(model))
    packed = {
        route: {name for name in quantized_names(each.state_dict()) if name.endswith(".weight")}
        for route, each in models.items()
    }
    assert packed["quantize_model"] == packed["FewbitsConfig"]
    # Without the model's code, the command also keeps what only a fused kernel of training reads.
    unsure = packed["FewbitsConfig"] ^ packed.get("the command", packed["FewbitsConfig"])
    assert all(name.split(".")[-2] in ("x_proj", "out_proj", "in_proj") for name in unsure)
    with torch.no_grad():
        expected = model(**inputs)[0]
        for route, quantized in models.items():
            assert any(isinstance(p, ft.QuantizedWeight) for p in quantized.parameters()), route
            assert error(quantized(**inputs)[0], expected) < 0.3, route
            assert quantized.train()(**inputs)[0].isfinite().all(), route


@pytest.mark.parametrize(
    ("kind", "format", "layer", "is_quantized"),
    [
        ("t5", "int8", "wo", True),
        ("mamba2", "nf4", "out_proj", True),
        ("t5", "nf4", "wo", False),
        ("jamba", "nf4", "dt_proj", False),
        ("rwkv", "int8", "attention.output", False),
    ],
)
def test_state_that_the_first_release_quantized(
    torch, transformers, ft, need, error, tmp_path, kind, format, layer, is_quantized
):
    """It held codes for these layers. They stay codes where the model can run them."""
    model, inputs = build(torch, transformers, kind)
    model.save_pretrained(tmp_path)
    config = need("fewbits.hf").FewbitsConfig(format)
    routes = [ft.quantize_model(copy.deepcopy(model), format, skip="*head")]
    if kind != "t5":  # transformers keeps `wo` in float32, unless `skip` replaces that default
        routes.append(type(model).from_pretrained(tmp_path, quantization_config=config))
    names = [name for name, _ in model.named_modules() if name.endswith(f".{layer}")]
    for quantized in routes:
        state = quantized.state_dict()
        first = {
            name: ft.quantize_model(torch.nn.Sequential(torch.nn.Linear(*shape, False)), format)
            for name in names
            for shape in [model.get_submodule(name).weight.shape[::-1]]
        }
        for name, holder in first.items():
            state |= holder[0].state_dict(prefix=f"{name}.")
        quantized.load_state_dict(state)
        for name, holder in first.items():
            found = quantized.get_submodule(name)
            assert isinstance(found, ft.QuantizedLinear) == is_quantized
            decoded = ft.dequantize_model(torch.nn.Sequential(copy.deepcopy(found)))[0]
            assert torch.equal(decoded.weight, ft.dequantize_model(holder)[0].weight)
        with torch.no_grad():
            found = quantized(**inputs)[0]
            assert error(found, ft.dequantize_model(quantized)(**inputs)[0]) < 0.05
