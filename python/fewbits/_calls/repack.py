"""Gathering a checkpoint's bit fields into a weight's parts."""

from __future__ import annotations

from typing import Any

from fewbits._loader import Backend


def repack(
    backend: Backend, gather: Any, source: int, nbytes: int, order: int, out: int, stream: int
) -> None:
    """`gather` has the fields of fb_repacking. `source` has `nbytes`.

    `order` is the address of the gather's, or 0.
    """
    description = {
        "axes": len(gather.shape),
        "shape": gather.shape,
        "bits": gather.bits,
        "addend": gather.addend % 2**32,
        "field_count": len(gather.fields),
        "fields": [field._asdict() for field in gather.fields],
        "order": order,
        "source": source,
        "source_bytes": nbytes,
        "out": out,
    }
    struct = backend.ffi.new("fb_repacking*", description)
    backend.check(backend.lib.fb_repack(struct, backend.target, stream))
