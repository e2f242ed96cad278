"""The suites of `fewbits bench` for optimizers and blockwise codes run, and check their results."""

import json

import pytest
from fewbits import _cli


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (["optimizer"], 2),
        (["optimizer", "--no-peers", "--optimizers", "lion", "lamb", "--dtype", "bfloat16"], 4),
        (["blockwise", "--blocksizes", "64"], 2),
    ],
)
def test_a_quick_run(capsys, arguments, rows):
    assert not _cli.main(["bench", *arguments, "--quick", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert len(results) == rows
    assert all(result["microseconds"]["fewbits"] > 0 for result in results)
