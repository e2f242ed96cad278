"""Encodes trellis codes: scales, rotations and error feedback, around a native search.

Scaled and rotated, a weight is nearly a unit Gaussian, which is what the codebook is made for. With
the Hessian of its inputs, each column of tiles aims off to cancel the errors of those before it.
That algebra is done where the Hessian is: by NumPy, or by PyTorch on its device.
"""

from __future__ import annotations

import functools
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fewbits import _arrays, _dtypes, _loader
from fewbits._arrays import Array, HostArray
from fewbits._calls import memory, weights
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT32, INT32
from fewbits._formats.catalog import TRELLIS
from fewbits._formats.format import TILE, Format
from fewbits._formats.layout import of_trellis
from fewbits._tensor import QuantizedTensor, from_parts

_CHUNK = 2**24  # elements that are encoded together, each in several float32 copies
_PANEL = 128  # columns that get the errors of all before them in one matrix product
_GPU_STEP = 4096  # tiles
_ROOM_FOR_ANY_TILE, _MOST_ROOM = 2**25, 5 * 2**28  # bytes of a GPU's workspace
# These four gave SmolLM2-135M's layers the least error on text unlike the calibration's.
_FAVOUR = 0.35  # the power of its share in the cost by which a squared scale is divided
_FLOOR = 0.3  # of the typical cost, which is added to each
_LEAST_SHRINKAGE = 0.15
_SHRINKAGE_PER_COLUMN_PER_TOKEN = 0.75

# For a stack's matrix: the sum of x xT over its inputs, and how many there were.
InputsOf = Callable[[int], tuple[Array, int]]


class Harm(NamedTuple):
    """What is known of an error's cost, beyond what the inputs tell."""

    rows: HostArray | None = None  # in any unit
    cols: HostArray | None = None  # in a weight's other uses, if the inputs' costs add up to one


_EVEN = Harm()


class _Beside:
    """Makes arrays of float32 in the library of one, on its device."""

    def __init__(self, array: Array) -> None:
        self.adapter = _arrays.accept("hessian", array)[0]
        self.device = self.adapter.device(array)
        self.library: Any = sys.modules[type(array).__module__.partition(".")[0]]

    def put(self, array: HostArray) -> Array:
        return self.adapter.from_numpy(array.astype(FLOAT32), self.device)

    def zeros(self, *shape: int) -> Array:
        array = self.adapter.empty(shape, FLOAT32, self.device)
        array[...] = 0
        return array


def _spread(rate: float) -> float:
    """The deviation of the values that the codebook serves best. Fine codes must not clip."""
    return float(np.interp(rate, (1, 2, 3, 4, 6, 8), (1.1, 0.99, 0.94, 0.91, 0.85, 0.79)))


def expected_error(rate: float) -> float:
    """Squared, of a unit Gaussian. No code of that rate does better than 4**-rate."""
    return float((1.02 + 0.038 * rate) * 4.0**-rate)


def seconds_per_element(rate: float, device: str) -> float:
    """Of the search, as timed here and now."""
    count = 32 * _loader.backend_for(CPU).lib.fb_get_num_threads() if device == CPU else 256
    tiles = np.random.default_rng(0).standard_normal((count, TILE, TILE), np.float32)
    search = Search(TRELLIS.variant(rate=rate), device, count)
    return _seconds(lambda: search(tiles)) / tiles.size


def products_for(rows: int, cols: int, is_fitted: bool) -> float:
    """How many `encode` needs beside the search, of float32 in matrix products."""
    return 4 * 128 * rows * cols + is_fitted * (1.5 * rows + cols) * cols**2


def seconds_per_product() -> float:
    square = np.ones((1024, 1024), FLOAT32)
    return _seconds(lambda: square @ square) / len(square) ** 3


def _seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=3))


