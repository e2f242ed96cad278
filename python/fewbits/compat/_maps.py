"""The tables of levels that `bitsandbytes.functional` can build."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from fewbits import _checks
from fewbits._formats.layout import FOUR_BIT, TABLE_SIZE
from fewbits._formats.levels import dynamic_map, four_bit_table

_MOST_BITS = 24  # of a map, whose levels are float32
_AF4 = (
    *(1.0, 0.72424863, 0.55496234, 0.42563882, 0.31675666, 0.21961274, 0.12934483, 0.04273164),
    *(0.0, -0.04934812, -0.14982478, -0.25607552, -0.3736951, -0.51243739, -0.69441008, -1.0),
)


def _table(levels: Iterable[float]) -> Tensor:
    """Padded with zeros to 256 entries, and sorted."""
    values = list(levels)
    values += [0.0] * (TABLE_SIZE - len(values))
    return torch.tensor(sorted(values), dtype=torch.float32)


def get_4bit_type(
    typename: str, device: torch.device | str | None = None, blocksize: int = 64
) -> Tensor:
    """The 16 levels of "nf4", "fp4", "int4" or "af4". Only the first two can quantize."""
    _checks.choice("get_4bit_type: typename", typename, (*FOUR_BIT, "int4", "af4"))
    if typename == "af4" and blocksize != 64:
        raise ValueError(f"get_4bit_type: af4 is defined for blocksize 64, not {blocksize}")
    if typename == "int4":
        levels = torch.tensor([*range(7, -1, -1), *range(0, -8, -1)], dtype=torch.float32) / 7
    else:
        values = _AF4 if typename == "af4" else four_bit_table(typename)
        levels = torch.tensor(values, dtype=torch.float32)
    return levels.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def create_dynamic_map(
    signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8
) -> Tensor:
    """Levels in decades, with twice as many in each decade as in the one below."""
    bits = _checks.integer("create_dynamic_map: total_bits", total_bits, 1, _MOST_BITS)
    label, least = "create_dynamic_map: max_exponent_bits", min(bits - 1, 1)
    # The bits have room for no more decades, so any lower ones are empty.
    decades = min(_checks.integer(label, max_exponent_bits, least, 2**10), bits - 1)
    return _table(dynamic_map(bool(signed), decades, bits).tolist())


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> Tensor:
    """Evenly spaced levels, with zeros in the middle to make up 256."""
    count = 2 ** _checks.integer("create_linear_map: total_bits", total_bits, 1, 8)
    if signed and (add_zero or count < TABLE_SIZE):
        count -= 1
    levels = torch.linspace(-1.0 if signed else 0.0, 1.0, count, dtype=torch.float32)
    padding = levels.new_zeros(TABLE_SIZE - count)
    return torch.cat([levels[: count // 2], padding, levels[count // 2 :]])


def create_normal_map(offset: float = 0.9677083, use_extra_value: bool = True) -> Tensor:
    """Quantiles of the normal distribution up to `offset`: by default, NF4's levels."""
    quantile = statistics.NormalDist().inv_cdf

    def side(count: int) -> list[float]:
        return [quantile(p) for p in torch.linspace(offset, 0.5, count + 1)[:-1].tolist()]

    levels = _table([*side(8 if use_extra_value else 7), *(-level for level in side(7))])
    return levels / levels.max()


def create_fp8_map(
    signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8
) -> Tensor:
    """The levels of a small float, scaled so that the largest is 1."""
    if exponent_bits + precision_bits + signed != total_bits or not 1 <= total_bits <= 8:
        raise ValueError("create_fp8_map: the bits must add up to total_bits, which is at most 8")
    fractions = [step / 2**precision_bits for step in range(2**precision_bits)]
    exponents = 2**exponent_bits
    # Subnormals are a quarter of what IEEE 754 would give, as they are in bitsandbytes.
    levels = [fraction / 4 for fraction in fractions]
    levels += [(1 + fraction) * 2.0**e for e in range(exponents - 1) for fraction in fractions]
    table = _table([*levels, *(-level for level in levels if signed)])
    return table / table.max()
