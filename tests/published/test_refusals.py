"""What fewbits does not read, and what is damaged, is refused by name."""

import struct
import tracemalloc

import fewbits as fb
import fuzz_published
import numpy as np
import published_models as pm
import pytest


def layer(case):
    settings, _, write = pm.CASES[case]
    return settings, write(np.random.default_rng(0), (32, 64))[0]


def refused(path, message):
    with pytest.raises(fb.FormatError, match=message):
        fb.load_model(path)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq-4", {"checkpoint_format": "marlin"}, "'marlin'. Use the model's plain GPTQ"),
        ("gptq-4", {"format": "bitblas"}, "'bitblas'"),
        ("gptq-4", {"checkpoint_format": "gptq_p"}, "'gptq_p'"),
        ("gptq-4", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq-4", {"dynamic": {".*": {"bits": 5}}}, "GPTQ of 5 bits"),
        ("gptq-4", {"bits": "4"}, "bits must be an integer"),
        ("gptq-4", {"bits": 8}, "disagrees.*'w.qzeros' has 4 bits.*says 8 bits"),
        ("gptq-4", {"group_size": 128}, "disagrees.*2 groups.*groups of 128"),
        ("gptq-4", {"quant_method": "awq"}, "disagrees.*'w.qweight'"),
        ("gptq-4", {"quant_method": "fp8"}, "'w.q.*' is part of a quantized weight"),
        ("gptq-4", {"quant_method": "hqq"}, "quant_method 'hqq'. It reads bitsandbytes, gptq"),
        ("round-v1", {"quant_method": "gptq", "desc_act": True}, "'w.g_idx' is missing"),
        ("round-v1", {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ("awq", {"version": "gemv"}, "'gemv'"),
        ("awq", {"version": "gemv_fast"}, "'gemv_fast'"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq'"),
        ("awq", {"quant_method": "gptq", "version": None}, "'w.scales' has shape"),
        ("ct-4", {"transform_config": {"a": 1}}, "transform_config"),
        ("ct-4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct-4", {"format": "marlin-24"}, "'marlin-24'"),
        ("ct-4", pm.CASES["ct-8"][0], "disagrees.*4 bits for each weight"),
        ("ct-4", pm.CASES["ct-channel"][0], "disagrees.*a scale for each row"),
        ("ct-4", pm.CASES["ct-4-asym-act-order"][0], "'w.weight_zero_point' is missing"),
        ("ct-nvfp4", pm.CASES["ct-mxfp4"][0], "disagrees.*groups of 32"),
        ("ct-fp8-tensor", pm.CASES["ct-4"][0], "disagrees.*float8 codes.*int4"),
        ("fp8-ue8m0", {"weight_block_size": [16, 16]}, "disagrees.*blocks of 16 x 16"),
        ("fp8-block", {"weight_block_size": [0, 128]}, "two positive integers"),
        ("fp8-block", {"fmt": "e5m2"}, "'e5m2'"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, "disagrees.*F8_E4M3 codes.*NVFP4"),
        ("mlx-4", {"bits": 8}, "disagrees.*8 bits in groups of 32"),
        ("mlx-4", {"mode": "ternary"}, "'ternary'"),
    ],
)
def test_settings(case, changes, message, tmp_path):
    settings, tensors = layer(case)
    refused(pm.save(tmp_path, pm.under("w.", tensors), settings | changes), message)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq-4", {"g_idx": np.full(64, 2, np.int32)}, "runs from 2 to 2, but the groups are"),
        ("gptq-4", {"g_idx": np.full(64, -1, np.int32)}, "runs from -1"),
        ("gptq-4", {"g_idx": np.zeros(64, np.int32)}, "each group 32 columns"),
        ("gptq-4", {"g_idx": np.zeros(63, np.int32)}, r"must have \(64,\)"),
        ("gptq-4", {"qweight": None}, "'w.qweight' is missing"),
        ("gptq-4", {"weight": np.zeros((32, 64), np.float16)}, "stored twice"),
        (
            "awq",
            {"act.scales": np.ones(32, np.float16)},
            "'w.act.scales', which must scale the inputs",
        ),
        ("ct-4", {"weight_shape": np.array([32, 2**40])}, "its codes do not fit"),
        ("ct-3", {"weight_packed": np.zeros((32, 7), np.int32)}, "padded.*0.20 or later"),
        ("ct-nvfp4", {"weight_global_scale": None}, "'w.weight_global_scale' is missing"),
        ("ct-w8a8", {"weight": np.zeros((32, 64), np.float16)}, "save_compressed=True"),
        ("modelopt-fp8", {"pre_quant_scale": np.ones(64, np.int8)}, "pre_quant_scale"),
        ("fp8-block", {"weight_scale_inv": None}, "'w.weight' is part of a quantized weight"),
        ("fp8-block", {"weight": np.zeros((32, 64), "float8_e5m2")}, "F8_E5M2"),
        ("mlx-4", {"biases": None}, "'w.biases' is missing"),
    ],
)
def test_tensors(case, changes, message, tmp_path):
    settings, tensors = layer(case)
    tensors = {key: value for key, value in (tensors | changes).items() if value is not None}
    refused(pm.save(tmp_path, pm.under("w.", tensors), settings), message)


