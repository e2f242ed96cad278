"""The products that every kernel is offered, and their float64 results."""

import dataclasses
import functools
import itertools

import fewbits as fb
import format_cases
import numpy as np
import reference
from fewbits import _loader


@dataclasses.dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    format: str = "nf4"  # one that is quantized here, or else a key of format_cases.FORMATS
    blocksize: int | None = None
    nested: bool = False
    bias: str | None = None  # its dtype
    backward: bool = False
    experts: int = 0
    exact: bool = False
    threshold: float = 0.0
    activations: str | None = None

    @property
    def work(self):
        """Multiply-adds, counting a weight's decoding as sixteen."""
        return (self.m + 16 * max(self.experts, 1)) * self.n * self.k


# (M, N, K). Most K suit tensor cores; N and M are round, or ragged against every tile size.
_SHAPES = [
    (1, 256, 256), (1, 1000, 4096), (1, 77, 576), (1, 8200, 512), (1, 64, 14336), (2, 130, 1024),
    (3, 512, 192), (4, 576, 1536), (5, 33, 2304), (7, 264, 64), (8, 1024, 1024), (9, 200, 704),
    (13, 320, 512), (16, 384, 4096), (17, 129, 256), (24, 72, 1088), (31, 640, 384),
    (32, 256, 2048), (33, 1001, 128), (48, 136, 768), (64, 512, 1024), (65, 192, 320),
    (100, 250, 512), (128, 128, 3072), (129, 264, 256), (200, 448, 640), (256, 256, 512),
    (257, 131, 1280), (300, 64, 128), (512, 384, 256), (600, 520, 1024),
]  # fmt: skip
# Blocks straddle rows, rows start on half a byte, and nothing is a multiple of anything.
_AWKWARD = [
    (1, 1, 65), (1, 300, 33), (2, 257, 100), (3, 31, 1001), (6, 100, 96), (12, 67, 160),
    (19, 129, 255), (40, 90, 72), (70, 35, 31), (140, 141, 143), (270, 48, 48),
]  # fmt: skip
# (M, N, K, E)
_GROUPED = [
    (1, 256, 128, 4), (8, 192, 512, 16), (13, 70, 256, 3), (40, 128, 320, 5), (37, 45, 51, 4),
    (150, 136, 256, 7), (600, 256, 128, 3), (300, 64, 64, 40), (20, 128, 1024, 1),
    (24, 1100, 256, 5), (700, 48, 128, 300),
]  # fmt: skip


