"""A conversion to trellis codes goes on from where it was stopped, and from nothing else."""

import os
import shutil
import textwrap

import pytest
import small_models
from children import run_python
from fewbits._cli import main
from fewbits._convert import journal
from fewbits._ops import trellis
from small_models import TEXT

SMALL = {"num_hidden_layers": 1, "intermediate_size": 64}
WEIGHTS = 7


@pytest.fixture
def searches(hf, monkeypatch, tmp_path):
    """Those that have been made. One is interrupted when the list is as long as `stop`."""
    monkeypatch.chdir(tmp_path)
    small_models.save("llama", tmp_path / "in", SMALL)
    (tmp_path / "text").write_text(TEXT[:600])
    encode, made = trellis.encode, type("Searches", (list,), {"stop": None})()

    def counted(*arguments):
        if len(made) == made.stop:
            made.stop = None
            made.clear()
            raise KeyboardInterrupt
        made.append(encode(*arguments))
        return made[-1]

    monkeypatch.setattr(trellis, "encode", counted)
    return made


def interrupt(searches, *arguments):
    searches.clear()
    searches.stop = 3
    assert main([*arguments]) == 130
    assert not os.path.exists("q")


def kept(folder):
    return list(folder.glob(f"{journal.PREFIX}*/*/*"))


@pytest.mark.parametrize("flags", ["", "--calibrate text", "--calibrate text --size 20kB"])
def test_it_gives_the_same_bytes(run, searches, capsys, need, monkeypatch, tmp_path, flags):
    flags = "--format", "trellis", *flags.split()
    run("quantize", "in", "whole", *flags)
    total = len(searches)
    interrupt(searches, "quantize", "in", "q", *flags)
    assert "will resume from" in capsys.readouterr().err
    monkeypatch.delattr(need("fewbits._calibration.sensitivity"), "measure")
    shutil.move("in", "moved")
    assert f"Resuming, with 3 of {total} weights" in run("quantize", "moved", "q", *flags)
    assert len(searches) == total - 3
    for name in "model.safetensors", "config.json":
        assert (tmp_path / "q" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not list(tmp_path.glob(".fewbits*"))


def change_a_norm(folder):
    """Its last byte, with the same size and time. Each fitted weight depends on all before it."""
    path = folder / "in" / "model.safetensors"
    data, before = bytearray(path.read_bytes()), path.stat()
    data[-2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_the_config(folder):
    path = folder / "in" / "config.json"
    path.write_text(path.read_text().replace('"silu"', '"relu"'))


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (change_a_norm, ()),
        (change_the_config, ()),
        (lambda folder: (folder / "text").write_text(TEXT[1:601]), ()),
        (None, ("--bits", 5)),
        (None, ("--skip", "q_proj")),
    ],
)
def test_other_work_is_not_taken(run, searches, tmp_path, change, flags):
    arguments = "quantize", "in", "q", "--format", "trellis", "--calibrate", "text"
    interrupt(searches, *arguments)
    if change:
        change(tmp_path)
    assert "Resuming" not in run(*arguments, *flags)
    assert len(searches) == WEIGHTS - ("--skip" in flags)
    assert not kept(tmp_path)


def test_a_run_by_mistake_loses_nothing(run, searches):
    arguments = "quantize", "in", "q", "--format", "trellis"
    interrupt(searches, *arguments)
    interrupt(searches, *arguments, "--bits", "5")
    run("quantize", "in", "other", "--format", "trellis")
    assert "Resuming, with 3" in run(*arguments)


def test_after_a_kill_and_a_torn_file(run, searches, tmp_path):
    script = """
        import os, sys
        sys.modules["transformers"] = None
        from fewbits._cli import main
        from fewbits._convert.journal import Journal
        write, calls = Journal.write, iter(range(3))
        Journal.write = lambda *given: os._exit(0) if next(calls, None) is None else write(*given)
        main(["quantize", "in", "q", "--format", "trellis"])
    """
    run_python(textwrap.dedent(script), folder=tmp_path)
    first, *others = kept(tmp_path)
    assert len(others) == 2
    first.write_bytes(first.read_bytes()[:-1])
    run("quantize", "in", "q", "--format", "trellis")
    assert len(searches) == WEIGHTS - 2
    assert not list(tmp_path.glob(".fewbits*"))
