"""Descriptions: their text, their rules, and the published formats that they stand for."""

import json
import pickle

import fewbits as fb
import numpy as np
import pytest
from fewbits import _tensor
from fewbits._formats.layout import Layout
from fewbits._formats.levels import dynamic_map
from fewbits._formats.widening import wide_layout
from format_cases import FORMATS, random_weight
from reference import assert_same_bits

FLOAT32 = np.dtype(np.float32)
V = np.uint8([0x10, 0x32, 0xA8, 0xFC])


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_survives_text_keys_files_and_pickles(format, tmp_path):
    q = random_weight(format, (2, 3, 256), "float16")
    assert Layout.from_text(q._layout.to_text()) == q._layout
    fb.save(tmp_path / "w.safetensors", {"w": q})
    (loaded,) = fb.load(tmp_path / "w.safetensors").values()
    keyed = fb.QuantizedTensor.from_dict(q.to_dict("w"), "w")
    for restored in loaded, keyed, pickle.loads(pickle.dumps(q)):
        assert restored._layout == q._layout
        assert_same_bits(fb.dequantize(restored), fb.dequantize(q))


def test_a_text_of_version_1_keeps_its_meaning():
    text = (
        '{"version":1,"shape":[2,256],"dtype":"float16","name":"q6_k","codes":"int8",'
        '"scales":"int8","blocksize":16,"nested":"float16","nested_blocksize":16}'
    )
    assert Layout.from_text(text) == wide_layout(Layout("q6_k", (2, 256), np.dtype(np.float16)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade fewbits"),
        ({"rotated": True}, "rotated"),
        ({"codes": "e5m2"}, "codes is 'e5m2'"),
        ({"levels": [0.0]}, "16 levels"),
        ({"width": 3}, "other codes none"),
        ({"codes": "planes", "width": 4, "levels": [0, 1]}, "planes have a width of"),
        ({"codes": "planes", "width": 5, "levels": [0, 2]}, "count from zero or around it"),
        ({"codes": "iq2_s"}, "each block of 256"),
        ({"scales": "uint4"}, "belong to planes"),
        ({"levels": 3}, "description"),
        ({"gain": float("nan")}, "gain is nan"),
        ({"blocksize": -1}, "blocksize is -1"),
        ({"mins": True}, "not both"),
        ({"flat": True}, "know nothing of rows"),
        ({"shape": [4, 63]}, "multiple of 2"),
        ({"shape": [2**40, 2**40]}, "beyond the limit"),
        ({"shape": [8, 64]}, "has shape"),
        ({"name": "a b"}, "short word"),
    ],
)
def test_a_damaged_description_is_refused(changes, message):
    stored = random_weight("gptq_act_order", (4, 64)).to_dict("w")
    key = "w.quant_state.fewbits__layout"
    text = json.dumps(json.loads(stored[key].tobytes()) | changes)
    with pytest.raises(fb.FormatError, match=message):
        fb.QuantizedTensor.from_dict(stored | {key: np.frombuffer(text.encode(), np.uint8)}, "w")


def test_stored_positions_must_be_a_permutation():
    stored = random_weight("gptq_act_order", (4, 64)).to_dict("w")
    with pytest.raises(fb.FormatError, match="each column once"):
        fb.QuantizedTensor.from_dict(stored | {"w.positions": np.zeros(64, np.int32)}, "w")


@pytest.mark.parametrize(
    ("format", "parts", "values"),
    [
        ("int4", {"scales": 0.5}, [-4, -3.5, -3, -2.5, 0, 1, 2, 3.5]),
        ("gptq", {"scales": 0.5, "zero_points": 3 - 8}, [-1.5, -1, -0.5, 0, 2.5, 3.5, 4.5, 6]),
        ("uint4", {"scales": -0.5, "mins": 3}, [3, 2.5, 2, 1.5, -1, -2, -3, -4.5]),
        ("block_int8", {"scales": 0.5}, [8, 25, -44, -2]),
        ("mxfp4", {"scales": 0x80}, [0, 1, 2, 3, -0.0, -2, -4, -12]),
        ("nvfp4", {"scales": 0x44, "nested_scales": 2}, [0, 3, 6, 9, -0.0, -6, -12, -36]),
        (
            "nvfp4_divided",
            {"scales": 0x44, "nested_scales": 2},
            [0, 0.75, 1.5, 2.25, -0.0, -1.5, -3, -9],
        ),
        ("fp8", {"scales": 2}, [0.0625, 1.25, -0.5, -768]),
        ("mxfp8", {"scales": 0x7E}, [0.015625, 0.3125, -0.125, -192]),
    ],
)
def test_what_the_formats_own_tools_decode(format, parts, values):
    layout = Layout(FORMATS[format], (1, len(values)), FLOAT32)
    arrays = {name: np.array([value], layout.parts()[name][1]) for name, value in parts.items()}
    q = _tensor.from_parts(layout, arrays | {"codes": V})
    assert_same_bits(fb.dequantize(q), np.float32([values]))


def test_the_kernels_have_the_dynamic_map(backend):
    stored = backend.stored(fb.quantize(backend.put(np.ones(4, np.float32)), "dynamic8"))
    assert_same_bits(stored["w.quant_map"], dynamic_map(signed=True))
