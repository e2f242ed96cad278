"""Small dense products, on every backend, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import _dtypes

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize("m", [1, 2, 7, 19])
@pytest.mark.parametrize(
    "shapes",
    [
        [(16, 4096), (8, 4096), (16, 4096)],
        [(4101, 16), (70, 4), (9, 8), (33, 16)],
        [(4101, 16), (9, 8), (130, 64)],
        [(5, 14336)],
        [(1300, 99)],
    ],
    ids=str,
)
@pytest.mark.parametrize("addend", [None, "y", "bias"])
def test_dense_products(bench, m, shapes, addend):
    """Float32 adapters on a 16-bit model: down into float32, and up from it."""
    x_dtype, y_dtype = (np.dtype("float32"), bench.dtype)[:: 1 if addend else -1]
    w_dtype = bench.dtype if m == 2 else np.dtype("float32")
    arrays = [
        (
            bench.normal(m, k, dtype=x_dtype),
            bench.normal(n, k, scale=k**-0.5, dtype=w_dtype),
            bench.normal(m, n, dtype=y_dtype),
        )
        for n, k in shapes
    ]
    wanted, products = [], []
    for x, w, y in arrays:
        added = y if addend == "y" else bench.normal(w.shape[0], dtype=y_dtype)
        wanted.append(0.5 * bench.get(x) @ bench.get(w).T + bool(addend) * bench.get(added))
        place = bench.at(added) * bool(addend), w.shape[0] * (addend == "y")
        products.append((*w.shape, 0.5, *map(bench.at, (x, w, y)), *place))
    codes = {"x_dtype": x_dtype, "weight_dtype": w_dtype, "y_dtype": y_dtype}
    codes = {name: _dtypes.CODES[dtype] for name, dtype in codes.items()}
    fields = {"m": m, "count": len(products), "products": products}
    bench.run("multiply_dense", **codes, **fields)
    for (_, _, y), expected in zip(arrays, wanted, strict=True):
        bench.assert_close(y, expected)
