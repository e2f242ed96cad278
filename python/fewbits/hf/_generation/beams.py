"""Beam search. The loop is transformers', and the model that it is given decodes by a session."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from fewbits._record.graph import Unsupported
from fewbits.hf._generation import cross, loop
from fewbits.hf._generation.chooser import Call
from fewbits.hf._generation.run import drawing_freely
from fewbits.hf._generation.session import Session

_ALL = 1 << 40


def prepare(model: Any, call: Call) -> Session:
    session = loop.prepare(model, call)
    if hasattr(model, "_reorder_cache"):
        raise Unsupported("the model reorders its cache in its own way")
    if getattr(session.cache, "_is_user_defined", False) and loop.may_change(call):
        raise Unsupported("a callback could look at its cache")
    return session


def search(own_loop: Callable[..., Any], model: Any, session: Session, call: Call) -> Any:
    config, stand_in = call.generation_config, _StandIn(model, session, loop.may_change(call))
    is_passed = getattr(session.cache, "_is_user_defined", False)
    keeps_cache = is_passed or config.return_dict_in_generate
    callbacks = call.logits_processor, call.stopping_criteria
    with drawing_freely(), contextlib.ExitStack() as held:
        held.callback(session.close, keeps_cache)
        result = own_loop(stand_in, call.input_ids, *callbacks, config, **call.model_kwargs)
        if keeps_cache:
            stand_in.apply_order()
    return result


class _StandIn:
    """The model, but for what the loop calls to take a step. The session has its own arguments."""

    def __init__(self, model: Any, session: Session, may_change: bool) -> None:
        self._model, self._session, self._may_change = model, session, may_change
        self._order: Tensor | None = None
        self._apart: Any = _ALL  # for each two beams, in how many last positions they may differ

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def _prefill(self, ids: Tensor, config: Any, *_: Any, **__: Any) -> Any:
        return self._outputs(self._session.read_prompt(ids, config))

    def prepare_inputs_for_generation(self, ids: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"ids": ids}

    def __call__(self, ids: Tensor, **_: Any) -> Any:
        self.apply_order()
        if self._may_change and not self._session.is_current():
            self._session.release()
        return self._outputs(self._session.advance(ids))

    def _outputs(self, logits: Tensor) -> Any:
        found = self._session.hidden_states
        hidden = {cross.hidden_states_name(self._model): found.pop() if found else None}
        return types.SimpleNamespace(logits=logits[:, None], **hidden)

    def _update_model_kwargs_for_generation(self, _: Any, given: Any, **__: Any) -> Any:
        return given

    def _reorder_cache(self, cache: Any, order: Tensor) -> Any:
        """Later, when the loop has waited for the device anyway."""
        self._order = order
        return cache

    def apply_order(self) -> None:
        order, self._order = self._order, None
        if order is not None:
            rows = np.array(order.tolist())
            apart = np.where(np.eye(len(rows), dtype=bool), 0, self._apart + 1)
            self._apart = apart[np.ix_(rows, rows)]
            self._session.reorder(order, int(apart[np.arange(len(rows)), rows].max()))
