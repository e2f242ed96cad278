"""Each key of a quantization_config is honoured, known to be harmless, or refused by name."""

import copy

import fewbits as fb
import numpy as np
import published_models as pm
import pytest

ONE_OF_EACH = ["gptq-4", "awq", "round-v1", "ct-4", "modelopt-nvfp4", "fp8-block", "mlx-4"]


@pytest.fixture
def load(tmp_path):
    """Checks the values of a case's layer under changed settings, and returns all its tensors."""

    def load(case, changes=(), drop=(), more=()):
        settings, _, write = pm.CASES[case]
        tensors, expected = write(np.random.default_rng(0), (32, 64))
        settings = {k: v for k, v in (settings | dict(changes)).items() if k not in drop}
        loaded = fb.load_model(pm.save(tmp_path, pm.under("w.", tensors) | dict(more), settings))
        np.testing.assert_array_equal(fb.dequantize(loaded["w.weight"], dtype="float32"), expected)
        return loaded

    return load


def groups_with(where, **changes):
    groups = copy.deepcopy(pm.CASES["ct-4"][0]["config_groups"])
    (groups["group_0"]["weights"] if where == "weights" else groups["group_0"]).update(changes)
    return {"config_groups": groups}


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_an_unknown_key_is_refused_unless_it_is_off(case, load):
    for value in (True, 3, "fast", [0.5], {"smoothing": 0.5}):
        with pytest.raises(fb.FormatError, match="the setting 'smoothing'"):
            load(case, {"smoothing": value})
    for value in (None, False, "", [], {}):
        load(case, {"smoothing": value})


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("round-v1", {"spinquant_config": {"r1": True}}, "spinquant_config, which rotates"),
        ("round-v1", {"rotation_config": {"algorithm": "hadamard"}}, "rotation_config"),
        ("round-v1", {"extra_config": {"w": {"rotation_config": {"a": 1}}}}, "rotation_config"),
        ("round-v1", {"extra_config": {"w": {"data_type": "mx_fp"}}}, "'mx_fp'"),
        ("round-v1", {"super_bits": 6}, "'super_bits'"),
        ("gptq-4", {"rotation_configs": [{"algorithm": "spinquant"}]}, "rotation_configs"),
        ("gptq-4", {"adapter": {"name": "lora", "rank": 8}}, "'adapter'"),
        ("gptq-4", {"dynamic": {".*": {"format": "gptq_v2"}}}, "'format'"),
        ("awq", {"rotation": "hadamard"}, "rotation"),
        ("awq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("ct-4", {"moe_sparsity_config": {"keep": 2}}, "moe_sparsity_config"),
        ("ct-4", groups_with("weights", sub_block_structure=[2, 2]), "sub_block_structure"),
        ("ct-4", groups_with("scheme", codebook="e8"), "'codebook'"),
        (
            "modelopt-mixed",
            {"quantized_layers": {"w": {"quant_algo": "FP8", "packing": "x"}}},
            "packing",
        ),
        ("modelopt-nvfp4", {"has_zero_point": True}, "has_zero_point"),
        ("modelopt-nvfp4", {"group_size": 32}, "disagrees"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ("mlx-4", {"w": {"bits": 4, "group_size": 32, "hadamard": True}}, "'hadamard'"),
    ],
)
def test_what_changes_the_numbers_is_refused(case, changes, message, load):
    with pytest.raises(fb.FormatError, match=message):
        load(case, changes)


