"""The tokenizer and chat template in a GGUF file's metadata.

The patterns and merges are transformers'. Its builders are not used, as they add tokens that the
model lacks, and split text as GPT-2 does whenever they do not know a file's pre-tokenizer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import transformers
from tokenizers import (  # type: ignore[import-untyped, unused-ignore]
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
)
from tokenizers.models import BPE  # type: ignore[import-untyped, unused-ignore]
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from fewbits._containers.published.recipe import unserved
from fewbits._errors import FormatError
from fewbits._files import gguf_tokens
from fewbits._files.gguf_file import unknown
from fewbits._files.gguf_tokens import PREFIX

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # kinds of token
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
ROLES |= {"sep": "seperator", "cls": "cls", "mask": "mask"}  # GGUF's spelling
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEMPLATE = "tokenizer.chat_template"

_MAX_PIECE = 256  # characters of a SentencePiece token that merges can make
_ADVICE = "Load the tokenizer from the original model instead"
# They are about generation, or about kinds of tokenizer and input that have no part here.
_HARMLESS = {"suppress_tokens", "token_type_count", "add_sep_token", "scores", "merges", "pre"}


class Words(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges. A file only names it."""

    patterns: tuple[str, ...]  # then GPT-2's, if `as_gpt2`
    as_gpt2: bool = False
    whole: bool = False  # a word that is a token is not merged anew
    starts: bool = False  # a text starts with a token of its own, unless the file says otherwise
    composed: bool = False  # to NFC


_SPLIT = GGUF_PRE_TOKENIZER_SPLITS
_LLAMA3 = Words((_SPLIT["llama-bpe"],), whole=True, starts=True)
_QWEN2 = Words((_SPLIT["qwen2"],), composed=True)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_DEEPSEEK2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
# gpt-4o's, but that Chinese characters are words of their own, and a slash no end of a line.
_KIMI = r"\p{Han}+|" + _SPLIT["gpt-4o"].replace(r"\p{M}]", r"\p{M}&&\P{Han}]").replace("n/]", "n]")
# Each under the name that most builds of llama.cpp know. A file that is written gets one of these.
WORDS = {
    "llama-bpe": _LLAMA3,
    "glm4": _LLAMA3._replace(starts=False),
    "qwen2": _QWEN2,
    "qwen35": _QWEN2._replace(patterns=(_SPLIT["qwen35"],)),
    "tekken": _LLAMA3._replace(patterns=(_SPLIT["tekken"],)),
    "gpt-4o": Words((_SPLIT["gpt-4o"],), whole=True),
    "gpt-2": Words((), as_gpt2=True),
    "smollm": Words((r"\p{N}",), as_gpt2=True),
    "deepseek-v3": Words(_DEEPSEEK3),
    "deepseek-llm": Words(_DEEPSEEK2),
    "kimi-k2": Words((_KIMI,)),
    "smaug-bpe": Words(_LLAMA3.patterns),
}
_SYNONYMS = {
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"),
    "glm4": ("glm5",),
    "qwen2": ("deepseek-r1-qwen",),
    "tekken": ("pixtral",),
    "gpt-2": ("olmo", "phi-2", "gigachat"),
    "smollm": ("starcoder", "refact"),
    "smaug-bpe": ("chatglm-bpe",),
}
_ALL_WORDS = {name: Words((pattern,)) for name, pattern in _SPLIT.items()} | WORDS
_ALL_WORDS |= {other: WORDS[name] for name, others in _SYNONYMS.items() for other in others}


class _Fields:
    """The tokenizer's keys. It notes which were read."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self._read = metadata, set(_HARMLESS)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._metadata.get(PREFIX + name, default)

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise FormatError(f"{PREFIX}{name} must be true or false")
        return value

    def strings(self, name: str) -> list[str]:
        items = self.get(name, [])
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise FormatError(f"{PREFIX}{name} must be an array of strings")
        return items

    def numbers(self, name: str, count: int, default: int) -> list[Any]:
        items = self.get(name, np.full(count, default))
        if not isinstance(items, np.ndarray) or len(items) != count:
            raise FormatError(f"{PREFIX}{name} must have a number for each of {count} tokens")
        return list(items.tolist())

    def refuse_the_unread(self) -> None:
        """A flag that is off, or an empty table, changes nothing. Nor does a token's role."""
        for key, value in self._metadata.items():
            name = key.removeprefix(PREFIX)
            is_idle = value is False or (isinstance(value, np.ndarray | list) and not len(value))
            if name != key and not (name in self._read or name.endswith("_token_id") or is_idle):
                raise unserved(f"tokenizers whose {key:.100} is {value!r:.60}", _ADVICE)


