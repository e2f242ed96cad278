"""Narrow codes stay narrow on every device, and widen without loss."""

import fewbits as fb
import numpy as np
import pytest
import reference
from fewbits import _arrays, _loader, _tensor
from fewbits._calls import weights
from fewbits._formats.catalog import CATALOG
from fewbits._formats.layout import Layout
from fewbits._ops import repack
from format_cases import FORMATS, fits, random_weight
from reference import assert_same_bits

NARROW = [name for name, spec in FORMATS.items() if spec.is_narrow]


@pytest.mark.parametrize("format", NARROW)
def test_no_value_changes(backend, format):
    for shape in (s for s in [(2, 5, 2304), (3, 200), (256,), (0, 256)] if fits(format, s[-1])):
        q = random_weight(format, shape)
        wide = _tensor.widened(q)
        assert wide._layout.spec.bits == (8 if q._layout.spec.bits > 4 else 4)
        assert_same_bits(reference.decode(wide.to_dict("w")), reference.decode(q.to_dict("w")))
        if format in CATALOG and format[0] in "iu" and q._layout.spec.width:
            np.testing.assert_equal(repack.narrowed(wide).to_dict("w"), q.to_dict("w"))


@pytest.mark.parametrize("format", ["q2_k", "q6_k", "iq2_xs"])
def test_every_device_holds_them_as_they_are(place, format):
    q = random_weight(format, (4, 512))
    for found in place.hold(q.to_dict("w")), q.to(place.device):
        assert (found._layout, found.nbytes) == (q._layout, q.nbytes)
        assert_same_bits(_arrays.to_numpy(fb.dequantize(found)), reference.decode(q.to_dict("w")))


@pytest.mark.parametrize("bits", [0, 4, 8, 9, -1])
def test_a_width_that_a_library_does_not_know_is_refused(backend, bits):
    layout = Layout("int3", (2, 128), np.dtype(np.float32))
    library = _loader.backend_for(backend.device)
    weight = weights.Weight(library, layout, dict.fromkeys(layout.parts(), 256), None)
    weight.struct.format.bits = bits
    with pytest.raises((fb.FewbitsError, ValueError), match=f"cannot have {bits} bits"):
        weights.dequantize(weight, 0, layout.dtype, 0)
