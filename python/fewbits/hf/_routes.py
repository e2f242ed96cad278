"""What the methods that `_takeover` wraps do. Each first gets the original, and its class."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from transformers.integrations.peft import maybe_load_adapters
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from fewbits import _selection
from fewbits._containers import keys, published
from fewbits._containers.published.recipe import Settings, unserved
from fewbits._errors import FormatError, UnsupportedError
from fewbits._files import models
from fewbits._files.folder import NAMED_WEIGHTS
from fewbits._files.gguf_file import UnknownKindError
from fewbits._files.gguf_reader import GgufCheckpoint
from fewbits._files.reader import Checkpoint
from fewbits._selection.saved import recipe_of_bitsandbytes
from fewbits.hf import _gguf, _hub, _takeover
from fewbits.hf._config import METHOD, FewbitsConfig
from fewbits.hf._published import Reader

Original = Callable[..., Any]

_OF_AUTO_CLASSES = ("_from_auto", "_from_pipeline", "_commit_hash", "trust_remote_code")
_OF_TOKENIZERS = (*_OF_AUTO_CLASSES, *_hub.OPTIONS, "gguf_file", "config", "use_fast")
_OF_MODELS = ("quantization_config", "dtype", "torch_dtype", *_OF_AUTO_CLASSES, *_hub.OPTIONS)


def _or_transformers(ours: Callable[[], Any], theirs: Callable[[], Any], is_gguf: bool) -> Any:
    """`install` breaks no load that transformers could do by itself.

    Its reader of GGUF has some architectures and tokenizers that fewbits lacks, but skips the
    settings that it does not know, so it is given only files of those kinds.
    """
    try:
        return ours()
    except UnknownKindError as error:
        refusal: Exception = error
    except (FormatError, ValueError) as error:
        if is_gguf or _takeover.is_asked_for():
            raise
        refusal = error.with_traceback(None)  # whose frames may hold half a model
    try:
        result = theirs()
    except Exception as error:  # of many kinds, such as a package that is missing
        kind = ValueError if isinstance(refusal, ValueError) else FormatError
        raise kind(f"{refusal}. transformers cannot read it either: {error}") from error
    if not isinstance(result, tuple) or not isinstance(result[0], dict):  # a model follows a config
        warnings.warn(f"{refusal}. transformers' own reader took its place", stacklevel=1)
    return result


def config_dict(original: Original, cls: Any, name: Any, **options: Any) -> Any:
    theirs = functools.partial(original, name, **options)
    if not options.get("gguf_file"):
        return theirs()
    path = _hub.gguf(name, options["gguf_file"], _hub.options_in(options))

    def ours() -> Any:
        (file := GgufCheckpoint(path)).close()
        taken = (*_OF_AUTO_CLASSES, *_hub.OPTIONS)
        return file.config, {key: value for key, value in options.items() if key not in taken}

    return _or_transformers(ours, theirs, is_gguf=True)


def tokenizer(original: Original, cls: Any, name: Any, *inputs: Any, **options: Any) -> Any:
    theirs = functools.partial(original, name, *inputs, **options)
    if not options.get("gguf_file"):
        return theirs()
    path = _hub.gguf(name, options["gguf_file"], _hub.options_in(options))
    own = {key: value for key, value in options.items() if key not in _OF_TOKENIZERS}
    ours = functools.partial(_gguf.tokenizer, path, **{"name_or_path": str(name)} | own)
    return _or_transformers(ours, theirs, is_gguf=True)


def model(original: Original, cls: Any, name: Any, *arguments: Any, **given: Any) -> Any:
    theirs = functools.partial(original, name, *arguments, **given)
    is_gguf = bool(given.get("gguf_file"))
    if name is None and not is_gguf:
        return theirs()
    adapter, base, hub, adapter_options = resolved(name, given)
    try:
        config, options = configured(cls.config_class or transformers.AutoConfig, base, given | hub)
    except (OSError, ValueError):
        if is_gguf:
            raise
        return theirs()  # which explains it, or manages without
    stated = {"quant_method": "gguf"} if is_gguf else models.settings_of(config.to_dict(), None)
    settings = stated or _hub.older_settings(str(base), hub)
    if not settings or (method := published.method_of(settings)) == METHOD:
        return theirs()

    def ours() -> Any:
        try:
            published.checked(settings)  # before gigabytes are downloaded
        except FormatError as error:
            raise type(error)(f"{base}: {error}") from None
        if method == "bitsandbytes" and not _has_experts_one_by_one(base, hub, options):
            if _is_for_the_stand_in() or _method_asked(options, method) != method:
                return theirs()
            if _activations_asked(options) is None:
                options.pop("quantization_config", None)  # as transformers ignores it
            return original(name, *arguments, config=_translated(config, settings), **options)
        with _opened(base, hub, options, settings) as checkpoint:
            if isinstance(checkpoint, GgufCheckpoint):
                _gguf.add_defaults(checkpoint, config, options)
            elif not stated and not published.strays(checkpoint.entries):
                return theirs()  # floats, beside another tool's file that was left behind
            result = _load(
                original, cls, arguments, options, config, checkpoint, settings, str(base)
            )
        if adapter is not None:
            loaded = result[0] if isinstance(result, tuple) else result
            loaded.load_adapter(adapter, given.get("adapter_name"), adapter_kwargs=adapter_options)
        return result

    # Where transformers does not know the method, it ignores it and gives a wrong model.
    said = "gguf" if is_gguf else stated and stated.get("quant_method", method)
    if not isinstance(said, str) or said not in AUTO_QUANTIZER_MAPPING:
        return ours()
    if method in (*published.METHODS, *published.OWN_METHODS):
        whole = functools.partial(_wholly, theirs, bool(given.get("output_loading_info")))
        return _or_transformers(ours, whole, is_gguf)
    try:
        return theirs()
    except ImportError as error:
        advice = f"It reads bitsandbytes, {', '.join(published.METHODS)}: use one of those"
        refusal = unserved(f"the quant_method {method!r}, which {name} has", advice)
        raise FormatError(f"{refusal}. Or let transformers load it: {error}") from error


def _wholly(load: Callable[..., Any], with_info: bool) -> Any:
    """transformers only logs it when it has understood too little of a checkpoint."""
    loaded, info = load(output_loading_info=True)
    if info["missing_keys"] and info["unexpected_keys"]:
        raise FormatError(f"it would give {min(info['missing_keys'])!r} random values")
    return (loaded, info) if with_info else loaded


def resolved(name: Any, given: Mapping[str, Any]) -> tuple[Any, Any, Any, Any]:
    """Any adapter that `name` holds, the model under it, and the options for fetching each."""
    hub: Any = _hub.options_in(given)
    adapter, base, adapter_options = maybe_load_adapters(
        name, hub.copy(), **(given.get("adapter_kwargs") or {})
    )
    return adapter, base, hub | ({"revision": None} if base != name else {}), adapter_options


def _opened(name: Any, hub: Any, options: dict[str, Any], settings: Settings) -> Checkpoint:
    if file := options.pop("gguf_file", None):
        return GgufCheckpoint(_hub.gguf(name, file, hub))
    stem = settings.get("model_file_base_name")
    path = _hub.weights(str(name), hub, options.pop("variant", None), stem)
    with contextlib.suppress(OSError):
        stored = transformers.GenerationConfig.from_pretrained(name, **hub)
        options["generation_config"] = options.get("generation_config") or stored
    return Checkpoint(path)


def _has_experts_one_by_one(name: Any, hub: Any, options: Mapping[str, Any]) -> bool:
    """Or a quantized router, as transformers 4 saved a mixture, whose layers were all linear."""
    try:
        path = _hub.weights(str(name), hub, options.get("variant"), None)
    except (OSError, UnsupportedError):  # pickles, which transformers reads
        return False
    with Checkpoint(path) as checkpoint:
        layers = [key.removesuffix(".weight") for key in keys.quantized_names(checkpoint)]
        is_mixture = any(map(_selection.is_expert, checkpoint))
    is_routed = is_mixture and any(layer.endswith((".gate", ".router")) for layer in layers)
    return is_routed or any(re.search(r"\.experts\.(\w+\.)?\d+(\.|$)", layer) for layer in layers)


def _is_for_the_stand_in() -> bool:
    finder = sys.modules.get("fewbits.compat._finder")
    return bool(finder and finder.is_installed()) and not _takeover.is_asked_for()


def _asked(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The caller's quantization_config. Its `to_dict` may leave out the options for loading."""
    asked = options.get("quantization_config") or {}
    return asked if isinstance(asked, Mapping) else vars(asked)


