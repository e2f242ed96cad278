"""Loading a model through fewbits, whoever quantized it."""

from __future__ import annotations

import os
from typing import Any

import transformers

from fewbits._files import gguf_reader
from fewbits._files.folder import CONFIG
from fewbits._files.gguf_file import is_gguf
from fewbits.hf import _draft_layers, _quantizer, _routes, _takeover  # noqa: F401 (they register)


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    gguf_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """`model_class.from_pretrained`, except that fewbits serves a quantized checkpoint, packed.

    That may be bitsandbytes', or in any format that docs/published.md lists.

    Args:
        name: A folder, a name on the Hugging Face Hub, or the path of a GGUF file. An adapter's
            folder gives its base model with the adapter on it.
        model_class: By default, the class that the checkpoint was saved from. With AutoTokenizer,
            a GGUF file gives its tokenizer and chat template. With a model of diffusers, `name`
            may be a single file.
        gguf_file: The GGUF file in `name` to read. Any shard names the whole model.
        **options: Those of transformers' `from_pretrained`.

    Returns:
        The model, or what else `model_class` loads.

    Raises:
        FormatError: The checkpoint is damaged, disagrees with its config, or has a layout or GGUF
            architecture that fewbits does not read.
        ValueError: The checkpoint names no class, or `options` would quantize it a second time.

    Examples:
        >>> model = fb.hf.from_pretrained("smol-int4")
        >>> type(model.model.layers[0].mlp.up_proj).__name__
        'QuantizedLinear'
    """
    if hasattr(model_class, "from_single_file") and os.path.isfile(name):
        with _takeover.serving():
            return model_class.from_single_file(os.fspath(name), **options)
    if gguf_file is None and (path := _lone_gguf(os.fspath(name))):
        name, gguf_file = os.path.split(os.path.abspath(path))
    if gguf_file is not None:
        options["gguf_file"] = gguf_file
    with _takeover.serving():
        return (model_class or _class_of(name, options)).from_pretrained(name, **options)


def _class_of(name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """That of the checkpoint, or of an adapter's base."""
    _, base, hub, _ = _routes.resolved(name, options)
    config, _ = _routes.configured(transformers.AutoConfig, base, options | hub)
    for kind in config.architectures or ():
        if hasattr(transformers, kind):
            return getattr(transformers, kind)
    raise ValueError(
        f"from_pretrained: {name} names no class of transformers: pass model_class, such as "
        "AutoModelForCausalLM"
    )


def _lone_gguf(path: str) -> str | None:
    """The file itself, or the one in a folder that has no other model."""
    if os.path.isdir(path) and not os.path.lexists(os.path.join(path, CONFIG)):
        return gguf_reader.find(path)
    return path if os.path.isfile(path) and is_gguf(path) else None
