"""A conversion's searches for trellis codes, which take long enough to be timed and resumed."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fewbits._arrays import HostArray
from fewbits._convert.journal import Journal
from fewbits._convert.progress import share_bar
from fewbits._convert.weights import Weight
from fewbits._devices import CPU
from fewbits._ops import trellis
from fewbits._tensor import QuantizedTensor

if TYPE_CHECKING:
    from fewbits._calibration.sensitivity import Sensitivity

_ACTIVE_EXPERTS = 4  # about so many get each token
_MEASURED = "sensitivities"

Plan = Sequence[tuple[Weight, float]]  # each with its rate
Measured = Mapping[str, Sequence["Sensitivity"]]


class Searches:
    def __init__(self, device: str) -> None:
        self._device = device
        self.journal: Journal | None = None  # not in a dry run
        self._measured: Measured = {}
        self._advance: Callable[[float], object] = lambda _: None

    def measured(self, measure: Callable[[], Measured]) -> Measured:
        """What `measure` gives, or gave an earlier run. The searches then heed it."""
        from fewbits._calibration.sensitivity import Sensitivity

        if self.journal and (stored := self.journal.read(_MEASURED)):
            found: dict[str, list[Sensitivity]] = {}
            for stem in sorted({key.rpartition(" ")[0] for key in stored}):
                use = Sensitivity(*(stored[f"{stem} {field}"] for field in Sensitivity._fields))
                found.setdefault(stem.rpartition(" ")[0], []).append(use)
            self._measured = found
            return found
        self._measured = measure()
        if self.journal:
            arrays = {
                f"{name} {index} {field}": array
                for name, uses in self._measured.items()
                for index, use in enumerate(uses)
                for field, array in use._asdict().items()
            }
            self.journal.write(_MEASURED, arrays)
        return self._measured

    def encode(
        self, weight: Weight, rate: float, values: HostArray, inputs_of: trellis.InputsOf | None
    ) -> QuantizedTensor:
        if self.journal and (found := self.journal.read(_key(weight, rate))):
            q: QuantizedTensor = found["weight"]
            return q
        weight.require_finite(values)
        uses = self._measured.get(weight.name)
        harm = harm_of(uses) if uses else trellis.Harm()
        q = trellis.encode(rate, values, inputs_of, harm, self._advance, self._device)
        if self.journal:
            self.journal.write(_key(weight, rate), {"weight": q})
        return q

    def _left(self, plan: Plan) -> Plan:
        return [each for each in plan if not (self.journal and self.journal.has(_key(*each)))]

    @contextlib.contextmanager
    def progress(self, plan: Plan) -> Iterator[None]:
        total = sum(math.prod(weight.shape) for weight, _ in self._left(plan))
        with share_bar("Searching") as bar:
            self._advance = lambda count: bar.update(count / max(total, count))
            yield

    def forecast(self, plan: Plan, tokens: int) -> str:
        """The model works on `tokens` of text."""
        from tqdm import tqdm

        counts: collections.Counter[float] = collections.Counter()
        left, products = self._left(plan), 0.0
        is_fitted_here = bool(tokens) and not trellis.searches_on(self._device)
        for weight, rate in left:
            *stack, rows, cols = weight.shape
            counts[rate] += math.prod(weight.shape)
            products += math.prod(stack) * trellis.products_for(rows, cols, is_fitted_here)
        for weight, _ in plan if self._device == CPU else ():
            *stack, rows, cols = weight.shape
            products += min(math.prod(stack), _ACTIVE_EXPERTS) * tokens * cols * (rows + cols)
        seconds = sum(
            count * trellis.seconds_per_element(rate, self._device)
            for rate, count in counts.items()
        )
        length = tqdm.format_interval(seconds + products * trellis.seconds_per_product())
        done = len(plan) - len(left)
        resuming = f"Resuming, with {done} of {len(plan)} weights done. " * bool(done)
        where = "this CPU" if self._device == CPU else self._device
        return f"{resuming}Making the trellis codes takes about {length} on {where}."


def _key(weight: Weight, rate: float) -> str:
    return f"{weight.name} in {rate:g} bits"


def harm_of(uses: Sequence[Sensitivity]) -> trellis.Harm:
    """A tied weight is fitted as the head, which has the only use that error feedback helps."""
    fitted = min(uses, key=lambda use: use.fitted.sum() / use.cols.sum())
    total = fitted.rows.sum() or 1
    others = [use.cols * use.rows.sum() / total for use in uses if use is not fitted]
    return trellis.Harm(
        np.sum([use.rows * use.fitted.sum() for use in uses], 0),
        np.sum(others, 0) if others else None,
    )
