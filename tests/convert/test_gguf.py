"""`fewbits quantize SRC model.gguf`. The files in tests/stored/gguf, which llama.cpp's converter
wrote, say what its tensors and keys must be."""

import json
import tracemalloc

import fewbits as fb
import gguf_models
import numpy as np
import published_models as pm
import pytest
from fewbits._cli import main
from fewbits._formats.catalog import GGUF_BITS
from gguf_models import STORED

TEXT = "".join(f"the {n} is {n * n % 97} more than the last; " for n in range(20))
WIDE = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1}
EXACT = ("--format", "q8_0", "--method", "absmax")
TYPES = {kind[0]: name for name, kind in pm.GGUF_TYPES.items()} | {0: "F32", 1: "F16", 30: "BF16"}


@pytest.fixture
def save(hf, transformers, tmp_path):
    def save(name, **changes):
        if gguf_models.MODELS[name][0] not in transformers.CONFIG_MAPPING:
            pytest.skip("this transformers lacks the model")
        return gguf_models.save(name, tmp_path / "source", **changes)

    return save


@pytest.fixture
def command(tmp_path):
    def command(*options, source="source", target="m.gguf"):
        return main(
            ["quantize", str(tmp_path / source), str(tmp_path / target), *map(str, options)]
        )

    return command


@pytest.fixture
def quantize(command, tmp_path):
    def quantize(*options, **names):
        assert command("--force", *options, **names) == 0
        return tmp_path / names.get("target", "m.gguf")

    return quantize


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def types_in(path):
    return {name: TYPES[each[0]] for name, each in gguf_models.contents(path)[1].items()}


def decoded(path, gguf):
    """By the gguf package alone. Tensors that the converter joins are cut in two again."""
    found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", 128),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 4),
    }
    joined |= {
        f"hc_{s}_down_inject": (f"hc_{s}_down", f"hc_{s}_inject", 32) for s in ("attn", "ffn")
    }
    joined["ffn_gate_up_exps"] = "ffn_gate_exps", "ffn_up_exps", 32
    for name in list(found):
        if (kind := name.split(".")[-2]) in joined:
            *names, rows = joined[kind]
            halves = np.split(found.pop(name), [rows], -2)
            found |= {name.replace(kind, n): half for n, half in zip(names, halves, strict=True)}
    return found


@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_each_architecture_is_written_as_llama_cpps_converter_does(name, save, quantize, hf, need):
    save(name)
    path, theirs = quantize(*EXACT), STORED / f"{name}.gguf"
    found, expected = decoded(path, need("gguf")), decoded(theirs, need("gguf"))
    assert found.keys() == expected.keys()
    for key, values in found.items():
        np.testing.assert_allclose(values, expected[key], 1e-6, err_msg=key, strict=True)
    ours, theirs = (gguf_models.contents(each)[0] for each in (path, theirs))
    # The converter writes these wrongly for tiny models, or as llama.cpp overrides them.
    unlike = ("general.", "compress_ratios", "full_attention_interval", "tokenizer.ggml.pre")
    for key in (key for key in ours.keys() & theirs.keys() if not any(map(key.count, unlike))):
        assert ours[key] == theirs[key] or np.allclose(ours[key], theirs[key]), key
    logits = gguf_models.logits(hf.from_pretrained(path))
    np.testing.assert_allclose(logits, np.load(STORED / "logits.npz")[name], atol=2e-2)


@pytest.mark.parametrize("format", GGUF_BITS)
def test_each_format(format, save, quantize, hf):
    """The rows of o_proj and down_proj are no runs of 256, and a head gets 6 bits or more."""
    model = save("qwen2", **WIDE)
    path = quantize("--format", format)
    types, loaded = types_in(path), fb.load_model(path)
    shorter = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}.get(format, "iq4_nl")
    assert types["blk.0.ffn_up.weight"] == types["token_embd.weight"] == format.upper()
    assert types["blk.0.ffn_down.weight"] == (shorter if GGUF_BITS[format][1] else format).upper()
    assert types["output.weight"] == ("Q8_0" if format == "q8_0" else "Q6_K")
    name = "model.layers.0.mlp.up_proj.weight"
    expected = fb.quantize(model.get_parameter(name).detach().numpy(), format, method="search")
    np.testing.assert_array_equal(fb.dequantize(loaded[name]), fb.dequantize(expected))


