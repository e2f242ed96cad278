"""The converter under --force, links and kills."""

import os
import sys

import children
import fewbits as fb
import numpy as np
import pytest
from fewbits._cli import main
from fewbits._convert import staging
from reference import gaussian

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links, fork and signals")

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("src", "dst")):
        (tmp_path / name).mkdir()
        fb.save(f"{name}/{WEIGHTS}", {"layers.0.up.weight": gaussian((16, 64), seed=seed)})
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "vocab.txt").write_text(name)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "vocab.txt", "pytorch_model.bin"])
@pytest.mark.parametrize("route", ["direct", "through a link", "onward", "through a folder"])
def test_force_spares_what_the_source_links_to(tmp_path, capsys, name, route):
    kept, link = tmp_path / "dst" / name, tmp_path / "src" / name
    kept.touch()
    link.unlink(missing_ok=True)
    if route == "through a link":
        (tmp_path / "hop").symlink_to(kept)
    elif route == "through a folder":
        (tmp_path / "hop").symlink_to("dst")
    elif route == "onward":
        kept.symlink_to(kept.rename(tmp_path / "blob"))
    targets = {"through a link": "../hop", "through a folder": f"../hop/{name}"}
    link.symlink_to(targets.get(route, f"../dst/{name}"))
    (tmp_path / "alias").symlink_to("dst")
    before = contents(tmp_path / "dst")
    for destination in ("dst", "alias"):
        assert main(["quantize", "src", destination, "--force"]) == 1
        assert "holds the source" in capsys.readouterr().err
    assert contents(tmp_path / "dst") == before


def test_force_spares_the_calibration_text(capsys):
    assert main(["quantize", "src", "dst", "--force", "--calibrate", "dst/vocab.txt"]) == 1
    assert "holds the source" in capsys.readouterr().err


def test_force_does_not_follow_links_out_of_the_destination(tmp_path):
    os.remove(f"dst/{WEIGHTS}")
    os.symlink(f"../src/{WEIGHTS}", f"dst/{WEIGHTS}")
    os.symlink("../src", "dst/base")
    before = contents(tmp_path / "src")
    for destination in ("dst", "src/nf4", "src/nf4"):
        assert main(["quantize", "src", destination, "--force"]) == 0
    assert all((tmp_path / "src" / name).read_bytes() == before[name] for name in before)


@pytest.mark.parametrize("name", ["config.json", "vocab.txt"])
def test_a_broken_link_is_reported(capsys, name):
    os.remove(f"src/{name}")
    os.symlink("gone", f"src/{name}")
    assert main(["quantize", "src", "out"]) == 1
    assert f"{name} is a link to" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["dst", "src"]


KILLS = """
import itertools, os, shutil, signal, sys
import chardet, filelock, tqdm
from fewbits._cli import main
from fewbits._convert import staging

exchanges, number = sys.argv[1] == "True", getattr(signal, sys.argv[2])
if not exchanges:
    staging._exchange = lambda *_: False

def killed(folder, step, *arguments):
    "Whether the command got as far as that many operations that may change a file."
    if not os.fork():
        os.chdir(folder)
        steps = itertools.count()
        def hook(event, details):
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")
            if (writes or changes or event == "ctypes.dlsym") and next(steps) == step:
                os.kill(os.getpid(), number)
        sys.addaudithook(hook)
        try:
            main(["quantize", *arguments])
        finally:
            os._exit(next(steps) > step)
    return bool(os.wait()[1])

for first in itertools.count():
    folder = f"trials/{first}"
    for name in ("src", "dst"):
        shutil.copytree(name, f"{folder}/{name}")
    if not killed(folder, first, "src", "dst", "--force"):
        break
    if not os.path.exists(f"{folder}/dst"):
        for second in range(12):  # the run that recovers may be killed too
            shutil.copytree(folder, f"{folder}-{second}")
            killed(f"{folder}-{second}", second, "src", "other")
"""


@pytest.mark.parametrize(
    ("exchanges", "signal"), [(True, "SIGKILL"), (False, "SIGKILL"), (False, "SIGTERM")]
)
def test_a_kill_at_each_file_operation(tmp_path, exchanges, signal):
    done = children.run("-c", KILLS, exchanges, signal, FEWBITS_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    assert main(["quantize", "src", "new"]) == 0
    source, old, new = (contents(tmp_path / name) for name in ("src", "dst", "new"))
    outcomes, gaps = set(), 0
    for trial in (tmp_path / "trials").iterdir():
        gaps += not (trial / "dst").exists()
        assert main(["quantize", "src", str(trial / "unrelated")]) == 0
        assert contents(trial / "src") == source
        assert contents(trial / "dst") in (old, new)
        outcomes.add(contents(trial / "dst") == new)
        assert not list(trial.glob(".*/*/*"))
    assert outcomes == {False, True}
    if not exchanges:
        assert bool(gaps) == (signal == "SIGKILL")
    elif sys.platform == "linux":
        os.mkdir("a")
        assert not (gaps and staging._exchange(tmp_path / "a", tmp_path / "new"))


def test_recovery_keeps_both_if_the_name_is_taken_again(tmp_path):
    old, folder = contents(tmp_path / "dst"), tmp_path / f"{staging.PREFIX}x"
    (folder / "new").mkdir(parents=True)
    (folder / "name").write_text("dst")
    os.rename("dst", folder / "old")
    os.mkdir("dst")
    assert main(["quantize", "src", "dst"]) == 0
    assert contents(tmp_path / "dst-recovered-x") == old
    assert sorted(os.listdir()) == ["dst", "dst-recovered-x", "src"]


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e5, "float16"), (-1e5, "float16"), (3.4e38, "bfloat16")]
)
@pytest.mark.parametrize("format", [None, "nf4", "int8"])
def test_a_finite_value_never_becomes_infinity(capsys, value, dtype, format):
    w = np.full((8, 64), value, np.float32)
    tensors = {"a.weight": fb.quantize(w * 0), "mask": np.float32([-np.inf])}
    fb.save("a.safetensors", tensors)
    assert main(["dequantize", "a.safetensors", "fine", "--dtype", dtype]) == 0
    fb.save("a.safetensors", tensors | {"b.weight": fb.quantize(w, format) if format else w})
    assert main(["dequantize", "a.safetensors", "out", "--dtype", dtype]) == 1
    assert "'b.weight' has 512 values" in capsys.readouterr().err
    assert not os.path.exists("out")


def test_loose_ends(capsys):
    assert main(["quantize", "src", "out"]) == main(["inspect", "out"]) == 0  # its config is {}
    fb.save("nan.safetensors", {"a": np.float32([np.nan]).astype("float8_e4m3fn")})
    assert main(["inspect", "nan.safetensors"]) == 1
    assert "'a' holds NaN" in capsys.readouterr().err
    fb.save("named.safetensors", {"\u6a21.weight": gaussian((16, 64))})
    done = children.run(
        "-m", "fewbits", "quantize", "named.safetensors", "q", PYTHONIOENCODING="cp1252"
    )
    assert (done.returncode, "\\u6a21.weight" in done.stdout) == (0, True)
