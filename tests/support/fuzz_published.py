"""Fuzzes the readers of published formats. The tests run a few seeds, and this runs more:

    python tests/support/fuzz_published.py 20000

A damaged model must be a FormatError, or else load into tensors that can be decoded. Each seed
makes a few edits to a valid model, since random bytes never get past the header.
"""

import copy
import pathlib
import random
import sys
import tempfile

import fewbits as fb
import gguf_models
import numpy as np
import published_models as pm
from fewbits._convert.decoded import Decoded
from fewbits._files.folder import read_config
from fewbits._files.models import Model
from fewbits._files.reader import Checkpoint
from tiny_architectures import as_bitsandbytes

LAYOUTS = ("experts", "mlx-model", "bitsandbytes")  # of several weights, which are joined or undone
READERS = ("gptq", "awq", "round", "ct", "modelopt", "fp8", "mxfp8", "mlx", "gpt-oss", "gguf")
READERS += ("gguf-model", "gguf-types", *LAYOUTS)
WORDS = [None, True, "", "gptq", "awq", "fp8", "mxfp4", "float", "group", "block", "yarn", "gguf"]
NUMBERS = [0, 1, -1, 2, 3, 4, 8, 16, 32, 64, 2**31 - 1, 0.5, 1e30, float("nan")]
HUGE = [2**31, 2**48, 2**63, 10**400]
OPTIONS = ["bits", "group_size", "dynamic", "extra_config", "format", "weights", "mode", "w"]
OPTIONS += ["backend", "sparsity_config", "quantization", "model_type", "text_config", "sym"]
OPTIONS += ["quant_algo", "quantized_layers", "weight_block_size", "block_structure", "strategy"]
ENDINGS = ["weight", "scales", "scale", "weight_scale", "weight_zero_point", "g_idx", "biases"]
ENDINGS += ["pre_quant_scale", "act.scales"]
DTYPES = ["i1", "u1", "i4", "u4", "i8", "f2", "f4", pm.BF16, pm.E4M3]
GGUF_KEYS = ["split.count", "split.no", "split.tensors.count", "general.alignment", "general.type"]
GGUF_KEYS += [f"llama.{key}" for key in ("rope.scaling.type", "expert_count", "rope.scale_linear")]


def any_json(dice, depth=2):
    kind = dice.randrange(5 if depth else 3)
    if kind < 3:
        return dice.choice([WORDS, NUMBERS, NUMBERS + HUGE][kind])
    items = [any_json(dice, depth - 1) for _ in range(dice.randrange(3))]
    return items if kind == 3 else {dice.choice(OPTIONS): item for item in items}


def edit_json(dice, value):
    """Adds, replaces or removes something, at some depth."""
    if not isinstance(value, dict) or not dice.randrange(8):
        return any_json(dice)
    key = dice.choice([*value, *value, dice.choice(OPTIONS)])
    if dice.randrange(6):
        return value | {key: edit_json(dice, value.get(key))}
    return {other: item for other, item in value.items() if other != key}


