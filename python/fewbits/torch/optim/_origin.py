"""Tells which rule saved a state dict, so that moments of another meaning are refused.

bitsandbytes numbers every rule's moments alike, and records no name. Nor can one be added, as
torch.distributed.checkpoint would then miss that key in older checkpoints. So this goes by the
saved group's options.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from fewbits._errors import FormatError
from fewbits.optim._rules import FAMILIES, Rule

# Options that only one rule has. None stands for a rule that fewbits lacks.
_MARKS = {
    "ns_steps": None,  # Muon
    "amsgrad": Rule.ADAM,
    "t_alpha": Rule.ADAM,
    "nesterov": Rule.SGD,
    "centered": Rule.RMSPROP,
    "lr_decay": Rule.ADAGRAD,
}
# A second beta is a decay from here up. Below, it is SGD's dampening or is unused.
_LEAST_DECAY = 0.5


def _by_values(group: Mapping[str, Any], has_two_moments: bool) -> set[Rule]:
    """bitsandbytes' rules of one moment differ only in what they put in `betas` and `eps`."""
    betas = group.get("betas")
    if not isinstance(betas, (tuple, list)) or not all(isinstance(b, numbers.Real) for b in betas):
        return set(Rule)
    if len(betas) != 2:
        return {Rule.ADEMAMIX}
    if not group.get("eps"):
        return {Rule.LION if betas[1] >= _LEAST_DECAY else Rule.SGD}
    if betas[1] >= _LEAST_DECAY:
        return {Rule.ADAM} if has_two_moments else {Rule.ADAM, Rule.RMSPROP}
    return {Rule.RMSPROP if betas[0] else Rule.ADAGRAD}


def require_same_rule(
    family: str, own: Mapping[str, Any], saved: Mapping[str, Any], has_two_moments: bool
) -> None:
    rule = FAMILIES[family].rule
    found: set[Rule | None] = {*_by_values(saved, has_two_moments)}
    # A mark that this optimizer's own group has too may be an option of a subclass.
    marks = [
        mark for key, mark in _MARKS.items() if key in saved and (mark is rule or key not in own)
    ]
    if marks and found != {Rule.ADEMAMIX}:
        found = {marks[0]}
    elif found == _by_values(own, has_two_moments) and not has_two_moments:
        return  # unusual values, but this optimizer was made with the like
    if rule not in found:
        names = " or ".join(sorted(each.name.lower() for each in found if each is not None))
        raise FormatError(
            f"this is not a state of {family}: its options are those of "
            f"{names or 'another rule'}, whose moments mean something else. Load it into the "
            "optimizer that saved it, or start with fresh state"
        )
