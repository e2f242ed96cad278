"""Every named format. A reader makes variants of a row with `Layout` or `Format.variant`."""

from __future__ import annotations

from typing import Any

from fewbits._formats import levels
from fewbits._formats.format import GRID_BLOCK, ROW, Format

NESTED_BLOCKSIZE = 256  # of bitsandbytes' 4-bit formats
_SUPERBLOCK = 256  # elements under one float16 factor in GGUF's k-quants


def _nibbles(name: str, table: tuple[float, ...], scales: str, block: int, **more: Any) -> Format:
    return Format(name, "low_nibble_first", scales, block, table, **more)


def _integers(name: str, bits: int, lowest: int, block: int, **more: Any) -> Format:
    """A code is its level less the lowest, but a byte is its level."""
    if bits == 8:
        return Format(name, "int8" if lowest else "uint8", "float16", block, **more)
    if bits == 4:
        return _nibbles(name, tuple(range(lowest, lowest + 16)), "float16", block, **more)
    return Format(name, "planes", "float16", block, (lowest, lowest + 1), width=bits, **more)


def signed(name: str, bits: int, block: int) -> Format:
    """Integers around zero."""
    return _integers(name, bits, -(2 ** (bits - 1)), block)


def _unsigned(name: str, bits: int, block: int) -> Format:
    """Integers from zero, with a min for each block."""
    return _integers(name, bits, 0, block, mins=True, center=2 ** (bits - 1))


def _grid(name: str, table: tuple[float, ...]) -> Format:
    return Format(name, name, "float16", GRID_BLOCK, table)


def _k_quant(base: Format) -> Format:
    """Byte scales under a float16 factor. ggml subtracts mins, so their factor is its negative."""
    return base.variant(
        scales="uint8" if base.mins else "int8",
        nested="float16",
        nested_blocksize=_SUPERBLOCK // base.blocksize,
    )


_ROWS = (
    # bitsandbytes
    Format("nf4", "high_nibble_first", "float32", 64, levels.NF4, flat=True),
    Format("fp4", "high_nibble_first", "float32", 64, levels.FP4, flat=True),
    Format("dynamic8", "table", "float32", 256, flat=True),
    Format("int8", "int8", "float32", ROW, gain=1 / 127),
    # GPTQ, AWQ and compressed-tensors, which may add zero points and permute columns
    *(signed(f"int{bits}", bits, 128) for bits in (2, 3, 4)),
    # MLX
    *(_unsigned(f"uint{bits}", bits, 64) for bits in (2, 3, 4, 5, 6, 8)),
    # Floats. A scale or factor of the whole tensor is repeated for each row.
    _nibbles("mxfp4", levels.E2M1, "e8m0", 32),
    _nibbles("nvfp4", levels.E2M1, "e4m3", 16, nested="float32"),
    Format("fp8", "e4m3", "float32", ROW),
    Format("mxfp8", "e4m3", "e8m0", 32),
    # GGUF
    signed("q4_0", 4, 32),
    _unsigned("q4_1", 4, 32),
    signed("q5_0", 5, 32),
    _unsigned("q5_1", 5, 32),
    signed("q8_0", 8, 32),
    _nibbles("iq4_nl", levels.IQ4, "float16", 32),
    _k_quant(_nibbles("iq4_xs", levels.IQ4, "float16", 32)),
    _k_quant(_unsigned("q2_k", 2, 16)).variant(scales="uint4"),
    _k_quant(signed("q3_k", 3, 16)),
    _k_quant(_unsigned("q4_k", 4, 32)),
    _k_quant(_unsigned("q5_k", 5, 32)),
    _k_quant(signed("q6_k", 6, 16)),
    _integers("q1_0", 1, -1, 128).variant(levels=(-1, 1)),
    _integers("q2_0", 2, -1, 64),
    _integers("tq2_0", 2, -1, 256),
    *(_grid(name, levels.IQ1) for name in ("iq1_s", "iq1_m")),
    *(_grid(name, levels.IQ2) for name in ("iq2_xxs", "iq2_xs", "iq2_s")),
    _grid("iq3_xxs", levels.IQ3_XXS),
    _grid("iq3_s", levels.IQ3_S),
)

# A row's key is its name, but for those that share a name with another.
CATALOG: dict[str, Format] = {row.name: row for row in _ROWS} | {
    "block_int8": signed("int8", 8, 32),
    "block_fp8": Format("fp8", "e4m3", "float32", 128, block_rows=128),
    "gguf_mxfp4": _nibbles("mxfp4", levels.DOUBLED_E2M1, "e8m0_half", 32),
}

# Apart from the rest, as it has whole matrices only, and no rows of their own. EXL3's usual.
TRELLIS = Format("trellis", "mul1", "float16", 128, block_rows=128, rate=4)

# GGUF's types that `quantize` writes: the bits of a code in a file, and of a nested scale.
GGUF_BITS = {
    **{"q2_k": (2, 4), "q3_k": (3, 6), "q4_k": (4, 6), "q5_k": (5, 6), "q6_k": (6, 8)},
    **{"q4_0": (4, 0), "q4_1": (4, 0), "q5_0": (5, 0), "q5_1": (5, 0), "q8_0": (8, 0)},
    **{"iq4_nl": (4, 0), "iq4_xs": (4, 6)},
}


def codes_of(format: Format) -> dict[float, int]:
    """Each level that an encoder may choose, and its code. For nibbles and GGUF's bytes."""
    if format.levels:
        return {level: code for code, level in reversed([*enumerate(format.levels)])}
    count = 2 ** GGUF_BITS[format.name][0]
    levels = range(count) if format.mins else range(max(-count // 2, -127), count // 2)
    return {level: level for level in levels}
