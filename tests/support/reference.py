"""The formats and products in plain NumPy, written from the manual and sharing no code with
the package. Encoding is float32, as the formats define it; products are float64."""

import functools
import json
import pathlib
import re

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16]
FORMATS = ["nf4", "fp4", "dynamic8", "int8"]

# Bounds on the relative error of a product.
TOLERANCE = {"float32": 2e-4, "float16": 1e-3, "bfloat16": 4e-3}
EXACT_TOLERANCE = 1e-5
INT8_TOLERANCE = 2e-2
# E4M3 is off by up to 1/16 of a value, and by about 1/38 on average.
ROUNDED_TOLERANCE = {"int8": INT8_TOLERANCE, "fp8": 2**-4}

_NF4_NEGATIVE = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036]
_NF4_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_FP4_POSITIVE = np.float32([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
TABLES = {
    "nf4": np.float32([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE]),
    "fp4": np.concatenate([_FP4_POSITIVE, -_FP4_POSITIVE]),
}


def gaussian(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def varied(shape, dtype=np.float32, seed=0):
    """Gaussian, with a scale that changes every 32 values, so that a misplaced scale shows."""
    values = gaussian(shape, seed=seed)
    gains = np.random.default_rng(seed + 1).uniform(0.25, 1, -(-values.size // 32))
    return np.asarray(values * _spread(np.float32(gains), 32, values.size).reshape(shape), dtype)


def _spread(scales, blocksize, size):
    return np.repeat(scales, min(blocksize, size))[:size]


def block_maxima(values, blocksize):
    flat = np.abs(np.float32(values)).reshape(-1)
    return np.maximum.reduceat(flat, np.arange(0, flat.size, blocksize))


def encode_4bit(values, format, blocksize):
    """The packed bytes and the scales."""
    flat = np.float32(values).reshape(-1)
    whole = flat.size - flat.size % blocksize
    scales = block_maxima(flat, blocksize)
    floored = np.maximum(scales, np.float32(1e-38))
    if whole < flat.size:
        scales[-1] = floored[-1]
    each = _spread(floored, blocksize, flat.size)
    with np.errstate(all="ignore"):
        unit = np.concatenate([flat[:whole] * (1 / each[:whole]), flat[whole:] / each[whole:]])
    table = TABLES[format]
    order = np.argsort(table, kind="stable")
    midpoints = (table[order][1:] + table[order][:-1]) / 2
    codes = order[np.searchsorted(midpoints, np.clip(unit, -1, 1), side="left")]
    codes = np.append(codes, [7 if format == "nf4" else 0] * (flat.size % 2)).astype(np.uint8)
    return codes[0::2] << 4 | codes[1::2], scales


def state_of(tensors, name="w"):
    (key,) = (key for key in tensors if key.startswith(f"{name}.quant_state."))
    return json.loads(tensors[key].tobytes())


def scales_of(tensors, name="w"):
    state, scales = state_of(tensors, name), tensors[f"{name}.absmax"]
    if "nested_offset" not in state:
        return scales
    outer = _spread(tensors[f"{name}.nested_absmax"], state["nested_blocksize"], scales.size)
    return tensors[f"{name}.nested_quant_map"][scales] * outer + np.float32(state["nested_offset"])


def _numbers(stored, kind, table):
    if kind == "table":
        return table[stored]
    if kind == "uint4":
        return np.float32(_fields(stored, 4))
    if kind == "e8m0_half":
        return np.float32(np.ldexp(1.0, stored.astype(int) - 128))
    names = {"bfloat16": "bfloat16", "e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}
    return stored.view(names.get(kind, kind)).astype(np.float32)


def codebook(name):
    """The float16 level of each of the 65,536 states."""
    states = np.arange(2**16, dtype=np.uint32)
    if name == "mul1":
        total = (states * np.uint32(0x83DCD12D)).view(np.uint8).reshape(-1, 4).sum(axis=1)
        step, offset = np.float64(np.uint16([0x1EEE, 0xC931]).view(np.float16))
        return np.float16((1024 + total) * step + offset)
    x = states * np.uint32(0xCBAC1FED) if name == "mcg" else states * 89226354 + 64248484
    halves = (x & np.uint32(0x8FFF8FFF) ^ np.uint32(0x3B603B60)).view(np.float16)
    return halves[0::2] + halves[1::2]


def tile_levels(words, name):
    """From each tile's words, along the last axis, to its 16 outputs by 16 inputs."""
    bits = np.unpackbits(words.astype(">u4").view(np.uint8), axis=-1)
    p, (whole, half) = np.arange(256), divmod(words.shape[-1] // 4, 2)
    ends = (p + 1) * whole + half * ((p + 1) // 2)
    states = np.packbits(bits.take(ends[:, None] + np.arange(-16, 0), axis=-1), axis=-1)
    t, j = divmod(p, 8)
    levels = np.empty((*words.shape[:-1], 16, 16))
    inputs, outputs = 2 * (t % 4) + j % 2 + 8 * (j // 2 % 2), t // 4 + 8 * (j // 4)
    levels[..., outputs, inputs] = codebook(name)[states.view(">u2")[..., 0]]
    return levels


def in_fp8(x, span=None, powers_of_two=False):
    """Rounded to E4M3, with a scale for each span of a row."""
    spans = np.float32(x).reshape(-1, span or x.shape[-1])
    scales = abs(spans).max(axis=1, keepdims=True) / np.float32(448)
    scales = np.exp2(np.ceil(np.log2(scales))) if powers_of_two else scales
    codes = (spans / scales).astype(ml_dtypes.float8_e4m3fn)
    return (codes.astype(np.float32) * scales).reshape(x.shape)


@functools.cache
def hadamard(size):
    return np.array([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)])


def decode_trellis(state, codes, scales, input_scales):
    height, width, k = state["block_rows"], state["blocksize"], state["shape"][-1]
    input_scales = _numbers(input_scales, state["scales"], None).reshape(-1, 1, k)
    scales = _numbers(scales, state["scales"], None).reshape(len(input_scales), -1, 1)
    tiles = tile_levels(
        codes.reshape(*codes.shape[:-1], -1, int(8 * state["rate"])), state["codes"]
    )
    cols = 16 * tiles.shape[-3]
    w = np.float32(hadamard(height) @ tiles.swapaxes(-2, -3).reshape(-1, height, cols))
    for stride in 2 ** np.arange(width.bit_length() - 1):
        a, b = w.reshape(-1, 2, stride).swapaxes(0, 1)
        w = np.stack([a + b, a - b], axis=1)
    w = w.reshape(len(scales), -1, cols)[:, : scales.shape[1], :k]
    return (w * input_scales * (scales * np.float32((height * width) ** -0.5))).reshape(
        state["shape"]
    )


def _fields(stream, bits, count=None):
    """Along the last axis, the lowest first. With `count`, only so many of each word."""
    each = np.unpackbits(np.ascontiguousarray(stream).view(np.uint8), axis=-1, bitorder="little")
    if count:
        each = each.reshape(*stream.shape, 8 * stream.itemsize)[..., : count * bits]
    fields = each.reshape(
        *stream.shape[:-1], int(np.prod(each.shape[stream.ndim - 1 :])) // bits, bits
    )
    return fields @ 2 ** np.arange(bits)


@functools.cache
def _grid(name):
    """The ranks of each row. They are constants, which tests/published checks against gguf's."""
    source = (pathlib.Path(__file__).parents[2] / "native/common/grid_rows.h").read_text()
    rows = re.findall(r"0x(\w+)", re.search(rf"fb_rows_{name}\(.*?}}", source, re.DOTALL)[0])
    ranks = np.array([[int(digit, 16) for digit in reversed(row)] for row in rows])
    return ranks if name.startswith("iq3") else np.hstack([ranks % 4, ranks // 4])


def _grid_levels(kind, blocks, levels):
    """From blocks without their float16, a row of bytes for each."""

    def words(start, stop, size):
        return np.ascontiguousarray(blocks[:, start:stop]).view(f"<u{size}")

    def even(sevens):
        return sevens + 128 * (_fields(np.uint8(sevens), 1).reshape(*sevens.shape, 8).sum(-1) % 2)

    rows = blocks[:, :32]
    if kind == "iq2_xxs":
        rows, rest = words(0, 64, 4)[:, ::2].copy().view(np.uint8), words(0, 64, 4)[:, 1::2]
        signs, scales = even(_fields(rest, 7, 4)), rest >> 28
    elif kind == "iq2_xs":
        rows, signs = words(0, 64, 2) % 512, even(words(0, 64, 2) >> 9)
        scales = _fields(blocks[:, 64:], 4)
    elif kind == "iq2_s":
        rows, signs = rows + 256 * _fields(blocks[:, 64:72], 2), blocks[:, 32:64]
        scales = _fields(blocks[:, 72:], 4)
    elif kind == "iq3_xxs":
        rows, rest = blocks[:, :64], words(64, 96, 4)
        signs, scales = even(_fields(rest, 7, 4)), rest >> 28
    elif kind == "iq3_s":
        rows, signs = blocks[:, :64] + 256 * _fields(blocks[:, 64:72], 1), blocks[:, 72:104]
        scales = _fields(blocks[:, 104:], 4)
    elif kind == "iq1_s":
        rest = words(32, 48, 2)
        rows, signs = rows + 256 * _fields(rest, 3, 4), 255 * (rest >> 15).repeat(4, 1)
        scales = rest >> 12 & 7
    else:
        rest = _fields(blocks[:, 32:48], 4)
        rows, signs = rows + 256 * (rest % 8), 255 * (rest >> 3)
        scales = _fields(words(48, 56, 2), 3, 4)
    ranks = _grid(kind.replace("1_m", "1_s"))[rows].reshape(-1, 256)
    odd = np.float32(2 * scales + 1).repeat(256 // scales.shape[1], 1)
    return levels[ranks + 8 * _fields(np.uint8(signs), 1)] * odd


def _decode_described(tensors, name):
    """A tensor under fewbits' own keys."""
    state = state_of(tensors, name)
    shape, codes = state["shape"], tensors[name]

    def part(key):
        return tensors.get(f"{name}.{key}")

    def spread(values, size, length, axis=-1):
        return values.take(np.arange(length) // (size or length or 1), axis)

    if "rate" in state:
        return decode_trellis(state, codes, part("scales"), part("input_scales"))
    n, k = (1, 1, *shape)[-2:]
    if "nibble" in state["codes"]:
        order = 1 if state["codes"] == "low_nibble_first" else -1
        nibbles = np.stack([codes & 15, codes >> 4][::order], axis=-1).reshape(-1)
        w = np.float32(state["levels"])[nibbles[: int(np.prod(shape))]]
    elif not codes.size:
        w = np.float32(codes)
    elif state["codes"] == "planes":
        widths, (first, second) = [n for n in (4, 2, 1) if state["width"] & n], state["levels"]
        planes = zip([codes, part("high_codes"), part("top_codes")], widths, strict=False)
        w = sum(_fields(plane, n) << sum(widths[:i]) for i, (plane, n) in enumerate(planes))
        w = np.float32(first + w * (second - first))
    elif state["codes"].startswith("iq"):
        blocks = codes.reshape(part("scales").size, -1)
        w = _grid_levels(state["codes"], blocks, np.float32(state["levels"]))
    else:
        w = _numbers(codes, state["codes"], part("table"))
    if not w.size:
        return w.reshape(shape)
    w = w.reshape((1, 1, -1) if state.get("flat") else (-1, n, k))
    bands = -(-w.shape[1] // state.get("block_rows", 1))

    def each(blocks):
        rows = spread(blocks.reshape(len(w), bands, -1), state.get("block_rows", 1), w.shape[1], 1)
        return spread(rows, state["blocksize"], w.shape[2])

    def factors(key):
        values = _numbers(part(key), state["scales"], part("nested_table"))
        if "nested" in state:
            outer = _numbers(part(f"nested_{key}"), state["nested"], None)
            outer = spread(outer, state.get("nested_blocksize"), values.shape[-1])
            values = values / outer if state.get("nested_divides") else values * outer
        return each(values + part("nested_offset") if state["scales"] == "table" else values)

    with np.errstate(all="ignore"):
        if state.get("zero_points"):
            w = w - each(part("zero_points"))
        w = w * factors("scales")
        if state.get("mins"):
            w = w + factors("mins")
        w = w * np.float32(state.get("gain", 1))
    if state.get("permuted"):
        w = np.take_along_axis(w, part("positions").reshape(-1, 1, k), axis=2)
    return w.reshape(shape)


def decode(tensors, name="w"):
    """float32 values, from NumPy arrays under a checkpoint's keys."""
    codes = tensors[name]
    if f"{name}.quant_state.fewbits__layout" in tensors:
        return _decode_described(tensors, name)
    if f"{name}.SCB" in tensors:
        scales = tensors[f"{name}.SCB"].reshape(*codes.shape[:-1], *[1][: codes.ndim])
        return codes * scales * np.float32(1 / 127)
    state = state_of(tensors, name)
    size, codes = int(np.prod(state["shape"])), codes.reshape(-1).view(np.uint8)
    if state["quant_type"] == "dynamic8":
        levels = tensors[f"{name}.quant_map"][codes]
    else:
        nibbles = np.stack([codes >> 4, codes & 15], axis=1).reshape(-1)
        levels = TABLES[state["quant_type"]][nibbles[:size]]
    scales = _spread(scales_of(tensors, name), state["blocksize"], size)
    return (levels * scales).reshape(state["shape"])


def product(x, w, bias=None, *, backward=False, offsets=None):
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    w = w if backward else w.swapaxes(-1, -2)
    if offsets is None:
        return x @ w + (0 if bias is None else np.asarray(bias, np.float64))
    y = np.zeros((len(x), w.shape[-1]))
    for expert, begin, end in zip(w, offsets[:-1], offsets[1:], strict=True):
        y[begin:end] = x[begin:end] @ expert
    return y


def relative_error(found, expected):
    difference = np.asarray(found, np.float64) - expected
    return float(np.sqrt(np.sum(difference**2) / max(np.sum(expected**2), 1e-300)))


def product_bound(x, w, *, backward=False, blocksize=64):
    """For each output, the sum over blocks of max|x| * sum|w|: what a tolerance multiplies."""
    x, w = np.abs(np.asarray(x, np.float64)), np.abs(np.asarray(w, np.float64))
    w = w if backward else w.T
    starts = np.arange(0, len(w), blocksize)
    return np.maximum.reduceat(x, starts, axis=-1) @ np.add.reduceat(w, starts, axis=0)


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.tobytes() != expected.tobytes():
        bits = f"u{found.itemsize}"
        np.testing.assert_array_equal(found.view(bits), expected.view(bits))
