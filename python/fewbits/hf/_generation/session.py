"""One call's way through a model's records: which to replay, when to make one, when to step aside.

That is decided for each token, so a callback may change the model or the cache at any time.
"""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.utils import GenerationMixin

from fewbits._errors import BackendError
from fewbits._record.graph import Unsupported
from fewbits._record.replay import backend_of
from fewbits.hf._generation import cross, fixed, kv_cache, records, step, verifier
from fewbits.hf._generation.fixed_run import FixedRun
from fewbits.hf._generation.prompt import Prompt
from fewbits.hf._generation.records import LOCK, Record
from fewbits.hf._generation.run import NO_MEMORY, OUT_OF_MEMORY, Mark, Run, record_for
from fewbits.hf._generation.step import Situation

_MOST_OBSERVATIONS = 4  # in a call; after that, the model changes too often to be worth recording
_MOST_KEPT_STATE = 128 << 20  # bytes of recurrent state that a step holds between calls
_MOST_DRAFT_STATE = 512 << 20  # and that all the rows of a draft may take


def cache_name(model: Any) -> str:
    names = inspect.signature(type(model).forward).parameters
    return next((name for name in kv_cache.NAMES if name in names), kv_cache.NAMES[-1])


def is_stock(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)


def check_model(model: Any) -> None:
    if not is_stock(model, "_update_model_kwargs_for_generation"):
        raise Unsupported("it changes its arguments between steps in its own way")
    backend_of(model.device)


def first_arguments(model: Any, ids: Tensor) -> dict[str, Any]:
    """What `generate` gives a model besides these tokens, when it is given nothing else."""
    if not model._supports_default_dynamic_cache():
        raise Unsupported("it has a cache of its own")
    cache = transformers.DynamicCache(config=model.config)
    kv_cache.check(cache)
    given = {cache_name(model): cache, "use_cache": True}
    if model._supports_logits_to_keep():
        given["logits_to_keep"] = 1
    if step.POSITIONS in inspect.signature(type(model).forward).parameters:
        given[step.POSITIONS] = torch.ones_like(ids).cumsum(1) - 1
    return given


