"""The kernels of training, and small dense products, on every backend, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import _dtypes
from fewbits._calls import layers
from fewbits._loader import cuda
from layer_bench import rms_norm

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize(("rows", "cols"), [(1, 8), (3, 576), (2, 4096), (2, 18440)])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(bench, rows, cols, adds):
    residual, delta = bench.normal(rows, cols, scale=0.1), bench.normal(rows, cols, scale=0.1)
    weight, out = bench.normal(cols), bench.blank(rows, cols)
    total = bench.get(residual) + adds * bench.get(delta)
    arrays = {"residual": residual, "delta": delta if adds else 0, "weight": weight, "out": out}
    arrays |= {"total": residual, "inner_dtype": bench.code}
    bench.run("add_norm", rows=rows, cols=cols, eps=0.01, **arrays)
    bench.assert_close(residual, total)
    bench.assert_close(out, rms_norm(total, bench.get(weight), 0.01))


@pytest.mark.parametrize(("rows", "cols"), [(1, 8), (5, 776), (2, 14336)])
def test_swiglu_on_halves_of_one_array(bench, rows, cols):
    values = bench.random.standard_normal((rows, 2, cols)) * 3
    values[0, 0, :4] = -200, 200, -88, 0
    both, out = bench.put(values), bench.blank(rows, cols)
    up = bench.at(both) + cols * bench.dtype.itemsize
    bench.run("swiglu", rows=rows, cols=cols, stride=2 * cols, gate=both, up=up, out=out)
    gate, up = bench.get(both).swapaxes(0, 1)
    bench.assert_close(out, gate / (1 + np.exp(-gate)) * up)


def slope(function, x, direction):
    """The derivative along a direction, by central differences."""
    return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6


@pytest.mark.parametrize(("rows", "cols"), [(66000, 8), (3, 136), (2, 9000)])
@pytest.mark.parametrize("adds", [False, True])
def test_a_norm_and_its_gradient_beside_a_float32_residual(bench, rows, cols, adds):
    inner, wide = bench.code, np.dtype("float32")
    residual, weight = bench.normal(rows, cols, dtype=wide), bench.normal(cols, dtype=wide)
    delta, grad_out, out = (
        bench.normal(rows, cols),
        bench.normal(rows, cols),
        bench.blank(rows, cols),
    )
    total, grad_total, gradient = (bench.normal(rows, cols, dtype=wide) for _ in range(3))
    bench.code = _dtypes.CODES[wide]
    fields = {"rows": rows, "cols": cols, "eps": 0.1, "inner_dtype": inner, "weight": weight}
    bench.run("add_norm", **fields, residual=residual, delta=delta, total=total, out=out)
    x, w, g = bench.get(residual) + bench.get(delta), bench.get(weight), bench.get(grad_out)
    bench.assert_close(total, x)
    bench.assert_close(out, rms_norm(x, w, 0.1))
    arrays = {"total": total, "grad_out": grad_out, "grad_total": grad_total if adds else 0}
    bench.run("norm_backward", **fields, **arrays, gradient=gradient)
    direction = bench.random.standard_normal((rows, cols))
    expected = (slope(lambda x: rms_norm(x, w, 0.1), x, direction) * g).sum(1)
    found = ((bench.get(gradient) - adds * bench.get(grad_total)) * direction).sum(1)
    np.testing.assert_allclose(found, expected, atol=1e-5 * cols)


@pytest.mark.parametrize(("rows", "cols"), [(66000, 8), (3, 4104)])
def test_the_gradients_of_swiglu(bench, rows, cols):
    arrays = {name: bench.normal(rows, cols, scale=3) for name in ("gate", "up", "out")}
    grad_gate, grad_up = bench.blank(rows, cols), bench.blank(rows, cols)
    sizes = {"rows": rows, "cols": cols, "stride": cols}
    bench.run("swiglu_backward", **sizes, **arrays, grad_gate=grad_gate, grad_up=grad_up)
    gate, up, gradient = map(bench.get, arrays.values())

    def silu(x):
        return x / (1 + np.exp(-x))

    bench.assert_close(grad_gate, slope(silu, gate, 1) * up * gradient)
    bench.assert_close(grad_up, silu(gate) * gradient)


@pytest.mark.parametrize(
    ("tokens", "angles", "heads", "size"), [(6, 3, 5, 16), (4, 4, 40, 128), (1, 1, 3, 80)]
)
@pytest.mark.parametrize("backward", [False, True])
def test_rotate(bench, tokens, angles, heads, size, backward):
    wide = np.dtype("float32") if heads == 40 else bench.dtype
    cos, sin = bench.normal(angles, size, dtype=wide), bench.normal(angles, size, dtype=wide)
    x, out = bench.normal(tokens, heads, size), bench.blank(tokens, heads, size)
    sizes = {"tokens": tokens, "angles": angles, "heads": heads, "head_size": size}
    arrays = {"x": x, "out": out, "cos": cos, "sin": sin}
    bench.run("rotate", **sizes, **arrays, backward=backward, angle_dtype=_dtypes.CODES[wide])
    rows = np.arange(tokens) % angles
    turn = np.roll(np.eye(size), size // 2, 1) * np.repeat([-1, 1], size // 2)
    matrices = np.eye(size) * bench.get(cos)[rows, None] + turn * bench.get(sin)[rows, None]
    bench.assert_close(out, bench.get(x) @ (matrices.swapaxes(1, 2) if backward else matrices))


@pytest.mark.parametrize("m", [1, 2, 7])
@pytest.mark.parametrize(
    "shapes",
    [
        [(16, 4096), (8, 4096), (16, 4096)],
        [(4101, 16), (70, 4), (9, 8), (33, 16)],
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


@pytest.mark.parametrize(
    ("m", "inputs", "sizes"),
    [
        (1, 8, [(8, 1)]),
        (37, 200, [(136, 16), (72, 0), (264, 5)]),
        (300, 2120, [(64, 0), (1096, 40)]),
        (64, 128, [(128, 64), (128, 17), (64, 8)]),
        (2410, 72, [(72, 16), (40, 8)]),  # more tiles of rows than a GPU has processors
    ],
)
@pytest.mark.parametrize("drops", [False, True])
def test_adapters(bench, m, inputs, sizes, drops):
    weight_dtype = bench.dtype if drops else _dtypes.FLOAT32
    group = {"m": m, "inputs": inputs, "count": len(sizes), "dtype": bench.code}
    if not bench.backend.name.startswith("cuda") or bench.dtype == _dtypes.FLOAT32:
        pytest.skip("PyTorch's operators serve here")
    if cuda.multiplies_only_float16(bench.backend.target):
        pytest.skip("they need sm_80")
    nbytes = layers.workspace_bytes(bench.backend, "adapt", group | {"adapters": sizes})
    x, entries = bench.normal(m, inputs), []
    for outputs, rank in sizes:
        entry = {"y": bench.normal(m, outputs), "grad_x": bench.normal(m, inputs)}
        if rank:
            for name, shape in {"a": (rank, inputs), "b": (outputs, rank)}.items():
                values = bench.random.standard_normal(shape) / shape[1] ** 0.5
                entry[name] = bench.put(values.astype(bench.dtype), weight_dtype)
                entry[f"grad_{name}"] = bench.put(np.full(shape, np.nan), weight_dtype)
        if rank and drops:
            entry["mask"] = bench.put(bench.random.random((m, inputs)) < 0.8, np.uint8)
        entries.append(entry)
    before = [{name: bench.get(array) for name, array in entry.items()} for entry in entries]
    scale, gain = 0.5, 1.25 if drops else 1
    group |= {"x": x, "weight_dtype": _dtypes.CODES[weight_dtype]}
    group["workspace"] = bench.put(np.full(nbytes, 255), np.uint8)
    group["adapters"] = [
        {name: bench.at(array) for name, array in entry.items()}
        | {"outputs": outputs, "rank": rank, "scale": scale, "gain": gain}
        for entry, (outputs, rank) in zip(entries, sizes, strict=True)
    ]
    bench.run("adapt_backward", **group)
    bench.run("adapt", **group)
    grad_x = sum(each["grad_x"] for each in before)
    for entry, each in zip(entries, before, strict=True):
        y = each["y"]
        if "a" in each:
            kept = gain * each.get("mask", 1)
            dropped, grad_inner = kept * bench.get(x), scale * y @ each["b"]
            inner = dropped @ each["a"].T
            bench.assert_close(entry["grad_a"], grad_inner.T @ dropped)
            found = bench.get(entry["grad_b"]) - scale * y.T @ inner
            assert np.linalg.norm(found) <= bench.rounding * np.linalg.norm(scale * y.T @ inner)
            grad_x, y = grad_x + kept * (grad_inner @ each["a"]), y + scale * inner @ each["b"].T
        bench.assert_close(entry["y"], y)
    bench.assert_close(entries[0]["grad_x"], grad_x)
