"""What the methods that `_takeover` wraps do. Each first gets the original, and its class."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from transformers.integrations.peft import maybe_load_adapters
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from fewbits._containers import published
from fewbits._containers.published.recipe import Settings, unserved
from fewbits._errors import FormatError
from fewbits._files import models
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.reader import Checkpoint
from fewbits._selection import Recipe
from fewbits.hf import _gguf, _hub
from fewbits.hf._config import METHOD, FewbitsConfig
from fewbits.hf._published import Reader

Original = Callable[..., Any]

_OF_AUTO_CLASSES = ("_from_auto", "_from_pipeline", "_commit_hash", "trust_remote_code")
_OF_TOKENIZERS = (*_OF_AUTO_CLASSES, *_hub.OPTIONS, "gguf_file", "config", "use_fast")
_OF_MODELS = ("quantization_config", "dtype", "torch_dtype", *_OF_AUTO_CLASSES, *_hub.OPTIONS)


def config_dict(original: Original, cls: Any, name: Any, **options: Any) -> Any:
    if not options.get("gguf_file"):
        return original(name, **options)
    path = _hub.gguf(name, options["gguf_file"], _hub.options_in(options))

    def ours() -> Any:
        (file := GgufCheckpoint(path)).close()
        taken = (*_OF_AUTO_CLASSES, *_hub.OPTIONS)
        return file.config, {key: value for key, value in options.items() if key not in taken}

    return _gguf.or_else(ours, lambda: original(name, **options), warns=False)


def tokenizer(original: Original, cls: Any, name: Any, *inputs: Any, **options: Any) -> Any:
    if not options.get("gguf_file"):
        return original(name, *inputs, **options)
    path = _hub.gguf(name, options["gguf_file"], _hub.options_in(options))
    own = {key: value for key, value in options.items() if key not in _OF_TOKENIZERS}
    return _gguf.or_else(
        lambda: _gguf.tokenizer(path, **{"name_or_path": str(name)} | own),
        lambda: original(name, *inputs, **options),
    )


def model(original: Original, cls: Any, name: Any, *arguments: Any, **given: Any) -> Any:
    return _gguf.or_else(
        lambda: _model(original, cls, name, *arguments, **given),
        lambda: original(name, *arguments, **given),
    )


def _model(original: Original, cls: Any, name: Any, *arguments: Any, **given: Any) -> Any:
    if name is None and not given.get("gguf_file"):
        return original(name, *arguments, **given)
    hub: Any = _hub.options_in(given)
    adapter, base, adapter_options = maybe_load_adapters(
        name, hub.copy(), **(given.get("adapter_kwargs") or {})
    )
    if base != name:
        hub.pop("revision", None)
    try:
        config, options = configured(cls.config_class or transformers.AutoConfig, base, given | hub)
    except (OSError, ValueError):
        if given.get("gguf_file"):
            raise
        return original(name, *arguments, **given)  # which explains it, or manages without

    checkpoint: Checkpoint
    settings: Settings | None
    if file := options.pop("gguf_file", None):
        checkpoint, settings = GgufCheckpoint(_hub.gguf(base, file, hub)), {"quant_method": "gguf"}
        _gguf.add_defaults(checkpoint, config, options)
    else:
        settings = models.settings_of(config.to_dict(), None) or _hub.older_settings(str(base), hub)
        if not settings or published.method_of(settings) not in published.METHODS:
            return _unpublished(original, name, arguments, given, config, options, settings)
        try:
            published.checked(settings)  # before gigabytes are downloaded
        except FormatError as error:
            raise FormatError(f"{base}: {error}") from None
        stem = settings.get("model_file_base_name")
        checkpoint = Checkpoint(_hub.weights(str(base), hub, options.pop("variant", None), stem))
        with contextlib.suppress(OSError):
            stored = transformers.GenerationConfig.from_pretrained(base, **hub)
            options["generation_config"] = options.get("generation_config") or stored
    with checkpoint:
        result = _load(original, arguments, options, config, checkpoint, settings, str(base))
    if adapter is not None:
        loaded = result[0] if isinstance(result, tuple) else result
        loaded.load_adapter(adapter, given.get("adapter_name"), adapter_kwargs=adapter_options)
    return result


def configured(kind: Any, name: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config and the other options. As in from_pretrained, those that it knows override it."""
    options = dict(given)
    config = copy.deepcopy(options.pop("config", None))
    if isinstance(config, transformers.PreTrainedConfig):
        return config, options
    own = {key: value for key, value in options.items() if key not in _OF_MODELS}
    trust = {key: options[key] for key in ("trust_remote_code",) if key in options}
    config, unused = kind.from_pretrained(
        config or name,
        return_unused_kwargs=True,
        **_hub.options_in(options),
        **(trust if kind is transformers.AutoConfig else {}),
        **own,
    )
    kept = {key: value for key, value in options.items() if key in unused or key not in own}
    return config, kept | {key: options[key] for key in ("gguf_file",) if key in options}


