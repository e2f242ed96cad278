"""The manual's table of formats is the catalog's. To rewrite it:

PYTHONPATH=tests/support python tests/project/test_format_table.py
"""

import contextlib

import fewbits as fb
import numpy as np
import pytest
from fewbits._containers.published.gguf import TYPES
from fewbits._formats.catalog import CATALOG
from fewbits._formats.layout import FORMATS, GGUF_FORMATS, Layout
from fewbits._formats.samples import random_parts
from fewbits._ops.forcing import force_kernel
from fewbits._tensor import assemble
from format_table import PAGE, TABLE, tuned_in_the_manual

# The rows that share a name with another.
OTHERS = {"block_int8": " in blocks", "block_fp8": " in tiles", "gguf_mxfp4": " of GGUF"}
SHAPE = (4096, 4096)


def _is_written(spec):
    """Whether `quantize` writes this kind of code and scale."""
    if spec.name not in FORMATS + GGUF_FORMATS:
        return False
    w = np.ones((2, 256), np.float32)
    try:
        found = fb.quantize(w, spec.name, blocksize=spec.blocksize or None)._layout.spec
    except ValueError:
        return False
    fields = ("levels", "codes", "gain", "block_rows")
    return all(getattr(found, field) == getattr(spec, field) for field in fields)


def _tuned(spec):
    """A claim, which the kernel tables are asked about: below, and in test_cards.py."""
    return {"table": "", "e4m3": "CUDA"}.get(spec.codes, "CPU, CUDA")


def _row(key, spec):
    layout = Layout(spec, SHAPE, np.dtype(np.float32))
    in_memory = 8 * layout.nbytes / np.prod(SHAPE)
    kind = TYPES.get(key.upper()) if key[0] in "iqt" else None
    in_file = 8 * kind.nbytes / kind.weights if kind else in_memory
    block = f"{spec.block_rows} x " * (spec.block_rows > 1) + str(spec.blocksize or "a row")
    scale = spec.scales + " and min" * spec.mins
    if spec.nested:
        scale += f", times {spec.nested} per {spec.nested_blocksize * spec.blocksize or 'row'}"
    written = "yes" * _is_written(spec)
    return [
        f"`{spec.name}`" + OTHERS.get(key, ""),
        block,
        scale,
        written,
        f"{in_file:.2f}",
        f"{in_memory:.2f}",
        _tuned(spec),
    ]


def table():
    head = [
        "format",
        "block",
        "scale",
        "`quantize` writes it",
        "bits in a file",
        "in memory",
        "tuned",
    ]
    rows = [head, ["---"] * len(head), *(_row(*item) for item in CATALOG.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_manual_has_the_catalog():
    assert TABLE.search(PAGE.read_text(encoding="utf-8"))[0] == table()


@pytest.mark.parametrize("key", [key for key in CATALOG if key != "int8"])  # which has its own
def test_the_cpu_has_a_tuned_kernel_just_where_the_manual_says(key):
    if not any(each.available and each.name in ("cpu-avx2", "cpu-neon") for each in fb.backends()):
        pytest.skip("needs vector instructions")
    layout = Layout(CATALOG[key], (128, 512), np.dtype(np.float32))
    q = assemble(layout, random_parts(layout, np.random.default_rng(0)))
    is_tuned = "CPU" in tuned_in_the_manual()[key]
    with (
        force_kernel("planes" if layout.spec.is_narrow else "fixed"),
        contextlib.nullcontext() if is_tuned else pytest.raises(fb.BackendError),
    ):
        assert fb.linear(np.ones((1, 512), np.float32), q).shape == (1, 128)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
