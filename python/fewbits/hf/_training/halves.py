"""The two autograd nodes of a fused decoder layer: all before attention, and all after it.

Attention itself stays with transformers' interface, which knows masks and packed sequences.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fewbits.hf._inspection import Unserved, is_skippable
from fewbits.hf._training.kernels import Kernels, Norm, ready
from fewbits.hf._training.projections import Siblings

# Elements of the MLP's hidden layer, of which backward holds five copies. Tiles cost a sixth more
# time, so on a GPU this is for each _PER_MEMORY bytes that it has.
_MOST_UNTILED, _PER_MEMORY = 2**28, 2**35


def _norm_of(module: Any, size: int, dtype: torch.dtype, device: torch.device) -> Norm:
    weight = module._parameters.get("weight")
    if not is_skippable(module):
        raise Unserved("a module has a hook or a patched forward")
    if type(weight) is not torch.nn.Parameter or weight.requires_grad:
        raise Unserved("a norm is being trained, or is sharded")
    if weight.shape != (size,) or weight.device != device:
        raise Unserved("a norm does not fit its input")
    return Norm(
        ready(weight if weight.dtype == dtype else weight.to(dtype)), module.variance_epsilon
    )


class Half:
    """What one call of a half needs besides its tensors."""

    def __init__(self, layer: Any, x: Tensor, dtype: torch.dtype, norm: Any) -> None:
        self.layer, self.dtype, self.shape = layer, dtype, x.shape
        self.norm = _norm_of(norm, x.shape[2], x.dtype, x.device)
        self._autocasts = torch.is_autocast_enabled(x.device.type)

    def _take(self, *groups: Siblings) -> None:
        self.groups = groups
        self.parameters = [each for group in groups for each in group.parameters]
        # With no loss scaling, float32 adapters' gradients would underflow in float16.
        is_narrow = self.dtype == torch.float16 and not self._autocasts
        if is_narrow and any(p.dtype != self.dtype for group in groups for p in group.factors):
            raise Unserved("it has float32 adapters in float16, and autocast is off")

    def graphed(
        self, own: Callable[..., Any], inputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Gradients that can be differentiated in their turn, from the layer's own modules."""
        if any(each.dropout for group in self.groups for each in group.adapters):
            raise RuntimeError(
                "a fused layer with adapter dropout has no second derivative: set "
                "FEWBITS_OPTIMIZE=0, or lora_dropout=0"
            )
        with torch.autocast(inputs[0].device.type, self.dtype, enabled=self._autocasts):
            outputs = own(*inputs)
        everything = [*inputs, *self.parameters]
        pairs = [
            (y, g.reshape_as(y)) for y, g in zip(outputs, gradients, strict=True) if y.requires_grad
        ]
        wanted = [each for each in everything if each.requires_grad]
        ys, gs = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, gs, create_graph=True))
        return [next(found) if each.requires_grad else None for each in everything]


