"""Which layers of a model are quantized, and how: for quantize_model, fewbits.hf and the command.

The first two judge a model's modules, and the command judges a checkpoint's tensors. Nothing here
imports PyTorch.
"""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fewbits import _direct_reads
from fewbits._files.reader import Entry
from fewbits._formats.catalog import CATALOG, GGUF_BITS
from fewbits._formats.layout import BLOCK_STEP, FORMATS, FOUR_BIT, default_blocksize

MODEL_FORMATS = tuple(format for format in FORMATS if format != "dynamic8")  # of quantize_model
MIXED_VERSION = 3  # of a saved config whose weights may be any matrices, each in its own format

EXPERTS = "experts, which bitsandbytes cannot load quantized (fewbits.hf can: see --experts)"
NOT_MATRICES = "norms, biases and others that are not a layer's matrix"

LAYER_CHOICES = ("format", "blocksize", "nested", "symmetric")

_FLOATS = ("F32", "F16", "BF16")
_SMALLEST_SIDE = 8
_MIXED_INT8_BLOCK = 128

_EMBEDDING = re.compile(
    r".*emb(ed(ding)?s?)?([_\d].*)?|w[tp]e|shared|.*relative_attention_bias|.*codebook.*"
)
_ROUTER = re.compile(r"(.*\.)?(\w*router(\..*)?|gate|shared_expert_gate|gate\.wg)")
_EXPERT = re.compile(r"(.*\.)?experts(\..*)?")
_TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|speech|multi_modal|connector)[._]")
_HEADS = (
    *("lm_head", "embed_out", "proj_out", "output_projection", "vocab_projector", "cls"),
    *("vocab_transform", "predictions", "generator_lm_head", "classifier", "pre_classifier"),
    *("classification_head", "score", "qa_outputs", "pooler", "head", "decoder"),
    *("lm_loss", "pred_layer", "predictions.decoder"),
)
_ADAPTERS = ("lora_*", "modules_to_save")  # which are there to be trained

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


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the chosen layers are quantized and run. Dtypes are named."""

    format: str = "nf4"
    nested: bool = False
    method: str = "absmax"
    blocksize: int | None = None
    threshold: float = 6.0
    compute_dtype: str | None = None
    storage: str = "uint8"  # the dtype that 4-bit codes pose as
    symmetric: bool = True

    @property
    def is_bitsandbytes(self) -> bool:
        """Whether its layers are bitsandbytes' classes, and not QuantizedLinear."""
        return self.format in FOUR_BIT or (self.format == "int8" and not self.blocksize)

    @property
    def bits(self) -> int:
        return CATALOG[self.format].bits

    @property
    def is_fitted(self) -> bool:
        """Whether calibration chooses its codes. In 8 bits there is too little to gain."""
        return GGUF_BITS.get(self.format, [self.bits])[0] < 8

    def in_a_mix(self) -> Recipe:
        """For a model that is not bitsandbytes'. It has no LLM.int8, and searches where it can."""
        size = self.blocksize or (_MIXED_INT8_BLOCK if self.format == "int8" else None)
        method = self.method if self.bits == 4 else "absmax"
        return dataclasses.replace(self, blocksize=size, method=method)

    def to_choices(self) -> dict[str, Any]:
        """The arguments of FewbitsConfig that decide a weight's layout."""
        return {name: getattr(self, name) for name in LAYER_CHOICES}

    def options(self, cols: int) -> dict[str, Any]:
        """Those of `quantize` that follow the format, for a weight of so many columns."""
        size = self.blocksize
        if self.format == "int8" and size == cols and cols % (2 * BLOCK_STEP) == 0:
            size = cols // 2  # a whole row would mean LLM.int8, which quantizes x too
        same = ("nested", "method", "symmetric")
        return {"blocksize": size} | {name: getattr(self, name) for name in same}

    def announce_blocks(self, widths: Iterable[int]) -> None:
        """Warns once if the default block does not divide the rows of some weights."""
        usual = CATALOG[self.format].blocksize
        sizes = {cols: default_blocksize(self.format, cols) for cols in sorted(set(widths))}
        changes = [f"{size} where K is {cols}" for cols, size in sizes.items() if size != usual]
        if changes and not self.blocksize:
            warnings.warn(
                f"fewbits: {self.format}'s block of {usual} does not divide every layer's K, so "
                f"blocksize is {', and '.join(changes)}",
                stacklevel=3,
            )

    def to_settings(self, dtype: str, floats: Sequence[str]) -> dict[str, Any]:
        """What transformers' BitsAndBytesConfig saves, for a model whose floats have `dtype`."""
        four_bit = self.format in FOUR_BIT
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": four_bit,
            "load_in_8bit": not four_bit,
            "bnb_4bit_quant_type": self.format if four_bit else "fp4",
            "bnb_4bit_use_double_quant": self.nested,
            "bnb_4bit_compute_dtype": self.compute_dtype or dtype,
            "bnb_4bit_quant_storage": self.storage,
            "llm_int8_threshold": self.threshold,
            "llm_int8_has_fp16_weight": False,
            "llm_int8_enable_fp32_cpu_offload": False,
            "llm_int8_skip_modules": list(floats),
        }

    @staticmethod
    def from_settings(settings: object) -> Recipe | None:
        """The inverse, unchecked. None unless they are bitsandbytes'."""
        if not isinstance(settings, Mapping):
            return None
        if settings.get("load_in_4bit"):
            return Recipe(
                settings.get("bnb_4bit_quant_type", "fp4"),
                settings.get("bnb_4bit_use_double_quant", False),
                compute_dtype=settings.get("bnb_4bit_compute_dtype"),
                storage=settings.get("bnb_4bit_quant_storage", "uint8"),
            )
        if settings.get("load_in_8bit"):
            return Recipe("int8", threshold=settings.get("llm_int8_threshold", Recipe.threshold))
        return None


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, which may have wildcards, is a dotted run of the name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def is_head(layer: str) -> bool:
    steps = layer.split(".")
    is_repeated = any(step.isdigit() for step in steps)
    return "lm_head" in layer or (not is_repeated and (steps[-1] in _HEADS or "pooler" in steps))