def sizes_of(
    spec: Format, w: HostArray, of_rows: HostArray | None, of_cols: HostArray | None
) -> tuple[HostArray, HostArray]:
    """The squared scales of rows and columns that leave each block with a variance of one.

    A rotation spreads its error evenly, and so in proportion to these. With what an error in each
    row or column costs, those that matter get smaller ones, at the expense of the others.
    """
    chunks = _chunks(spec, w)
    variances = np.concatenate([np.square(w[at], dtype=np.float64).mean(1) for at in chunks])
    rows = _sizes(variances, of_rows, spec.block_rows)
    sums = np.sum([_ratios(1, rows[at]) @ np.square(w[at], dtype=np.float64) for at in chunks], 0)
    blocks = len(np.unique(np.flatnonzero(rows) // spec.block_rows))  # that are not all zeros
    return rows, _sizes(sums / max(blocks * spec.block_rows, 1), of_cols, spec.blocksize)


def _sizes(variances: HostArray, costs: HostArray | None, block: int) -> HostArray:
    sizes = variances
    if costs is not None and costs.any():
        shares = variances * _floored(costs / costs.max())
        sizes = _ratios(variances, _ratios(shares, shares.max()) ** _FAVOUR)
    starts = np.arange(0, len(sizes), block)
    means = np.add.reduceat(_ratios(variances, sizes), starts) / block
    return np.asarray(sizes * means.repeat(block)[: len(sizes)])


def _floored(costs: HostArray) -> HostArray:
    return np.asarray(costs + _FLOOR * (np.median(costs) or costs.mean() or 1))


def _ratios(values: HostArray | float, by: HostArray) -> HostArray:
    return np.asarray(values / _divisors(by))


def _divisors(scales: HostArray) -> HostArray:
    """What has a scale of zero decodes to zero, whatever its levels."""
    return np.where(scales == 0, np.inf, scales)


def _chunks(spec: Format, w: HostArray, size: int = _CHUNK) -> list[slice]:
    step = max(size // w.shape[1] // spec.block_rows, 1) * spec.block_rows
    return [slice(first, first + step) for first in range(0, len(w), step)]


def encode(
    rate: float,
    values: HostArray,
    inputs_of: InputsOf | None = None,
    harm: Harm = _EVEN,
    advance: Callable[[float], object] = lambda _: None,
    device: str = CPU,
) -> QuantizedTensor:
    """`advance` is told of each count of values that is done. `device` searches."""
    if not np.isfinite(values).all():
        raise ValueError("quantize: w holds NaN or infinity, which trellis cannot: replace them")
    layout, found = of_trellis(rate, values.shape, values.dtype), []
    search = Search(layout.spec, device, -(-values.size // TILE**2))
    for index, matrix in enumerate(values.reshape(-1, *values.shape[-2:])):
        hessian = _damped(*inputs_of(index), harm.cols) if inputs_of else None
        found.append(_encode_matrix(search, matrix, hessian, harm.rows, advance))
    return from_parts(layout, {part: np.stack([each[part] for each in found]) for part in found[0]})


def _damped(hessian: Array, tokens: int, others: HostArray | None) -> Array:
    """Other text will excite other inputs, and correlations on few tokens are partly noise."""
    hessian = hessian / (hessian.diagonal().max() or 1)
    own = _diagonal(hessian)
    shrinkage = _LEAST_SHRINKAGE + _SHRINKAGE_PER_COLUMN_PER_TOKEN * len(own) / max(tokens, 1)
    added = 0 if others is None else others * own.sum()
    _set_diagonal(hessian, _floored(own) * (1 + shrinkage) + added)
    return hessian


def _diagonal(matrix: Array) -> HostArray:
    return _arrays.to_numpy(matrix.diagonal()).copy()


def _set_diagonal(matrix: Array, values: HostArray) -> None:
    at = np.arange(len(matrix))
    matrix[at, at] = _Beside(matrix).put(values)


def _encode_matrix(
    search: Search,
    w: HostArray,
    hessian: Array | None,
    of_rows: HostArray | None,
    advance: Callable[[float], object],
) -> dict[str, HostArray]:
    spec, put = search.spec, _Beside(w if hessian is None else hessian).put
    rows, cols = sizes_of(spec, w, of_rows, None if hessian is None else _diagonal(hessian))
    # The signs are random, so that no pattern survives rotation.
    rng = np.random.default_rng(0)
    scales, input_scales = (
        _rounded(np.sqrt(sizes) * rng.choice([-1, 1], len(sizes)))
        for sizes in (rows, cols / _spread(spec.rate) ** 2)
    )
    carry = None
    if hessian is not None:
        hessian *= put(input_scales)
        hessian *= put(input_scales[:, None])
        carry = _carry(hessian, spec.blocksize)
    codes = []
    for at in _chunks(spec, w, search.chunk):
        unit = put(w[at]) / put(_divisors(scales[at, None])) / put(_divisors(input_scales))
        aims = _rotated(unit, spec.block_rows, spec.blocksize)
        words, levels = _round(search, aims, carry, advance, w[at].size)
        codes.append(_arrays.to_numpy(words))
        # Each row's scale is fitted again, by least squares, to the levels that were found.
        found = _rotated(levels, spec.block_rows, spec.blocksize)[: len(unit), : unit.shape[1]]
        weighed = found * np.square(input_scales) if hessian is None else found @ hessian
        gains = _ratios(*(_arrays.to_numpy((weighed * each).sum(1)) for each in (unit, found)))
        scales[at] = _rounded(scales[at].astype(np.float64) * gains)
    stored = {"scales": scales, "input_scales": input_scales}
    return {"codes": np.concatenate(codes)} | {
        k: v.astype(_dtypes.named("bfloat16")) for k, v in stored.items()
    }


def _rounded(scales: HostArray) -> HostArray:
    """To a finite bfloat16."""
    largest = float.fromhex("0x1.fep127")
    return np.asarray(scales.clip(-largest, largest).astype(_dtypes.named("bfloat16")), FLOAT32)


def _hadamard(size: int) -> HostArray:
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / 2**0.5
    return matrix.astype(FLOAT32)


def _rotated(matrix: Array, height: int, width: int) -> Array:
    """Padded with zeros to whole blocks. The rotation is its own inverse."""
    beside, (rows, cols) = _Beside(matrix), matrix.shape
    padded = beside.zeros(rows + -rows % height, cols + -cols % width)
    padded[:rows, :cols] = matrix
    along = padded.reshape(-1, width) @ beside.put(_hadamard(width))
    down = beside.put(_hadamard(height)) @ along.reshape(-1, height, padded.shape[1])
    return down.reshape(padded.shape)


def _carry(hessian: Array, size: int) -> Array:
    """U of H = U D UT for the rotated inputs, with U upper triangular and D in blocks of a tile."""
    beside = _Beside(hessian)
    library = beside.library
    # Of the reversed matrix, so that the lower factor is U reversed.
    factor = library.flip(_rotated(hessian, size, size), (0, 1))
    # Padding, and columns of zeros, would leave it singular.
    own = _diagonal(factor)
    _set_diagonal(factor, own + (1e-5 * own.max() or 1))
    factor = library.asarray(factor, dtype=library.float64)
    factor = library.linalg.cholesky(factor)
    tiles = [slice(first, first + TILE) for first in range(0, len(factor), TILE)]
    inverses = library.linalg.inv(library.stack([factor[tile, tile] for tile in tiles]))
    carry = beside.zeros(*factor.shape)
    for tile, inverse in zip(tiles, inverses, strict=True):
        carry[tile.start :, tile] = factor[tile.start :, tile] @ inverse
    del factor
    return beside.adapter.copy(library.flip(carry, (0, 1)), FLOAT32)


def _round(
    search: Search, aims: Array, carry: Array | None, advance: Callable[[float], object], count: int
) -> tuple[Array, Array]:
    """The words of each row of tiles, and the levels. `advance` gets `count` in all."""
    beside, (rows, cols) = _Beside(aims), aims.shape
    errors, words = beside.zeros(rows, cols), []
    width = _PANEL if carry is None else TILE
    for start in range(0, cols, _PANEL):
        panel = aims[:, start : start + _PANEL]
        if carry is not None:
            panel = panel + errors[:, :start] @ carry[:start, start : start + _PANEL]
        for first in range(start, start + panel.shape[1], width):
            own, aim = slice(first, first + width), panel[:, first - start : first - start + width]
            if carry is not None:
                aim = aim + errors[:, start:first] @ carry[start:first, own]
            tiles = aim.reshape(rows // TILE, TILE, -1, TILE).swapaxes(1, 2)
            tiles = beside.adapter.copy(tiles, FLOAT32)
            words.append(search(tiles).reshape(rows // TILE, -1))
            errors[:, own] = aims[:, own] - tiles.swapaxes(1, 2).reshape(rows, -1)
            advance(count * aim.shape[1] / cols)
    return beside.library.concatenate(words, 1), aims - errors


def searches_on(device: str) -> bool:
    """Whether it is a GPU whose library has the search."""
    return not _loader.backend_for(device).device.startswith((CPU, "xpu"))


class Search:
    """The native search: on the device if its library has one, and else on the host."""

    def __init__(self, spec: Format, device: str, most_tiles: int) -> None:
        self.spec, self._backend = spec, _loader.backend_for(device)
        if not searches_on(device) and self._backend.device != CPU:
            self._backend = _loader.cpu_backend("the search for trellis codes")
        # Each call is short, so that Ctrl-C is soon heard.
        self._step = 256 * self._backend.lib.fb_get_num_threads()
        self.chunk, self._memory = _CHUNK, []
        if self._backend.device != CPU:
            self.chunk *= 4  # so that one column of its tiles fills the GPU
            self._step = min(most_tiles, _GPU_STEP)
            self._room = min(self._step * _ROOM_FOR_ANY_TILE, _MOST_ROOM)
            sizes = 4 * self._step * TILE**2, 4 * self._step * spec.tile_words, self._room
            self._memory = [memory.Allocation(self._backend, size) for size in sizes]

    def __call__(self, tiles: Array) -> Array:
        """Returns their words, and leaves their levels in `tiles`: the host's, or the device's."""
        beside, tiles = _Beside(tiles), tiles.reshape(-1, TILE**2)
        words = beside.adapter.empty((len(tiles), self.spec.tile_words), INT32, beside.device)
        for first in range(0, len(tiles), self._step):
            self._run(beside, tiles[first : first + self._step], words[first : first + self._step])
        return words

    def _run(self, beside: _Beside, tiles: Array, words: Array) -> None:
        backend, adapter = self._backend, beside.adapter
        search = functools.partial(weights.search_trellis, backend, self.spec.native_fields)
        if not self._memory:
            return search(adapter.address(tiles), len(tiles), adapter.address(words))
        tiles_at, words_at, workspace = (each.address for each in self._memory)
        if beside.device != CPU:
            tiles_at, words_at = adapter.address(tiles), adapter.address(words)
            stream = adapter.stream(beside.device)
            return search(tiles_at, len(tiles), words_at, workspace, self._room, stream)
        memory.copy(backend, tiles_at, adapter.address(tiles), tiles.nbytes, 0)
        search(tiles_at, len(tiles), words_at, workspace, self._room)
        for array, address in (tiles, tiles_at), (words, words_at):
            memory.copy(backend, adapter.address(array), address, array.nbytes, 0)
        return memory.synchronize(backend, 0)
