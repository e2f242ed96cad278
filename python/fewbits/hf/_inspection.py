"""What a fused layer must know of the modules that it stands in for."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing

from fewbits._record import tracer

STOCK_PACKAGES = ("torch", "transformers", "kernels", "peft", "fewbits")
_calls = itertools.count()


class LastCall(NamedTuple):
    """What `explain` says of a call. Later ones sort last."""

    order: int
    text: str

    @classmethod
    def now(cls, text: str) -> LastCall:
        return cls(next(_calls), text)


def package_of(function: Any) -> str:
    """Where its code is. `__module__` would not tell, since functools.wraps copies that."""
    function = function.func if isinstance(function, functools.partial) else function
    return tracer.package_of(getattr(function, "__globals__", {}))


@functools.lru_cache(1024)
def is_stock(function: Any) -> bool:
    inner = getattr(function, "__wrapped__", None)
    return package_of(function) in STOCK_PACKAGES and (inner is None or is_stock(inner))


def has_global_hooks() -> bool:
    hooks = torch_module
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def only_moves_tensors(hook: Any) -> bool:
    """Of accelerate's hooks, the kind on a model that is split over devices."""
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload


def alteration_of(module: Any) -> str | None:
    """How its forward differs from the one that its library gave it, if it does."""
    own, forward = vars(module), type(module).forward
    if "_hf_hook" in own:
        return "is dispatched by accelerate"
    if own.get("_compiled_call_impl") is not None:
        return "is compiled"
    # Undoing a patch leaves the bound method behind.
    patch = own.get("forward")
    if patch is not None and package_of(patch) != "fewbits" and patch != forward.__get__(module):
        return "has a patched forward"
    return (
        None if is_stock(forward) else "has a forward from outside transformers, PEFT and PyTorch"
    )


def _is_idle(hook: Any) -> bool:
    """Once a call has asked for more outputs, transformers leaves hooks for all kinds of them."""
    if getattr(hook, "__globals__", None) is not vars(output_capturing):
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    wanted = output_capturing._active_collector.get() or ()  # type: ignore[no-untyped-call]
    return "key" in cells and cells["key"].cell_contents not in wanted


def has_hooks(module: Any) -> bool:
    own = module.__dict__
    hooks = own["_forward_hooks"]
    if own["_forward_pre_hooks"] or (hooks and not all(map(_is_idle, hooks.values()))):
        return True
    return bool(own["_backward_hooks"] or own["_backward_pre_hooks"])


def is_skippable(*modules: Any) -> bool:
    """Whether nobody could tell if their work were done without calling them.

    A training step asks this of thousands, so it reads their dictionaries directly.
    """
    for module in modules:
        own = module.__dict__
        if has_hooks(module):
            return False
        is_marked = "forward" in own or "_hf_hook" in own or "_compiled_call_impl" in own
        if alteration_of(module) if is_marked else not is_stock(type(module).forward):
            return False
    return True
