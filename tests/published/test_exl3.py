"""EXL3 checkpoints, as NumPy writes them from the format's description."""

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
import reference

SHAPE = (256, 384)


def _load(folder, tensors, settings=pm.EXL3, **options):
    return fb.load_model(pm.save(folder, pm.under("w.", tensors), settings), **options)["w.weight"]


@pytest.mark.parametrize(
    ("rate", "codebook"), [(1, "3inst"), (4, "mcg"), (8, "mul1"), (1.5, "mul1"), (3.5, "mul1")]
)
def test_a_layer_computes_exl3s_formula(rate, codebook, backend, tmp_path):
    tensors, w = pm.exl3(np.random.default_rng(0), SHAPE, rate, codebook)
    q = _load(tmp_path, tensors, device=backend.device, like=backend.put(np.zeros(1, np.float32)))
    assert (q.format, q.shape) == ("trellis", SHAPE)
    assert q.nbytes == sum(tensors[key].nbytes for key in ("trellis", "suh", "svh"))
    np.testing.assert_array_equal(backend.get(fb.dequantize(q)), w)

    tiles = reference.tile_levels(tensors["trellis"].view(np.uint32), codebook)
    levels = tiles.transpose(0, 3, 1, 2).reshape(SHAPE[::-1])
    after, before = (np.kron(np.eye(n // 128), reference.hadamard(128) / 128**0.5) for n in SHAPE)
    x = reference.gaussian((3, SHAPE[1]))
    expected = x * tensors["suh"] @ before @ levels @ after * tensors["svh"]
    assert reference.relative_error(backend.get(fb.linear(backend.put(x), q)), expected) < 1e-5


def test_old_files_have_signs_for_scales(tmp_path):
    tensors, w = pm.exl3(np.random.default_rng(1), SHAPE, 2, "3inst", signs=True)
    np.testing.assert_array_equal(fb.dequantize(_load(tmp_path, tensors)), w)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"suh": None}, "'w.suh' is missing"),
        ({"svh": np.ones(128, np.float16)}, r"'w.svh' has shape \(128,\)"),
        ({"mul1": np.array(7, np.int32)}, "multiplier 0x7"),
        ({"mul1": np.zeros(2, np.int32)}, "one integer"),
        ({"mcg": np.array(7, np.int32)}, "two codebooks"),
        ({"trellis": np.zeros((24, 16, 20), np.int16)}, "not 1.25"),
        ({"trellis": np.zeros((24, 16, 144), np.int16)}, "not 9"),
        ({"trellis": np.zeros((24, 12, 48), np.int16)}, "multiples of 128"),
        ({"trellis": np.zeros((24, 16, 48), np.int32)}, "must be I16"),
        ({"signs": np.ones(256, np.float16)}, "tables of embeddings"),
    ],
)
def test_a_damaged_layer_is_refused(changes, message, tmp_path):
    tensors = pm.exl3(np.random.default_rng(2), SHAPE)[0] | changes
    with pytest.raises(fb.FormatError, match=message):
        _load(tmp_path, {key: value for key, value in tensors.items() if value is not None})


@pytest.mark.parametrize(
    ("settings", "message"),
    [(None, "has no quantization_config"), (pm.EXL3 | {"codebook": "mul2"}, "codebook 'mul2'")],
)
def test_a_config_that_does_not_describe_it(settings, message, tmp_path):
    with pytest.raises(fb.FormatError, match=message):
        _load(tmp_path, pm.exl3(np.random.default_rng(3), SHAPE)[0], settings)
