"""PyTorch's attention of one token to a cache of fixed size, under any mask, on our kernel.

PyTorch gives each head one block of a GPU, however long the cache. The kernel stores a position and
attends up to it, so it is given the last one again, and the mask as a bias.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fewbits._arrays.torch_adapter import CODES
from fewbits._calls import layers
from fewbits._errors import BackendError
from fewbits._record.graph import FLOATS, Node, View
from fewbits._record.launches import Call, Launch, Torch
from fewbits._record.patterns import is_in_vectors

if TYPE_CHECKING:
    from fewbits._record.replay import Binding

NAME = "scaled_dot_product_attention"
_HIDDEN = -1e29  # finite, so that a row which sees nothing is too
_MOST_GROUP = 64  # queries of a head that are taken for heads of one token


def on_the_kernel(launches: list[Launch]) -> list[Launch]:
    """For a schedule whose memory is fixed, and that has no free size."""
    return [_Attention(x.node) if type(x) is Torch and x.name == NAME else x for x in launches]


class _Attention(Torch):
    def bind(self, binding: Binding) -> list[Call]:
        if operands := _operands(self.node):
            try:
                return self._bind_kernel(binding, *operands)
            except BackendError:  # it has none for these sizes
                pass
        return super().bind(binding)

    def _bind_kernel(
        self, binding: Binding, q: View, k: View, v: View, mask: View, out: View
    ) -> list[Call]:
        (batch, heads, size), (_, kv_heads, length, value_size) = q.shape, v.shape
        fields: dict[str, Any] = {"batch": batch, "heads": heads, "kv_heads": kv_heads}
        fields |= {"dtype": CODES[q.dtype], "head_size": size, "value_size": value_size}
        fields |= {"scale": self.node.named.get("scale") or size**-0.5, "out": binding.address(out)}
        last = (x.narrow(2, length - 1, 1).drop(2) for x in (k, v))
        for name, x in zip("qkv", (q, *last), strict=True):
            strides = (stride * (n > 1) for n, stride in zip(x.shape[:2], x.strides, strict=False))
            fields[name] = binding.address(x), *strides
        nbytes = layers.workspace_bytes(binding.backend, "attend", fields)
        own = [n if stride else 1 for n, stride in zip(mask.shape, mask.strides, strict=True)]
        with torch.inference_mode(False):
            given = binding.tensor(mask.laid(own, mask.strides))
            bias = torch.empty(own, dtype=torch.float32, device=binding.device)
        table = binding.address(k), binding.address(v), length, length - 1, 0, 0
        cache, choices = bias.new_tensor(table, dtype=torch.int64), bias.new_tensor([0, _HIDDEN])
        seen, hidden = choices
        fields["bias"] = bias.data_ptr(), CODES[bias.dtype], (0, *bias.expand(mask.shape).stride())
        fields["workspace"] = binding.zeroed_workspace((NAME, q.shape, v.shape), nbytes)
        attend = layers.bind(binding.backend, "attend", fields | {"cache": cache.data_ptr()})

        def call(stream: int, held: Any = cache) -> Any:
            """PyTorch's launch also settles the cache, which the kernel reads early."""
            if given.dtype == torch.bool:
                torch.where(given, seen, hidden, out=bias)
            else:
                bias.copy_(given)
            return attend(stream)

        return [call]


def _operands(node: Node) -> tuple[View, ...] | None:
    """q, the mask and the result as (batch, heads, the rest), with k and v after q."""
    q, k, v, mask, _, is_causal = node.arguments
    out: Any = node.results[0]
    if mask is None or is_causal or node.named.get("scale") == 0:
        return None
    if {len(x.shape) for x in (q, k, v)} != {4} or not q.dtype == k.dtype == v.dtype in FLOATS:
        return None
    batch, heads, queries, size = q.shape
    is_whole = all(x.is_contiguous and x.is_aligned and x.numel for x in (k, v, out))
    is_alike = k.shape[:3] == v.shape[:3] and k.shape[0] == batch and not heads % k.shape[1]
    if not (is_whole and is_alike and out.dtype == q.dtype and queries <= _MOST_GROUP):
        return None
    rows = batch, heads * queries
    q, out = q.reshape((*rows, size)), out.reshape((*rows, v.shape[3]))
    mask = mask.expand((batch, heads, queries, k.shape[2])).reshape((*rows, k.shape[2]))
    return (q, k, v, mask, out) if q and mask and is_in_vectors(q) else None
