"""How far language models stray from a reference, on the first windows of a text."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fewbits._calibration import samples
from fewbits._convert import frameworks
from fewbits.hf._loading import from_pretrained
from fewbits.torch._activations import assign

_PREDICTORS = ("AutoModelForCausalLM", "AutoModelForMultimodalLM")


class Scores(NamedTuple):
    kl: float  # from the reference's distribution, in nats a token
    perplexity: float
    agreement: float  # the share of positions whose likeliest token is the reference's


def _class_for(name: str) -> Any:
    """The one that predicts the next token of a text."""
    library: Any = transformers
    config = from_pretrained(name, library.AutoConfig)
    for auto in () if config.is_encoder_decoder else _PREDICTORS:
        if type(config) in getattr(library, auto)._model_mapping:
            return getattr(library, auto)
    if (skeleton := frameworks.skeleton_of(config.to_dict())) is not None:
        samples.require_text(skeleton, "eval")
    raise ValueError(
        f"eval scores each next token, which a {config.model_type} model does not predict"
    )


class Judge:
    """Holds one model at a time, and the reference's log-probabilities."""

    def __init__(
        self,
        reference: str,
        text: str,
        shape: tuple[int, int],
        advance: Callable[[], object],
        activations: str | None = None,
        **options: Any,
    ) -> None:
        """`shape` is the windows and the tokens of each. `advance` is called after each window.

        The models that are scored, but not the reference, round their inputs to `activations`.
        """
        self._advance, self._activations, self._options = advance, activations, options
        _class_for(reference)
        ids = from_pretrained(reference, transformers.AutoTokenizer)(text, verbose=False).input_ids
        if len(ids) < (needed := shape[0] * shape[1]):
            raise ValueError(
                f"the text has {len(ids)} tokens but needs {needed}: give a longer one, or lower "
                "--windows or --length"
            )
        self._windows = torch.tensor(ids[:needed]).view(shape)
        self._exact = list(self._log_probabilities(reference, None))
        self.reference = self._scores(reference, iter(self._exact))

    def score(self, name: str) -> Scores:
        return self._scores(name, self._log_probabilities(name, self._activations))

    def _log_probabilities(self, name: str, activations: str | None) -> Iterator[Tensor]:
        gc.collect()  # the model before, which refers to itself
        model = from_pretrained(name, _class_for(name), **self._options)
        if activations:
            assign(name, model, activations)
        config, length = model.config.get_text_config(), self._windows.shape[1]
        if 0 < (longest := getattr(config, "max_position_embeddings", None) or 0) < length:
            raise ValueError(f"{name} takes {longest} tokens at most: lower --length from {length}")
        if self._windows.max() >= config.vocab_size:
            raise ValueError(f"{name} has {config.vocab_size} tokens, too few for the tokenizer's")
        for ids in self._windows:
            with torch.no_grad():
                logits = model(ids[None].to(model.device), use_cache=False).logits[0]
            yield logits.float().log_softmax(-1).cpu()
            self._advance()

    def _scores(self, name: str, found: Iterator[Tensor]) -> Scores:
        sums = torch.zeros(3, dtype=torch.float64)
        for q, p, ids in zip(found, self._exact, self._windows, strict=True):
            if q.shape != p.shape:
                raise ValueError(
                    f"{name} has {q.shape[1]} tokens but the reference has {p.shape[1]}: they must "
                    "be versions of one model"
                )
            sums[0] += (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1).mean()
            sums[1] -= q[:-1].gather(1, ids[1:, None]).mean()
            sums[2] += (p.argmax(-1) == q.argmax(-1)).float().mean()
        kl, loss, agreement = sums / len(self._windows)
        if not sums.isfinite().all():
            raise ValueError(f"{name} gave NaN or infinity: check it with `fewbits inspect`")
        return Scores(max(float(kl), 0), float(loss.clamp(max=700).exp()), float(agreement))
