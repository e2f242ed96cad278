"""The one size that a record leaves free: the tokens of a prompt, or those so far in decoding.

Python sees a Length wherever it would see that size. Passing one on to PyTorch is recorded.
Comparing one narrows the range of sizes for which the record holds, and any other use refuses it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

DEPENDS = "does arithmetic with the number of tokens, in Python"
FEWEST_TOKENS = 37  # of a recorded run: above the small numbers that any forward is full of


class FreeSize:
    """If `is_prime`, it divides no other size of the model, and so shows in any that it is in."""

    def __init__(self, value: int, is_prime: bool) -> None:
        self.value, self.is_prime = value, is_prime
        self.least, self.most = 1, math.inf

    def admits(self, size: int) -> bool:
        return self.least <= size <= self.most

    def divides(self, number: int) -> bool:
        return self.is_prime and number != 0 and number % self.value == 0

    def scaled(self, number: int, size: int) -> int:
        """What a size or a stride of the record is when the free size is `size`."""
        return self.scaled(number // self.value, size) * size if self.divides(number) else number

    def keep(self, holds: Callable[[int], bool], root: float) -> bool:
        """Narrows the range to where a comparison, which turns at `root`, comes out as it does."""
        found = holds(self.value)
        if math.isfinite(root):
            for size in range(math.floor(root) - 1, math.ceil(root) + 2):
                if holds(size) != found and size < self.value:
                    self.least = max(self.least, size + 1)
                elif holds(size) != found:
                    self.most = min(self.most, size - 1)
        return found


def prime_for(model: torch.nn.Module, fewest: int, others: Iterable[int]) -> int:
    """One that divides none of the model's sizes, and none of the others."""
    sizes = {*others, *(n for x in (*model.parameters(), *model.buffers()) for n in x.shape)}
    sizes.update(
        n
        for module in model.modules()
        for n in vars(module).values()
        if type(n) is int and n > 1000
    )
    sizes.discard(0)
    return next(
        n
        for n in itertools.count(fewest)
        if all(n % k for k in range(2, math.isqrt(n) + 1)) and all(size % n for size in sizes)
    )


class Affine(NamedTuple):
    """scale * the free size + shift."""

    scale: int
    shift: int

    def at(self, size: int) -> int:
        return self.scale * size + self.shift


class Length(torch.SymInt):
    """Without a `form` it follows the free size in some unknown way, and can only be passed on.

    It derives from SymInt because PyTorch takes those for sizes.
    """

    def __init__(
        self, value: int, form: Affine | None, free: FreeSize, refuse: Callable[[str], None]
    ) -> None:
        self.value, self.form, self._free, self._refuse = value, form, free, refuse
        self.least = -math.inf  # what it is known never to be under

    def _with(self, value: int, form: Affine | None) -> Any:
        return value if form and not form.scale else Length(value, form, self._free, self._refuse)

    def _read(self) -> int:
        self._refuse(DEPENDS)
        return self.value

    def _add(self, other: Any, own_sign: int, sign: int) -> Any:
        if isinstance(other, torch.Tensor):
            return torch.add(other * sign, self._times(own_sign))
        if not isinstance(other, (int, Length)):
            return own_sign * self._read() + sign * other
        value, form = (other, (0, other)) if isinstance(other, int) else (other.value, other.form)
        total = None
        if self.form and form:
            total = Affine(*(own_sign * a + sign * b for a, b in zip(self.form, form, strict=True)))
        return self._with(own_sign * self.value + sign * value, total)

    def _times(self, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return torch.mul(other, self)  # type: ignore[arg-type]
        if type(other) is Length:
            return self._with(self.value * other.value, None)
        if type(other) is not int:
            return self._read() * other
        form = self.form and Affine(self.form.scale * other, self.form.shift * other)
        return self._with(self.value * other, form)

    def _divide(self, other: Any) -> Any:
        if type(other) is int and other and self.form and not any(n % other for n in self.form):
            return self._with(self.value // other, Affine(*(n // other for n in self.form)))
        return self._read() // other

    def _compare(self, other: Any, holds: Callable[[Any, Any], Any]) -> Any:
        if type(other) is Length:
            if (self.form is None or other.form is None) and self.value == other.value:
                return holds(0, 0)  # a check of shapes
            difference = self - other
            return holds(difference, 0)
        if isinstance(other, torch.Tensor) or not isinstance(other, (int, float)):
            return NotImplemented
        if (form := self.form) is None:
            return holds(self.value if other < self.least else self._read(), other)
        return self._free.keep(
            lambda n: holds(form.at(n), other), (other - form.shift) / form.scale
        )

    def __repr__(self) -> str:
        return repr(self.value)

    def __hash__(self) -> int:
        return hash(self._read())


def _install() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "add": lambda self, other: self._add(other, 1, 1),
        "radd": lambda self, other: self._add(other, 1, 1),
        "sub": lambda self, other: self._add(other, 1, -1),
        "rsub": lambda self, other: self._add(other, -1, 1),
        "mul": Length._times,
        "rmul": Length._times,
        "floordiv": Length._divide,
        "neg": lambda self: self * -1,
        "bool": lambda self: self != 0,
        "format": lambda self, spec: format(self.value, spec),
    }
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        methods[name] = lambda self, other, name=name: self._compare(other, getattr(operator, name))
    for name in ("int", "index", "float", "abs", "round", "ceil", "floor", "trunc", "pos"):
        methods[name] = lambda self, name=name: getattr(self._read(), f"__{name}__")()
    for name in ("truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"):
        apply, stem = getattr(operator, name), name.rstrip("_")
        methods.setdefault(stem, lambda self, other, apply=apply: apply(self._read(), other))
        methods[f"r{stem}"] = lambda self, other, apply=apply: apply(other, self._read())
    for name, method in methods.items():
        setattr(Length, f"__{name}__", method)


_install()
