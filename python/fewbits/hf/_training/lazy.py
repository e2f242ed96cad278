"""Logits that are computed only if someone reads them.

Autograd sees an ordinary tensor. Below it, a pointwise operation or a choice of tokens is only
noted in a formula, which cross_entropy takes in chunks. Any other operation computes them, once.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.utils import _python_dispatch, _pytree

from fewbits._arrays.torch_runner import is_observed
from fewbits.hf._training import loss
from fewbits.hf._training.formulas import (
    Broadcast,
    Formula,
    Frozen,
    Projection,
    RowWise,
    Selection,
    autocast_as,
    gradients,
    own_graph,
    rows_of,
)
from fewbits.torch._functions import autocast_dtype, versions_of

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_ALIASES = (aten.detach.default, aten.alias.default)
# These read a tensor's memory without the dispatcher.
_READERS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr),
    *(Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_, Tensor.is_shared),
    *(Tensor.__repr__, Tensor.__format__, vars(Tensor)["__cuda_array_interface__"].__get__),
}
# Their results are kept for long, and must not keep the head's input with them.
_KEEPERS = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_WATCHERS = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}


class Input(NamedTuple):
    """A tensor that a formula names, and its value then, which an optimizer's step leaves alone."""

    tensor: Tensor
    value: Tensor
    version: list[int]

    @classmethod
    def of(cls, tensor: Tensor, copies: bool = True) -> Input:
        value = tensor.detach()
        return cls(tensor, value.clone() if copies else value, versions_of([tensor]))


class _Contents:
    """What a tensor and its aliases share. A view has a `base`, and a way to be made of that."""

    def __init__(self, formula: Formula, inputs: dict[object, Input], shape: Sequence[int]) -> None:
        self.formula, self.inputs, self.shape = formula, inputs, shape
        self.base: tuple[_Contents, Any, Sequence[Any]] | None = None
        self._values: Tensor | None = None

    def is_read(self) -> bool:
        return self._values is not None or (self.base is not None and self.base[0].is_read())

    def values(self) -> Tensor:
        if self._values is None:
            with torch.inference_mode(False), torch.no_grad():
                if self.base is None:
                    for key in self.inputs:
                        if isinstance(key, Frozen):
                            key.check_values()
                    self._values = self.formula.compute(self._fetch, None).reshape(self.shape)
                else:
                    base, view, arguments = self.base
                    self._values = view(base.values(), *arguments)
            self.inputs = {}
        return self._values

    def _fetch(self, key: object, rows: Tensor | None) -> Tensor:
        return rows_of(self.inputs[key].value, rows)


class LazyLogits(Tensor):
    _contents: _Contents
    _operands: Sequence[Tensor] = ()  # of the operation that made it
    _recomputes = False  # whether its gradient must wait for the backward pass

    @classmethod
    def _make(cls, contents: _Contents, like: Tensor, strides: Any = None) -> LazyLogits:
        # PyTorch could not make an inference tensor a view of an ordinary one.
        with torch.inference_mode(False):
            self: LazyLogits = Tensor._make_wrapper_subclass(
                cls, contents.shape, strides=strides, dtype=like.dtype, device=like.device
            )
        self._contents = contents
        return self

    def _plain(self) -> Tensor:
        return self._contents.values().detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain() if self.is_leaf else self.neg(), memo)  # which refuses

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        with DisableTorchFunctionSubclass():
            if func in _WATCHERS:
                for projection in _projections_of(_pytree.tree_leaves((args, kwargs))):
                    projection.is_watched = True
            if type(first) is cls:
                if func in _READERS:
                    return func(first._plain(), *args[1:], **kwargs)
                if func in _KEEPERS:
                    return first._contents.values().detach()
                if func is functional.cross_entropy and loss.serves(*args, **kwargs):
                    found = _in_chunks(first, args[1], kwargs)
                    if found is not None:
                        return found
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with DisableTorchFunctionSubclass():
            return _dispatch(func, args, kwargs or {})


