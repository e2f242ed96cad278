"""What a layer's name says of its role."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable

_EMBEDDING = re.compile(
    r".*emb(ed(ding)?s?)?([_\d].*)?|w[tp]e|shared|.*relative_attention_bias|.*codebook.*"
)
_ROUTER = re.compile(r"(.*\.)?(\w*router(\..*)?|gate|shared_expert_gate|gate\.wg)")
_EXPERT = re.compile(r"(.*\.)?experts(\..*)?")
_TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|speech|multi_modal|connector)[._]")
HEADS = (
    *("lm_head", "embed_out", "proj_out", "output_projection", "vocab_projector", "cls"),
    *("vocab_transform", "predictions", "generator_lm_head", "classifier", "pre_classifier"),
    *("classification_head", "score", "qa_outputs", "pooler", "head", "decoder"),
    *("lm_loss", "pred_layer", "predictions.decoder"),
)


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, which may have wildcards, is a dotted run of the name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def is_head(layer: str) -> bool:
    steps = layer.split(".")
    return "lm_head" in layer or (
        not is_repeated(layer) and (steps[-1] in HEADS or "pooler" in steps)
    )


def is_expert(name: str) -> bool:
    return bool(_EXPERT.fullmatch(name.rpartition(".")[0]))


def is_embedding(layer: str) -> bool:
    named = [step for step in layer.split(".") if not step.isdigit()]
    return bool(named and _EMBEDDING.fullmatch(named[-1]))


def is_router(layer: str) -> bool:
    return bool(_ROUTER.fullmatch(layer))


def unmatched(patterns: Iterable[str], names: Collection[str]) -> str | None:
    """The first pattern that matches no name, which is most likely misspelt."""
    return next((p for p in patterns if not any(matches(name, p) for name in names)), None)


def is_repeated(name: str) -> bool:
    """Whether it lies in one of a model's numbered layers."""
    return any(step.isdigit() for step in name.split("."))


def is_in_a_tower(name: str) -> bool:
    """Whether it serves a multimodal model's images or sound."""
    return bool(_TOWER.search(name))