class Before(Half):
    def __init__(
        self, layer: Any, x: Tensor, dtype: torch.dtype, angles: Sequence[Tensor], head_norms: bool
    ) -> None:
        modules = layer._modules
        super().__init__(layer, x, dtype, modules["input_layernorm"])
        # Aliases, since this object is kept for as long as the call's own cos lives.
        self.cos, self.sin = (ready(each).detach() for each in angles)
        own = modules["self_attn"]._modules
        size = self.cos.shape[-1]
        self._take(Siblings(own["q_proj"], own["k_proj"], own["v_proj"]))
        if any(each.outputs % size for each in self.groups[0].adapters):
            raise Unserved("its projections are not whole heads")
        names = ("q_norm", "k_norm") if head_norms else ()
        self.head_norms = [_norm_of(own[name], size, dtype, x.device) for name in names]

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """x again, then q, k and v as (batch, heads, positions, size)."""
        return _before(self, x, *self.parameters)  # type: ignore[no-any-return]

    def heads(self, rows: Tensor) -> Tensor:
        return rows.view(*self.shape[:2], -1, self.cos.shape[-1]).transpose(1, 2)

    def own(self, x: Tensor) -> tuple[Tensor, ...]:
        module, normed = self.layer.self_attn, self.layer.input_layernorm(x)
        q, k, v = (self.heads(getattr(module, f"{name}_proj")(normed)) for name in "qkv")
        if self.head_norms:
            q, k = module.q_norm(q), module.k_norm(k)
        turned = [torch.cat([-high, low], -1) for low, high in (q.chunk(2, -1), k.chunk(2, -1))]
        cos, sin = self.cos[:, None], self.sin[:, None]
        return x.view_as(x), q * cos + turned[0] * sin, k * cos + turned[1] * sin, v


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, half: Before, x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        kernels, (qkv,) = Kernels(x, half.dtype), half.groups
        normed = kernels.add_norm(_rows(x), None, half.norm)[1]
        masks = qkv.draw_masks(normed)
        q, k, v = qkv.forward(kernels, normed, masks)
        raw = (q, k) if half.head_norms else (None, None)
        if half.head_norms:
            q, k = (
                kernels.add_norm(y, None, n)[1]
                for y, n in zip((q, k), half.head_norms, strict=True)
            )
        q, k = kernels.rotate(q, half.cos, half.sin), kernels.rotate(k, half.cos, half.sin)
        context.half = half
        context.save_for_backward(x, normed, *raw, *masks)
        # x passes through, so that the norm's backward kernel adds its two gradients.
        return x.view_as(x), half.heads(q), half.heads(k), half.heads(v)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        half, (x, normed, raw_q, raw_k, *masks) = context.half, context.saved_tensors
        if torch.is_grad_enabled():
            return None, *half.graphed(half.own, [x], gradients)
        kernels, (qkv,) = Kernels(x, half.dtype), half.groups
        grad_qkv = [ready(each.transpose(1, 2)).view(len(normed), -1) for each in gradients[1:]]
        for index, raw in enumerate((raw_q, raw_k)):
            grad_qkv[index] = kernels.rotate(grad_qkv[index], half.cos, half.sin, backward=True)
            if raw is not None:
                grad_qkv[index] = kernels.norm_backward(
                    ready(raw), half.head_norms[index], grad_qkv[index]
                )
        grad_normed, found = qkv.backward(kernels, grad_qkv, normed, masks)
        grad_x = kernels.norm_backward(ready(x), half.norm, grad_normed, ready(gradients[0]))
        return None, grad_x, *found