@pytest.mark.parametrize(
    ("case", "changes", "drop"),
    [
        ("round-v1", {}, ["packing_format"]),
        ("round-v1", {"backend": "auto"}, ["packing_format"]),
        ("round-v1", {"backend": "auto_round:gptq:exllamav2"}, ["packing_format"]),
        ("round-v2", {"backend": "auto_round:exllamav2"}, ["packing_format"]),
        ("round-v1", {"packing_format": "auto_round:gptq", "quant_method": "auto_round"}, []),
        ("round-v2", {"packing_format": "auto_round:gptqmodel", "iters": 200}, []),
        ("round-awq", {"packing_format": "auto_round:awq"}, []),
        ("round-v1", {"extra_config": {"head": {"bits": 16, "data_type": "float"}}}, []),
        ("gptq-4", {"checkpoint_format": "FORMAT.GPTQ", "quant_method": "GPTQ"}, []),
        (
            "gptq-4",
            {"wbits": 4, "groupsize": 32, "pack_dtype": "torch.int32"},
            ["bits", "group_size"],
        ),
        ("gptq-4", {"damp_percent": 0.1, "meta": {"quantizer": ["x"]}, "use_exllama": True}, []),
        ("gptq-sym", {"checkpoint_format": "gptq_v2"}, []),
        ("awq", {"w_bit": 4, "q_group_size": 32, "zero_point": True}, ["bits", "group_size"]),
        ("ct-4", {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}, []),
        (
            "ct-4",
            {"quant_method": "compressed_tensors", "transform_config": {"config_groups": {}}},
            [],
        ),
        ("ct-4", groups_with("weights", strategy="GROUP", type="INT", observer="mse"), []),
        ("ct-4", {"quantization_config": pm.CASES["ct-4"][0], "version": "0.4"}, ["config_groups"]),
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4", "quant_algo": "nvfp4"}, []),
        (
            "ct-fp8-channel",
            {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
            ["format", "config_groups"],
        ),
        ("fp8-block", {"fmt": "float8_e4m3fn", "ignored_layers": ["head"]}, []),
        ("mlx-4", {"model.layers.0.w": True, "model.layers.1.w": False}, []),
    ],
)
def test_other_spellings_give_the_same_values(case, changes, drop, load):
    load(case, changes, drop)


def test_only_the_scales_of_activations_are_dropped(load):
    names = ["w.input_scale", "altup.correct_output_scale", "self_attn.k_scale"]
    more = dict.fromkeys(names, np.ones(1, np.float32))
    assert set(load("ct-4", more=more)) == {"w.weight", *names[1:]}
    assert set(load("ct-4", {"kv_cache_scheme": {"num_bits": 8}}, more=more)) == {
        "w.weight",
        names[1],
    }


def test_modelopts_nvfp4_in_blocks_of_32(tmp_path):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(16, size=(8, 64)), rng.uniform(1, 9, (8, 2)).astype(pm.E4M3)
    tensors = {"weight": pm.stream(codes, 4, "u1"), "weight_scale": scales}
    tensors["weight_scale_2"] = np.array(0.25, np.float32)
    settings = {"quant_method": "modelopt", "quant_algo": "W4A8_NVFP4_FP8", "group_size": 32}
    q = fb.load_model(pm.save(tmp_path, pm.under("w.", tensors), settings))["w.weight"]
    expected = pm.E2M1[codes] * np.float32(scales).repeat(32, 1) / 4
    np.testing.assert_array_equal(fb.dequantize(q), expected)


@pytest.mark.parametrize(("bits", "format"), [((2, 4), "uint4"), ((3, 8), "uint8")])
def test_halves_of_a_stack_in_different_formats(bits, format, tmp_path):
    rng, settings, tensors, halves = np.random.default_rng(0), {"bits": 4, "group_size": 32}, {}, []
    for name, width, group in zip(("gate", "up"), bits, (32, 64), strict=True):
        layer, values = pm.mlx(rng, (3, 8, 64), width, group)
        settings[f"mlp.switch_mlp.{name}_proj"] = {"bits": width, "group_size": group}
        tensors |= pm.under(f"mlp.switch_mlp.{name}_proj.", layer)
        halves.append(values)
    q = fb.load_model(pm.save(tmp_path, tensors, settings))["mlp.experts.gate_up_proj"]
    assert (q.format, q.blocksize) == (format, 32)
    np.testing.assert_allclose(fb.dequantize(q), np.concatenate(halves, 1), atol=2e-8)
