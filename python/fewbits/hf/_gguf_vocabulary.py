"""A model's tokenizer, chat template and stop tokens, as the keys of a GGUF file."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from fewbits._calibration.samples import special_tokens
from fewbits._errors import FewbitsError
from fewbits._files import gguf_tokens, gguf_writer
from fewbits._files.gguf_tokens import PREFIX
from fewbits._files.text import read_json
from fewbits.hf import _gguf_tokenizer as reading
from fewbits.hf._gguf_tokenizer import SPACE, TEMPLATE, WORDS

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Gemma 4's special tokens that llama.cpp must show, for its parser of tool calls to see them.
_SHOWN = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "top_k": "top_k"}
# A text that any two of the known tokenizers cut differently.
_PROBE = (
    "It's 1234567 o'clock, DON'T you'll\tsay?!\n\nCamelCase HTTPServer x_y=3.14/2;/\n  if (a):\r\n"
    "    #b   na\u00efve cafe\u0301 \u0939\u093f\u0928\u094d\u0926\u0940 \u4f60\u597dabc\u3053 "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \U0001f999!\n the end  "
)


def tokenizer_in(folder: Path | None) -> Any:
    """None if the model comes without one."""
    if folder is None or not any((folder / name).exists() for name in _FILES):
        return None
    library: Any = transformers
    try:
        return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # of many kinds, depending on which file is at fault
        raise FewbitsError(
            f"transformers cannot load the tokenizer in {folder}: {error}"
        ) from error


def metadata_of(
    tokenizer: Any, folder: Path, config: Mapping[str, Any], name: str
) -> dict[str, Any]:
    """`config` is the text model's. The result is read back, and must give the same tokens."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refusal(f"it is a {type(tokenizer).__name__}, written in Python")
    backend, count = tokenizer.backend_tokenizer, config["vocab_size"]
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        raise _refusal(f"it is a {model['type']}")
    if max(model["vocab"].values(), default=0) >= count:
        raise _refusal(f"it has more tokens than the model's {count}")
    tokens, kinds = [f"[PAD{n}]" for n in range(count)], [reading.UNUSED] * count
    for token, number in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE.fullmatch(token)
        tokens[number], kinds[number] = token, reading.BYTE if is_byte else reading.NORMAL
    added = {n: token for n, token in tokenizer.added_tokens_decoder.items() if n < count}
    for number, token in added.items():
        tokens[number] = token.content
        if token.special and not _SHOWN.fullmatch(token.content):
            kinds[number] = (
                reading.UNKNOWN if token.content == model["unk_token"] else reading.CONTROL
            )
        elif SPACE not in token.content or not model["byte_fallback"]:  # else merges make it
            kinds[number] = reading.USER_DEFINED
    fields: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    special = next((token.content for token in added.values() if token.special), "")
    if model["byte_fallback"]:
        fields |= _pieces(tokenizer, model, tokens, special, config["model_type"])
    else:
        fields |= _bytes(backend, model, config["model_type"])
    fields |= _roles(tokenizer, count)
    if backend.normalizer and backend.normalizer.normalize_str("e\u0301") == "\u00e9":
        fields["normalizer.nfc"] = True
    elif fields.get("pre") in WORDS and WORDS[fields["pre"]].composed:
        fields["normalizer.nfc"] = False
    metadata = {PREFIX + key: gguf_writer.typed(value) for key, value in fields.items()}
    metadata["general.name"] = _name(name, config["model_type"], tokens, added)
    _require_alike(tokenizer, metadata, f"{_PROBE}a{special}b")
    return metadata | _generation(metadata, folder, config) | _templates(tokenizer, folder)


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"a GGUF file cannot hold this model's tokenizer: {reason}. Write a folder instead"
    )