def _cases():
    rng = np.random.default_rng(0)

    def pick(*options):
        return options[rng.integers(len(options))]

    def varied(shape, dtype, format, **options):
        m, n, k, *experts = shape
        if format != "int8":
            sizes = (32, 64, 64, 128, 256, 4096) if format != "dynamic8" else (256, 100, 64)
            options = {"blocksize": pick(*sizes), "nested": pick(False, True), **options}
        if experts:
            options["experts"] = experts[0]
        elif not options.get("backward"):
            options["bias"] = pick(None, dtype, dtype, "float32", "float16")
        return Case(m, n, k, dtype, format, **options)

    for shape, backward in itertools.product(_SHAPES + _AWKWARD + _GROUPED, (False, True)):
        yield varied(shape, "bfloat16", "nf4", backward=backward, blocksize=64)
        yield varied(shape, "float16", pick("nf4", "fp4"), backward=backward)
        dtype, format = pick("float32", "float32", "bfloat16"), pick("nf4", "fp4")
        yield varied(shape, dtype, format, backward=backward, exact=pick(False, False, True))
        dtype, format = pick(*reference.TOLERANCE), pick("dynamic8", "int8")
        if format == "dynamic8" or backward or len(shape) == 4:
            yield varied(shape, dtype, format, backward=backward)
        if not backward and len(shape) == 3:
            yield varied(shape, dtype, "int8", threshold=pick(0.0, 3.5), exact=pick(*[0] * 7, 1))
    # A little more than one wave of tiles on a large GPU, which then splits only the rest.
    for m in (30, 250):
        yield Case(m, 17100, 1024, nested=True, bias="bfloat16")
        yield Case(m, 1024, 17088, "float16", backward=True)
    # Few tiles and a long sum, which is split among clusters and through workspace at once.
    for m, format in (3, "nf4"), (50, "q4_k"), (100, "block_fp8"):
        yield Case(m, 260, 14336, format=format, bias="bfloat16")
        yield Case(m, 14344, 256, format=format, backward=True)
    # Several waves of tiles, whose blocks then share x in pairs.
    for format in "nf4", "q4_k", "block_fp8":
        yield Case(1200, 7160, 512, format=format, bias="bfloat16")
        yield Case(1200, 328, 7168, "float16", format, backward=True)
    # A few rows backward, with a last tile that is nearly empty, and sums of one step to many.
    for m, n, format in (1, 4104, "gptq"), (2, 72, "mxfp4"), (4, 1000, "nvfp4"), (7, 264, "gptq"):
        yield Case(m, n, 1152, "float16" if m % 2 else "bfloat16", format, backward=True)
    # Every other format, with random codes and scales. Each meets a few of the shapes.
    for name in format_cases.FORMATS:
        if name in reference.FORMATS:
            continue
        for shapes in (_SHAPES[:14], _SHAPES[14:], _SHAPES, _AWKWARD, _GROUPED):
            fitting = [shape for shape in shapes if format_cases.fits(name, shape[2])]
            for backward in (False, True) if fitting else ():
                m, n, k, *experts = pick(*fitting)
                dtype = pick(*["bfloat16", "float16"] * 2, "float32")
                bias = None if experts or backward else pick(None, dtype)
                yield Case(m, n, k, dtype, name, None, False, bias, backward, sum(experts))
    for name, spec in format_cases.TRELLISES.items():
        for shapes in (_SHAPES[:14], _SHAPES[14:], _AWKWARD[1:], _GROUPED):
            fitting = [shape for shape in shapes if shape[1] % spec.sections == 0]
            for backward in (False, True):
                m, n, k, *experts = pick(*(shape for shape in fitting if shape[1] * shape[2] < 3e5))
                dtype = pick(*reference.TOLERANCE)
                bias = None if experts or backward else pick(None, dtype, "float32")
                yield Case(m, n, k, dtype, name, None, False, bias, backward, sum(experts))
    # `linear` in every kind of narrow code: whole and ragged steps, few rows to many, experts.
    narrow = [name for name, spec in format_cases.FORMATS.items() if spec.is_narrow]
    for name in [*narrow, "q4_k", *format_cases.TRELLISES]:
        for m, n, k, experts in (
            (1, 132, 2304, 0),
            (27, 72, 768, 0),
            (150, 136, 576, 0),
            (45, 44, 512, 3),
        ):
            dtype = pick("bfloat16", "float16")
            k += 0 if name in format_cases.TRELLISES or format_cases.fits(name, k) else -k % 768
            yield Case(
                m, n, k, dtype, name, bias=None if experts else pick(None, dtype), experts=experts
            )
    # Sums so long that x comes in panels, and blocks with many bands of outputs.
    for name in "q3_k", "iq3_s", "trellis_mul1":
        yield from (Case(m, 48, 14336, format=name) for m in (1, 12, 32))
        yield Case(2, 9000, 512, format=name, bias="bfloat16")
    # Several spans, with a last one that is short; two batches; panels that are ragged.
    shapes = [(64, 20, 2100), (65, 1100, 40), (530, 37, 70), (70, 200, 1), (350, 36, 100, 4)]
    for shape, backward, kind in itertools.product(shapes, (False, True), ("int8", "fp8")):
        dtype, format = pick(*reference.TOLERANCE), pick("nf4", "nf4", "int8")
        yield varied(shape, dtype, format, backward=backward, activations=kind)
    # On a GPU: several waves of either height, rows longer than a block's registers, and experts.
    shapes = [(1200, 7160, 576), (600, 2312, 384), (130, 17100, 256), (40, 136, 16640)]
    shapes += [(1100, 264, 512, 3), (700, 48, 128, 300)]
    formats = ("nf4", "q4_k", "gptq", "mxfp4", "nvfp4", "fp8", "block_fp8", "mxfp8", "w8a8")
    for shape, kind in itertools.product(shapes, ("int8", "fp8")):
        m, n, k, *experts = shape
        for format in (each for each in formats if format_cases.fits(each, k)):
            backward, dtype = pick(False, False, True), pick("bfloat16", *reference.TOLERANCE)
            bias = None if experts or backward else pick(None, dtype)
            options = {"backward": backward, "experts": sum(experts), "activations": kind}
            yield Case(m, n, k, dtype, format, bias=bias, **options)
    for format, experts in itertools.product(("nf4", "mxfp4"), (0, 3)):
        yield Case(133, 136, 512, "bfloat16", format, experts=experts, activations="fp8")
    # Narrow codes under 8-bit activations.
    for format in "q2_k", "q3_k", "q6_k", "int3", "iq2_xs", "iq3_s", "iq1_m", "trellis_mul1":
        for backward, kind in itertools.product((False, True), ("int8", "fp8")):
            yield Case(520, 136, 512, format=format, backward=backward, activations=kind)
    # Small ones for the kernel that rounds nibbles in its registers.
    yield Case(70, 200, 320, "float16", bias="float32", activations="fp8")
    yield Case(130, 72, 512, format="q4_k", activations="fp8")
    yield Case(150, 136, 256, format="mxfp4", experts=3, activations="fp8")
    # Planes that are expanded as they are loaded: long sums, pairs of blocks, and experts.
    for format, backward in itertools.product(("q6_k", "q5_1", "q3_k"), (False, True)):
        dtype = pick("bfloat16", "float16")
        yield Case(
            70, *((5000, 256) if backward else (136, 5120)), dtype, format, backward=backward
        )
        yield Case(300, 200, 768, dtype, format, backward=backward, experts=3)
    yield Case(1200, 7160, 1024, format="q6_k", bias="bfloat16")
    yield Case(1200, 840, 7168, "float16", "q6_k", backward=True)


