"""Products that run the programs which make their x, and siblings that share its rounding."""

import format_cases
import numpy as np
import pytest
import reference
from fewbits._calls import memory
from fewbits._calls.layers import THIN_KINDS
from fewbits._calls.products import Plan, Request, Sibling
from fewbits._calls.weights import Weight
from layer_bench import op, programs_of

pytestmark = pytest.mark.sanitizer
ROWS = 520
SCHEMES = [("fp8", "nf4"), ("fp8", "q4_k"), ("fp8", "block_fp8"), ("int8", "nf4"), ("int8", "w8a8")]
every_scheme = pytest.mark.parametrize(("kind", "format"), SCHEMES)


class Layer:
    def __init__(self, bench, kind, format, shape, seed=0, rows=ROWS):
        if kind and not bench.place.rounds_to(kind):
            pytest.skip(f"this device lacks {kind}")
        stored = format_cases.random_weight(format, shape, seed=seed).to_dict("w")
        self.bench, self.q = bench, bench.place.hold(stored)
        addresses = {name: bench.at(part) for name, part in self.q._parts.items()}
        self.weight = Weight(bench.backend, self.q._layout, addresses, self.q)
        self.request = Request(
            False, rows, 0, bench.dtype, bench.dtype, False, 0, False, None, kind
        )
        self.bias, self.y = bench.normal(shape[0]), bench.blank(rows, shape[0])

    def run(self, x, siblings=(), programs=None, keeps_x=True, adapters=()):
        bench = self.bench
        others = [Sibling(each.weight, bench.at(each.bias), bench.at(each.y)) for each in siblings]
        plan, backend = Plan(self.weight, self.request, others), bench.backend
        self.kernel = plan.kernel
        workspace = bench.put(np.full(plan.workspace_bytes + 1, 255), np.uint8)
        operands = bench.at(x), bench.at(self.bias), 0, bench.at(self.y), bench.at(workspace), 0
        if programs:
            struct = backend.ffi.new("fb_programs*", programs)
            backend.check(backend.lib.fb_multiply_result(plan.struct, struct, keeps_x, *operands))
        elif adapters:
            fields = {"dtype": bench.code, "kind": THIN_KINDS.index("widen"), "m": ROWS}
            fields |= {"count": len(adapters), "products": adapters}
            struct = backend.ffi.new("fb_thin_products*", fields)
            if not backend.lib.fb_takes_adapters(plan.struct, struct):
                assert "wgmma" not in plan.kernel or bench.dtype == np.float32
                assert backend.lib.fb_multiply_adapted(plan.struct, struct, *operands)
                return None
            backend.check(backend.lib.fb_multiply_adapted(plan.struct, struct, *operands))
        else:
            plan.run(*operands)
        if bench.place.on_gpu:
            memory.synchronize(backend, 0)
        bench.check_fences()
        return bench.place.get(self.y)


def norm(bench, x, cols):
    shape = 2, ROWS // 2, cols
    arrays = [bench.normal(*each) for each in (shape, shape, (2, 1, cols))]
    delta, residual, weight = (
        bench.strided(a, lambda v: np.broadcast_to(v, shape)) for a in arrays
    )
    code = [op("load", delta), op("add", residual, rounding=bench.code), op("center")]
    code += [op("norm", constant=0.1), op("mul", weight, constant=1)]
    return [(shape, [*code, op("store", bench.strided(x, lambda v: v.reshape(shape)))])]


def gate(bench, x, cols):
    first, second = (bench.strided(bench.normal(ROWS * cols)) for _ in range(2))
    out = bench.strided(x, np.ravel)
    return [((ROWS * cols,), [op("load", first), op("mul", second, "silu"), op("store", out)])]


def concatenation(bench, x, cols):
    pieces = [(slice(0, 1024), 1024, "identity"), (slice(1024, None), cols - 1024, "gelu_tanh")]
    return [
        (
            (ROWS, width),
            [
                op("load", bench.strided(bench.normal(ROWS, width)), function),
                op("store", bench.strided(x, lambda v, columns=columns: v[:, columns])),
            ],
        )
        for columns, width, function in pieces
    ]


