"""Every format of the catalog, the variants that readers make, and random weights in them."""

import numpy as np
from fewbits import _tensor
from fewbits._formats.catalog import CATALOG, TRELLIS, signed
from fewbits._formats.layout import Layout
from fewbits._formats.samples import random_parts
from fewbits._formats.widening import wide_format

_VARIANTS = {
    "gptq": ("int4", {"zero_points": True}),
    "gptq_act_order": ("int4", {"blocksize": 32, "zero_points": True, "permuted": True}),
    "gptq_8bit": ("block_int8", {"blocksize": 128, "zero_points": True}),
    "int4_by_row": ("int4", {"blocksize": 0, "scales": "bfloat16"}),
    "int4_in_20s": ("int4", {"blocksize": 20, "scales": "float32", "zero_points": True}),
    "w8a8": ("block_int8", {"blocksize": 0, "scales": "bfloat16"}),
    "mlx_bfloat16": ("uint4", {"blocksize": 32, "scales": "bfloat16"}),
    "mlx_nvfp4": ("nvfp4", {"nested": None}),
    "nvfp4_divided": ("nvfp4", {"nested_divides": True}),
    "block_fp8_ue8m0": ("block_fp8", {"scales": "e8m0"}),
    "q4_k_in_halves": ("q4_k", {"nested_blocksize": 4}),
    "gptq_3bit": ("int3", {"blocksize": 32, "zero_points": True, "permuted": True}),
    "int2_in_24s": ("int2", {"blocksize": 24, "scales": "float32"}),
    "nf4_in_16s": ("nf4", {"blocksize": 16}),
    "other_levels": ("nf4", {"levels": tuple(np.linspace(-1, 1, 16) ** 3)}),
}
FORMATS = CATALOG | {
    name: CATALOG[row].variant(**changes) for name, (row, changes) in _VARIANTS.items()
}
FORMATS["int7"] = signed("int7", 7, 16)
FORMATS["gguf_mixture"] = wide_format(CATALOG["q6_k"]).variant(nested="float32", mins=True)
# As they were stored before codes were narrow.
FORMATS |= {f"wide_{n}": wide_format(CATALOG[n]) for n in ("q2_k", "q5_k", "q6_k", "tq2_0")}

# They hold only whole matrices, so they have tests of their own.
TRELLISES = {
    "trellis_mul1": TRELLIS.variant(rate=2.5),
    "trellis_mcg": TRELLIS.variant(codes="mcg", rate=3, block_rows=64, scales="bfloat16"),
    "trellis_3inst": TRELLIS.variant(codes="3inst", rate=8, blocksize=16, scales="float32"),
    "trellis_halves": TRELLIS.variant(rate=1, sections=2, block_rows=32, blocksize=64),
}


def fits(name, cols):
    try:
        Layout(FORMATS[name], (1, cols), np.dtype(np.float32))
    except ValueError:
        return False
    return True


def family_of(name):
    """Formats of one family take the same paths through a kernel."""
    spec = (FORMATS | TRELLISES)[name]
    return (
        spec.bits,
        spec.flat,
        spec.gain,
        spec.codes == "table",
        spec.permuted,
        spec.codes[:2] == "iq",
    )


def random_weight(format, shape, dtype=np.float32, seed=0):
    """On the host. `format` is a key of FORMATS or TRELLISES, or any Format."""
    layout = Layout((FORMATS | TRELLISES).get(format, format), shape, np.dtype(dtype))
    return _tensor.from_parts(layout, random_parts(layout, seed))