class _Project(torch.autograd.Function):
    """Its backward serves only those who have read the logits, and differentiate what they read."""

    @staticmethod
    def forward(context: Any, formula: Projection, logits: list[Tensor], *inputs: Tensor) -> Any:
        context.formula = formula
        context.save_for_backward(*inputs)
        context.set_materialize_grads(False)
        return logits.pop()

    @staticmethod
    def backward(context: Any, *of_result: Tensor) -> Any:
        formula, is_graphed = context.formula, torch.is_grad_enabled()
        if of_result[0] is None:
            return (None,) * (2 + len(formula.keys))
        saved = context.saved_tensors
        with own_graph():
            given = {key: x.view_as(x) for key, x in zip(formula.keys, saved, strict=True)}
            y = formula.compute(lambda key, _: given[key], None)
        found = gradients(y, [*given.values()], of_result[0].reshape_as(y), is_graphed)
        return None, None, *found


class _Route(torch.autograd.Function):
    """A loss in chunks passes the logits by. If their gradient is asked for later, it must not."""

    @staticmethod
    def forward(context: Any, found: Tensor, logits: Tensor, targets: Tensor, options: Any) -> Any:
        context.projections, context.options = _projections_of([logits]), options
        context.autocast = logits.device.type, autocast_dtype(logits)
        context.save_for_backward(logits, targets)
        return found.clone()

    @staticmethod
    def backward(context: Any, *of_result: Tensor) -> Any:
        if not any(each.is_watched for each in context.projections):
            return of_result[0], None, None, None
        (logits, targets), is_graphed = context.saved_tensors, torch.is_grad_enabled()
        with own_graph(), autocast_as(*context.autocast), DisableTorchFunctionSubclass():
            whole = functional.cross_entropy(logits := logits.clone(), targets, **context.options)
            found = gradients(whole, [logits], of_result[0], is_graphed)
        return torch.zeros_like(of_result[0]), *found, None, None


def defer(layer: Any, x: Tensor, sample: Tensor, is_plain: bool, is_kept: bool) -> LazyLogits:
    """Stands for layer(x), of which `sample` is one row. If it `is_kept`, it may be read late."""
    formula = Projection(layer, x, sample.device, is_plain)
    tensors = [x, *(layer._parameters[name] for name in formula.trained)]
    inputs = {key: Input.of(each, is_kept) for key, each in zip(formula.keys, tensors, strict=True)}
    logits = LazyLogits._make(_Contents(formula, inputs, (*x.shape[:-1], sample.shape[-1])), sample)
    logits._recomputes = not is_plain or getattr(layer, "compute_dtype", None) == torch.float16
    return _Project.apply(formula, [logits], *tensors)  # type: ignore[no-any-return,no-untyped-call]


def _in_chunks(logits: LazyLogits, targets: Tensor, options: dict[str, Any]) -> Tensor | None:
    contents, steps = logits._contents, list(_steps_to(logits))
    if is_observed() or any(each._contents.is_read() for each in steps):
        return None
    if any(versions_of([each.tensor]) != each.version for each in contents.inputs.values()):
        return None
    inputs = {key: each.tensor for key, each in contents.inputs.items()}
    if torch.is_grad_enabled() and not all(map(_is_linked, steps)):
        return None
    # In float16, a gradient would underflow without the loss's scale, which is not known yet.
    recomputes = any(each._recomputes or each.dtype == torch.float16 for each in steps)
    found = loss.cross_entropy(contents.formula, inputs, logits, targets, recomputes, options)
    return _Route.apply(found, logits, targets, options) if found.requires_grad else found  # type: ignore[no-untyped-call]


def _projections_of(values: Sequence[Any]) -> list[Projection]:
    steps = [step for each in values if type(each) is LazyLogits for step in _steps_to(each)]
    formulas = [step._contents.formula for step in steps]
    return [each for each in formulas if isinstance(each, Projection)]


def _steps_to(logits: LazyLogits) -> Iterator[LazyLogits]:
    yield logits
    for each in logits._operands:
        if type(each) is LazyLogits:
            yield from _steps_to(each)