def test_a_config_without_settings_and_settings_without_weights(tmp_path):
    settings, tensors = layer("gptq-4")
    refused(pm.save(tmp_path, pm.under("w.", tensors), None), "has no quantization_config")
    floats = {"w.weight": np.zeros((2, 2), np.float32)}
    refused(pm.save(tmp_path, floats, settings), "says gptq, but none is stored so")


def array(kind, count, items=b""):
    return 9, struct.pack("<IQ", kind, count) + items


@pytest.mark.parametrize(
    ("pairs", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'. It reads llama, qwen2"),
        ({}, {"output.weight": (15, (1, 256), np.zeros(66))}, "Q8_K.*'output.weight'.*Q4_K_M"),
        ({}, {"output.weight": (99, (1, 256), np.zeros(66))}, r"\(99\)"),
        ({}, {"output.weight": (12, (2, 128), np.zeros(66))}, "whole blocks of Q4_K"),
        ({}, {"output.weight": (0, (2**40, 2**40), np.zeros(1))}, "'output.weight' needs"),
        ({}, {"output.weight": (0, (1,) * 5, np.zeros(1))}, "5 dimensions.*limit is 4"),
        ({}, {"output.weight": (0, (64,), np.zeros(1)), "x": pm.floats(np.ones(99))}, "overlaps"),
        ({}, {"blk.0.ssm_a.weight": pm.floats(np.ones(2))}, "a tensor 'blk.0.ssm_a.weight'"),
        ({}, {"blk.1.ffn_norm.weight": pm.floats(np.ones(2))}, "beyond the metadata's block_count"),
        ({}, {"rope_freqs.weight": pm.floats(np.arange(16.0, 0, -1))}, "other than Llama 3's"),
        ({"llama.attention.key_length": 16}, {}, "2 heads of 16|must hold 8 float32"),
        ({"llama.block_count": 2**30}, {}, "block_count is 1073741824"),
        ({"llama.embedding_length": "wide"}, {}, "embedding_length must be an integer"),
        ({"llama.rope.dimension_count": 8}, {}, "rotate 8 of a head's 32"),
        ({"general.alignment": 48}, {}, "no power of two"),
        ({"split.count": 2, "split.no": 1}, {}, "shard 2 of 2, but is not named so"),
        ({"x": (8, struct.pack("<Q", 2**60))}, {}, "runs past its end"),
        ({"x": array(6, 2**60)}, {}, "runs past its end"),
        ({"x": array(8, 2**60)}, {}, "limit is 4194304"),
        ({"x": [[[[[1]]]]]}, {}, "nested deeper than the limit of 4"),
        ({"x": (13, b"")}, {}, "unknown type 13"),
    ],
)
def test_gguf(pairs, tensors, message, tmp_path):
    metadata, stored = pm.tiny_gguf(np.random.default_rng(0))
    (tmp_path / "a.gguf").write_bytes(pm.gguf_bytes(metadata | pairs, stored | tensors))
    tracemalloc.start()
    try:
        refused(tmp_path, message)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"", "not a whole GGUF file"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0), "tensors, but the limit is 65536"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40), "pairs of metadata, but the limit"),
    ],
)
def test_the_start_of_a_gguf_file(start, message, tmp_path):
    (tmp_path / "a.gguf").write_bytes(start)
    refused(tmp_path / "a.gguf", message)


@pytest.mark.parametrize("reader", fuzz_published.READERS)
def test_fuzzing(reader, tmp_path):
    outcomes = [fuzz_published.check(reader, seed, tmp_path) for seed in range(100)]
    assert set(outcomes) == {"loaded", "refused"}