def divergence(model, original, torch):
    ids = torch.tensor([gguf_models.tokenizer().encode(TEXT)[:200]])
    with torch.no_grad():
        found, exact = (each(ids).logits.log_softmax(-1) for each in (model, original))
    return float((exact.exp() * (exact - found)).sum(-1).mean())


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("llama", "q2_k"),
        ("qwen35", "q4_1"),
        ("lfm2", "q5_0"),
        ("gpt-oss", "iq4_nl"),
        ("glm_flash", "q5_1"),
    ],
)
def test_calibration_lowers_the_divergence(name, format, save, quantize, text, hf, torch):
    model = save(name, **(WIDE if name == "llama" else {}))
    plain, fitted = (
        divergence(hf.from_pretrained(quantize("--format", format, *more)), model, torch)
        for more in ((), ("--calibrate", text))
    )
    assert fitted < 0.8 * plain


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_size_is_met_and_used(calibrate, save, quantize, text, hf, torch, capsys):
    model, found = save("qwen3moe", hidden_size=256, num_hidden_layers=1), []
    for size in (100_000, 150_000):
        path = quantize("--size", f"{size}B", *("--calibrate", text) * calibrate)
        nbytes = sum(each[2].nbytes for each in gguf_models.contents(path)[1].values())
        assert 0.95 * size < nbytes <= size
        assert f"-> {nbytes / 1000:.1f} kB" in capsys.readouterr().out
        found.append(divergence(hf.from_pretrained(path), model, torch))
    assert found[1] < found[0] / 2


def test_the_default_is_a_mix_of_q4_ks_size(save, quantize):
    save("qwen2", **WIDE)
    uniform, path = quantize("--format", "q4_k").stat().st_size, quantize()
    assert 0.97 * uniform < path.stat().st_size < uniform + 512  # tensors are aligned
    types = set(types_in(path).values()) - {"F32"}
    assert len(types) > 2
    assert not types & {"Q2_K", "Q3_K"}


@pytest.mark.parametrize("kind", ["Gemma3", "Gemma4", "Qwen3_5", "Qwen4Moe", "Mistral3"])
def test_a_multimodal_model_gives_its_text_model(
    kind, hf, transformers, quantize, text, capsys, tmp_path
):
    if not hasattr(transformers, f"{kind}Config"):
        pytest.skip("this transformers lacks the model")
    name = {"Gemma4": "gemma4_e", "Qwen3_5": "qwen35", "Qwen4Moe": "qwen4exp"}.get(
        kind, kind.lower()
    )
    inner = gguf_models.model(name, pad_token_id=0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 1, "num_heads": 1, "head_dim": 16, "out_hidden_size": 32}
    vision |= {"num_key_value_heads": 1}
    own = inner.config.to_dict() | ({"model_type": "qwen4_moe_text"} if kind == "Qwen4Moe" else {})
    config = getattr(transformers, f"{kind}Config")(
        text_config=own, vision_config=vision, tie_word_embeddings=True
    )
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    model.get_decoder().load_state_dict(inner.model.state_dict())
    model.save_pretrained(tmp_path / "source")
    gguf_models.tokenizer().save_pretrained(tmp_path / "source")
    found = gguf_models.logits(hf.from_pretrained(quantize(*EXACT)))
    np.testing.assert_allclose(found, gguf_models.logits(model), atol=2e-2)
    assert "Left out, as a GGUF file holds only the text model" in capsys.readouterr().out
    assert "IQ4_NL" in types_in(quantize("--format", "iq4_nl", "--calibrate", text)).values()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"query_pre_attn_scalar": 64, "num_hidden_layers": 2} | gguf_models.WINDOWS),
        ("gpt-oss", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 40}),
        (
            "qwen2",
            {"rope_parameters": gguf_models.YARN | {"attention_factor": 1.5, "beta_fast": 2.0}},
        ),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}}),
        ("deepseek_v3", {"q_lora_rank": None, "qk_nope_head_dim": 16}),
        ("phi3", {"sliding_window": 8}),
    ],
)
def test_settings_that_take_another_form(name, changes, save, quantize, hf):
    model = save(name, **changes)
    found = gguf_models.logits(hf.from_pretrained(quantize(*EXACT)))
    np.testing.assert_allclose(found, gguf_models.logits(model), atol=2e-2)


