"""Checkpoints whose tensors lie otherwise than transformers saves them."""

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
import tiny_architectures as tiny
from fewbits._cli import main
from fewbits._containers import keys

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MLX = pm.CASES["mlx-8"][0]


def of_any_width(rng, shape):
    return pm.gptq(rng, shape, bits=rng.choice([2, 4, 8]), group=rng.choice([16, 32]))


CASES = {name: (settings, write) for name, (settings, _, write) in pm.CASES.items()} | {
    "nf4": (NF4, tiny.as_bitsandbytes("nf4", nested=True)),
    "llm-int8": ({"load_in_8bit": True}, tiny.as_bitsandbytes("int8")),
    "mixed": (
        pm.CASES["gptq-4"][0] | {"dynamic": {"a": {"bits": 8}, "b": {"bits": 2, "group_size": 16}}},
        of_any_width,
    ),
}


@pytest.fixture
def check(hf, transformers, error, tmp_path):
    """It loads, saves and decodes as the model that it stands for. Returns the packed names."""

    def check(model, tensors, settings, device="cpu"):
        folder, expected = tiny.save(tmp_path / "in", model, tensors, settings), tiny.logits(model)
        loaded = hf.from_pretrained(folder, dtype="float32", device_map=device)
        assert error(tiny.logits(loaded), expected) < 1e-3
        loaded.save_pretrained(tmp_path / "saved")
        again = hf.from_pretrained(tmp_path / "saved", device_map=device)
        assert tiny.logits(again).equal(tiny.logits(loaded))
        for name in ("in", "saved"):
            assert main(["dequantize", str(tmp_path / name), str(tmp_path / f"{name}-floats")]) == 0
            floats, info = hf.from_pretrained(tmp_path / f"{name}-floats", output_loading_info=True)
            assert not any(info.values())
            assert error(tiny.logits(floats), expected) < 1e-5
        return keys.quantized_names(loaded.state_dict())

    return check


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        *((kind, "ct-fp8-channel") for kind in ("gemma4_text", "qwen3_vl_moe", "mixtral")),
        *(("gpt_oss", case) for case in ("modelopt-nvfp4", "fp8-block", "nf4")),
        *(("qwen3_moe", case) for case in ("nf4", "llm-int8", "mixed")),
        ("gemma4_text", "awq"),
        ("llama4_text", "ct-4"),
    ],
)
def test_experts_stored_one_by_one(kind, case, check, torch_device):
    (settings, write), model = CASES[case], tiny.make(kind)
    packed = check(model, tiny.one_by_one(model, tiny.packing(write)), settings, torch_device)
    assert len(packed) == 4
    assert all(".experts." in name for name in packed)


def test_a_stack_with_one_expert_in_floats_keeps_its_values(check):
    (settings, write), model = CASES["ct-4"], tiny.make("gemma4_text")
    pack = tiny.packing(write)

    def but_one(layer, weight):
        is_kept = layer.endswith("0.experts.1.up_proj")
        return {f"{layer}.weight": weight} if is_kept else pack(layer, weight)

    with pytest.warns(UserWarning, match="gate_up_proj.*decoded to floats"):
        assert len(check(model, tiny.one_by_one(model, but_one), settings)) == 3


def test_an_expert_that_is_missing(hf, tmp_path):
    (settings, write), model = CASES["ct-4"], tiny.make("gemma4_text")
    tensors = tiny.one_by_one(model, tiny.packing(write))
    tensors = {key: value for key, value in tensors.items() if ".1.up_proj" not in key}
    with pytest.raises(fb.FormatError, match=r"experts of .*gate_up_proj.* are missing"):
        hf.from_pretrained(tiny.save(tmp_path, model, tensors, settings))


def test_stacks_that_transformers_transposes_stay_packed(check, torch):
    model, rng = tiny.make("qwen3_vl_moe"), np.random.default_rng(0)
    tensors = model.state_dict()
    for name in [name for name in tensors if ".experts." in name]:
        each = [pm.fp8(rng, expert.T.shape, (32, 32)) for expert in tensors[name]]
        tensors[name].copy_(torch.from_numpy(np.stack([values.T for _, values in each])))
        for ending, key in (("", "weight"), ("_scale_inv", "weight_scale")):
            tensors[name + ending] = np.stack([layer[key] for layer, _ in each])
    assert len(check(model, tensors, {"quant_method": "fp8", "weight_block_size": [32, 32]})) == 4


@pytest.mark.filterwarnings("ignore:fewbits.*kv_b_proj.*decoded to floats")
@pytest.mark.parametrize(
    ("kind", "has_towers"),
    [
        *((kind, False) for kind in ("lfm2", "qwen3_next", "gemma4_text", "deepseek_v3")),
        *((kind, False) for kind in ("qwen3_5", "gemma3", "qwen3_vl_moe")),
        *((kind, True) for kind in ("qwen3_5", "gemma3")),
    ],
)
def test_mlx(kind, has_towers, hf, check, torch_device, tmp_path):
    model = tiny.make(kind)
    packed = check(model, tiny.as_mlx(model, has_towers), MLX, torch_device)
    assert any("embed_tokens" in name for name in packed)
    loaded = hf.from_pretrained(tmp_path / "in").state_dict()
    towers = {name: value for name, value in model.state_dict().items() if ".vis" in name}
    assert [loaded[name].equal(towers[name]) for name in towers if name in loaded] == [True] * (
        len(towers) * has_towers
    )


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("falcon_h1", "", "", "MLX's falcon_h1, whose converter changes"),
        ("llama", "mlp.up_proj", "mlp.w3", "needs .*up_proj.* no use for .*mlp.w3"),
        ("llama", "1.input_layernorm.weight", "1.mlp.up_proj.global_scale", "global_scale"),
    ],
)
def test_what_cannot_be_undone_is_refused(kind, old, new, message, hf, tmp_path, capsys):
    model = tiny.make(kind)
    tensors = {key.replace(old, new): value for key, value in tiny.as_mlx(model).items()}
    folder = tiny.save(tmp_path / "in", model, tensors, MLX)
    with pytest.raises(fb.FormatError, match=message):
        hf.from_pretrained(folder, ignore_mismatched_sizes=True)
    assert main(["dequantize", str(folder), str(tmp_path / "out")]) == 1
    assert not (tmp_path / "out").exists()


def test_a_further_tensor_of_a_quantized_layer_is_refused(hf, tmp_path):
    model = tiny.make("llama")
    tensors = tiny.as_mlx(model) | {"model.layers.0.mlp.up_proj.lora_A.weight": np.ones((2, 64))}
    with pytest.raises(fb.FormatError, match=r"a further tensor.*lora_A"):
        hf.from_pretrained(tiny.save(tmp_path, model, tensors, MLX))
