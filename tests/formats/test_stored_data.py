"""Checkpoints: what is written, what is accepted, and how damage is reported."""

import json
import os
import struct

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits._files import safetensors_file
from reference import FORMATS, assert_same_bits

W = reference.varied((48, 64), "bfloat16")
NESTED = fb.quantize(W, nested=True)
STATE = "w.quant_state.bitsandbytes__nf4"


def text(value):
    return np.frombuffer(value if isinstance(value, bytes) else json.dumps(value).encode(), "u1")


def stored(q=NESTED, changes=(), **state):
    tensors = q.to_dict("w")
    if state:
        (key,) = (key for key in tensors if ".quant_state." in key)
        merged = reference.state_of(tensors) | state
        tensors[key] = text({name: value for name, value in merged.items() if value is not None})
    tensors.update(changes)
    return {key: array for key, array in tensors.items() if array is not None}


PLAIN, INT8, DYNAMIC8 = (fb.quantize(W, format) for format in ("nf4", "int8", "dynamic8"))
SCALES = np.ones(48, np.float32)

DAMAGED = {
    r"'w.absmax' has shape \(0,\)": stored(PLAIN, {"w.absmax": SCALES[:0]}),
    r"'w.absmax' has shape \(47,\)": stored(PLAIN, {"w.absmax": SCALES[:-1]}),
    r"'w.absmax' has shape \(96,\)": stored(PLAIN, {"w.absmax": np.tile(SCALES, 2)}),
    r"'w.absmax' has shape \(1, 48\)": stored(PLAIN, {"w.absmax": SCALES[None]}),
    "'w.absmax' is uint8 but must be float32": stored(PLAIN, {"w.absmax": np.uint8(SCALES)}),
    "'w.absmax' is float32 but must be uint8": stored(NESTED, {"w.absmax": SCALES}),
    "'w.nested_absmax' has shape": stored(NESTED, {"w.nested_absmax": SCALES}),
    "'w.nested_quant_map' has shape": stored(NESTED, {"w.nested_quant_map": SCALES}),
    "'w.quant_map' is not the nf4 table": stored(PLAIN, {"w.quant_map": reference.TABLES["fp4"]}),
    "'w.quant_map' is not the fp4 table": stored(quant_type="fp4"),
    "'w' has 1535 bytes": stored(PLAIN, {"w": PLAIN.codes[:-1]}),
    "'w' has 6144 bytes": stored(PLAIN, {"w": np.float32(PLAIN.codes)}),
    "'w' has 1536 bytes but nf4 of shape": stored(shape=[2**20, 2**20]),
    "__nf4' is not valid JSON": stored(PLAIN, {STATE: text(b'{"shape": [')}),
    # Each Python words this in its own way.
    "not valid JSON: .*(recursion|Expecting|Stack overflow)": stored(
        PLAIN, {STATE: text(b"[" * 60000)}
    ),
    "not valid JSON: .*codec": stored(PLAIN, {STATE: text(b'{"\xff": 1}')}),
    "must be a JSON object": stored(PLAIN, {STATE: text([1])}),
    "at most 65536 bytes": stored(padding="x" * 70000),
    "must be JSON text as uint8": stored(PLAIN, {STATE: SCALES}),
    "shape is -48": stored(shape=[-48, -64]),
    "shape must be an integer": stored(shape=[48.0, 64]),
    "shape must be a list": stored(shape=[1] * 40),
    "beyond the limit": stored(shape=[0, 2**40, 2**40]),
    "blocksize is 0": stored(blocksize=0),
    "blocksize is 100": stored(blocksize=100),
    "nested_blocksize is 64": stored(nested_blocksize=64),
    "nested_offset is nan": stored(nested_offset=float("nan")),
    "nested_offset is 1e": stored(nested_offset=1e300),
    "too large": stored(nested_offset=10**400),
    "lacks 'nested_offset'": stored(nested_offset=None),
    "lacks 'shape'": stored(shape=None),
    "dtype is 'object'": stored(dtype="object"),
    "quant_type is 'af4'": stored(quant_type="af4"),
    "both describe 'w'": stored(PLAIN, {"w.quant_state.bitsandbytes__fp4": text({})}),
    "not a quantized tensor of a known kind": stored(PLAIN, {STATE: None}),
    "version is 2, not 1: upgrade": stored(DYNAMIC8, version=2),
    "'w.quant_map' has shape": stored(DYNAMIC8, {"w.quant_map": SCALES}),
    "'w' is int8 but must be uint8": stored(DYNAMIC8, {"w": INT8.codes}),
    "'w.SCB' has shape": stored(INT8, {"w.SCB": SCALES[:0]}),
    "'w.SCB' is missing": stored(INT8, {"w.SCB": None}),
    "'w' is bfloat16 but must be int8": stored(INT8, {"w": W}),
    "only row-major": stored(INT8, {"w.weight_format": np.array(2, np.uint8)}),
    **{f"'{key}' is missing": stored(NESTED, {key: None}) for key in stored() if key != STATE},
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(message, tmp_path):
    with pytest.raises(fb.FormatError, match=message):
        fb.QuantizedTensor.from_dict(DAMAGED[message], "w")
    fb.save(tmp_path / "damaged", DAMAGED[message])
    with pytest.raises(fb.FormatError, match=f"damaged: .*{message}"):
        fb.load(tmp_path / "damaged")


ACCEPTED = {
    "unknown keys": stored(comment="anything", more={"a": [1]}),
    "bfloat16 storage": stored(NESTED, {"w": NESTED.codes.reshape(-1, 2).view("bfloat16")}),
    "float32 storage": stored(NESTED, {"w": NESTED.codes.reshape(-1, 4).view("float32")}),
    "rounded table": stored(NESTED, {"w.quant_map": reference.TABLES["nf4"].astype("bfloat16")}),
    "strided codes": stored(NESTED, {"w": np.repeat(NESTED.codes, 2)[::2]}),
    "big-endian": stored(NESTED, {"w.nested_absmax": stored()["w.nested_absmax"].astype(">f4")}),
    "JSON with a BOM": stored(NESTED, {STATE: text(b"\xef\xbb\xbf" + stored()[STATE].tobytes())}),
}


@pytest.mark.parametrize("tensors", ACCEPTED.values(), ids=ACCEPTED)
def test_accepted(tensors, tmp_path):
    fb.save(tmp_path / "a", tensors)
    for q in (fb.QuantizedTensor.from_dict(tensors, "w"), fb.load(tmp_path / "a")["w"]):
        assert_same_bits(fb.dequantize(q), fb.dequantize(NESTED))


def test_int8_keys_belong_to_the_layer():
    assert list(INT8.to_dict("a.weight")) == ["a.weight", "a.SCB", "a.weight_format"]
    assert list(INT8.to_dict("weight")) == ["weight", "SCB", "weight_format"]
    bare = {"a.weight": INT8.codes, "a.SCB": SCALES}
    assert fb.QuantizedTensor.from_dict(bare, "a.weight").dtype == np.float16


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_of_a_file(format, tmp_path):
    path = tmp_path / "caf\xe9 & cr\xe8me" / "mod\xe8le 1.safetensors"
    path.parent.mkdir()
    shapes = {"a.weight": (3, 5), "weight": (), "b": (2, 0), "\xe9.my_weight": (3, 5, 7)}
    tensors = {
        name: fb.quantize(reference.varied(s, "bfloat16"), format) for name, s in shapes.items()
    }
    plain = {"a.bias": W[0], "b.weight": W.T, "step": np.int64(3), "c": W.astype("float8_e4m3fn")}
    fb.save(path, tensors | plain)
    loaded = fb.load(os.fsencode(path))
    assert sorted(loaded) == sorted(tensors | plain)
    for name, q in tensors.items():
        assert repr(loaded[name]) == repr(q)
        assert_same_bits(fb.dequantize(loaded[name]), fb.dequantize(q))
    for name, array in plain.items():
        assert_same_bits(loaded[name], array)


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "a"
    fb.save(path, {"w": PLAIN})
    path.chmod(0o640)
    before = path.read_bytes()
    for message, tensors in {
        "two tensors need the key 'w.absmax'": {"w": PLAIN, "w.absmax": SCALES},
        "'x' must be an array": {"x": None},
        "'x' is complex128": {"x": np.ones(1, complex)},
        "5 cannot name": {5: W},
        "must map names": [W],
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            fb.save(path, tensors)

    def interrupted(file, arrays, metadata):
        file.write(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(safetensors_file, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fb.save(path, {"w": NESTED})
    assert (os.listdir(tmp_path), path.read_bytes()) == (["a"], before)
    fb.save(path, fb.load(path))
    assert path.stat().st_mode & 0o777 == 0o640


def test_paths_that_cannot_be_used(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere/a"):
        fb.save(tmp_path / "nowhere" / "a", {})
    with pytest.raises(IsADirectoryError):
        fb.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="nothing"):
        fb.load(tmp_path / "nothing")
    with pytest.raises(TypeError, match="path must be a path"):
        fb.load(0)
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02}q\x00.")
    with pytest.raises(fb.FormatError, match="Pickled checkpoints are never read"):
        fb.load(tmp_path)
    with pytest.raises(fb.FormatError, match="not a whole safetensors file"):
        fb.load(tmp_path / "pytorch_model.bin")


def test_truncated_files(tmp_path):
    fb.save(tmp_path / "a", {"w": NESTED})
    whole = (tmp_path / "a").read_bytes()
    for length in (0, 5, 8, 100, len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(fb.FormatError, match="cut is not a whole safetensors file"):
            fb.load(tmp_path / "cut")


def _entry(shape, end=0, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}


HEADERS = {
    "a huge tensor": {"a": _entry([2**40], 2**40)},
    "a negative shape": {"a": _entry([-1])},
    "a huge empty tensor": {"a": _entry([0, 2**62, 2**62])},
    "too many dimensions": {"a": _entry([0] * 100)},
    "an unknown dtype": {"a": _entry([0], dtype="Q4")},
    "an entry as a list": {"a": ["U8", [0], [0, 0]]},
    "damaged metadata": {"__metadata__": {"fewbits": "[1"}},
    "an unknown int8 dtype": {"__metadata__": {"fewbits": '{"int8_dtypes": {"w": "f8"}}'}},
}


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_bad_headers(header, tmp_path):
    data = json.dumps(header).encode()
    (tmp_path / "bad").write_bytes(struct.pack("<Q", len(data)) + data)
    with pytest.raises(fb.FormatError, match="bad"):
        fb.load(tmp_path / "bad")


@pytest.fixture
def snapshot(tmp_path):
    """Shards as a Hugging Face cache holds them, with one tensor's parts in two of them."""
    folder, weight_map = tmp_path / "snapshot", {}
    folder.mkdir()
    for name, keys in {"1.safetensors": ["w"], "2.safetensors": list(stored())[1:]}.items():
        fb.save(tmp_path / f"blob{name[0]}", {key: stored()[key] for key in keys})
        (folder / name).symlink_to(f"../blob{name[0]}")
        weight_map |= dict.fromkeys(keys, name)

    def write(encoding="utf-8", **changes):
        index = json.dumps({"weight_map": weight_map | changes}, indent=1).replace("\n", "\r\n")
        (folder / "model.safetensors.index.json").write_bytes(index.encode(encoding))
        return folder

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards(snapshot, encoding):
    assert_same_bits(fb.dequantize(fb.load(snapshot(encoding))["w"]), fb.dequantize(NESTED))


def test_bad_indexes(snapshot, tmp_path):
    for name in ("../blob1", "sub/../../blob1", "..\\blob1", str(tmp_path / "blob1"), "", 5):
        with pytest.raises(fb.FormatError, match=r"index.json: 'w' points to .* outside"):
            fb.load(snapshot(w=name))
    for name in ("3.safetensors", "a\0b", "\ud800", "."):
        with pytest.raises(fb.FormatError, match="which is missing"):
            fb.load(snapshot(w=name))
    with pytest.raises(fb.FormatError, match="'extra' is missing, although the index"):
        fb.load(snapshot(extra="1.safetensors"))
