"""Makes each of a model's parameters from a GGUF file's tensors. No decoded value is rounded anew.

Rows are whole blocks, so moving them moves bytes. Tensors of different types are joined in a wider
format, and blocks are cut where columns move. What is left is small, and becomes floats.
"""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fewbits import _arrays, _tensor
from fewbits._arrays import HostArray
from fewbits._containers.published import gguf
from fewbits._containers.published.gguf_expansion import EXPANSIONS, FACTOR_PARTS, Parts
from fewbits._containers.published.recipe import FLOAT_TYPES, Recipe, unserved
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT32, Shape, named
from fewbits._errors import FormatError
from fewbits._files.gguf_models import Architecture, tensors
from fewbits._files.gguf_models.metadata import Config
from fewbits._files.gguf_models.settings import at_layer
from fewbits._files.gguf_models.tensors import Place, Run
from fewbits._files.safetensors_file import Entry, Stored
from fewbits._formats import widening
from fewbits._formats.format import Format
from fewbits._formats.layout import Layout
from fewbits._ops import codec, repack

Read = Callable[[Entry], HostArray]

_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(.*)", re.ASCII | re.DOTALL)
_ONE_EXPERT = re.compile(r"(ffn_(?:gate|up|down))\.(0|[1-9]\d{0,4})\.weight", re.ASCII)  # old files
_OF_FACTORS = (".scale", ".input_scale")  # the second is for activations, which stay floats


class Slab(NamedTuple):
    """A tensor, or some of its rows."""

    entry: Entry
    factor: Entry | None = None


class Piece(NamedTuple):
    """What lies in one place: a slab, or one for each expert."""

    key: str
    place: Place
    slabs: list[Slab]

    @property
    def shape(self) -> Shape:
        """As matrices, rows and columns of the parameter."""
        shape, place = self.slabs[0].entry.shape, self.place
        if place.by_head and len(shape) == 3:
            heads, rows, cols = shape
            return (1, heads * rows, cols) if place.by_head == "rows" else (1, heads * cols, rows)
        if len(self.slabs) > 1 or not place.is_stack:
            shape = (len(self.slabs), *shape)
        if len(shape) not in (2, 3) or len({slab.entry.shape for slab in self.slabs}) > 1:
            raise FormatError(f"{self.key!r} cannot have the shape {self.slabs[-1].entry.shape}")
        return shape


