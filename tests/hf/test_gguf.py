"""GGUF files through transformers: each architecture, tokenizers, and what fewbits leaves to it."""

import sys

import fewbits as fb
import gguf_models
import numpy as np
import published_models as pm
import pytest
from fewbits._cli import main
from fewbits._ops.forcing import force_kernel
from gguf_models import STORED


def saved(folder, metadata, tensors):
    (folder / "m.gguf").write_bytes(pm.gguf_bytes(metadata, tensors))
    return folder / "m.gguf"


@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_a_file_of_llama_cpps_converter(name, hf, torch, transformers, torch_device, monkeypatch):
    if gguf_models.MODELS[name][0] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    monkeypatch.setitem(sys.modules, "gguf", None)
    model = hf.from_pretrained(STORED / f"{name}.gguf", dtype="float32", device_map=torch_device)
    assert model.config.model_type == gguf_models.MODELS[name][0]
    with force_kernel("stream" if model.device.type == "cpu" else None):
        found = gguf_models.logits(model)
    np.testing.assert_allclose(found, np.load(STORED / "logits.npz")[name], atol=1e-4)

    kinds = (torch.nn.Linear, torch.nn.Embedding)
    floats = {
        path.split(".")[-1] for path, module in model.named_modules() if type(module) in kinds
    }
    assert floats <= {"kv_b_proj", "shared_expert_gate", "proj"}  # the last two are routers
    stacks = {key for key in model.state_dict() if key.endswith("down_proj")}
    assert stacks <= set(fb._containers.keys.quantized_names(model.state_dict()))
    first = next(p for path, p in model.named_parameters() if "layers.0" in path and "norm" in path)
    model(torch.tensor(gguf_models.TOKENS, device=model.device)).logits.square().sum().backward()
    assert 0 < first.grad.norm() < np.inf


@pytest.mark.parametrize("name", ["qwen4exp", "gpt-oss", "gemma4_moe", "deepseek_v3"])
def test_dequantizing_gives_a_folder_for_transformers(name, transformers, tmp_path):
    if gguf_models.MODELS[name][0] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    assert main(["dequantize", str(STORED / f"{name}.gguf"), str(tmp_path / "floats")]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    expected = np.load(STORED / "logits.npz")[name]
    np.testing.assert_allclose(gguf_models.logits(model), expected, atol=1e-4)


def test_biases_in_one_tensor_are_kept(hf, tmp_path):
    metadata, tensors = gguf_models.contents("glm4moe")
    for layer in (0, 1):
        data = np.concatenate([tensors.pop(f"blk.{layer}.attn_{p}.bias")[2] for p in "qkv"])
        tensors[f"blk.{layer}.attn_qkv.bias"] = 0, (64,), data
    found = gguf_models.logits(hf.from_pretrained(saved(tmp_path, metadata, tensors)))
    np.testing.assert_allclose(found, np.load(STORED / "logits.npz")["glm4moe"], atol=1e-2)


def test_generation_stops_and_suppresses_as_llama_cpp_does(hf, torch, transformers, tmp_path):
    metadata, tensors = gguf_models.contents("llama")
    metadata["tokenizer.ggml.tokens"][260:] = "<|eom_id|>", "<|start_header_id|>"
    metadata["tokenizer.ggml.suppress_tokens"] = [7]
    path = saved(tmp_path, metadata, tensors)
    assert main(["dequantize", str(path), str(tmp_path / "floats")]) == 0
    decoded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    for model in (hf.from_pretrained(path), decoded):
        made = {
            n: model.generate(torch.tensor([[5]]), max_new_tokens=3, sequence_bias={(n,): 1e4})[
                0, 1:
            ]
            for n in (1, 260, 261, 7)
        }
        assert [made[n].tolist() for n in (1, 260, 261)] == [[1], [260], [261] * 3]
        assert 7 not in made[7]


@pytest.mark.parametrize(
    ("device_map", "dtype"),
    [
        (None, "float32"),
        ({"": "cpu", "lm_head": "disk"}, "float32"),
        (0, "bfloat16"),
        ("cuda:0", "bfloat16"),
        ({"model": "cpu", "lm_head": 0}, "bfloat16"),
        ("cuda:1", "float16"),
        ("auto", "float16"),
    ],
)
def test_the_default_dtype_follows_the_oldest_gpu(device_map, dtype, hf, torch, need, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(8, 0), (7, 5)][d.index])
    assert need("fewbits.hf._gguf").default_dtype(device_map) == getattr(torch, dtype)


def test_the_default_dtype_is_used_unless_one_is_given(hf, torch, torch_device):
    path, device = STORED / "llama.gguf", torch.device(torch_device)
    halves = (torch.bfloat16, torch.float16)
    dtype = hf.from_pretrained(path, device_map=device).model.norm.weight.dtype
    assert dtype in ((torch.float32,) if device.type == "cpu" else halves)
    for given in (torch.float32, torch.float16):
        assert hf.from_pretrained(path, device_map=device, dtype=given).dtype == given


