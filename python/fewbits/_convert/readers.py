"""Which programs can load what `fewbits quantize` writes. It names no others."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fewbits import _selection
from fewbits._convert import compressed
from fewbits._convert.weights import Survey

_ONE_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight")
_MARLIN_GROUPS = (32, 64, 128)  # or a whole row


def objections(survey: Survey, recipe: _selection.Recipe) -> dict[str, str | None]:
    """Why each program could not load a checkpoint of compressed-tensors, if it could not."""
    blocks = {w.name: compressed.layout(w, recipe).blocksize for w in survey.weights}
    experts = [weight for weight in survey.weights if weight.members]
    of_both = None
    if experts and not recipe.symmetric:
        of_both = "it takes no experts with zero points"
    elif recipe.format == "int4" and len({blocks[weight.name] for weight in experts}) > 1:
        of_both = "it needs one --blocksize for all the experts"
    return {
        "vLLM": of_both or _of_vllm(survey, recipe, blocks),
        "transformers": of_both or _of_transformers(survey, recipe),
    }


def _of_vllm(survey: Survey, recipe: _selection.Recipe, blocks: Mapping[str, int]) -> str | None:
    for weight in survey.weights:
        block = blocks[weight.name]
        if recipe.format == "int4" and block not in (*_MARLIN_GROUPS, weight.shape[-1]):
            return f"its int4 kernels take blocks of 32, 64 or 128, and not of {block}"
        if split := [name for name in compressed.fused_with(weight.name) if name in survey.kept]:
            return f"it fuses {weight.name} with {split[0]}, which stays as floats"
    mixtures = {w.keys[0].rpartition(".experts.")[0] for w in survey.weights if w.members}
    if mixtures and recipe.format == "fp8":
        return "its experts in FP8 need activations in FP8 too"
    if any(k.rpartition(".experts.")[0] in mixtures for k in survey.kept if k.endswith(".weight")):
        return "it needs all of a layer's experts quantized"
    return None


def _of_transformers(survey: Survey, recipe: _selection.Recipe) -> str | None:
    if recipe.format.endswith("fp4") and survey.weights[0].dtype.name != "bfloat16":
        return f"it decodes FP4 to bfloat16, and the model is {survey.weights[0].dtype.name}"
    if recipe.format != "fp8" and any(_ONE_EXPERT.search(key) for key in survey.kept):
        return "it cannot stack experts that stay as floats beside packed layers. Pass --experts"
    if (skeleton := survey.known) is None:  # only its own model can tell more
        return None
    for key in (key for key in survey.kept if key.endswith(".weight")):
        step = skeleton.origins[skeleton.name_of(key)].converter
        if step and (recipe.format != "fp8" or len(step.target_patterns) > 1):
            return f"it rearranges {key} as it loads, which here it cannot do to floats"
    if not skeleton.starts_without(key for weight in survey.weights for key in weight.keys):
        return f"{type(skeleton.model).__name__} reads the weights of its layers as it starts"
    return None
