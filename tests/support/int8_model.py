"""LLM.int8 in NumPy, from its definition."""

import ml_dtypes
import numpy as np

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]


def activations(shape, dtype, outliers=3, seed=0):
    """Gaussian values below 6, but for one outlier in each of `outliers` columns."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape, np.float32).clip(-5, 5)
    rows = x.reshape(-1, shape[-1])
    for col in rng.permutation(shape[-1])[:outliers]:
        rows[rng.integers(len(rows)), col] = rng.choice([-1, 1]) * rng.uniform(6, 60)
    return x.astype(dtype)


def codes(shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def quantize(x, threshold=0.0, by_column=False):
    """The codes, scales and outlier columns of a finite matrix with no tiny rows."""
    x = x.astype(np.float32)
    is_outlier = np.abs(x) >= (threshold or np.inf)
    kept = np.where(is_outlier, np.float32(0), x)
    scales = np.abs(kept).max(axis=0 if by_column else 1, keepdims=True, initial=0)
    factors = np.float32(1) / np.where(scales, scales, np.float32(1)) * np.float32(127)
    rounded = np.rint(kept * factors).astype(np.int8)
    columns = is_outlier.any(axis=0)
    if not by_column:
        rounded[:, columns] = 0
    return rounded, scales.ravel(), columns


def decode(rounded, scales):
    return rounded * scales[:, None].astype(np.float64) / 127


def as_multiplied(x, threshold):
    """What x becomes where activations are quantized, in float64."""
    rounded, scales, columns = quantize(x, threshold)
    return np.where(columns, x.astype(np.float64), decode(rounded, scales))
