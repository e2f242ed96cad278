"""Cross-entropy in chunks of tokens, so that all the logits never exist at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fewbits._arrays.torch_adapter import CODES
from fewbits.hf._training.formulas import (
    Fetch,
    Formula,
    Projection,
    Rows,
    RowWise,
    Selection,
    autocast_as,
    gradients,
    own_graph,
    rows_of,
)
from fewbits.torch._functions import autocast_dtype
from fewbits.torch._kernels import Kernels, has_kernels, ready

# With their float32 copies and gradients, each takes about 14 bytes.
_CHUNK_LOGITS = {"cpu": 2**23, "gpu": 2**25}
_LEANER, _TILE_ROWS = 4, 128
_FEWEST_ROWS = 64  # with fewer, reading the weight would take longer than multiplying by it


def chunk_rows(width: int, device: torch.device) -> int:
    return max(_FEWEST_ROWS, _CHUNK_LOGITS["cpu" if device.type == "cpu" else "gpu"] // width)


def serves(logits: Tensor, targets: Any, **options: Any) -> bool:
    """Takes the arguments of PyTorch's cross_entropy."""
    if any(options.get(name) is not None for name in ("weight", "size_average", "reduce")):
        return False
    fits = type(targets) is Tensor and logits.ndim == 2 and targets.shape == logits.shape[:1]
    return fits and options.get("reduction") in ("none", "sum", "mean")


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _sum(losses: Tensor) -> Tensor:
    return losses.sum(dtype=_wide(losses))


def _narrow(formula: Any) -> Any:
    """Less a last cast to float32."""
    if type(formula) is Selection:
        return Selection(_narrow(formula.source), formula.rows)
    is_cast = type(formula) is RowWise and formula.operation is torch.ops.aten._to_copy.default
    return (
        formula.arguments[0] if is_cast and formula.options == {"dtype": torch.float32} else formula
    )


