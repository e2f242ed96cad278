"""Writes published formats with NumPy alone, from random codes, and says what they decode to.

A writer takes a generator and a shape. It returns one layer's tensors, and its float32 weight.
"""

import functools
import json
import struct

import fewbits as fb
import ml_dtypes
import numpy as np
import reference

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stream(fields, bits, dtype="<i4"):
    """Each row's fields, lowest bit first, in whole words."""
    planes = (np.asarray(fields)[..., None] >> np.arange(bits)) & 1
    flat = planes.reshape(*planes.shape[:-2], -1).astype(np.uint8)
    padding = [(0, 0)] * (flat.ndim - 1) + [(0, -flat.shape[-1] % (8 * np.dtype(dtype).itemsize))]
    packed = np.packbits(np.pad(flat, padding), axis=-1, bitorder="little")
    return np.ascontiguousarray(packed).view(dtype)


def _scales(rng, shape, top, dtype):
    """Of either sign, and such that levels up to `top` make weights of a usual size."""
    return (rng.uniform(0.05, 0.15, shape) * rng.choice([-1, 1], shape) / top).astype(dtype)


def _spread(scales, shape, rows, cols):
    wide = np.repeat(np.repeat(scales.astype(np.float32), rows, -2), cols, -1)
    return wide[..., : shape[-2], : shape[-1]]


def _integers(rng, shape, bits, group, sym, shuffled, dtype):
    rows, cols = shape
    groups = np.arange(cols, dtype=np.int32) // (cols if group == -1 else group)
    per_group = (rows, groups[-1] + 1)
    groups = rng.permutation(groups) if shuffled else groups
    q, s = rng.integers(2**bits, size=shape), _scales(rng, per_group, 2**bits, dtype)
    z = np.full(per_group, 2 ** (bits - 1)) if sym else rng.integers(2**bits, size=per_group)
    return q, z, s, groups, np.float32(q - z[:, groups]) * np.float32(s)[:, groups]


def gptq(rng, shape, bits=4, group=32, sym=False, shuffled=False, v2=False, g_idx=True):
    q, z, s, groups, w = _integers(rng, shape, bits, group, sym, shuffled, np.float16)
    zeros = stream(z.T if v2 or bits != 3 else (z.T - 1) % 8, bits)
    if not v2 and bits != 3:
        zeros = zeros - stream(np.ones(32 // bits, int), bits)
    tensors = {"qweight": stream(q, bits).T, "qzeros": zeros, "scales": s.T}
    return tensors | ({"g_idx": groups} if g_idx else {}), w


def awq(rng, shape, group=32, sym=False):
    q, z, s, _, w = _integers(rng, shape, 4, group, sym, False, BF16)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1)
    return {"qweight": stream(q[order].T, 4), "qzeros": stream(z[order].T, 4), "scales": s.T}, w


def packed(rng, shape, bits=4, group=32, sym=True, shuffled=False):
    q, z, s, groups, w = _integers(rng, shape, bits, group, sym, shuffled, BF16)
    tensors = {"weight_packed": stream(q, bits), "weight_scale": s, "weight_shape": np.array(shape)}
    tensors |= {} if sym else {"weight_zero_point": stream(z.T, bits).T}
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), w


def w8a8(rng, shape, sym=True):
    q, z, s, _, w = _integers(rng, shape, 8, -1, sym, False, BF16)
    tensors = {"weight": np.int8(q - 128), "weight_scale": s, "input_scale": np.ones(1, BF16)}
    return tensors | {"weight_zero_point": np.int8(z - 128)}, w


