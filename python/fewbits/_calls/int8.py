"""The primitives of LLM.int8."""

from __future__ import annotations

from fewbits._dtypes import CODES, DType
from fewbits._loader import Backend


def quantize(
    backend: Backend,
    values: int,
    dtype: DType,
    shape: tuple[int, int],
    by_column: bool,
    threshold: float,
    outputs: tuple[int, int, int],
    stream: int,
) -> None:
    """`outputs` are the codes, the scales and the outlier marks."""
    backend.check(
        backend.lib.fb_int8_quantize(
            values, CODES[dtype], *shape, by_column, threshold, *outputs, backend.target, stream
        )
    )


def matmul(
    backend: Backend, a: int, b: int, sums: int, m: int, n: int, k: int, stream: int
) -> None:
    backend.check(backend.lib.fb_int8_matmul(a, b, sums, m, n, k, backend.target, stream))


def rescale(
    backend: Backend,
    inputs: tuple[int, int, int, int],
    bias_dtype: DType,
    out: int,
    dtype: DType,
    shape: tuple[int, int],
    stream: int,
) -> None:
    """`inputs` are the sums, the row scales, the column scales and the bias."""
    backend.check(
        backend.lib.fb_int8_rescale(
            *inputs, CODES[bias_dtype], out, CODES[dtype], *shape, backend.target, stream
        )
    )
