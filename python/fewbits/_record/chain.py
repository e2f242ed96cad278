"""Replays a forward and its backward as a chain of autograd nodes, one for each stage.

What a stage's backward needs of the forward is saved through autograd, so checkpointing and
offloading see it. Gradients that pass from stage to stage go by a dictionary beside the chain, and
an empty tensor links the nodes, so that they run in order. The first node gives all the gradients.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableAutocast

from fewbits._arrays.torch_runner import SURE_ADDRESS, has_memory
from fewbits._record.graph import Buffer, leaves, mapped
from fewbits._record.joint import Call, Made, Passed
from fewbits._record.lengths import Affine
from fewbits._record.plans import Pass, Plan
from fewbits._record.relocatable import Memory
from fewbits.torch._functions import versions_of

_LATE = (Made, Passed, Affine, weakref.ref)


class Run:
    """One call, for as long as its graph lasts."""

    def __init__(
        self,
        plan: Plan,
        size: int,
        weights: Sequence[Tensor],
        parameters: Sequence[Tensor],
        again: Callable[..., list[Tensor]],
    ) -> None:
        """`again(*the arguments that require a gradient)` gives the outputs by plain autograd."""
        self.plan, self.size, self.parameters, self._again = plan, size, parameters, again
        with DisableTorchFunction():  # an alias outlasts a new `.data`, and notices an edit
            aliases = [*map(Tensor.detach, weights)]
        self.weights = dict(zip(plan.weights, aliases, strict=True))
        self._watched = [aliases[i] for i in plan.watched]
        self._versions = versions_of(self._watched)
        self.gradients: dict[Any, Any] = {}

    def __call__(self, calls: Sequence[Call], given: Sequence[Any], inputs: list[Tensor]) -> Any:
        """`inputs` are those of `given` that require a gradient."""
        memory = self.plan.sized(self.size).memory(self.weights)
        link, *made = _apply(self, 0, memory, given, None, *inputs, *self.parameters)
        for index, call in enumerate(calls[:-1], 1):
            results = self.call(index - 1, call, made, given)
            del made[:]
            link, *made = _apply(self, index, memory, results, link, *results)
        link, *made = _apply(self, len(calls), memory, (), link)
        return self.filled(calls[-1].arguments, made, given)

    def filled(self, stored: Any, made: Sequence[Tensor], given: Sequence[Any]) -> Any:
        def real(leaf: Any) -> Any:
            if type(leaf) is Affine:
                return leaf.at(self.size)
            if type(leaf) is weakref.ref:
                return leaf()
            return (made if type(leaf) is Made else given)[leaf.place]

        return mapped(real, _LATE, stored)

    def call(self, index: int, call: Call, made: Sequence[Tensor], given: Sequence[Any]) -> Any:
        """That which follows a stage. A result that nothing reads is None, since it may be lazy."""
        arguments, named = self.filled([call.arguments, call.named], made, given)
        found = leaves(Tensor, call.function(*arguments, **named))  # type: ignore[misc]
        pairs = zip(found, self.plan.forward[index + 1].taken, strict=True)
        return [result if is_used else None for result, is_used in pairs]

    def resumed(self, index: int, link: Tensor | None) -> Memory:
        """For a stage's backward. A gradient may come by a cache, and skip the later stages."""
        sized, gradients, self.gradients = self.plan.sized(self.size), self.gradients, {}
        if link is None:
            carried = (b for part in self.plan.backward[index + 1 :][:1] for b in part.carried)
            gradients = {buffer: sized.empty(buffer).zero_() for buffer in carried}
        return sized.memory(self.weights | gradients)

    def check_weights(self) -> None:
        if versions_of(self._watched) != self._versions:
            raise RuntimeError(
                "a weight or an adapter that is needed for a gradient has been modified by an "
                "inplace operation since the forward pass"
            )
        is_sure = min(map(Tensor.data_ptr, self._watched), default=SURE_ADDRESS) >= SURE_ADDRESS
        if not (is_sure or all(map(has_memory, self._watched))):
            raise RuntimeError("the memory of a weight or an adapter has been freed")

    def graphed(self, index: int, inputs: Sequence[Tensor], gradients: Sequence[Any]) -> list[Any]:
        """Gradients that can be differentiated in their turn."""
        if index == len(self.plan.forward) - 1:
            self.gradients = dict(enumerate(gradients))
        elif any(each is not None and each.any() for each in gradients):
            raise RuntimeError(
                "a fused layer has no second derivative through its cache: set FEWBITS_OPTIMIZE=0"
            )
        if index:
            return []
        given, self.gradients = self.gradients, {}
        return self.graphed_whole(inputs, [*given.values()])

    def graphed_whole(self, inputs: Sequence[Tensor], gradients: Sequence[Any]) -> list[Any]:
        inputs = [x.view_as(x) for x in inputs]
        pairs = zip(self._again(*inputs), gradients, strict=False)
        roots = [(y, gradient) for y, gradient in pairs if gradient is not None and y.requires_grad]
        if not roots:
            return []
        outputs, seeds = zip(*roots, strict=True)
        trained = [*inputs, *self.parameters]
        return [*torch.autograd.grad(outputs, trained, seeds, create_graph=True, allow_unused=True)]


def run_pass(
    part: Pass,
    memory: Memory,
    taken: Sequence[Any],
    kept: frozenset[Buffer],
    known: frozenset[Buffer] = frozenset(),
) -> list[Any]:
    sized = memory.sized
    for buffer, tensor in zip(part.taken, taken, strict=True):
        if buffer and tensor is None:  # a gradient that never came
            memory[buffer] = sized.empty(buffer).zero_()
        elif buffer:
            memory[buffer] = sized.fitted(buffer, tensor)
    sized.run(part.schedule, (part.carried, kept), memory, known)
    # Detached, autograd does not take them for views that must not be edited.
    return [view and sized.getter(view)(memory).detach() for view in part.given]


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, run: Run, index: int, memory: Memory, taken: Any, link: Any, *inputs: Any
    ) -> Any:
        plan, part = run.plan, run.plan.forward[index]
        with DisableTorchFunction(), _DisableAutocast():
            outputs = run_pass(part, memory, taken, part.kept)
        own = () if index else inputs[: len(inputs) - len(run.parameters)]
        context.save_for_backward(*[memory[buffer] for buffer in plan.saved[index]], *own)
        for buffer in part.kept:
            memory.pop(buffer, None)
        context.run, context.index = run, index
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*plan.constants_among(index, outputs))
        return plan.no_link.detach(), *outputs

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        run, index, saved = context.run, context.index, context.saved_tensors
        plan, part, buffers = run.plan, run.plan.backward[index], run.plan.saved[index]
        if torch.is_grad_enabled():
            found = run.graphed(index, saved[len(buffers) :], gradients[1:])
        else:
            memory = run.resumed(index, gradients[0])
            with DisableTorchFunction(), _DisableAutocast():
                if part.schedule.launches:
                    run.check_weights()
                memory.update(zip(buffers, map(memory.sized.fitted, buffers, saved), strict=True))
                del saved  # checkpointing has let go of them, so each is freed after its last use
                found = run_pass(part, memory, gradients[1:], part.kept)
            run.gradients = {b: tensor for b, tensor in memory.items() if b in part.carried}
        # A link with no gradient would send the next node to another thread.
        pairs = itertools.zip_longest([*[None] * 4, plan.no_link, *found], context.needs_input_grad)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


# Function.apply less its Python wrapper, which serves only torch.func and is slow.
_apply: Any = super(torch.autograd.Function, _Stage).apply
