"""Which layers of a model are quantized, and how: for quantize_model, fewbits.hf and the command.

names        what a layer's name says of its role
rules        the one list of rules for which weights stay as floats
modules      those rules on a PyTorch model
checkpoints  and on a checkpoint's tensors
recipe       how the chosen layers are quantized
saved        the quantization_config that says so
"""

from fewbits._selection.checkpoints import NOT_MATRICES, Architecture
from fewbits._selection.modules import (
    choose_weights,
    is_linear,
    needed_as_floats,
    vocabulary_weights,
)
from fewbits._selection.names import (
    is_embedding,
    is_expert,
    is_head,
    is_repeated,
    is_router,
    matches,
    unmatched,
)
from fewbits._selection.recipe import LAYER_CHOICES, Recipe, checked_recipe, recipe_for

__all__ = [
    "LAYER_CHOICES",
    "NOT_MATRICES",
    "Architecture",
    "Recipe",
    "checked_recipe",
    "choose_weights",
    "is_embedding",
    "is_expert",
    "is_head",
    "is_linear",
    "is_repeated",
    "is_router",
    "matches",
    "needed_as_floats",
    "recipe_for",
    "unmatched",
    "vocabulary_weights",
]
