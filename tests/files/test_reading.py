"""Every dtype, which files of a folder are read, and files that change meanwhile."""

import json
import os

import fewbits as fb
import numpy as np
import pytest
import safetensors.numpy
from fewbits._cli import main
from fewbits._files import reader, text
from fewbits._files.reader import DTYPE_NAMES, Checkpoint
from reference import gaussian

posix = pytest.mark.skipif(os.name != "posix", reason="replaces files that are open")


def write_by_hand(path, **tensors):
    header, body = {}, b""
    for key, (dtype, shape, data) in tensors.items():
        offsets = [len(body), len(body) + len(data)]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        body += data
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + body)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_every_dtype_is_read_and_passed_through(dtype, tmp_path):
    bits = 8 if dtype == "BOOL" else int("".join(filter(str.isdigit, dtype.partition("_")[0])))
    data = bytes(i % 2 if dtype == "BOOL" else i % 60 for i in range(3 * bits))
    weight = ("F32", [16, 64], gaussian((16, 64)).tobytes())
    a, b, c, d = (tmp_path / f"{name}.safetensors" for name in "abcd")
    write_by_hand(a, x=(dtype, [3, 8], data), **{"fc.weight": weight})
    assert main(["quantize", str(a), str(b)]) == 0
    copies = [b]
    try:
        x = fb.load(a)["x"]
    except fb.FormatError as error:
        assert "needs ml_dtypes 0.5" in str(error)  # noqa: PT017
    else:
        assert (x.shape, x.dtype.name) == ((3, 8), DTYPE_NAMES[dtype])
        fb.save(d, {"x": x})
        assert main(["dequantize", str(b), str(c)]) == main(["inspect", str(c)]) == 0
        copies += [c, d]
    for path in copies:
        stored = Checkpoint(str(path)).stored("x")
        assert (stored.dtype, stored.shape, stored.data.tobytes()) == (dtype, (3, 8), data)


def test_the_lowest_bits_come_first(tmp_path):
    pytest.importorskip("ml_dtypes", minversion="0.5")
    six = (8 | 16 << 6 | 24 << 12 | 40 << 18).to_bytes(3, "little")
    write_by_hand(tmp_path / "a", four=("F4", [4], b"\x21\xf4"), six=("F6_E2M3", [4], six))
    loaded = fb.load(tmp_path / "a")
    assert loaded["four"].astype(float).tolist() == [0.5, 1, 2, -6]
    assert loaded["six"].astype(float).tolist() == [1, 2, 4, -1]


@pytest.mark.parametrize(
    "name", ["float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_pytorch_types_cross_with_safetensors(torch, need, name, tmp_path):
    pytest.importorskip("safetensors", minversion="0.8")
    if not hasattr(torch, name):
        pytest.skip(f"this PyTorch has no {name}")
    library = need("safetensors.torch")
    x = torch.arange(24, dtype=torch.uint8).view(4, 6).view(getattr(torch, name))
    library.save_file({"x": x}, tmp_path / "theirs")
    fb.save(tmp_path / "ours", {"x": x})
    for found in (
        fb.load(tmp_path / "theirs", like=x[:0].view(torch.uint8))["x"],
        library.load_file(tmp_path / "ours")["x"],
    ):
        assert found.dtype == x.dtype
        assert torch.equal(found.view(torch.uint8), x.view(torch.uint8))


def test_safetensors_reads_our_files_and_every_tensor_is_aligned(tmp_path):
    tensors = {f"\xe9 {t}": np.arange(3).astype(t) for t in ("u1", "f2", "?", "f8", "i4")}
    tensors |= {"empty": np.zeros((0, 2)), "scalar": np.array(1.5, "f4")}
    fb.save(tmp_path / "a", tensors)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "a"), tensors)
    for key, entry in Checkpoint(str(tmp_path / "a")).entries.items():
        assert entry.start % tensors[key].itemsize == 0


def save_shards(folder, value, count=3):
    folder.mkdir(exist_ok=True)
    names = {f"t{i}": f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)}
    for key, name in names.items():
        fb.save(folder / name, {key: np.full(4, value)})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return [folder / name for name in names.values()]


def test_a_folder_is_read_as_transformers_reads_it(tmp_path):
    save_shards(tmp_path, 1)
    fb.save(tmp_path / "consolidated.safetensors", {"t0": np.full(4, 2)})
    assert fb.load(tmp_path)["t0"][0] == 1
    fb.save(tmp_path / "model.safetensors", {"t0": np.full(4, 3)})
    assert fb.load(tmp_path)["t0"][0] == 3
    (tmp_path / "config.json").write_text('{"transformers_weights": "consolidated.safetensors"}')
    assert fb.load(tmp_path)["t0"][0] == 2
    (tmp_path / "config.json").write_text("damaged")
    assert fb.load(tmp_path)["t0"][0] == 3