def _is_linked(step: LazyLogits) -> bool:
    """Whether autograd would do just what its formula says."""
    node: Any = step.grad_fn
    if node is None:
        sources = [each.tensor for each in step._contents.inputs.values()]
        return not any(each.requires_grad for each in (step, *sources))
    is_custom = isinstance(node, BackwardCFunction)
    return not is_custom or getattr(node, "formula", None) is step._contents.formula


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        return func.decompose(*args, **kwargs)  # as autograd would, but for inference mode
    lazy = [each for each in _pytree.tree_leaves((args, kwargs)) if type(each) is LazyLogits]
    if not any(each._contents.is_read() for each in lazy):
        note = _note_pointwise if _is_pointwise(func, args, kwargs) else _note_choice
        if (noted := note(func, args, kwargs)) is not None:
            # Autograd saves a result as a detached alias, which must not hold that result.
            noted._operands = () if func is aten.detach.default else lazy
            return noted
    given, named = _pytree.tree_map_only(LazyLogits, lambda x: x._contents.values(), (args, kwargs))
    result = func(*given, **named)
    if torch.Tag.inplace_view in func.tags:
        return _python_dispatch.return_and_correct_aliasing(func, tuple(args), kwargs, result)  # type: ignore[no-untyped-call]
    edited = {id(each._contents.values()): each for each in lazy if func._schema.is_mutable}
    return _pytree.tree_map_only(Tensor, lambda x: edited.get(id(x), x), result)


def _is_pointwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is aten._to_copy.default:  # whoever moves them off their kind of device wants the room
        return bool(kwargs.get("device", args[0].device).type == args[0].device.type)
    is_pure = not func._schema.is_mutable and torch.Tag.nondeterministic_seeded not in func.tags
    return torch.Tag.pointwise in func.tags and is_pure and len(func._schema.returns) == 1


def _note_pointwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> LazyLogits | None:
    if any(isinstance(each, Tensor) for each in kwargs.values()):
        return None
    shape = next(each.shape for each in args if type(each) is LazyLogits)
    inputs: dict[object, Input] = {}
    arguments, samples = list(args), list(args)
    for at, each in enumerate(args):
        if type(each) is LazyLogits and each.shape == shape:
            arguments[at] = each._contents.formula
            samples[at] = torch.empty(0, shape[-1], dtype=each.dtype, device=each.device)
            inputs |= each._contents.inputs
        elif isinstance(each, Tensor):
            is_row = each.ndim <= len(shape) and math.prod(each.shape[:-1]) == 1
            if type(each) not in (Tensor, torch.nn.Parameter) or not is_row:
                return None
            arguments[at], samples[at] = Broadcast(key := object()), each.detach()
            inputs[key] = Input.of(each)
    sample = func(*samples, **kwargs)
    if sample.shape[-1] != shape[-1]:
        return None
    return LazyLogits._make(_Contents(RowWise(func, arguments, kwargs), inputs, shape), sample)


def _note_choice(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> LazyLogits | None:
    """For a view, or an index, that keeps each token's row in one piece."""
    if kwargs or func not in (*_ALIASES, *_RESHAPES, aten.slice.Tensor, aten.index.Tensor):
        return None
    logits, *rest = args
    if type(logits) is not LazyLogits:
        return None
    source, (*tokens, width) = logits._contents, logits.shape
    formula, strides = source.formula, None
    places = torch.arange(math.prod(tokens), device=logits.device).view(tokens)
    if func is aten.index.Tensor:
        if sum(i.ndim if i is not None and i.dtype == torch.bool else 1 for i in rest[0]) > len(
            tokens
        ):
            return None
        places = func(places, *rest)
        formula, shape = Selection(formula, places.flatten()), (*places.shape, width)
    else:
        sample = torch.empty_strided(logits.shape, logits.stride(), device="meta")
        sample = func(sample, *rest)
        shape, strides = sample.shape, sample.stride()
        if func is aten.slice.Tensor and rest and rest[0] % logits.ndim == len(tokens):
            formula = RowWise(func, [formula, 1, *rest[1:]], {})
        elif func is aten.slice.Tensor:
            dim = rest[0] % logits.ndim if rest else 0
            formula = Selection(formula, func(places, dim, *rest[1:]).flatten())
        elif shape[-1] != width:
            return None
    if len(shape) < 2 or 0 in shape:
        return None
    contents = _Contents(formula, source.inputs, shape)
    contents.base = None if strides is None else (source, func, rest)
    return LazyLogits._make(contents, logits, strides)