def mlx(rng, shape, bits=4, group=32):
    q = rng.integers(2**bits, size=shape)
    s = _scales(rng, (*shape[:-1], shape[-1] // group), 2**bits, BF16)
    b = (np.float32(s) * rng.uniform(-0.6, -0.4, s.shape) * 2**bits).astype(BF16)
    w = np.float32(q) * _spread(s, shape, 1, group) + _spread(b, shape, 1, group)
    return {"weight": stream(q, bits, "<u4"), "scales": s, "biases": b}, w


def mxfp4(rng, shape, keys=("weight_packed", "weight_scale"), dtype="u1"):
    q, e = rng.integers(16, size=shape), rng.integers(119, 122, (*shape[:-1], shape[-1] // 32))
    w = E2M1[q] * _spread(2.0 ** (e - 127), shape, 1, 32)
    return dict(zip(keys, (stream(q, 4, dtype), np.uint8(e)), strict=True)), w


def nvfp4(rng, shape, tool):
    q, outer = rng.integers(16, size=shape), np.float32(rng.uniform(50, 90))
    s = np.abs(_scales(rng, (shape[0], shape[1] // 16), 3 if tool == "mlx" else 0.1, E4M3))
    codes, wide = stream(q, 4, "u1"), _spread(s, shape, 1, 16)
    if tool == "mlx":
        return {"weight": codes.view("<u4"), "scales": s.view("u1")}, E2M1[q] * wide
    if tool == "modelopt":
        outer = np.float32(1) / outer
        tensors = {
            "weight": codes,
            "weight_scale_2": np.array(outer),
            "input_scale": np.array(outer),
        }
        return tensors | {"weight_scale": s}, E2M1[q] * (wide * outer)
    tensors = {"weight_packed": codes, "weight_global_scale": np.array([outer]), "weight_scale": s}
    return tensors, E2M1[q] * (wide / outer)


def fp8(rng, shape, block=None, key="weight_scale", e8m0=False, dtype=None):
    """In `block`, 0 is a whole row. Without it there is one scale."""
    codes = rng.uniform(-448, 448, shape).astype(E4M3)
    rows, cols = (block[0], block[1] or shape[1]) if block else shape
    stored = s = _scales(rng, (-(-shape[0] // rows), -(-shape[1] // cols)), 900, np.float32)
    if e8m0:
        stored = np.uint8(rng.integers(112, 115, s.shape))
        s = 2.0 ** (np.int32(stored) - 127)
    tensors = {"weight": codes.view(dtype or E4M3), key: stored if block else stored.reshape(())}
    return tensors, np.float32(codes) * _spread(s, shape, rows, cols)


def exl3(rng, shape, rate=3, codebook="mul1", signs=False):
    """Its tensors are padded, and its weight is not."""
    rows, cols = (size + -size % 128 for size in shape)
    words = rng.integers(2**32, size=(cols // 16, rows // 16, int(8 * rate)), dtype=np.uint32)
    su, sv = _scales(rng, cols, 0.1, np.float16), _scales(rng, rows, 2, np.float16)
    tensors = {"suh": su, "svh": sv}
    if signs:
        su, sv = np.sign(su), np.sign(sv)
        tensors = {"su": stream(su < 0, 1, "<i2"), "sv": stream(sv < 0, 1, "<i2")}
    if multiplier := {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}.get(codebook):
        tensors[codebook] = np.array(multiplier, np.uint32).view(np.int32)
    state = {"codes": codebook, "rate": rate, "shape": shape, "scales": "float16"}
    state |= {"block_rows": 128, "blocksize": 128}
    codes = words.swapaxes(0, 1).reshape(rows // 16, -1)
    w = reference.decode_trellis(state, codes, sv[: shape[0]], su[: shape[1]])
    return tensors | {"trellis": words.view(np.int16)}, w


EXL3 = {"quant_method": "exl3", "version": "1.7.4", "bits": 3.0, "head_bits": 6}
EXL3 |= {"calibration": {"rows": 250, "cols": 2048}, "out_scales": "always"}


def _gptq(bits=4, group=32, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, **more}


def _round(packing):
    return _gptq(quant_method="auto-round", packing_format=packing)


def _ct(format, bits, kind, strategy, **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, **more}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def _packed(bits, **more):
    return _ct("pack-quantized", bits, "int", "group", group_size=32, **more)


def _mlx(bits, group, mode):
    return {"bits": bits, "group_size": group, "mode": mode}


def _fp8(method="fp8", **more):
    return {"quant_method": method, **more}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


_with, _INV = functools.partial, "weight_scale_inv"

# Each case has a quantization_config, the name of its format, and a writer.
CASES = {
    **{f"gptq-{b}": (_gptq(b), f"int{b}", _with(gptq, bits=b)) for b in (2, 3, 4, 8)},
    **{
        f"gptq-{b}-v2-act-order": (
            _gptq(b, checkpoint_format="gptq_v2", desc_act=True),
            f"int{b}",
            _with(gptq, bits=b, v2=True, shuffled=True),
        )
        for b in (2, 3, 4, 8)
    },
    "gptq-sym": (_gptq(3, sym=True), "int3", _with(gptq, bits=3, sym=True)),
    "gptq-row": (_gptq(group=-1), "int4", _with(gptq, group=-1)),
    "gptq-short-group": (_gptq(group=64), "int4", _with(gptq, group=64, shuffled=True)),
    "gptq-override": (
        _gptq(dynamic={"-:.*head": {}, "+:.*": {"bits": 8, "group_size": 16}}),
        "int8",
        _with(gptq, bits=8, group=16),
    ),
    "awq": (_gptq(quant_method="awq", version="GEMM"), "int4", awq),
    "round-v1": (_round("auto_round:auto_gptq"), "int4", _with(gptq, g_idx=False)),
    "round-v2": (_round("auto_round"), "int4", _with(gptq, g_idx=False, v2=True)),
    "round-awq": (_round("auto_round:auto_awq"), "int4", _with(awq, sym=True)),
    **{f"ct-{b}": (_packed(b), f"int{b}", _with(packed, bits=b)) for b in range(1, 9)},
    **{
        f"ct-{b}-asym-act-order": (
            _packed(b, symmetric=False, actorder="group"),
            f"int{b}",
            _with(packed, bits=b, sym=False, shuffled=True),
        )
        for b in (3, 4, 8)
    },
    "ct-channel": (_ct("pack-quantized", 4, "int", "channel"), "int4", _with(packed, group=-1)),
    "ct-w8a8": (_ct("int-quantized", 8, "int", "channel"), "int8", w8a8),
    "ct-w8a8-asym": (
        _ct("int-quantized", 8, "int", "channel", symmetric=False),
        "int8",
        _with(w8a8, sym=False),
    ),
    "ct-mxfp4": (_ct("mxfp4-pack-quantized", 4, "float", "group", group_size=32), "mxfp4", mxfp4),
    "ct-nvfp4": (
        _ct("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
        "nvfp4",
        _with(nvfp4, tool="ct"),
    ),
    "ct-fp8-tensor": (_ct("float-quantized", 8, "float", "tensor"), "fp8", fp8),
    "ct-fp8-channel": (
        _ct("float-quantized", 8, "float", "channel"),
        "fp8",
        _with(fp8, block=(1, 0)),
    ),
    "ct-fp8-block": (
        _ct("float-quantized", 8, "float", "block", block_structure=[16, 32]),
        "fp8",
        _with(fp8, block=(16, 32)),
    ),
    "ct-mxfp8": (
        _ct("mxfp8-quantized", 8, "float", "group", group_size=32),
        "mxfp8",
        _with(fp8, block=(1, 32), e8m0=True),
    ),
    "modelopt-nvfp4": (_modelopt("NVFP4"), "nvfp4", _with(nvfp4, tool="modelopt")),
    "modelopt-fp8": (_modelopt("FP8"), "fp8", fp8),
    "modelopt-mixed": (_modelopt("MIXED_PRECISION"), "fp8", fp8),
    "fp8-block": (_fp8(weight_block_size=[64, 64]), "fp8", _with(fp8, block=(64, 64), key=_INV)),
    "fp8-ue8m0": (
        _fp8(weight_block_size=[128, 128], scale_fmt="ue8m0"),
        "fp8",
        _with(fp8, block=(128, 128), key="scale", e8m0=True),
    ),
    "fp8-e2m1": (_fp8(), "mxfp4", _with(mxfp4, keys=("weight", "scale"), dtype="i1")),
    "fp8-tensor": (_fp8(), "fp8", fp8),
    "mxfp8": (_fp8("mxfp8"), "mxfp8", _with(fp8, block=(1, 32), key=_INV, e8m0=True)),
    **{
        f"mlx-{b}": (_mlx(b, 32, "affine"), f"uint{b}", _with(mlx, bits=b))
        for b in (2, 3, 4, 5, 6, 8)
    },
    "mlx-mxfp4": (
        _mlx(4, 32, "mxfp4"),
        "mxfp4",
        _with(mxfp4, keys=("weight", "scales"), dtype="<u4"),
    ),
    "mlx-nvfp4": (_mlx(4, 16, "nvfp4"), "nvfp4", _with(nvfp4, tool="mlx")),
    "mlx-mxfp8": (
        _mlx(8, 32, "mxfp8"),
        "mxfp8",
        _with(fp8, block=(1, 32), key="scales", e8m0=True, dtype="<u4"),
    ),
}


def save(folder, tensors, settings, **config):
    folder.mkdir(exist_ok=True)
    fb.save(folder / "model.safetensors", tensors)
    config |= {} if settings is None else {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def under(stem, tensors):
    return {stem + key: value for key, value in tensors.items()}


# By name: the id, the weights and bytes of a block, and where its float16 lie.
GGUF_TYPES = {
    "Q4_0": (2, 32, 18, [0]),
    "Q4_1": (3, 32, 20, [0, 2]),
    "Q5_0": (6, 32, 22, [0]),
    "Q5_1": (7, 32, 24, [0, 2]),
    "Q8_0": (8, 32, 34, [0]),
    "IQ4_NL": (20, 32, 18, [0]),
    "MXFP4": (39, 32, 17, []),
    "Q2_K": (10, 256, 84, [80, 82]),
    "Q3_K": (11, 256, 110, [108]),
    "Q4_K": (12, 256, 144, [0, 2]),
    "Q5_K": (13, 256, 176, [0, 2]),
    "Q6_K": (14, 256, 210, [208]),
    "IQ4_XS": (23, 256, 136, [0]),
}
# Those that fewbits only reads. IQ1_M's float16 is spread over four words.
SMALL_GGUF_TYPES = {
    "IQ2_XXS": (16, 256, 66, [0]),
    "IQ2_XS": (17, 256, 74, [0]),
    "IQ2_S": (22, 256, 82, [0]),
    "IQ3_XXS": (18, 256, 98, [0]),
    "IQ3_S": (21, 256, 110, [0]),
    "IQ1_S": (19, 256, 50, [0]),
    "IQ1_M": (29, 256, 56, []),
    "TQ1_0": (34, 256, 54, [52]),
    "TQ2_0": (35, 256, 66, [64]),
    "Q1_0": (41, 128, 18, [0]),
    "Q2_0": (42, 64, 18, [0]),
    "NVFP4": (40, 64, 36, []),
    "F8_E4M3": (43, 1, 1, []),
}


def blocks(rng, kind, shape):
    """A GGUF tensor of random blocks with finite scales: its type's id, shape and bytes."""
    number, weights, nbytes, halves = (GGUF_TYPES | SMALL_GGUF_TYPES)[kind]
    data = rng.integers(256, size=(np.prod(shape) // weights, nbytes), dtype=np.uint8)
    for at in halves:
        data[:, at : at + 2] = _scales(rng, (len(data), 1), 100, np.float16).view(np.uint8)
    if kind == "IQ1_M":
        data[:, 55] = data[:, 55] & 0x8F | 0x20
    elif kind == "NVFP4":
        data[:, :4] &= 0x7F
    elif kind == "F8_E4M3":
        data &= 0xF7
    return number, shape, data


def q8_0(rng, shape):
    """The tensor, and its float32 weight."""
    tensor = _, _, data = blocks(rng, "Q8_0", shape)
    return tensor, (np.float32(data[:, :2].copy().view("f2")) * data[:, 2:].view("i1")).reshape(
        shape
    )


def floats(values):
    return 0, values.shape, np.float32(values)


def gguf_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _gguf_value(value):
    """Its type and its bytes. A tuple is both, ready-made."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, str):
        return 8, gguf_string(value)
    if isinstance(value, list):
        items = [_gguf_value(item) for item in value]
        if any(kind == 11 for kind, _ in items):
            items = [(11, struct.pack("<q", item)) for item in value]
        kind = items[0][0] if items else 8
        return 9, struct.pack("<IQ", kind, len(items)) + b"".join(data for _, data in items)
    kind, code = {bool: (7, "?"), int: (5, "i"), float: (6, "f")}[type(value)]
    if code == "i" and value >= 2**31:
        kind, code = 11, "q"
    return kind, struct.pack(f"<{code}", value)


def gguf_bytes(metadata, tensors, alignment=32):
    head, body = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    for key, value in metadata.items():
        kind, data = _gguf_value(value)
        head += gguf_string(key) + struct.pack("<I", kind) + data
    for name, (kind, shape, data) in tensors.items():
        head += gguf_string(name) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        body += bytes(-len(body) % alignment)
        head += struct.pack("<IQ", kind, len(body))
        body += data.tobytes()
    return head + bytes(-len(head) % alignment) + body


def gguf_metadata(family="llama", **changes):
    """Of one layer, 64 wide with two heads. In `changes`, two underscores stand for a dot."""
    options = {
        "block_count": 1,
        "context_length": 128,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
    } | {name.replace("__", "."): value for name, value in changes.items()}
    return {"general.architecture": family} | under(f"{family}.", options)


def tiny_gguf(rng):
    """The metadata and tensors of a llama with each kind of value, but not all of its weights."""
    words = {"model": "llama", "tokens": ["<s>", "a", "b", "ab"], "scores": [0.0, -1.0, -2.0, -3.0]}
    words |= {"token_type": [3, 1, 1, 1], "bos_token_id": 0, "add_bos_token": True}
    metadata = gguf_metadata() | under("tokenizer.ggml.", words) | {"nested": [[1, 2], [3]]}
    return metadata, {
        "token_embd.weight": blocks(rng, "Q4_K", (4, 256)),
        "blk.0.attn_q.weight": blocks(rng, "Q5_0", (64, 32)),
        "blk.0.attn_q.bias": floats(np.arange(64)),
        "blk.0.ffn_gate_exps.weight": blocks(rng, "Q8_0", (2, 3, 32)),
        "blk.0.ffn_up_exps.weight": blocks(rng, "Q8_0", (2, 3, 32)),
        "rope_freqs.weight": floats(np.ones(16)),
    }
