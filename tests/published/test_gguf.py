"""A GGUF file as a model: its names, shards and config."""

import json

import fewbits as fb
import gguf_models
import numpy as np
import published_models as pm
import pytest
from fewbits._cli import main
from fewbits._containers.published.gguf import TYPES
from fewbits._files.gguf_reader import GgufCheckpoint
from gguf_models import STORED


@pytest.fixture
def model():
    return pm.tiny_gguf(np.random.default_rng(0))


def values(path):
    return {
        name: fb.dequantize(w) if isinstance(w, fb.QuantizedTensor) else w
        for name, w in fb.load_model(path).items()
    }


def test_names_and_llamas_order_of_rows(model, tmp_path):
    (tmp_path / "blob").write_bytes(
        pm.gguf_bytes(model[0] | {"general.alignment": 64}, model[1], 64)
    )
    found = values(tmp_path / "blob")
    assert found["model.layers.0.mlp.experts.gate_up_proj"].shape == (2, 6, 32)
    rows = np.arange(64)
    places = 32 * (rows // 32) + rows % 2 * 16 + rows % 32 // 2
    np.testing.assert_array_equal(found["model.layers.0.self_attn.q_proj.bias"][places], rows)


def test_any_shard_names_the_whole_model(model, tmp_path):
    metadata, tensors = model
    (tmp_path / "whole").write_bytes(pm.gguf_bytes(metadata, tensors))
    paths = [tmp_path / f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    for number, (path, names) in enumerate(
        zip(paths, ([], [*tensors][:4], [*tensors][4:]), strict=True)
    ):
        split = {"split.no": number, "split.count": 3, "split.tensors.count": len(tensors)}
        pairs = split if number else metadata | split
        path.write_bytes(pm.gguf_bytes(pairs, {name: tensors[name] for name in names}))
    for path in (*paths, tmp_path):
        np.testing.assert_equal(values(path), values(tmp_path / "whole"))
    (tmp_path / "other.gguf").touch()
    with pytest.raises(fb.FormatError, match=r"2 GGUF models.*name the one"):
        fb.load_model(tmp_path)
    paths[1].unlink()
    with pytest.raises(fb.FormatError, match=r"00002-of-00003.gguf is missing \(1 of 3"):
        fb.load_model(paths[0])


def divisors(rope, size):
    """Llama 3's scaling, as its paper's code has it."""
    lengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    ramp = ((rope["original_max_position_embeddings"] / lengths - low) / (high - low)).clip(0, 1)
    return 1 / (ramp + (1 - ramp) / rope["factor"])


@pytest.mark.parametrize("size", [4, 8, 16, 128])
@pytest.mark.parametrize(("length", "low", "high"), [(8192, 1, 4), (256, 1, 4), (1000, 2, 32)])
def test_llama_3s_scaling_is_recovered_from_its_tensor(size, length, low, high, model, tmp_path):
    rope = {"rope_theta": 5e5, "factor": 32, "original_max_position_embeddings": length}
    rope |= {"low_freq_factor": low, "high_freq_factor": high}
    tensors = {"token_embd.weight": model[1]["token_embd.weight"]}
    tensors["rope_freqs.weight"] = pm.floats(divisors(rope, size))
    metadata = pm.gguf_metadata(attention__key_length=size, rope__freq_base=5e5)
    (tmp_path / "m.gguf").write_bytes(pm.gguf_bytes(metadata, tensors))
    found = GgufCheckpoint(str(tmp_path / "m.gguf")).config["rope_parameters"]
    np.testing.assert_allclose(divisors(found, size), divisors(rope, size), rtol=1e-4)


def test_inspect(model, tmp_path, capsys):
    path = tmp_path / "m.gguf"
    path.write_bytes(pm.gguf_bytes(*model))
    assert main(["inspect", str(path)]) == 0
    assert "q4_k/32 of float32" in capsys.readouterr().out
    model[1]["token_embd.weight"][2][3, :2] = 0, 0x7C
    path.write_bytes(pm.gguf_bytes(*model))
    assert main(["inspect", "--json", str(path)]) == 1
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert "'model.embed_tokens.weight' has scales or codes that are NaN or infinite" in problem


def saved(folder, metadata, tensors):
    (folder / "m.gguf").write_bytes(pm.gguf_bytes(metadata, tensors))
    return folder / "m.gguf"


def alone(tensor, folder):
    """As it decodes by itself."""
    path = saved(
        folder,
        pm.gguf_metadata(),
        {"token_embd.weight": (tensor[0], (1, int(np.prod(tensor[1]))), tensor[2])},
    )
    return values(path)["model.embed_tokens.weight"].reshape(tensor[1])


def decoded_by_the_book(kind, data):
    """The types that the gguf package cannot decode."""
    if kind == "F8_E4M3":
        return data.view(pm.E4M3).astype(np.float32)
    scales, bits = (
        np.float32(data[:, :2].copy().view("f2")),
        np.unpackbits(data[:, 2:], 1, None, "little"),
    )
    codes = 2.0 * bits if kind == "Q1_0" else bits[:, ::2] + 2.0 * bits[:, 1::2]
    return scales * (codes - 1)


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_decodes_exactly_and_keeps_its_size(kind, need, tmp_path):
    tensor = number, shape, data = pm.blocks(np.random.default_rng(0), kind, (256, 1024))
    if number > 40:
        expected = decoded_by_the_book(kind, data)
    else:
        expected = need("gguf").dequantize(data, need("gguf").GGMLQuantizationType(number))
    path = saved(tmp_path, pm.gguf_metadata(), {"token_embd.weight": tensor})
    q = fb.load_model(path)["model.embed_tokens.weight"]
    assert sum(part.nbytes for part in q._parts.values()) == q.nbytes
    assert q.nbytes <= (1.25 if kind == "TQ1_0" else 1.06) * data.nbytes
    np.testing.assert_array_equal(fb.dequantize(q), expected.reshape(shape))
    if kind == "MXFP4":  # its random scales reach infinity
        return
    x = np.random.default_rng(1).normal(size=(3, 1024)).astype(np.float32)
    exact = x.astype(np.float64) @ expected.reshape(shape).T
    assert np.linalg.norm(fb.linear(x, q) - exact) < 1e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_a_second_factor_for_each_expert(kind, model, tmp_path):
    tensor, factors = pm.blocks(np.random.default_rng(0), kind, (2, 3, 64)), np.array([0.5, 4])
    model[1]["blk.0.ffn_down_exps.weight"] = tensor
    model[1]["blk.0.ffn_down_exps.scale"] = pm.floats(factors)
    model[1]["blk.0.ffn_down_exps.input_scale"] = pm.floats(factors)
    found = values(saved(tmp_path, *model))["model.layers.0.mlp.experts.down_proj"]
    np.testing.assert_array_equal(found, alone(tensor, tmp_path) * factors[:, None, None])


PAIRS = [
    ("Q4_K", "Q6_K"),
    ("Q4_K", "Q5_K"),
    ("Q2_K", "Q8_0"),
    ("IQ4_XS", "IQ3_S"),
    ("Q5_1", "Q4_0"),
]
PAIRS += [("MXFP4", "IQ1_M"), ("TQ2_0", "Q3_K"), ("IQ2_S", "IQ2_S"), ("NVFP4", "Q4_K")]


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_experts_of_one_layer_in_different_types(kinds, model, tmp_path):
    halves = [pm.blocks(np.random.default_rng(n), kinds[n], (2, 3, 512)) for n in (0, 1)]
    if kinds[0] == "MXFP4":
        halves[0][2][:, 0] %= 200
    model[1].update(
        zip(("blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"), halves, strict=True)
    )
    found = fb.load_model(saved(tmp_path, *model))["model.layers.0.mlp.experts.gate_up_proj"]
    assert isinstance(found, fb.QuantizedTensor) == (kinds[0] != "NVFP4")
    expected = np.concatenate([alone(half, tmp_path) for half in halves], 1)
    np.testing.assert_array_equal(found if kinds[0] == "NVFP4" else fb.dequantize(found), expected)


def test_a_mixture_of_types_is_multiplied_packed(model, tmp_path):
    rng = np.random.default_rng(0)
    for half, kind in (("gate", "Q4_K"), ("up", "Q6_K")):
        model[1][f"blk.0.ffn_{half}_exps.weight"] = pm.blocks(rng, kind, (2, 16, 512))
    q = fb.load_model(saved(tmp_path, *model))["model.layers.0.mlp.experts.gate_up_proj"]
    x = rng.normal(size=(5, 512)).astype(np.float32)
    exact = np.einsum("mk,mnk->mn", x, fb.dequantize(q)[[0, 0, 1, 1, 1]], dtype=np.float64)
    assert np.linalg.norm(fb.grouped_linear(x, q, [0, 2, 5]) - exact) < 1e-3 * np.linalg.norm(exact)
    assert q.nbytes * 8 / np.prod(q.shape) < 9.3


def test_experts_stored_one_by_one(model, tmp_path):
    expected, (metadata, tensors) = values(saved(tmp_path, *model)), model
    for half in ("gate", "up"):
        number, shape, data = tensors.pop(f"blk.0.ffn_{half}_exps.weight")
        for n, own in enumerate(np.split(data, 2)):
            tensors[f"blk.0.ffn_{half}.{n}.weight"] = number, shape[1:], own
    np.testing.assert_equal(values(saved(tmp_path, metadata, tensors)), expected)
    del tensors["blk.0.ffn_up.0.weight"]
    with pytest.raises(fb.FormatError, match=r"some of the experts of 'blk\.0\.ffn_up_exps"):
        fb.load_model(saved(tmp_path, metadata, tensors))


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "IQ2_XXS", "TQ2_0", "NVFP4", "F8_E4M3"]
)
def test_a_delta_nets_columns_move_packed(kind, tmp_path):
    metadata, tensors = gguf_models.contents("qwen35")
    metadata |= {"qwen35.ssm.inner_size": 512}
    tensor = pm.blocks(np.random.default_rng(0), kind, (3, 512))
    tensors = {name: each for name, each in tensors.items() if not name.startswith("blk.0.")}
    path = saved(tmp_path, metadata, tensors | {"blk.0.ssm_out.weight": tensor})
    found = fb.dequantize(fb.load_model(path)["model.layers.0.linear_attn.out_proj.weight"])
    expected = alone(tensor, tmp_path).reshape(3, 2, 2, 128).swapaxes(1, 2)
    np.testing.assert_array_equal(found, expected.reshape(3, 512))


