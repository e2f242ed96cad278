"""The interpreter on every backend, against NumPy in float64."""

import math

import numpy as np
import pytest
from fewbits import BackendError, _dtypes
from fewbits._calls import layers
from layer_bench import Bench, op, programs_of, rms_norm, sigmoid

pytestmark = pytest.mark.sanitizer
FLOAT32 = _dtypes.FLOAT32


def run(bench, *programs):
    bench.run("interpret", **programs_of(*programs))


def test_python_repeats_the_header(backend):
    lib = Bench(backend, "float32").backend.lib
    for name, value in vars(layers).items():
        if name.isupper() and type(value) is int:
            assert value == getattr(lib, f"FB_{name}")
    tables = [
        ("OP_", layers.OPCODES),
        *(("", t) for t in (layers.FUNCTIONS, layers.PLACES, layers.SCORINGS)),
    ]
    for prefix, names in tables:
        assert [getattr(lib, f"FB_{prefix}{name.upper()}") for name in names] == list(
            range(len(names))
        )


FUNCTIONS = {
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "softplus": lambda x: np.logaddexp(0, x),
    "rsqrt": lambda x: x**-0.5,
    **{name: getattr(np, name) for name in ("tanh", "exp", "log", "sqrt", "sin", "cos", "abs")},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(bench, name):
    values = bench.random.standard_normal((3, 77)) * [[0.01], [1], [2.5]]
    if name in ("sin", "cos", "tanh", "sigmoid", "silu", "gelu_tanh", "softplus"):
        values[2, :4] = -3000, 3000, -90, 90
    x = bench.put(abs(values) if name in ("log", "sqrt", "rsqrt") else values)
    out = bench.blank(3, 77)
    run(bench, ((3, 77), [op("load", bench.strided(x), name), op("store", bench.strided(out))]))
    bench.assert_close(out, FUNCTIONS[name](bench.get(x)))


def test_arithmetic_keeps_what_is_not_finite(bench):
    a = bench.put([np.nan, 1, -np.inf, 2, 0, np.inf, -3, 5, 7])
    b = bench.put([1, np.nan, 2, np.inf, 0, 4, 8, -2, 0])
    expected = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    expected |= {"sub_from": lambda x, y: y - x, "div_into": lambda x, y: y / x}
    expected |= {"max": np.maximum, "min": np.minimum}
    outs = {name: bench.blank(9) for name in expected}
    x, y = bench.strided(a), bench.strided(b)
    run(
        bench,
        *(
            ((9,), [op("load", x), op(n, y), op("store", bench.strided(o))])
            for n, o in outs.items()
        ),
    )
    with np.errstate(all="ignore"):
        for name, function in expected.items():
            wanted = function(bench.get(a), bench.get(b))
            np.testing.assert_allclose(bench.get(outs[name]), wanted, bench.rounding)


ROWS = [(1, 8), (3, 5), (70, 24), (9, 128), (2, 260), (1, 2560), (5, 4096), (2, 8192), (300, 256)]
ROWS += [(700, 3000), (22000, 96)]  # for which a GPU has a kernel of their own


@pytest.mark.parametrize("shape", ROWS, ids=str)
@pytest.mark.parametrize("is_alone", [False, True])
def test_norms_around_a_residual(bench, shape, is_alone):
    """Alone and in 16 bits, this is a chain on a GPU."""
    arrays = [
        bench.normal(*each)
        for each in (shape, shape, shape[1:], shape[1:], shape[1:], (shape[0], 1))
    ]
    total, out, other = bench.blank(*shape), bench.blank(*shape), bench.blank(4)
    x, residual, first, second, bias, gate = (
        bench.strided(each, lambda v: np.broadcast_to(v, shape)) for each in arrays
    )
    code = [
        op("load", x),
        op("norm", constant=0.1, rounding=bench.code),
        op("mul", first, constant=1),
    ]
    code += [op("add", residual), op("add", constant=0.5), op("mul", gate, "sigmoid", bench.code)]
    code += [op("store", bench.strided(total)), op("center"), op("norm", constant=0.2)]
    code += [op("mul", second), op("add", bias), op("store", bench.strided(out))]
    beside = (4,), [op("load", constant=3), op("store", bench.strided(other))]
    run(bench, *[beside] * (not is_alone), (shape, code))
    x, residual, first, second, bias, gate = map(bench.get, arrays)
    bench.assert_close(total, (rms_norm(x, 1 + first, 0.1) + residual + 0.5) * sigmoid(gate))
    centered = bench.get(total) - bench.get(total).mean(-1, keepdims=True)
    bench.assert_close(out, rms_norm(centered, second, 0.2) + bias)
    assert is_alone or (bench.get(other) == 3).all()


@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_a_softmax_in_slots(bench, shape):
    x, out, sums = (
        bench.normal(*shape),
        bench.blank(*shape),
        bench.blank(shape[0], 1, dtype=FLOAT32),
    )
    code = [op("load", bench.strided(x)), op("amax"), op("sub_from", bench.strided(x))]
    code += [
        op("load", "accumulator", "exp"),
        op("store", "slot", index=7),
        op("sum", constant=0.01),
    ]
    code += [op("store", bench.strided(sums, lambda v: np.broadcast_to(v, shape)))]
    run(bench, (shape, [*code, op("div_into", "slot", index=7), op("store", bench.strided(out))]))
    powers = np.exp(bench.get(x) - bench.get(x).max(-1, keepdims=True))
    bench.assert_close(sums, 0.01 * powers.sum(-1, keepdims=True))
    bench.assert_close(out, 100 * powers / powers.sum(-1, keepdims=True))


@pytest.mark.parametrize("cols", [16, 2051, 14336])
def test_a_gate_on_views(bench, cols):
    both, out = bench.normal(2, 3, 2, 2 * cols), bench.blank(3, 2, 2, cols)
    halves = [lambda v: v[..., :cols], lambda v: v[..., cols:]]
    if cols == 2051:
        halves = [lambda v: v[..., ::2], lambda v: v[..., 1::2]]
    gate, up = (bench.strided(both, half) for half in halves)
    target = bench.strided(out, lambda v: v.swapaxes(0, 1))
    run(bench, ((2, 3, 2, cols), [op("load", up), op("mul", gate, "silu"), op("store", target)]))
    gate, up = (half(bench.get(both)) for half in halves)
    bench.assert_close(out, (up * gate * sigmoid(gate)).swapaxes(0, 1))


@pytest.mark.parametrize(
    "shape", [(3, 2, 6), (40, 3, 128), (700, 24, 128), (3, 300, 2600)], ids=str
)
def test_rope_of_adjacent_pairs(bench, shape):
    x, out = bench.normal(*shape), bench.blank(*shape)
    angles = [bench.normal(shape[0], 1, shape[2], dtype=FLOAT32) for _ in range(2)]
    cos, sin = (bench.strided(each, lambda v: np.broadcast_to(v, shape)) for each in angles)
    code = [op("load", bench.strided(x)), op("norm", constant=0.1), op("store", "slot", index=7)]
    code += [op("turn"), op("mul", sin), op("store", "slot", index=6), op("load", "slot", index=7)]
    code += [op("mul", cos), op("add", "slot", index=6), op("store", bench.strided(out))]
    run(bench, (shape, code))
    normed, (cos, sin) = rms_norm(bench.get(x), 1, 0.1), map(bench.get, angles)
    turned = np.stack([-normed[..., 1::2], normed[..., ::2]], -1).reshape(shape)
    bench.assert_close(out, normed * cos + turned * sin)
    with pytest.raises(ValueError, match="odd length"):
        run(bench, ((5,), [op("turn")]))


@pytest.mark.parametrize("shape", [(1 << 21,), (2100, 1000)], ids=str)
def test_a_large_program_of_differences_and_sums(bench, shape):
    x, y, out = bench.normal(*shape), bench.normal(*shape), bench.blank(*shape)
    code = [op("load", bench.strided(x)), op("load", "accumulator", "gelu_tanh")]
    code += [op("sub", bench.strided(y), "silu"), op("sub_from", constant=2)]
    code += [op("store", bench.strided(out))]
    sums = bench.blank(shape[0], 1, dtype=FLOAT32) if shape[1:] else None
    if shape[1:]:
        total = bench.strided(sums, lambda v: np.broadcast_to(v, shape))
        code += [op("sum", constant=0.5), op("store", total)]
    run(bench, (shape, code))
    expected = 2 - FUNCTIONS["gelu_tanh"](bench.get(x)) + FUNCTIONS["silu"](bench.get(y))
    bench.assert_close(out, expected)
    if shape[1:]:
        bench.assert_close(sums, 0.5 * expected.sum(-1, keepdims=True))


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_gathering(bench, dtype):
    rows = [3, 0, 9, 10] + [-1, -11] * (dtype != "uint8")
    table, indices, count = bench.normal(10, 44), bench.put(rows, np.dtype(dtype)), len(rows)
    whole, single = bench.blank(count, 44), bench.blank(count)
    by_row = bench.strided(indices, lambda v: np.broadcast_to(v[:, None], (count, 44)))
    first_row = bench.strided(table, lambda v: np.broadcast_to(v[0], (count, 44)))
    first = bench.strided(table, lambda v: np.broadcast_to(v[0, 5:6], (count,)))
    run(
        bench,
        (
            (count, 44),
            [
                op("load", by_row),
                op("gather", first_row, index=10, step=44),
                op("store", bench.strided(whole)),
            ],
        ),
        (
            (count,),
            [
                op("load", bench.strided(indices)),
                op("gather", first, index=10, step=44),
                op("store", bench.strided(single)),
            ],
        ),
    )
    expected = np.array(
        [bench.get(table)[row] if -10 <= row < 10 else [np.nan] * 44 for row in rows]
    )
    np.testing.assert_array_equal(bench.get(whole), expected)
    np.testing.assert_array_equal(bench.get(single), expected[:, 5])


def test_bad_programs_are_refused(bench):
    x = bench.strided(bench.normal(8))
    for code in ([op("load", "slot", index=8)], [op("store")], [op("gather")], []):
        with pytest.raises(ValueError, match="interpret"):
            run(bench, ((8,), code))
    with pytest.raises(BackendError, match="too large"):
        run(bench, ((layers.MOST_ROW + 1,), [op("load", x), op("sum")]))


@pytest.mark.parametrize("shape", [(3, 1400, 128), (1, 2100, 272), (2, 33, 8192)], ids=str)
def test_a_large_backward_pass(bench, shape):
    """On a GPU, this has a kernel of its own."""
    x, both = bench.normal(*shape), bench.normal(*shape[:2], 2 * shape[2])
    weight, factor = bench.normal(shape[2], dtype=FLOAT32), bench.normal(*shape[:2], 1)
    kept = bench.put(bench.random.random(shape) < 0.7, np.uint8)
    first, second = bench.blank(*shape), bench.blank(*shape, dtype=FLOAT32)
    sums = bench.blank(*shape[:2], 1, dtype=FLOAT32)

    def at(array):
        return bench.strided(array, lambda v: np.broadcast_to(v[..., -shape[2] :], shape))

    code = [op("load", at(x), "sigmoid"), op("sub_from", constant=1), op("store", "slot", index=3)]
    code += [op("mul", at(kept)), op("mul", at(weight), constant=1), op("div", constant=4)]
    code += [op("add", at(factor), rounding=bench.code), op("store", at(first))]
    code += [op("load", at(both)), op("mul", "accumulator"), op("sum", constant=0.5)]
    code += [op("store", at(sums)), op("div_into", "slot", index=3), op("norm", constant=0)]
    run(bench, (shape, [*code, op("store", at(second))]))
    rest = 1 - sigmoid(bench.get(x))
    bench.assert_close(
        first, rest * bench.get(kept) * (bench.get(weight) + 1) / 4 + bench.get(factor)
    )
    bench.assert_close(
        sums, 0.5 * np.square(bench.get(both)[..., shape[2] :]).sum(-1, keepdims=True)
    )
    bench.assert_close(second, rms_norm(rest, 1, 0))


@pytest.mark.parametrize("shape", [(4200, 128), (140, 4112)], ids=str)
@pytest.mark.parametrize("reads_more", [False, True])
def test_the_gradients_of_a_gate_and_a_norm(bench, shape, reads_more):
    """As records spell them. A GPU folds each into one step, unless its slots are read later."""
    arrays = [bench.normal(*shape) for _ in range(3)]
    (x, z, gradient), out, mean = map(bench.strided, arrays), bench.blank(*shape), 1 / shape[1]

    def slots(text):
        return [op(each[:-1], "slot", index=int(each[-1])) for each in text.split()]

    code = [op("load", x), op("norm", constant=0.1), *slots("store7"), op("load", gradient)]
    code += [*slots("store6"), op("load", z, "sigmoid"), op("sub_from", constant=1), op("mul", z)]
    code += [op("add", constant=1), op("mul", z, "sigmoid"), *slots("mul6 store6 mul7")]
    code += [op("sum", constant=mean), *slots("store5 load7 mul5 store5 load6 sub5 store5")]
    code += [op("load", x), op("mul", x), op("sum", constant=mean), op("add", constant=0.1)]
    code += [op("load", "accumulator", "rsqrt"), *slots("mul5" + " add6 add7" * reads_more)]
    run(bench, (shape, [*code, op("store", bench.strided(out))]))
    x, z, gradient = (np.float64(bench.get(each)) for each in arrays)
    gradient *= ((1 - sigmoid(z)) * z + 1) * sigmoid(z)
    factor = (np.square(x).mean(1, keepdims=True) + 0.1) ** -0.5
    unit = x * factor
    expected = factor * (gradient - unit * (gradient * unit).mean(1, keepdims=True))
    bench.assert_close(out, expected + (gradient + unit) * reads_more)


@pytest.mark.parametrize("shape", [(700, 24, 128), (1, 690, 3088)], ids=str)
@pytest.mark.parametrize("is_wide", [False, True])
def test_large_modulated_norms_and_rope(bench, shape, is_wide):
    """On a GPU, these have straight-line code."""
    x, y, kept, normed, turned = (f(*shape) for f in [bench.normal] * 2 + [bench.blank] * 3)
    dtype = {"dtype": FLOAT32} if is_wide else {}
    terms = [bench.normal(shape[0], 1, shape[2], **dtype) for _ in range(3)]
    u, v, w = (bench.strided(each, lambda t: np.broadcast_to(t, shape)) for each in terms)
    first = [op("load", bench.strided(x)), op("mul", u), op("add", bench.strided(y))]
    first += [op("store", bench.strided(kept)), op("center"), op("norm", constant=0.1)]
    first += [op("mul", v, constant=1), op("add", w), op("store", bench.strided(normed))]
    second = [op("load", bench.strided(x)), op("norm", constant=0.1), op("mul", u)]
    second += [op("store", "slot", index=7), op("turn"), op("mul", v), op("store", "slot", index=6)]
    second += [op("load", "slot", index=7), op("mul", w), op("add", "slot", index=6)]
    run(bench, (shape, first), (shape, [*second, op("store", bench.strided(turned))]))
    x, y, u, v, w = (np.float64(bench.get(each)) for each in (x, y, *terms))
    bench.assert_close(kept, z := x * u + y)
    bench.assert_close(normed, rms_norm(z - z.mean(-1, keepdims=True), v + 1, 0.1) + w)
    z = rms_norm(x, u, 0.1)
    pairs = np.stack([-z[..., 1::2], z[..., ::2]], -1).reshape(shape)
    bench.assert_close(turned, z * w + pairs * v)


def test_a_large_norm_runs_as_straight_line_code(backend, need):
    if not backend.backend.startswith("cuda"):
        pytest.skip("PyTorch's profiler names only CUDA's kernels")
    if not need("torch").cuda.is_available():
        pytest.skip("this PyTorch lacks CUDA")
    bench, profiler, shape = Bench(backend, "bfloat16"), need("torch").profiler, (2048, 1024)
    x, out = bench.normal(*shape), bench.blank(*shape)
    code = [op("load", bench.strided(x)), op("norm"), op("store", bench.strided(out))]
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        run(bench, (shape, code))
        bench.assert_close(out, rms_norm(bench.get(x), 1, 0))
    assert any("run_large<true>" in event.name for event in profile.events())