class Parameter:
    """Making one checks the shapes, and reads nothing."""

    def __init__(self, pieces: list[Piece], config: Config) -> None:
        self._pieces, self._config, self._place = pieces, config, pieces[0].place
        count, _, *cols = pieces[0].shape
        rows = sum(piece.shape[1] for piece in pieces)
        if any((piece.shape[0], *piece.shape[2:]) != (count, *cols) for piece in pieces):
            raise FormatError(f"{pieces[0].key!r} and {pieces[-1].key!r} differ in shape")
        self._shape = count, rows, math.prod(cols)
        self._rows = [self._order(p, p.place.rows, rows, p.shape[1]) for p in pieces]
        self._cols = self._order(pieces[0], self._place.cols, *[self._shape[2]] * 2)
        self._types = sorted({slab.entry.dtype for piece in pieces for slab in piece.slabs})
        self._is_matrix = bool(cols)
        shape, dtype = [*[count] * self._place.is_stack, rows, *cols], self._dtype()
        if self._place.unit_axis is not None and len(shape) < 2 + self._place.unit_axis:
            shape.insert(self._place.unit_axis, 1)
        # Packed weights have their outputs first, whichever way round the model has its floats.
        self._is_flipped = self._place.is_flipped and self._is_matrix and dtype in FLOAT_TYPES
        if self._is_flipped:
            shape[1:] = shape[:0:-1]
        nbytes = sum(slab.entry.nbytes for piece in pieces for slab in piece.slabs)
        self.entry = pieces[0].slabs[0].entry._replace(dtype=dtype, shape=(*shape,), nbytes=nbytes)

    def _order(
        self, piece: Piece, order: tensors.Order | None, total: int, own: int
    ) -> list[Run] | None:
        runs = None if order is None else list(order(self._config, total))
        if runs and tensors.count(runs) != own:
            needed = " and ".join(" heads of ".join(map(str, run.shape)) for run in runs)
            raise FormatError(
                f"the metadata disagrees with the tensors: {piece.key!r} has shape "
                f"{piece.slabs[0].entry.shape}, but needs {needed}"
            )
        return runs

    def _dtype(self) -> str:
        place, types = self._place, self._types
        is_turned = any(piece.place.by_head == "columns" for piece in self._pieces)
        if (
            place.values
            or is_turned
            or (len(types) > 1 and {*types} & {*FLOAT_TYPES, *FACTOR_PARTS})
        ):
            return "F32"
        if types[0] in FLOAT_TYPES:
            return types[0]
        if not self._is_matrix or place.unit_axis == 1:
            return "F32"
        dtype = "+".join(types)
        if self._cols:
            width, span = self._cols[-1].shape[-1], gguf.format_of(dtype).span
            if width % 2 or (types[0] == "NVFP4" and width % span):
                return "F32"
            return f"{dtype}/{width}" if span and width % span else dtype
        return dtype

    def read(self, read: Read) -> Stored:
        _, dtype, shape, _, _ = self.entry
        each = [[self._arrays(slab, p.place, read) for slab in p.slabs] for p in self._pieces]
        made = []
        for part in each[0][0]:
            array = self._placed([_joined([slab[part] for slab in slabs]) for slabs in each])
            made.append(self._with_columns_moved(array))
        if self._place.values:
            with np.errstate(all="ignore"):
                made[0] = self._place.values.to_model(made[0])
        if self._is_flipped:
            made[0] = made[0].swapaxes(1, 2)
        flat = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in made]
        return Stored(dtype, shape, _joined(flat))

    def row_places(self) -> tuple[list[str], HostArray] | None:
        """Files, and for each row the number of its file and its start. None unless `read` only
        moves rows."""
        if self.entry.dtype not in gguf.BLOCK_TYPES or self._cols:
            return None
        paths = sorted({slab.entry.file for piece in self._pieces for slab in piece.slabs})
        width = self.entry.nbytes // math.prod(self._shape[:2])

        def of_slab(entry: Entry) -> HostArray:
            starts = np.arange(entry.start, entry.start + entry.nbytes, width)
            return np.stack([np.full_like(starts, paths.index(entry.file)), starts], 1)

        each = [_joined([of_slab(slab.entry) for slab in p.slabs]) for p in self._pieces]
        return paths, self._placed(each).reshape(-1, 2)

    def _arrays(self, slab: Slab, place: Place, read: Read) -> Parts:
        """In the parameter's dtype. Each has the slab's rows, in turn."""
        dtype, entry = self.entry.dtype, slab.entry
        if dtype == entry.dtype and dtype in gguf.BLOCK_TYPES:
            return {"blocks": read(entry)}
        if dtype not in FLOAT_TYPES:
            return _converted(*parts_of(slab, read), gguf.format_of(dtype))
        if entry.dtype in FLOAT_TYPES:
            values = read(entry).view(named(FLOAT_TYPES[entry.dtype]))
        else:
            values = codec.dequantize(_tensor.from_parts(*parts_of(slab, read)))
        values = values.astype(named(FLOAT_TYPES[dtype]), copy=False).reshape(entry.shape)
        is_turned = place.by_head == "columns" and values.ndim == 3
        return {"values": (values.swapaxes(1, 2) if is_turned else values).reshape(-1)}

    def _placed(self, arrays: list[HostArray]) -> HostArray:
        count, rows, _ = self._shape
        arrays = [a.reshape(*p.shape[:2], -1) for a, p in zip(arrays, self._pieces, strict=True)]
        orders = [tensors.indices(runs) for runs in self._rows if runs]
        if len(arrays) == 1 and (not orders or (np.diff(orders[0]) == 1).all()):
            return arrays[0]
        whole = np.empty((count, rows, arrays[0].shape[2]), arrays[0].dtype)
        for order, array in zip(orders, arrays, strict=True):
            whole[:, order] = array
        return whole

    def _with_columns_moved(self, array: HostArray) -> HostArray:
        if not self._cols:
            return array
        width = self._cols[-1].shape[-1]
        order = np.argsort(tensors.indices(self._cols)[::width])
        if array.shape[2] == 1:  # a scale of the whole row
            return array
        return array.reshape(*array.shape[:2], len(order), -1)[:, :, order].reshape(array.shape)


