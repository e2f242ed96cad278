"""Every buffer touches a page that may not be read, so a kernel that strays ends the process.

The calls go straight to the library, because the public functions would copy unaligned arrays.
"""

import ctypes
import itertools
import mmap

import fewbits as fb
import format_cases
import numpy as np
import pytest
import reference
from fewbits import _tensor
from fewbits._calls import products, weights
from fewbits._formats.catalog import GGUF_BITS

pytestmark = pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")

# Whole and broken registers, units, tiles and bands; blocks that straddle rows; an odd count.
SHAPES = [(1, 1), (3, 37), (5, 32), (17, 96), (35, 192), (9, 512), (33, 1120), (290, 65)]
LAYOUTS = [
    ("nf4", {}),
    ("fp4", {"blocksize": 32, "nested": True}),
    ("nf4", {"blocksize": 256, "nested": True}),
    ("dynamic8", {}),
    ("int8", {}),
    ("int4", {"symmetric": False, "blocksize": 32}),
    ("nvfp4", {}),
    ("fp8", {}),
]


class Guards:
    """Makes copies that start just after a forbidden page, or end just before one."""

    def __init__(self, at_end):
        self.at_end, self.held = at_end, []
        self.mprotect = ctypes.CDLL(None).mprotect
        self.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def copy(self, array):
        page = mmap.PAGESIZE
        room = -(-array.nbytes // page) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for offset in (0, page + room):
            assert self.mprotect(memory.ctypes.data + offset, page, 0) == 0
        start = page + (room - array.nbytes if self.at_end else 0)
        guarded = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        guarded[...] = array
        self.held.append(guarded)
        return guarded

    def address(self, array):
        return self.copy(array).ctypes.data

    def output(self, shape, dtype):
        return self.copy(np.full(shape, np.nan, dtype))

    def workspace(self, nbytes):
        return self.address(np.zeros(-(-nbytes // 16) * 16, np.uint8))

    def weight(self, backend, q, fill=np.asarray):
        parts = {name: self.copy(fill(part)) for name, part in q._parts.items()}
        addresses = {name: part.ctypes.data for name, part in parts.items()}
        return weights.Weight(backend, q._layout, addresses, parts)


@pytest.fixture(params=["start", "end"])
def guards(request):
    return Guards(request.param == "end")


@pytest.mark.parametrize(("format", "options"), LAYOUTS, ids=str)
def test_codecs(cpu, guards, format, options):
    for shape, dtype in itertools.product(SHAPES, reference.DTYPES):
        if not format_cases.fits(format, shape[1]):
            continue
        values = reference.varied(shape, dtype)
        q = fb.quantize(values, format, **options)
        weight = guards.weight(cpu, q, np.ones_like)
        settings = weights.QuantizeOptions(cpu, "absmax")
        workspace = guards.workspace(weights.quantize_workspace(weight, settings))
        weights.quantize(weight, settings, guards.address(values), dtype, workspace, 0)
        for name, part in q._parts.items():
            reference.assert_same_bits(weight.owner[name], part)

        expected = reference.decode(q.to_dict("w")).astype(dtype)
        out = guards.output(shape, dtype)
        weights.dequantize(weight, out.ctypes.data, dtype, 0)
        reference.assert_same_bits(out, expected)

        indices = np.int32([shape[0] - 1, 0, shape[0] - 1])
        out = guards.output((3, shape[1]), dtype)
        weights.embedding(weight, guards.address(indices), 4, 3, out.ctypes.data, dtype, 0)
        reference.assert_same_bits(out, expected[indices])


@pytest.mark.parametrize("format", ["q4_1", "q8_0", "q3_k", "q5_k"])
def test_ggufs_encoders(cpu, guards, format):
    values = reference.varied((3, 256 if "k" in format else 96), np.float16)
    importance = np.linspace(1, 2, values.shape[1], dtype=np.float32)
    q = fb.quantize(values, format, method="search", importance=importance, check_finite=False)
    q = _tensor.widened(q)  # as the encoder writes it
    weight, at = guards.weight(cpu, q, np.ones_like), guards.address(importance)
    settings = weights.QuantizeOptions(cpu, "search", None, at, 0, GGUF_BITS[format])
    weights.quantize(weight, settings, guards.address(values), values.dtype, 0, 0)
    for name, part in q._parts.items():
        reference.assert_same_bits(weight.owner[name], part)


def plans(weight, backward, m, dtype):
    rows = [(kernel, None) for kernel in products.kernel_names(weight.backend)]
    for row in [*rows, ("int8_many", "int8"), ("fp8_many", "fp8")]:
        request = products.Request(backward, m, 0, dtype, dtype, False, 0.0, False, *row)
        try:
            yield products.Plan(weight, request)
        except products.UnsupportedError:
            continue


@pytest.mark.parametrize(("format", "options"), LAYOUTS[:5], ids=str)
@pytest.mark.parametrize("backward", [False, True], ids=["linear", "matmul"])
def test_products(cpu, guards, format, options, backward):
    made = [fb.quantize(reference.varied(shape), format, **options) for shape in SHAPES]
    check_products(cpu, guards, made, backward, (1, 2, 7, 8, 35, 65))


@pytest.mark.parametrize("format", sorted(set(format_cases.FORMATS) - set(reference.FORMATS)))
def test_every_other_format(cpu, guards, format):
    shapes = [(5, 32), (18, 96), (35, 576), (3, 256), (7, 512), (21, 768)]
    made = [
        format_cases.random_weight(format, s) for s in shapes if format_cases.fits(format, s[1])
    ]
    for q, dtype in zip(made, itertools.cycle(reference.DTYPES)):
        out = guards.output(q.shape, dtype)
        weights.dequantize(guards.weight(cpu, q), out.ctypes.data, dtype, 0)
        reference.assert_same_bits(out, reference.decode(q.to_dict("w")).astype(dtype))
    check_products(cpu, guards, made, False, (1, 5, 35))
    check_products(cpu, guards, made, True, (2,))


@pytest.mark.parametrize("format", format_cases.TRELLISES)
def test_trellis_codes(cpu, guards, format):
    made = [format_cases.random_weight(format, shape) for shape in [(2, 37), (130, 600)]]
    for q in made:
        out = guards.output(q.shape, q.dtype)
        weights.dequantize(guards.weight(cpu, q), out.ctypes.data, q.dtype, 0)
        reference.assert_same_bits(out, reference.decode(q.to_dict("w")))
    check_products(cpu, guards, made, False, (1, 35))
    check_products(cpu, guards, made, True, (2,))


def check_products(cpu, guards, made, backward, row_counts):
    dtypes = itertools.cycle(reference.DTYPES)
    for q in made:
        weight, w, shape = guards.weight(cpu, q), reference.decode(q.to_dict("w")), q.shape
        inputs, outputs = shape if backward else shape[::-1]
        for m, dtype in zip(row_counts, dtypes, strict=False):
            x = guards.copy(reference.gaussian((m, inputs), dtype))
            bias = None if backward else guards.copy(reference.gaussian(outputs, dtype, 1))
            expected = reference.product(x, w, bias, backward=backward)
            rounds_x = q._layout.is_llm_int8 and not backward
            factor = reference.INT8_TOLERANCE if rounds_x else reference.TOLERANCE[dtype.name]
            bound = reference.product_bound(x, w, backward=backward) + abs(expected)
            found = list(plans(weight, backward, m, dtype))
            assert found
            for plan in found:
                y = guards.output((m, outputs), dtype)
                addresses = x.ctypes.data, 0 if backward else bias.ctypes.data, 0, y.ctypes.data
                plan.run(*addresses, guards.workspace(plan.workspace_bytes), 0)
                error = abs(y.astype(np.float64) - expected)
                limit = reference.ROUNDED_TOLERANCE.get(plan.kernel.removesuffix("_many"), factor)
                assert (error <= limit * bound).all(), (plan.kernel, shape, m)
