"""Encodes trellis codes, on the host: scales, rotations and error feedback around a native search.

Scaled and rotated, a weight is nearly a unit Gaussian, which is what the codebook is made for. With
the Hessian of its inputs, each column of tiles aims off to cancel the errors of those before it.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from fewbits import _dtypes, _loader
from fewbits._arrays import HostArray
from fewbits._calls import weights
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT32, INT32
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.format import TILE, Format
from fewbits._formats.layout import Layout
from fewbits._tensor import QuantizedTensor, from_parts

_CHUNK = 2**24  # elements that are encoded together, each in several float32 copies
_PANEL = 128  # columns that get the errors of all before them in one matrix product


def _spread(rate: float) -> float:
    """The deviation of the values that the codebook serves best. Fine codes must not clip."""
    return float(np.interp(rate, (1, 2, 3, 4, 6, 8), (1.1, 0.99, 0.94, 0.91, 0.85, 0.79)))


def expected_squares(w: HostArray, rate: float) -> HostArray:
    """Of each element's error, without a search. No code of that rate does better than 4**-rate."""
    rows = np.square(w).mean(1, keepdims=True)
    cols = (np.square(w) / np.where(rows, rows, 1)).mean(0)
    return np.asarray((1.02 + 0.038 * rate) * 4.0**-rate * rows * cols)


def seconds_per_element(rate: float) -> float:
    """Of the search, as timed here and now."""
    tiles = np.zeros((32 * _loader.backend_for(CPU).lib.fb_get_num_threads(), TILE, TILE), FLOAT32)
    start = time.perf_counter()
    _search(TRELLIS.variant(rate=rate), tiles)
    return (time.perf_counter() - start) / tiles.size


def encode(
    layout: Layout, values: HostArray, hessian_of: Callable[[int], HostArray] | None = None
) -> QuantizedTensor:
    """`values` are finite. `hessian_of` gives that of a stack's matrix, positive definite."""
    found = [
        _encode_matrix(layout.spec, matrix, hessian_of(index) if hessian_of else None)
        for index, matrix in enumerate(values.reshape(-1, *values.shape[-2:]))
    ]
    return from_parts(layout, {part: np.stack([each[part] for each in found]) for part in found[0]})


