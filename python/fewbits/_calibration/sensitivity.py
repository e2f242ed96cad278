"""Measures how much an error in each weight would change a model's predictions.

With labels drawn from the model's own predictions, and g the gradient of their loss at a layer's
output, an error E in its weight costs a KL of half the sum over tokens of (g . E x)^2. Rounding
errors are independent, so that is a sum over E's elements of their squares times sum(g_n^2 x_k^2).
This last is taken to be a row's factor times a column's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits import _selection
from fewbits._arrays import HostArray
from fewbits._calibration import gptq, samples
from fewbits._calibration.fitting import Inputs, Site, Subject, Target, by_module, sites_of
from fewbits._errors import FewbitsError
from fewbits.torch import _mixing

TOKENS = 8 * samples.WINDOW


class Sensitivity(NamedTuple):
    """An error e in row n and column k costs a KL of e^2 * rows[n] * cols[k]."""

    rows: HostArray  # the same in each matrix of a stack
    cols: HostArray
    fitted: HostArray  # in place of `cols`, after error feedback


def measure(
    subject: Subject, targets: Sequence[Target], advance: Callable[[float], object]
) -> dict[str, list[Sensitivity]]:
    """For each use of a weight that the text reaches. `advance` is told each share of the work."""
    subject = subject._replace(samples=samples.thinned(subject.samples, TOKENS))
    sites = sites_of(subject.model, targets)
    relief = _relief(subject, sites)
    advance(0.4)
    meter = _Meter(subject, by_module(sites))
    draws = torch.Generator(subject.model.device).manual_seed(0)
    for sample in subject.samples:
        meter.add(torch.tensor([sample], device=subject.model.device), draws)
        advance(0.6 / len(subject.samples))
    found: dict[str, list[Sensitivity]] = {}
    tokens = sum(map(len, subject.samples))
    for site, (rows, cols) in meter.sums.items():
        if not rows.isfinite().all():
            raise FewbitsError(
                f"during calibration, the gradients of {site.target.name!r} were not finite"
            )
        if cols.any():
            rows, cols = rows / (2 * tokens), gptq.floored(cols) / cols.sum()
            fitted = cols * relief.get(site, 1)
            arrays = (each.cpu().numpy() for each in (rows, cols, fitted))
            found.setdefault(site.target.name, []).append(Sensitivity(*arrays))
    return found


def _relief(subject: Subject, sites: Sequence[Site]) -> dict[Site, Tensor]:
    """The share of each column's error that error feedback leaves."""
    waiting = by_module([site for site in sites if _selection.is_linear(site.module)])
    found, inputs = {}, Inputs()
    with subject.running(sites) as stops:
        for module, runs in stops:
            for site in waiting.pop(module, ()):
                feedback, squares = inputs.measure(
                    site.target.name, [run.arguments for run in runs]
                )
                found[site] = feedback.importance[0] / gptq.floored(squares)
            if not waiting:
                break
            with subject.present(module):
                for run in runs:
                    run.advance()
    return found


