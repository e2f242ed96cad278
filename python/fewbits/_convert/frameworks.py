"""A config's model without its weights, as transformers builds it. Only that imports PyTorch."""

from __future__ import annotations

import importlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewbits._errors import FewbitsError
from fewbits._files.folder import CONFIG


def build(config: Mapping[str, Any], is_causal: bool = False) -> Any:
    """Code that comes with a model is never run. `is_causal` is for a config that names no class.

    Raises:
        ImportError: There is no transformers 5.
        FewbitsError: It cannot build the model.
    """
    importlib.import_module("transformers.core_model_loading")
    torch, library = map(importlib.import_module, ("torch", "transformers"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG).write_text(json.dumps(config), "ascii")
            parsed = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        named = (getattr(library, str(name), None) for name in config.get("architectures") or ())
        auto = library.AutoModelForCausalLM if is_causal else library.AutoModel
        with torch.device("meta"):
            return (next(named, None) or auto.from_config)(parsed)
    except Exception as error:  # of many kinds, depending on which value is at fault
        raise FewbitsError(
            f"transformers cannot build the model of its {CONFIG}: {error}"
        ) from error


def skeleton_of(config: Mapping[str, Any] | None, is_causal: bool = False) -> Any:
    """None if transformers is absent, or does not know the model."""
    try:
        return build(config, is_causal) if config and "model_type" in config else None
    except (ImportError, FewbitsError):
        return None