def _unpublished(
    original: Original,
    name: Any,
    arguments: tuple[Any, ...],
    given: dict[str, Any],
    config: Any,
    options: dict[str, Any],
    settings: Settings | None,
) -> Any:
    """transformers loads it, unless it would ignore how the model is quantized."""
    method = published.method_of(settings) if settings else METHOD
    finder = sys.modules.get("fewbits.compat._finder")
    if method == "bitsandbytes":
        if not given.get("quantization_config") and not (finder and finder.is_installed()):
            return original(name, *arguments, config=translated(config), **options)
    elif method != METHOD:
        advice = f"It reads bitsandbytes, {', '.join(published.METHODS)}: use one of those"
        refusal = unserved(f"the quant_method {method!r}, which {name} has", advice)
        if method not in AUTO_QUANTIZER_MAPPING:
            raise refusal
        try:
            return original(name, *arguments, **given)
        except ImportError as error:
            raise FormatError(f"{refusal}. Or let transformers load it: {error}") from error
    return original(name, *arguments, **given)


def translated(config: Any) -> Any:
    """With fewbits as the method of a checkpoint of bitsandbytes'."""
    saved: Any = getattr(config, "quantization_config", None)
    recipe = Recipe.from_settings(saved)
    if recipe is None:
        return config
    settings = {"quant_method": METHOD, "exemptions": saved.get("llm_int8_skip_modules")}
    for name in ("format", "storage", "nested", "threshold"):
        settings[name] = getattr(recipe, name)
    config.quantization_config = settings
    return config


def _load(
    original: Original,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    config: Any,
    checkpoint: Checkpoint,
    settings: Settings,
    name: str,
) -> Any:
    """To transformers, this is a state_dict that fewbits quantizes as it loads."""
    method = published.method_of(settings)
    source = models.Model(checkpoint, config.to_dict(), settings)
    reader = Reader(source, name, options.get("key_mapping"))
    for holder in (config, config.get_text_config()):
        for key in models.SETTINGS_KEYS:
            vars(holder).pop(key, None)
    asked = options.pop("quantization_config", None)
    stated = asked.to_dict() if hasattr(asked, "to_dict") else asked or {}
    wanted = str(getattr(stated.get("quant_method"), "value", stated.get("quant_method") or method))
    if source.recipes and wanted not in published.METHODS:
        raise ValueError(
            f"from_pretrained: {name} is already quantized, by {method}, and would lose more if "
            "it were quantized again: leave quantization_config out"
        )
    if source.recipes:
        options["quantization_config"] = FewbitsConfig._of_published(method, reader.bits, reader)
    else:  # a GGUF file of floats
        reader.state_dict |= {key: reader.floats(key) for key in source}
        options["quantization_config"] = None if wanted == method else asked
    if (options.get("dtype") or options.get("torch_dtype") or "auto") == "auto":
        options["dtype"] = config.dtype or source.dtype.name
    options.pop("adapter_kwargs", None)
    result = original(None, *arguments, config=config, state_dict=reader.state_dict, **options)
    loaded = result[0] if isinstance(result, tuple) else result
    for module in loaded.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.name_or_path = module.config.name_or_path = name
    if source.recipes and stated.get("dequantize"):
        loaded.dequantize()
    return result
