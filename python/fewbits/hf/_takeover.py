"""Wraps transformers' `from_pretrained` methods, so that published formats come to fewbits.

The wrappers change nothing unless `install` was called, or a `serving` block is open.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import transformers

_NAME = "pretrained_model_name_or_path"

_installed = threading.Event()
_serving = contextvars.ContextVar("serving", default=False)
_lock = threading.Lock()


def install() -> None:
    """Makes transformers' own `from_pretrained` load every published format, still packed.

    It serves models, the configs and tokenizers of GGUF files, and diffusers' `from_single_file`.
    It holds for the rest of the process, and may be called again. Models in floats load as before,
    and so, after a warning, does whatever fewbits refuses but transformers can load.

    Examples:
        >>> from transformers import AutoModelForCausalLM
        >>> fb.hf.install()
        >>> model = AutoModelForCausalLM.from_pretrained("smol-int4")
    """
    _wrap_all()
    _installed.set()


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """As `install`, for this thread and block."""
    _wrap_all()
    token = _serving.set(True)
    try:
        yield
    finally:
        _serving.reset(token)


def is_active() -> bool:
    return _installed.is_set() or _serving.get()


def is_asked_for() -> bool:
    """Whether the caller named fewbits for this load, rather than installed it for all."""
    return _serving.get()


def _wrap_all() -> None:
    methods = (
        (transformers.PreTrainedModel, "from_pretrained", "model"),
        (transformers.PreTrainedConfig, "get_config_dict", "config_dict"),
        (transformers.AutoTokenizer, "from_pretrained", "tokenizer"),
        (transformers.PreTrainedTokenizerBase, "from_pretrained", "tokenizer"),
    )
    with _lock:
        for owner, method, route in methods:
            original = vars(owner)[method].__func__
            if not hasattr(original, "_fewbits_route"):
                setattr(owner, method, classmethod(_wrapped(original, route)))


def wrap_single_files(module: Any) -> None:
    """For diffusers' module, once it is imported. FewbitsConfig needs this without `install`."""
    original = vars(module.FromOriginalModelMixin)["from_single_file"].__func__

    @functools.wraps(original)
    def wrapper(cls: Any, *arguments: Any, **options: Any) -> Any:
        load = importlib.import_module("fewbits.hf._single_file").load
        return load(functools.partial(original, cls), cls, *arguments, **options)

    module.FromOriginalModelMixin.from_single_file = classmethod(wrapper)


def _wrapped(original: Callable[..., Any], route: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(cls: Any, *arguments: Any, **options: Any) -> Any:
        if not is_active() or not (arguments or _NAME in options):
            return original(cls, *arguments, **options)
        if not arguments:
            arguments = (options.pop(_NAME),)
        # Not imported sooner, as `fewbits run` installs this while transformers is being imported.
        routes = importlib.import_module("fewbits.hf._routes")
        return getattr(routes, route)(functools.partial(original, cls), cls, *arguments, **options)

    vars(wrapper)["_fewbits_route"] = route
    return wrapper
