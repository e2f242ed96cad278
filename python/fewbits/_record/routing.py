"""Makes one call of a router: its scores, its bias and groups, its top k, and their weights."""

from __future__ import annotations

from typing import Any

import torch

from fewbits._calls import layers
from fewbits._record.graph import FLOATS, Buffer, Kind, Node, View


def fold_routers(nodes: list[Node]) -> list[Node]:
    """Buffers must know their readers. What this leaves unread is for the caller to drop."""
    makers: dict[Buffer, Node] = {}
    changed: dict[Buffer, list[Node]] = {}
    for node in nodes:
        makers.update((view.buffer, node) for view in node.results)
        for view in node.changes:
            changed.setdefault(view.buffer, []).append(node)
    graph, replaced, folded = _Graph(makers, changed), set(), []
    for node in nodes:
        router = graph.router(node) if node.name == "topk" else None
        if router and (weights := makers[router.results[1].buffer]) is not node:
            replaced.add(weights)
        if node not in replaced:
            folded.append(router or node)
    return folded


def _is_whole(view: Any) -> bool:
    return type(view) is View and view.covers and view.is_contiguous


def _is_last(node: Node, position: int) -> bool:
    axis = node.argument(position, "dim", -1)
    axis = axis[0] if type(axis) in (list, tuple) and len(axis) == 1 else axis
    return axis in (-1, len(node.arguments[0].shape) - 1)


