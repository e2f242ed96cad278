"""Picks tokens and decides when to stop, as transformers' loop does."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import transformers
from torch import Tensor

from fewbits._arrays.torch_adapter import CODES
from fewbits._calls import layers
from fewbits._record.replay import backend_of, stream_of
from fewbits.hf._generation import sampling
from fewbits.hf._generation.sampling import Check, Draft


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
        self.limit = int(stopping_criteria.max_length or generation_config.max_length)


class Chooser:
    """Picks tokens with the same operations as transformers, so that a seed gives the same ones."""

    def __init__(self, call: Call) -> None:
        self._call, self.ids, config = call, call.input_ids, call.generation_config
        keeps = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if keeps and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps and config.output_logits else None
        device = self.ids.device
        self._processors = [_Ban.of(each, device) or each for each in call.logits_processor]
        is_cut = config.do_sample and self.scores is None
        self._cuts = sampling.Cuts(self._processors) if is_cut else None
        self._bans = [each for each in self._processors if type(each) is _Ban]
        self._banned: dict[tuple[bool, ...], Tensor] = {}
        self._takes_one_launch = (
            not (config.do_sample or self.scores is not None or self.logits is not None)
            and len(self._bans) == len(call.logits_processor)
            and sum(len(ban.tokens) for ban in self._bans) <= layers.MOST_BANNED
        )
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
        self._picked: tuple[Tensor, list[int]] | None = None  # `_pick_all`'s, for the last draft
        on_gpu = self.ids.is_cuda
        self._report = torch.zeros(
            2, len(self.ids), dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
        self._reported = torch.cuda.Event() if on_gpu else None  # type: ignore[no-untyped-call]

    def choose(self, logits: Tensor, check: Check | None = None) -> None:
        """Queues the choice of the next tokens, and their report to the host."""
        ids = self.ids
        is_plain = logits.dtype in CODES and logits.stride(1) == 1 and logits.device == ids.device
        is_picked = self._takes_one_launch and is_plain
        if check and not check.row:
            last = ids.shape[1] + len(check.logits) - 1
            is_alike = is_picked and not self._others and self._holds(last) == self._holds()
            self._picked = self._pick_all(check.logits) if is_alike else None
        if check and self._picked:
            longer, picks = self._picked
            self.ids, self._report.numpy()[0] = longer[:, : ids.shape[1] + 1], picks[check.row]
            return
        draft = check.draft if check else None
        tokens = self._pick(logits, self._report) if is_picked else self._process(logits, draft)
        if self._padded is not None:
            tokens = torch.where(self._padded, self._pad, tokens)
        if self._padded is not None or not is_picked:
            self._report[0].copy_(tokens[:, 0], non_blocking=ids.is_cuda)
        self.ids = torch.cat([ids, tokens], 1)
        if self._others:
            self._report[1].copy_(
                self._others(self.ids, self.scores).long(), non_blocking=ids.is_cuda
            )
        if self._reported:
            self._reported.record(torch.cuda.current_stream(ids.device))

    def _holds(self, length: int = 0) -> tuple[bool, ...]:
        """For each ban, whether it holds after so many tokens, or else now."""
        return tuple((length or self.ids.shape[1]) < ban.length for ban in self._bans)

    def _pick_all(self, logits: Tensor) -> tuple[Tensor, list[int]]:
        """For all of a draft's rows, so that each costs no launch and no wait of its own."""
        tokens = self._pick(logits, None).T
        return torch.cat([self.ids, tokens], 1), tokens[0].tolist()

    def _pick(self, logits: Tensor, report: Tensor | None) -> Tensor:
        """Greedy search."""
        holds = self._holds()
        tokens = logits.new_empty(len(logits), 1, dtype=torch.int64)
        if holds not in self._banned:
            lists = [ban.tokens for ban in itertools.compress(self._bans, holds)]
            self._banned[holds] = torch.cat([tokens[:0, 0], *lists])
        banned, backend = self._banned[holds], backend_of(logits.device)
        sizes = *logits.shape, len(banned), max(logits.stride(0), logits.shape[1])
        addresses = (0 if x is None else x.data_ptr() for x in (logits, banned, tokens, report))
        call = layers.bind(backend, "pick", (CODES[logits.dtype], *sizes, *addresses))
        backend.check(call(stream_of(backend)))
        return tokens

    def _process(self, logits: Tensor, draft: Draft | None) -> Tensor:
        cuts = self._cuts if draft is None or draft.odds is None else None
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (logits,)
        first = cuts.first if cuts else len(self._processors)
        scores = self._apply(self._processors[:first], logits)
        if cuts:
            return cuts.draw(scores)
        if self.scores is not None:
            self.scores += (scores,)
        if self._call.generation_config.do_sample:
            return torch.multinomial(sampling.given(scores.softmax(-1), draft), 1)
        return scores.argmax(-1, keepdim=True)

    def _apply(self, processors: list[Any], scores: Tensor) -> Tensor:
        apply: Any = transformers.LogitsProcessorList(processors)
        return apply(self.ids, scores)  # type: ignore[no-any-return]

    def last_token(self) -> int:
        """The first sequence's, after `is_finished`."""
        return int(self._report[0, 0])

    def is_finished(self) -> bool:
        """Waits for the last choice, though not for the step that was queued after it."""
        if self._reported:
            self._reported.synchronize()
        tokens, stops = self._report.tolist()
        if min(tokens) < 0:
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        if self._call.streamer is not None:
            self._call.streamer.put(self._report[0].clone())
        rows = zip(self._finished, tokens, stops, strict=True)
        finished = [was or bool(stopped) or token in self._ends for was, token, stopped in rows]
        if all(finished) or any(self.ids.shape[1] >= limit for limit in self._limits):
            return True
        if self._pads and finished != self._finished:
            padded = torch.tensor(finished, device="cpu", pin_memory=self.ids.is_cuda)[:, None]
            self._padded = padded.to(self.ids.device, non_blocking=self.ids.is_cuda)
            self._pad = self._call.generation_config._pad_token_tensor.to(self.ids.device)
        self._finished = finished
        return False


class _Ban:
    """Either of the two processors that hold the end back, in one launch in place of seven."""

    def __init__(self, length: int, tokens: Tensor) -> None:
        self.length, self.tokens = length, tokens
        self._ends: tuple[Tensor, Tensor] | None = None  # a mask, and what those tokens get

    @classmethod
    def of(cls, processor: Any, device: torch.device) -> _Ban | None:
        if type(processor) is transformers.MinLengthLogitsProcessor:
            length = processor.min_length
        elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
            length = processor.prompt_length_to_skip + processor.min_new_tokens
        else:
            return None
        return cls(length, processor.eos_token_id.to(device, torch.int64).flatten())

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] >= self.length:
            return scores.clone()
        if self._ends is None:
            ends = torch.isin(torch.arange(scores.shape[1], device=scores.device), self.tokens)
            self._ends = ends, scores.new_full((), -math.inf)
        return torch.where(*self._ends, scores)


def _may_warn(criterion: Any) -> bool:
    """It tells the user when the text outgrows what the model was trained on."""
    return bool(criterion.max_length > (criterion.max_position_embeddings or criterion.max_length))