class _Meter:
    """Runs the model forward and back, with one module's absent weights in memory at a time."""

    def __init__(self, subject: Subject, sites: dict[nn.Module, list[Site]]) -> None:
        self._subject, self._sites = subject, sites
        self.sums: dict[Site, tuple[Tensor, Tensor]] = {}  # by row and by column
        self._anchor = torch.zeros((), device=subject.model.device, requires_grad=True)
        self._loaded = contextlib.ExitStack()
        self._readers: dict[int, Callable[[], Tensor]] = {}  # by the address of what is loaded
        self._last: tuple[Callable[[], Tensor], Tensor] | None = None
        # Trellis codes heed each row of a head, though most tokens are never drawn. So it gets the
        # variance of each logit's gradient, in place of one draw's square.
        head = sites.get(subject.model.get_output_embeddings(), [])
        self._head = next((site for site in head if site.target.search), None)
        self._variances: Tensor | None = None

    def add(self, ids: Tensor, draws: torch.Generator) -> None:
        with contextlib.ExitStack() as stack:
            for module in {*self._subject.absent, *self._sites}:
                stack.enter_context(module.register_forward_pre_hook(self._before))
                stack.enter_context(module.register_forward_hook(self._after, with_kwargs=True))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
            result = samples.run(self._subject.model, ids, with_head=True)
        y = getattr(result, "logits", None)
        if y is None:  # a model without a head is judged by the squared error of its output
            y = result[0]
            gradient = torch.empty_like(y).normal_(generator=draws)
        else:
            chances = y.detach().flatten(0, -2).float().softmax(-1).nan_to_num_(1)
            if self._head:
                self._variances = chances.addcmul(chances, chances, value=-1)
            labels = chances.multinomial(1, generator=draws)
            gradient = chances.scatter_add_(1, labels, torch.full_like(chances[:, :1], -1))
        try:
            torch.autograd.grad(y, self._anchor, gradient.view_as(y).to(y.dtype))
        except RuntimeError as error:
            raise FewbitsError(
                f"--size could not take the gradients of {type(self._subject.model).__name__}, so "
                f"leave it or --calibrate out: {error}"
            ) from error
        self._last = self._variances = None

    def _before(self, module: nn.Module, _: object) -> None:
        self._loaded.enter_context(self._subject.present(module))
        readers = self._subject.absent.get(module, {}).items()
        self._readers = {_address(getattr(module, name)): read for name, read in readers}

    def _after(self, module: Any, given: tuple[Any, ...], named: dict[str, Any], y: Any) -> Any:
        arguments, sites = (*given, *named.values()), self._sites.get(module, [])
        if sites and _mixing.is_standard(module):
            y = self._through_experts(module, sites, *arguments[:3])
        elif sites and _selection.is_linear(module):
            y = self._watched(sites[0], y, arguments[0])
        elif sites and isinstance(module, nn.Embedding) and y.shape[:-1] == arguments[0].shape:
            y = self._looked_up(sites[0], y, arguments[0])
        self._readers = {}
        self._loaded.close()
        return y

    def _through_experts(self, module: Any, sites: list[Site], *arguments: Tensor) -> Tensor:
        def project(attribute: str, rows: Tensor, offsets: Tensor) -> Tensor:
            y = _mixing.multiply(module, getattr(module, attribute), rows, offsets.tolist())
            for site in sites:
                if site.attribute == attribute:
                    y = self._watched(site, y, rows)
            return y

        x, choices, shares = arguments
        return _mixing.mix(module, x, choices, shares, project)

    def _watched(self, site: Site, y: Tensor, x: Tensor) -> Tensor:
        x = x.detach()

        def note(gradient: Tensor) -> None:
            g2, x2 = (t.reshape(-1, t.shape[-1]).float().square() for t in (gradient, x))
            variances = self._variances if site is self._head else None
            if variances is not None and variances.shape == g2.shape:
                g2 = variances.mul_(g2.sum() / variances.sum().clamp(min=1e-30))
            self._note(site, x2.sum(1) @ g2, g2.sum(1) @ x2)

        return self._with_hook(y, note)

    def _looked_up(self, site: Site, y: Tensor, ids: Tensor) -> Tensor:
        scale = float(getattr(site.module, "embed_scale", 1))

        def note(gradient: Tensor) -> None:
            g2 = (gradient.flatten(0, -2).float() * scale).square()
            rows = g2.new_zeros(len(site.module.weight)).index_add_(0, ids.flatten(), g2.sum(1))
            self._note(site, rows, g2.sum(0))

        return self._with_hook(y, note)

    def _with_hook(self, y: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
        y = y + self._anchor
        y.register_hook(hook)  # type: ignore[no-untyped-call]
        return y

    def _note(self, site: Site, rows: Tensor, cols: Tensor) -> None:
        before = self.sums.get(site, (0, 0))
        self.sums[site] = before[0] + rows, before[1] + cols

    def _pack(self, saved: Tensor) -> Any:
        """Autograd keeps how to read an absent weight, and not the weight."""
        if type(saved) in (Tensor, nn.Parameter) and (read := self._readers.get(_address(saved))):
            return read, saved.shape, saved.stride(), saved.storage_offset()
        return saved.detach()

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        read, *view = packed
        if self._last is None or self._last[0] is not read:
            self._last = None
            self._last = read, read()
        return self._last[1].as_strided(*view)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
