"""Quantizes a model's linear weights to 4 bits and multiplies with each one.

python examples/quickstart.py                      generated weights, offline
python examples/quickstart.py model.safetensors    a checkpoint: a file, or a folder of shards
"""

import argparse
import sys
import time

import fewbits as fb
import numpy as np

FLOATS = ("float32", "float16", "bfloat16")
EMBEDDINGS = ("embed", "wte", "wpe")


def generated_weights(rng):
    shapes = [(2048, 2048), (2048, 2048), (5632, 2048), (2048, 5632)] * 2
    return [rng.standard_normal(shape, np.float32) * np.float32(0.02) for shape in shapes]


def linear_weights(path):
    return [
        w
        for name, w in fb.load(path).items()
        if isinstance(w, np.ndarray) and w.ndim == 2 and w.size and w.dtype.name in FLOATS
        if not any(word in name for word in EMBEDDINGS)
    ]


def milliseconds(multiply, inputs, weights):
    """The best of several passes over all the weights, as when a model generates a token."""
    times = []
    for _ in range(10):
        start = time.perf_counter()
        results = [multiply(x, w) for x, w in zip(inputs, weights, strict=True)]
        np.asarray(results[-1])  # waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def relative_error(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / (np.linalg.norm(expected) or 1)


def main():
    usable = {device: backend.name for backend in fb.backends() for device in backend.chosen_for}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--device", default="cuda:0" if "cuda:0" in usable else "cpu")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    weights = linear_weights(options.checkpoint) if options.checkpoint else generated_weights(rng)
    if not weights:
        sys.exit(f"{options.checkpoint} has no unquantized linear weights")
    rows = [rng.standard_normal((1, w.shape[1]), np.float32) for w in weights]

    quantized = [fb.quantize(fb.to_device(w, options.device), "nf4") for w in weights]
    inputs = [fb.to_device(x, options.device) for x in rows]
    ours = milliseconds(fb.linear, inputs, quantized)

    before, after = sum(w.nbytes for w in weights), sum(q.nbytes for q in quantized)
    weights = [w.astype(np.float32, copy=False) for w in weights]
    dense = milliseconds(lambda x, w: x @ w.T, rows, weights)
    weight_errors, product_errors = [], []
    for x, w, q in zip(inputs, weights, quantized, strict=True):
        decoded = np.asarray(fb.dequantize(q, dtype="float32"))
        weight_errors.append(relative_error(decoded, w))
        product_errors.append(relative_error(fb.linear(x, q), np.asarray(x) @ decoded.T))

    print(f"backend  {usable[quantized[0].device]}")
    print(f"size     {len(weights)} weights, {before / 1e6:.1f} MB -> {after / 1e6:.1f} MB in NF4")
    print(f"error    {np.mean(weight_errors):.3f} of a weight, on average, is lost to 4 bits")
    print(f"         {max(product_errors):.1e} at worst in a product with the 4-bit weight")
    print(f"speed    {ours:.2f} ms for one row through every weight")
    print(
        f"         {dense:.2f} ms in NumPy's float32 on the CPU, {dense / ours:.1f} times as long"
    )


if __name__ == "__main__":
    try:
        main()
    except (fb.FewbitsError, OSError, ValueError) as error:
        sys.exit(f"quickstart: {error}")
