"""`fewbits info` and `fewbits bench`."""

import json
from xml.etree import ElementTree

import fewbits as fb
import pytest
from fewbits._cli import main

QUICK = ["--quick", "--no-peers", "--shapes", "96x128"]


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert {device["self_test"] for device in facts["devices"]} == {"passed"}
    assert [row["name"] for row in facts["backends"]] == [row.name for row in fb.backends()]
    assert main(["info"]) == 0
    assert "self-test passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [
        ["linear", "--rows", "1,5", "--kernels", ""],
        ["linear", "--rows", "3", "--product", "matmul", "--dtype", "float16", "--nested"],
        ["codec", "--format", "fp4", "--blocksize", "128"],
        ["search", "--nested"],
        ["grouped", "--experts", "5", "--active", "2", "--rows", "3"],
        ["grouped", "--rows", "2", "--product", "matmul"],
    ],
    ids=" ".join,
)
def test_suites(capsys, arguments):
    assert main(["bench", *arguments, *QUICK, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert results
    for result in results:
        assert result["microseconds"]["fewbits"] > 0
        assert result["microseconds"]["floor"] > 0


@pytest.mark.parametrize(
    "arguments", [["linear", "--rows", "2", *QUICK[2:]], ["overhead"]], ids=str
)
def test_the_peer_is_measured(capsys, bnb, arguments):
    assert main(["bench", "--quick", *arguments]) == 0
    assert "vs bitsandbytes" in capsys.readouterr().out


def test_trellis_codes_are_timed(capsys):
    assert main(["bench", "linear", *QUICK, "--format", "trellis", "--bits", "2.5"]) == 0
    assert "96x128 trellis" in capsys.readouterr().out


def test_a_wrong_result_is_not_timed(capsys, monkeypatch):
    linear = fb.linear
    monkeypatch.setattr(fb, "linear", lambda x, q: linear(x, q) * 1.01)
    assert main(["bench", "linear", *QUICK, "--device", "cpu"]) == 1
    assert "fewbits is wrong" in capsys.readouterr().err


def test_chart_of_saved_results(capsys, tmp_path):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    assert main(["bench", "linear", *QUICK, "--rows", "1,4,16", "--json"]) == 0
    saved.write_text(json.dumps(json.loads(capsys.readouterr().out) | {"hardware": "<A & B>"}))
    assert main(["bench", "--replay", str(saved), "--chart", str(chart)]) == 0
    assert "96x128 nf4" in capsys.readouterr().out
    picture = ElementTree.parse(chart).getroot()
    assert "<A & B>" in "".join(picture.itertext())
    lines = [line.get("points").split() for line in picture.iterfind(".//{*}polyline")]
    assert sum(len(points) == 3 for points in lines) >= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["linear", "--device", "tpu"], "--device is 'tpu'"),
        (["linear", *QUICK, "--blocksize", "48"], "blocksize is 48"),
        (["codec", *QUICK, "--chart", "unwritten.svg"], "two row counts"),
        (["--replay", __file__], "not the output of bench --json"),
    ],
    ids=["device", "blocksize", "chart", "replay"],
)
def test_errors_are_one_line(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
