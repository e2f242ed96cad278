"""TRL's trainers multiply by the output head's `weight` themselves, so they must see floats."""

from __future__ import annotations

import copy
import functools
from types import MethodType, ModuleType
from typing import Any

from fewbits._patches import wrap
from fewbits.torch import _marks, _surgery
from fewbits.torch._module import QuantizedModule


def extend(utilities: ModuleType) -> None:
    wrap(utilities, "add_fused_lm_head", _add_head)


def _add_head(add: Any, model: Any, *arguments: Any, **options: Any) -> None:
    add(model, *arguments, **options)
    if not isinstance(model.get_output_embeddings(), QuantizedModule):
        return
    theirs = model.forward.__func__

    @functools.wraps(theirs)
    def forward(self: Any, *given: Any, **named: Any) -> Any:
        head = self.get_output_embeddings()
        if named.get("fused_lm_head") and isinstance(head, QuantizedModule):
            # For this call alone, so that the model still generates from codes, and saves them.
            floats = _surgery.decoded(head, _marks.float_dtype(self))
            self = copy.copy(self)
            vars(self)["get_output_embeddings"] = lambda: floats
        return theirs(self, *given, **named)

    model.forward = MethodType(forward, model)
