"""`fewbits inspect`, `dequantize` and `quantize` on published checkpoints."""

import json

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
from fewbits._cli import main


@pytest.mark.parametrize("case", ["gptq-3-v2-act-order", "awq", "ct-nvfp4", "fp8-block", "mlx-6"])
def test_inspect_and_dequantize(case, tmp_path, capsys):
    settings, format, write = pm.CASES[case]
    tensors, expected = write(np.random.default_rng(0), (32, 64))
    source = pm.save(tmp_path / "in", pm.under("w.", tensors), settings, dtype="bfloat16")
    (source / "quantize_config.json").write_text(json.dumps(settings))
    assert main(["inspect", "--json", str(source)]) == 0
    (listed,) = json.loads(capsys.readouterr().out)["tensors"]
    assert (listed["name"], listed["shape"], listed["format"]) == ("w.weight", [32, 64], format)
    assert listed["nbytes"] == sum(tensor.nbytes for tensor in tensors.values())

    assert main(["dequantize", str(source), str(tmp_path / "out"), "--dtype", "float32"]) == 0
    np.testing.assert_equal(fb.load_model(tmp_path / "out"), {"w.weight": expected})
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"dtype": "float32"}


@pytest.mark.parametrize("case", ["gptq-3-v2-act-order", "ct-nvfp4", "mlx-6"])
def test_a_quantized_model_as_the_source(case, tmp_path, capsys):
    settings, _, write = pm.CASES[case]
    tensors, values = write(np.random.default_rng(0), (32, 64))
    source = pm.save(tmp_path / "in", pm.under("w.", tensors), settings)
    assert main(["quantize", str(source), str(tmp_path / "again")]) == 0
    assert "decoded first" in capsys.readouterr().out
    found = fb.load_model(tmp_path / "again")["w.weight"]
    np.testing.assert_equal(fb.dequantize(found), fb.dequantize(fb.quantize(values)))


def test_inspect_lists_what_is_stored_when_it_cannot_be_read(tmp_path, capsys):
    settings, _, write = pm.CASES["awq"]
    tensors, _ = write(np.random.default_rng(0), (32, 64))
    pm.save(tmp_path, pm.under("w.", tensors), settings | {"version": "gemv"})
    assert main(["inspect", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert "w.qweight" in printed.out
    assert "does not read AWQ's version 'gemv'" in printed.err
