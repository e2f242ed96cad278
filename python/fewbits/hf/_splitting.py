"""accelerate's hooks on a model that is split over devices by layers."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from fewbits.hf._inspection import only_moves_tensors


def tidy_hooks(model: Any) -> None:
    """Those inside a layer on one device move nothing, but would keep it from being fused.

    Each hook also calls the forward that it found, which may since have been wrapped.
    """
    for module in model.modules():
        own = vars(module)
        if not only_moves_tensors(hook := own.get("_hf_hook")):
            continue
        found, now = getattr(own["_old_forward"], "__func__", None), type(module).forward
        if found and inspect.unwrap(found) is inspect.unwrap(now):
            own["_old_forward"] = now.__get__(module)
        inner = [each for each in module.modules() if "_hf_hook" in vars(each)][1:]
        if isinstance(module, GradientCheckpointingLayer) and all(
            only_moves_tensors(each._hf_hook)
            and each._hf_hook.execution_device == hook.execution_device
            for each in inner
        ):
            for each in inner:
                sys.modules["accelerate.hooks"].remove_hook_from_module(each)
                if getattr(each.forward, "__func__", None) is type(each).forward:
                    del each.forward