def tokenizer_of(path: str, metadata: Mapping[str, Any], **options: Any) -> Any:
    """`options` are those of transformers' tokenizers, and override the file."""
    try:
        backend, stored = _build(_Fields(metadata), metadata, options)
    except FormatError as error:
        raise type(error)(f"{path}: {error}") from None
    templates = {
        key[len(TEMPLATE) + 1 :] or "default": value
        for key, value in metadata.items()
        if f"{key}.".startswith(f"{TEMPLATE}.") and isinstance(value, str)
    }
    if templates:
        stored["chat_template"] = templates["default"] if [*templates] == ["default"] else templates
    length = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    stored |= {"model_max_length": length} if type(length) is int else {}
    kind: Any = transformers.TokenizersBackend
    given = {name: value for name, value in options.items() if value is not None}
    return kind(tokenizer_object=backend, **stored | given)


def _build(
    fields: _Fields, metadata: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    model = str(fields.get("model", "none"))
    if model not in ("gpt2", "llama", "gemma4"):
        raise unknown(f"the tokenizer {model!r}", _ADVICE)
    tokens = fields.strings("tokens")
    kinds = fields.numbers("token_type", len(tokens), NORMAL)
    ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
    stored: dict[str, Any] = {
        f"{role}_token": tokens[number]
        for role, name in ROLES.items()
        if (number := gguf_tokens.named(metadata, name, len(tokens))) is not None
    }
    is_prefixed = fields.flag("add_space_prefix", model == "llama") and model != "gpt2"
    scheme = str(fields.get("metaspace.prepend_scheme", "always" if is_prefixed else "never"))
    if scheme not in ("never", *["always", "first"] * (model != "gpt2")):
        raise unserved(f"tokenizers whose metaspace.prepend_scheme is {scheme!r}", _ADVICE)
    is_prefixed, is_legacy = scheme != "never", options.get("legacy")
    if options.get("add_prefix_space") is not None:
        is_prefixed = bool(options["add_prefix_space"])
    if model == "gpt2":
        name = str(fields.get("pre"))
        if name not in _ALL_WORDS:
            raise unknown(f"the pre-tokenizer {name!r}", _ADVICE)
        words = _ALL_WORDS[name]
        backend = Tokenizer(BPE(ids, _merges(fields, ids), ignore_merges=words.whole))
        backend.pre_tokenizer, backend.decoder = splitter(words, is_prefixed), decoders.ByteLevel()
        steps: list[Any] = []
    else:
        words = Words((), starts=True)
        if model == "gemma4":
            merges = _merges(fields, ids)
        else:  # it joins whichever neighbours make the token with the best score, as a BPE does
            scores = dict(zip(tokens, fields.numbers("scores", len(tokens), 0), strict=True))
            merges = generate_merges(ids, scores, [t for t in tokens if len(t) > _MAX_PIECE])
        absent = next((t for t, kind in zip(tokens, kinds, strict=True) if kind == UNKNOWN), None)
        backend = Tokenizer(BPE(ids, merges, unk_token=absent, fuse_unk=True, byte_fallback=True))
        steps = _spaces(backend, is_prefixed, scheme != "first" if is_legacy is None else is_legacy)
    if fields.flag("normalizer.nfc", words.composed):
        steps.insert(0, normalizers.NFC())
    backend.normalizer = normalizers.Sequence(steps)
    backend.add_tokens(_added(tokens, kinds, is_phi3(str(metadata.get("general.name")))))
    for role, default in (("bos", words.starts), ("eos", False)):
        is_added = fields.flag(f"add_{role}_token", default)
        stored[f"add_{role}_token"] = is_added and f"{role}_token" in stored
    stored["clean_up_tokenization_spaces"] = fields.flag("clean_spaces", False)
    fields.refuse_the_unread()
    return backend, stored


def splitter(words: Words, is_prefixed: bool = False) -> Any:
    splits: list[Any] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns
    ]
    if is_prefixed:
        splits.insert(0, pre_tokenizers.Metaspace(" ", "always", split=False))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=words.as_gpt2)
    return pre_tokenizers.Sequence([*splits, as_bytes])


def _merges(fields: _Fields, ids: dict[str, int]) -> list[Any]:
    merges = [tuple(merge.split(" ")) for merge in fields.strings("merges")]
    for pair in merges:
        if len(pair) != 2 or not all(piece in ids for piece in (*pair, "".join(pair))):
            raise FormatError(f"the merge {' '.join(pair)!r:.80} is not of the file's tokens")
    return merges


def _spaces(backend: Any, is_prefixed: bool, is_legacy: bool) -> list[Any]:
    """Sets how SentencePiece's mark stands for spaces, and returns the normalizers that do it.

    llama.cpp puts one after each special token too, which transformers calls legacy.
    """
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * is_prefixed)
    if is_prefixed and not is_legacy:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        return []
    return [normalizers.Prepend(SPACE)] * is_prefixed + [normalizers.Replace(" ", SPACE)]


def is_phi3(name: str) -> bool:
    """Its special tokens take the spaces after them. No key says so: llama.cpp goes by the name."""
    return "phi-3" in name.lower() or "phi3" in name.lower()


def _added(tokens: list[str], kinds: list[int], strips: bool) -> list[Any]:
    return [
        AddedToken(
            token,
            special=kind != USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token
    ]