def exponential(bench, x, cols):
    """No prologue computes it."""
    code = [op("load", bench.strided(bench.normal(ROWS, cols)), "exp")]
    return [((ROWS, cols), [*code, op("store", bench.strided(x))])]


@every_scheme
@pytest.mark.parametrize("source", [norm, gate, concatenation, exponential])
def test_the_result_is_that_of_the_two_calls(bench, kind, format, source):
    cols = 1280
    layer, x = Layer(bench, kind, format, (24, cols)), bench.blank(ROWS, cols)
    programs = programs_of(*source(bench, x, cols))
    without_x = layer.run(x, programs=programs, keeps_x=False)
    is_fused = bench.place.on_gpu and source is not exponential
    assert np.isnan(bench.get(x)).all() == is_fused
    reference.assert_same_bits(layer.run(x, programs=programs), without_x)
    kept = bench.get(x)
    reference.assert_same_bits(layer.run(x), without_x)
    bench.run("interpret", **programs)
    bench.assert_close(x, kept)


@every_scheme
def test_siblings_share_the_rounding_on_a_gpu(bench, kind, format):
    if not bench.place.on_gpu:
        pytest.skip("a call costs the CPU too little")
    layers = [Layer(bench, kind, format, (n, 512), n) for n in (3000, 136, 256, 1000)]
    x = bench.normal(ROWS, 512)
    together = [layers[0].run(x, layers[1:]), *(bench.place.get(each.y) for each in layers[1:])]
    for layer, y in zip(layers, together, strict=True):
        reference.assert_same_bits(y, layer.run(x))


@every_scheme
@pytest.mark.parametrize("sizes", [[(8200, 16), (136, 8), (250, 40)], [(264, 64)]])
def test_adapters_are_added_or_refused(bench, kind, format, sizes):
    sizes = sizes if bench.place.on_gpu else [(24, sizes[0][1])]
    layers = [Layer(bench, kind, format, (n, 256), n) for n, _ in sizes]
    x, adapters, expected = bench.normal(ROWS, 256), [], []
    for layer, (n, rank) in zip(layers, sizes, strict=True):
        plain, thin = np.float64(layer.run(x)), bench.normal(ROWS, rank)
        factor = bench.random.standard_normal((rank, n)) * plain.std() / rank**0.5
        factor = factor.astype(bench.dtype)
        expected.append(plain + 0.5 * np.float64(bench.get(thin)) @ np.float64(factor))
        view = np.transpose if rank < 40 else np.asarray
        held = bench.put(view(factor), bench.dtype if rank == 8 else np.float32)
        adapters.append({"cols": n, "rank": rank, "scale": 0.5, "thin": bench.at(thin)})
        adapters[-1]["factor"] = bench.strided(held, view)
    if layers[0].run(x, layers[1:], adapters=adapters) is not None:
        for layer, y in zip(layers, expected, strict=True):
            found = bench.place.get(layer.y)
            assert reference.relative_error(found, y) < 2 * reference.TOLERANCE[bench.dtype.name]


@pytest.mark.parametrize("format", ["nf4", "mxfp4", "q8_0"])
@pytest.mark.parametrize(("outputs", "cols"), [(300, 14336), (4300, 1344), (16, 64)])
@pytest.mark.parametrize("names", ["identity silu", "sigmoid identity", "gelu_tanh", "silu silu"])
def test_one_row_that_a_gate_makes(bench, format, outputs, cols, names):
    """On a GPU each warp makes its own columns, unless both operands have a function."""
    layer, x = Layer(bench, None, format, (outputs, cols), rows=1), bench.blank(cols)
    pairs = zip(("load", "mul"), names.split(), strict=False)
    code = [op(name, bench.strided(bench.normal(cols)), function) for name, function in pairs]
    programs = programs_of(((cols,), [*code, op("store", bench.strided(x))]))
    without_x = layer.run(x, programs=programs, keeps_x=False)
    is_fused = layer.kernel == "mma_rows_8" and names != "silu silu"
    assert np.isnan(bench.get(x)).all() == is_fused
    reference.assert_same_bits(layer.run(x, programs=programs), without_x)
    kept = bench.get(x)
    bench.run("interpret", **programs)
    np.testing.assert_array_equal(bench.get(x), kept)
    reference.assert_same_bits(layer.run(x), without_x)
