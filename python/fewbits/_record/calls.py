"""Gives each node that is not pointwise its launch, and its operands the layout that needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fewbits._arrays.torch_adapter import CODES, torch_dtype
from fewbits._calls import layers
from fewbits._errors import BackendError
from fewbits._formats.layout import Layout
from fewbits._record import low_rank, patterns, thin
from fewbits._record.graph import FLOATS, Kind, Node, View, temporary
from fewbits._record.launches import Call, Decoding, Dense, Launch, Native, Products, Torch
from fewbits._record.lengths import FreeSize
from fewbits._record.pointwise import uncast

if TYPE_CHECKING:
    from fewbits._record.replay import Binding

# Past these, PyTorch's matmul is faster: rows on the CPU, and multiply-adds of four rows on a GPU.
_MOST_CPU_ROWS = dict.fromkeys(FLOATS, 8) | {torch.float32: 16}
_MOST_GPU_WORK = 1 << 22
_FEWEST_IN_CHUNKS = 128  # tokens
_MATMULS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


class Preparer:
    """Restates nodes for their kernels. Copies that those need go to `emit` first."""

    def __init__(self, free: FreeSize, device: torch.device, emit: Callable[[Any], None]) -> None:
        self._free, self._device, self._emit = free, device, emit

    def prepare(self, node: Node) -> Node:
        named = dict(node.named)
        if node.function in _MATMULS:
            return self._dense(node) or node
        if _is_product(node):
            x, parts, layout, bias, offsets, *options = node.arguments
            arguments = self._packed(x), parts, layout, self._packed(bias), self._packed(offsets)
            return Node(node.function, (*arguments, *options), {}, node.results)
        if node.function == "attend":
            heads, named["rotation"] = patterns.attention_inputs(*node.arguments)
            pairs = zip(heads, node.arguments, strict=True)
            named["heads"] = [own or patterns.Heads(self._copy(view)) for own, view in pairs]
            named["sinks"] = self._packed(named["sinks"] and uncast(named["sinks"]))
        elif node.function == "recur":
            patterns.fold_gates(named)
            for key in ("q", "k"):
                named[key] = (
                    named[key] if patterns.is_in_vectors(named[key]) else self._copy(named[key])
                )
        elif node.function in ("dispatch", "combine"):
            if "weights" in named:
                named["weights"] = uncast(named["weights"])
            named = {k: self._packed(v) if type(v) is View else v for k, v in named.items()}
        else:
            return node
        return Node(node.function, (), named, node.results, node.changes)

    def _copy(self, view: View) -> View:
        out = temporary(view.dtype, view.shape)
        self._emit(Node(torch.ops.aten.clone.default, [view], {}, [out]))
        return out

    def _packed(self, view: View | None) -> Any:
        if view is None:
            return None
        for each in (uncast(view), view):
            if each.dtype == view.dtype and each.is_contiguous and each.is_aligned:
                return each
        return self._copy(view)

    def _dense(self, node: Node) -> Node | None:
        if (named := _dense_operands(node)) is None:
            return None
        (out,), rows = node.results, named["x"].shape[0]
        x, weight = uncast(named["x"]), uncast(named["weight"], out.dtype)
        work = weight.numel * -(-rows // 4)
        is_small = (
            rows <= _MOST_CPU_ROWS[out.dtype]
            if self._device.type == "cpu"
            else work <= _MOST_GPU_WORK
        )
        if not is_small or self._free.divides(rows) or not weight.is_contiguous:
            return None
        named |= {"x": x if x.is_contiguous else self._copy(x), "weight": weight}
        return Node("dense", (), named, [out])


def _dense_operands(node: Node) -> dict[str, Any] | None:
    """Of an mm or an addmm whose result and bias the kernel takes."""
    *bias, x, weight = node.arguments
    (out,) = node.results
    if node.named or out.dtype not in FLOATS or not out.is_contiguous or not x.numel:
        return None
    addend = bias[0].expand(out.shape) if bias else None
    named = {"x": x, "weight": weight.permute((1, 0)), "addend": addend, "scale": 1.0}
    return None if addend and addend.strides[1] != 1 else named


class _ByRows(Torch):
    """An mm or an addmm, for which the CPU's kernel is chosen once its rows are known."""

    def bind(self, binding: Binding) -> list[Call]:
        named = _dense_operands(self.node) if binding.device.type == "cpu" else None
        if named and named["x"].is_contiguous and named["weight"].is_contiguous:
            shape = named["weight"].shape
            if (
                binding.scaled(named["x"].shape)[0] <= _MOST_CPU_ROWS[named["x"].dtype]
                and binding.scaled(shape) == shape
            ):
                return Dense(Node("dense", (), named, self.node.results)).bind(binding)
        return super().bind(binding)


class _Recurrence(Native):
    """On a GPU, the delta rule takes a long prompt by chunks, for which it needs a workspace."""

    def bind(self, binding: Binding) -> list[Call]:
        fields: dict[str, Any] = {"recurrence": _recur(binding, self.node)}
        is_long = (
            binding.device.type != "cpu" and fields["recurrence"]["tokens"] >= _FEWEST_IN_CHUNKS
        )
        if is_long and self.node.named["beta"] and not self.node.named["skip"]:
            with contextlib.suppress(BackendError):
                nbytes = layers.workspace_bytes(binding.backend, "apply_delta_rule", fields)
                fields["workspace"] = binding.workspace(nbytes)
                return [layers.bind(binding.backend, "apply_delta_rule", fields)]
        return super().bind(binding)


