"""Quantizes a transformers model a layer at a time, fitting each weight to its work on sample text.

Each weight is quantized when the text reaches it, and the text goes on through its codes. So each
is fitted to the inputs that it will really get.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fewbits import _arrays, _selection, _tensor
from fewbits._arrays import Array, HostArray
from fewbits._arrays.torch_adapter import ADAPTER
from fewbits._calibration import gptq, lockstep, samples
from fewbits._errors import FewbitsError
from fewbits._ops import codec, trellis
from fewbits._tensor import QuantizedTensor
from fewbits.torch import _mixing
from fewbits.torch._read_only import ReadOnly

# The parameters that are in memory only while their module runs, and how to read each.
Absent = Mapping[nn.Module, Mapping[str, Callable[[], Tensor]]]
Arguments = Sequence[tuple[Any, ...]]  # of one module, in each batch
Search = Callable[[HostArray, trellis.InputsOf | None], QuantizedTensor]
Found = TypeVar("Found")


class Target(NamedTuple):
    """A weight to quantize."""

    name: str  # under which its result comes
    parameter: str  # the model's name for it
    is_flipped: bool  # it is quantized as the parameter's transpose
    dtype: torch.dtype  # that it is quantized from
    is_fitted: bool  # it has fewer than 8 bits. In 8 there is too little to gain
    encode: Callable[[Tensor, Tensor | None], QuantizedTensor]  # of values and any importance
    search: Search | None = None  # for trellis codes, which have their own error feedback


class Site(NamedTuple):
    """One module's use of a target. A tied weight has several."""

    target: Target
    module: Any
    attribute: str

    def oriented(self, values: Tensor) -> Tensor:
        return values.mT if self.target.is_flipped else values

    @property
    def values(self) -> Tensor:
        return self.oriented(getattr(self.module, self.attribute).data)


class Absentee(ReadOnly):
    """In the place of an absent parameter. Any other module that uses it has it read."""

    _facts = ("read",)
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, read: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        stand_in = cls._make({"nothing": torch.empty(0, device=device)}, [read], shape, dtype)
        return nn.Parameter(stand_in, requires_grad=False)

    def dequantize(self) -> Tensor:
        return self.read().contiguous()


class Subject(NamedTuple):
    """A model that is ready to be calibrated."""

    model: Any
    samples: samples.Samples
    absent: Absent

    @contextlib.contextmanager
    def present(self, module: nn.Module) -> Iterator[None]:
        """The module has its floats. Whatever is put in their place is undone at the end."""
        own, absent = module._parameters, self.absent.get(module, {})
        before = [(name, each, each.data) for name, each in module.named_parameters("", False)]
        try:
            own.update({name: nn.Parameter(read(), False) for name, read in absent.items()})
            yield
        finally:
            for name, parameter, data in before:
                own[name] = parameter
                if name not in absent:
                    parameter.data = data

    def running(self, sites: Sequence[Site]) -> contextlib.AbstractContextManager[lockstep.Stops]:
        body = set(self.model.base_model.modules())
        with_head = any(site.module not in body for site in sites)
        calls = [
            functools.partial(samples.run, self.model, ids, with_head)
            for ids in samples.batches(self.samples, self.model.device)
        ]
        return lockstep.started(self.model, calls, {*self.absent, *by_module(sites)})


def by_module(sites: Sequence[Site]) -> dict[nn.Module, list[Site]]:
    found: dict[nn.Module, list[Site]] = {}
    for site in sites:
        found.setdefault(site.module, []).append(site)
    return found


def sites_of(model: nn.Module, targets: Sequence[Target]) -> list[Site]:
    uses: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            uses.setdefault(id(parameter), []).append((module, attribute))
    return [
        Site(target, *use)
        for target in targets
        for use in uses[id(model.get_parameter(target.parameter))]
    ]


def _best(uses: Iterable[Site]) -> Site:
    """Of a tied weight: the head if it is to be fitted, and else the table, which comes first."""
    return max(uses, key=lambda site: _selection.is_linear(site.module) == site.target.is_fitted)


def quantized(subject: Subject, targets: Sequence[Target]) -> Iterator[tuple[str, QuantizedTensor]]:
    """Each weight that the text reaches, in that order. The model is left as it was."""
    by_target = itertools.groupby(sites_of(subject.model, targets), lambda site: site.target)
    sites = [_best(uses) for _, uses in by_target]
    # The inputs of experts with code of their own cannot be told.
    sites = [site for site in sites if site.values.ndim == 2 or _mixing.is_standard(site.module)]
    waiting, inputs = by_module(sites), Inputs()
    with subject.running(sites) as stops:
        for module, runs in stops:
            here, given = waiting.pop(module, []), [run.arguments for run in runs]
            with subject.present(module):
                if here and _mixing.is_standard(module):
                    found = _of_experts(module, here, given)
                else:
                    found = {site: _of_layer(site, inputs, given) for site in here}
                del given
                yield from ((site.target.name, q) for site, q in found.items())
                if not waiting:
                    return
                for site, q in found.items():
                    parameter = getattr(module, site.attribute)
                    parameter.data = site.oriented(codec.dequantize(q, dtype=parameter.dtype))
                for run in runs:
                    run.advance()