def _activations_asked(options: Mapping[str, Any]) -> str | None:
    """If the caller's quantization_config asks for nothing else."""
    asked = options.get("quantization_config")
    return asked.activations if isinstance(asked, FewbitsConfig) and asked._only_rounds else None


def _method_asked(options: Mapping[str, Any], default: str) -> str:
    method = _asked(options).get("quant_method") or default
    if _activations_asked(options):
        return default
    return published.method_of({"quant_method": getattr(method, "value", method)})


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


def _translated(config: Any, saved: Settings) -> Any:
    """With fewbits as the method of a checkpoint of bitsandbytes'."""
    recipe = recipe_of_bitsandbytes(saved)
    if recipe is None:
        raise FormatError("the quantization_config sets neither load_in_4bit nor load_in_8bit")
    settings = {"quant_method": METHOD, "exemptions": saved.get("llm_int8_skip_modules")}
    for name in ("format", "storage", "nested", "threshold"):
        settings[name] = getattr(recipe, name)
    config.quantization_config = settings
    return config


def _language_model(cls: Any, config: Any, text: Mapping[str, Any]) -> tuple[Any, Any]:
    """The class and config for a checkpoint that has left out the towers."""
    library: Any = transformers
    known = library.MODEL_FOR_CAUSAL_LM_MAPPING if cls.can_generate() else library.MODEL_MAPPING
    inner = library.CONFIG_MAPPING[text["model_type"]].from_dict(dict(text))
    if type(inner) not in known:
        raise unserved(f"a {config.model_type} without its towers, as it has no class for text")
    inner._attn_implementation = config._attn_implementation
    return known[type(inner)], inner