def _fused(logits: Tensor, targets: Tensor, ignored: int, is_spare: bool) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of their sum."""
    logits, (rows, cols) = ready(logits), logits.shape
    is_valid = ((targets >= 0) & (targets < cols) | (targets == ignored)).all()
    torch._assert_async(is_valid, "a label is neither a token of the vocabulary nor ignore_index")
    gradient = logits if is_spare else torch.empty_like(logits)
    losses = logits.new_empty(rows, dtype=torch.float32)
    arrays = {"logits": logits, "targets": targets, "losses": losses, "gradient": gradient}
    fields = {name: array.data_ptr() for name, array in arrays.items()}
    fields |= {"dtype": CODES[logits.dtype], "rows": rows, "cols": cols, "ignored": ignored}
    Kernels(logits).launch("cross_entropy", **fields)
    return losses, gradient


class _Chunks:
    def __init__(
        self, formula: Formula, keys: Sequence[object], logits: Tensor, options: dict[str, Any]
    ) -> None:
        self._formula, self.keys = formula, keys
        self._options: dict[str, Any] = options | {"reduction": "none"}
        self.ignored, self.dtype = options["ignore_index"], _wide(logits)
        self._autocast = logits.device.type, autocast_dtype(logits)
        self._size = chunk_rows(logits.shape[1], logits.device)
        self._tokens = torch.arange(len(logits), device=logits.device)
        self.rows = self._tokens.split(self._size)  # type: ignore[no-untyped-call]
        is_plain = logits.dtype in CODES and not options.get("label_smoothing")
        self._is_fused = (
            is_plain and logits.is_cuda and has_kernels(torch.empty(1, device=logits.device))
        )

    def differentiated(self, fetch: Fetch, targets: Tensor) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """For each chunk: its loss, a result that leads to its gradients, and that one's own."""
        if not self._is_fused or targets.dtype != torch.int64:
            for rows in self.rows:
                with own_graph():
                    part = _sum(self.losses(fetch, rows, targets))
                yield part, part, None
            return
        formula = _narrow(self._formula)
        is_spare = type(formula) is Projection and formula.is_plain  # no backward reads its result
        # The kernel needs no more memory than the logits. Whole tiles of rows multiply fastest.
        size = _LEANER * self._size
        for rows in self._tokens.split(size - size % _TILE_ROWS or size):  # type: ignore[no-untyped-call]
            with own_graph(), autocast_as(*self._autocast):
                logits = formula.compute(fetch, rows)
            losses, gradient = _fused(logits.detach(), targets[rows], self.ignored, is_spare)
            yield losses.sum(), logits, gradient
            del logits, gradient

    def losses(self, fetch: Fetch, rows: Tensor, targets: Tensor) -> Tensor:
        with autocast_as(*self._autocast):
            logits = self._formula.compute(fetch, rows)
            return functional.cross_entropy(logits, targets[rows], **self._options)

    def all_losses(self, targets: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Their backward pass computes each chunk again."""
        given = dict(zip(self.keys, inputs, strict=True))
        run: Any = functools.partial(self.losses, lambda key, rows: rows_of(given[key], rows))
        if torch.is_grad_enabled():
            run = functools.partial(checkpoint, run, use_reentrant=False)
        return torch.cat([run(rows, targets) for rows in self.rows])


class _Summed(torch.autograd.Function):
    """Differentiates each chunk while it is there, so that the head need not run again."""

    @staticmethod
    def forward(context: Any, chunks: _Chunks, targets: Tensor, *inputs: Tensor) -> Any:
        given = dict(zip(chunks.keys, inputs, strict=True))
        totals = {
            key: torch.zeros(x.shape, dtype=_wide(x), device=x.device)
            for key, x in given.items()
            if x.requires_grad
        }
        taken: list[tuple[object, Rows, Tensor]] = []

        def fetch(key: object, rows: Rows) -> Tensor:
            taken.append((key, rows, rows_of(given[key].detach(), rows)))
            return taken[-1][2].requires_grad_(key in totals)

        # Nothing outlives its chunk, or malloc could not use that chunk's memory again.
        summed = torch.zeros((), dtype=chunks.dtype, device=chunks.rows[0].device)
        for part, result, seed in chunks.differentiated(fetch, targets):
            found = gradients(result, [each[2] for each in taken], seed)
            summed += part.detach()
            for (key, rows, _), gradient in zip(taken, found, strict=True):
                if gradient is not None and rows is None:
                    totals[key] += gradient
                elif gradient is not None and rows is not None:
                    total = totals[key].flatten(0, -2)
                    total.index_add_(0, rows.to(total.device), gradient.to(total.dtype))
            del taken[:], found, gradient, part, result, seed
        context.chunks = chunks
        context.save_for_backward(targets, *inputs, *map(totals.get, chunks.keys))
        return summed

    @staticmethod
    def backward(context: Any, *grad_sum: Tensor) -> Any:
        chunks, (targets, *saved) = context.chunks, context.saved_tensors
        inputs, totals = saved[: len(chunks.keys)], saved[len(chunks.keys) :]
        if torch.is_grad_enabled():
            inputs = [x.view_as(x) for x in inputs]  # since one may be computed from another
            return (
                None,
                None,
                *gradients(_sum(chunks.all_losses(targets, inputs)), inputs, grad_sum[0], True),
            )
        # If all are ignored, a mean divides by 0, and yet its gradient is 0.
        scale = grad_sum[0].where((targets != chunks.ignored).any(), 0)
        pairs = zip(inputs, totals, strict=True)
        return (
            None,
            None,
            *(t if t is None else (t * scale.to(t.device)).to(x.dtype) for x, t in pairs),
        )


def cross_entropy(
    formula: Formula,
    inputs: dict[object, Tensor],
    logits: Tensor,
    targets: Tensor,
    recomputes: bool,
    options: dict[str, Any],
) -> Tensor:
    """`logits` gives only a shape and a device. If it `recomputes`, no gradient is taken early."""
    chunks, tensors = _Chunks(formula, [*inputs], logits, options), [*inputs.values()]
    if options["reduction"] == "none":
        return chunks.all_losses(targets, tensors)
    if recomputes or not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
        total = _sum(chunks.all_losses(targets, tensors))
    else:
        total = _Summed.apply(chunks, targets, *tensors)  # type: ignore[no-untyped-call]
    if options["reduction"] == "mean":
        total = total / (targets != chunks.ignored).sum()
    return total if autocast_dtype(logits) else total.to(logits.dtype)
