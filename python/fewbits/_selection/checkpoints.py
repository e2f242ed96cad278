"""The rules, applied to the tensors of a checkpoint. Nothing here imports PyTorch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fewbits import _direct_reads
from fewbits._files.reader import Entry
from fewbits._selection import names
from fewbits._selection.rules import EXPERTS, Candidate, Rules

NOT_MATRICES = "norms, biases and others that are not a layer's matrix"

_FLOATS = ("F32", "F16", "BF16")

# The models built of Conv1D, a linear layer that stores its weight as (in, out).
_CONV1D_MODELS = {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")

# Layers that transformers will not load quantized, by model type.
_FLOAT_LAYERS = {
    "compressor": {"deepseek_v4"},
}
# Models whose stored weights transformers splits as it loads them, which codes do not allow.
_SPLIT_MODELS = {
    *("gte", "hrm_text", "jina_embeddings_v3", "lara_mini", "llama4", "llama4_text"),
    *("nemo_speechlm", "nomic_bert", "param2moe", "sarvam_moe"),
}
# Models with linear layers of their own kind, which transformers never quantizes.
_CLOSED_MODELS = {"falcon", "ibert"}


def _settings(config: object, key: str) -> Iterator[Any]:
    """The key's values in a config and in those of its parts."""
    if isinstance(config, dict):
        for name, value in config.items():
            yield from [value] if name == key else _settings(value, key)


class Architecture:
    """What a config of transformers or diffusers, if there is one, says about its tensors."""

    def __init__(self, config: Mapping[str, Any] | None) -> None:
        self.types = {kind for kind in _settings(config, "model_type") if isinstance(kind, str)}
        if config and "_diffusers_version" in config:
            self.types.add("diffusers")
        self._is_multimodal = any(_settings(config, "vision_config")) or any(
            _settings(config, "audio_config")
        )
        self._vocabularies = {n for n in _settings(config, "vocab_size") if isinstance(n, int)}

    def require_loadable(self) -> None:
        for kind in sorted(self.types & (_SPLIT_MODELS | _CLOSED_MODELS)):
            advice = "; fewbits.hf can quantize it as it loads" if kind in _SPLIT_MODELS else ""
            raise ValueError(f"transformers could not load a converted {kind} model{advice}")

    def is_transposed(self, name: str) -> bool:
        layer = name.removesuffix(".weight").rpartition(".")[2]
        return layer in _CONV1D_LAYERS and bool(self.types & _CONV1D_MODELS)

    def is_in_a_tower(self, name: str) -> bool:
        """Whether it serves a language model's other inputs."""
        return self._is_multimodal and names.is_in_a_tower(name)

    def is_vocabulary(self, name: str, entry: Entry) -> bool:
        """Whether it is a table of tokens, or the head that scores them."""
        layer, _, last = name.rpartition(".")
        is_named = last == "weight" and (names.is_head(layer) or names.is_embedding(layer))
        if not is_named or len(entry.shape) != 2:
            return False
        return entry.shape[0] in self._vocabularies or not (
            self._vocabularies or "diffusers" in self.types
        )

    def rules(self, skip: Sequence[str], embeddings: bool, experts: bool) -> Rules:
        listed = [pattern for pattern, types in _FLOAT_LAYERS.items() if self.types & types]
        return Rules(
            skip,
            embeddings,
            experts or not self.types,
            _direct_reads.listed(self.types),
            listed,
            has_repeated_layers=bool(self.types),
        )

    def reason_to_keep(self, name: str, entry: Entry, rules: Rules, stacks: bool) -> str | None:
        """Why the tensor stays as it is, or None if it is to be quantized."""
        last, rank = name.rpartition(".")[2], len(entry.shape)
        if names.is_expert(name) and rank > 1 and not rules.experts:
            return EXPERTS
        is_stack = stacks and names.is_expert(name) and rank == 3 and "bias" not in last
        if not is_stack and (rank != 2 or last != "weight"):
            return NOT_MATRICES
        if entry.dtype not in _FLOATS:
            return f"of dtype {entry.dtype}"
        return rules.reason_to_keep(Candidate(name, entry.shape, self.is_vocabulary(name, entry)))