def _encode_matrix(spec: Format, w: HostArray, hessian: HostArray | None) -> dict[str, HostArray]:
    rng = np.random.default_rng(0)
    step = max(_CHUNK // w.shape[1] // spec.block_rows, 1) * spec.block_rows
    chunks = [slice(first, first + step) for first in range(0, len(w), step)]
    # Rows and columns get equal variances, and random signs, so that no pattern survives rotation.
    scales, squares = np.empty(len(w), FLOAT32), np.zeros(w.shape[1])
    for rows in chunks:
        sizes = np.sqrt(np.square(w[rows], dtype=np.float64).mean(1)) / _spread(spec.rate)
        scales[rows] = _rounded(sizes * rng.choice([-1, 1], len(sizes)))
        squares += np.square(_divided(w[rows], scales[rows, None])).sum(0)
    sizes = np.sqrt(squares / max(np.count_nonzero(scales), 1)) / _spread(spec.rate)
    input_scales = _rounded(sizes * rng.choice([-1, 1], len(sizes)))

    carry = None
    if hessian is not None:
        hessian = (
            hessian * (input_scales / np.float32(hessian.diagonal().max())) * input_scales[:, None]
        )
        carry = _carry(hessian, spec.blocksize)
    codes = []
    for rows in chunks:
        unit = _divided(_divided(w[rows], scales[rows, None]), input_scales)
        words, levels = _round(spec, _rotated(unit, spec.block_rows, spec.blocksize), carry)
        codes.append(words)
        # Each row's scale is fitted again, by least squares, to the levels that were found.
        found = _rotated(levels, spec.block_rows, spec.blocksize)[: len(unit), : unit.shape[1]]
        weighed = found * np.square(input_scales) if hessian is None else found @ hessian
        gains = _divided((weighed * unit).sum(1), (weighed * found).sum(1))
        scales[rows] = _rounded(scales[rows].astype(np.float64) * gains)
    stored = {"scales": scales, "input_scales": input_scales}
    return {"codes": np.concatenate(codes)} | {
        k: v.astype(_dtypes.named("bfloat16")) for k, v in stored.items()
    }


def _rounded(scales: HostArray) -> HostArray:
    """To a finite bfloat16."""
    largest = float.fromhex("0x1.fep127")
    return np.asarray(scales.clip(-largest, largest).astype(_dtypes.named("bfloat16")), FLOAT32)


def _divided(values: HostArray, by: HostArray) -> HostArray:
    """What has a scale of zero decodes to zero, whatever its levels."""
    return np.asarray(values.astype(FLOAT32) / np.where(by == 0, np.float32(np.inf), by))


def _hadamard(size: int) -> HostArray:
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / 2**0.5
    return matrix.astype(FLOAT32)


def _rotated(matrix: HostArray, height: int, width: int) -> HostArray:
    """Padded with zeros to whole blocks. The rotation is its own inverse."""
    padded = np.pad(matrix, [(0, -len(matrix) % height), (0, -matrix.shape[1] % width)])
    along = (padded.reshape(-1, width) @ _hadamard(width)).reshape(-1, height, padded.shape[1])
    return np.asarray(_hadamard(height) @ along).reshape(padded.shape)


def _carry(hessian: HostArray, size: int) -> HostArray:
    """U of H = U D UT for the rotated inputs, with U upper triangular and D in blocks of a tile."""
    rotated = _rotated(hessian, size, size).astype(np.float64)
    # Padding, and columns of zeros, would leave it singular.
    rotated[np.diag_indices_from(rotated)] += 1e-5 * rotated.diagonal().max() or 1
    upper = np.linalg.cholesky(rotated[::-1, ::-1])[::-1, ::-1]
    carry = np.empty(upper.shape, FLOAT32)
    for first in range(0, len(upper), TILE):
        tile = slice(first, first + TILE)
        carry[:, tile] = upper[:, tile] @ np.linalg.inv(upper[tile, tile])
    return carry


def _round(spec: Format, aims: HostArray, carry: HostArray | None) -> tuple[HostArray, HostArray]:
    """The words of each row of tiles, and the levels."""
    rows, cols = aims.shape
    errors, words = np.zeros_like(aims), []
    width = _PANEL if carry is None else TILE
    for start in range(0, cols, _PANEL):
        panel = aims[:, start : start + _PANEL]
        if carry is not None:
            panel = panel + errors[:, :start] @ carry[:start, start : start + _PANEL]
        for first in range(start, start + panel.shape[1], width):
            own, aim = slice(first, first + width), panel[:, first - start : first - start + width]
            if carry is not None:
                aim = aim + errors[:, start:first] @ carry[start:first, own]
            tiles = aim.reshape(rows // TILE, TILE, -1, TILE).swapaxes(1, 2).copy()
            words.append(_search(spec, tiles).reshape(rows // TILE, -1))
            errors[:, own] = aims[:, own] - tiles.swapaxes(1, 2).reshape(rows, -1)
    return np.concatenate(words, axis=1), aims - errors


def _search(spec: Format, tiles: HostArray) -> HostArray:
    """Returns their words, and leaves their levels in `tiles`."""
    words = np.empty((tiles.size // TILE**2, spec.tile_words), INT32)
    backend = _loader.backend_for(CPU)
    step = 256 * backend.lib.fb_get_num_threads()  # so that Ctrl-C is soon heard
    for first in range(0, len(words), step):
        some = slice(first, first + step)
        weights.search_trellis(
            backend, spec.native_fields, tiles.reshape(-1, TILE**2)[some], words[some]
        )
    return words
