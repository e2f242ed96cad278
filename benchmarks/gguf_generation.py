"""Tokens a second of `model.generate` from GGUF files of random blocks, in real shapes.

    python benchmarks/gguf_generation.py
    python benchmarks/gguf_generation.py --tiny --device cpu

Each file is written to a temporary folder, and takes up to 6 GB. Its head is in Q6_K. With Q4_K, so
are the values and the down projection of every other layer, as in llama.cpp's Q4_K_M.
generation.py says how a rate is timed.
"""

import json
import math
import re
import tempfile
from pathlib import Path

import contenders
import generation
import numpy as np

# name: (model, type, the case of generation.py)
CASES = {
    "Llama, Q4_K": ("llama", "Q4_K", "batch 1"),
    "Llama, Q3_K": ("llama", "Q3_K", "batch 1"),
    "Qwen3.5, Q4_K": ("qwen3_5_text", "Q4_K", "batch 1"),
}
_IN_Q6_K = re.compile(r"blk\.\d*[02468]\.(attn_v|attn_qkv|ffn_down)\.weight")


def write_zeros(kind, folder, options):
    """A checkpoint whose weights are a hole in its file."""
    import torch
    import transformers

    shape = contenders.SHAPES.get(kind, {}) | (contenders.TINY if options.tiny else {})
    config = transformers.AutoConfig.for_model(kind, **shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def write(case, folder, options):
    from fewbits._containers.published.gguf import BLOCK_TYPES, packed
    from fewbits._convert.conversion import Request
    from fewbits._convert.gguf.conversion import GgufConversion
    from fewbits._convert.source import Source
    from fewbits._files.gguf_writer import GgufWriter
    from fewbits._formats.layout import Layout
    from fewbits._formats.samples import random_parts
    from fewbits._selection import Recipe

    kind, usual, _ = CASES[case]
    write_zeros(kind, folder, options)
    planned = GgufConversion(Source(str(folder)), Request(Recipe(usual.lower())))
    tensors = {
        name: ("Q6_K" if usual == "Q4_K" and _IN_Q6_K.fullmatch(name) else dtype, shape)
        for name, (dtype, shape) in planned._tensors().items()
    }
    samples = {}
    for dtype in usual, "Q6_K":
        layout = Layout(dtype.lower(), (4099, 256), np.dtype(np.float32))
        samples[dtype] = packed(BLOCK_TYPES[dtype], random_parts(layout))
    with open(folder / "model.gguf", "wb") as file:
        writer = GgufWriter(file, planned._metadata() | {"tokenizer.ggml.model": "none"}, tensors)
        for name, (dtype, shape) in tensors.items():
            if dtype == "F32":
                writer.add(name, np.full(shape, -1 if name.endswith("ssm_a") else 0.1, np.float32))
                continue
            for left in range(math.prod(shape) // 256, 0, -len(samples[dtype])):
                writer.add(name, samples[dtype][:left])
        writer.finish()
    (folder / "model.safetensors").unlink()
    (folder / "config.json").unlink()
    return writer.nbytes


def load(case, options):
    """The model, and the bytes of its file's tensors."""
    import fewbits.hf
    import torch

    with tempfile.TemporaryDirectory() as folder:
        nbytes = write(case, Path(folder), options)
        settings = {"dtype": torch.bfloat16, "device_map": options.device}
        return fewbits.hf.from_pretrained(folder, gguf_file="model.gguf", **settings), nbytes


def contend(_, options):
    for case in options.cases:
        model, nbytes = load(case, options)
        sizes = {"file, GB": nbytes / 1e9, "held, GB": model.get_memory_footprint() / 1e9}
        yield case, generation.measure(model, CASES[case][2], options) | sizes
        del model


if __name__ == "__main__":
    contenders.main(__doc__, ("fewbits",), CASES, contend)