def _is_in_place(parts: Sequence[View], layout: str) -> bool:
    """Whether a weight's parts are as its layout has them. Offloaders may cast or move some."""
    forms = list(Layout.from_text(layout).parts().values())
    return all(part.is_contiguous and part.buffer.kind is Kind.WEIGHT for part in parts) and all(
        part.dtype == torch_dtype(form[1]) for part, form in zip(parts[1:], forms[1:], strict=True)
    )


def _is_product(node: Node) -> bool:
    if node.name != "matmul_kernel":
        return False
    x, parts, layout, _, offsets = node.arguments[:5]
    is_usual = x.numel > 0 and (offsets is None or offsets.dtype == torch.int32)
    return is_usual and _is_in_place(parts, layout)


def launch_of(node: Node) -> Launch:
    if node.function == "dense":
        return Dense(node)
    if node.function == "recur":
        return _Recurrence(node, _recur)
    if node.function in low_rank.KINDS:
        return thin.Thin(node)
    if type(node.function) is str:
        return Native(node, _FIELDS[node.function])
    if node.function is torch.ops.fewbits.decode.default and _is_in_place(*node.arguments[:2]):
        return Decoding(node)
    if node.function in _MATMULS:
        return _ByRows(node)
    return Products(node) if _is_product(node) else Torch(node)


def _attend(binding: Binding, node: Node) -> dict[str, Any]:
    named, address = node.named, binding.address
    (q, k, v), rotation, sinks = named["heads"], named["rotation"], named["sinks"]
    fields = {name: named[name] for name in ("latent", "window", "scale", "softcap")} | {
        "dtype": CODES[k.x.dtype],
        "sink_dtype": CODES[(sinks or k.x).dtype],
        **{name: named.get(name, False) for name in ("paged", "consecutive", "quantized")},
        "batch": binding.scaled(q.x.shape)[0],
        "heads": q.x.shape[1],
        "kv_heads": k.x.shape[1],
        "head_size": k.x.shape[2],
        "value_size": v.x.shape[2],
        "rotary": rotation.rotary,
        "angle_stride": _strides(binding, rotation.cos)[0] if rotation.cos else 0,
        "upper_angles": rotation.upper_angles,
        "cos": address(rotation.cos),
        "sin": address(rotation.sin),
        "sinks": address(sinks),
        "bias": binding.strided(named["bias"]),
        "cache": binding.inputs[named["cache"]].data_ptr(),
        "out": address(node.results[0]),
    }
    for name, (x, *norm, weight) in zip("qkv", (q, k, v), strict=True):
        fields[name] = address(x), *_strides(binding, x), *norm, address(weight)
    nbytes = layers.workspace_bytes(binding.backend, "attend", fields)
    sizes = q.x.shape, k.x.shape, v.x.shape
    return fields | {"workspace": binding.zeroed_workspace(sizes, nbytes)}


def _strides(binding: Binding, view: View) -> list[int]:
    """Of its sequences and its heads."""
    return [s * (n > 1) for n, s in zip(view.shape[:2], binding.scaled(view.strides), strict=False)]


def _convolve(binding: Binding, node: Node) -> dict[str, Any]:
    named, (out,) = node.named, node.results
    fields = dict(zip(("batch", "channels", "tokens"), binding.scaled(out.shape), strict=True))
    fields["taps"], fields["function"] = (
        named["weight"].shape[1],
        layers.FUNCTIONS.index(named["function"]),
    )
    fields["consecutive"] = named.get("consecutive", False)
    fields["kept"] = named["state"].shape[2] if named["state"] else 0
    arrays = {name: binding.strided(named[name]) for name in ("x", "weight", "bias", "state")}
    return fields | arrays | {"out": binding.strided(out)}


def _recur(binding: Binding, node: Node) -> dict[str, Any]:
    fields = {}
    for name, value in (
        node.named | {"out": node.results[0], "last_state": node.writes[1]}
    ).items():
        if name.endswith("function"):
            value = layers.FUNCTIONS.index(value)
        fields[name] = binding.strided(value) if value is None or type(value) is View else value
    fields.update(
        zip(
            ("batch", "tokens", "heads", "value_size"),
            binding.scaled(node.named["v"].shape),
            strict=True,
        )
    )
    fields["key_heads"], fields["key_size"] = node.named["k"].shape[2:]
    return fields


def _route(binding: Binding, node: Node) -> dict[str, Any]:
    named, logits, (choices, weights) = node.named, node.named["logits"], node.results
    return named | {
        "dtype": CODES[logits.dtype],
        "weight_dtype": CODES[weights.dtype],
        "tokens": binding.scaled((logits.numel // logits.shape[-1],))[0],
        "experts": logits.shape[-1],
        "top": choices.shape[-1],
        "scoring": layers.SCORINGS.index(named["scoring"]),
        "weighting": layers.SCORINGS.index(named["weighting"]),
        "logits": binding.address(logits),
        "bias": binding.strided(named["bias"]),
        "choices": binding.address(choices),
        "weights": binding.address(weights),
    }


def _mix(binding: Binding, node: Node) -> dict[str, Any]:
    is_dispatch = node.function == "dispatch"
    made = (
        ("sorted_rows", "offsets", "places", "sorted_experts") if is_dispatch else ("tokens_rows",)
    )
    arrays = node.named | dict(zip(made, node.results, strict=True))
    rows, (tokens, top) = arrays["tokens_rows"], binding.scaled(arrays["choices"].shape)
    fields = {k: binding.address(v) if type(v) is View else v for k, v in arrays.items()}
    fields |= {"dtype": CODES[rows.dtype], "weight_dtype": CODES[arrays.get("weights", rows).dtype]}
    return fields | {"tokens": tokens, "top": top, "cols": rows.shape[1]}


_FIELDS = {
    "attend": _attend,
    "convolve": _convolve,
    "route": _route,
    "dispatch": _mix,
    "combine": _mix,
}
