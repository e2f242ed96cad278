"""Interchange with the bitsandbytes package, which is only ever called."""

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits import _arrays
from places import Place
from reference import DTYPES, assert_same_bits

HOST = Place("cpu", "torch", "cpu")
SHAPES = [(96, 128), (33, 65), (3, 5, 7), (300, 256)]

pytestmark = [
    pytest.mark.parametrize("format", ["nf4", "fp4"]),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]


@pytest.fixture(autouse=True)
def _without_compiling(torch):
    """bitsandbytes would compile its quantizer for each shape, which takes seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def _assert_same_values(place, q, theirs):
    """Equal, except for the sign of zero and where a float32 value lies exactly between two
    float16 ones: bitsandbytes' AVX-512 decoder rounds those away from zero, not to even."""
    ours = np.float32(place.get(fb.dequantize(q)))
    exact, theirs = place.get(fb.dequantize(q, dtype="float32")), np.float32(theirs)
    is_tie = (q.dtype == np.float16) & (exact - ours == theirs - exact) & (abs(theirs) > abs(ours))
    np.testing.assert_array_equal(ours[~is_tie], theirs[~is_tie])


def _theirs(bnb, w, format, **options):
    codes, state = bnb.functional.quantize_4bit(HOST.put(w), quant_type=format, **options)
    keys = {"w": codes} | {f"w.{key}": part for key, part in state.as_dict(packed=True).items()}
    decoded = HOST.get(bnb.functional.dequantize_4bit(codes, state))
    return {key: _arrays.to_numpy(part) for key, part in keys.items()}, decoded


def test_same_keys_and_bytes(backend, bnb, format, dtype):
    for shape, blocksize in zip(SHAPES * 2, [64] * 4 + [32, 128, 4096, 512], strict=True):
        w = reference.varied(shape, dtype)
        theirs, _ = _theirs(bnb, w, format, blocksize=blocksize)
        ours = backend.stored(fb.quantize(backend.put(w), format, blocksize=blocksize))
        assert sorted(ours) == sorted(theirs)
        for key, array in ours.items():
            assert_same_bits(array, theirs[key])


@pytest.mark.parametrize("nested", [False, True])
def test_each_decodes_the_other(backend, bnb, format, dtype, nested):
    for shape in SHAPES:
        w = reference.varied(shape, dtype)
        theirs, decoded = _theirs(bnb, w, format, compress_statistics=nested)
        _assert_same_values(backend, backend.hold(theirs), decoded)

        q = fb.quantize(backend.put(w), format, nested=nested)
        ours = {key: HOST.put(array) for key, array in backend.stored(q).items()}
        assert sorted(ours) == sorted(theirs)
        codes = ours.pop("w")
        state = bnb.functional.QuantState.from_dict(ours, codes.device)
        _assert_same_values(backend, q, HOST.get(bnb.functional.dequantize_4bit(codes, state)))


def test_codes_stored_as_floats(bnb, torch, format, dtype):
    w = reference.varied((96, 128))
    theirs, decoded = _theirs(bnb, w, format, quant_storage=getattr(torch, dtype.name))
    assert theirs["w"].dtype == dtype
    np.testing.assert_array_equal(HOST.get(fb.dequantize(HOST.hold(theirs))), decoded)