def _joined(arrays: list[HostArray]) -> HostArray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([a.reshape(-1) for a in arrays])


def parts_of(slab: Slab, read: Read) -> tuple[Layout, Parts]:
    dtype, data = slab.entry.dtype, read(slab.entry)
    kind, shape = gguf.TYPES[dtype], (math.prod(slab.entry.shape[:-1]), slab.entry.shape[-1])
    layout = Layout(kind.format, shape, FLOAT32)
    if isinstance(kind, gguf.BlockType):
        recipe = Recipe(layout, gguf.parts_of(kind, shape, ""), frozenset())
        return layout, dict(repack.follow(recipe, lambda _: data, CPU, _arrays.NUMPY)._parts)
    parts = EXPANSIONS[dtype].expand(data.reshape(-1, kind.nbytes))
    if dtype in FACTOR_PARTS:
        factors = np.ones(1, FLOAT32) if slab.factor is None else read(slab.factor).view(FLOAT32)
        parts[FACTOR_PARTS[dtype]] = factors.repeat(shape[0] // len(factors))
    return layout, {name: parts[name].reshape(spec[0]) for name, spec in layout.parts().items()}


def _converted(layout: Layout, parts: Parts, format: Format) -> Parts:
    """To a format of `gguf.format_of`, whose blocks and runs divide the layout's."""
    if not format.is_narrow:
        layout, parts = widening.widened(layout, parts)
    if format.nested == "float32" and layout.spec.nested != "float32":
        parts = _widened(layout.spec, parts)
    converted = {}
    for name, (shape, dtype) in Layout(format, layout.shape, FLOAT32).parts().items():
        part = parts.get(name, np.zeros((shape[0], 1), dtype)).astype(dtype, copy=False)
        times = shape[1] // part.shape[1]
        converted[name] = part.repeat(times, 1) if times > 1 else part
    return converted


def _widened(format: Format, parts: Parts) -> Parts:
    """Levels become bytes, through a power of two. A scale that is no byte becomes a run's."""
    wide, unit = dict(parts), 1.0
    if format.levels:
        unit = 1 / max(level.as_integer_ratio()[1] for level in format.levels)
        table, codes = (np.array(format.levels) / unit).astype(np.int8), parts["codes"]
        wide["codes"] = np.stack([table[codes & 15], table[codes >> 4]], 2).reshape(len(codes), -1)
    if format.scales == "e8m0_half":
        wide["scales"] = np.ldexp(np.float32(1), parts["scales"].astype(np.int32) - 128)
    for name in ("scales", "mins") if not format.nested else ():
        if name in wide:
            wide[f"nested_{name}"], wide[name] = wide[name], np.ones(wide[name].shape, np.int8)
    with np.errstate(all="ignore"):
        return wide | {"nested_scales": wide["nested_scales"].astype(FLOAT32) * np.float32(unit)}


def parameters(
    architecture: Architecture, config: Config, entries: Mapping[str, Entry]
) -> dict[str, Parameter]:
    """By transformers' names."""
    found: dict[str, dict[str, dict[int, Slab]]] = collections.defaultdict(dict)
    homes: dict[str, tuple[str, tensors.Places, Config]] = {}
    at = functools.cache(lambda n: (architecture.places_in(n, config), at_layer(config, n)))
    for key, entry in entries.items():
        stem, path, name, places, own = "", "", key, architecture.outer, config
        if match := _IN_LAYER.fullmatch(key):
            layer, name = int(match[1]), match[2]
            if layer >= config["num_hidden_layers"]:
                raise FormatError(f"{key!r} lies beyond the metadata's block_count")
            stem, path, (places, own) = f"blk.{layer}.", f"model.layers.{layer}.", at(layer)
        weight = entries.get(f"{key.rpartition('.')[0]}.weight")
        if (
            name not in places
            and name.endswith(_OF_FACTORS)
            and weight
            and weight.dtype in FACTOR_PARTS
        ):
            continue
        factor = (
            factor_of(key, entries) if name.replace(".weight", ".scale") not in places else None
        )
        expert = 0
        if match := _ONE_EXPERT.fullmatch(name):
            name, expert = f"{match[1]}_exps.weight", int(match[2])
        for part, slab in _split(key, name, Slab(entry, factor), places, own):
            parameter = path + architecture.located(places[part].parameter, config)
            if found[parameter].setdefault(part, {}).setdefault(expert, slab) != slab:
                raise FormatError(f"{key!r} repeats another tensor")
            homes[parameter] = stem, places, own
    return {name: _parameter(found[name], *home) for name, home in homes.items()}


def factor_of(key: str, entries: Mapping[str, Entry]) -> Entry | None:
    """One for the tensor, for each matrix or for each row."""
    entry, name = entries[key], key.removesuffix(".weight") + ".scale"
    if entry.dtype not in FACTOR_PARTS or (factor := entries.get(name)) is None:
        return None
    counts = [math.prod(entry.shape[:axes]) for axes in range(len(entry.shape))]
    if factor.dtype != "F32" or math.prod(factor.shape) not in counts:
        raise FormatError(f"{name!r} must hold {' or '.join(map(str, counts))} float32")
    return factor


def _split(
    key: str, name: str, slab: Slab, places: tensors.Places, config: Config
) -> Iterator[tuple[str, Slab]]:
    """The tensor, or those that were joined to make it."""
    stem, _, ending = name.rpartition(".")
    names = [name] if name in places else [f"{n}.{ending}" for n in tensors.JOINED.get(stem, ())]
    if not names or not all(each in places for each in names):
        raise unserved(f"models with a tensor {key!r}")
    entry, factor = slab
    for each in names[:-1]:
        order, (total, *rest) = places[each].rows, entry.shape
        rows = tensors.count(order(config, total)) if order else 0
        is_by_row = factor is not None and factor.nbytes > FLOAT32.itemsize
        if not 0 < rows < total or entry.nbytes % total or is_by_row:
            raise FormatError(f"the metadata disagrees with {key!r}, of shape {entry.shape}")
        nbytes = entry.nbytes // total * rows
        yield each, Slab(entry._replace(shape=(rows, *rest), nbytes=nbytes), factor)
        start, left = entry.start + nbytes, entry.nbytes - nbytes
        entry = entry._replace(shape=(total - rows, *rest), start=start, nbytes=left)
    yield names[-1], Slab(entry, factor)


def _parameter(
    slabs: dict[str, dict[int, Slab]], stem: str, places: tensors.Places, config: Config
) -> Parameter:
    first = places[min(slabs)]
    usual = {n for n, p in places.items() if p.parameter == first.parameter and p.rows}
    if slabs.keys() != usual and (len(slabs) > 1 or first.rows):
        lacking = f"{stem}{min(usual ^ slabs.keys())}"
        raise FormatError(f"{lacking!r} is missing, or repeats another tensor")
    pieces = []
    for name, experts in sorted(slabs.items()):
        if max(experts) != len(experts) - 1:
            raise FormatError(f"some of the experts of {stem + name!r} are missing")
        pieces.append(Piece(stem + name, places[name], [experts[n] for n in range(len(experts))]))
    return Parameter(pieces, config)
