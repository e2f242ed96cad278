"""The optimizers' calls."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fewbits._dtypes import HostArray
from fewbits._loader import Backend

SLOTS = 3
BLOCKSIZE = 256

# An fb_parameter. NumPy fills a column of a long list far faster than cffi would.
PARAMETER = np.dtype(
    [
        ("values", np.uintp),
        ("gradient", np.uintp),
        ("count", np.int64),
        ("states", np.uintp, SLOTS),
        ("scales", np.uintp, SLOTS),
        ("step", np.int64),
        ("counter", np.uintp),
        ("dtype", np.int32),
        ("gradient_dtype", np.int32),
    ],
    align=True,
)


class Call:
    """An fb_optimizer with these fields, over an array of PARAMETER."""

    def __init__(self, backend: Backend, fields: Mapping[str, float], table: HostArray) -> None:
        ffi = backend.ffi
        self._backend = backend
        self._arguments = (
            ffi.new("fb_optimizer*", {"size": ffi.sizeof("fb_optimizer"), **fields}),
            ffi.from_buffer("fb_parameter[]", table),
            len(table),
        )

    def workspace_bytes(self) -> int:
        nbytes = self._backend.ffi.new("int64_t*")
        self._backend.check(self._backend.lib.fb_optimizer_workspace(*self._arguments, nbytes))
        return int(nbytes[0])

    def measure(self, norms: int, workspace: int, stream: int) -> None:
        backend = self._backend
        backend.check(
            backend.lib.fb_optimizer_measure(
                *self._arguments, norms, workspace, backend.target, stream
            )
        )

    def step(self, norms: int, workspace: int, stream: int) -> None:
        backend = self._backend
        backend.check(
            backend.lib.fb_optimizer_step(
                *self._arguments, norms, workspace, backend.target, stream
            )
        )