class Inputs:
    """What a linear layer was last given. Its siblings, such as k after q, get the same."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []  # so that no other tensor takes their ids
        self._seen: list[object] = []
        self._found: Any = None

    def measure(self, name: str, given: Arguments) -> tuple[gptq.Feedback, Tensor]:
        """Their feedback, and each column's sum of squares."""
        return self._summed(name, given, _feedback)

    def hessian(self, name: str, given: Arguments) -> tuple[Array, int]:
        return self._summed(name, given, _for_search)

    def _summed(
        self, name: str, given: Arguments, prepare: Callable[[Tensor, int], Found]
    ) -> Found:
        xs = [arguments[0] for arguments in given]
        seen = [prepare, *((id(x), x._version) for x in xs)]
        if self._found is None or seen != self._seen:
            self._held, self._seen, self._found = xs, seen, None
            width = xs[0].shape[-1]
            hessian = xs[0].new_zeros(width, width, dtype=torch.float32)
            for x in xs:
                rows = x.reshape(-1, width).float()
                hessian.addmm_(rows.t(), rows)
            _finite(name, hessian.diagonal())
            self._found = prepare(hessian, sum(x.numel() for x in xs) // width)
        found: Found = self._found
        return found


def _feedback(hessian: Tensor, tokens: int) -> tuple[gptq.Feedback, Tensor]:
    squares = hessian.diagonal().clone()
    return gptq.feedback(hessian[None], hessian.new_full((1,), tokens)), squares


def _for_search(hessian: Tensor, tokens: int) -> tuple[Array, int]:
    """On the host, unless the search runs on its GPU."""
    return hessian if hessian.is_cuda else _arrays.to_numpy(hessian), tokens


def _finite(name: str, squares: Tensor) -> Tensor:
    if not squares.isfinite().all():
        raise FewbitsError(f"during calibration, the inputs of {name!r} were not finite")
    return squares


def _of_layer(site: Site, inputs: Inputs, given: Arguments) -> QuantizedTensor:
    values = site.values.to(site.target.dtype)
    is_fitted = site.target.is_fitted and _selection.is_linear(site.module)
    if search := site.target.search:
        return _searched(
            search, values, lambda _: inputs.hessian(site.target.name, given), is_fitted
        )
    if not is_fitted:
        return site.target.encode(values, None)
    feedback, _ = inputs.measure(site.target.name, given)
    return gptq.rounded(
        site.target.encode(values, feedback.importance[0]), values, lambda _: feedback
    )


def _searched(
    search: Search, values: Tensor, inputs_of: trellis.InputsOf, is_fitted: bool
) -> QuantizedTensor:
    q = search(_arrays.to_numpy(values), inputs_of if is_fitted else None)
    return _tensor.moved(q, ADAPTER.device(values), ADAPTER)


def _of_experts(
    module: Any, sites: Sequence[Site], given: Arguments
) -> dict[Site, QuantizedTensor]:
    """Each expert is fitted to the tokens that it got. The second projection gets its inputs from
    the first one's codes."""
    found: dict[Site, QuantizedTensor] = {}
    site_of = {site.attribute: site for site in sites}

    def project(attribute: str, rows: Tensor, offsets: Tensor) -> Tensor:
        weights, bounds = getattr(module, attribute).data, offsets.tolist()
        if site := site_of.get(attribute):
            found[site] = _of_stack(site, rows, bounds)
            weights = site.oriented(codec.dequantize(found[site], dtype=weights.dtype))
        return _mixing.multiply(module, weights, rows, bounds)

    x, choices, shares = (torch.cat(each) for each in [*zip(*given, strict=True)][:3])
    with torch.no_grad():
        _mixing.mix(module, x, choices, shares, project)
    return found


def _of_stack(site: Site, rows: Tensor, bounds: list[int]) -> QuantizedTensor:
    values = site.values
    if not site.target.is_fitted:
        return site.target.encode(values.to(site.target.dtype), None)
    spans = list(itertools.pairwise(bounds))
    squares = _finite(
        site.target.name, torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32) ** 2
    )

    def inputs_of(expert: int) -> tuple[Tensor, int]:
        x = rows[slice(*spans[expert])].float()
        return x.t() @ x, len(x)

    def feedback_of(experts: slice) -> gptq.Feedback:
        hessians, tokens = zip(*map(inputs_of, range(len(spans))[experts]), strict=True)
        return gptq.feedback(torch.stack(hessians), squares.new_tensor(tokens))

    inputs_first = bool(site.module.is_transposed) and not site.target.is_flipped
    if search := site.target.search:
        values = values.to(site.target.dtype)
        return _searched(search, values, lambda e: _for_search(*inputs_of(e)), not inputs_first)
    q = site.target.encode(
        values.to(site.target.dtype), None if inputs_first else gptq.floored(squares)
    )
    return gptq.rounded(q, values, feedback_of, inputs_first)
