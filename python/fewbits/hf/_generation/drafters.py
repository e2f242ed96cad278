"""Where drafts come from. A drafter decides only how fast a call is, never what it gives."""

from __future__ import annotations

import types
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import candidate_generator as theirs
from transformers.utils.generic import ModelOutput

from fewbits._record.graph import Unsupported, leaves
from fewbits.hf._generation import direct, fixed, kv_cache, records, step
from fewbits.hf._generation.chooser import Call
from fewbits.hf._generation.records import LOCK
from fewbits.hf._generation.run import Mark, drawing_freely
from fewbits.hf._generation.sampling import Draft
from fewbits.hf._generation.session import Session, check_model, first_arguments

# What transformers' `_assisted_decoding` takes besides the arguments of a Call.
SOURCES = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")

# There, one of transformers' steps takes as long as ten of a record's, which no draft repays.
_WAITS_FOR_THE_HOST = ("cuda",)
_MOST_TOKENS = 31  # in a draft
_LONGEST_MATCH, _MOST_NEEDED = 32, 8  # tokens
# An assistant applies these to its own logits. Others may have a state, which a draft would spoil.
_STATELESS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
)


class Drafter:
    most = _MOST_TOKENS  # that it will ever draft
    refusal: str | None = None  # why it has stopped

    def draft(self, ids: Tensor, tokens: list[int], most: int) -> list[Draft]:
        """`tokens` are `ids` on the host. It may give fewer than `most`, or none."""
        return []

    def learn(self, ids: Tensor, logits: Tensor, accepted: int) -> None:
        """After a draft was checked. `logits` has a row for each of its tokens, and one more."""

    def rests(self, tokens: list[int]) -> bool:
        """Whether it will draft nothing after the next token, whichever that is."""
        return False

    def close(self) -> None:
        """At the end of the call."""


class Lookup(Drafter):
    """Continues the latest of the longest runs that the text ends with, and has had before.

    Checking a draft costs more than a step, so after each that fails it asks for a longer run.
    """

    def __init__(self, most: int) -> None:
        self.most, self._text, self._needed = min(most, _MOST_TOKENS), "", 2

    def _match(self, tokens: list[int]) -> tuple[int, int]:
        """The run's length, and where it goes on. As text, a search runs in C."""
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        text, found, size = self._text, (0, 0), 1
        while size <= _LONGEST_MATCH and (start := text.rfind(text[-size:], 0, -1)) >= 0:
            found, size = (size, start + size), size + 1 if size < _MOST_NEEDED else 2 * size
        return found

    def draft(self, ids: Tensor, tokens: list[int], most: int) -> list[Draft]:
        size, start = self._match(tokens)
        period = tokens[start : start + most] if size >= self._needed else []
        return [*map(Draft, period * most)][:most]

    def learn(self, ids: Tensor, logits: Tensor, accepted: int) -> None:
        change = 1 if accepted == 0 else -1 if accepted > 1 else 0
        self._needed = min(max(self._needed + change, 2), _MOST_NEEDED)

    def rests(self, tokens: list[int]) -> bool:
        return self._match(tokens)[0] + 1 < self._needed


