"""Indexing and concatenating never change a decoded value."""

import itertools
import pickle

import fewbits as fb
import format_cases
import numpy as np
import pytest
import reference
from format_cases import FORMATS, random_weight
from reference import assert_same_bits


def _values(q):
    return fb.dequantize(q, dtype="float32")


def _check_cuts(q, get=np.asarray):
    values, length = get(_values(q)), len(q)
    marks = sorted({0, 1, 3, 128, length // 2, length - 1, length} & set(range(length + 1)))
    for start, stop in itertools.combinations_with_replacement(marks, 2):
        assert_same_bits(get(_values(q[start:stop])), values[start:stop])
    for index in (0, 1, -1):
        assert_same_bits(get(_values(q[index])), values[index])
    pieces = [q[start:stop] for start, stop in itertools.pairwise(marks)]
    assert_same_bits(get(_values(fb.concatenate(pieces))), values)
    assert_same_bits(get(_values(fb.concatenate([q, q[:0], q]))), np.concatenate([values] * 2))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format):
    for shape in (260, 256), (3, 130, 256), (7, 46), (5, 3, 7), (512,):
        is_permuted_row = FORMATS[format].permuted and len(shape) == 1
        if format_cases.fits(format, shape[-1]) and not is_permuted_row:
            _check_cuts(random_weight(format, shape))


@pytest.mark.parametrize("format", ["nf4", "dynamic8"])
@pytest.mark.parametrize("shape", [(300, 256), (4, 128, 128), (301, 99), (40001,)], ids=str)
def test_nested_scales(format, shape):
    _check_cuts(fb.quantize(reference.varied(shape), format, blocksize=64, nested=True))


def test_every_array_library(place):
    _check_cuts(fb.quantize(place.put(reference.varied((9, 33))), nested=True), place.get)
    _check_cuts(place.hold(random_weight("mlx_bfloat16", (3, 5, 64)).to_dict("w")), place.get)


def test_a_cut_between_runs_shares_memory_and_keeps_its_keys():
    q = fb.quantize(reference.varied((4, 128, 128)), nested=True)
    assert np.shares_memory(q[2].codes, q.codes)
    assert "w.nested_absmax" in q[2].to_dict("w")
    assert "w.quant_state.bitsandbytes__nf4" in q[2][5:9].to_dict("w")


def test_a_cut_inside_a_block_is_saved_and_pickled(tmp_path):
    q = fb.quantize(reference.varied((9, 33)), nested=True)[3:8]
    fb.save(tmp_path / "w.safetensors", {"w": q})
    for restored in fb.load(tmp_path / "w.safetensors")["w"], pickle.loads(pickle.dumps(q)):
        assert_same_bits(_values(restored), _values(q))


def test_blocksizes_and_nesting_may_differ():
    w = reference.varied((6, 128))
    tensors = [fb.quantize(w, blocksize=128, nested=True), fb.quantize(w, blocksize=32)]
    assert_same_bits(_values(fb.concatenate(tensors)), np.concatenate([*map(_values, tensors)]))


def test_it_is_a_sequence_that_is_always_true():
    q = fb.quantize(reference.varied((3, 2, 64)))
    assert (len(q), q.ndim, [entry.shape for entry in q]) == (3, 3, [(2, 64)] * 3)
    assert q[np.int64(1)].shape == (2, 64)
    assert q[2:1].shape == (0, 2, 64)
    assert q[:0]
    assert q[0][0][0]
    with pytest.raises(TypeError, match="no length"):
        len(q[0][0][0])


@pytest.mark.parametrize(
    ("index", "error"),
    [(3, IndexError), (-4, IndexError), (slice(0, 3, 2), ValueError)]
    + [(index, TypeError) for index in (1.0, True, None, (0, 1), [0], np.arange(2), slice("a"))],
)
def test_a_wrong_index(index, error):
    with pytest.raises(error):
        fb.quantize(reference.varied((3, 64)))[index]


def test_tensors_that_cannot_be_joined():
    w = reference.varied((4, 128))
    q, table = fb.quantize(w), np.linspace(-1, 1, 256)
    for tensors, message in [
        ([], "is empty"),
        ([q, fb.quantize(w, "fp4")], r"tensors\[1\] has the format fp4"),
        ([q, fb.quantize(w[:, :64])], r"other sizes \(64,\)"),
        ([q, fb.quantize(w.astype(np.float16))], "dtype float16"),
        ([q[0][0]], "no first axis"),
        ([fb.quantize(w, "dynamic8", table=t) for t in (None, table)], "other tables"),
        ([random_weight(name, w.shape) for name in ("int4", "gptq")], "zero_points of one"),
        ([random_weight("gptq_act_order", w.shape, seed=n) for n in (0, 1)], "columns differently"),
    ]:
        with pytest.raises(ValueError, match=message):
            fb.concatenate(tensors)
    for wrong in q, [q, w]:
        with pytest.raises(TypeError, match="concatenate: tensors"):
            fb.concatenate(wrong)
