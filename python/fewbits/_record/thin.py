"""Runs the products of low_rank.py by a GPU's kernels, on tensors that are new in each call.

Where a weight is decoded for PyTorch's matmul anyway, its adapter is added as it is decoded. That
rounds each element once, as decoding alone would, and spares two passes over the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fewbits._arrays.torch_adapter import CODES
from fewbits._calls import layers
from fewbits._calls.products import Plan
from fewbits._calls.weights import Weight
from fewbits._errors import BackendError
from fewbits._formats.layout import Layout
from fewbits._record import low_rank
from fewbits._record.batches import Bound, Field, Part, step_of
from fewbits._record.graph import Buffer, Kind, Node, View
from fewbits._record.launches import Launch, request_of

if TYPE_CHECKING:
    from fewbits._record.relocatable import Memory, Sized

_WIDENED_PER_MICROSECOND = 4e5  # elements, on the GPUs for which plans have their estimates
_HOST_MICROSECONDS = 20  # that PyTorch's matmul costs more than a native call
_MOST_KEPT_BYTES = 384 << 20  # of one layer's decoded weights, from recomputing to backward


def _arrays_of(node: Node) -> dict[str, View | None]:
    """By the fields of fb_thin_product."""
    (a, b, _, mask, *_), (out,) = node.arguments, node.results
    views = {"narrow": (a, out, b), "widen": (out, a, b), "correlate": (a, b, out)}[node.name]
    return dict(zip(("wide", "thin", "factor", "mask"), (*views, mask), strict=True))


class Thin(Launch):
    """Products of one kind that may share a launch."""

    def __init__(self, node: Node) -> None:
        self.nodes, self.name, self.reads, self.writes = [node], node.name, node.reads, node.writes
        x = node.arguments[0]
        self._key = node.function, x.dtype, x.shape[0], node.arguments[4]

    def absorb(self, other: Launch) -> bool:
        if (
            type(other) is not Thin
            or other._key != self._key
            or len(self.nodes) == layers.MOST_THIN
        ):
            return False
        self.nodes += other.nodes
        self.reads, self.writes = self.reads + other.reads, self.writes + other.writes
        return True


def _fields_of(sized: Sized, nodes: Sequence[Node]) -> dict[str, Any]:
    x, offsets, products = nodes[0].arguments[0], nodes[0].arguments[4], []
    for node in nodes:
        factor: Any = _arrays_of(node)["factor"]
        fields = {"rank": factor.shape[-2], "cols": factor.shape[-1], "scale": node.arguments[2]}
        adds = node.function is low_rank.widen and bool(node.arguments[5])
        products.append(fields | {"adds": adds, "factor": sized.strided(factor)})
    fields = {"dtype": CODES[x.dtype], "kind": layers.THIN_KINDS.index(nodes[0].name)}
    fields |= {"m": sized.scaled(x.shape)[0], "groups": offsets.numel - 1 if offsets else 0}
    return fields | {"count": len(products), "products": products}


def serves(sized: Sized, node: Node) -> bool:
    offsets, arrays = node.arguments[4], _arrays_of(node)
    matrices = [view for name, view in arrays.items() if view and name != "factor"]
    if not all(view.is_contiguous and view.is_aligned for view in matrices):
        return False
    if offsets and not (offsets.dtype == torch.int32 and offsets.is_contiguous):
        return False
    try:
        layers.workspace_bytes(sized.backend, "multiply_thin", _fields_of(sized, [node]))
    except BackendError:
        return False
    return True


class Packing:
    """Requests whose factors are weights, so that one launch can pack them before any is used."""

    def __init__(self, sized: Sized) -> None:
        self._sized, self._size = sized, 0
        self._requests: dict[str, list[Any]] = {"products": [], "mergers": []}
        self._fields: list[Field] = []
        self.buffer = sized.scratch((0,), (1,), torch.uint8)

    def add(self, kind: str, request: Any, factors: Sequence[Field], nbytes: int) -> Field:
        """Gives the field of its workspace."""
        field = self._sized.pointer(request, "workspace"), self.buffer, self._size
        self._requests[kind].append(request)
        self._fields += (*factors, field)
        self._size += nbytes
        request.is_packed = True
        return field

    def parts(self) -> list[Part]:
        if not self._fields:
            return []
        sized, fields = self._sized, {}
        sized.scratch((self._size,), (1,), torch.uint8, self.buffer)
        arrays = {"products": "fb_thin_products*[]", "mergers": "fb_merger*[]"}
        for name, requests in self._requests.items():
            fields[name] = sized.backend.ffi.new(arrays[name], requests)
            fields[f"{name[:-1]}_count"] = len(requests)
        call: Any = layers.bind(sized.backend, "pack_factors", fields)
        call.held = fields  # cffi keeps no array that a struct points to
        return [Part.of(Bound(call, self._fields))]


def part_of(sized: Sized, nodes: Sequence[Node], packing: Packing) -> Part:
    """For nodes of one launch, each of which the kernels serve."""
    given, offsets = _fields_of(sized, nodes), nodes[0].arguments[4]
    nbytes = layers.workspace_bytes(sized.backend, "multiply_thin", given)
    call: Any = layers.bind(sized.backend, "multiply_thin", given)
    request, factors = call.args[0], []
    fields = [sized.field(request, "offsets", offsets)] if offsets else []
    for product, node in zip(request.products, nodes, strict=False):
        arrays: Any = _arrays_of(node)
        factors.append(sized.field(product.factor, "address", arrays.pop("factor")))
        fields += [sized.field(product, name, view) for name, view in arrays.items() if view]
    if nbytes and not offsets and all(each[1].kind is Kind.WEIGHT for each in factors):
        fields.append(packing.add("products", request, factors, nbytes))
    else:
        workspace = sized.scratch((nbytes,), (1,), torch.uint8)
        fields += [*factors, *[(sized.pointer(request, "workspace"), workspace, 0)] * bool(nbytes)]
    return Part.of(Bound(call, fields, moves_of(nodes)))


def request_of_adapters(sized: Sized, widenings: Sequence[Node]) -> tuple[Any, list[Field]]:
    """For a quantized product that adds them itself."""
    request, fields = sized.backend.ffi.new("fb_thin_products*", _fields_of(sized, widenings)), []
    for product, node in zip(request.products, widenings, strict=False):
        fields.append(sized.field(product, "thin", node.arguments[0]))
        fields.append(sized.field(product.factor, "address", node.arguments[1]))
    return request, fields


def move_of(node: Node) -> tuple[Buffer, Buffer] | None:
    """A widening's result lies where its addend did."""
    addend = node.function is low_rank.widen and node.arguments[5]
    return (addend.buffer, node.results[0].buffer) if addend else None