@pytest.mark.parametrize("name", ["llama", "qwen35", "glm4moe", "gemma4_e"])
def test_q_k_and_v_in_one_tensor(name, tmp_path):
    (metadata, tensors), expected = gguf_models.contents(name), values(STORED / f"{name}.gguf")
    for ending in ("weight", "bias")[: 1 + (name == "glm4moe")]:
        three = [tensors.pop(f"blk.1.attn_{part}.{ending}") for part in "qkv"]
        shape = sum(each[1][0] for each in three), *three[0][1][1:]
        data = np.concatenate([each[2] for each in three])
        tensors[f"blk.1.attn_qkv.{ending}"] = three[0][0], shape, data
    np.testing.assert_equal(values(saved(tmp_path, metadata, tensors)), expected)


@pytest.mark.parametrize("name", ["qwen35", "glm4moe", "glm_flash"])
def test_draft_layers_are_skipped(name, tmp_path):
    metadata, tensors = gguf_models.contents(name)
    family = metadata["general.architecture"]
    metadata |= {f"{family}.block_count": 3, f"{family}.nextn_predict_layers": 1}
    tensors |= {f"blk.2.{n}.weight": pm.floats(np.ones(32)) for n in ("nextn.enorm", "attn_norm")}
    path = saved(tmp_path, metadata, tensors)
    np.testing.assert_equal(values(path), values(STORED / f"{name}.gguf"))
    assert config_of(path) == config_of(STORED / f"{name}.gguf")


