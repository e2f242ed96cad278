"""What `fewbits quantize` does for the trellis codes that it writes as EXL3."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fewbits import _selection
from fewbits._arrays import HostArray
from fewbits._containers.published import exl3_writer as container
from fewbits._convert import compressed
from fewbits._convert.weights import Survey, Weight
from fewbits._tensor import QuantizedTensor

# transformers by itself would skip the quant_method, and make the weights up.
GUARD = "this is EXL3, so load it with fewbits.hf.from_pretrained or exllamav3"

has_rate = container.has_rate


def holds(survey: Survey) -> bool:
    """It has only linear layers. A head that serves as the table of embeddings too is not one."""
    for weight in survey.weights:
        if not compressed.has_matrices(weight) or not container.has_shape(*_matrix_of(weight)):
            return False
        if weight.is_vocabulary and not (_is_head(weight) and survey.keeps_a_table):
            return False
    return True


def _matrix_of(weight: Weight) -> tuple[int, int]:
    *_, rows, cols = weight.shape
    return rows // len(weight.members[0]) if weight.members else rows, cols


def nbytes(weight: Weight, rate: float) -> int:
    count = sum(map(len, weight.members)) or 1
    return count * container.nbytes(*_matrix_of(weight), rate)


def _is_head(weight: Weight) -> bool:
    return weight.is_vocabulary and _selection.is_head(weight.name.removesuffix(".weight"))


def tensors(weight: Weight, q: QuantizedTensor) -> dict[str, HostArray]:
    return {
        key: array
        for name, matrix in compressed.matrices(weight, q).items()
        for key, array in container.encode(name, matrix._layout, matrix._parts).items()
    }


def settings(weights: Sequence[Weight], recipes: Mapping[str, _selection.Recipe]) -> dict[str, Any]:
    head = next((recipes[weight.name].rate for weight in weights if _is_head(weight)), None)
    counts = {weight.name: math.prod(weight.shape) for weight in weights if not _is_head(weight)}
    bits = sum(recipes[name].rate * count for name, count in counts.items())
    return container.settings(bits / max(sum(counts.values()), 1), head)
