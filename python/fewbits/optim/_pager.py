"""Pinned host memory for paged state, for as long as the driver gives any."""

from __future__ import annotations

import warnings

from fewbits import _arrays
from fewbits._arrays import HostArray
from fewbits._dtypes import DType, Shape
from fewbits._errors import BackendError


class Pager:
    """One per optimizer. After a refusal it asks no more, so that it warns once."""

    def __init__(self) -> None:
        self._refused = False

    def empty(self, shape: Shape, dtype: DType, device: str) -> HostArray | None:
        """None if the state has to go to the GPU's own memory."""
        if not self._refused:
            try:
                return _arrays.pinned_empty(shape, dtype, device)
            except BackendError as error:
                self._refused = True
                warnings.warn(
                    f"pinned host memory was refused ({error}), as WSL does past a limit. The rest "
                    f"of this paged optimizer's state goes to the memory of {device}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return None
