"""Makes programs for the interpreter of the pointwise operations that no kernel has taken.

Nothing is computed until a call needs it. Then all that leads up to it becomes one program, as far
back as views allow, and a value on the way is stored only if something else will read it.
"""

from __future__ import annotations

from typing import Any

import torch

from fewbits._calls import layers
from fewbits._record.graph import Buffer, View
from fewbits._record.launches import Instruction, Launch, Program, Programs
from fewbits._record.pointwise import ROW_OPERATIONS, Pointwise, Straddles, merge_axes, source

_REVERSED = {"sub": "sub_from", "div": "div_into"}
_MOST_PIECES = 4  # that a program is cut into, to take in a concatenation


class _TooBig(Exception):
    """For one program."""


class Fuser:
    def __init__(self, launches: list[Launch]) -> None:
        self._launches = launches
        self.stored: set[Buffer] = set()

    def need(self, buffer: Buffer) -> None:
        if buffer.producer is not None and buffer not in self.stored:
            self.emit(buffer.producer)

    def emit(self, root: Pointwise) -> None:
        parts, start = [root], 0
        if root.operation == "cat":
            parts = []
            for piece in root.reads:
                out = root.out.narrow(root.constant, start, piece.shape[root.constant])
                parts.append(Pointwise("copy", [piece], out))
                start += piece.shape[root.constant]
        programs = [
            program for part in parts for program in self._programs(part, root, _MOST_PIECES)
        ]
        self._launches += Programs.packed(programs)
        self.stored.add(root.out.buffer)

    def _programs(self, part: Pointwise, root: Pointwise, cuts: int) -> list[Program]:
        by_rows = part.operation in ROW_OPERATIONS
        last = len(part.out.shape) - 1 if by_rows else None
        try:
            return [_Builder(self, root, cuts > 1, last).build(part)]
        except _TooBig:
            return [_Builder(self, root, False, last, inlines=False).build(part)]
        except Straddles as hint:
            axis, at, size = hint.axis, hint.at, part.out.shape[hint.axis]
            if hint.folds:
                changes = [lambda view: _folded(view, axis, at)]
            else:
                changes = [lambda v: v.narrow(axis, 0, at), lambda v: v.narrow(axis, at, size - at)]
            pieces = [_changed(part, change) for change in changes]
            return [p for piece in pieces for p in self._programs(piece, root, cuts // 2)]


def _folded(view: View, axis: int, inner: int) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    strides.insert(axis, strides[axis] * inner)
    return view.laid(shape, strides)


def _changed(made: Pointwise, change: Any) -> Pointwise:
    operands = [change(each) if type(each) is View else each for each in made.operands]
    return Pointwise(made.operation, operands, change(made.out), made.constant)


class _Value:
    """With no operands, it is the view or else the constant."""

    def __init__(
        self, operation: str, operands: list[_Value], view: View | None, constant: Any = 0.0
    ) -> None:
        self.operation, self.operands, self.view, self.constant = (
            operation,
            operands,
            view,
            constant,
        )
        self.uses, self.is_stored = 0, False
        self.slot: int | None = None


class _Builder:
    def __init__(
        self, fuser: Fuser, root: Pointwise, may_cut: bool, row: int | None, inlines: bool = True
    ) -> None:
        self._fuser, self._root, self._may_cut, self._row = fuser, root, may_cut, row
        self._inlines = inlines
        self._values: dict[View, _Value] = {}
        self._code: list[Instruction] = []
        self._free_slots = list(range(layers.MOST_SLOTS))
        self._depth = 0

    def build(self, part: Pointwise) -> Program:
        result = self._compute(part)
        result.is_stored = True
        values = [value for value in self._values.values() if value.operands]
        inside = {self._root, *(value.view.buffer.producer for value in values)}  # type: ignore[union-attr]
        kept = {}
        for value in values:
            buffer = value.view.buffer  # type: ignore[union-attr]
            is_shared = not inside.issuperset(buffer.readers) and buffer not in self._fuser.stored
            if (
                is_shared
                and value.view
                and _is_whole(value.view)
                and not _is_cast(buffer, self._fuser)
            ):
                kept[buffer] = value
        for value in kept.values():
            value.is_stored = True
        self._emit(result)
        program = self._program(part.out)
        self._fuser.stored.update(kept)
        return program

    def _compute(self, made: Pointwise) -> _Value:
        self._depth += 1
        if made.operation == "sum":  # which a cut across its row would leave outside
            self._row = len(made.out.shape) - 1
        if self._depth > layers.MOST_INSTRUCTIONS:
            raise _TooBig
        if made.operation == "gather":
            self._fuser.need((table := made.reads[-1]).buffer)
            value = _Value(
                "gather", [self._value(made.operands[0])], made.out, (table, *made.constant)
            )
        else:
            operands = [self._value(each) for each in made.operands]
            value = _Value(made.operation, operands, made.out, made.constant)
        self._depth -= 1
        return value

    def _value(self, given: View | float) -> _Value:
        if not isinstance(given, View):
            return _Value("constant", [], None, given)
        if given not in self._values:
            made = self._source(given)
            if made is None:
                self._fuser.need(given.buffer)
            self._values[given] = self._compute(made) if made else _Value("load", [], given)
        self._values[given].uses += 1
        return self._values[given]

    def _source(self, view: View) -> Pointwise | None:
        buffer = view.buffer
        if buffer.producer is None or buffer in self._fuser.stored or not self._inlines:
            return None
        # Two readers of a half each, as a gate has, compute nothing twice.
        is_own = len(buffer.readers) == 1 + (2 * view.numel == buffer.whole.numel)
        is_own = is_own or len(buffer.readers) == 1
        if not (is_own or _is_whole(view) or _is_cast(buffer, self._fuser)):
            return None
        try:
            return source(view)
        except Straddles as hint:
            if self._may_cut and hint.axis != self._row and len(buffer.readers) == 1:
                raise
            return None

    def _operand(self, value: _Value) -> Instruction | None:
        """It as the operand of an instruction, if it needs none of its own."""
        if value.slot is not None:
            return Instruction("load", "slot", slot=value.slot)
        if not value.operands:
            return Instruction(
                "load", "array" if value.view else "zero", value.view, value.constant
            )
        first, operation = value.operands[0], value.operation
        inner = None if value.is_stored or first.slot is not None else self._operand(first)
        if inner is None or inner.function != "identity" or inner.place != "array":
            return None
        if operation == "copy":
            return inner if value.view.dtype in (torch.float32, inner.view.dtype) else None  # type: ignore[union-attr]
        if operation == "add" and not inner.constant and value.operands[1].operation == "constant":
            return inner._replace(constant=value.operands[1].constant)
        return inner._replace(function=operation) if operation in layers.SIGMOIDAL else None

    def _use(self, operation: str, value: _Value, operand: Instruction) -> None:
        self._code.append(operand._replace(operation=operation))
        value.uses -= 1
        if value.slot is not None and not value.uses:
            self._free_slots.append(value.slot)

    def _save(self, value: _Value) -> None:
        if not self._free_slots:
            raise _TooBig
        value.slot = self._free_slots.pop()
        self._code.append(Instruction("store", "slot", slot=value.slot))

    def _emit(self, value: _Value) -> None:
        """Leaves it in the accumulator."""
        if operand := self._operand(value):
            self._use("load", value, operand)
            return
        code, (first, *rest), operation = self._code, value.operands, value.operation
        if rest:
            self._emit_binary(operation, first, rest[0])
        else:
            self._emit(first)
            if operation == "gather":
                table, rows, stride = value.constant
                code.append(Instruction("gather", "array", table, slot=rows, table_stride=stride))
            elif operation in ROW_OPERATIONS:
                code.append(Instruction(operation, constant=value.constant))
            elif operation != "copy" and _only_loads(code[-1]):
                code[-1] = code[-1]._replace(function=operation)
            elif operation != "copy":
                code.append(Instruction("load", "accumulator", function=operation))
        assert value.view is not None
        dtype = value.view.dtype
        is_exact = operation in ("copy", "gather") and dtype == getattr(first.view, "dtype", None)
        if dtype != torch.float32 and not (is_exact and not first.operands) and value.uses:
            if code[-1].operation == "store" or code[-1].rounding not in (torch.float32, dtype):
                code.append(Instruction("load", "accumulator"))
            code[-1] = code[-1]._replace(rounding=dtype)
        if value.is_stored:
            code.append(Instruction("store", "array", value.view))
        value.uses -= 1
        if value.uses > 0:
            self._save(value)

    def _emit_binary(self, operation: str, a: _Value, b: _Value) -> None:
        of_a, of_b = self._operand(a), self._operand(b)
        if of_a and (not of_b or of_a.place == "zero" or of_a.function != "identity"):
            a, b, operation = b, a, _REVERSED.get(operation, operation)
        if not self._operand(b) and a is not b:
            b.uses += 1  # so that it is saved
            self._emit(b)
        self._emit(a)
        operand = self._operand(b)
        assert operand is not None
        self._use(operation, b, operand)

    def _program(self, out: View) -> Program:
        views = [each.view for each in self._code if each.view]
        by_rows = any(each.operation in ROW_OPERATIONS for each in self._code)
        axes = [axis for axis, size in enumerate(out.shape) if size > 1]
        row = [axes.pop()] if by_rows else []
        axes.sort(key=lambda axis: -out.strides[axis])
        shape, strides = merge_axes(out.shape, [view.strides for view in views], axes)
        shape += [out.shape[axis] for axis in row]
        if len(shape) > layers.AXES or len(self._code) > layers.MOST_INSTRUCTIONS:
            raise _TooBig
        laid = (
            view.laid(shape, own + [view.strides[axis] for axis in row])
            for view, own in zip(views, strides, strict=True)
        )
        code = [each._replace(view=next(laid)) if each.view else each for each in self._code]
        return Program(tuple(shape), code)


def _is_whole(view: View) -> bool:
    """Whether a program that computes the view computes all of its buffer, and nothing twice."""
    is_reduced = view.buffer.producer.operation in ("sum", "amax") and view.strides[-1:] == (0,)
    return (view.narrow(-1, 0, 1) if is_reduced else view).covers


def _is_cast(buffer: Buffer, fuser: Fuser) -> bool:
    """Of what is in memory anyway, so that it is cheaper to do again than to keep."""
    made = buffer.producer
    if made.operation != "copy" or not made.reads or len(buffer.readers) > 8:
        return False
    return made.reads[0].buffer.producer is None or made.reads[0].buffer in fuser.stored


def _only_loads(instruction: Instruction) -> bool:
    """Then it can apply a function too, as a GPU's chain needs of an activation with no gate."""
    is_plain = instruction.function == "identity" and instruction.rounding == torch.float32
    return instruction.operation == "load" and instruction.place == "array" and is_plain
