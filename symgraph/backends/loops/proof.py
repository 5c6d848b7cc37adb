"""Proves by interval arithmetic that some kernels cannot trip the guard, without running them.

The proof starts from *leaves*: the buffers that the kernels read, and the scalars that are the same at every position,
such as a bias-corrected learning rate. Take `v' = 0.9 v + (0.1 g) g` and `w' = w - 0.01 g / (sqrt(v') + 1e-8)`, with
w and g in [-16, 16] and v in [0, 16]. Intervals alone put v' in [-26, 40], whose root may be NaN. So signs are tracked
too: g occurs twice in the product, which is then not negative. Now v' is in [0, 40], and |w'| is below 2e7.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from symgraph.analysis.scalar_ranges import scalar_range
from symgraph.backends.loops.ir import (
    DECISION_SLOT,
    FIRST_OUTPUT_SLOT,
    Kernel,
    Member,
    Product,
    RoutineCall,
    Store,
    Watch,
)
from symgraph.backends.loops.polynomial import atoms_of, product
from symgraph.backends.loops.sizes import Binding, Size, value_of
from symgraph.backends.loops.values import Buffer, Compute, Load, Number, Value, positions_in
from symgraph.graph.interval import ANYTHING, Interval, Numbers, limits, point
from symgraph.ops.scalar.arithmetic import mul, true_div

Leaf = Buffer | Value
# The sign of a value: whether it is negative, once the signs of these unknown factors are set aside.
_Sign = tuple[bool, frozenset[Hashable]]

_STEP = 16.0  # ranges are widened to its powers, so that one proof serves many calls
_LONGEST_PAUSE = 256  # calls


def _uniform_values(kernel: Kernel, member: Member) -> set[Value]:
    uniform: set[Value] = set()
    for value in member.values:
        is_fixed = all(isinstance(atom, Size) for position in positions_in([value]) for atom in atoms_of(position))
        is_local = isinstance(value, Load) and value.buffer in kernel.row_local
        if is_fixed and not is_local and uniform.issuperset(value.operands):
            uniform.add(value)
    return uniform


def leaves_of(kernel: Kernel) -> list[Leaf]:
    """The floats whose ranges a proof needs. An integer is taken to be anything that its dtype can hold."""
    leaves: list[Leaf] = []
    for member in kernel.members:
        assert not isinstance(member, RoutineCall)  # it never shares a kernel with an update
        uniform = _uniform_values(kernel, member)
        varying = [value for value in member.values if value not in uniform]
        roots = [member.a, member.b] if isinstance(member, Product) else [s.value for s in member.statements]
        used = [*roots, *(operand for value in varying for operand in value.operands)]
        leaves += [value for value in used if value in uniform and not isinstance(value, Number)]
        leaves += [v.buffer for v in varying if isinstance(v, Load) and v.buffer not in kernel.row_local]
    return [leaf for leaf in dict.fromkeys(leaves) if leaf.dtype.is_float]


def stays_finite(kernel: Kernel, leaves: Mapping[Leaf, Interval], sizes: Binding, limit: float) -> bool:
    """Whether no watch can see a NaN in a decision, an absorbed infinity, or an output that reaches `limit`."""
    stored: dict[Leaf, Interval] = {}  # by the kernel itself
    for member in kernel.members:
        assert not isinstance(member, RoutineCall)
        # A loop that reads what it writes, as a running sum does, can leave any range.
        written = {access.buffer for access in member.accesses if access.writes}
        stored |= {v.buffer: _anything(v) for v in member.values if isinstance(v, Load) and v.buffer in written}
        ranges = _ranges(member, {**leaves, **stored} if stored else leaves)
        if isinstance(member, Product):
            a, b, terms = (
                ranges[member.a],
                ranges[member.b],
                value_of(product(axis.extent for axis in member.depth), sizes),
            )
            rounding = math.exp(min(member.c.dtype.eps * (terms + 1), 700))
            bound = terms * a.magnitude * b.magnitude * rounding
            is_finite = not member.adds and a.is_finite and b.is_finite and bound < member.c.dtype.max
            stored[member.c.buffer] = Interval(-bound, bound) if is_finite else ANYTHING
            continue
        for statement in member.statements:
            found = ranges[statement.value]
            if not isinstance(statement, Watch):
                buffer = statement.place.buffer
                if buffer in kernel.row_local:
                    found = found if isinstance(statement, Store) else _anything(statement.place)
                    stored[buffer] = stored.get(buffer, found).join(found)
            elif found.may_be_nan:
                return False
            elif statement.slot != DECISION_SLOT:
                if found.magnitude >= (limit if statement.slot >= FIRST_OUTPUT_SLOT else math.inf):
                    return False
    return True


def _anything(value: Value) -> Interval:
    return ANYTHING if value.dtype.is_float else limits(value.dtype)


def _ranges(member: Member, known: Mapping[Leaf, Interval]) -> dict[Value, Interval]:
    ranges: dict[Value, Interval] = {}
    signs: dict[Value, _Sign] = {}
    for value in member.values:
        sign: _Sign | None = None
        if value in known:
            found = known[value]
        elif isinstance(value, Number):
            found = point(value.number) if value.number == value.number else ANYTHING
        elif isinstance(value, Load):
            found = known.get(value.buffer) or _anything(value)
        elif isinstance(value, Compute):
            operands, dtypes = zip(*((ranges[x], x.dtype) for x in value.arguments), strict=True)
            found = scalar_range(value.scalar, operands, dtypes, value.dtype, Numbers.FLOATS)[0]
            # The signs of a quotient's zeros matter at a pole, so only a divisor that is never 0 counts.
            if value.dtype.is_float and (value.scalar is mul.scalar or _is_regular_quotient(value, operands)):
                (negative, factors), (other_negative, others) = (signs[x] for x in value.arguments)
                sign = negative != other_negative, factors ^ others
                if not sign[1]:
                    found = found.meet(Interval(-math.inf, 0.0, True) if sign[0] else Interval(0.0, math.inf, True))
        else:
            found = _anything(value)
        if found.lo >= 0 or found.hi <= 0:
            sign = found.lo < 0, frozenset()
        unknown = (value.buffer, value.offset) if isinstance(value, Load) else value
        ranges[value], signs[value] = found, sign or (False, frozenset([unknown]))
    return ranges


def _is_regular_quotient(value: Compute, operands: Sequence[Interval]) -> bool:
    return value.scalar is true_div.scalar and not operands[1].holds(0)


class Prover:
    """Keeps the widened ranges of its latest proof, so that a call within them needs only a comparison."""

    def __init__(self, kernels: Sequence[Kernel], leaves: Sequence[Leaf], sizes: Binding) -> None:
        self._kernels, self._leaves, self._sizes = kernels, leaves, sizes
        self._is_scalar = np.array([isinstance(leaf, Value) for leaf in leaves], bool)
        self._largest = np.array([leaf.dtype.max for leaf in leaves], float)
        self._proved: tuple[np.ndarray, np.ndarray, float] | None = None
        self._pause = self._calls_to_skip = 0

    def is_worth_trying(self) -> bool:
        """Some formulas can never be proved. So each failure in a row doubles the calls until the next attempt."""
        self._calls_to_skip = max(self._calls_to_skip - 1, 0)
        return not self._calls_to_skip

    def proves(self, magnitudes: np.ndarray, negatives: np.ndarray, limit: float) -> bool:
        """For each leaf: its largest magnitude, and the largest among its negative elements (or 0)."""
        if not np.isfinite(magnitudes).all():
            return False
        high = np.where(self._is_scalar & (negatives > 0), -magnitudes, magnitudes)
        low = np.where(self._is_scalar, high, -negatives)
        if self._proved and limit == self._proved[2] and ((self._proved[0] <= low) & (high <= self._proved[1])).all():
            return True
        low, high = -self._raised(-low) + 0, self._raised(high) + 0  # adding 0 clears the sign of a zero
        ranges = dict(zip(self._leaves, map(Interval, low.tolist(), high.tolist()), strict=True))
        if all(stays_finite(kernel, ranges, self._sizes, limit) for kernel in self._kernels):
            self._proved, self._pause = (low, high, limit), 0
            return True
        self._calls_to_skip = self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
        return False

    def _raised(self, ends: np.ndarray) -> np.ndarray:
        """Upper ends moved well up, but not across 0. Those of buffers go to 1 at least, so they seldom differ."""
        with np.errstate(all="ignore"):
            power = np.log(np.abs(ends)) / math.log(_STEP)
            away = np.minimum(_STEP ** np.ceil(power + 0.25), self._largest)
            away = np.where(self._is_scalar, away, np.maximum(away, 1))
            raised = np.where(ends > 0, away, -(_STEP ** np.floor(power - 0.25)))
        return np.maximum(raised, ends)
