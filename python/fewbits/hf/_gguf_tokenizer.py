"""The tokenizer and chat template in a GGUF file's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from tokenizers import (  # type: ignore[import-untyped, unused-ignore]
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE  # type: ignore[import-untyped, unused-ignore]

from fewbits._containers.published.recipe import unserved
from fewbits._errors import FormatError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # kinds of token
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_MAX_PIECE = 256  # characters of a SentencePiece token that merges can make
_ADVICE = "Load the tokenizer from the original model instead"

# GGUF only names how text is cut into words. These are the patterns of the models' own tokenizers.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}"
_CASED = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_TEKKEN = rf"{_CASED}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}"
_O200K = rf"{_CASED}{_ENDINGS}?|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_BLANKS}"
_SPLITS = {
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    **dict.fromkeys(("tekken", "pixtral"), (_TEKKEN,)),
    "gpt-4o": (_O200K,),
}


def tokenizer_of(path: str, metadata: Mapping[str, Any], **options: Any) -> Any:
    """`options` are those of transformers' tokenizers, and override the file."""
    fields = {
        key.removeprefix("tokenizer.ggml."): value
        for key, value in metadata.items()
        if key.startswith("tokenizer.ggml.")
    }
    try:
        backend, stored = _build(fields)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    templates = {
        key.partition("chat_template")[2][1:] or "default": value
        for key, value in metadata.items()
        if f"{key}.".startswith("tokenizer.chat_template.") and isinstance(value, str)
    }
    if templates:
        stored["chat_template"] = templates["default"] if [*templates] == ["default"] else templates
    length = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    stored |= {"model_max_length": length} if type(length) is int else {}
    kind: Any = transformers.TokenizersBackend
    return kind(tokenizer_object=backend, **stored | options)


def _build(fields: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    model = str(fields.get("model", "none"))
    if model not in ("gpt2", "llama"):
        raise unserved(f"the tokenizer {model!r}", _ADVICE)
    tokens = _strings(fields, "tokens")
    kinds = _numbers(fields, "token_type", len(tokens), _NORMAL)
    named = {
        f"{role}_token": tokens[number]
        for role, name in _ROLES.items()
        if type(number := fields.get(f"{name}_token_id")) is int and 0 <= number < len(tokens)
    }
    ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
    if model == "gpt2":
        backend, starts = _byte_level(fields, ids)
    else:
        unknown = next((t for t, kind in zip(tokens, kinds, strict=True) if kind == _UNKNOWN), None)
        scores = _numbers(fields, "scores", len(tokens), 0)
        backend, starts = _sentencepiece(fields, ids, scores, unknown), True
    backend.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
        ]
    )
    ends = {
        role: (role, ids[named[f"{role}_token"]], named[f"{role}_token"])
        for role, default in (("bos", starts), ("eos", False))
        if f"{role}_token" in named and fields.get(f"add_{role}_token", default) is True
    }

    def framed(sequence: str) -> list[str]:
        return [*["bos"] * ("bos" in ends), sequence, *["eos"] * ("eos" in ends)]

    backend.post_processor = processors.TemplateProcessing(
        single=framed("$A"),
        pair=[*framed("$A"), *framed("$B")],
        special_tokens=[{"id": r, "ids": [n], "tokens": [t]} for r, n, t in ends.values()],
    )
    return backend, named


def _strings(fields: Mapping[str, Any], name: str) -> list[str]:
    items = fields.get(name, [])
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise FormatError(f"tokenizer.ggml.{name} must be an array of strings")
    return items


def _numbers(fields: Mapping[str, Any], name: str, count: int, default: int) -> list[Any]:
    items = fields.get(name, np.full(count, default))
    if not isinstance(items, np.ndarray) or len(items) != count:
        raise FormatError(f"tokenizer.ggml.{name} must have a number for each of {count} tokens")
    return list(items.tolist())


def _byte_level(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """Also whether a text starts with a token of its own, where the file does not say."""
    name = str(fields.get("pre"))
    if name not in _SPLITS:
        raise unserved(f"the pre-tokenizer {name!r}", _ADVICE)
    merges: list[Any] = [tuple(merge.split(" ")) for merge in _strings(fields, "merges")]
    for pair in merges:
        if len(pair) != 2 or not all(piece in ids for piece in (*pair, "".join(pair))):
            raise FormatError(f"the merge {' '.join(pair)!r:.80} is not of the file's tokens")
    is_tiktoken = _SPLITS[name][0] in (_LLAMA3, _TEKKEN) and name != "smaug-bpe"
    backend = Tokenizer(BPE(ids, merges, ignore_merges=is_tiktoken or name == "gpt-4o"))
    if _SPLITS[name] == (_QWEN2,):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, is_tiktoken


def _sentencepiece(
    fields: Mapping[str, Any], ids: dict[str, int], scores: list[float], unknown: str | None
) -> Any:
    """It merges whichever neighbours make the token with the best score, and that is a BPE."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: (-scores[ids[token]], ids[token]))
        for cut in range(1, len(token) if len(token) <= _MAX_PIECE else 0)
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    is_prefixed = fields.get("add_space_prefix", True) is True
    spaces = [normalizers.Prepend(_SPACE)] * is_prefixed + [normalizers.Replace(" ", _SPACE)]
    backend.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * is_prefixed)
    return backend