def moves_of(nodes: Sequence[Node]) -> list[tuple[Buffer, Buffer]]:
    return [*filter(None, map(move_of, nodes))]


def _is_worth_merging(sized: Sized, product: Node, weight: Weight) -> bool:
    request = request_of(sized, product)._replace(has_dense=True)
    best = Plan(weight, request).microseconds
    (size,) = sized.scaled((product.results[0].numel,))
    dense = Plan(weight, request._replace(kernel="decode_then_dense")).microseconds
    return dense + _HOST_MICROSECONDS < best + size / _WIDENED_PER_MICROSECOND


def merged(sized: Sized, product: Node, widening: Node, packing: Packing) -> Part | None:
    """For a quantized product, with the widening that adds to it. None if they are better apart."""
    if not widening.arguments[6]:
        return None
    x, parts, text, bias, offsets, threshold, backward, exact, *rounding = product.arguments
    _, second, scale, *_, (first, gain) = widening.arguments
    factors, layout = (first, second) if backward else (second, first), Layout.from_text(text)
    are_weights = all(view.buffer.kind is Kind.WEIGHT for view in factors)
    if offsets or threshold or exact or any(rounding) or not are_weights or not x.is_contiguous:
        return None
    weight = Weight.stand_in(sized.backend, layout)
    fields = {"weight": weight.struct, "dtype": CODES[x.dtype], "rank": first.shape[0]}
    fields |= {"scale": scale * gain, "of_rows": sized.strided(factors[0])}
    fields["of_cols"] = sized.strided(factors[1])
    try:
        nbytes = layers.workspace_bytes(sized.backend, "merge", fields)
        if not parts[0].is_aligned or not _is_worth_merging(sized, product, weight):
            return None
    except BackendError:
        return None
    call: Any = layers.bind(sized.backend, "merge", fields)
    request, (rows, cols) = call.args[0], layout.shape
    call.held = weight
    pairs = zip((request.of_rows, request.of_cols), factors, strict=True)
    of_factors = [sized.field(array, "address", view) for array, view in pairs]
    out = sized.scratch((rows, cols), (cols, 1), x.dtype)
    places = [*sized.fields_of(weight, layout, parts), (sized.pointer(request, "out"), out, 0)]
    places.append(packing.add("mergers", request, of_factors, nbytes))
    decode, key = step_of(sized, Bound(call, places)), (*parts, *factors, scale * gain, x.dtype)
    get_x, get_bias = sized.getter(x), bias and sized.getter(bias)
    put, linear = sized.putter(product.results[0].buffer), torch.nn.functional.linear

    def step(memory: Memory, stream: int) -> None:
        kept = memory.decoded
        found = kept.pop(key, None) if kept else None
        if found is None:
            decode(memory, stream)
            found = memory.pop(out)
        if kept is not None and not backward and _fits(found, *kept.values()):
            kept[key] = found
        addend = get_bias and get_bias(memory).to(x.dtype)
        put(memory, linear(get_x(memory), found.mT if backward else found, addend))

    views = product.reads + product.writes
    return Part(step, [packing.buffer, *(view.buffer for view in views)])


def _fits(*weights: torch.Tensor) -> bool:
    return sum(each.nbytes for each in weights) <= _MOST_KEPT_BYTES