class After(Half):
    def __init__(self, layer: Any, x: Tensor, dtype: torch.dtype, has_mlp: bool) -> None:
        modules = layer._modules
        super().__init__(layer, x, dtype, modules["post_attention_layernorm"])
        groups, own = [Siblings(modules["self_attn"]._modules["o_proj"])], modules["mlp"]._modules
        if has_mlp:
            groups += Siblings(own["gate_proj"], own["up_proj"]), Siblings(own["down_proj"])
        self.has_mlp = has_mlp
        self._take(*groups)
        sizes = [each.outputs for group in groups for each in group.adapters]
        if sizes[0] != x.shape[2] or (has_mlp and sizes[1] != sizes[2]):
            raise Unserved("its projections do not fit one another")

    def __call__(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layer's result. A long sequence goes in tiles, which backward computes again."""
        attended = attended if attended.dtype == self.dtype else attended.to(self.dtype)
        width = len(x) * self.groups[1].adapters[0].outputs if self.has_mlp else 0
        memory = (
            torch.cuda.get_device_properties(x.device).total_memory if x.is_cuda else _PER_MEMORY
        )
        if x.shape[1] * width <= _MOST_UNTILED * memory // _PER_MEMORY:
            return self._tile(x, attended)
        size = max(1, _MOST_UNTILED // 4 // width)
        run: Any = self._tile
        if torch.is_grad_enabled():
            run = functools.partial(checkpoint, run, use_reentrant=False)
        return torch.cat([*map(run, torch.split(x, size, 1), torch.split(attended, size, 1))], 1)

    def _tile(self, x: Tensor, attended: Tensor) -> Tensor:
        total, *rest = _after(self, x, attended, *self.parameters)
        if not self.has_mlp:
            delta: Tensor = self.layer.mlp(rest[0])
        else:
            # The node's backward covers this product too. It runs out here since checkpointing
            # stops recomputing once the node has saved its tensors, and so skips it.
            with torch.no_grad():
                delta = self.groups[2].forward(Kernels(x, self.dtype), rest[0], rest[1:])[0]
                delta = delta.view(x.shape)
        result: Tensor = total + delta
        return result

    def own(self, x: Tensor, attended: Tensor) -> tuple[Tensor, ...]:
        total = x + self.layer.self_attn.o_proj(attended.flatten(2))
        normed = self.layer.post_attention_layernorm(total)
        return (total + self.layer.mlp(normed),) if self.has_mlp else (total, normed)


class _After(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, half: After, x: Tensor, attended: Tensor, *_: Tensor) -> Any:
        kernels, groups, rows = Kernels(x, half.dtype), half.groups, _rows(attended)
        masks = groups[0].draw_masks(rows)
        (delta,) = groups[0].forward(kernels, rows, masks)
        total, normed = kernels.add_norm(ready(x), delta, half.norm)
        results: tuple[Any, ...] = (total, normed)
        inner: list[Any] = [None] * 4
        if half.has_mlp:
            masks += groups[1].draw_masks(normed := _rows(normed))
            gate, up = groups[1].forward(kernels, normed, masks[1:])
            masks += groups[2].draw_masks(hidden := kernels.swiglu(gate, up))
            inner, results = [normed, gate, up, hidden], (total, hidden, masks[3])
            context.mark_non_differentiable(*(each for each in results[1:] if each is not None))
            context.set_materialize_grads(False)
        context.half = half
        context.save_for_backward(x, attended, total, *inner, *masks)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        half, groups = context.half, context.half.groups
        x, attended, total, normed, gate, up, hidden, *masks = context.saved_tensors
        if torch.is_grad_enabled():
            return None, *half.graphed(half.own, [x, attended], gradients[: 2 - half.has_mlp])
        kernels, grad_total = Kernels(x, half.dtype), ready(gradients[0])
        grad_mlp: list[Tensor] = []
        if half.has_mlp:
            grad_delta = _rows(grad_total).to(half.dtype)
            grad_hidden, grad_down = groups[2].backward(kernels, [grad_delta], hidden, masks[3:])
            of_halves = kernels.swiglu_backward(ready(gate), ready(up), grad_hidden)
            del gate, up, hidden, grad_hidden
            grad_normed, grad_mlp = groups[1].backward(kernels, of_halves, normed, masks[1:3])
            grad_mlp += grad_down
            del of_halves
        else:
            grad_normed = ready(gradients[1])
        grad_x = kernels.norm_backward(ready(total), half.norm, grad_normed, grad_total)
        grad_delta = _rows(grad_x).to(half.dtype)
        grad_attended, grad_output = groups[0].backward(
            kernels, [grad_delta], _rows(attended), masks[:1]
        )
        return None, grad_x, grad_attended.view(attended.shape), *grad_output, *grad_mlp


def _rows(tensor: Tensor) -> Tensor:
    """A row to a token, from (batch, positions, ...)."""
    return ready(tensor).view(tensor.shape[0] * tensor.shape[1], -1)


# Function.apply less its Python wrapper, which serves only torch.func and is slow.
_before: Any = super(torch.autograd.Function, _Before).apply
_after: Any = super(torch.autograd.Function, _After).apply
