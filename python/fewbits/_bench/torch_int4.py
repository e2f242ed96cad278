"""PyTorch's own 4-bit CPU product. It has evenly spaced levels and a layout of its own."""

from __future__ import annotations

from fewbits._arrays import Array
from fewbits._bench.harness import LOOSE_TOLERANCE, Harness
from fewbits._dtypes import Shape
from fewbits._formats.layout import FOUR_BIT
from fewbits._tensor import QuantizedTensor

_GROUP = 64  # with a bfloat16 scale and offset each, that is as many bytes as NF4
_ROW_STEP = 16
_MIDDLE_CODE = 8


class TorchInt4:
    @staticmethod
    def fits(harness: Harness, q: QuantizedTensor) -> bool:
        rows, cols = q.shape
        has_kernel = hasattr(harness.torch, "_weight_int4pack_mm_for_cpu")
        return has_kernel and q.format in FOUR_BIT and not (rows % _ROW_STEP or cols % _GROUP)

    def __init__(self, harness: Harness, shape: Shape) -> None:
        self._rig, torch = harness, harness.torch
        codes = torch.randint(16, shape, dtype=torch.int32)
        scales = torch.rand(shape[1] // _GROUP, shape[0], 2).bfloat16()
        scales[..., 1] = 0
        spread = scales[..., 0].t().float().repeat_interleave(_GROUP, dim=1)
        self._decoded = (codes - _MIDDLE_CODE) * spread
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        count = harness.copy_count(packed.nbytes + scales.nbytes)
        self._copies = [(packed.clone(), _GROUP, scales.clone()) for _ in range(count)]

    def time(self, x: Array) -> float:
        """In bfloat16, which is its fast type."""
        harness, x = self._rig, x.bfloat16()

        def multiply(weight: tuple[Array, int, Array]) -> Array:
            return harness.torch._weight_int4pack_mm_for_cpu(x, *weight)

        expected = x.float() @ self._decoded.T
        harness.check("PyTorch's int4", multiply(self._copies[0]), expected, LOOSE_TOLERANCE)
        return harness.time(multiply, self._copies)
