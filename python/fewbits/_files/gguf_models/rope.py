"""RoPE's keys and tensors, as transformers' `rope_parameters`."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fewbits import _checks
from fewbits._arrays import HostArray
from fewbits._containers.published.recipe import unserved
from fewbits._files.gguf_models.metadata import Config, Options, Pairs, unwritable

FACTORS = "rope_freqs.weight"  # divide the frequencies
_LONG = {f"{which}_factor": f"rope_factors_{which}.weight" for which in ("long", "short")}
_ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    """The fields say what llama.cpp and transformers both can do in an architecture."""

    partial: bool = False  # some of a head's values may stay as they are
    sections: bool = False  # M-RoPE, which on text is plain RoPE
    factors: bool = False  # Llama 3's and LongRoPE's tensors
    log_unit: float = 0  # of yarn_log_multiplier, in `mscale_all_dim`
    temperature: bool = False  # queries grow with the logarithm of their position
    theta: float = 10000
    truncate: bool = True

    def read(self, options: Options, config: Config) -> Config:
        size = config.get("qk_rope_head_dim") or config["head_dim"]
        rotated = options.size("rope.dimension_count", size)
        if rotated > size or (rotated != size and not self.partial):
            raise unserved(
                f"{options.family} models that rotate {rotated} of a head's {size} values, as "
                "rope.dimension_count says"
            )
        rope = {"rope_type": "default", "rope_theta": options.real("rope.freq_base", self.theta)}
        if self.partial:  # transformers rounds the product down
            share = rotated / size
            rope["partial_rotary_factor"] = share + 1e-9 * (int(size * share) < rotated)
        if self.sections and options.get("rope.dimension_sections") is not None:
            sections = options.sizes("rope.dimension_sections", 3)
            rope |= {"mrope_section": sections, "mrope_interleaved": True}
        length = config["max_position_embeddings"]
        original = options.size("rope.scaling.original_context_length", length, 0) or length
        scalings = [self._scaling(options, original)]
        if self.factors and options.has(FACTORS):
            scalings.append(_llama3(options.factors(FACTORS, rotated // 2), rope))
        if self.factors and any(map(options.has, _LONG.values())):
            lists = {name: options.factors(key, rotated // 2) for name, key in _LONG.items()}
            scalings.append(
                {"rope_type": "longrope", "factor": length / original, _ORIGINAL: original}
                | {"attention_factor": options.real("rope.scaling.attn_factor", 1)}
                | {name: values.tolist() for name, values in lists.items()}
            )
        if len(scalings := [*filter(None, scalings)]) > 1:
            raise unserved(f"GGUF models with two kinds of rope.scaling: {scalings!r:.200}")
        rope |= next(iter(scalings), {})
        if self.temperature and (beta := options.real("attention.temperature_scale", 0, 0)):
            rope |= {"llama_4_scaling_beta": beta, _ORIGINAL: original}
        return {"rope_parameters": rope}

    def _scaling(self, options: Options, original: int) -> Config:
        """A factor with no type is linear."""
        kind = options.get("rope.scaling.type", "linear")
        kinds = ("none", "linear", "yarn", *["longrope"] * options.has(_LONG["long_factor"]))
        _checks.choice(f"{options.family}.rope.scaling.type", kind, kinds)
        factor = options.real("rope.scaling.factor", options.real("rope.scale_linear", 0, 0), 0)
        if kind != "yarn":
            is_scaled = kind != "none" and factor not in (0, 1)
            return {"rope_type": "linear", "factor": factor} if is_scaled else {}
        factor = factor or 1.0
        yarn: Config = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
        yarn["truncate"] = options.flag("rope.scaling.yarn_truncate", self.truncate)
        for name in ("beta_fast", "beta_slow"):
            if beta := options.real(f"rope.scaling.yarn_{name}", 0, 0):
                yarn[name] = beta
        if self.log_unit and (log := options.real("rope.scaling.yarn_log_multiplier", 0, 0)):
            yarn["mscale_all_dim"] = round(log / self.log_unit, 6)
            yarn["mscale"] = self._mscale(yarn)
        stated = options.real("rope.scaling.yarn_attn_factor", 0, 0)
        extra = options.real("rope.scaling.attn_factor", 1)
        if stated or extra != 1:
            yarn["attention_factor"] = (stated or _attention_factor(yarn)) * extra
        return yarn

    def _mscale(self, yarn: Config) -> float:
        """No key holds it. llama.cpp takes it to be the other one in DeepSeek, and else one."""
        return 1.0 if self.log_unit == 1 else float(yarn["mscale_all_dim"])

    def write(self, config: Config) -> Pairs:
        rope = config["rope_parameters"]
        size = config.get("qk_rope_head_dim") or config["head_dim"]
        rotated = int(size * rope.get("partial_rotary_factor", 1)) if self.partial else size
        pairs: Pairs = {
            "rope.dimension_count": rotated,
            "rope.freq_base": float(rope["rope_theta"]),
        }
        if self.sections:
            thirds = [(rotated // 2 + 2 - axis) // 3 for axis in range(3)]
            pairs["rope.dimension_sections"] = [*rope.get("mrope_section", thirds)[:3], 0]
        kind, length = rope["rope_type"], config["max_position_embeddings"]
        if _ORIGINAL in rope and kind != "llama3":
            pairs["rope.scaling.original_context_length"] = rope[_ORIGINAL]
        if self.temperature:
            pairs["attention.temperature_scale"] = float(rope.get("llama_4_scaling_beta") or 0)
        factor = float(rope.get("factor") or length / rope.get(_ORIGINAL, length))
        if kind in ("linear", "yarn"):
            pairs |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
            return pairs | (self._yarn(rope | {"factor": factor}) if kind == "yarn" else {})
        if kind == "llama3" and self.factors:
            turns = _turns(rope["rope_theta"], rotated // 2)
            ramp = rope[_ORIGINAL], rope["low_freq_factor"], rope["high_freq_factor"]
            return pairs | {FACTORS: _divisors(turns, factor, *ramp)}
        if kind == "longrope" and self.factors:
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[_ORIGINAL]))
            pairs["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
            return pairs | {key: np.array(rope[name]) for name, key in _LONG.items()}
        if kind not in ("default", "dynamic"):  # which is the same within the context's length
            raise unwritable("rope_type", kind)
        return pairs

    def _yarn(self, yarn: Config) -> Pairs:
        pairs: Pairs = {"rope.scaling.yarn_truncate": bool(yarn.get("truncate", True))}
        for name in ("beta_fast", "beta_slow"):
            if yarn.get(name):
                pairs[f"rope.scaling.yarn_{name}"] = float(yarn[name])
        implied = {"factor": yarn["factor"]}
        if self.log_unit and yarn.get("mscale_all_dim"):
            pairs["rope.scaling.yarn_log_multiplier"] = yarn["mscale_all_dim"] * self.log_unit
            implied = yarn | {"mscale": self._mscale(yarn)}
        wanted = yarn.get("attention_factor") or _attention_factor(yarn)
        if (extra := wanted / _attention_factor(implied)) != 1:
            if self.log_unit not in (0, 1):  # llama.cpp's DeepSeek would scale all of a head by it
                raise unwritable("rope_parameters", yarn)
            pairs["rope.scaling.attn_factor"] = extra
        return pairs


def _attention_factor(yarn: Config) -> float:
    """YaRN's factor of the sines and cosines, unless the config gives one."""
    growth = 0.1 * math.log(max(yarn["factor"], 1))
    if yarn.get("mscale") and yarn.get("mscale_all_dim"):
        return float((1 + growth * yarn["mscale"]) / (1 + growth * yarn["mscale_all_dim"]))
    return 1 + growth