def _load(
    original: Original,
    cls: Any,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    config: Any,
    checkpoint: Checkpoint,
    settings: Settings,
    name: str,
) -> Any:
    """To transformers, this is a state_dict that fewbits quantizes as it loads."""
    method = published.method_of(settings)
    whole = config.to_dict()
    source = models.Model(checkpoint, whole, settings)
    if source.config is not None and source.config is not whole:
        cls, config = _language_model(cls, config, source.config)
        original = cls.from_pretrained
    reader = Reader(source, name, options.get("key_mapping"))
    for holder in (config, config.get_text_config()):
        for key in models.SETTINGS_KEYS:
            vars(holder).pop(key, None)
    wanted, choices = _method_asked(options, method), {**settings, **_asked(options)}
    activations = _activations_asked(options)
    asked = options.pop("quantization_config", None)
    if source.recipes and wanted not in (method, *published.METHODS):
        raise ValueError(
            f"from_pretrained: {name} is already quantized, by {method}, and would lose more if "
            "it were quantized again: leave quantization_config out"
        )
    if source.recipes:
        options["quantization_config"] = FewbitsConfig._of_published(
            method, reader.bits, reader, activations
        )
    else:  # a GGUF file of floats
        reader.state_dict |= {key: reader.floats(key) for key in source}
        options["quantization_config"] = None if wanted == method and not activations else asked
    if (options.get("dtype") or options.get("torch_dtype") or "auto") == "auto":
        options["dtype"] = config.dtype or source.dtype.name
    options.pop("adapter_kwargs", None)
    vars(config).pop(NAMED_WEIGHTS, None)  # they have been found, and it may be only a guard
    result = original(None, *arguments, config=config, state_dict=reader.state_dict, **options)
    loaded = result[0] if isinstance(result, tuple) else result
    for module in loaded.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.name_or_path = module.config.name_or_path = name
    if source.recipes and (choices.get("dequantize") or choices.get("run_compressed") is False):
        loaded.dequantize()
    return result
