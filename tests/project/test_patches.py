"""A patch whose target has gone must not go unnoticed."""

import types

import pytest
from children import run
from fewbits import _patches

PATCHED = (
    *("accelerate.hooks", "peft", "transformers.modeling_utils", "transformers.quantizers.base"),
    *("torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp", "fewbits.hf"),
)


def test_a_missing_target_fails_the_tests():
    with pytest.raises(RuntimeWarning, match=r"cannot extend package\.Class\.gone"):
        _patches.wrap(types.ModuleType("package"), "Class.gone", print)


@pytest.mark.parametrize("order", [1, -1], ids=["fewbits last", "fewbits first"])
def test_every_target_exists(peft, need, order):
    need("accelerate")
    program = f"""
import fewbits.compat, warnings
warnings.filterwarnings("error", "fewbits cannot extend")
fewbits.compat.install()
import {", ".join(PATCHED[::order])}
assert not any(fewbits._patches._half_imported.values())
assert accelerate.hooks.AlignDevicesHook.init_hook.__wrapped__
assert peft.utils.save_and_load.get_peft_model_state_dict.__wrapped__
"""
    done = run("-c", program)
    assert done.returncode == 0, done.stderr
