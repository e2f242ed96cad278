"""Every published layout decodes to what its specification says, on every backend."""

import hashlib
import json
import pathlib

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
from fewbits._containers.published.recipe import Field, Gather
from fewbits._ops import repack

STORED = pathlib.Path(__file__).parents[1] / "stored" / "published"
LAYERS = json.loads((STORED / "layers.json").read_text())
V = np.frombuffer(bytes.fromhex("1032a8fc"), np.uint8)


def decoded(path, name="w.weight"):
    return fb.dequantize(fb.load_model(path)[name], dtype="float32")


def placed(path, place):
    return fb.load_model(path, device=place.device, like=place.put(np.zeros(1, np.float32)))


@pytest.mark.parametrize("case", pm.CASES)
def test_a_layout_decodes_exactly(case, backend, tmp_path):
    settings, format, write = pm.CASES[case]
    tensors, expected = write(np.random.default_rng(1), (160, 96))
    bias = np.arange(160, dtype=np.float32)
    pm.save(tmp_path, pm.under("w.", tensors | {"bias": bias}), settings, dtype="float16")
    weights = placed(tmp_path, backend)
    assert sorted(weights) == ["w.bias", "w.weight"]
    q = weights["w.weight"]
    assert (q.format, q.dtype, q.device) == (format, np.float16, backend.device)
    np.testing.assert_array_equal(backend.get(fb.dequantize(q, dtype="float32")), expected)
    np.testing.assert_array_equal(backend.get(weights["w.bias"]), bias)


@pytest.mark.parametrize("case", ["gptq-3-v2-act-order", "ct-nvfp4", "fp8-block"])
def test_every_array_library_can_hold_a_model(case, place, tmp_path):
    settings, _, write = pm.CASES[case]
    tensors, expected = write(np.random.default_rng(2), (32, 64))
    q = placed(pm.save(tmp_path, pm.under("w.", tensors), settings), place)["w.weight"]
    np.testing.assert_array_equal(place.get(fb.dequantize(q)), expected)


def test_jax_can_hold_a_model(jax, tmp_path):
    settings, _, write = pm.CASES["gptq-4-v2-act-order"]
    tensors, expected = write(np.random.default_rng(2), (32, 64))
    pm.save(tmp_path, pm.under("w.", tensors), settings)
    q = fb.load_model(tmp_path, like=jax.device_put(0.0, jax.devices("cpu")[0]))["w.weight"]
    assert isinstance(q.codes, jax.Array)
    np.testing.assert_array_equal(fb.dequantize(q), expected)


def test_rows_of_compressed_tensors_may_end_inside_a_word(tmp_path):
    tensors, expected = pm.packed(np.random.default_rng(3), (5, 44), sym=False)
    pm.save(tmp_path, pm.under("w.", tensors), pm.CASES["ct-4-asym-act-order"][0])
    np.testing.assert_array_equal(decoded(tmp_path), expected)


def test_symmetric_weights_hold_no_zero_points(tmp_path):
    tensors, _ = pm.gptq(np.random.default_rng(3), (64, 128), sym=True)
    pm.save(tmp_path, pm.under("w.", tensors), pm.CASES["gptq-4"][0])
    assert fb.load_model(tmp_path)["w.weight"].nbytes == 64 * 128 // 2 + 2 * 64 * 4


@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_the_real_tools_wrote(name, backend, tmp_path):
    """Each is 32 outputs cut from a model that gave its tool's logits, and a digest of them."""
    stored = fb.load(STORED / "layers.safetensors")
    own = {key.partition("/")[2]: v for key, v in stored.items() if key.startswith(f"{name}/")}
    (q,) = placed(pm.save(tmp_path, own, LAYERS[name]["quantization_config"]), backend).values()
    values = backend.get(fb.dequantize(q)) + np.float32(0)  # without -0
    assert hashlib.sha256(values.tobytes()).hexdigest() == LAYERS[name]["sha256"]