class Session:
    def __init__(self, model: Any, given: dict[str, Any], expected: int) -> None:
        """`given` has the model's arguments. There will be at most `expected` steps."""
        self._model, self.given, self._expected = model, given, expected
        self._kept = records.of(model)
        self._name, self._device = cache_name(model), model.device
        self._run: Run | FixedRun | None = None
        self._prompt: Prompt | None = None
        self._refused: Record | None = None  # for as long as that is known to hold
        self._unapplied = 0  # replayed steps that `given` does not have yet
        self._observations = 0
        self.prompt_refusal: str | None = None
        self.refusal: str | None = None  # the first reason for which a step was transformers' own
        self.draft_refusal: str | None = None
        self.drafts: list[int] | None = None  # if it has any: tokens checked, and tokens accepted
        self.doubt: str | None = None
        self.was_captured = False
        self.hidden_states: list[Any] = []  # of each forward, if they are asked for
        self.record: Record | None = None  # the last that served a step

    @property
    def cache(self) -> Any:
        return self.given[self._name]

    def read_prompt(self, ids: Tensor, config: Any) -> Tensor:
        model, shelf, fewest = self._model, self._kept.prompts, 0
        try:
            if model.config.is_encoder_decoder:
                raise Unsupported("it fills the cache of an encoder's positions")
            if config.output_hidden_states or self.given.get("output_hidden_states"):
                raise Unsupported("its hidden states are asked for")
            if getattr(config, "prefill_chunk_size", None) or not is_stock(model, "_prefill"):
                raise Unsupported("it is read in chunks, or in the model's own way")
            prompt = Prompt(model, self.given | {"input_ids": ids}, self._name, self._device)
            with LOCK:
                self._prompt, (record, fewest) = prompt, prompt.find(shelf)
            if record is None and fewest:
                records.check_model(model, may_be_split=True)
            elif record is None or record.refusal:
                raise Unsupported(record.refusal if record else "no record holds for its length")
            else:
                logits = prompt.read(record)
                self._update({})
                return logits
        except Unsupported as reason:
            self.prompt_refusal, fewest = str(reason), 0
        if fewest:
            with LOCK:
                outputs = self._prefill_and_record(ids, config, prompt)
        else:
            outputs = model._prefill(ids, config, self.given, is_first_iteration=True)
        self._update(outputs)
        return outputs.logits[:, -1]  # type: ignore[no-any-return]

    def _prefill_and_record(self, ids: Tensor, config: Any, prompt: Prompt) -> Any:
        model, shelf, tracer = self._model, self._kept.prompts, records.new_tracer()
        _, fewest = prompt.find(shelf)  # another thread may have been first
        with tracer.tracing():
            outputs = model._prefill(ids, config, self.given, is_first_iteration=True)
        if tracer.foreign:  # which must run for the user's tokens alone
            self._kept.steps.tracer = tracer
            record = records.refusal(model, prompt.key, tracer, "it runs a hook or a patch")
            self.prompt_refusal = shelf.put(record).refusal
        elif fewest:
            try:
                self.prompt_refusal = shelf.put(prompt.record(shelf, fewest)).refusal
            except OUT_OF_MEMORY:
                self.prompt_refusal = NO_MEMORY
        return outputs

    def _update(self, outputs: Any) -> None:
        if hidden := outputs.get(cross.hidden_states_name(self._model)):
            self.hidden_states.append(hidden)
        self.given = self._model._update_model_kwargs_for_generation(
            outputs, self.given, is_encoder_decoder=self._model.config.is_encoder_decoder
        )

    def may_discard(self, needs_states: bool) -> bool:
        """Whether a step that was run too early could be dropped."""
        run = self._run
        return bool(run and not run.step.changes_model and not (needs_states and run.step.states))

    def replay(self, ids: Tensor) -> Tensor | None:
        """The next logits, if the step that has the cache can give them. It awaits `confirm`."""
        if self._run is None or self._observations < 0:
            return None
        try:
            return self._run.replay(ids)
        except (Unsupported, BackendError, *OUT_OF_MEMORY) as error:
            if self._run.step.has_run and (self._run.is_spoilt or isinstance(error, BackendError)):
                raise
            record, reason = (
                self._run.record,
                NO_MEMORY if isinstance(error, OUT_OF_MEMORY) else str(error),
            )
            if type(error) is BackendError:
                record.refusal = reason
            self.refusal, self._observations = self.refusal or reason, -1
            return None

    def confirm(self) -> None:
        assert self._run is not None
        self._run.confirm()
        if hidden := self._run.hidden_states():
            self.hidden_states.append(hidden)
        self._unapplied, self._expected = self._unapplied + 1, self._expected - 1

    def most_rows(self) -> int:
        """Of a step that checks a draft. 0 while no such step can run."""
        if isinstance(self._run, FixedRun):
            self.draft_refusal = "its attention needs a cache of fixed size"
        if self._run is None or not self._run.step.has_run or self.draft_refusal:
            return 0
        return _MOST_DRAFT_STATE // max(self._run.step.state_bytes, 1)

    def verify(self, tokens: list[int], rows: int) -> Tensor | None:
        """The logits after each token, if a step of `rows` can give them. The first one counts."""
        assert isinstance(self._run, Run)
        run, known = self._run, self._run.record.verifiers
        try:
            if run.step.changes_model:
                raise Unsupported("the model changes its own tensors as it runs")
            with LOCK:
                if rows not in known:
                    known[rows] = verifier.record(self._model, run.start, rows)
            if refusal := known[rows].refusal:
                raise Unsupported(refusal)
            logits = run.verify(tokens, known[rows], rows)
        except (Unsupported, BackendError, *OUT_OF_MEMORY) as error:
            run.step.verifiers.pop(rows, None)
            self.draft_refusal = NO_MEMORY if isinstance(error, OUT_OF_MEMORY) else str(error)
            return None
        if logits is not None:
            self.confirm()
        return logits

    def accept(self) -> bool:
        """Counts the next token of the draft, unless a callback has made its logits stale."""
        is_current = isinstance(self._run, Run) and bool(self._run.verifier)
        if is_current:
            self.confirm()
        return is_current

    def mark(self, steps: int) -> Mark | None:
        """Where it can go back to from the next steps, if they are replayed."""
        return self._run.mark(steps) if isinstance(self._run, Run) else None

    def rewind(self, mark: Mark) -> None:
        assert isinstance(self._run, Run)
        steps = self._run.rewind(mark)
        self._unapplied, self._expected = self._unapplied - steps, self._expected + steps

    def reorder(self, order: Tensor, recent: int) -> None:
        """Each sequence goes on from the one that `order` names, and differs in `recent` tokens."""
        if self._run and type(self._run.start.cache) is transformers.DynamicCache:
            self._run.reorder(order.to(self._device), recent)
        else:
            self.release()
            self.cache.reorder_cache(order)

    def arguments(self) -> dict[str, Any]:
        """`given`, brought up to date."""
        while self._unapplied:
            self._unapplied -= 1
            self._update({})
        return self.given

    def advance(self, ids: Tensor) -> Tensor:
        """The next logits, by whichever way is open."""
        if (logits := self.replay(ids)) is None:
            self.release()
            try:
                with LOCK:
                    outputs = self._begin(ids)
            except (Unsupported, *OUT_OF_MEMORY) as error:
                reason = str(error) if isinstance(error, Unsupported) else NO_MEMORY
                self.refusal, outputs = self.refusal or reason, None
            if outputs is not None or (logits := self.replay(ids)) is None:
                self.release()
                outputs = outputs or step.forward(self._model, self.given | {"input_ids": ids})
                self._update(outputs)
                self._expected -= 1
                return outputs.logits[:, -1]  # type: ignore[no-any-return]
        self.confirm()
        return logits

    def _begin(self, ids: Tensor) -> Any:
        """Lends the cache to a step. Or records transformers' step, and gives its outputs."""
        if self._observations < 0 or (self._refused and self._refused.free.most == float("inf")):
            return None
        shelf, now = (
            self._kept.steps,
            Situation(self._model, self.given | {"input_ids": ids}, self._name, self._device),
        )
        outputs = None
        if (record := record_for(shelf, now)) is None:
            if self._observations == _MOST_OBSERVATIONS:
                self._observations = -1
                raise Unsupported("the model changes between one token and the next")
            self._observations += 1
            try:
                records.check_model(self._model, may_be_split=True)
            except Unsupported:
                self._observations = -1
                raise
            outputs, found = step.observe(self._model, shelf, now)
            if found is None:
                self.doubt = "the call ended before its hooks and patches were seen to only compute"
                return outputs
            record = shelf.put(found)
        if record.refusal and fixed.may_serve(self._model, record, now):
            if outputs:
                self.doubt = "the call ended before a step on a cache of fixed size was recorded"
                return outputs
            if other := fixed.record_for(self._model, now):
                self.record, self._run = other, FixedRun(self._model, other, now, self.arguments)
                return None
        if record.refusal:
            self.refusal, self._refused = self.refusal or record.refusal, record
        else:
            self.record = record
            self._run = None if outputs else Run(record, now, self._expected)
        return outputs

    def show_cache(self) -> None:
        """For a callback that may look at it."""
        if self._run:
            self._run.show()
            self._run.shown = kv_cache.contents(self.cache)

    def is_current(self) -> bool:
        """After a callback: whether the model and the cache are as the running step knows them."""
        if (run := self._run) is None:
            return True
        now = kv_cache.contents(self.cache) if run.shown else []
        is_same = len(now) == len(run.shown) and all(map(operator.is_, now, run.shown))
        with LOCK:
            return is_same and run.record.snapshot.holds()

    def release(self, keeps_cache: bool = True) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        if keeps_cache:
            run.give_back()
            self.arguments()
        self._unapplied, self.was_captured = 0, run.step.replay.graph is not None
        self._synchronize()
        if (
            run.step.has_run
            and not run.step.is_halfway
            and run.step.state_bytes <= _MOST_KEPT_STATE
        ):
            run.record.idle.append(run.step)

    def _synchronize(self) -> None:
        """The next call may use another stream, or free the weights."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def close(self, keeps_cache: bool) -> None:
        self._unapplied = 0
        self.release(keeps_cache)
        if self._prompt:
            self._synchronize()
            self._prompt.release()
