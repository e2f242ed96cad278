"""Restates two spellings of RoPE on adjacent pairs as a third, which fuses into one program.

They are a product of complex numbers, and a store to the even and to the odd elements. The third
is x * cos + stack([-odd, even]) * sin. The old nodes stay, and are dropped if nothing reads them.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._record.graph import FLOATS, Buffer, Ints, Node, View, mapped, temporary

aten = torch.ops.aten

_Rotation = tuple[View, View, View, torch.dtype]  # x's even elements, cos, sin, and the products'


def doubled(table: Tensor) -> Tensor:
    """PyTorch runs this, since fusion would cut the rows of its reader into pairs."""
    return table[..., None].expand(*table.shape, 2)


def with_fusable_rope(nodes: Sequence[Node]) -> list[Node]:
    return _Restater(nodes).run()


class _Restater:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._given, self._nodes = nodes, list[Node]()
        self._changes: dict[Buffer, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for view in node.changes:
                self._changes[view.buffer].append(node)
        self._makers: dict[Buffer, Node] = {}
        self._tables: dict[View, View] = {}
        self._names: dict[tuple[Buffer, torch.dtype], Buffer] = {}

    def run(self) -> list[Node]:
        for node in self._given:
            if self._names and any(view[:2] in self._names for view in node.reads):
                parts = mapped(self._renamed, View, (node.arguments, node.named))
                node = Node(node.function, parts[0], parts[1], node.results, node.changes)
            self._nodes.append(node)
            if node.function is aten.copy_.default:
                found = self._of_stores(node)
            elif len(node.results) == 1 and self._is_fixed(*node.reads, *node.writes):
                self._makers[node.results[0].buffer] = node
                found = self._of_complex(node)
            else:
                continue
            if found:
                self._rotate(node.writes[0].buffer, *found)
        return self._nodes

    def _renamed(self, view: View) -> View:
        return view._replace(buffer=self._names.get((view.buffer, view.dtype), view.buffer))

    def _is_fixed(self, *views: View) -> bool:
        return not any(view.buffer in self._changes for view in views)

    def _of_complex(self, node: Node) -> _Rotation | None:
        out = node.results[0]
        if node.function is not aten.mul.Tensor or out.dtype != torch.complex64:
            return None
        if [view.dtype for view in node.reads] != [out.dtype] * 2 or not out.is_contiguous:
            return None
        x, table = node.reads
        if x.shape != out.shape or table.numel >= x.numel or x.strides[-1] != 1:
            return None
        return _part(x, 0), _part(table, 0), _part(table, 1), torch.float32

    def _of_stores(self, last: Node) -> _Rotation | None:
        whole = last.changes[0].buffer.whole
        stores = self._changes[whole.buffer]
        if stores[1:] != [last] or stores[0].function is not last.function:
            return None
        (evens, low), (odds, high) = (store.arguments[:2] for store in stores)
        halves = whole.reshape((*evens.shape, 2)) if whole.numel == 2 * evens.numel else None
        if not (halves and whole.is_contiguous and whole.dtype in FLOATS):
            return None
        if not (evens.same(halves.drop(-1)) and odds.same(halves.narrow(-1, 1, 1).drop(-1))):
            return None
        products = self._operands(low, aten.sub.Tensor) + self._operands(high, aten.add.Tensor)
        factors = [view for each in products for view in self._operands(each, aten.mul.Tensor)]
        if len(factors) != 8 or any(each[1:3] != low[1:3] for each in products):
            return None
        even, cos, odd, sin = factors[:4]
        is_paired = odd == even.laid(even.shape, even.strides, 1) and even.strides[-1:] == (2,)
        is_rope = is_paired and even.shape == evens.shape and factors[4:] == [even, sin, odd, cos]
        return (even, cos, sin, low.dtype) if is_rope else None

    def _operands(self, view: Any, function: Any) -> list[View]:
        node = self._makers.get(view.buffer) if type(view) is View else None
        is_plain = node and node.function is function and node.argument(2, "alpha", 1) == 1
        return node.reads if node and is_plain and node.results[0].same(view) else []

    def _rotate(self, old: Buffer, even: View, cos: View, sin: View, dtype: torch.dtype) -> None:
        pairs = even.shape
        is_whole = cos.shape[-1:] == sin.shape[-1:] == pairs[-1:]
        if not (is_whole and even.dtype in FLOATS and dtype in FLOATS):
            return
        x = even.laid((*pairs[:-1], 2 * pairs[-1]), (*even.strides[:-1], 1))
        negated = self._add(aten.neg.default, x.dtype, pairs, even.laid(pairs, even.strides, 1))
        turned = self._add(aten.stack.default, x.dtype, (*pairs, 2), [negated, even], -1)
        terms = [
            self._add(aten.mul.Tensor, dtype, x.shape, each, self._doubled(table))
            for each, table in ((x, cos), (_flat(turned), sin))
        ]
        out = self._add(aten.add.Tensor, dtype, x.shape, *terms)
        if (kept := old.whole.dtype.to_real()) != dtype:
            out = self._add(aten._to_copy.default, kept, x.shape, out, dtype=kept)
        self._names[old, out.dtype] = out.buffer

    def _doubled(self, table: View) -> View:
        if table not in self._tables:
            self._tables[table] = _flat(self._add(doubled, table.dtype, (*table.shape, 2), table))
        return self._tables[table]

    def _add(
        self, function: Any, kind: torch.dtype, shape: Ints, *given: Any, **named: Any
    ) -> View:
        self._nodes.append(Node(function, given, named, [out := temporary(kind, shape)]))
        return out


def _part(view: View, index: int) -> View:
    """The real or the imaginary one."""
    strides = tuple(2 * stride for stride in view.strides)
    return View(view.buffer, torch.float32, view.shape, strides, 2 * view.offset + index)


def _flat(pairs: View) -> View:
    return pairs.laid((*pairs.shape[:-2], 2 * pairs.shape[-2]), (*pairs.strides[:-2], 1))