@pytest.mark.parametrize(("kind", "family"), [("mistral", "llama"), ("phi3", "phi3")])
def test_a_window_that_llama_cpp_lacks_ends_the_context(kind, family, save, quantize, monkeypatch):
    monkeypatch.setitem(gguf_models.MODELS, kind, (kind, {"sliding_window": 64}))
    save(kind)
    assert gguf_models.contents(quantize())[0][f"{family}.context_length"] == 64


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3", {"attention_bias": True}, "no place for 'model.layers.0.self_attn.q_proj.bias'"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "no place for 'model.layers.0.mlp.gate_proj"),
        ("qwen4exp", {"output_gate_type": "silu"}, "output_gate_type is 'silu'"),
        ("qwen4exp", {"output_gate_type": None}, "output_gate_type is None"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping is 5.0"),
        ("gpt-oss", {"swiglu_limit": 3.0}, "swiglu_limit is 3.0"),
        ("glm_flash", {"rope_interleave": False}, "rope_interleave is False"),
        ("lfm2", {"conv_bias": True}, "no place for 'model.layers.0.conv.conv.bias'"),
    ],
)
def test_a_model_that_llama_cpp_would_change_is_refused(
    name, changes, message, save, command, capsys, tmp_path
):
    save(name, **changes)
    assert command() == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        (("--format", "nf4"), "m.gguf", "a GGUF file takes q2_k"),
        (("--format", "q4_k"), "folder", "DST must end in .gguf"),
        (("--blocksize", "64"), "m.gguf", "leave --blocksize out"),
        (("--size", "1kB"), "m.gguf", "the least that this model can take"),
        (("--skip", "nothing"), "m.gguf", "matches no tensor"),
    ],
)
def test_options_that_do_not_suit(options, target, message, save, command, capsys):
    save("llama")
    assert command(*options, target=target) == 1
    assert message in capsys.readouterr().err


def test_other_sources_and_commands_are_refused(transformers, command, capsys, tmp_path):
    sizes = gguf_models.SIZES
    transformers.OlmoForCausalLM(transformers.OlmoConfig(**sizes)).save_pretrained(
        tmp_path / "olmo"
    )
    transformers.LlamaModel(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path / "bare")
    for source, message in (("olmo", "model type 'olmo', only of"), ("bare", "has no head")):
        assert command(source=source) == 1
        assert message in capsys.readouterr().err
    assert main(["dequantize", str(STORED / "llama.gguf"), str(tmp_path / "m.gguf")]) == 1
    assert not (tmp_path / "m.gguf").exists()


def test_the_file_is_whole_or_absent(save, command, quantize, torch, capsys, tmp_path):
    model = save("llama")
    assert command("--dry-run") == 0
    assert not (tmp_path / "m.gguf").exists()
    quantize(target="source/m.gguf")
    before = quantize(target="source/m.gguf").read_bytes()
    assert command(target="source/m.gguf") == 1
    assert command("--force", source="source/m.gguf", target="source/m.gguf") == 1
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "source")
    assert command("--force", target="source/m.gguf") == 1
    assert "'model.layers.1.mlp.down_proj.weight' holds NaN" in capsys.readouterr().err
    assert (tmp_path / "source" / "m.gguf").read_bytes() == before
    assert not [*tmp_path.glob("source/.*")]


def test_skipped_weights_keep_their_dtype(save, quantize, torch, tmp_path):
    save("gpt-oss").to(torch.bfloat16).save_pretrained(tmp_path / "source")
    path = quantize("--skip", "gate_up_proj", "--skip", "o_proj", *EXACT)
    types = types_in(path)
    assert types["blk.0.ffn_up_exps.weight"] == types["blk.0.attn_output.weight"] == "BF16"
    assert (types["blk.0.ffn_down_exps.weight"], types["blk.0.ffn_up_exps.bias"]) == ("Q8_0", "F32")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    np.testing.assert_array_equal(fb.load_model(path)[name], fb.load(tmp_path / "source")[name])