def is_expert(name: str) -> bool:
    return bool(_EXPERT.fullmatch(name.rpartition(".")[0]))


def is_embedding(layer: str) -> bool:
    named = [step for step in layer.split(".") if not step.isdigit()]
    return bool(named and _EMBEDDING.fullmatch(named[-1]))


def recipe_for(
    names: Collection[str], usual: Recipe, layers: Mapping[str, Mapping[str, Any]]
) -> Recipe:
    """For a weight in a mix. The last pattern of `layers` that matches any of its names decides."""
    for pattern in reversed(list(layers)):
        if any(matches(name, pattern) for name in names):
            return dataclasses.replace(usual, **layers[pattern]).in_a_mix()
    return usual.in_a_mix()


def vocabulary_weights(model: Any) -> dict[str, set[str]]:
    """A transformers model's token embeddings and head, with all the names that each is tied to."""
    try:
        modules = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):  # it takes no tokens
        return {}
    wanted = {id(getattr(module, "weight", None)) for module in modules}
    parameters = model.named_parameters(remove_duplicate=False)
    groups = {name: {name} for name, each in parameters if id(each) in wanted and each.ndim == 2}
    # While transformers loads a model it has yet to tie its weights.
    for twin, owner in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if twin in groups or owner in groups:
            group = groups.get(twin, {twin}) | groups.get(owner, {owner})
            groups |= dict.fromkeys(sorted(group), group)
    return groups


def is_router(layer: str) -> bool:
    return bool(_ROUTER.fullmatch(layer))


def unmatched(patterns: Iterable[str], names: Collection[str]) -> str | None:
    """The first pattern that matches no name, which is most likely misspelt."""
    return next((p for p in patterns if not any(matches(name, p) for name in names)), None)


def is_linear(module: object) -> bool:
    # A subclass may compute something else, and nn.MultiheadAttention reads the weight of its own.
    kind = type(module)
    is_known = kind.__name__ in ("Conv1D", "FalconLinear")
    return kind is sys.modules["torch"].nn.Linear or (
        is_known and kind.__module__.startswith("transformers.")
    )


def choose_weights(
    model: Any,
    names: Iterable[str],
    skip: Sequence[str],
    recipe: Recipe,
    *,
    by_default: bool,
    body_only: bool,
) -> list[str]:
    """Those of a model's parameters that are to be quantized.

    Tied ones never are, nor adapters, nor the weights that transformers' code reads itself,
    since bitsandbytes may be what loads them.

    Args:
        by_default: Also keep the output head, and what transformers keeps in float32.
        body_only: Also keep routers, every other head, and all else outside the base model.
    """
    llm_int8 = recipe.format == "int8" and recipe.is_bitsandbytes
    patterns = [*skip, *_ADAPTERS, *_direct_reads.patterns_to_keep(model, llm_int8)]
    kept = set()
    if by_default:
        kept.add(getattr(model, "get_output_embeddings", lambda: None)())
        for listing in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            patterns += getattr(model, listing, None) or ()
    if body_only:
        kept |= set(model.modules()) - set(model.base_model.modules())
    owners = collections.Counter(id(p) for each in model.modules() for p in each.parameters(False))
    # While transformers loads a model it has yet to tie its weights.
    ties = (getattr(model, "all_tied_weights_keys", None) or {}) if body_only else {}
    tied, parameters, refused = {*ties, *ties.values()}, {}, set()
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        parameter = parameters[name] = id(getattr(module, attribute))
        if (
            module in kept
            or name in tied
            or owners[parameter] != 1
            or (body_only and (is_head(path) or is_router(path)))
            or any(matches(name, pattern) for pattern in patterns)
        ):
            refused.add(parameter)  # under each of its names
    return [name for name, parameter in parameters.items() if parameter not in refused]


def _settings(config: object, key: str) -> Iterator[Any]:
    """The key's values in a config and in those of its parts."""
    if isinstance(config, dict):
        for name, value in config.items():
            yield from [value] if name == key else _settings(value, key)


