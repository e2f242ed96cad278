"""Replays a checkpointed call as one node of autograd, which saves little but its arguments.

PyTorch's checkpointing spends some Python on each tensor that a layer saves, and a short step waits
for that. Here the first pass keeps only adapters' thin results. The backward pass runs the stages
again and differentiates them itself, asking autograd only about the calls between them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableAutocast

from fewbits._record.chain import Run, run_pass
from fewbits._record.graph import Buffer
from fewbits._record.joint import Call
from fewbits._record.relocatable import Memory


class Checkpoint(NamedTuple):
    calls: Sequence[Call]
    given: list[Any]  # with None for those that autograd holds
    held: Sequence[int]  # their places, first of those that get a gradient
    inputs: int  # of those first ones
    handed: Collection[int]  # which of them, and then of the parameters, a call may be given
    as_before: Callable[[], contextlib.AbstractContextManager[Any]]  # draws and autocast

    def __call__(self, run: Run, given: Sequence[Any]) -> Any:
        made = _apply(self, run, *[given[place] for place in self.held], *run.parameters)
        return run.filled(self.calls[-1].arguments, made, given)

    def leaves_of(self, tensors: Sequence[Tensor]) -> list[Any]:
        """All the arguments, cut off from their graph."""
        given = self.given[:]
        for index, (place, tensor) in enumerate(zip(self.held, tensors, strict=False)):
            is_handed = index < self.inputs and index in self.handed
            given[place] = tensor.detach().requires_grad_() if is_handed else tensor
        return given


class _Step(NamedTuple):
    """What a stage, and the call after it, leave for the backward pass."""

    saved: dict[Buffer, Tensor]
    operands: Sequence[Tensor] = ()
    results: Sequence[Any] = ()


def _call_after(run: Run, index: int, calls: Sequence[Call], made: list[Tensor], given: Any) -> Any:
    if index >= len(calls) - 1:
        return []
    for operand, gradient in zip(made, run.plan.grad_outputs[index], strict=True):
        operand.requires_grad = gradient is not None
    with torch.enable_grad():  # in both passes, so that it chooses the same kernels
        return run.call(index, calls[index], made, given)


def _first_pass(run: Run, calls: Sequence[Call], given: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the plan's thin tensors."""
    plan, taken, thin = run.plan, given, dict[Buffer, Tensor]()
    memory = plan.sized(run.size).memory(run.weights)
    for index, part in enumerate(plan.forward):
        kept = part.ends | part.kept.intersection(plan.thin)
        with DisableTorchFunction(), _DisableAutocast():
            made = run_pass(part, memory, taken, kept)
        thin |= {buffer: memory[buffer] for buffer in plan.thin if buffer in memory}
        for buffer in kept:
            memory.pop(buffer, None)
        if taken := _call_after(run, index, calls, made, given):
            taken, made = [x if x is None else x.detach() for x in taken], []
    return made, [thin[buffer] for buffer in plan.thin]


def _second_pass(run: Run, calls: Sequence[Call], given: Any, memory: Memory) -> list[_Step]:
    """It skips the last stage, on which no gradient depends."""
    plan, taken, steps, known = run.plan, given, [], frozenset(run.plan.thin)
    for index, part in enumerate(plan.forward[:-1]):
        with DisableTorchFunction(), _DisableAutocast():
            made = run_pass(part, memory, taken, part.kept, known)
        saved = {buffer: memory[buffer] for buffer in plan.saved[index]}
        for buffer in part.kept:
            memory.pop(buffer, None)
        taken = _call_after(run, index, calls, made, given)
        steps.append(_Step(saved, made, taken))
    return [*steps, _Step({})]


def _is_graphed(result: Tensor | None) -> bool:
    return result is not None and result.requires_grad


def _through(step: _Step, gradients: Sequence[Any], others: Sequence[Tensor]) -> list[Any]:
    """The gradients of a call's operands, and then of `others`."""
    pairs = zip(step.results, gradients, strict=False)
    roots = [(y, gradient) for y, gradient in pairs if gradient is not None and _is_graphed(y)]
    inputs = [*step.operands, *others]
    wanted = tuple(each for each in inputs if each.requires_grad)
    if not roots or not wanted:
        return [None] * len(inputs)
    # torch.autograd.grad, less its checks of the shapes, which a record has made already.
    found = iter(
        torch.autograd.graph._engine_run_backward(
            *zip(*roots, strict=True), False, False, wanted, True, False
        )
    )
    return [next(found) if each.requires_grad else None for each in inputs]


def _backward(run: Run, own: Checkpoint, tensors: Sequence[Tensor], gradients: Any) -> list[Any]:
    plan, given, sized = run.plan, own.leaves_of(tensors), run.plan.sized(run.size)
    trained = [*(given[place] for place in own.held[: own.inputs]), *run.parameters]
    handed, shares = [trained[i] for i in own.handed], list[Any]()
    decoded: dict[Any, Tensor] = {}
    with DisableTorchFunction():
        run.check_weights()
        thin = zip(plan.thin, map(sized.fitted, plan.thin, tensors[len(own.held) :]), strict=True)
        memory = sized.memory(run.weights | dict(thin), decoded)
    with own.as_before():
        steps = _second_pass(run, own.calls, given, memory)
    carried: Any = {}
    for part in plan.backward[::-1]:
        step: Any = steps.pop()
        memory = sized.memory(run.weights | carried | step.saved, decoded)
        if len(steps) < len(own.calls):  # the last stage takes the layer's own gradients
            with _DisableAutocast():
                gradients = _through(step, gradients, handed)
            shares += zip(own.handed, gradients[len(step.operands) :], strict=True)
            del gradients[len(step.operands) :]
        step = carried = None  # so that each tensor is freed after its last use
        with DisableTorchFunction(), _DisableAutocast():
            gradients = run_pass(part, memory, gradients, part.kept)
        carried = {b: tensor for b, tensor in memory.items() if b in part.carried}
    for index, share in shares:
        if share is not None:
            gradients[index] = share if gradients[index] is None else gradients[index] + share
    return gradients  # type: ignore[no-any-return]


class _Checkpointed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Checkpoint, run: Run, *tensors: Tensor) -> Any:
        # Whatever offloads saved tensors must not see those of the calls, which never last.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            outputs, thin = _first_pass(run, own.calls, own.leaves_of(tensors))
        context.save_for_backward(*tensors[: len(own.held)], *thin)
        context.own, context.run = own, run
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*run.plan.constants_among(-1, outputs))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        own, run, tensors = context.own, context.run, context.saved_tensors
        if torch.is_grad_enabled():
            found = run.graphed_whole(tensors[: own.inputs], gradients)
        else:
            found = _backward(run, own, tensors, gradients)
        found = found or [None] * (own.inputs + len(run.parameters))
        constants = [None] * (len(own.held) - own.inputs)
        return None, None, *found[: own.inputs], *constants, *found[own.inputs :]


_apply: Any = super(torch.autograd.Function, _Checkpointed).apply