class _Graph:
    def __init__(self, makers: dict[Buffer, Node], changed: dict[Buffer, list[Node]]) -> None:
        self._makers, self._changed = makers, changed

    def maker(self, view: Any, *names: str) -> Node | None:
        is_fixed = _is_whole(view) and view.buffer not in self._changed
        node = self._makers.get(view.buffer) if is_fixed else None
        return node if node and node.name in names else None

    def uncast(self, view: View) -> View:
        while (cast := self.maker(view, "_to_copy", "clone")) and _is_whole(
            before := cast.reads[0]
        ):
            if before.dtype not in FLOATS or view.dtype not in (before.dtype, torch.float32):
                break
            view = view._replace(buffer=before.buffer, dtype=before.dtype)
        return view

    def readers(self, view: View) -> list[Any]:
        """None unless each takes all of it, unchanged."""
        readers = view.buffer.readers
        own = (v for node in readers for v in node.reads if v.buffer is view.buffer)
        is_plain = view.buffer not in self._changed and all(v.same(view) for v in own)
        return readers if is_plain and all(len(node.results) == 1 for node in readers) else []

    def router(self, topk: Node) -> Node | None:
        ranks, (weights, choices) = topk.arguments[0], topk.results
        if not (_is_whole(ranks) and _is_last(topk, 2) and topk.argument(3, "largest", True)):
            return None
        experts = ranks.shape[-1]
        if (
            ranks.dtype not in FLOATS
            or experts > layers.MOST_EXPERTS
            or type(topk.arguments[1]) is not int
        ):
            return None
        named: dict[str, Any] = {"scoring": "as_given", "weighting": "as_given", "bias": None}
        named |= {"groups": 0, "top_groups": 0, "eps": 0.0, "scale": 1.0}
        scores = ranks
        if not weights.buffer.readers:  # the weights are scores without the bias
            for gather in choices.buffer.readers:
                if (
                    gather.name == "gather"
                    and _is_last(gather, 1)
                    and gather.arguments[2].same(choices)
                ) and (found := self._bias_and_groups(ranks, gather.arguments[0])):
                    scores, weights, named = (
                        gather.arguments[0],
                        gather.results[0],
                        named | found,
                    )
                    break
        scores = self.uncast(scores)
        scoring = self.maker(scores, "sigmoid", "_softmax")
        if scoring and _is_whole(logits := scoring.arguments[0]) and logits.dtype in FLOATS:
            is_sigmoid = scoring.name == "sigmoid"
            if is_sigmoid or (_is_last(scoring, 1) and logits.shape[-1] == experts):
                scores, named["scoring"] = self.uncast(logits), f"by_{scoring.name.strip('_')}"
        weights = self._weighting(weights, named)
        if not (_is_whole(weights) and _is_whole(choices)) or scores.buffer in self._changed:
            return None
        return Node(
            "route", (), named | {"logits": scores.reshape(ranks.shape)}, [choices, weights]
        )

    def _bias_and_groups(self, ranks: View, scores: View) -> dict[str, Any] | None:
        """What turns the scores into what is ranked."""
        found: dict[str, Any] = {}
        if (fill := self.maker(ranks, "masked_fill")) and fill.arguments[2] == -torch.inf:
            ranks = fill.arguments[0]
            found = self._groups(fill.arguments[1], ranks) or {}
            if not found:
                return None
        if (add := self.maker(ranks, "add")) and len(add.reads) == 2 and not add.named:
            ranks, bias = add.reads
            if (
                bias.numel != ranks.shape[-1]
                or bias.shape[-1] != bias.numel
                or bias.dtype not in FLOATS
            ):
                return None
            found["bias"] = bias
        return found if _is_whole(scores) and ranks.same(scores) else None

    def _groups(self, hidden: View, ranks: View) -> dict[str, int] | None:
        """For a mask that hides all but the groups whose best two have the largest sum."""
        experts, inverse = ranks.shape[-1], self.maker(hidden, "bitwise_not", "logical_not")
        cast = inverse and self.maker(inverse.reads[0], "_to_copy")
        if not cast or cast.results[0].dtype != torch.bool:
            return None
        mask = (self.maker(cast.reads[0], "clone") or cast).reads[0]
        made, changes = self._makers.get(mask.buffer), self._changed.get(mask.buffer, [])
        if made is None or len(changes) != 1 or changes[0].name != "scatter_":
            return None
        zeros, scatter = made.reads[0].buffer if made.name == "clone" else None, changes[0]
        is_zero = made.name == "zeros_like" or (
            zeros and zeros.kind is Kind.CONSTANT and not zeros.held.any()
        )
        if not is_zero or scatter.arguments[3] != 1 or not _is_last(scatter, 1) or scatter.named:
            return None
        best = self.maker(scatter.arguments[2], "topk")
        total = best and self.maker(best.arguments[0], "sum")
        two = total and self.maker(total.arguments[0], "topk")
        if not best or not total or not two or two.arguments[1] != 2:
            return None
        groups, grouped, own = best.arguments[0].shape[-1], two.arguments[0], scatter.arguments[0]
        shape = (ranks.numel // experts, groups, experts // groups)
        is_usual = all(_is_last(n, 2) and n.argument(3, "largest", True) for n in (best, two))
        is_usual &= _is_last(total, 1) and total.reads[0].buffer is two.results[0].buffer
        is_usual &= grouped.buffer is ranks.buffer and _is_whole(grouped) and grouped.shape == shape
        spread = mask.reshape(shape) if mask.numel == ranks.numel else None
        if not is_usual or not _is_whole(own) or own.shape != shape[:2] or spread is None:
            return None
        is_spread = spread.same(own.laid(shape, (groups, 1, 0)))
        return {"groups": groups, "top_groups": best.arguments[1]} if is_spread else None

    def _weighting(self, weights: View, named: dict[str, Any]) -> View:
        """Takes in what follows, for as long as nothing else reads what lies between."""
        while readers := self.readers(weights):
            last, is_first = readers[-1], named["weighting"] == "as_given" and named["scale"] == 1
            is_alone, result = len(readers) == 1, last.results[0]
            if result.dtype not in FLOATS or not _is_whole(result) or result.shape != weights.shape:
                break
            if is_alone and last.name == "_softmax" and is_first and _is_last(last, 1):
                named["weighting"] = "by_softmax"
            elif is_alone and last.name == "mul" and type(last.arguments[1]) in (int, float):
                named["scale"] *= last.arguments[1]
            elif len(readers) == 2 and is_first and (eps := self._eps_of(*readers)) is not None:
                named |= {"weighting": "by_sum", "eps": eps}
            elif is_alone and last.name == "_to_copy":
                if result.dtype != torch.float32:
                    return result  # type: ignore[no-any-return]
            else:
                break
            weights = result
        return weights

    def _eps_of(self, total: Node, quotient: Node) -> float | None:
        """For x / (sum(x) + eps)."""
        if (
            (total.name, quotient.name) != ("sum", "div")
            or len(total.arguments) < 2
            or quotient.named
        ):
            return None
        divisor, eps = total.results[0], 0.0
        readers = self.readers(divisor)
        if len(readers) == 1 and readers[0].name == "add" and len(readers[0].reads) == 1:
            divisor, eps = readers[0].results[0], readers[0].arguments[1]
        is_usual = _is_last(total, 1) and divisor.shape == (*total.reads[0].shape[:-1], 1)
        is_sole = self.readers(divisor) == [quotient] and quotient.reads[-1].same(divisor)
        return eps if is_usual and is_sole and type(eps) is float else None