CASES = list(_cases())


@dataclasses.dataclass
class Problem:
    x: np.ndarray
    stored: dict  # the weight's checkpoint keys
    bias: np.ndarray | None
    offsets: np.ndarray | None
    expected: np.ndarray
    bound: np.ndarray  # of each output's error, once multiplied by the tolerance


def _offsets(case, rng):
    """Uneven, with empty experts, and sometimes with rows that belong to none."""
    offsets = np.sort(rng.integers(0, case.m + 1, case.experts + 1)).astype(np.int32)
    if case.m % 3 or case.m < 10:
        offsets[0], offsets[-1] = 0, case.m
    if case.experts > 2:
        offsets[2] = offsets[1]
    return offsets


@functools.cache
def problem(case):
    rng = np.random.default_rng(case.work)
    shape = (case.experts, case.n, case.k) if case.experts else (case.n, case.k)
    if case.format in reference.FORMATS:
        with _loader.override("cpu"):
            w = reference.varied(shape, seed=case.n) / 16
            q = fb.quantize(w, case.format, blocksize=case.blocksize, nested=case.nested)
    else:
        q = format_cases.random_weight(case.format, shape, seed=case.n)
    stored = q.to_dict("w")
    w = reference.decode(stored)
    x = reference.gaussian((case.m, case.n if case.backward else case.k), case.dtype, case.m + 1)
    bias = case.bias and reference.gaussian(case.n, case.bias, seed=case.k + 2)
    offsets = _offsets(case, rng) if case.experts else None
    expected = reference.product(x, w, bias, backward=case.backward, offsets=offsets)
    largest = np.abs(w).max(axis=0) if case.experts else w
    bound = reference.product_bound(x, largest, backward=case.backward)
    bound += 0 if bias is None else np.abs(bias.astype(np.float64))
    return Problem(x, stored, bias, offsets, expected, bound)


def run(case, x, q, bias, offsets, out=None):
    options = {"out": out, "exact": case.exact, "activations": case.activations}
    if case.experts:
        product = fb.grouped_matmul if case.backward else fb.grouped_linear
        return product(x, q, offsets, **options)
    if case.backward:
        return fb.matmul(x, q, **options)
    return fb.linear(x, q, bias, threshold=case.threshold, **options)


def tolerance(case, kernel):
    if case.activations or kernel.startswith("int8_many"):  # it rounds x
        return reference.ROUNDED_TOLERANCE[case.activations or "int8"]
    if case.exact and case.dtype == "float32":
        return reference.EXACT_TOLERANCE
    return reference.TOLERANCE[case.dtype]


def assert_close(case, y, kernel):
    given, limit = problem(case), tolerance(case, kernel)
    assert (y.shape, y.dtype) == (given.expected.shape, np.dtype(case.dtype))
    y = y.astype(np.float64)
    wrong = np.argwhere(~(np.abs(y - given.expected) <= limit * given.bound))
    assert not len(wrong), (
        f"{len(wrong)} of {y.size} outputs are wrong, {np.isnan(y).sum()} of them NaN, within "
        f"{wrong.min(axis=0)} to {wrong.max(axis=0)}; {wrong[0]} is {y[tuple(wrong[0])]:.4g}, "
        f"not {given.expected[tuple(wrong[0])]:.4g}"
    )
    if np.count_nonzero(given.expected) >= 256:
        error = reference.relative_error(y, given.expected)
        assert error <= limit, f"relative error {error:.2e}, above {limit:.0e}"
    if case.experts:
        assert not y[: given.offsets[0]].any(), "rows before the first expert are not zero"
        assert not y[given.offsets[-1] :].any(), "rows after the last expert are not zero"
