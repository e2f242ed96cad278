"""What a GGUF file's vocabulary means for generation: where it stops, and what it never says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

PREFIX = "tokenizer.ggml."
END_ROLES = ("eos", "eot", "eom")

# Files name few of the tokens that end a turn. llama.cpp knows the others by these texts.
_DEEPSEEK = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "</s>"}
_ENDS |= {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>"}
_ENDS |= {"<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", _DEEPSEEK}
_ENDS |= {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["}
# These end the filling-in of code. Their texts count only if the file names no such token.
_CODE_ENDS = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
_FLINT_ENDS = {"<|user|>", "<|observation|>"}
_WATCHED = _ENDS.union(_FLINT_ENDS, *_CODE_ENDS.values())


def named(metadata: Mapping[str, Any], role: str, count: int) -> int | None:
    number = metadata.get(f"{PREFIX}{role}_token_id")
    return number if type(number) is int and 0 <= number < count else None


def stops(metadata: Mapping[str, Any], count: int) -> list[int]:
    """All the tokens on which llama.cpp ends a turn. The file's own `eos` is first."""
    tokens = metadata.get(f"{PREFIX}tokens")
    listed = enumerate(tokens[:count] if isinstance(tokens, list) else ())
    ids = {text: n for n, text in listed if isinstance(text, str) and text in _WATCHED}
    ends = _ENDS | (_FLINT_ENDS if str(metadata.get(f"{PREFIX}pre")) == "flint" else set())
    found = [named(metadata, role, count) for role in END_ROLES]
    found += (number for text, number in ids.items() if text in ends)
    for role, texts in _CODE_ENDS.items():
        number = named(metadata, role, count)
        found += [n for text, n in ids.items() if text in texts] if number is None else [number]
    ordinary: set[int | None] = {None}
    has_calls = bool(ids.keys() & {"<|call|>", "<|calls|>"})
    if has_calls and ids.keys() & {"<|return|>", "<|flush|>"}:  # there it only ends a message
        ordinary.add(ids.get("<|end|>"))
    if "<|tool_response>" in ids:  # Gemma 4 has it as HTML
        ordinary.add(ids.get("</s>"))
    return [n for n in dict.fromkeys(found) if n is not None and n not in ordinary]


def generation(metadata: Mapping[str, Any], count: int) -> dict[str, Any]:
    ids = metadata.get(f"{PREFIX}suppress_tokens")
    if ids is None:
        return {}
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
        raise ValueError(f"{PREFIX}suppress_tokens must be an array of integers")
    return {"suppress_tokens": [number for number in ids.tolist() if 0 <= number < count]}