def tiled(data, shape, dtype):
    """The bytes, over and over."""
    data = np.frombuffer(bytes.fromhex(data), np.uint8) if isinstance(data, str) else data
    return (
        np.resize(data, int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
    )


def half(shape):
    return np.full(shape, 0.5, np.float16)


GPTQ = {"qweight": tiled(V, (4, 32), "i4"), "qzeros": tiled("77", (1, 4), "i4")}
GPTQ["scales"] = half((1, 32))
THREE_BITS = {
    "qweight": np.repeat(tiled("88c6fa88c7", (3, 1), "i4"), 32, 1),
    "qzeros": pm.stream(np.full((1, 32), 4), 3),
    "scales": half((1, 32)),
}
CT = {"weight_packed": tiled(V, (8, 4), "i4"), "weight_scale": half((8, 1))}
CT["weight_shape"] = np.array([8, 32])
NIBBLES, NV_SCALES = tiled(V, (1, 16), "u1"), tiled("44", (1, 2), pm.E4M3)
TWO = np.float32([2])
VECTORS = [
    ("gptq-4", GPTQ, [-4, -3.5, -3, -2.5, 0, 1, 2, 3.5]),
    ("round-v2", GPTQ, [-3.5, -3, -2.5, -2, 0.5, 1.5, 2.5, 4]),
    (
        "gptq-3-v2-act-order",
        THREE_BITS | {"g_idx": np.zeros(32, np.int32)},
        [-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, -2, -1.5, 1, -0.5],
    ),
    (
        "awq",
        {"qweight": tiled(V, (32, 1), "i4"), "qzeros": tiled("88888788", (1, 1), "i4")}
        | {"scales": half((1, 8))},
        [[-4], [0.5], [-3.5], [1], [-3], [2], [-2.5], [3.5]],
    ),
    ("ct-4", CT, [-4, -3.5, -3, -2.5, 0, 1, 2, 3.5]),
    (
        "ct-4-asym-act-order",
        CT | {"weight_zero_point": tiled("33", (1, 1), "i4")},
        [-1.5, -1, -0.5, 0, 2.5, 3.5, 4.5, 6],
    ),
    ("ct-8", CT | {"weight_packed": tiled(V, (8, 8), "i4")}, [-56, -39, 20, 62]),
    ("ct-w8a8", {"weight": tiled(V, (2, 4), "i1"), "weight_scale": half((2, 1))}, [8, 25, -44, -2]),
    (
        "mlx-4",
        {"weight": tiled(V, (1, 4), "u4"), "scales": -half((1, 1)), "biases": 6 * half((1, 1))},
        [3, 2.5, 2, 1.5, -1, -2, -3, -4.5],
    ),
    (
        "ct-mxfp4",
        {"weight_packed": NIBBLES, "weight_scale": tiled("80", (1, 1), "u1")},
        [0, 1, 2, 3, 0, -2, -4, -12],
    ),
    (
        "ct-nvfp4",
        {"weight_packed": NIBBLES, "weight_scale": NV_SCALES, "weight_global_scale": TWO},
        [0, 0.75, 1.5, 2.25, 0, -1.5, -3, -9],
    ),
    (
        "modelopt-nvfp4",
        {"weight": NIBBLES, "weight_scale": NV_SCALES, "weight_scale_2": TWO.reshape(())},
        [0, 3, 6, 9, 0, -6, -12, -36],
    ),
    (
        "modelopt-fp8",
        {"weight": tiled("1032a8fc017e", (1, 6), pm.E4M3), "weight_scale": TWO},
        [0.0625, 1.25, -0.5, -768, 0.00390625, 896],
    ),
    (
        "mxfp8",
        {"weight": tiled(V, (1, 32), pm.E4M3), "weight_scale_inv": tiled("7e", (1, 1), "u1")},
        [0.015625, 0.3125, -0.125, -192],
    ),
]


@pytest.mark.parametrize(("case", "tensors", "values"), VECTORS, ids=[v[0] for v in VECTORS])
def test_the_tools_own_vectors(case, tensors, values, tmp_path):
    values = np.atleast_2d(values)
    found = decoded(pm.save(tmp_path, pm.under("w.", tensors), pm.CASES[case][0]))
    np.testing.assert_array_equal(found[: len(values), : values.shape[1]], values)


def test_gpt_oss_gives_stacks_of_outputs_by_inputs(tmp_path):
    tensors, expected = pm.mxfp4(np.random.default_rng(4), (3, 10, 64), ("_blocks", "_scales"))
    tensors["_blocks"] = tensors["_blocks"].reshape(3, 10, 2, 16)
    pm.save(tmp_path, pm.under("experts.down_proj", tensors), {"quant_method": "mxfp4"})
    np.testing.assert_array_equal(decoded(tmp_path, "experts.down_proj"), expected)


def test_mlx_overrides_a_layer_by_name_and_stacks_its_experts(tmp_path):
    rng, tensors, expected = np.random.default_rng(5), {}, {}
    for name, shape, bits in (("gate_proj", (3, 8, 64), 4), ("up_proj", (3, 8, 64), 4)):
        layer, expected[name] = pm.mlx(rng, shape, bits)
        tensors |= pm.under(f"mlp.switch_mlp.{name}.", layer)
    router, expected["gate"] = pm.mlx(rng, (3, 64), 2, 64)  # of the same shapes as 4 bits in 32
    settings = pm.CASES["mlx-4"][0] | {"mlp.gate": {"bits": 2, "group_size": 64}}
    pm.save(tmp_path, tensors | pm.under("mlp.gate.", router), None, quantization=settings)
    both = np.concatenate([expected["gate_proj"], expected["up_proj"]], axis=1)
    np.testing.assert_array_equal(decoded(tmp_path, "mlp.experts.gate_up_proj"), both)
    np.testing.assert_array_equal(decoded(tmp_path, "mlp.gate.weight"), expected["gate"])


@pytest.mark.parametrize(
    ("case", "file", "text"),
    [
        ("gptq-4", "quantize_config.json", '{"bits": 4, "group_size": 32}'),
        ("awq", "quant_config.json", '{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}'),
        ("modelopt-fp8", "hf_quant_config.json", '{"quantization": {"quant_algo": "FP8"}}'),
    ],
)
def test_older_tools_keep_their_settings_in_another_file(case, file, text, tmp_path):
    tensors, expected = pm.CASES[case][2](np.random.default_rng(6), (32, 64))
    (pm.save(tmp_path, pm.under("w.", tensors), None) / file).write_text(text)
    np.testing.assert_array_equal(decoded(tmp_path), expected)


def test_floats_and_bitsandbytes_weights_load_as_they_do_with_load(tmp_path):
    w = np.random.default_rng(7).normal(size=(4, 64)).astype(np.float32)
    q = fb.quantize(w, "int8")
    weights = fb.load_model(pm.save(tmp_path, {"a.weight": q, "b.weight": w}, None))
    np.testing.assert_array_equal(fb.dequantize(weights["a.weight"]), fb.dequantize(q))
    np.testing.assert_array_equal(weights["b.weight"], w)


GGUF_VECTORS = {
    "Q4_0": ([-7, 1, -1, 1], -23),
    "Q4_1": ([4.5, 8.5, 1.5, 14.5], 259),
    "Q5_0": ([10, -1, -2, -10], -22),
    "Q5_1": ([2.5, 14.5, 0.5, 2.5], 527),
    "Q8_0": ([113, -71, -72, 70], -246),
    "IQ4_NL": ([-104, 13, -10, 13], -350),
    "MXFP4": ([12, 1, 3, 0], 12),
    "Q2_K": ([0, 12.5, -7, -2, 6], 1951),
    "Q3_K": ([0, -5, 18, -54, 62], 1010),
    "Q4_K": ([159, 119, 42, 4, 122], 56412),
    "Q5_K": ([279, 39, 136, 379, 626], 117624),
    "Q6_K": ([1177, 702, 1017, -1560, -1062], -26241),
    "IQ4_XS": ([996, -156, -9, -1456, -390], -23728),
}
EMBEDDING = "model.embed_tokens.weight"


def gguf_of(tensor, folder):
    path = folder / "model.gguf"
    path.write_bytes(pm.gguf_bytes(pm.gguf_metadata(), {"token_embd.weight": tensor}))
    return path


@pytest.mark.parametrize("kind", pm.GGUF_TYPES)
def test_ggmls_own_vectors(kind, backend, tmp_path):
    number, weights, nbytes, halves = pm.GGUF_TYPES[kind]
    at = np.arange(nbytes)
    block = np.uint8((7 * at**2 + 37 * at + 11) % 251)
    for start, high in zip(halves, (0x3C, 0x38), strict=False):
        block[start : start + 2] = 0, high
    if kind == "MXFP4":
        block[0] = 0x80
    q = placed(gguf_of((number, (3, 2 * weights), np.tile(block, 6)), tmp_path), backend)[EMBEDDING]
    shown, total = GGUF_VECTORS[kind]
    for values in backend.get(fb.dequantize(q)).reshape(6, weights):
        assert values[[0, 1, 16, 31] if weights == 32 else [0, 17, 100, 165, 255]].tolist() == shown
        assert values.sum() == total


@pytest.mark.sanitizer
@pytest.mark.parametrize("length", [70, 48])
@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_repacking_gathers_any_fields(bits, length, backend):
    rng = np.random.default_rng(bits)
    shape, order = (2, 3, length), rng.permutation(length).astype(np.int32)
    for width, stride, given in [(3, 11, order), (3, 3, None), (4, 24, None), (bits - 1, 13, None)]:
        fields = (Field(width, (1201, 3, stride), 5), Field(3, (8, 0, 8), 2, shift=1))
        end = 1201 + 2 * 3 + (length - 1) * stride + 5 + width  # so that no byte is spare
        source = rng.integers(256, size=-(-end // 8), dtype=np.uint8)
        number, expected = int.from_bytes(source.tobytes(), "little"), []
        for *outer, last in np.ndindex(shape):
            index, total = (*outer, last if given is None else order[last]), -9
            for size, strides, start, shift in fields:
                total += (number >> int(start + np.dot(index, strides)) & 2**size - 1) << shift
            expected.append(total % 2**bits)
        found = repack.gather(backend.put(source), Gather(shape, bits, fields, -9, given))
        np.testing.assert_array_equal(backend.get(found), pm.stream(expected, bits, "u1"))


@pytest.mark.parametrize("field", [Field(9, (8,)), Field(8, (-8,), 24), Field(8, (2**62,))])
def test_repacking_refuses_fields_outside_the_source(field):
    with pytest.raises((fb.BackendError, ValueError), match="outside the source"):
        repack.gather(np.zeros(4, np.uint8), Gather((4,), 8, (field,)))