def _bytes(backend: Any, model: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    def cut(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    own = cut(backend.pre_tokenizer)
    alike = [name for name, words in WORDS.items() if cut(reading.splitter(words)) == own]
    if not alike:
        raise _refusal(f"it cuts text into words as none of {', '.join(WORDS)} does")

    def suits(name: str) -> tuple[bool, bool]:
        is_glms = name == "glm4" and model_type.startswith("glm")
        return is_glms, WORDS[name].whole == model["ignore_merges"]

    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "pre": max(alike, key=suits), "merges": merges}


def _pieces(
    tokenizer: Any, model: Mapping[str, Any], tokens: list[str], special: str, model_type: str
) -> dict[str, Any]:
    """The earlier a merge makes a token, the better its score."""
    is_prefixed = tokenizer.tokenize("a")[0].startswith(SPACE)
    fields: dict[str, Any] = {"add_space_prefix": is_prefixed}
    if model_type.startswith("gemma4"):
        return fields | {"model": "gemma4", "merges": [" ".join(p) for p in model["merges"]]}
    ranks = {token: n for n, token in enumerate(dict.fromkeys(map("".join, model["merges"])))}
    if is_prefixed and special and not tokenizer.tokenize(f"{special}a")[1].startswith(SPACE):
        fields["metaspace.prepend_scheme"] = "first"
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return fields | {"model": "llama", "pre": "default", "scores": scores}


def _roles(tokenizer: Any, count: int) -> dict[str, Any]:
    ids = {name: getattr(tokenizer, f"{role}_token_id") for role, name in reading.ROLES.items()}
    fields: dict[str, Any] = {}
    for role, own in zip(("bos", "eos"), special_tokens(tokenizer), strict=True):
        if len(own) > 1:
            warnings.warn(
                f"fewbits: a GGUF file cannot have {tokenizer.decode(own)!r} added to every text. "
                "Only a chat template will add it",
                stacklevel=1,
            )
        fields[f"add_{role}_token"] = len(own) == 1
        ids[role] = own[0] if len(own) == 1 else ids[role]
    return fields | {
        f"{name}_token_id": n for name, n in ids.items() if n is not None and n < count
    }


def _name(name: str, model_type: str, tokens: list[str], added: Mapping[int, Any]) -> str:
    """llama.cpp lets special tokens take the spaces after them if the name has Phi-3 in it, and
    then fails unless the vocabulary is Phi-3's."""
    strips = any(token.rstrip for token in added.values())
    if model_type == "phi3" and strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {*tokens}:
        return name if reading.is_phi3(name) else f"{name} (Phi-3)"
    return re.sub(r"(?i)(phi)-?3", r"\1 3", name)


def _require_alike(tokenizer: Any, metadata: Mapping[str, Any], text: str) -> None:
    copy = reading.tokenizer_of("the tokenizer as written", metadata)
    own, found = (each.encode(text, add_special_tokens=False) for each in (tokenizer, copy))
    if own != found:
        at = next((n for n, (a, b) in enumerate(zip(own, found, strict=False)) if a != b), 0)
        raise _refusal(f"it would cut {tokenizer.decode(own[at : at + 4])!r} into other tokens")


def _generation(
    metadata: Mapping[str, Any], folder: Path, config: Mapping[str, Any]
) -> dict[str, Any]:
    """A file has three keys for the tokens that end a turn, besides those that llama.cpp knows."""
    path, count = folder / "generation_config.json", config["vocab_size"]
    settings = read_json(str(path)) if path.exists() else {}
    stated: Any = settings.get("eos_token_id", config.get("eos_token_id"))
    ends = [n for n in (stated if isinstance(stated, list) else [stated]) if n in range(count)]
    keys = [f"{PREFIX}{role}_token_id" for role in gguf_tokens.END_ROLES]
    pairs: dict[str, Any] = {} if keys[0] in metadata or not ends else {keys[0]: ends[0]}
    unknown = sorted({*ends} - {*gguf_tokens.stops({**metadata, **pairs}, count)})
    pairs |= dict(zip(keys[1:], unknown, strict=False))
    if lost := unknown[2:]:
        warnings.warn(f"fewbits: a GGUF file has no room for the stop tokens {lost}", stacklevel=1)
    if suppressed := settings.get("suppress_tokens"):
        pairs[f"{PREFIX}suppress_tokens"] = suppressed
    for name, key in _SAMPLING.items():
        if isinstance(value := settings.get(name), int | float):
            pairs[f"general.sampling.{key}"] = np.int32(value) if name == "top_k" else float(value)
    return pairs


def _templates(tokenizer: Any, folder: Path) -> dict[str, Any]:
    """A multimodal model may keep its own with its processor."""
    found, path = tokenizer.chat_template, folder / "chat_template.json"
    found = found or (read_json(str(path)).get("chat_template") if path.exists() else None)
    if not isinstance(found, dict):
        return {TEMPLATE: found} if isinstance(found, str) else {}
    others = [name for name in found if name != "default"]
    pairs = {f"{TEMPLATE}.{name}".removesuffix(".default"): text for name, text in found.items()}
    return pairs | ({f"{TEMPLATE}s": others} if others else {})
