"""Cutting a weight along any axis changes no value, or is refused."""

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
from format_cases import FORMATS, random_weight


@pytest.mark.parametrize("shape", [(256, 1024), (4, 256, 1024)])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(torch, ft, format, shape):
    from fewbits.torch._cutting import take

    q = random_weight(format, shape)
    weight, spec = ft.QuantizedWeight(q), q._layout.spec
    for view, columns in ((weight, weight.ndim - 1), (weight.mT, weight.ndim - 2)):
        for axis, size in enumerate(view.shape):
            picks = torch.arange(size // 2, size)
            if axis == columns and spec.permuted:
                with pytest.raises(ValueError, match="reordered columns"):
                    take(view, {axis: picks.numpy()})
                continue
            try:
                share = take(view, {axis: picks.numpy()})
            except ValueError as error:
                # Only dynamic8's nested blocks and odd sizes of block may straddle the cut.
                assert (size // 2) % (q.blocksize * (spec.nested_blocksize or 1)), error  # noqa: PT017
                continue
            assert torch.equal(share, view.dequantize().index_select(axis, picks))


def test_trellis_codes_part_only_by_expert(torch, ft):
    from fewbits.torch._cutting import take

    weight = ft.QuantizedWeight(random_weight("trellis_halves", (4, 128, 128)))
    values, picks = weight.dequantize(), torch.tensor([1, 2])
    assert torch.equal(take(weight, {0: picks.numpy()}), values[1:3])
    assert torch.equal(weight[picks], values[1:3])
    for axis in 1, 2:
        with pytest.raises(ValueError, match="only their experts"):
            take(weight, {axis: np.arange(64)})


def test_half_a_block_is_refused(torch, ft):
    from fewbits.torch._cutting import take

    with pytest.raises(ValueError, match="only at multiples of 64"):
        take(ft.QuantizedWeight(random_weight("nf4", (8, 256))), {1: torch.arange(32, 96).numpy()})


def test_rows_that_share_scales_may_be_parted(torch, ft, tmp_path):
    from fewbits.torch._cutting import take

    settings, _, write = pm.CASES["fp8-block"]
    tensors, values = write(np.random.default_rng(0), (128, 128))
    q = fb.load_model(pm.save(tmp_path, pm.under("w.", tensors), settings))["w.weight"]
    share = take(ft.QuantizedWeight(q), {0: np.arange(48, 96)})
    np.testing.assert_array_equal(share.dequantize(), values[48:96])
