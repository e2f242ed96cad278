"""A model's keys in a GGUF file, and the settings that translate them to a config and back."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from fewbits import _checks
from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import Tensors, unserved
from fewbits._errors import FormatError

Config = dict[str, Any]  # as config.json has it
# Without the architecture's prefix. A key that ends in ".weight" is a small tensor instead.
Pairs = dict[str, Any]

MAX_SIZE = 2**31

# They only describe the model, repeat a tensor's shape, or apply after the last layer.
_HARMLESS = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "pooling_type"}
_HARMLESS |= {f"{kind}feed_forward_length" for kind in ("", "expert_", "expert_shared_")}
# These mean nothing without a LayerNorm, YaRN or a tower, each of which other keys or tensors show.
_HARMLESS |= {"attention.layer_norm_epsilon", "rope.scaling.yarn_truncate"}
_HARMLESS |= {"rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"}
_OF_TOWERS = ("vision.", "audio.", "mm.")
# The value with which a key changes nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), (0,)),
    **dict.fromkeys(("attention.sliding_window", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("rope.scaling.alpha", "rope.scaling.yarn_log_multiplier"), (0,)),
    "leading_dense_block_count": (0,),
    "attention.rope_pattern": (True,),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale"), (0, 1)),
    **dict.fromkeys(("expert_weights_scale", "rope.scaling.factor"), (0, 1)),
    "attention.causal": (True,),
    "expert_weights_norm": (False,),
    "use_parallel_residual": (False,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.type": ("none",),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.section_order": ("tyxz",),
}
# Tools sign their files with keys outside the architecture's. Only these of them have an effect.
_OTHER_SETTINGS = ("prism.", "adapter.")


class Options:
    """The keys of one architecture. It notes which were read. One with no default is required."""

    def __init__(self, family: str, metadata: Mapping[str, Any], tensors: Tensors) -> None:
        self.family, self.metadata, self.tensors = family, metadata, tensors
        self.read: set[str] = set()  # keys, and the tensors that are settings too

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.metadata.get(f"{self.family}.{name}", default)

    def size(
        self, name: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self.get(name, default)
        if isinstance(value, np.ndarray) and len(set(value.tolist())) == 1:  # one for each layer
            value = value[0].item()
        return _checks.integer(f"{self.family}.{name}", value, least, most)

    def real(self, name: str, default: float | None = None, least: float = 1e-30) -> float:
        """As the decimal that was rounded to float32."""
        value = _checks.real(f"{self.family}.{name}", self.get(name, default), least, 1e30)
        return float(str(np.float32(value)))

    def flag(self, name: str, default: bool) -> bool:
        return _checks.flag(f"{self.family}.{name}", self.get(name, default))

    def sizes(self, name: str, count: int, default: int | None = None) -> list[int]:
        """The first `count` of an array of integers or flags. A lone number stands for them all."""
        value = self.get(name, default)
        if not isinstance(value, np.ndarray):
            return [self.size(name, default, 0)] * count
        if len(value) < count or value.dtype.kind not in "iub":
            raise ValueError(f"{self.family}.{name} must have {count} integers")
        label = f"{self.family}.{name}"
        return [_checks.integer(label, int(n), 0, 2**63 - 1) for n in value[:count]]

    def only(self, name: str, values: list[int], default: int) -> int:
        """The value that some layers share."""
        if len(set(values)) > 1:
            raise self.refusal(name)
        return _checks.integer(f"{self.family}.{name}", next(iter(values), default), 1, MAX_SIZE)

    def require(self, name: str, value: object) -> None:
        """The key must be absent, or say what transformers' model does anyway."""
        stored = float(np.float32(value)) if isinstance(value, float) else value
        if not _is_among(self.get(name, value), (value, stored)):
            raise self.refusal(name)

    def has(self, tensor: str) -> bool:
        return tensor in self.tensors.entries

    def factors(self, tensor: str, count: int) -> HostArray:
        entry = self.tensors.entries.get(tensor)
        if entry is None or (entry.dtype, entry.shape) != ("F32", (count,)):
            raise FormatError(f"{tensor!r} must hold {count} float32")
        self.read.add(tensor)
        with np.errstate(all="ignore"):
            values = self.tensors[tensor].astype(np.float64)
        if not (np.isfinite(values) & (values > 0)).all():
            raise FormatError(f"{tensor!r} must hold positive numbers")
        return values

    def refusal(self, name: str) -> FormatError:
        return _refusal(f"{self.family}.{name}", self.get(name))

    def refuse_the_unread(self) -> None:
        for key, value in self.metadata.items():
            name = key.removeprefix(f"{self.family}.")
            is_known = name in self.read or name in _HARMLESS or name.startswith(_OF_TOWERS)
            if key.startswith(_OTHER_SETTINGS) or (
                name != key and not is_known and not _is_among(value, _NEUTRAL.get(name, ()))
            ):
                raise _refusal(key, value)


def _is_among(value: object, allowed: tuple[object, ...]) -> bool:
    items = value.tolist() if isinstance(value, np.ndarray) else [value]
    return all(item in allowed for item in items) and bool(allowed)


def _refusal(key: str, value: object) -> FormatError:
    return unserved(
        f"GGUF models whose {key:.100} is {value!r:.60}, as it may change the results",
        "Use a safetensors checkpoint of the model",
    )


def unwritable(name: str, value: object) -> ValueError:
    return ValueError(
        f"a GGUF file cannot say that the config's {name} is {value!r:.80}, so llama.cpp would run "
        "another model. Write a folder instead"
    )


class Setting(Protocol):
    """Some of a config's entries and the keys that hold them, in both directions."""

    def read(self, options: Options, config: Config) -> Config:
        """`config` has what the settings before this one gave."""

    def write(self, config: Config) -> Pairs: ...


class Size(NamedTuple):
    name: str
    key: str
    default: int | None = None
    least: int = 1

    def read(self, options: Options, config: Config) -> Config:
        return {self.name: options.size(self.key, self.default, self.least)}

    def write(self, config: Config) -> Pairs:
        return {} if config[self.name] is None else {self.key: config[self.name]}


class Real(NamedTuple):
    name: str
    key: str

    def read(self, options: Options, config: Config) -> Config:
        return {self.name: options.real(self.key)}

    def write(self, config: Config) -> Pairs:
        return {self.key: float(config[self.name])}


class Optional(NamedTuple):
    """Where the config has None, the file has zero or nothing."""

    setting: Size | Real

    def read(self, options: Options, config: Config) -> Config:
        if _is_among(options.get(self.setting.key, 0), (0,)):
            return {self.setting.name: None}
        return self.setting.read(options, config)

    def write(self, config: Config) -> Pairs:
        return self.setting.write(config | {self.setting.name: config[self.setting.name] or 0})


class Fixed(NamedTuple):
    """What llama.cpp always does in an architecture. A file may say so, in `pairs`."""

    entries: Config
    pairs: Mapping[str, object] = {}

    def read(self, options: Options, config: Config) -> Config:
        for key, value in self.pairs.items():
            options.require(key, value)
        return self.entries

    def write(self, config: Config) -> Pairs:
        return {}


class Has(NamedTuple):
    """A flag that a tensor of any layer sets, by being there."""

    name: str
    pattern: str

    def read(self, options: Options, config: Config) -> Config:
        return {self.name: bool(fnmatch.filter(options.tensors.entries, f"blk.*.{self.pattern}"))}

    def write(self, config: Config) -> Pairs:
        return {}
