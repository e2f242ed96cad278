"""The one list of rules for which weights stay as floats, whoever asks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from fewbits._dtypes import Shape
from fewbits._selection import names

EXPERTS = "experts, which are quantized only with --experts"

_SMALLEST_SIDE = 8
_ADAPTERS = ("lora_*", "modules_to_save")  # which are there to be trained


class Candidate(NamedTuple):
    """A matrix or a stack of experts: a model's parameter, or a checkpoint's tensor."""

    name: str
    shape: Shape
    is_vocabulary: bool = False  # a table of tokens, or the head that scores them
    is_head: bool = False  # by the model's own account, whatever its name
    is_tied: bool = False


@dataclasses.dataclass(frozen=True)
class Rules:
    """Keeping a weight as floats is always safe, so doubtful ones are kept."""

    skip: Sequence[str] = ()
    embeddings: bool = False
    experts: bool = True
    # Patterns. The model reads these itself, and transformers needs those as floats.
    read_directly: Sequence[str] = ()
    needed_as_floats: Sequence[str] = ()
    # The rest holds only where the caller has not chosen otherwise.
    by_default: bool = True
    asked_for: Sequence[str] = ()  # patterns
    trusts_names: bool = True  # which a module of the user's own gives no ground for
    has_repeated_layers: bool = True  # as the models of transformers and diffusers do

    def reason_to_keep(self, weight: Candidate) -> str | None:
        """None if it is to be quantized."""
        name, layer = weight.name, weight.name.rpartition(".")[0]

        def matching(patterns: Sequence[str]) -> str | None:
            return next((pattern for pattern in patterns if names.matches(name, pattern)), None)

        is_wanted = self.embeddings and weight.is_vocabulary
        is_open = self.by_default and not is_wanted
        by_name = is_open and self.trusts_names
        is_unasked = by_name and not matching(self.asked_for)
        is_stack = len(weight.shape) == 3
        reasons = {
            EXPERTS: not self.experts and (is_stack or names.is_expert(name)),
            f"matching --skip {matching(self.skip)}": matching(self.skip) is not None,
            "adapters": matching(_ADAPTERS),
            "tied to another weight": weight.is_tied and not is_wanted,
            "output heads": (is_open and weight.is_head) or (by_name and names.is_head(layer)),
            "embeddings": is_unasked and names.is_embedding(layer),
            "routers": by_name and names.is_router(layer),
            "too small to gain": is_unasked and min(weight.shape[-2:]) < _SMALLEST_SIDE,
            "outside the repeated layers": (
                is_unasked and self.has_repeated_layers and not names.is_repeated(layer)
            ),
            "layers that transformers needs as floats": is_open and matching(self.needed_as_floats),
            "layers whose weight the model reads itself": matching(self.read_directly),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)