def _turns(theta: float, count: int) -> HostArray:
    """Of each pair of values, from one position to the next."""
    turns: HostArray = theta ** -(np.arange(count) / count) / (2 * math.pi)
    return turns


def _divisors(turns: HostArray, factor: float, length: int, low: float, high: float) -> HostArray:
    ramp = np.clip((length * turns - low) / (high - low), 0, 1)
    divisors: HostArray = 1 / (ramp + (1 - ramp) / factor)
    return divisors


@np.errstate(all="ignore")
def _llama3(divisors: HostArray, rope: Config) -> Config:
    """Settings of Llama 3's scaling that divide each frequency by just what the file says.

    Its share of the undivided frequency is a ramp in turns per position, clipped to 0 and 1.
    """
    if (divisors == 1).all():
        return {}
    turns, factor = _turns(rope["rope_theta"], len(divisors)), float(divisors.max())
    shares = (1 / divisors - 1 / factor) / (1 - 1 / np.float64(factor))
    ramps = [(8192, 1.0, 4.0)]  # of every Llama 3
    # With fewer than two points on the ramp, its neighbours at the ends serve as well.
    (inside,) = np.nonzero((shares > 0) & (shares < 1))
    first = int(np.sum(shares >= 1)) - (len(inside) < 2)
    last = int(inside[-1]) if len(inside) else first + 1
    for a, b in ((first, last), (last, last + 1)):
        if 0 <= a < b < len(turns):
            slope = (shares[a] - shares[b]) / (turns[a] - turns[b])
            low = turns[b] - shares[b] / slope
            if 2**-31 < low < 1:
                length = round(1 / low)
                ramps.append((length, float(low * length), float((low + 1 / slope) * length)))
    for length, low, high in ramps:
        if np.allclose(_divisors(turns, factor, length, low, high), divisors, rtol=1e-4):
            bounds = {"low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor, _ORIGINAL: length} | bounds
    raise unserved(f"a {FACTORS!r} other than Llama 3's")