def edit_array(dice, arrays):
    key, kind = dice.choice(list(arrays)), dice.randrange(6)
    array = np.array(arrays[key], order="C")
    data = array.reshape(-1).view(np.uint8)
    if kind == 0 and len(arrays) > 1:
        del arrays[key]
    elif kind == 1:
        arrays[f"w.{dice.choice(ENDINGS)}"] = array
    elif kind == 2:
        dtype = np.dtype(dice.choice(DTYPES))
        arrays[key] = np.resize(data, array.size * dtype.itemsize).view(dtype).reshape(array.shape)
    elif kind == 3:
        shape = [dice.choice([n, n, 0, 1, n // 2, n + 1, 2 * n]) for n in array.shape]
        arrays[key] = np.resize(array, dice.choice([shape, shape, shape[1:], [1, *shape]]))
    elif data.size:
        data[dice.randrange(data.size)] = dice.choice([0, 1, 127, 128, 255])
        arrays[key] = array


def write_safetensors(reader, dice, rng, folder):
    if reader == "gpt-oss":
        settings, (arrays, _) = {"quant_method": "mxfp4"}, pm.mxfp4(rng, (2, 4, 64), ("b", "s"))
        arrays = {"w_proj_blocks": arrays["b"].reshape(2, 4, 2, 16), "w_proj_scales": arrays["s"]}
    else:
        settings, _, write = pm.CASES[dice.choice([c for c in pm.CASES if c.startswith(reader)])]
        arrays = pm.under("w.", write(rng, (32, 64))[0])
    for _ in range(dice.randrange(1, 3)):
        if dice.randrange(2):
            edit_array(dice, arrays)
        else:
            settings = edit_json(dice, copy.deepcopy(settings))
    return pm.save(folder, arrays, settings)


def write_layout(reader, dice, rng, folder):
    config, arrays = {"model_type": dice.choice(["gpt_oss", "llama4_text", "qwen3_5", "x"])}, {}
    if reader == "mlx-model":
        settings, layer = {"bits": 4, "group_size": 32}, "language_model.model.layers.0."
        config["text_config"] = {"model_type": "x", "rope_parameters": {"mrope_section": [1]}}
        for name in ("gate_proj", "up_proj", "down_proj", "embed_q", "unembed_out"):
            stem = layer + ("mlp.switch_mlp." if "proj" in name else "self_attn.") + name
            settings[stem] = {"bits": dice.choice([4, 4, 8]), "group_size": 32}
            arrays |= pm.under(f"{stem}.", pm.mlx(rng, (2, 32, 32), settings[stem]["bits"])[0])
        for name, shape in {"conv1d": (4, 3, 1), "input_layernorm": (4,)}.items():
            arrays[f"{layer}{name}.weight"] = np.ones(shape, pm.BF16)
    else:
        settings, _, write = pm.CASES[dice.choice(list(pm.CASES))]
        if reader == "bitsandbytes":
            settings = {"quant_method": reader, "load_in_4bit": True}
            write = as_bitsandbytes(dice.choice(["nf4", "int8", "int4"]))
        for stem in (f"mlp.experts.{n}.{p}_proj." for n in (0, 1) for p in ("gate", "up")):
            arrays |= pm.under(stem, write(rng, (32, 96))[0] | {"bias": np.ones(32, "f4")})
    for _ in range(dice.randrange(3)):
        if kind := dice.randrange(4):
            for _ in range(kind):
                edit_array(dice, arrays)
        elif isinstance(edited := edit_json(dice, config), dict):
            config = edited
    return pm.save(folder, arrays, settings, **config)


def decode_layout(folder):
    """As `fewbits dequantize` does for a model that stacks its experts."""
    with Checkpoint(str(folder)) as checkpoint:
        config = read_config(str(folder))
        model = Model(checkpoint, config, config["quantization_config"])
        for name, experts in model.unstacked().items():
            model.stack(name, experts)
        floats = Decoded(model, None)
        for name, entry in floats.entries.items():
            try:
                assert floats[name].shape == entry.shape
            except ValueError as error:
                assert "would be infinite" in str(error)  # noqa: PT017
    return "loaded"


def write_gguf(dice, rng, folder):
    (metadata, tensors), kind = pm.tiny_gguf(rng), dice.randrange(4)
    if kind == 0:
        value = dice.choice([*WORDS[1:], *NUMBERS])
        metadata[dice.choice([*metadata, *GGUF_KEYS])] = dice.choice([value, value, [value] * 2])
    elif kind == 1:
        name = dice.choice(list(tensors))
        number, shape, data = tensors.pop(name)
        shape = [dice.choice([n, n, n // 2, 1, 2**63]) for n in shape][dice.randrange(2) :]
        tensors[dice.choice([name, *tensors])] = dice.choice([number, 0, 2, 30]), shape, data
    data = bytearray(pm.gguf_bytes(metadata, tensors))
    if kind == 2:
        for _ in range(dice.randrange(1, 4)):
            data[dice.randrange(1100)] = dice.choice([0, 1, 2, 8, 9, 127, 255])
    (folder / "model.gguf").write_bytes(data[: dice.randrange(len(data))] if kind == 3 else data)
    return folder / "model.gguf"


def write_gguf_model(dice, rng, folder):
    """One of each architecture, with keys or tensors changed, retyped, renamed or removed."""
    metadata, tensors = gguf_models.contents(dice.choice([*gguf_models.MODELS]))
    for _ in range(dice.randrange(1, 3)):
        kind, name = dice.randrange(6), dice.choice([*tensors])
        key = dice.choice([key for key in metadata if not key.startswith("general.")])
        if kind < 2:
            value = dice.choice([*WORDS[1:], *NUMBERS, *NUMBERS])
            metadata[key] = dice.choice([value, value, [value] * dice.randrange(8)])
        elif kind == 2:
            del metadata[key]
        elif kind == 3:
            del tensors[name]
        elif kind == 4:
            tensors[dice.choice([*tensors])] = tensors[name]
        else:
            shape = [dice.choice([n, n, n // 2 + 1, 2 * n, 1]) for n in tensors[name][1]]
            shape = dice.choice([shape, shape, shape[1:] or shape, [2, *shape]])
            is_packed = shape[-1] % 32 == 0 and dice.randrange(2)
            tensors[name] = (
                pm.blocks(rng, "Q4_1", shape) if is_packed else pm.floats(np.ones(shape))
            )
    (folder / "model.gguf").write_bytes(pm.gguf_bytes(metadata, tensors))
    return folder / "model.gguf"


def write_gguf_types(dice, rng, folder):
    """Experts of any two types, whose every byte is random, perhaps with a second factor."""
    metadata, tensors = pm.tiny_gguf(rng)
    for half in ("gate", "up"):
        kind = dice.choice([*pm.GGUF_TYPES, *pm.SMALL_GGUF_TYPES])
        number, shape, data = pm.blocks(rng, kind, (2, 3, 256))
        tensors[f"blk.0.ffn_{half}_exps.weight"] = (
            number,
            shape,
            rng.integers(256, size=data.shape, dtype="u1"),
        )
        if not dice.randrange(4):
            tensors[f"blk.0.ffn_{half}_exps.scale"] = pm.floats(np.ones(dice.randrange(1, 8)))
    (folder / "model.gguf").write_bytes(pm.gguf_bytes(metadata, tensors))
    return folder / "model.gguf"


GGUF_WRITERS = {"gguf": write_gguf, "gguf-model": write_gguf_model, "gguf-types": write_gguf_types}


def check(reader, seed, folder):
    dice, rng = random.Random(seed), np.random.default_rng(seed)
    if reader in LAYOUTS:
        try:
            return decode_layout(write_layout(reader, dice, rng, folder))
        except fb.FormatError:
            return "refused"
    if reader in GGUF_WRITERS:
        path = GGUF_WRITERS[reader](dice, rng, folder)
    else:
        path = write_safetensors(reader, dice, rng, folder)
    try:
        loaded = fb.load_model(path)
    except fb.FormatError:
        return "refused"
    for q in loaded.values():
        assert not isinstance(q, fb.QuantizedTensor) or fb.dequantize(q).shape == q.shape
    return "loaded"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(int(sys.argv[1])):
            for reader in READERS:
                print(f"{reader} {seed}".ljust(20), end="\r")
                check(reader, seed, pathlib.Path(scratch))
