"""A GGUF file as a model: its names, shards and config."""

import json

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
from fewbits._cli import main
from fewbits._files.gguf_reader import GgufCheckpoint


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
