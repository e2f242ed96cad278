"""Drops index arithmetic that each layer does again, on the same mask or positions.

Floats are left alone, since fusion would rather compute a value twice than store it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fewbits._record.graph import Buffer, Kind, Node, View, mapped


def without_repeats(nodes: Sequence[Node], outputs: Sequence[View]) -> list[Node]:
    changed = {view.buffer for node in nodes for view in node.changes}
    changed.update(view.buffer for view in outputs)
    first: dict[Hashable, list[View]] = {}
    names: dict[Buffer, Buffer] = {}

    def rename(view: View) -> View:
        return view._replace(buffer=names.get(view.buffer, view.buffer))

    kept = []
    for node in nodes:
        if names and any(view.buffer in names for view in node.reads):
            parts = mapped(rename, View, (node.arguments, node.named))
            node = Node(node.function, parts[0], parts[1], node.results, node.changes)
        if _is_index_arithmetic(node) and changed.isdisjoint(
            view.buffer for view in node.reads + node.writes
        ):
            layouts = (view[1:] for view in node.results)
            key = node.function, _frozen(node.arguments), _frozen(node.named), *layouts
            if (results := first.setdefault(key, node.results)) is not node.results:
                names |= {a.buffer: b.buffer for a, b in zip(node.results, results, strict=True)}
                continue
        kept.append(node)
    return kept


def _is_index_arithmetic(node: Node) -> bool:
    return (
        bool(node.results and node.reads)
        and not any(view.dtype.is_floating_point or view.dtype.is_complex for view in node.results)
        and getattr(node.function, "namespace", None) == "aten"
        and torch.Tag.nondeterministic_seeded not in node.function.tags
    )


def _frozen(value: Any) -> Any:
    """Equal constants are alike, and 1, 1.0 and True are not."""
    if type(value) is View:
        if value.buffer.kind is Kind.CONSTANT and not value.dtype.is_floating_point:
            held = value.buffer.held
            return held.device, held.stride(), held.cpu().numpy().tobytes(), value[1:]
        return value
    if isinstance(value, (dict, list, tuple)):
        return type(value), *map(_frozen, value.items() if isinstance(value, dict) else value)
    return type(value), value
