"""The decode step of Llama and its relatives, from fewbits' kernels alone.

A dense layer is eight launches: norm, qkv, attention, o, norm, gate and up, SwiGLU, down. Each half
of a layer leaves its result as a `change`, which the next norm adds to the residual stream.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._arrays.torch_adapter import CODES
from fewbits.hf._families import FAMILIES, Family, is_silu
from fewbits.hf._generation.program import DenseProduct, Product, Program
from fewbits.hf._generation.projections import Projector
from fewbits.hf._generation.step import Step
from fewbits.hf._generation.survey import Survey, has_dynamic_rope
from fewbits.hf._inspection import Unserved


class Stage(NamedTuple):
    """A run of the program's calls that starts with a norm, and what it stands for."""

    name: str  # of the module whose result it computes
    calls: slice
    change: Tensor | None  # what it first adds to the residual stream
    result: Tensor


class FusedStep(Step):
    def __init__(
        self, model: Any, survey: Survey, program: Program, batch: int, windows: Sequence[int]
    ) -> None:
        family = FAMILIES.get(model.config.model_type)
        if family is None:
            raise Unserved(f"there are none for {type(model).__name__}")
        super().__init__(program, batch, len(windows))
        trunk, projector = model.model, Projector(program, survey)
        self.residual = program.buffer("residual", batch, model.config.hidden_size)
        self._angles = program.buffer("angles", 2, batch, trunk.layers[0].self_attn.head_dim)
        self._record_inputs(trunk)

        self.stages: list[Stage] = []
        for index, (layer, window) in enumerate(zip(trunk.layers, windows, strict=True)):
            begin, x = len(program.calls), self._norm(layer.input_layernorm)
            y = self._attention(x, layer.self_attn, family, projector, index, window)
            self._end_stage(f"model.layers.{index}.self_attn", begin, y)
            begin, x = len(program.calls), self._norm(layer.post_attention_layernorm)
            if family.experts and hasattr(layer.mlp, "experts"):
                y = self._mixture(x, layer.mlp, survey, projector)
            else:
                y = self._mlp(x, layer.mlp, projector)
            self._end_stage(f"model.layers.{index}.mlp", begin, y)
        begin, x = len(program.calls), self._norm(trunk.norm)
        (logits,) = projector.project(x, model, ["lm_head"])
        self._end_stage("lm_head", begin, logits)
        self.left_to_pytorch = sorted(projector.left_to_pytorch)

        def body() -> Tensor:
            program.run()
            return logits

        self.body = body

    def _record_inputs(self, trunk: Any) -> None:
        embed, rotary = weakref.proxy(trunk.embed_tokens), weakref.proxy(trunk.rotary_emb)
        tokens, positions, residual, angles = (
            self.tokens,
            self.positions,
            self.residual,
            self._angles,
        )
        self.program.python(lambda: residual.copy_(embed(tokens)[:, 0]))

        def rotate() -> None:
            torch.stack(rotary(residual, positions), out=angles[:, :, None])

        if has_dynamic_rope(trunk.rotary_emb):
            self.before = rotate
        else:
            self.program.python(rotate)

    def _end_stage(self, name: str, begin: int, result: Tensor) -> None:
        calls = slice(begin, len(self.program.calls))
        self.stages.append(Stage(name, calls, self._change(), result))

    def _change(self) -> Tensor | None:
        return self.stages[-1].result if self.stages else None

    def _vector(self, weight: Tensor, size: int) -> Tensor:
        if (weight.dtype, weight.shape) != (self.dtype, (size,)):
            raise Unserved(
                f"a norm is {weight.dtype} {tuple(weight.shape)} in a {self.dtype} model"
            )
        return weight

    def _norm(self, norm: Any) -> Tensor:
        (rows, cols), change = self.residual.shape, self._change()
        if change is not None and change.shape != (rows, cols):
            raise Unserved("a layer's result does not fit the residual stream")
        out = self.program.buffer("normed", rows, cols)
        self.program.native(
            "add_norm",
            rows=rows,
            cols=cols,
            eps=norm.variance_epsilon,
            residual=self.residual,
            change=change,
            total=self.residual,
            inner_dtype=CODES[self.dtype],
            weight=self._vector(norm.weight, cols),
            out=out,
        )
        return out

    def _attention(
        self, x: Tensor, module: Any, family: Family, projector: Projector, index: int, window: int
    ) -> Tensor:
        q, k, v = projector.project(x, module, ["q_proj", "k_proj", "v_proj"])
        size, out = self._angles.shape[2], self.program.buffer("attended", *q.shape)
        if k.shape != v.shape or q.shape[1] % size or k.shape[1] % size:
            raise Unserved("q, k and v are not made of heads of one size")
        norms: dict[str, Any] = {}
        if family.head_norms:
            norms = {n: self._vector(getattr(module, n).weight, size) for n in ("q_norm", "k_norm")}
            norms["eps"] = module.q_norm.variance_epsilon
        self.cache_shapes.append((k.shape[1] // size, size))
        self.program.attend(
            batch=len(x),
            heads=q.shape[1] // size,
            kv_heads=k.shape[1] // size,
            head_size=size,
            window=window,
            scale=module.scaling,
            q=q,
            k=k,
            v=v,
            cos=self._angles[0],
            sin=self._angles[1],
            cache=self.caches[index],
            out=out,
            **norms,
        )
        return projector.project(out, module, ["o_proj"])[0]

    def _swiglu(self, activation: Any, gate: Tensor, up: Tensor) -> Tensor:
        if not is_silu(activation) or gate.shape != up.shape:
            raise Unserved(f"its activation is {type(activation).__name__}, not SiLU")
        (rows, cols), out = gate.shape, self.program.buffer("gated", *gate.shape)
        halves = {"gate": gate.data_ptr(), "up": up.data_ptr(), "stride": gate.stride(0)}
        self.program.native("swiglu", rows=rows, cols=cols, **halves, out=out)
        return out

    def _mlp(self, x: Tensor, mlp: Any, projector: Projector) -> Tensor:
        hidden = self._swiglu(mlp.act_fn, *projector.project(x, mlp, ["gate_proj", "up_proj"]))
        return projector.project(hidden, mlp, ["down_proj"])[0]

    def _mixture(self, x: Tensor, mlp: Any, survey: Survey, projector: Projector) -> Tensor:
        program, router, experts = self.program, mlp.gate, mlp.experts
        out = program.buffer("mixed", *x.shape)
        up, down = (survey.weights.get((experts, name)) for name in ("gate_up_proj", "down_proj"))
        if up is None or down is None or router._modules:  # floats, or adapters on them
            projector.call("mlp", mlp, x, out)
            return out
        (tokens, cols), count, top = x.shape, up.shape[0], router.top_k
        if router.weight.shape != (count, cols) or down.shape[0] != count:
            raise Unserved("the router does not fit its experts")
        logits = program.buffer("router", tokens, count)
        offsets = program.buffer("offsets", count + 1, dtype=torch.int32)
        rows = program.buffer("sorted", tokens * top, cols)
        routing = {
            "tokens": tokens,
            "experts": count,
            "top": top,
            "renormalize": router.norm_topk_prob,
            "cols": cols,
            "logits": logits,
            "x": x,
            "choices": program.buffer("choices", tokens, top, dtype=torch.int32),
            "places": program.buffer("places", tokens, top, dtype=torch.int32),
            "shares": program.buffer("shares", tokens, top, dtype=torch.float32),
            "offsets": offsets,
            "sorted": rows,
            "out": out,
        }
        program.dense([DenseProduct(x, router.weight, logits)])
        program.native("route", **routing)
        both = program.buffer("gate_up_proj", len(rows), up.shape[1])
        program.multiply(rows, [Product(up, both)], offsets)
        hidden = self._swiglu(experts.act_fn, *both.chunk(2, 1))
        program.multiply(hidden, [Product(down, rows)], offsets)
        program.native("combine", **routing)
        return out