def test_an_incomplete_download_is_named(tmp_path):
    first, second, third = save_shards(tmp_path, 1)
    whole = third.read_bytes()
    third.write_bytes(whole[:-1])
    with pytest.raises(fb.FormatError, match=f"has {len(whole) - 1} bytes, but .* {len(whole)}"):
        fb.load(tmp_path)
    third.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(fb.FormatError, match="git lfs pull"):
        fb.load(tmp_path)
    first.unlink()
    third.unlink()
    with pytest.raises(fb.FormatError, match=f"{first.name}', '{third.name}', which are missing"):
        fb.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(fb.FormatError, match=r"1 of 3 shards .*index\.json, is missing"):
        fb.load(tmp_path)
    assert list(fb.load(second)) == ["t1"]


@posix
def test_a_file_that_is_replaced_is_read_as_it_was(tmp_path):
    fb.save(tmp_path / "a", {"x": np.ones(4), "y": np.ones(4)})
    checkpoint = Checkpoint(str(tmp_path / "a"))
    assert checkpoint["x"][0] == 1
    fb.save(tmp_path / "a", {"x": np.zeros(4), "y": np.zeros(4)})
    assert checkpoint["y"][0] == 1


def test_a_file_that_is_overwritten_is_refused(tmp_path):
    for name, value in (("a", 1), ("b", 2)):
        fb.save(tmp_path / name, {"x": np.full(4, value)})
    os.utime(tmp_path / "a", (1, 1))
    checkpoint = Checkpoint(str(tmp_path / "a"))
    (tmp_path / "a").write_bytes((tmp_path / "b").read_bytes())
    with pytest.raises(fb.FormatError, match="changed while it was being read"):
        checkpoint["x"]


@posix
def test_shards_of_two_versions_are_never_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPEN_FILES", 2)
    save_shards(tmp_path, 1)
    checkpoint = Checkpoint(str(tmp_path))
    assert [array[0] for array in checkpoint.values()] == [1, 1, 1]
    save_shards(tmp_path, 2)
    assert checkpoint["t0"][0] == 1
    with pytest.raises(fb.FormatError, match="changed while"):
        checkpoint["t2"]

    def then_replace(file, read=reader.read_header):
        monkeypatch.undo()
        save_shards(tmp_path, 3)
        return read(file)

    monkeypatch.setattr(reader, "read_header", then_replace)
    with pytest.raises(fb.FormatError, match="changed while"):
        fb.load(tmp_path)


@posix
def test_names_stay_text_in_errors(tmp_path, capsys):
    name = "\x1b[2J\n"
    write_by_hand(tmp_path / "a", **{name: ("F32", [2], b"")})
    write_by_hand(tmp_path / "b", x=(name, [0], b""))
    (tmp_path / name).write_text("not a shard")
    (tmp_path / "c.json").write_text(json.dumps({"weight_map": {"x": name}}))
    for path in (tmp_path / "a", tmp_path / "b", tmp_path / "c.json"):
        with pytest.raises(fb.FormatError, match=r"\\x1b\[2J\\n"):
            fb.load(path)
        assert main(["inspect", str(path)]) == 1
        assert capsys.readouterr().err.removesuffix("\n").isprintable()


FRENCH = "L'été dernier, à Besançon,\nles élèves ont payé 5 € le café.\n"


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        *((FRENCH, each) for each in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        (FRENCH, "cp1252"),
        ("Съешь же ещё этих мягких французских булок", "cp1251"),
        ("夏天孩子们在河边的\n旧图书馆里读书。", "gbk"),
        pytest.param("Plain for a long time.\n" * 20000 + FRENCH, "utf-8", id="late accents"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_however_it_was_saved(tmp_path, words, encoding, newline):
    (tmp_path / "t").write_bytes(words.replace("\n", newline).encode(encoding))
    assert text.read_text(tmp_path / "t", 10**6) == words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "words", ["a€😀模 ж" * 9, FRENCH * 2, "One é, then plain words. " * 2 + "模" * 20]
)
def test_a_character_that_is_cut_in_two_is_dropped(tmp_path, words, encoding):
    data = words.encode(encoding)
    (tmp_path / "whole").write_bytes(data)
    for limit in range(60, 80):
        (tmp_path / "cut").write_bytes(data[:limit])
        found = text.read_text(tmp_path / "cut", 1000)
        assert found == text.read_text(tmp_path / "whole", limit)
        assert words.startswith(found)
        assert limit - 4 < len(found.encode(encoding)) <= limit


def test_binary_is_not_text(tmp_path):
    (tmp_path / "t").write_bytes(b"PK\3\4\0\0")
    with pytest.raises(fb.FormatError, match="save it as UTF-8"):
        text.read_text(tmp_path / "t", 1000)
