"""Bounds the values of a row in the columns that a mask hides. The bounds are values too, computed at run time.

A NaN in a bound means that nothing is known, and fails every test that is made of it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from symgraph.backends.loops.polynomial import atoms_of
from symgraph.backends.loops.values import Axis, Buffer, Compute, Integer, Load, Number, Value, can_fail, compute, walk
from symgraph.graph.dtypes import BOOL
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar.arithmetic import add, mul, neg, true_div
from symgraph.ops.scalar.logic import invert, le, maximum, minimum, neq, switch

# A term that is added to scores hides a column if it is below this. People write -1e4, -1e9 or -inf.
_HIDING_TERM = -5000.0


class Range(NamedTuple):
    low: Value
    high: Value  # the same object, if the value is known exactly


class Mask(NamedTuple):
    value: Value
    hidden: Range  # what the value is in a hidden column
    is_visible: Value


class Formulas:
    """The values of a kernel's loops as one DAG, in which equal values are one object and stored ones are inlined."""

    def __init__(self, column: Axis, written: set[Buffer]) -> None:
        self._column, self.written = column, written
        self.stored: dict[Buffer, Value] = {}
        self._of: dict[Value, Value] = {}
        self._unique: dict[Hashable, Value] = {}
        self.varying: set[Value] = set()  # from column to column
        self.computed: set[Value] = set()  # from what the kernel itself writes

    def of(self, root: Value) -> Value:
        for value in walk([root]):
            if value not in self._of:
                is_stored = isinstance(value, Load) and value.buffer in self.stored
                self._of[value] = self.stored[value.buffer] if is_stored else self._interned(value)  # type: ignore[attr-defined]
        return self._of[root]

    def _interned(self, value: Value) -> Value:
        value = value.rebuilt(self._of.__getitem__)
        position = value.offset if isinstance(value, Load) else value.expr if isinstance(value, Integer) else 0
        key: Hashable = value
        if isinstance(value, Compute):
            key = value.scalar, value.dtype, value.arguments
        elif isinstance(value, Number):
            key = value.dtype, repr(value.number)
        elif isinstance(value, Load | Integer):
            key = getattr(value, "buffer", None), position
        value = self._unique.setdefault(key, value)
        if self._column in atoms_of(position) or not self.varying.isdisjoint(value.operands):
            self.varying.add(value)
        if (isinstance(value, Load) and value.buffer in self.written) or not self.computed.isdisjoint(value.operands):
            self.computed.add(value)
        return value

    def is_given(self, value: Value) -> bool:
        """Whether it varies along the row, and can be computed before the kernel runs."""
        return value in self.varying and value not in self.computed

    def masks(self) -> Iterator[Mask]:
        """What may be a mask, the likeliest first: a condition, term or factor that meets computed values."""
        meetings = [v for v in self._unique.values() if isinstance(v, Compute) and v in self.computed]
        for value in meetings:
            if value.scalar is switch.scalar and self.is_given(condition := value.arguments[0]):
                is_false = value.arguments[1] in self.computed
                if not (is_false and value.arguments[2] in self.computed):
                    state = Number(BOOL, not is_false)
                    yield Mask(condition, Range(state, state), condition if is_false else compute(invert, condition))
        for op in (add, mul):
            for value in reversed(meetings):
                for operand in value.arguments if value.scalar is op.scalar and value.dtype.is_float else ():
                    if self.is_given(operand):
                        yield _as_term(operand) if op is add else _as_factor(operand)


def _as_term(value: Value) -> Mask:
    most = Number(value.dtype, _HIDING_TERM)
    return Mask(value, Range(Number(value.dtype, -np.inf), most), compute(invert, compute(le, value, most)))


def _as_factor(value: Value) -> Mask:
    zero = Number(value.dtype, 0)
    return Mask(value, Range(zero, zero), compute(neq, value, zero))


def hidden_ranges(
    formulas: Formulas,
    mask: Mask,
    roots: Sequence[Value],
    products: Mapping[Buffer, Value],
    magnitude: Callable[[Value], Value],
) -> list[Range | None]:
    """`products` bounds the size of what they write. `magnitude` measures the largest of a value along the row."""
    ranges: dict[Value, Range | None] = {mask.value: mask.hidden}
    for value in walk(roots):
        if value in ranges:
            continue
        found = None
        if value not in formulas.varying:
            found = Range(value, value)
        elif isinstance(value, Load) and value.buffer in products:
            found = _up_to(products[value.buffer])
        elif isinstance(value, Compute) and not can_fail(value):
            found = _through(value, [ranges[operand] for operand in value.arguments])
        if found is None and value.dtype == BOOL:
            found = Range(Number(BOOL, False), Number(BOOL, True))
        elif found is None and value.dtype.is_float and formulas.is_given(value):
            found = _up_to(magnitude(value))
        ranges[value] = found
    return [ranges[root] for root in roots]


def _up_to(size: Value) -> Range:
    # Between two infinite ends there may be a NaN, as in `inf - inf`. So an infinite size becomes a NaN too.
    finite = compute(add, size, compute(mul, size, Number(size.dtype, 0)))
    return Range(compute(neg, finite), finite)


def _hull(values: Sequence[Value]) -> Range:
    def folded(op: Elemwise) -> Value:
        return reduce(lambda a, b: compute(op, a, b), values)

    return Range(folded(minimum), folded(maximum))


def _through(value: Compute, given: Sequence[Range | None]) -> Range | None:
    def applied(*operands: Value) -> Value:
        return Compute(value.dtype, value.scalar, operands)

    scalar, first = value.scalar, given[0]
    if scalar is switch.scalar and first is not None and first.low is first.high and isinstance(first.low, Number):
        return given[1 if first.low.number else 2]
    operands = [operand for operand in given if operand is not None]
    if len(operands) < len(given):
        return None
    is_exact = [operand.low is operand.high for operand in operands]
    if all(is_exact):
        exact = applied(*(operand.low for operand in operands))
        return Range(exact, exact)
    if not value.dtype.is_float:
        return None
    if scalar is switch.scalar:
        return _hull([*operands[1], *operands[2]])
    if scalar is mul.scalar or (scalar is true_div.scalar and is_exact[1]):
        return _hull([applied(a, b) for a in dict.fromkeys(operands[0]) for b in dict.fromkeys(operands[1])])
    if not scalar.arguments or any(
        a.poles or a.negative_poles or np.isfinite(a.domain).any() for a in scalar.arguments
    ):
        return None
    if scalar.direction == "even":
        return _hull([applied(end) for end in (*operands[0], Number(operands[0].low.dtype, 0))])
    directions = [argument.monotone for argument in scalar.arguments]
    if not set(directions) <= {"increasing", "decreasing"}:
        return None
    ends = [
        operand if way == "increasing" else operand[::-1] for operand, way in zip(operands, directions, strict=True)
    ]
    return Range(applied(*(end[0] for end in ends)), applied(*(end[1] for end in ends)))