class Candidates(Drafter):
    """One of transformers' candidate generators, or the user's own."""

    def __init__(self, generator: Any, call: Call) -> None:
        self._generator, self._samples = generator, bool(call.generation_config.do_sample)
        self._prompt: Tensor | None = call.input_ids
        processors = (each for each in call.logits_processor if type(each) in _STATELESS)
        self._processors: Any = transformers.LogitsProcessorList(processors)

    def draft(self, ids: Tensor, tokens: list[int], most: int) -> list[Draft]:
        with drawing_freely():
            longer, scores = self._candidates(ids)
        drafted = longer[0, len(tokens) :].tolist()[:most]
        if scores is None or not self._samples:
            return [*map(Draft, drafted)]
        return [*map(Draft, drafted, scores.to(ids.device).float().softmax(-1).unbind(1))]

    def _candidates(self, ids: Tensor) -> Any:
        prompt, self._prompt = self._prompt, None
        if prompt is not None:  # its mask and its positions are the prompt's until it has seen that
            self._generator.get_candidates(prompt)
        return self._generator.get_candidates(ids)

    def _choose(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A token, and the odds of them all."""
        odds = self._processors(ids, logits.float()).softmax(-1)
        with LOCK:
            return torch.multinomial(odds, 1) if self._samples else odds.argmax(-1, True), odds

    def learn(self, ids: Tensor, logits: Tensor, accepted: int) -> None:
        self._generator.update_candidate_strategy(ids, logits[None], accepted)

    def close(self) -> None:
        """transformers carries an assistant's length of draft over to the next call."""
        config = getattr(vars(self._generator).get("assistant_model"), "generation_config", None)
        if getattr(config, "num_assistant_tokens_schedule", None) == "heuristic":
            vars(config)["num_assistant_tokens"] = self._generator.num_assistant_tokens


class MultiTokenPrediction(Candidates):
    """The model's own draft layers (MTP), which read its last hidden states."""

    def __init__(self, generator: Any, call: Call, session: Session) -> None:
        super().__init__(generator, call)
        self._session, self.most = session, generator.num_mtp_layers

    def _unread(self) -> Tensor:
        hidden = torch.cat([each[-1] for each in self._session.hidden_states], 1)
        self._session.hidden_states.clear()
        return hidden

    def _candidates(self, ids: Tensor) -> Any:
        hidden = self._unread()
        return self._generator.get_candidates(
            ids,
            model_kwargs=self._session.arguments(),
            model_outputs=types.SimpleNamespace(hidden_states=[hidden]),
            is_first_iteration=False,
            n_last_matches=hidden.shape[1] - 1,
        )


class DraftLayer(MultiTokenPrediction):
    """A single one reads only tokens that are right, so it decodes as a model of its own does."""

    def __init__(self, generator: Any, call: Call, session: Session) -> None:
        super().__init__(generator, call, session)
        self._layer = generator.mtp_model
        self._cache = transformers.DynamicCache(config=self._layer.config)

    def draft(self, ids: Tensor, tokens: list[int], most: int) -> list[Draft]:
        states = self._unread().mT
        count, positions = states.shape[-1], self._session.arguments()[step.POSITIONS]
        unread = {"input_ids": ids, step.POSITIONS: positions, step.DRAFT_STATES: states}
        has_prompt = bool(kv_cache.length_of(self._cache))
        size = 1 if has_prompt else count
        for parts in zip(*(x[..., -count:].split(size, -1) for x in unread.values()), strict=True):
            given = dict(zip(unread, parts, strict=True), cache=self._cache)
            if has_prompt:
                outputs, _ = direct.forward(_draft, self._layer, given)
            else:
                outputs = _draft(self._layer, **given)
        chosen, odds = self._choose(ids, outputs.logits[:, -1])
        return [Draft(int(chosen), odds if self._samples else None)]


def _draft(layer: Any, input_ids: Any, position_ids: Any, draft_states: Any, cache: Any) -> Any:
    hidden = layer.forward_layer(0, draft_states.mT, position_ids, cache, input_ids=input_ids)
    kind: Any = ModelOutput
    return kind(logits=layer._project_to_logits(hidden[:, -1:]), cache=cache)


class Assistant(Candidates):
    """A smaller model with the same tokens, which decodes from a record of its own."""

    def __init__(self, generator: Any, call: Call) -> None:
        super().__init__(generator, call)
        self._model, self._limit = generator.assistant_model, call.limit
        self._session: Session | None = None
        self._length = 0  # tokens that it has read, and that are known to be right
        self._guesses: list[tuple[int, Mark]] = []  # those after them, with how to undo each

    def draft(self, ids: Tensor, tokens: list[int], most: int) -> list[Draft]:
        generator, device, ids = self._generator, ids.device, ids.to(self._model.device)
        session, logits = self._catch_up(ids, tokens)
        if session.refusal:
            self.refusal = f"its assistant cannot be replayed, since {session.refusal}"
            return []
        most = min(most, int(generator.num_assistant_tokens))
        least = generator.generation_config.assistant_confidence_threshold or 0
        drafts: list[Draft] = []
        while True:
            chosen, odds = self._choose(ids, logits)
            token, confidence = torch.cat([chosen, odds.gather(1, chosen).double()])[:, 0].tolist()
            drafts.append(Draft(int(token), odds.to(device) if self._samples else None))
            if len(drafts) == most or confidence < least:
                return drafts
            mark, ids = session.mark(most - len(drafts)), torch.cat([ids, chosen], 1)
            if mark is None or (found := session.replay(ids)) is None:
                return drafts
            session.confirm()
            self._guesses.append((int(token), mark))
            logits = found

    def _catch_up(self, ids: Tensor, tokens: list[int]) -> tuple[Session, Tensor]:
        """Forgets its wrong guesses, and reads the tokens that it has not."""
        if (session := self._session) is None:
            given = first_arguments(self._model, ids)
            session = Session(self._model, given, self._limit - len(tokens))
            self._session, self._length = session, len(tokens)
            return session, session.read_prompt(ids, self._model.generation_config)
        for token, mark in self._guesses:
            if self._length + 1 == len(tokens) or token != tokens[self._length]:
                session.rewind(mark)
                break
            self._length += 1
        unread, self._length, self._guesses = self._length, len(tokens), []
        return session, [session.advance(ids[:, : n + 1]) for n in range(unread, len(tokens))][-1]

    def close(self) -> None:
        super().close()
        if self._session:
            self._session.close(keeps_cache=False)


def drafter_for(model: Any, session: Session, call: Call, sources: dict[str, Any]) -> Drafter:
    """`sources` has each of SOURCES. It may add to the session's arguments."""
    config = call.generation_config
    if len(call.input_ids) != 1:
        raise Unsupported("it has drafts for several sequences")
    if any(map(records.is_sharded, filter(None, (model, sources.get("assistant_model"))))):
        raise Unsupported(records.SHARDED)
    if getattr(config, "assistant_ensemble_weight", None) is not None:
        raise Unsupported("assistant_ensemble_weight is set")
    # transformers checks drafts faster than it takes single steps.
    latest = records.of(model).steps.latest()
    if latest and latest.refusal and not fixed.latest(model):
        raise Unsupported(latest.refusal)
    if model.config.is_encoder_decoder:
        return _without_drafts(model, "it has drafts for an encoder-decoder")
    generator = model._get_candidate_generator(
        generation_config=config,
        input_ids=call.input_ids,
        logits_processor=call.logits_processor,
        model_kwargs=session.given,
        **{"target_" * (name == "tokenizer") + name: each for name, each in sources.items()},
    )
    if _is_stock(generator, theirs.PromptLookupCandidateGenerator):
        return Lookup(generator.num_output_tokens)
    if _is_stock(generator, theirs.AssistedCandidateGenerator) and _can_assist(generator, call):
        return Assistant(generator, call)
    if not getattr(generator, "requires_model_outputs", False):
        return Candidates(generator, call)
    if type(generator) is not theirs.MTPCandidateGenerator or config.output_hidden_states:
        return _without_drafts(model, f"its drafts are from a {type(generator).__name__}")
    session.given = session.given | generator.model_kwargs_overrides
    layers = generator.mtp_model
    is_single = generator.num_mtp_layers == 1 and hasattr(layers, "forward_layer")
    is_single = is_single and layers.device == model.device
    return (DraftLayer if is_single else MultiTokenPrediction)(generator, call, session)


def _without_drafts(model: Any, reason: str) -> Drafter:
    """For drafts that only transformers can check."""
    if model.device.type not in _WAITS_FOR_THE_HOST:
        raise Unsupported(reason)
    drafter = Drafter()
    drafter.refusal = reason
    return drafter


def _is_stock(generator: Any, kind: type) -> bool:
    method = getattr(generator.get_candidates, "__func__", None)
    return type(generator) is kind and getattr(method, "__globals__", None) is vars(theirs)


def _can_assist(generator: Any, call: Call) -> bool:
    """From the tokens alone. Otherwise it runs by its own `generate`."""
    model, given = generator.assistant_model, call.model_kwargs
    others = [given[name] for name in given if name not in step.GROWING]
    if model.config.is_encoder_decoder or [*leaves(Tensor, others)]:
        return False
    try:
        check_model(model)
        records.check_model(model)
        first_arguments(model, call.input_ids)
    except Unsupported:
        return False
    return True
