"""Fuzzes the checkpoint reader. It needs atheris, and is not part of the test run:

    python tests/formats/fuzz_checkpoints.py -max_total_time=600

A damaged file must be a FormatError, or else load into tensors that can be decoded. Each input
is a list of edits to a valid checkpoint, since random bytes never get past the header.
"""

import contextlib
import json
import pathlib
import struct
import sys
import tempfile

import atheris
import numpy as np

with atheris.instrument_imports(include=["fewbits"]):
    import fewbits as fb
    from fewbits._files.reader import DTYPE_NAMES, Checkpoint

ORIGINAL = Checkpoint(str(pathlib.Path(__file__).parents[1] / "stored" / "weights.safetensors"))
ARRAYS = dict(ORIGINAL)
(METADATA,) = ORIGINAL.metadata.values()
CODES = {name: code for code, name in DTYPE_NAMES.items()}
WORDS = [None, True, "", "nf4", "fp4", "dynamic8", "int8", "float16", "U8", "F4", "shard", "\ud800"]
NUMBERS = [0, 1, -1, 32, 256, 2**31, 2**48, 2**63, 10**400, 0.5, 1e39, float("nan")]
SUFFIXES = ["", ".weight", ".SCB", ".weight_format", ".absmax", ".quant_state.bitsandbytes__fp4"]


def any_json(source, depth=2):
    kind = source.ConsumeIntInRange(0, 4 if depth else 2)
    if kind < 2:
        return source.PickValueInList([WORDS, NUMBERS][kind])
    if kind == 2:
        return source.ConsumeIntInRange(-2, 70)
    items = [any_json(source, depth - 1) for _ in range(source.ConsumeIntInRange(0, 3))]
    return items if kind == 3 else {source.PickValueInList(list(ARRAYS)): item for item in items}


def edit_json(source, value):
    """Replaces or removes something, at some depth."""
    if not isinstance(value, (dict, list)) or not value or not source.ConsumeIntInRange(0, 5):
        return any_json(source)
    key = source.PickValueInList(list(value if isinstance(value, dict) else range(len(value))))
    if source.ConsumeIntInRange(0, 7):
        value[key] = edit_json(source, value[key])
    else:
        del value[key]
    return value


def edit_array(source, arrays):
    key = source.PickValueInList(list(arrays))
    data, kind = arrays[key].tobytes(), source.ConsumeIntInRange(0, 4)
    if kind == 0:
        del arrays[key]
    elif kind == 1:
        stem = source.PickValueInList(list(ARRAYS)).rsplit(".", source.ConsumeIntInRange(0, 3))[0]
        arrays[stem + source.PickValueInList(SUFFIXES)] = arrays[key]
    elif kind == 2:
        dtype = np.dtype(source.PickValueInList(list(CODES)))
        shape = [source.ConsumeIntInRange(0, 16) for _ in range(source.ConsumeIntInRange(0, 2))]
        arrays[key] = np.resize(np.frombuffer(data.ljust(8)[:8], dtype), shape)
    elif kind == 3:
        patch = source.ConsumeBytes(min(4, len(data)))
        at = source.ConsumeIntInRange(0, len(data) - len(patch))
        patched = data[:at] + patch + data[at + len(patch) :]
        arrays[key] = np.frombuffer(patched, arrays[key].dtype).reshape(arrays[key].shape)
    else:
        with contextlib.suppress(ValueError):
            text = json.dumps(edit_json(source, json.loads(data)))
            arrays[key] = np.frombuffer(text.encode(), np.uint8)


def write(source, folder):
    arrays, metadata = dict(ARRAYS), dict(METADATA)
    for _ in range(source.ConsumeIntInRange(0, 3)):
        edit_array(source, arrays)
    target = source.ConsumeIntInRange(0, 7)
    if target == 1:
        metadata["fewbits"] = json.dumps(edit_json(source, json.loads(metadata["fewbits"])))
    header, body = {"__metadata__": metadata}, b""
    for key, array in arrays.items():
        offsets = [len(body), len(body) + array.nbytes]
        dtype = CODES[array.dtype.name]
        header[key] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": offsets}
        body += array.tobytes()
    text = json.dumps(edit_json(source, header) if target == 2 else header).encode()
    (folder / "shard").write_bytes(struct.pack("<Q", len(text)) + text + body)
    if target != 3:
        return folder / "shard"
    index = edit_json(source, {"weight_map": dict.fromkeys(arrays, "shard")})
    (folder / "index.json").write_text(json.dumps(index))
    return folder / "index.json"


def check(data, folder):
    try:
        loaded = fb.load(write(atheris.FuzzedDataProvider(data), folder))
    except fb.FormatError:
        return
    for q in loaded.values():
        assert not isinstance(q, fb.QuantizedTensor) or fb.dequantize(q).shape == q.shape


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        atheris.Setup(sys.argv, lambda data: check(data, pathlib.Path(scratch)))
        atheris.Fuzz()
