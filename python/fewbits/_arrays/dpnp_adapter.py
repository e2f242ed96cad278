"""dpnp's arrays, each of which wraps a usm_ndarray. Imported when the first one arrives."""

from __future__ import annotations

import dpnp

from fewbits._arrays.adapter import Array
from fewbits._arrays.dpctl_adapter import DpctlAdapter


class DpnpAdapter(DpctlAdapter):
    name = "dpnp"

    def usm(self, array: Array) -> Array:
        return array.get_array()

    def wrap(self, usm: Array) -> Array:
        return dpnp.asarray(usm)


ADAPTER = DpnpAdapter()
