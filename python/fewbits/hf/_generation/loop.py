"""Greedy search and sampling on a decode step, in place of transformers' loop.

The GPU never waits for the host. As soon as a token is chosen, the step that reads it is queued,
and only then does the host wait to learn whether that token was the last. If it was, one step is
wasted, but no processor, criterion, streamer or random draw ever sees a token past the stop.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import utils

from fewbits.hf._generation import kv_cache
from fewbits.hf._generation.decoder import Decoder, cache_name, dtype_of
from fewbits.hf._generation.step import Step
from fewbits.hf._generation.survey import Survey
from fewbits.hf._inspection import Unserved

_INPUTS = ("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep")
_IGNORED = ("tokenizer",)  # it serves the criteria, and reaches the model only by the way
# A model that has its own of these does something between steps that we would skip.
_BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class Call:
    """The arguments of transformers' `_sample`."""

    def __init__(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> None:
        self.input_ids, self.generation_config = input_ids, generation_config
        self.logits_processor, self.stopping_criteria = logits_processor, stopping_criteria
        self.synced_gpus, self.streamer, self.model_kwargs = synced_gpus, streamer, model_kwargs


def check_model(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise Unserved("it is an encoder and a decoder")
    for name in _BETWEEN_STEPS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(
            utils.GenerationMixin, name
        ):
            raise Unserved(f"it has its own {name}")


def prepare(model: Any, decoder: Decoder, call: Call) -> tuple[Survey, Step]:
    """All that can refuse a call, before any of it has been done."""
    config, given, name = call.generation_config, call.model_kwargs, cache_name(model)
    for option in ("output_attentions", "output_hidden_states", "is_assistant"):
        if getattr(config, option, False):
            raise Unserved(f"{option} is set")
    if call.synced_gpus:
        raise Unserved("synced_gpus is set")
    if given.get(name) is None or not given.get("use_cache"):
        raise Unserved("it uses no cache")
    for key, value in given.items():
        if value is not None and value is not False and key not in (*_INPUTS, *_IGNORED, name):
            raise Unserved(f"it passes {key} to the model")
    if getattr(given.get("position_ids"), "ndim", 0) != 2 or call.input_ids.ndim != 2:
        raise Unserved("its positions are not a matrix")
    if torch.compiler.is_compiling() or (
        model.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    ):
        raise Unserved("it is being compiled or captured")
    check_model(model)
    survey = decoder.examine(model)
    kind = survey.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != dtype_of(model):
        raise Unserved("autocast changes the model's dtype")
    kv_cache.check(given[name], decoder.windows)
    _check_mask(call, int(given[name].get_seq_length()))
    return survey, decoder.step_for(model, survey, len(call.input_ids))


def _check_mask(call: Call, past: int) -> None:
    """It must end up with one entry for each position in the cache."""
    mask, prompt = (call.model_kwargs.get(name) for name in ("attention_mask", "inputs_embeds"))
    new = (call.input_ids if prompt is None else prompt).shape[1]
    if mask is not None:
        fits = mask.ndim == 2 and len(mask) == len(call.input_ids) and mask.shape[1] > past
        if not fits or mask.shape[1] not in (new, new + past * (prompt is None)):
            raise Unserved("its attention_mask does not match its tokens and its cache")


def generate(model: Any, step: Step, call: Call) -> Any:
    config, given, name = call.generation_config, call.model_kwargs, cache_name(model)
    mask = given.get("attention_mask")
    mask = None if mask is None or mask.all() else mask
    logits = model._prefill(call.input_ids, config, given, is_first_iteration=True).logits[:, -1]
    step.positions.copy_(given["position_ids"][:, -1:] + 1)
    chooser, limit = _Chooser(call), call.stopping_criteria.max_length or config.max_length
    loan = kv_cache.Loan(given[name], step, mask, limit - call.input_ids.shape[1] - 1)
    runs_ahead = step.device.type == "cuda" and step.before is None

    def advance() -> Tensor:
        loan.reserve()
        return step.run(chooser.ids[:, -1:])

    try:
        while True:
            chooser.choose(logits)
            is_ahead = runs_ahead and chooser.ids.shape[1] < limit
            if is_ahead:
                logits = advance()
            if chooser.is_finished():
                break
            if not is_ahead:
                logits = advance()
            loan.confirm()
    finally:
        loan.give_back()
        if step.device.type == "cuda":  # the next call may use another stream, or free the weights
            torch.cuda.current_stream(step.device).synchronize()
    if call.streamer is not None:
        call.streamer.end()
    if not config.return_dict_in_generate:
        return chooser.ids
    fields: dict[str, Any] = {"scores": chooser.scores, "logits": chooser.logits, name: given[name]}
    return utils.GenerateDecoderOnlyOutput(sequences=chooser.ids, **fields)  # type: ignore[arg-type]


class _Chooser:
    """Picks tokens with the same operations as transformers, so that a seed gives the same ones."""

    def __init__(self, call: Call) -> None:
        self._call, self.ids, config = call, call.input_ids, call.generation_config
        keeps = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if keeps and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps and config.output_logits else None
        # The two usual criteria are judged on the host, which saves a dozen launches a token.
        self._ends: set[int] = set()
        self._limits: list[int] = []
        self._others = transformers.StoppingCriteriaList()
        for criterion in call.stopping_criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                self._ends.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is transformers.MaxLengthCriteria and not _may_warn(criterion):
                self._limits.append(criterion.max_length)
            else:
                self._others.append(criterion)
        self._pads = any(hasattr(each, "eos_token_id") for each in call.stopping_criteria)
        self._finished = [False] * len(self.ids)
        self._padded: Tensor | None = None  # the same on the device, once any is
        on_gpu = self.ids.is_cuda
        self._report = torch.zeros(
            2, len(self.ids), dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
        self._reported = torch.cuda.Event() if on_gpu else None  # type: ignore[no-untyped-call]

    def choose(self, logits: Tensor) -> None:
        """Queues the choice of the next tokens, and their report to the host."""
        call, ids = self._call, self.ids
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores = call.logits_processor(ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if call.generation_config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        if self._padded is not None:
            tokens = torch.where(self._padded, self._pad, tokens)
        self.ids = torch.cat([ids, tokens], 1)
        self._report[0].copy_(tokens[:, 0], non_blocking=ids.is_cuda)
        if self._others:
            self._report[1].copy_(
                self._others(self.ids, self.scores).long(), non_blocking=ids.is_cuda
            )
        if self._reported:
            self._reported.record(torch.cuda.current_stream(ids.device))

    def is_finished(self) -> bool:
        """Waits for the last choice, though not for the step that was queued after it."""
        if self._reported:
            self._reported.synchronize()
        if self._call.streamer is not None:
            self._call.streamer.put(self._report[0].clone())
        rows = zip(self._finished, *self._report.tolist(), strict=True)
        finished = [was or bool(stopped) or token in self._ends for was, token, stopped in rows]
        if all(finished) or any(self.ids.shape[1] >= limit for limit in self._limits):
            return True
        if self._pads and finished != self._finished:
            padded = torch.tensor(finished, device="cpu", pin_memory=self.ids.is_cuda)[:, None]
            self._padded = padded.to(self.ids.device, non_blocking=self.ids.is_cuda)
            self._pad = self._call.generation_config._pad_token_tensor.to(self.ids.device)
        self._finished = finished
        return False


def _may_warn(criterion: Any) -> bool:
    """It tells the user when the text outgrows what the model was trained on."""
    return bool(criterion.max_length > (criterion.max_position_embeddings or criterion.max_length))