class Architecture:
    """What a transformers config, if there is one, says about a checkpoint's tensors.

    transformers turns every nn.Linear that the config does not exempt into a quantized layer. So
    keeping a weight as floats is always safe, provided that it is listed: doubtful ones are kept.
    """

    def __init__(self, config: Mapping[str, Any] | None) -> None:
        self.types = {kind for kind in _settings(config, "model_type") if isinstance(kind, str)}
        if config and "_diffusers_version" in config:
            self.types.add("diffusers")
        self._is_multimodal = any(_settings(config, "vision_config")) or any(
            _settings(config, "audio_config")
        )
        self._vocabularies = {n for n in _settings(config, "vocab_size") if isinstance(n, int)}
        self._read_directly = _direct_reads.listed(self.types)

    def require_loadable(self) -> None:
        for kind in sorted(self.types & (_SPLIT_MODELS | _CLOSED_MODELS)):
            advice = "; fewbits.hf can quantize it as it loads" if kind in _SPLIT_MODELS else ""
            raise ValueError(f"transformers could not load a converted {kind} model{advice}")

    def is_transposed(self, name: str) -> bool:
        layer = name.removesuffix(".weight").rpartition(".")[2]
        return layer in _CONV1D_LAYERS and bool(self.types & _CONV1D_MODELS)

    def is_in_a_tower(self, name: str) -> bool:
        """Whether it serves a language model's other inputs."""
        return self._is_multimodal and bool(_TOWER.search(name))

    def is_vocabulary(self, name: str, entry: Entry) -> bool:
        """Whether it is a table of tokens, or the head that scores them."""
        layer, _, last = name.rpartition(".")
        is_named = last == "weight" and (is_head(layer) or is_embedding(layer))
        if not is_named or len(entry.shape) != 2:
            return False
        return entry.shape[0] in self._vocabularies or not self._vocabularies

    def reason_to_keep(
        self, name: str, entry: Entry, skip: Sequence[str], *, embeddings: bool, experts: bool
    ) -> str | None:
        """Why the tensor stays as it is, or None if it is to be quantized."""
        layer, _, last = name.rpartition(".")
        steps = layer.split(".")
        if is_expert(name) and self.types and len(entry.shape) > 1 and not experts:
            return EXPERTS
        is_stack = experts and is_expert(name) and len(entry.shape) == 3 and "bias" not in last
        if not is_stack and (len(entry.shape) != 2 or last != "weight"):
            return NOT_MATRICES
        if entry.dtype not in _FLOATS:
            return f"of dtype {entry.dtype}"
        for pattern in skip:
            if matches(name, pattern):
                return f"matching --skip {pattern}"
        if any(matches(name, pattern) for pattern in _ADAPTERS):
            return "adapters"
        is_wanted = embeddings and self.is_vocabulary(name, entry)
        if is_head(layer) and not is_wanted:
            return "output heads"
        if is_embedding(layer) and not is_wanted:
            return "embeddings"
        if is_router(layer):
            return "routers"
        if min(entry.shape[-2:]) < _SMALLEST_SIDE:
            return "too small to gain"
        if self.types and not is_wanted and not any(step.isdigit() for step in steps):
            return "outside the repeated layers"
        for pattern, types in _FLOAT_LAYERS.items():
            if self.types & types and matches(name, pattern):
                return "layers that transformers needs as floats"
        if any(matches(name, pattern) for pattern in self._read_directly):
            return "layers whose weight the model reads itself"
        return None


def exemptions(kept: Iterable[str], quantized: Collection[str]) -> list[str]:
    """`llm_int8_skip_modules` for these layers.

    transformers may add, drop or rename the start of a name, and compares both ends of it with
    each entry. So an entry is the shortest ending that no quantized layer's name contains. Heads
    are listed even if absent, since they may be tied, or be added for another task.
    """
    taken = "\n".join(quantized)
    entries = [head for head in _HEADS if head not in taken]
    for layer in kept:
        entries.append(_ending(layer, taken) or rf"(\w+\.)?{re.escape(layer)}$")
        if "." in entries[-1]:
            entries += _for_transformers_4(layer, taken)
    return sorted(set(entries))


def _ending(layer: str, taken: str) -> str | None:
    steps = layer.split(".")
    endings = (".".join(steps[i:]) for i in reversed(range(len(steps))))
    usable = (e for e in endings if re.fullmatch(r"[\w.]*[a-zA-Z][\w.]*", e) and e not in taken)
    return next(usable, None)


def _for_transformers_4(layer: str, taken: str) -> list[str]:
    """It matches no ending: only a part of a parent's name, a last name, or a whole name."""
    parent, _, last = layer.rpartition(".")
    if ending := _ending(parent, taken):
        return [ending]
    word = re.escape(last)
    if last.isidentifier() and not re.search(rf"{word}(\.|$)|^(\w+\.)?{word}", taken, re.MULTILINE):
        return [last]
    if not _ending(layer, taken):
        return []
    names = (layer, layer.partition(".")[2], f"model.{layer}", f"transformer.{layer}")
    return [name for name in names if name not in taken]
