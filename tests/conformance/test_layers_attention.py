"""Attention for a new token on every backend, against NumPy in float64."""

import numpy as np
import pytest
from fewbits import _dtypes
from fewbits._calls import layers
from layer_bench import rms_norm

pytestmark = pytest.mark.sanitizer
FLOAT32 = _dtypes.FLOAT32


ATTENTION = {
    "first token": {"length": 0},
    "short": {"length": 37, "batch": 3},
    "split": {"length": 2100, "size": 128},
    "split and padded": {"length": 700, "batch": 2, "masked": True},
    "window": {"length": 90, "window": 17, "masked": True},
    "split window": {"length": 1000, "window": 400},
    "window of one": {"length": 5, "window": 1},
    "no groups": {"heads": 2, "length": 300, "rotary": 0},
    "groups of 3": {"heads": 6, "length": 130},
    "groups of 7": {"heads": 14, "length": 900, "size": 128, "norms": True},
    "groups of 11": {"heads": 22, "length": 70, "size": 80},
    "large heads": {"heads": 12, "length": 500, "size": 256, "softcap": 3.0},
    "small heads": {"size": 16, "length": 1500, "norms": True},
    "odd heads": {"size": 176, "length": 50, "sinks": True},
    "split sinks": {"length": 600, "sinks": True},
    "many sequences": {"batch": 70, "length": 9, "size": 16},
    "many long sequences": {"batch": 36, "length": 600, "size": 16, "masked": True},
    "partial rotation": {"size": 256, "length": 40, "rotary": 64, "norms": True, "batch": 2},
    "half the angles": {"length": 9, "shares_angles": True, "batch": 2},
    "wide heads": {"size": 512, "length": 700, "rotary": 0, "masked": True, "batch": 2},
    "wide and long": {"size": 512, "length": 9000, "rotary": 0},
    "wide and short": {"size": 512, "length": 0, "rotary": 0, "heads": 6, "sinks": True},
    "wide window": {"size": 40, "length": 300, "rotary": 0, "window": 70, "softcap": 3.0},
    "bias": {"length": 330, "batch": 2, "masked": True, "window": 300, "bias": True},
    "wide bias": {"size": 40, "length": 100, "rotary": 0, "heads": 6, "bias": True},
    "smaller values": {"size": 192, "values": 128, "length": 130, "rotary": 0},
    "latent": {"size": 512, "values": 64, "length": 210, "rotary": 0, "latent": True, "heads": 10},
}


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("exact", [False, True])
def test_attend(bench, name, exact):
    if exact and not bench.place.on_gpu:
        pytest.skip("the CPU has one kernel")
    case = {"batch": 1, "heads": 8, "size": 64, "window": 0, "softcap": 0.0} | ATTENTION[name]
    batch, heads, size, length = (case[key] for key in ("batch", "heads", "size", "length"))
    kv_heads, capacity, random = 2, length + 3, bench.random
    latent, sizes = case.get("latent", False), (size, case.get("values", size))
    mask = np.ones((batch, capacity + 5), np.uint8)
    if case.get("masked"):
        mask &= random.random(mask.shape) < 0.8
        mask[0, : length // 2] = mask[:, length] = 0
    # What is hidden, or not yet written, must not be looked at.
    is_known = mask[:, None, :capacity, None] & (np.arange(capacity)[:, None] < length)
    keys, values = (
        bench.put(
            np.where(is_known, random.standard_normal((batch, kv_heads, capacity, n)), np.nan)
        )
        for n in sizes
    )
    table = [bench.at(keys), bench.at(values), capacity, length, 0, 0]
    if case.get("masked"):
        table[4:] = bench.at(bench.put(mask, np.uint8)), mask.shape[1]
    fields = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    fields |= {"value_size": sizes[1], "latent": latent, "exact": exact}
    nbytes = layers.workspace_bytes(bench.backend, "attend", fields | {"dtype": bench.code})
    fields |= {"window": case["window"], "softcap": case["softcap"], "scale": size**-0.5}
    fields |= {
        "cache": bench.put(table, np.int64),
        "workspace": bench.put(np.zeros(nbytes), np.uint8),
    }
    new = {}
    shapes = (heads, size + latent * sizes[1]), (kv_heads, size), (kv_heads, sizes[1])
    for key, (count, n), offset in zip("qkv", shapes, (1, 0, 1), strict=True):
        stored = bench.normal(batch, count, n + 8)  # heads lie apart
        new[key], fields[key] = (
            bench.get(stored)[..., :n],
            [bench.at(stored), count * (n + 8), n + 8],
        )
        if case.get("norms"):
            weight = bench.normal(n) if key != "v" else None
            fields[key] += True, 0.1, offset, 0 if weight is None else bench.at(weight)
            new[key] = rms_norm(
                new[key], offset + (0 if weight is None else bench.get(weight)), 0.1
            )
    if rotary := case.get("rotary", size):
        count = rotary // 2 if case.get("shares_angles") else rotary
        angles = random.random((batch, count)) * 7
        fields |= {"cos": bench.put(np.cos(angles)), "sin": bench.put(np.sin(angles))}
        fields |= {"rotary": rotary, "angle_stride": count, "upper_angles": count - rotary // 2}
        cos, sin = (
            np.tile(bench.get(fields[key])[:, None], rotary // count) for key in ("cos", "sin")
        )
        for x in (new["q"][..., :rotary], new["k"][..., :rotary]):
            x[...] = x * cos + np.roll(x, rotary // 2, -1) * np.repeat([-1, 1], rotary // 2) * sin
    sinks = np.full(heads, -np.inf)
    if case.get("sinks"):
        fields |= {"sinks": bench.put(random.standard_normal(heads) + 4), "sink_dtype": bench.code}
        sinks = bench.get(fields["sinks"])

    before = [bench.get(keys), bench.get(values)]
    seen = mask[:, :capacity].astype(bool)
    seen[:, length], seen[:, length + 1 :] = True, False
    seen[:, : max(0, length + 1 - case["window"]) if case["window"] else 0] = False
    old = [np.nan_to_num(each).repeat(heads // kv_heads, 1) for each in before]
    old[0][:, :, length], old[1][:, :, length] = (
        new[key].repeat(heads // kv_heads, 1) for key in "kv"
    )
    old = [np.concatenate(old, -1), old[0]] if latent else old
    scores = np.einsum("bhd,bhpd->bhp", new["q"], old[0]) * size**-0.5
    if case["softcap"]:
        scores = case["softcap"] * np.tanh(scores / case["softcap"])
    if case.get("bias"):
        bias = bench.normal(batch, capacity, heads)
        fields["bias"] = bench.at(bias), bench.code, (0, capacity * heads, 1, heads)
        scores += bench.get(bias).transpose(0, 2, 1)
    weights = np.exp(scores) * seen[:, None]
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None]
    # Rounding q and k moves every score.
    bench.rounding *= 3 if case.get("norms") else 2
    for _ in range(2):  # the workspace is left ready for another call
        out = bench.blank(batch, heads, old[1].shape[-1])
        bench.run("attend", **fields, out=out)
        bench.assert_close(out, np.einsum("bhp,bhpd->bhd", weights, old[1]))
    for array, was, key in zip((keys, values), before, "kv", strict=True):
        now = bench.get(array)
        assert np.linalg.norm(now[:, :, length] - new[key]) <= bench.rounding * np.linalg.norm(
            new[key]
        )
        np.testing.assert_array_equal(np.delete(now, length, 2), np.delete(was, length, 2))


@pytest.mark.parametrize("lengths", [[0], [5, 410, 0, 16, 131]])
@pytest.mark.parametrize("size", [32, 40])
def test_attend_to_pages(bench, lengths, size):
    batch, heads, kv_heads, page = len(lengths), 6, 2, 16
    fields = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    fields |= {"value_size": size, "scale": size**-0.5, "paged": True}
    pages = iter(bench.random.permutation(48))
    rows = [
        np.concatenate([next(pages) * page + np.arange(page) for _ in range(n // page + 1)])[
            : n + 1
        ]
        for n in lengths
    ]
    new_rows, is_known = [each[-1] for each in rows], np.zeros((48 * page, 1, 1), bool)
    is_known[np.concatenate([each[:-1] for each in rows])] = True
    shape = 48 * page, kv_heads, size
    cache = [bench.put(np.where(is_known, bench.random.normal(size=shape), np.nan)) for _ in "kv"]
    lists = (
        bench.put(np.concatenate([[*each[:-1], -1] for each in rows]), np.int64),
        bench.put(np.cumsum([0, *map(len, rows)]), np.int32),
        bench.put(new_rows, np.int64),
    )
    new = [bench.normal(batch, count, size) for count in (heads, kv_heads, kv_heads)]
    for key, array, count in zip("qkv", new, (heads, kv_heads, kv_heads), strict=True):
        fields[key] = bench.at(array), count * size, size
    keys, values = map(bench.get, cache)
    q, keys[new_rows], values[new_rows] = map(bench.get, new)
    expected = []
    for query, own in zip(q, rows, strict=True):
        k, v = (each[own].repeat(heads // kv_heads, 1) for each in (keys, values))
        weights = np.exp(np.einsum("hd,phd->hp", query, k) * size**-0.5)
        expected.append(np.einsum("hp,phd->hd", weights / weights.sum(1, keepdims=True), v))
    nbytes = layers.workspace_bytes(bench.backend, "attend", fields | {"dtype": bench.code})
    fields["cache"] = bench.put([*map(bench.at, (*cache, *lists))], np.int64)
    fields["workspace"], out = bench.put(np.zeros(nbytes), np.uint8), bench.blank(*q.shape)
    bench.run("attend", **fields, out=out)
    bench.assert_close(out, np.stack(expected))
    np.testing.assert_array_equal([*map(bench.get, cache)], [keys, values])


def _encoded(values):
    """As an 8-bit cache holds them, and what that stands for."""
    scales = (np.abs(values).max(-1, keepdims=True) / 127).astype(np.float32)
    codes = np.rint(values.astype(np.float32) / np.where(scales, scales, 1)).astype(np.int8)
    return np.concatenate([codes, scales.view(np.int8)], -1), codes * scales


@pytest.mark.parametrize(
    ("tokens", "length", "window", "quantized", "latent"),
    [
        (8, 0, 0, False, False),
        (8, 333, 0, False, False),
        (11, 700, 400, True, False),
        (8, 40, 3, False, False),
        (5, 150, 0, True, True),
        (1, 290, 0, True, False),
        (1, 1900, 0, True, False),
    ],
)
@pytest.mark.parametrize(("heads", "size"), [(6, 40), (6, 80), (8, 128), (20, 256), (10, 512)])
def test_consecutive_tokens_and_codes(
    bench, tokens, length, window, quantized, latent, heads, size
):
    kv_heads, end, random = 2, length + tokens, bench.random
    fields = {"batch": tokens, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    fields |= {"value_size": size, "scale": 0.1, "window": window, "latent": latent}
    fields |= {"consecutive": tokens > 1, "quantized": quantized}
    shapes = (heads, size + size * latent), (kv_heads, size), (kv_heads, size)
    new = [bench.normal(tokens, *shape) for shape in shapes]
    for key, array, (count, n) in zip("qkv", new, shapes, strict=True):
        fields[key] = bench.at(array), count * n, n
    cache, wanted, held = [], [], []
    for array in new[1:]:
        old = bench.get(bench.normal(kv_heads, length + 1, size))[:, 1:]
        old[:, 7:8] = 0
        whole = np.concatenate([old, bench.get(array).transpose(1, 0, 2)], 1)
        stored, values = _encoded(whole) if quantized else (whole, whole)
        before = stored.copy()
        before[:, length:] = -1 if quantized else np.nan
        cache.append(bench.put(before, np.int8) if quantized else bench.put(before))
        wanted.append(stored), held.append(values.repeat(heads // kv_heads, 0))
    mask = random.random(end) < (0.999 if window else 0.9)
    hidden, positions = ~mask & (np.arange(end) < length), np.arange(end)
    behind = positions[length:, None] - positions
    seen = ~hidden & (behind >= 0) & (behind < (window or end))
    keys, values = (np.concatenate(held, -1), held[0]) if latent else held
    weights = np.exp(0.1 * np.einsum("thd,hpd->thp", bench.get(new[0]), keys)) * seen[:, None]
    expected = np.einsum("thp,hpd->thd", weights / weights.sum(-1, keepdims=True), values)

    table = [*map(bench.at, cache), end, length, bench.at(bench.put(mask, np.uint8)), 0]
    nbytes = layers.workspace_bytes(bench.backend, "attend", fields | {"dtype": bench.code})
    fields["cache"], out = bench.put(table, np.int64), bench.blank(*expected.shape)
    bench.run("attend", **fields, workspace=bench.put(np.zeros(nbytes), np.uint8), out=out)
    bench.assert_close(out, expected)
    np.testing.assert_array_equal([*map(bench.get, cache)], wanted)