PIECES = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "▁ab"]}
PIECES |= {"scores": [0.0] * 3 + [-3.0, -4.0, -5.0, -1.0, -2.0], "token_type": [2, 3, 3] + [1] * 5}
PIECES |= {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}
GEMMA4 = PIECES | {"model": "gemma4", "merges": ["a b", "▁ ab"], "add_space_prefix": False}
BYTES = PIECES | {"model": "gpt2", "pre": "glm4", "merges": ["a b", "Ġ ab"]}
BYTES["tokens"] = [token.replace("▁", "Ġ") for token in PIECES["tokens"]]


@pytest.fixture
def tokenizer_of(hf, transformers, tmp_path):
    def tokenizer_of(words, name="tiny", **options):
        metadata = pm.gguf_metadata() | pm.under("tokenizer.ggml.", words) | {"general.name": name}
        return hf.from_pretrained(
            saved(tmp_path, metadata, {}), transformers.AutoTokenizer, **options
        )

    return tokenizer_of


@pytest.mark.parametrize(
    ("words", "options", "ids"),
    [
        (PIECES, {}, [1, 7, 2, 7]),
        (PIECES, {"add_eos_token": True}, [1, 7, 2, 7, 2]),
        (PIECES, {"add_bos_token": False}, [7, 2, 7]),
        (PIECES, {"legacy": False}, [1, 7, 2, 6]),
        (PIECES, {"add_prefix_space": False}, [1, 6, 2, 6]),
        (PIECES, {"bos_token": "</s>", "add_eos_token": None}, [2, 7, 2, 7]),
        (PIECES | {"add_eos_token": True}, {"add_bos_token": False}, [7, 2, 7, 2]),
        (PIECES | {"metaspace.prepend_scheme": "first"}, {}, [1, 7, 2, 6]),
        (PIECES | {"add_space_prefix": False, "remove_extra_whitespaces": False}, {}, [1, 6, 2, 6]),
        (GEMMA4, {}, [1, 6, 2, 6]),
        (BYTES, {}, [6, 2, 6]),
        (BYTES, {"add_bos_token": True, "add_prefix_space": True}, [1, 7, 2, 7]),
    ],
)
def test_a_tokenizers_keys_and_options(words, options, ids, tokenizer_of, transformers, tmp_path):
    tokenizer = tokenizer_of(words, **options)
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert (each("ab</s>ab").input_ids, len(each)) == (ids, 8)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "NewYork|'s| 12345|你好abc|!|\n"),
        ("smollm", "NewYork|'s| |1|2|3|4|5|你好abc|!|\n"),
        ("lfm2", "NewYork|'s| |123|45|你好abc|!\n"),
        ("qwen35", "NewYork|'s| |1|2|3|4|5|你好abc|!\n"),
        ("pixtral", "New|York|'s| |1|2|3|4|5|你好abc|!\n"),
        ("gpt-4o", "New|York's| |123|45|你好abc|!\n"),
        ("kimi-k2", "New|York's| |123|45|你好|abc|!\n"),
        ("deepseek-v3", "NewYork|'s| |123|45|你好|abc|!\n"),
        ("deepseek-llm", "NewYork|'|s| |12345|你好|abc|!|\n"),
    ],
)
def test_how_text_is_cut_into_words(pre, words, tokenizer_of):
    text, backend = words.replace("|", ""), tokenizer_of(BYTES | {"pre": pre}).backend_tokenizer
    spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:stop] for start, stop in spans) == words


def test_phi_3s_special_tokens_take_the_spaces_after_them(tokenizer_of):
    assert tokenizer_of(PIECES, "Phi-3 Mini")("</s> ab").input_ids == [1, 2, 7]
    assert tokenizer_of(PIECES)("</s> ab").input_ids == [1, 2, 3, 7]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("remove_extra_whitespaces", True),
        ("normalizer.lowercase", True),
        ("precompiled_charsmap", [1]),
    ],
)
def test_a_tokenizers_other_keys_are_refused_by_name(key, value, tokenizer_of):
    with pytest.raises(fb.FormatError, match=f"tokenizer.ggml.{key}"):
        tokenizer_of(PIECES | {key: value})


def test_what_only_transformers_reads_is_left_to_it(hf, transformers, need, tmp_path):
    need("gguf")
    transformers.utils.is_gguf_available.cache_clear()  # other tests hide the package
    metadata, tensors = gguf_models.contents("gemma3")
    metadata = {key.replace("gemma3", "gemma2"): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gemma2", "tokenizer.ggml.pre": "mpt"}
    tensors = {
        name: each for name, each in tensors.items() if name.count("_") < 2 or "post" in name
    }
    path = saved(tmp_path, metadata, tensors)
    own = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    with pytest.warns(UserWarning, match="architecture 'gemma2'.*transformers' own reader"):
        model = hf.from_pretrained(path, transformers.AutoModelForCausalLM)
    np.testing.assert_array_equal(gguf_models.logits(model), gguf_models.logits(own))
    with pytest.warns(UserWarning, match="pre-tokenizer 'mpt'"):
        assert hf.from_pretrained(path, transformers.AutoTokenizer).tokenize("the") == ["the"]
    saved(tmp_path, metadata | {"general.architecture": "rwkv7"}, tensors)
    with pytest.raises(fb.FormatError, match=r"'rwkv7'.*transformers cannot read it either"):
        hf.from_pretrained(path)
