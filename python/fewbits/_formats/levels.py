"""The 4-bit tables as checkpoints store them. The kernels have their own copies."""

from __future__ import annotations

import numpy as np

from fewbits._arrays import HostArray

_NF4 = (
    "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000 "
    "3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000"
)
_FP4 = (
    "00000000 3baaaaab 3f2aaaab 3f800000 3eaaaaab 3f000000 3e2aaaab 3e800000 "
    "00000000 bbaaaaab bf2aaaab bf800000 beaaaaab bf000000 be2aaaab be800000"
)


def four_bit_table(format: str) -> HostArray:
    bits = bytes.fromhex({"nf4": _NF4, "fp4": _FP4}[format])
    return np.frombuffer(bits, ">f4").astype(np.float32)
