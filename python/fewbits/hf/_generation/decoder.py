"""One model's decode steps: which kind it gets, and whether those that it has are still valid."""

from __future__ import annotations

import collections
import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch

from fewbits import _devices
from fewbits._loader import backend_for
from fewbits.hf._generation import checks, kv_cache
from fewbits.hf._generation.fused import FusedStep
from fewbits.hf._generation.program import Program
from fewbits.hf._generation.replayed import ReplayedStep
from fewbits.hf._generation.step import Step
from fewbits.hf._generation.survey import Survey
from fewbits.hf._inspection import Unserved, reason_of

FUSED, REPLAYED = "fused layers", "the model's own forward, with fewbits' attention"
OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)
_16_BITS = (torch.float16, torch.bfloat16)
_MOST_STEPS = 8  # batch sizes


class Calls:
    """The calls of `generate` that are under way, on any model.

    While a graph is captured, PyTorch lets no other thread draw random numbers on that GPU.
    """

    gate = threading.Lock()
    count = 0

    @classmethod
    @contextlib.contextmanager
    def one_more(cls) -> Iterator[None]:
        with cls.gate:
            cls.count += 1
        try:
            yield
        finally:
            with cls.gate:
                cls.count -= 1


class Decoder:
    """It never refers to its model, or to the model's memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.last_call = ""
        self.kind: str | None = None
        self.refusals: dict[str, str] = {}  # why not the kinds before that one
        self.left_to_pytorch: list[str] = []
        self.windows: list[int] = []
        self._cache_shapes: list[tuple[int, int]] = []
        self._fingerprint: list[object] = []
        self._steps: collections.OrderedDict[int, Step] = collections.OrderedDict()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A step's buffers serve one call at a time."""
        if not self._lock.acquire(blocking=False):
            raise Unserved("another call is using the model")
        try:
            yield
        finally:
            self._lock.release()

    def examine(self, model: Any) -> Survey:
        """Settles the kind of step, if the model has changed. The survey keeps its memory alive."""
        survey = Survey(model)
        if survey.device.type not in ("cpu", "cuda"):
            raise Unserved(f"fewbits has no kernels for a decode step on {survey.device}")
        backend = backend_for(_devices.resolve("the model's device", survey.device))
        survey.fingerprint += (backend.name, backend.device)
        if survey.fingerprint != self._fingerprint:
            self._fingerprint, self.kind, self.refusals = [], None, {}
            self._steps.clear()
            self.windows = kv_cache.windows_of(model.config)
            with _setting_up(survey.device):
                self._choose(model, survey)
            self._fingerprint = survey.fingerprint
        return survey

    def step_for(self, model: Any, survey: Survey, batch: int) -> Step:
        if self.kind is None:
            raise Unserved(self.refusals[REPLAYED])
        with _setting_up(survey.device):
            step = self._steps.pop(batch, None) or self._build(self.kind, model, survey, batch)
            step.cache_shapes[:] = self._cache_shapes
            if survey.device.type == "cuda" and not step.is_captured:
                with Calls.gate:
                    if Calls.count == 1:
                        step.capture()
        if step.is_captured or self.kind == FUSED:  # any other would keep the model's layers alive
            self._steps[batch] = step
        if len(self._steps) > _MOST_STEPS:
            self._steps.popitem(last=False)
        return step

    def _choose(self, model: Any, survey: Survey) -> None:
        # LLM.int8 rounds its inputs, which magnifies small differences as 16 bits do.
        is_coarse = dtype_of(model) != torch.float32 or any(
            q._layout.is_llm_int8 or getattr(module, "compute_dtype", None) in _16_BITS
            for (module, _), q in survey.weights.items()
        )
        for kind in (FUSED, REPLAYED):
            try:
                step = self._build(kind, model, survey, checks.ROWS)
                if isinstance(step, FusedStep):
                    checks.check_fused(model, step, cache_name(model), is_coarse)
                else:
                    checks.check_replayed(model, step, cache_name(model), is_coarse)
            except OUT_OF_MEMORY:
                raise
            except Exception as error:  # whatever transformers has changed, it only costs speed
                self.refusals[kind] = reason_of(error)
            else:
                self.kind, self._cache_shapes = kind, list(step.cache_shapes)
                self.left_to_pytorch = getattr(step, "left_to_pytorch", [])
                return

    def _build(self, kind: str, model: Any, survey: Survey, batch: int) -> Step:
        program = Program(survey.device, dtype_of(model))
        if kind == FUSED:
            return FusedStep(model, survey, program, batch, self.windows)
        return ReplayedStep(model, program, batch, self.windows, cache_name(model))


def dtype_of(model: Any) -> torch.dtype:
    """Of its activations."""
    embedding = model.get_input_embeddings()
    dtype: torch.dtype = getattr(embedding, "dtype", None) or embedding.weight.dtype
    return dtype


def cache_name(model: Any) -> str:
    """transformers renamed this argument."""
    names = inspect.signature(model.forward).parameters
    return "cache" if "cache" in names else "past_key_values"


@contextlib.contextmanager
def _setting_up(device: torch.device) -> Iterator[None]:
    """Buffers made under inference mode could not be written by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
