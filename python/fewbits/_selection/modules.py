"""The rules, applied to the modules of a PyTorch model."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from fewbits import _direct_reads
from fewbits._selection.recipe import Recipe
from fewbits._selection.rules import Candidate, Rules


def is_linear(module: object) -> bool:
    # A subclass may compute something else, and nn.MultiheadAttention reads the weight of its own.
    kind = type(module)
    is_known = kind.__name__ in ("Conv1D", "FalconLinear")
    return kind is sys.modules["torch"].nn.Linear or (
        is_known and kind.__module__.startswith("transformers.")
    )


def vocabulary_weights(model: Any) -> dict[str, set[str]]:
    """A transformers model's token embeddings and head, with all the names that each is tied to."""
    try:
        modules = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):  # it takes no tokens
        return {}
    wanted = {id(getattr(module, "weight", None)) for module in modules}
    parameters = model.named_parameters(remove_duplicate=False)
    groups = {name: {name} for name, each in parameters if id(each) in wanted and each.ndim == 2}
    # While transformers loads a model it has yet to tie its weights.
    for twin, owner in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if twin in groups or owner in groups:
            group = groups.get(twin, {twin}) | groups.get(owner, {owner})
            groups |= dict.fromkeys(sorted(group), group)
    return groups


def needed_as_floats(model: Any) -> list[str]:
    listings = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    return [pattern for listing in listings for pattern in getattr(model, listing, None) or ()]


def choose_weights(
    model: Any, names: Iterable[str], skip: Sequence[str], recipe: Recipe, **choices: Any
) -> list[str]:
    """Those of a model's parameters that are to be quantized. `choices` are fields of Rules."""
    is_published = hasattr(model, "save_pretrained") and hasattr(model, "config")
    rules = Rules(
        skip,
        read_directly=_direct_reads.patterns_to_keep(model, recipe.is_llm_int8),
        needed_as_floats=needed_as_floats(model),
        trusts_names=is_published,
        **choices,
    )
    head = getattr(model, "get_output_embeddings", lambda: None)()
    # transformers puts all the heads outside the base model.
    body = set(getattr(model, "base_model", model).modules() if is_published else model.modules())
    owners = collections.Counter(id(p) for each in model.modules() for p in each.parameters(False))
    # While transformers loads a model it has yet to tie its weights.
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    parameters, refused = {}, set()
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        parameter = getattr(module, attribute)
        parameters[name] = id(parameter)
        is_to_be_tied = parameter.is_meta and (name in ties or name in ties.values())
        weight = Candidate(
            name,
            tuple(parameter.shape),
            is_head=module is head or module not in body,
            is_tied=is_to_be_tied or owners[id(parameter)] != 1,
        )
        if rules.reason_to_keep(weight):
            refused.add(id(parameter))  # under each of its names
    return [name for name, parameter in parameters.items() if parameter not in refused]
