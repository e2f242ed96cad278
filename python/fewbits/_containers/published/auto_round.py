"""AutoRound's own config, whose tensors are GPTQ's or AWQ's."""

from __future__ import annotations

from fewbits._containers.published.recipe import Settings, unserved
from fewbits._containers.published.settings import overrides_in, require_known

_V1 = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
_AWQ = {"quant_method": "awq"}
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), _V1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _V2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}
_OF_A_LAYER = ("bits", "group_size", "sym")


def _packing(settings: Settings) -> str:
    """Before there was a packing_format, `backend` named the packing and then the kernel."""
    if packing := settings.get("packing_format"):
        return str(packing)
    steps = str(settings.get("backend")).split(":")
    if steps[0] == "auto_round":
        return next(
            (name for step in steps if (name := f"auto_round:{step}") in _PACKINGS), steps[0]
        )
    return "auto_round:awq" if steps[0] == "awq" else "auto_round:gptq"


def translated(settings: Settings) -> Settings:
    """In the terms of GPTQ or AWQ."""
    if (packing := _packing(settings)) not in _PACKINGS:
        advice = "Export the model as auto_round, auto_gptq, auto_awq or llm_compressor"
        raise unserved(f"AutoRound's packing_format {packing!r}", advice)
    require_known("AutoRound", settings, (*_OF_A_LAYER, "packing_format", "extra_config"))
    layers = settings.get("extra_config")
    for group in (settings, *overrides_in(layers)):
        if not str(group.get("data_type", "int")).startswith("int") and group.get("bits") not in (
            16,
            32,
        ):
            raise unserved(f"AutoRound's data_type {group['data_type']!r}, only int")
    kept = {name: settings[name] for name in _OF_A_LAYER if name in settings}
    return kept | {"dynamic": layers} | _PACKINGS[packing]
