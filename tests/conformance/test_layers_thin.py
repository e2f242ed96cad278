"""Products with one thin side, and a weight decoded with its adapter, against NumPy in float64."""

import fewbits as fb
import numpy as np
import pytest
from fewbits import _dtypes
from fewbits._calls import layers, memory
from fewbits._calls.products import Plan, Request
from fewbits._calls.weights import Weight
from fewbits._errors import BackendError
from fewbits._loader import cuda
from reference import TOLERANCE, relative_error

pytestmark = pytest.mark.sanitizer
FLOAT32 = _dtypes.FLOAT32
_TILES = (*(f"tiles_{rows}" for rows in (104, 128, 192, 208, 256)), "long_128", "wide_128")


def workspace(bench, name, fields):
    """None if the backend refuses, as all but CUDA in 16 bits must."""
    fields = fields | {"dtype": bench.code}
    is_cuda = bench.backend.name.startswith("cuda") and bench.dtype != FLOAT32
    if is_cuda and not cuda.multiplies_only_float16(bench.backend.target):
        nbytes = layers.workspace_bytes(bench.backend, name, fields)
        return bench.put(np.full(nbytes + 16, 255), np.uint8)
    with pytest.raises(BackendError, match=r"this library has no|need sm_80"):
        layers.workspace_bytes(bench.backend, name, fields)
    return None


def run(bench, name, packs_itself, **fields):
    if not packs_itself:
        plain = {key: bench.at(v) if hasattr(v, "shape") else v for key, v in fields.items()}
        request = layers.bind(bench.backend, name, plain | {"dtype": bench.code}).args[0]
        ffi, kind = bench.backend.ffi, "merger" if name == "merge" else "product"
        requests = ffi.new(f"{ffi.typeof(request).cname}[]", [request] * 17)  # in several launches
        bench.run("pack_factors", **{f"{kind}s": requests, f"{kind}_count": 17})
    bench.run(name, **fields, is_packed=not packs_itself)


def factor_of(bench, shape, is_rank_last):
    """Its values, its array and its view. In float32, it needs no rounding."""
    values = (bench.random.standard_normal(shape) / shape[-1] ** 0.5).astype(bench.dtype)
    view = (lambda x: x.swapaxes(-1, -2)) if is_rank_last else (lambda x: x)
    return values.astype(np.float64), bench.put(view(values), FLOAT32), view


@pytest.mark.parametrize(
    ("m", "offsets", "sizes"),
    [
        (1, None, [(8, 4)]),
        (37, None, [(200, 16), (200, 8), (200, 20), (200, 32), (72, 4)]),
        (300, None, [(2120, 40), (64, 64)]),
        (2410, None, [(72, 16), (40, 8)]),  # more tiles of rows than a GPU has processors
        (150, [0, 0, 1, 64, 64, 131, 140], [(136, 8), (264, 16)]),
        (700, [0, 31, 700], [(72, 24)]),
    ],
)
@pytest.mark.parametrize("kind", layers.THIN_KINDS)
@pytest.mark.parametrize("is_plain", [False, True])
def test_thin_products(bench, m, offsets, sizes, kind, is_plain):
    bounds = np.array(offsets or [0, m])
    owns = (bounds[:-1, None] <= np.arange(m)) & (np.arange(m) < bounds[1:, None])
    shared, products, checks = {cols: bench.normal(m, cols) for cols, _ in sizes}, [], []
    for cols, rank in sizes:
        wide, thin = (
            bench.normal(m, cols) if kind == "widen" else shared[cols],
            bench.normal(m, rank),
        )
        values, factor, view = factor_of(bench, (len(owns), rank, cols), not is_plain)
        mask = 1 if is_plain else bench.random.random((m, cols)) < 0.8
        product = {"cols": cols, "rank": rank, "scale": 0.5, "adds": not is_plain}
        product |= {"wide": bench.at(wide), "thin": bench.at(thin)}
        product["mask"] = 0 if is_plain else bench.at(bench.put(mask, np.uint8))
        products.append(product | {"factor": bench.strided(factor, view)})
        x, inner = bench.get(wide), 0.5 * owns[..., None] * bench.get(thin)
        if kind == "narrow":
            checks.append(
                (thin, 0.5 * (owns[..., None] * (x * mask @ values.swapaxes(1, 2))).sum(0))
            )
        elif kind == "widen":
            checks.append((wide, mask * (inner @ values).sum(0) + x * (not is_plain)))
        else:
            checks.append((factor, inner.swapaxes(1, 2) @ (x * mask), view))
    fields = {"kind": layers.THIN_KINDS.index(kind), "m": m, "groups": len(owns) if offsets else 0}
    fields |= {"count": len(products), "products": products}
    if (memory := workspace(bench, "multiply_thin", fields)) is not None:
        given = bench.put(offsets, np.int32) if offsets else 0
        run(bench, "multiply_thin", is_plain or offsets, **fields, offsets=given, workspace=memory)
        for check in checks:
            bench.assert_close(*check)


