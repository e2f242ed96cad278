"""One rank's share of a published weight has the weight's values, and needs only its own bytes."""

import itertools

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
from fewbits import _arrays
from fewbits._files import models, shares
from fewbits._files.pinned import PinnedFile
from gguf_models import STORED


@pytest.fixture
def sizes(monkeypatch):
    """Of each piece that is read from a file."""
    found, read = [], PinnedFile.read_into

    def counting(file, data, pieces):
        found.extend(stop - start for _, start, stop in pieces)
        read(file, data, pieces)

    monkeypatch.setattr(PinnedFile, "read_into", counting)
    return found


def opened(path):
    return models.Model.of(models.open_checkpoint(str(path)), str(path))


def check(model, name, picks, sizes):
    """Returns the part of the weight's bytes that was read."""
    experts = model.experts_of(name)
    sizes.clear()
    whole = fb.dequantize(model.read(name), dtype="float32")
    total = sum(sizes)
    shares.require(model, experts, whole.ndim, picks)
    sizes.clear()
    q, left = shares.read(model, name, experts, whole.ndim, picks, "cpu", _arrays.NUMPY)
    found = fb.dequantize(q, dtype="float32")
    for axis, entries in picks.items():
        whole = whole.take(entries, axis)
        found = found.take(entries, axis) if axis in left else found
    np.testing.assert_array_equal(found, whole)
    return sum(sizes) / total


@pytest.mark.parametrize("case", pm.CASES)
def test_every_layout(case, sizes, tmp_path):
    settings, _, write = pm.CASES[case]
    tall, wide = (4096, 256), (32, 16384)
    for axis, shape in enumerate((tall, wide)):
        tensors = pm.under("w.", write(np.random.default_rng(1), shape)[0])
        model, size = opened(pm.save(tmp_path / str(axis), tensors, settings)), shape[axis]
        if axis and "positions" in model.recipes["w.weight"].parts:
            with pytest.raises(ValueError, match="reordered columns"):
                check(model, "w.weight", {axis: np.arange(size // 2)}, sizes)
            continue
        for start in (0, size // 2):
            assert check(model, "w.weight", {axis: start + np.arange(size // 2)}, sizes) < 0.56
        check(model, "w.weight", {axis: np.r_[128:256, 1024:1152]}, sizes)
        if not axis:
            check(model, "w.weight", {axis: np.arange(3, 50)}, sizes)


@pytest.mark.parametrize("kind", [*pm.GGUF_TYPES, "IQ1_M", "IQ2_XS", "TQ2_0", "Q1_0"])
def test_ggufs_types(kind, sizes, tmp_path):
    rng = np.random.default_rng(0)
    metadata, tensors = pm.tiny_gguf(rng)
    for projection in ("gate", "up"):
        shape = (2, 8, 8192)
        tensors[f"blk.0.ffn_{projection}_exps.weight"] = pm.blocks(rng, kind, shape)
    (tmp_path / "model.gguf").write_bytes(pm.gguf_bytes(metadata, tensors))
    model, name = opened(tmp_path / "model.gguf"), "model.layers.0.mlp.experts.gate_up_proj"
    for picks in ({0: np.r_[1]}, {1: np.r_[4:8, 12:16]}, {2: np.r_[4096:8192]}):
        assert check(model, name, picks, sizes) < 0.56
    check(model, name, {0: np.r_[1], 1: np.r_[:4, 8:12], 2: np.r_[256:768]}, sizes)
    with pytest.raises(ValueError, match="only at multiples of"):
        check(model, name, {2: np.r_[:24]}, sizes)


@pytest.mark.parametrize("file", ["llama", "gpt-oss", "qwen35moe", "phi3"])
def test_tensors_whose_rows_gguf_has_moved(file, sizes):
    model = opened(STORED / f"{file}.gguf")
    names = [name for name in model if model.is_packed(name)]
    assert names
    for name, second in itertools.product(names, (0, 1)):
        for axis, size in enumerate(model.shape_of(name)[:-1]):
            check(model, name, {axis: second * (size // 2) + np.arange(size // 2)}, sizes)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_that_are_stored_one_by_one(kind, sizes, tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    for expert, projection in itertools.product(range(4), ("gate", "up")):
        stem = f"mlp.experts.{expert}.{projection}_proj."
        tensors |= pm.under(stem, pm.packed(rng, (64, 256), sym=True)[0])
    model = opened(pm.save(tmp_path, tensors, pm.CASES["ct-4"][0], model_type=kind))
    ((name, experts),) = model.unstacked().items()
    model.stack(name, experts)
    rows = np.r_[64:128] if kind == "gpt_oss" else np.r_[32:64, 96:128]
    assert check(model, name, {0: np.r_[2:4]}, sizes) == 0.5
    assert check(model, name, {1: rows}, sizes) == 0.5
    check(model, name, {0: np.r_[3], 1: np.r_[1:9], 2: np.r_[128:256]}, sizes)