def config_of(path):
    with GgufCheckpoint(str(path)) as file:
        return file.config


YARN = {"rope__scaling__type": "yarn", "rope__scaling__factor": 4.0}
GROWTH = 1 + 0.1 * np.log(4)


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"rope__scaling__factor": 4.0}, {"rope_type": "linear", "factor": 4}),
        ({"rope__scale_linear": 2.0}, {"rope_type": "linear", "factor": 2}),
        ({"rope__scaling__factor": 4.0, "rope__scaling__type": "none"}, {"rope_type": "default"}),
        (YARN, {"original_max_position_embeddings": 128, "truncate": True}),
        (YARN | {"rope__scaling__attn_factor": 0.5}, {"attention_factor": 0.5 * GROWTH}),
        (YARN | {"rope__scaling__yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        (YARN | {"rope__scaling__yarn_beta_fast": 8.0}, {"beta_fast": 8}),
        (YARN | {"rope__scaling__yarn_truncate": False}, {"truncate": False}),
        (
            {"rope__scaling__yarn_beta_fast": 8.0, "vision__block_count": 2},
            {"rope_type": "default"},
        ),
        (
            {"attention__causal": True, "pooling_type": 1, "expert_count": 0},
            {"rope_type": "default"},
        ),
    ],
)
def test_ropes_keys_are_honoured(keys, rope, model, tmp_path):
    path = saved(tmp_path, pm.gguf_metadata(**keys) | {"maker.version": "2"}, model[1])
    found = config_of(path)["rope_parameters"]
    assert {name: found[name] for name in rope} == pytest.approx(rope)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "llama.attention.causal", False),
        ("llama", "llama.attention.sliding_window", 8),
        ("llama", "llama.attention.value_length", 8),
        ("llama", "llama.logit_scale", 0.5),
        ("llama", "llama.a_key_of_next_year", 1),
        ("llama", "prism.hadamard.version", 1),
        ("qwen3", "qwen3.rope.scaling.attn_factor", 2.0),
        ("qwen3", "qwen3.rope.scaling.alpha", 2.0),
        ("qwen3", "qwen3.rope.scaling.type", "longrope"),
        ("qwen3", "qwen3.rope.dimension_sections", [2, 3, 3, 0]),
        ("qwen2", "qwen2.rope.scaling.yarn_ext_factor", 0.5),
        ("qwen2", "qwen2.rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3moe", "qwen3moe.expert_weights_norm", False),
        ("qwen3moe", "qwen3moe.expert_used_count", [1, 2]),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma4_e", "gemma4.feed_forward_length", [32, 64, 64, 64]),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 5.0),
        ("deepseek_v2", "deepseek2.expert_weights_norm", True),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1),
        ("glm4moe", "glm4moe.expert_gating_func", 1),
        ("lfm2", "lfm2.attention.sliding_window", 8),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(name, key, value, tmp_path):
    metadata, tensors = gguf_models.contents(name)
    with pytest.raises(fb.FormatError, match=key):
        fb.load_model(saved(tmp_path, metadata | {key: value}, tensors))


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"], ["<|begin_of_text|>"]),
        (["<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|file_sep|>"], ["<|im_start|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<|endoftext|>", "<|end|>", "</s>"], ["<|user|>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["</s>"]),
    ],
)
def test_every_token_that_ends_a_turn(ends, others, model, tmp_path):
    words = {"tokens": others + ends[::-1], "eos_token_id": len(others + ends) - 1}
    tensors = {"token_embd.weight": pm.floats(np.ones((8, 64)))}
    path = saved(tmp_path, pm.gguf_metadata() | pm.under("tokenizer.ggml.", words), tensors)
    found = [words["tokens"][n] for n in config_of(path)["eos_token_id"]]
    assert (found[0], sorted(found)) == (ends[0], sorted(ends))