def test_memory_does_not_grow_with_the_layers(save, quantize):
    peaks = []
    for layers in (1, 8):
        save("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=layers)
        quantize("--dry-run", *EXACT)  # so that all is imported
        tracemalloc.start()
        quantize()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 4 * 256 * 1024  # one matrix, of the 21 that were added


def test_a_gguf_file_is_a_source_too(hf, quantize, text):
    path = quantize("--format", "q5_1", "--calibrate", text, source=STORED / "qwen35.gguf")
    found, original = (gguf_models.contents(each)[0] for each in (path, "qwen35"))
    assert all(found[key] == original[key] for key in original if key.startswith("tokenizer."))
    assert types_in(path)["blk.0.ssm_out.weight"] == "Q5_1"


def test_mxfp4_experts_keep_their_values(save, quantize, tmp_path):
    config, tensors = save("gpt-oss").config.to_dict(), fb.load(tmp_path / "source")
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, cols, rows = tensors.pop(name).shape
        arrays, _ = pm.mxfp4(np.random.default_rng(0), (count, rows, cols), ("_blocks", "_scales"))
        arrays["_blocks"] = arrays["_blocks"].reshape(count, rows, -1, 16)
        tensors |= pm.under(name, arrays)
    pm.save(
        tmp_path / "packed",
        tensors,
        {"quant_method": "mxfp4"},
        **config | {"architectures": ["GptOssForCausalLM"]},
    )
    name, path = "model.layers.1.mlp.experts.gate_up_proj", quantize(source="packed")
    found, expected = (fb.load_model(each)[name] for each in (path, tmp_path / "packed"))
    assert found.format == "mxfp4"
    np.testing.assert_array_equal(fb.dequantize(found), fb.dequantize(expected, dtype="float32"))


def pieces(transformers, kind, **options):
    tokens = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    tokens += ["▁", "t", "h", "e", "a", "he", "th", "▁t", "▁the", "▁▁"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("t", "h"), ("▁", "▁")]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return getattr(transformers, kind)(
        {t: n for n, t in enumerate(tokens)}, merges, **roles | options
    )


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [
        ("llama", "LlamaTokenizer", {"model": "llama", "add_space_prefix": True}),
        ("gemma3", "GemmaTokenizer", {"model": "llama", "add_space_prefix": False}),
        ("gemma4_moe", "GemmaTokenizer", {"model": "gemma4", "add_bos_token": True}),
        ("qwen3", "Qwen2Tokenizer", {"model": "gpt2", "pre": "qwen2", "add_bos_token": False}),
        ("qwen35", "Qwen3_5Tokenizer", {"model": "gpt2", "pre": "qwen35"}),
    ],
)
def test_the_tokenizer_comes_along(name, kind, keys, save, quantize, hf, transformers, tmp_path):
    save(name, vocab_size=288)
    if keys["model"] == "gpt2":
        model = json.loads(gguf_models.tokenizer().backend_tokenizer.to_str())["model"]
        tokenizer = getattr(transformers, kind)(model["vocab"], [*map(tuple, model["merges"])])
    else:
        tokenizer = pieces(transformers, kind)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>", "<|observation|>"]})
    tokenizer.chat_template = {"default": gguf_models.TEMPLATE, "tool_use": "tools"}
    tokenizer.save_pretrained(tmp_path / "source")
    ends = [
        tokenizer.eos_token_id,
        *tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"]),
    ]
    (tmp_path / "source" / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    metadata = gguf_models.contents(path := quantize())[0]
    assert {key: metadata[f"tokenizer.ggml.{key}"] for key in keys} == keys
    assert len(metadata["tokenizer.ggml.tokens"]) == 288
    found, words = (
        hf.from_pretrained(path, transformers.AutoTokenizer),
        "the  theme<think>é\n<|user|>the",
    )
    ids = tokenizer(words).input_ids
    assert (found(words).input_ids, found.chat_template) == (ids, tokenizer.chat_template)
    assert found.decode(ids, skip_special_tokens=True) == tokenizer.decode(
        ids, skip_special_tokens=True
    )
    assert set(ends) <= set(hf.from_pretrained(path).generation_config.eos_token_id)


def test_a_tokenizer_that_a_file_cannot_hold(save, command, quantize, need, capsys, tmp_path):
    save("llama")
    tokenizer, tokenizers = gguf_models.tokenizer(), need("tokenizers")
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path / "source")
    assert command() == 1
    assert "cannot hold this model's tokenizer: it would cut" in capsys.readouterr().err
    for path in (tmp_path / "source").glob("tokenizer*"):
        path.unlink()
    assert gguf_models.contents(quantize())[0]["tokenizer.ggml.model"] == "none"
    assert "has no tokenizer" in capsys.readouterr().err