@pytest.mark.parametrize(("shape", "rank"), [((8, 64), 1), ((77, 328), 16), ((300, 1024), 41)])
@pytest.mark.parametrize("options", [{"format": "nf4"}, {"format": "fp4", "nested": True}])
def test_a_weight_with_its_adapter(bench, shape, rank, options):
    q = fb.quantize(bench.random.standard_normal(shape).astype(np.float32) / 64, **options)
    parts = {name: bench.at(bench.put(part, part.dtype)) for name, part in q._parts.items()}
    weight = Weight(bench.backend, q._layout, parts, None)
    fields, values = {"weight": weight.struct, "rank": rank, "scale": 2}, []
    for name, size in zip(("of_rows", "of_cols"), shape, strict=True):
        own, array, view = factor_of(bench, (rank, size), name == "of_rows")
        fields[name], values = bench.strided(array, view), [*values, own]
    if (memory := workspace(bench, "merge", fields)) is not None:
        run(
            bench, "merge", rank == 16, **fields, out=(out := bench.blank(*shape)), workspace=memory
        )
        bench.assert_close(out, fb.dequantize(q) + 2 * values[0].T @ values[1])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("m", "shape", "rank"), [(300, (320, 2048), 16), (70, (1088, 192), 36)])
def test_a_product_adds_its_adapter(bench, backward, m, shape, rank):
    """By each of Hopper's kernels that can. The first shape makes them split K."""
    w = np.random.default_rng(0).standard_normal(shape, np.float32) / shape[1] ** 0.5
    q, lib = bench.place.hold(fb.quantize(w, "nf4").to_dict("w")), bench.backend.lib
    weight = Weight(bench.backend, q._layout, {n: bench.at(x) for n, x in q._parts.items()}, q)
    w = np.float64(fb.dequantize(fb.quantize(w, "nf4")))
    w = w if backward else w.T
    x, thin, cols = bench.normal(m, len(w)), bench.normal(m, rank), w.shape[1]
    factor = (bench.random.standard_normal((rank, cols)) / rank**0.5).astype(bench.dtype)
    view = np.asarray if backward else np.transpose
    held = bench.put(view(factor), np.float32 if rank == 16 else bench.dtype)
    adapter = {"cols": cols, "rank": rank, "scale": 0.5, "thin": bench.at(thin)}
    fields = {"dtype": bench.code, "kind": layers.THIN_KINDS.index("widen"), "m": m, "count": 1}
    fields["products"] = [adapter | {"factor": bench.strided(held, view)}]
    request = bench.backend.ffi.new("fb_thin_products*", fields)
    expected = bench.get(x) @ w + 0.5 * np.float64(bench.get(thin)) @ np.float64(factor)
    for name in (None, *(f"wgmma_{each}" for each in _TILES)):
        try:
            plan = Plan(weight, Request(backward, m, 0, *[bench.dtype] * 2, False, 0, False, name))
        except (BackendError, ValueError):  # no such kernel here, or not for this product
            continue
        y, spare = bench.blank(m, cols), bench.put(np.zeros(plan.workspace_bytes + 1), np.uint8)
        operands = bench.at(x), 0, 0, bench.at(y), bench.at(spare), 0
        is_taken = bool(lib.fb_takes_adapters(plan.struct, request))
        assert is_taken or not name
        assert is_taken != bool(lib.fb_multiply_adapted(plan.struct, request, *operands))
        if is_taken:
            memory.synchronize(bench.backend, 0)
            assert relative_error(bench.get(y), expected) < 2 * TOLERANCE[bench.dtype.name], name
            bench.check_fences()
