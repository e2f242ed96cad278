"""One step of a random denoiser of full width in NF4: as it is, from records, and with 8-bit x.

    python benchmarks/diffusion.py
    python benchmarks/diffusion.py --device cuda --blocks 19 --image-tokens 4096 \\
        --text-tokens 512 --activations fp8 int8

Flux gets twice as many single blocks as double ones. Times are the best of the steps after the
first, which makes the records.
"""

import argparse
import copy
import math
import time

import diffusers
import fewbits.hf
import fewbits.torch
import torch


def flux(blocks, image, text):
    model = diffusers.FluxTransformer2DModel(num_layers=blocks, num_single_layers=2 * blocks)
    shapes = {"hidden_states": (1, image, 64), "encoder_hidden_states": (1, text, 4096)}
    shapes |= {"pooled_projections": (1, 768), "img_ids": (image, 3), "txt_ids": (text, 3)}
    return model, shapes, {}


def wan(blocks, image, text):
    """That of 1.3B."""
    model = diffusers.WanTransformer3DModel(num_layers=blocks, num_attention_heads=12, ffn_dim=8960)
    side = 2 * math.isqrt(image)
    shapes = {"hidden_states": (1, 16, 1, side, side), "encoder_hidden_states": (1, text, 4096)}
    return model, shapes, {}


def qwen(blocks, image, text):
    model, side = diffusers.QwenImageTransformer2DModel(num_layers=blocks), math.isqrt(image)
    shapes = {"hidden_states": (1, side**2, 64), "encoder_hidden_states": (1, text, 3584)}
    return model, shapes, {"img_shapes": [(1, side, side)]}


def seconds(model, inputs):
    start = time.perf_counter()
    with torch.no_grad():
        model(**inputs).sample.sum().item()
    return time.perf_counter() - start


def main():
    models = {each.__name__: each for each in (flux, wan, qwen)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=models, default="flux")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--image-tokens", type=int, default=1024)
    parser.add_argument("--text-tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--activations", nargs="*", choices=["int8", "fp8"], default=["int8"])
    options = parser.parse_args()
    sizes = options.blocks, options.image_tokens, options.text_tokens
    torch.set_default_dtype(getattr(torch, options.dtype))
    with torch.device(options.device):
        model, shapes, inputs = models[options.model](*sizes)
        inputs |= {name: torch.rand(shape) for name, shape in (shapes | {"timestep": 1}).items()}
    plain = fewbits.torch.quantize_model(model.eval())
    contenders = {"as it is": plain, "from records": fewbits.hf.optimize(copy.deepcopy(plain))}
    for kind in options.activations:
        contenders[f"and {kind}"] = fewbits.hf.optimize(copy.deepcopy(plain), activations=kind)
    rounds = [[seconds(m, inputs) for m in contenders.values()] for _ in range(options.steps)]
    for name, (first, *later) in zip(contenders, zip(*rounds, strict=True), strict=True):
        print(f"{name:<13} {min(later) * 1e3:8.0f} ms   first step {first * 1e3:8.0f} ms")
    print(fewbits.hf.explain(contenders["from records"]).splitlines()[-1])


if __name__ == "__main__":
    main()
