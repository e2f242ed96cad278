"""Holds a step to the model's own results on a small input, before it is trusted."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fewbits.hf._generation.fused import FusedStep
from fewbits.hf._generation.kv_cache import Loan
from fewbits.hf._generation.step import Step
from fewbits.hf._inspection import Unserved, twin_of

# Rounding may send a token to another expert, so the best row counts. A real difference spoils all.
ROWS = 4
_PROMPT = 3


class Reference:
    """One step of the model's own, after a short prompt, with what each module took and gave."""

    def __init__(
        self, model: Any, device: torch.device, cache_name: str, watched: Sequence[str]
    ) -> None:
        twin, draws = twin_of(model), torch.Generator().manual_seed(0)
        words = min(model.config.get_text_config().vocab_size, 1000)
        tokens = torch.randint(words, (ROWS, _PROMPT + 1), generator=draws).to(device)
        cache: Any = transformers.DynamicCache(config=model.config)
        twin(tokens[:, :-1], **{cache_name: cache}, use_cache=True)
        # Updating a dynamic layer replaces its tensors, so shallow copies keep the old ones.
        self.before = copy.copy(cache)
        self.before.layers = [copy.copy(layer) for layer in cache.layers]
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        for name in watched:
            twin.get_submodule(name).register_forward_hook(functools.partial(self._see, name))
        self.tokens, self.after = tokens[:, -1:], cache
        result = twin(self.tokens, **{cache_name: cache}, use_cache=True, return_dict=True)
        self.outputs["lm_head"] = result.logits[:, -1]

    def _see(self, name: str, module: object, inputs: Sequence[Tensor], output: Any) -> None:
        if inputs:
            self.inputs[name] = inputs[0][:, -1]
        self.outputs[name] = (output[0] if isinstance(output, tuple) else output)[:, -1]

    def lend_to(self, step: Step) -> Loan:
        loan = Loan(self.before, step, None, 1)
        loan.reserve()
        step.tokens.copy_(self.tokens)
        step.positions.fill_(_PROMPT)
        return loan


def check_fused(model: Any, step: FusedStep, cache_name: str, is_coarse: bool) -> None:
    """Each stage starts from the model's own input, so that errors do not pile up."""
    norms = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
    starts = [
        f"{layer}.{norms[half]}" if layer else "model.norm"
        for layer, _, half in (stage.name.rpartition(".") for stage in step.stages)
    ]
    names = [stage.name for stage in step.stages]
    own = Reference(model, step.device, cache_name, [*starts, *names[:-1]])
    loan, errors = own.lend_to(step), {}
    if step.before:
        step.before()
    with _NoHostWaits():
        step.program.run(slice(step.stages[0].calls.start))
    for stage, start in zip(step.stages, starts, strict=True):
        with _NoHostWaits():
            step.program.run(stage.calls)
        errors[start] = _distance(step.residual, own.inputs[start])
        errors[stage.name] = _distance(stage.result, own.outputs[stage.name])
        step.residual.copy_(own.inputs[start])
        stage.result.copy_(own.outputs[stage.name])
    loan.confirm()
    loan.give_back()
    for index, (ours, theirs) in enumerate(zip(own.before.layers, own.after.layers, strict=True)):
        errors[f"layer {index}'s keys"] = _distance(ours.keys[:, :, -1], theirs.keys[:, :, -1])
    _require(errors, 0.05 if is_coarse else 0.002)


def check_replayed(model: Any, step: Step, cache_name: str, is_coarse: bool) -> None:
    own = Reference(model, step.device, cache_name, ())
    step.cache_shapes[:] = [(each.keys.shape[1], each.keys.shape[3]) for each in own.before.layers]
    loan = own.lend_to(step)
    with _NoHostWaits():
        logits = step.advance()
    loan.give_back()
    _require({"the logits": _distance(logits, own.outputs["lm_head"])}, 0.1 if is_coarse else 0.005)


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    return torch.min((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(1e-30))


def _require(errors: dict[str, Tensor], tolerance: float) -> None:
    for name, error in zip(errors, torch.stack(list(errors.values())).tolist(), strict=True):
        if not error <= tolerance:
            raise Unserved(f"{name} differs from the model's own by {error:.2g}")


class _NoHostWaits(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses what a graph cannot hold. Found during a capture, it would spoil CUDA's state."""

    _TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        operator: Any = func
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)]
        waits = any(tag in operator.tags for tag in self._TAGS)
        if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        copies = operator.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        # PyTorch passes a scalar of the host by value, unless it is told to copy it.
        places = {each.device for each in tensors if copies or each.dim()}
        if waits or len(places) > 1:
            raise Unserved(f"it calls {operator}, which makes the host wait for the device")
        return result
