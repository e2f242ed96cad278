"""The kernels of a transformer's layers on every backend, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import BackendError, _dtypes, _loader
from fewbits._calls import layers, memory

ROUNDING = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}

pytestmark = pytest.mark.sanitizer


class Bench:
    """Puts arrays where a backend can reach them, amid poison, and runs calls on them."""

    def __init__(self, place, dtype):
        self.place, self.backend = place, _loader.backend_for(place.device)
        self.dtype, self.rounding = _dtypes.named(dtype), ROUNDING[dtype]
        self.code, self.random = _dtypes.CODES[self.dtype], np.random.default_rng(0)
        self._fences = []

    def put(self, values, dtype=None):
        array, check = self.place.fenced(np.asarray(values).astype(dtype or self.dtype))
        self._fences.append((array, check))
        return array

    def normal(self, *shape, scale=1.0, dtype=None):
        return self.put(self.random.standard_normal(shape) * scale, dtype)

    def blank(self, *shape, dtype=None):
        return self.put(np.full(shape, np.nan if dtype is None else -1), dtype)

    def get(self, array):
        return self.place.get(array).astype(np.float64)

    def at(self, array):
        return self.place.adapter.address(array)

    def run(self, name, **fields):
        plain = {key: self.at(v) if hasattr(v, "shape") else v for key, v in fields.items()}
        if name != "multiply_dense":
            plain["dtype"] = self.code
        self.backend.check(layers.bind(self.backend, name, plain)(0))
        if self.place.on_gpu:
            memory.synchronize(self.backend, 0)
        for _, check in self._fences:
            check()

    def assert_close(self, array, expected):
        errors = np.linalg.norm(self.get(array) - expected, axis=-1)
        assert (errors <= self.rounding * np.linalg.norm(expected, axis=-1)).all()


@pytest.fixture(params=ROUNDING)
def bench(request, backend):
    if backend.backend.startswith("xpu"):
        pytest.skip("PyTorch's operators serve on XPU")
    return Bench(backend, request.param)


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


@pytest.mark.parametrize(("rows", "cols"), [(1, 8), (3, 576), (2, 4096), (2, 18440)])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(bench, rows, cols, adds):
    residual, change = bench.normal(rows, cols, scale=0.1), bench.normal(rows, cols, scale=0.1)
    weight, out = bench.normal(cols), bench.blank(rows, cols)
    total = bench.get(residual) + adds * bench.get(change)
    arrays = {"residual": residual, "change": change if adds else 0, "weight": weight, "out": out}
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
    change, of_out, out = (
        bench.normal(rows, cols),
        bench.normal(rows, cols),
        bench.blank(rows, cols),
    )
    total, of_total, gradient = (bench.normal(rows, cols, dtype=wide) for _ in range(3))
    bench.code = _dtypes.CODES[wide]
    fields = {"rows": rows, "cols": cols, "eps": 0.1, "inner_dtype": inner, "weight": weight}
    bench.run("add_norm", **fields, residual=residual, change=change, total=total, out=out)
    x, w, g = bench.get(residual) + bench.get(change), bench.get(weight), bench.get(of_out)
    bench.assert_close(total, x)
    bench.assert_close(out, rms_norm(x, w, 0.1))
    arrays = {"total": total, "of_out": of_out, "of_total": of_total if adds else 0}
    bench.run("norm_backward", **fields, **arrays, gradient=gradient)
    direction = bench.random.standard_normal((rows, cols))
    expected = (slope(lambda x: rms_norm(x, w, 0.1), x, direction) * g).sum(1)
    found = ((bench.get(gradient) - adds * bench.get(of_total)) * direction).sum(1)
    np.testing.assert_allclose(found, expected, atol=1e-5 * cols)


@pytest.mark.parametrize(("rows", "cols"), [(66000, 8), (3, 4104)])
def test_the_gradients_of_swiglu(bench, rows, cols):
    arrays = {name: bench.normal(rows, cols, scale=3) for name in ("gate", "up", "out")}
    of_gate, of_up = bench.blank(rows, cols), bench.blank(rows, cols)
    sizes = {"rows": rows, "cols": cols, "stride": cols}
    bench.run("swiglu_backward", **sizes, **arrays, of_gate=of_gate, of_up=of_up)
    gate, up, gradient = map(bench.get, arrays.values())

    def silu(x):
        return x / (1 + np.exp(-x))

    bench.assert_close(of_gate, slope(silu, gate, 1) * up * gradient)
    bench.assert_close(of_up, silu(gate) * gradient)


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


ATTENTION = {
    "first token": {"length": 0},
    "short": {"length": 37, "batch": 3},
    "split": {"length": 2100, "size": 128},
    "split and padded": {"length": 700, "batch": 2, "masked": True},
    "window": {"length": 90, "window": 17, "masked": True},
    "split window": {"length": 1000, "window": 400},
    "window of one": {"length": 5, "window": 1},
    "no groups": {"heads": 2, "length": 300, "rotates": False},
    "groups of 3": {"heads": 6, "length": 130},
    "groups of 7": {"heads": 14, "length": 900, "size": 128, "norms": True},
    "groups of 11": {"heads": 22, "length": 70, "size": 80},
    "large heads": {"heads": 12, "length": 500, "size": 256, "softcap": 3.0},
    "small heads": {"size": 16, "length": 1500, "norms": True},
    "odd heads": {"size": 176, "length": 50, "sinks": True},
    "split sinks": {"length": 600, "sinks": True},
    "many sequences": {"batch": 70, "length": 9, "size": 16},
    "many long sequences": {"batch": 36, "length": 600, "size": 16, "masked": True},
}


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("exact", [False, True])
def test_attend(bench, name, exact):
    if exact and not bench.place.on_gpu:
        pytest.skip("the CPU has one kernel")
    case = {"batch": 1, "heads": 8, "size": 64, "window": 0, "softcap": 0.0} | ATTENTION[name]
    batch, heads, size, length = (case[key] for key in ("batch", "heads", "size", "length"))
    kv_heads, capacity, random = 2, length + 3, bench.random
    mask = np.ones((batch, capacity + 5), np.uint8)
    if case.get("masked"):
        mask &= random.random(mask.shape) < 0.8
        mask[0, : length // 2] = mask[:, length] = 0
    # What is hidden, or not yet written, must not be looked at.
    stored = random.standard_normal((2, batch, kv_heads, capacity, size))
    stored[..., length:, :] = np.nan
    stored = np.where(mask[:, None, :capacity, None], stored, np.nan)
    keys, values = map(bench.put, stored)
    table = [bench.at(keys), bench.at(values), capacity, length, 0, 0]
    if case.get("masked"):
        table[4:] = bench.at(bench.put(mask, np.uint8)), mask.shape[1]
    fields = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    fields["exact"] = exact
    nbytes = layers.workspace_bytes(bench.backend, "attend", fields | {"dtype": bench.code})
    fields |= {
        "q": bench.normal(batch, heads, size),
        "k": bench.normal(batch, kv_heads, size),
        "v": bench.normal(batch, kv_heads, size),
        "window": case["window"],
        "softcap": case["softcap"],
        "scale": size**-0.5,
        "cache": bench.put(table, np.int64),
        "workspace": bench.put(np.zeros(nbytes), np.uint8),
    }
    q, k, v = (bench.get(fields[key]) for key in "qkv")
    if case.get("norms"):
        fields |= {"q_norm": bench.normal(size), "k_norm": bench.normal(size), "eps": 0.1}
        q, k = (rms_norm(x, bench.get(fields[f"{n}_norm"]), 0.1) for x, n in ((q, "q"), (k, "k")))
    if case.get("rotates", True):
        angles = random.random((batch, size)) * 7
        fields |= {"cos": bench.put(np.cos(angles)), "sin": bench.put(np.sin(angles))}
        cos, sin = (bench.get(fields[key])[:, None] for key in ("cos", "sin"))
        signs = np.repeat([-1, 1], size // 2)
        q, k = (x * cos + np.roll(x, size // 2, -1) * signs * sin for x in (q, k))
    sinks = np.full(heads, -np.inf)
    if case.get("sinks"):
        fields["sinks"] = bench.put(sinks := random.standard_normal(heads) + 4, np.float32)

    before = [bench.get(keys), bench.get(values)]
    seen = mask[:, :capacity].astype(bool)
    seen[:, length], seen[:, length + 1 :] = True, False
    seen[:, : max(0, length + 1 - case["window"]) if case["window"] else 0] = False
    old = [np.nan_to_num(each).repeat(heads // kv_heads, 1) for each in before]
    old[0][:, :, length], old[1][:, :, length] = (x.repeat(heads // kv_heads, 1) for x in (k, v))
    scores = np.einsum("bhd,bhpd->bhp", q, old[0]) * size**-0.5
    if case["softcap"]:
        scores = case["softcap"] * np.tanh(scores / case["softcap"])
    weights = np.exp(scores) * seen[:, None]
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None]
    # Rounding q and k moves every score.
    bench.rounding *= 3 if case.get("norms") else 2
    for _ in range(2):  # the workspace is left ready for another call
        out = bench.blank(batch, heads, size)
        bench.run("attend", **fields, out=out)
        bench.assert_close(out, np.einsum("bhp,bhpd->bhd", weights, old[1]))
    for array, was, new in zip((keys, values), before, (k, v), strict=True):
        now = bench.get(array)
        assert np.linalg.norm(now[:, :, length] - new) <= bench.rounding * np.linalg.norm(new)
        np.testing.assert_array_equal(np.delete(now, length, 2), np.delete(was, length, 2))


@pytest.mark.parametrize("m", [1, 2, 7])
@pytest.mark.parametrize(
    "shapes",
    [
        [(16, 4096), (8, 4096), (16, 4096)],
        [(4101, 16), (70, 4), (9, 8)],
        [(5, 14336)],
        [(1300, 99)],
    ],
    ids=str,
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_dense_products(bench, m, shapes, accumulate):
    """Float32 adapters on a 16-bit model: down into float32, and up from it."""
    x_dtype, y_dtype = (np.dtype("float32"), bench.dtype)[:: 1 if accumulate else -1]
    w_dtype = bench.dtype if m == 2 else np.dtype("float32")
    arrays = [
        (
            bench.normal(m, k, dtype=x_dtype),
            bench.normal(n, k, scale=k**-0.5, dtype=w_dtype),
            bench.normal(m, n, dtype=y_dtype),
        )
        for n, k in shapes
    ]
    wanted = [0.5 * bench.get(x) @ bench.get(w).T + accumulate * bench.get(y) for x, w, y in arrays]
    products = [(*w.shape, 0.5, *map(bench.at, (x, w, y))) for x, w, y in arrays]
    codes = {"x_dtype": x_dtype, "weight_dtype": w_dtype, "y_dtype": y_dtype}
    codes = {name: _dtypes.CODES[dtype] for name, dtype in codes.items()}
    fields = {"m": m, "accumulate": accumulate, "count": len(products), "products": products}
    bench.run("multiply_dense", **codes, **fields)
    for (_, _, y), expected in zip(arrays, wanted, strict=True):
        bench.assert_close(y, expected)


@pytest.mark.parametrize(
    ("tokens", "experts", "top", "cols"),
    [(1, 128, 8, 2048), (5, 3, 3, 8), (40, 60, 7, 72), (2, 1024, 1, 4104)],
)
@pytest.mark.parametrize("renormalize", [False, True])
def test_routing(bench, tokens, experts, top, cols, renormalize):
    # Coarse logits, so that there are ties.
    logits = bench.put(np.round(bench.random.standard_normal((tokens, experts)) * 4) / 4)
    fields = {"tokens": tokens, "experts": experts, "top": top, "cols": cols} | {
        "renormalize": renormalize,
        "logits": logits,
        "x": bench.normal(tokens, cols),
        "choices": bench.blank(tokens, top, dtype=np.int32),
        "places": bench.blank(tokens, top, dtype=np.int32),
        "shares": bench.blank(tokens, top, dtype=np.float32),
        "offsets": bench.blank(experts + 1, dtype=np.int32),
        "sorted": bench.blank(tokens * top, cols),
        "out": bench.blank(tokens, cols),
    }
    bench.run("route", **fields)
    choices = np.argsort(-bench.get(logits), kind="stable")[:, :top]
    order = np.argsort(choices, None, kind="stable")
    places, weights = np.argsort(order).reshape(tokens, top), np.exp(bench.get(logits))
    shares = np.take_along_axis(weights, choices, 1)
    shares /= (shares if renormalize else weights).sum(1, keepdims=True)
    exact = {
        "choices": choices,
        "places": places,
        "offsets": np.searchsorted(choices.flat[order], np.arange(experts + 1)),
        "sorted": bench.get(fields["x"])[order // top],
    }
    for name, expected in exact.items():
        np.testing.assert_array_equal(bench.get(fields[name]), expected, name)
    bench.assert_close(fields["shares"], shares)

    results = fields["sorted"] = bench.normal(tokens * top, cols)
    bench.run("combine", **fields)
    bench.assert_close(fields["out"], (bench.get(results)[places] * shares[..., None]).sum(1))


def test_logits_that_are_not_numbers_route_within_bounds(bench):
    logits = bench.put([[np.nan, 1, np.nan, -np.inf], [np.nan] * 4, [-np.inf] * 4])
    indices = {name: bench.blank(3, 2, dtype=np.int32) for name in ("choices", "places", "shares")}
    arrays = {"x": bench.normal(3, 8), "sorted": bench.blank(6, 8), "out": bench.blank(3, 8)}
    offsets = bench.blank(5, dtype=np.int32)
    sizes = {"tokens": 3, "experts": 4, "top": 2, "cols": 8}
    bench.run("route", **sizes, **indices, **arrays, logits=logits, offsets=offsets)
    assert sorted(bench.get(indices["places"]).flat) == list(range(6))
    assert set(bench.get(indices["choices"]).flat) <= set(range(4))
    assert bench.get(offsets)[-1] == 6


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
    try:
        nbytes = layers.workspace_bytes(bench.backend, "adapt", group | {"adapters": sizes})
    except BackendError:
        pytest.skip("PyTorch's operators serve here")
    x, entries = bench.normal(m, inputs), []
    for outputs, rank in sizes:
        entry = {"y": bench.normal(m, outputs), "of_x": bench.normal(m, inputs)}
        if rank:
            for name, shape in {"a": (rank, inputs), "b": (outputs, rank)}.items():
                values = bench.random.standard_normal(shape) / shape[1] ** 0.5
                entry[name] = bench.put(values.astype(bench.dtype), weight_dtype)
                entry[f"of_{name}"] = bench.put(np.full(shape, np.nan), weight_dtype)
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
    of_x = sum(each["of_x"] for each in before)
    for entry, each in zip(entries, before, strict=True):
        y = each["y"]
        if "a" in each:
            kept = gain * each.get("mask", 1)
            dropped, of_inner = kept * bench.get(x), scale * y @ each["b"]
            inner = dropped @ each["a"].T
            bench.assert_close(entry["of_a"], of_inner.T @ dropped)
            found = bench.get(entry["of_b"]) - scale * y.T @ inner
            assert np.linalg.norm(found) <= bench.rounding * np.linalg.norm(scale * y.T @ inner)
            of_x, y = of_x + kept * (of_inner @ each["a"]), y + scale * inner @ each["b"].T
        bench.assert_close(entry["y"], y)
    bench.assert_close(entries[0]["of_x"], of_x)
