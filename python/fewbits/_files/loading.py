"""`load_model`: all the weights of a published model, with no framework."""

from __future__ import annotations

import os
from typing import Any

from fewbits._arrays import Array
from fewbits._files import tensors
from fewbits._files.models import Model, open_checkpoint


def load_model(
    path: str | os.PathLike[str], *, device: str = "cpu", like: Array | None = None
) -> dict[str, Any]:
    """Reads a model in any format that docs/published.md lists, with its weights still packed.

    Codes are moved into fewbits' order on `device`, a weight at a time. No value changes.

    Args:
        path: A model's folder, or a GGUF file. Any shard names the whole model.
        device: Where the weights go.
        like: As in `load`.

    Returns:
        The weights by transformers' names, such as "model.layers.0.mlp.up_proj.weight". Quantized
        ones are QuantizedTensors of shape (outputs, inputs), or (experts, outputs, inputs).

    Raises:
        FormatError: The model is damaged, disagrees with its config, or has a layout or GGUF
            architecture that fewbits does not read.
        OSError: A file could not be read.

    Examples:
        >>> weights = fb.load_model("smol-int4")
        >>> weights["model.layers.0.mlp.up_proj.weight"].format
        'int4'
    """
    path = tensors.checked_path("load_model: path", path)
    device, adapter = tensors.destination("load_model", device, like)
    with open_checkpoint(path) as checkpoint:
        model = Model.of(checkpoint, path if os.path.isdir(path) else os.path.dirname(path))
        if model is None:
            return tensors.read_all("load_model", checkpoint, device, adapter)
        return {name: model.read(name, device, adapter) for name in model}
